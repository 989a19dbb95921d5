apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egressfirewalls.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Namespaced
  names: {kind: EgressFirewall, plural: egressfirewalls}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: EgressFirewall Status, type: string, jsonPath: .status.status}
      schema:
        openAPIV3Schema:
          description: Limits where the pods of its namespace may connect to, outside the pod network.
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
                  description: The first rule that matches decides. What matches none is allowed.
                  type: array
                  items:
                    type: object
                    required: [type, to]
                    properties:
                      type: {type: string, enum: [Allow, Deny]}
                      to:
                        type: object
                        minProperties: 1
                        maxProperties: 1
                        properties:
                          cidrSelector:
                            description: A range such as 192.0.2.0/24. It covers its own address family only.
                            type: string
                          dnsName:
                            description: The addresses that a pod is given for this name. A leading "*." is one label.
                            type: string
                            pattern: '^(\*\.)?[-\w]+(\.[-\w]+)*\.?$'
                          nodeSelector:
                            description: Every address of the nodes with these labels.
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
                      ports:
                        description: Without any, the rule covers every port and protocol.
                        type: array
                        items:
                          type: object
                          required: [protocol, port]
                          properties:
                            protocol: {type: string, enum: [TCP, UDP, SCTP]}
                            port: {type: integer, format: int32, minimum: 1, maximum: 65535}
            status:
              type: object
              properties:
                status:
                  description: Whether all rules are enforced as written.
                  type: string
                messages:
                  description: One for the cluster, and one for each zone that fails.
                  type: array
                  x-kubernetes-list-type: set
                  items: {type: string}
