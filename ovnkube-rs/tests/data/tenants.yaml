{apiVersion: v1, kind: Node, metadata: {name: a}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: red, labels: {k8s.ovn.org/primary-user-defined-network: ""}}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: blue, labels: {k8s.ovn.org/primary-user-defined-network: ""}}}
---
apiVersion: k8s.ovn.org/v1
kind: UserDefinedNetwork
metadata: {namespace: red, name: net}
spec: {topology: Layer3, layer3: {role: Primary, subnets: [{cidr: 10.5.0.0/16, hostSubnet: 24}]}}
---
apiVersion: k8s.ovn.org/v1
kind: UserDefinedNetwork
metadata: {namespace: red, name: storage}
spec: {topology: Layer2, layer2: {role: Secondary, subnets: [10.6.0.0/24]}}
---
apiVersion: k8s.ovn.org/v1
kind: ClusterUserDefinedNetwork
metadata: {name: blue}
spec:
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: blue}}
  network: {topology: Layer2, layer2: {role: Primary, subnets: [10.5.0.0/24]}}
---
apiVersion: k8s.cni.cncf.io/v1beta1
kind: MultiNetworkPolicy
metadata: {namespace: red, name: disks, annotations: {k8s.v1.cni.cncf.io/policy-for: storage}}
spec: {podSelector: {}, ingress: [{ports: [{port: 3260}]}]}
---
apiVersion: v1
kind: Pod
metadata: {namespace: red, name: web, annotations: {k8s.v1.cni.cncf.io/networks: storage}}
spec: {nodeName: a}
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: red, name: db}
spec:
  template:
    metadata:
      annotations:
        k8s.v1.cni.cncf.io/networks: storage
        k8s.ovn.org/open-default-ports: "[{protocol: tcp, port: 9100}]"
    spec: {}
---
{apiVersion: v1, kind: Pod, metadata: {namespace: blue, name: web}, spec: {nodeName: a}}
---
{apiVersion: v1, kind: Pod, metadata: {name: plain}, spec: {nodeName: a}}
