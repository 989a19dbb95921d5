apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egressips.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Cluster
  names: {kind: EgressIP, plural: egressips, shortNames: [eip]}
  versions:
    - name: v1
      served: true
      storage: true
      # There is no status subresource, since Go ovnkube patches the status on the object itself.
      additionalPrinterColumns:
        - {name: EgressIPs, type: string, jsonPath: ".spec.egressIPs[*]"}
        - {name: Assigned Node, type: string, jsonPath: ".status.items[*].node"}
        - {name: Assigned EgressIPs, type: string, jsonPath: ".status.items[*].egressIP"}
      schema:
        openAPIV3Schema:
          description: Gives the chosen pods fixed source addresses outside the cluster.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [egressIPs, namespaceSelector]
              properties:
                egressIPs:
                  description: Of either family. Each connection leaves with one of them.
                  type: array
                  items: {type: string}
                namespaceSelector:
                  description: The namespaces of the pods.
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
                podSelector:
                  description: Without it, every pod of those namespaces.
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
              required: [items]
              properties:
                items:
                  description: Which node holds each address. One that is missing here is unassigned.
                  type: array
                  items:
                    type: object
                    required: [egressIP, node]
                    properties:
                      egressIP: {type: string}
                      node: {type: string}
