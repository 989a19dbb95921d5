{{- /* RBAC cannot tell one node's agent from another's. The token of each names its node. */}}
{{- range $name, $policy := include "admission.policies" . | fromYaml }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ovnkube-rs-{{ $name }}
  labels: {{- include "labels" "rbac" | nindent 4 }}
spec:
  matchConstraints:
    resourceRules: {{- toYaml $policy.rules | nindent 6 }}
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:ovnkube-node'
  variables:
    - name: node
      expression: request.userInfo.extra['authentication.kubernetes.io/node-name'][0]
  validations:
    {{- range $message, $expression := $policy.demands }}
    - {expression: {{ quote $expression }}, message: {{ quote $message }}, reason: Forbidden}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ovnkube-rs-{{ $name }}
  labels: {{- include "labels" "rbac" | nindent 4 }}
spec:
  policyName: ovnkube-rs-{{ $name }}
  validationActions: [Deny]
{{- end }}
{{- if include "hasSegmentation" . }}
---
# Running pods cannot move between the default network and a primary one.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ovnkube-rs-namespace-label
  labels: {{- include "labels" "rbac" | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [namespaces, namespaces/status, namespaces/finalize]}
  validations:
    - expression: >-
        ('k8s.ovn.org/primary-user-defined-network' in object.metadata.?labels.orValue({}))
        == ('k8s.ovn.org/primary-user-defined-network' in oldObject.metadata.?labels.orValue({}))
      message: the label k8s.ovn.org/primary-user-defined-network is given when a namespace is created, and cannot be added or removed
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ovnkube-rs-namespace-label
  labels: {{- include "labels" "rbac" | nindent 4 }}
spec:
  policyName: ovnkube-rs-namespace-label
  validationActions: [Deny]
{{- end }}

{{- define "admission.policies" -}}
own-node-only:
  rules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status, pods/status]}
  demands:
    an agent may change only its own node and that node's pods: >-
      variables.node == (request.resource.resource == 'nodes' ? request.name : oldObject.spec.nodeName)
    # Labels decide which nodes get the control plane's certificate, and egress addresses.
    an agent may change no label: >-
      object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({})
{{- if eq (include "mode" .) "central" }}
# Here the controller gives pods their addresses, and an agent only reports the interfaces that it has made.
network-status-only:
  rules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  demands:
    an agent may change only the network-status annotation of a pod: >-
      object.status == oldObject.status
      && object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([])
      && [[object, oldObject], [oldObject, object]].all(pair,
        pair[0].metadata.?annotations.orValue({}).all(key,
          key == 'k8s.v1.cni.cncf.io/network-status'
          || (key in pair[1].metadata.?annotations.orValue({}) && pair[1].metadata.annotations[key] == pair[0].metadata.annotations[key])))
{{- end }}
# Whoever writes a pod's DNS answers decides what its name rules allow.
own-dns-answers-only:
  rules:
    - {apiGroups: [k8s.ovn.org], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [dnsanswers]}
  demands:
    an agent may write only its own node's DNS answers: >-
      object.spec.nodeName == variables.node && (oldObject == null || oldObject.spec.nodeName == variables.node)
# Otherwise an agent could take the leader's Lease, or report for another node.
own-lease-only:
  rules:
    - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leases]}
  demands:
    an agent may write only its own node's Lease: object.metadata.name == 'ovnkube-node-' + variables.node
own-zone-only:
  rules:
    - {apiGroups: [k8s.ovn.org, policy.networking.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: ["*/status"]}
  demands:
    an agent may change only its own zone's entry in a status: >-
      [[object, oldObject], [oldObject, object]].all(pair,
        pair[0].?status.?messages.orValue([]).all(it,
          it.startsWith(variables.node + ': ') || it in pair[1].?status.?messages.orValue([]))
        && pair[0].?status.?conditions.orValue([]).all(it,
          it.type == 'Ready-In-Zone-' + variables.node || it in pair[1].?status.?conditions.orValue([])))
      && object.?status.?status.orValue('') == oldObject.?status.?status.orValue('')
{{- end }}
