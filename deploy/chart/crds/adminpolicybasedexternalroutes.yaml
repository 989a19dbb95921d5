apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: adminpolicybasedexternalroutes.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Cluster
  names:
    kind: AdminPolicyBasedExternalRoute
    plural: adminpolicybasedexternalroutes
    shortNames: [apbexternalroute]
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Last Update, type: date, jsonPath: .status.lastTransitionTime}
        - {name: Status, type: string, jsonPath: .status.status}
      schema:
        openAPIV3Schema:
          description: Sends what the pods of chosen namespaces send to the outside through chosen next hops.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [from, nextHops]
              properties:
                from:
                  type: object
                  required: [namespaceSelector]
                  properties:
                    namespaceSelector:
                      description: A namespace that several policies select belongs to the oldest.
                      type: object
                      x-kubernetes-map-type: atomic
                      properties:
                        matchLabels: {type: object, additionalProperties: {type: string}}
                        matchExpressions:
                          type: array
                          items:
                            type: object
                            required: [key, operator]
                            properties:
                              key: {type: string}
                              operator: {type: string}
                              values: {type: array, items: {type: string}}
                nextHops:
                  description: Connections are spread over the hops of their address family.
                  type: object
                  minProperties: 1
                  properties:
                    static:
                      type: array
                      items:
                        type: object
                        required: [ip]
                        properties:
                          ip:
                            description: An address in the subnet of the nodes' gateway interfaces.
                            type: string
                          bfdEnabled:
                            description: Use the hop only while it answers BFD.
                            type: boolean
                            default: false
                    dynamic:
                      description: Each ready pod that an entry selects is a hop.
                      type: array
                      items:
                        type: object
                        required: [namespaceSelector, podSelector]
                        properties:
                          namespaceSelector:
                            description: Where the gateway pods are.
                            type: object
                            x-kubernetes-map-type: atomic
                            properties:
                              matchLabels: {type: object, additionalProperties: {type: string}}
                              matchExpressions:
                                type: array
                                items:
                                  type: object
                                  required: [key, operator]
                                  properties:
                                    key: {type: string}
                                    operator: {type: string}
                                    values: {type: array, items: {type: string}}
                          podSelector:
                            description: Which pods there are gateways.
                            type: object
                            x-kubernetes-map-type: atomic
                            properties:
                              matchLabels: {type: object, additionalProperties: {type: string}}
                              matchExpressions:
                                type: array
                                items:
                                  type: object
                                  required: [key, operator]
                                  properties:
                                    key: {type: string}
                                    operator: {type: string}
                                    values: {type: array, items: {type: string}}
                          networkAttachmentName:
                            description: The network of the pod's address, as NAMESPACE/NAME. Empty for hostNetwork pods.
                            type: string
                            default: ""
                          bfdEnabled:
                            description: Use the hop only while it answers BFD.
                            type: boolean
                            default: false
            status:
              type: object
              properties:
                lastTransitionTime: {type: string, format: date-time}
                messages:
                  description: The hops in use, or what is wrong, after the name of the zone that says so.
                  type: array
                  x-kubernetes-list-type: set
                  items: {type: string}
                status:
                  description: Success or Fail.
                  type: string
