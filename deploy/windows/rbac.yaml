# What the agent of a Windows node needs. Bind it to the user of the agent's kubeconfig:
#   kubectl create clusterrolebinding ovnkube-rs-windows-agent --clusterrole ovnkube-rs-windows-agent --user USER
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ovnkube-rs-windows-agent
rules:
  - {apiGroups: [""], resources: [nodes, pods, services, namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies, servicecidrs], verbs: [list, watch]}
  # These are needed even where their flags are off or their CRDs are missing.
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    verbs: [list, watch]
  - {apiGroups: [k8s.ovn.org], resources: [egressfirewalls], verbs: [list, watch]}
  # To notice at once when a missing CRD is installed.
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [watch]}
