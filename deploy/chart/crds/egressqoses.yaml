apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egressqoses.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Namespaced
  names: {kind: EgressQoS, plural: egressqoses}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.status}
      schema:
        openAPIV3Schema:
          description: Sets the DSCP of what the pods of its namespace send.
          type: object
          required: [spec]
          properties:
            metadata:
              type: object
              properties:
                name: {type: string, pattern: ^default$}
            spec:
              type: object
              required: [egress]
              properties:
                egress:
                  description: The first rule that matches decides.
                  type: array
                  items:
                    type: object
                    required: [dscp]
                    properties:
                      dscp: {type: integer, minimum: 0, maximum: 63}
                      dstCIDR:
                        description: Without it, the rule covers every destination, pods too.
                        type: string
                        format: cidr
                      podSelector:
                        description: The senders. Without it, every pod of the namespace.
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
