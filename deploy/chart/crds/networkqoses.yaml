apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: networkqoses.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Namespaced
  names: {kind: NetworkQoS, plural: networkqoses}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.status}
      schema:
        openAPIV3Schema:
          description: Sets the DSCP and limits the rate of what the pods of its namespace send.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [priority, egress]
              properties:
                priority:
                  description: Among the objects that match a packet, the highest wins.
                  type: integer
                  minimum: 0
                  maximum: 100
                podSelector: &selector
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
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                networkSelectors:
                  description: For networks other than the default one. An object that has any is not applied.
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                egress:
                  description: The last rule that matches decides.
                  type: array
                  maxItems: 20
                  items:
                    type: object
                    required: [dscp]
                    properties:
                      dscp: {type: integer, minimum: 0, maximum: 63}
                      bandwidth:
                        description: The selected pods of one node share it. What exceeds it is dropped.
                        type: object
                        properties:
                          rate: {description: In kbit/s., type: integer, minimum: 1, maximum: 4294967295}
                          burst: {description: In kbit., type: integer, minimum: 1, maximum: 4294967295}
                      classifier:
                        type: object
                        properties:
                          to:
                            description: Each is an ipBlock, or selects pods. Without any, every destination.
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
                          ports:
                            description: Without any, every port and protocol.
                            type: array
                            items:
                              type: object
                              required: [protocol]
                              properties:
                                protocol: {type: string, enum: [TCP, UDP, SCTP]}
                                port: {type: integer, format: int32, minimum: 1, maximum: 65535}
            status:
              type: object
              properties:
                status:
                  description: Whether all rules are applied as written.
                  type: string
                conditions:
                  description: One for the cluster, and one for each zone that fails.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64}
