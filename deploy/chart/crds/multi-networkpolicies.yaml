apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: multi-networkpolicies.k8s.cni.cncf.io
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names: {kind: MultiNetworkPolicy, plural: multi-networkpolicies, singular: multi-networkpolicy, shortNames: [multi-policy]}
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: >-
            A NetworkPolicy for the secondary networks that its annotation
            k8s.v1.cni.cncf.io/policy-for names.
          type: object
          properties:
            spec:
              type: object
              required: [podSelector]
              properties:
                podSelector: &selector
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                policyTypes: {type: array, items: {type: string, enum: [Ingress, Egress]}}
                ingress:
                  type: array
                  items:
                    type: object
                    properties:
                      from: &peers
                        type: array
                        items:
                          type: object
                          properties:
                            podSelector: *selector
                            namespaceSelector: *selector
                            ipBlock:
                              type: object
                              required: [cidr]
                              properties:
                                cidr: {type: string}
                                except: {type: array, items: {type: string}}
                      ports: &ports
                        type: array
                        items:
                          type: object
                          properties:
                            protocol: {type: string, enum: [TCP, UDP, SCTP]}
                            port: {x-kubernetes-int-or-string: true}
                            endPort: {type: integer, minimum: 1, maximum: 65535}
                egress:
                  type: array
                  items:
                    type: object
                    properties:
                      to: *peers
                      ports: *ports
