apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipamclaims.k8s.cni.cncf.io
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names: {kind: IPAMClaim, plural: ipamclaims}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: Keeps the addresses of the first pod that names it for the pods that follow.
          type: object
          properties:
            spec:
              type: object
              required: [network]
              properties:
                network: {description: The `name` in the network's configuration., type: string}
                interface: {description: The pod's interface on that network., type: string}
            status:
              type: object
              properties:
                ips: {type: array, items: {type: string}}
                ownerPod: {type: object, properties: {name: {type: string}}}
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer}
