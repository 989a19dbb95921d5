apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egressservices.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Namespaced
  names: {kind: EgressService, plural: egressservices}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Assigned Host, type: string, jsonPath: .status.host}
      schema:
        openAPIV3Schema:
          description: Sets how the pods behind the LoadBalancer Service of the same name leave the cluster.
          type: object
          properties:
            spec:
              type: object
              properties:
                sourceIPBy:
                  description: >-
                    With LoadBalancerIP, the default, they leave through one node with the Service's
                    ingress address. With Network they leave their own nodes, by the table in `network`.
                  type: string
                  enum: [LoadBalancerIP, Network]
                network:
                  description: A routing table of the host, by number or by name.
                  type: string
                nodeSelector:
                  description: The nodes that may be that one node. Without it, any.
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
              required: [host]
              properties:
                host:
                  description: The chosen node, ALL under Network, or empty while there is none.
                  type: string
