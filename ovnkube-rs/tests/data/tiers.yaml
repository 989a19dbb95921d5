apiVersion: policy.networking.k8s.io/v1alpha1
kind: AdminNetworkPolicy
metadata: {name: tenants}
spec:
  priority: 500
  subject: {namespaces: {}}
  egress:
    - name: delegate
      action: Pass
      to: [{namespaces: {}}]
    - action: Allow
      to: [{domainNames: ["*.example.org"]}]
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: monitoring}
spec:
  tier: Admin
  priority: 1000
  subject: {namespaces: {}}
  ingress:
    - action: Accept
      from: [{namespaces: {}}]
      protocols: [{tcp: {destinationPort: {number: 9187}}}]
---
apiVersion: policy.networking.k8s.io/v1alpha1
kind: BaselineAdminNetworkPolicy
metadata: {name: default}
spec:
  subject: {namespaces: {}}
  egress:
    - action: Allow
      to: [{namespaces: {}}]
      ports: [{portRange: {start: 5000, end: 9999}}]
    - action: Deny
      to: [{namespaces: {}}]
---
apiVersion: k8s.ovn.org/v1
kind: EgressFirewall
metadata: {namespace: front, name: default}
spec:
  egress:
    - {type: Allow, to: {dnsName: "*.example.org"}}
    - {type: Deny, to: {cidrSelector: 0.0.0.0/0}}
