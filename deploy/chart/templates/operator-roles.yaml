# What `kubectl ovnkube` needs. Nobody is bound to these.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ovnkube-rs-operator
  labels: {{- include "labels" "rbac" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [events, namespaces, nodes, pods, services], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kubeadm-config], verbs: [get]}
  - {apiGroups: [""], resources: [replicationcontrollers], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [get]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies, servicecidrs], verbs: [get, list, watch]}
  - {apiGroups: [k8s.cni.cncf.io, k8s.ovn.org, policy.networking.k8s.io], resources: ["*"], verbs: [list, watch]}
  - {apiGroups: [network.openshift.io], resources: [dnsnameresolvers], verbs: [list, watch]}
  - {apiGroups: [cloud.network.openshift.io], resources: [cloudprivateipconfigs], verbs: [list, watch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ovnkube-rs-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "labels" "rbac" | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # The agents' pods are privileged, so this is root on every node.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
