# Whoever writes a pod's DNS answers decides what its name rules allow.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ovnkube-rs-own-dns-answers-only
  labels: {{- include "labels" "rbac" | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [k8s.ovn.org], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [dnsanswers]}
  matchConditions:
    - name: from-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:ovnkube-node'
  validations:
    - expression: >-
        object.spec.nodeName in request.userInfo.extra['authentication.kubernetes.io/node-name']
        && (oldObject == null || oldObject.spec.nodeName == object.spec.nodeName)
      message: an agent may write only its own node's DNS answers
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ovnkube-rs-own-dns-answers-only
  labels: {{- include "labels" "rbac" | nindent 4 }}
spec:
  policyName: ovnkube-rs-own-dns-answers-only
  validationActions: [Deny]
