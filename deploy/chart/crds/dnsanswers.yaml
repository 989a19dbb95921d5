apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: dnsanswers.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Namespaced
  names: {kind: DNSAnswers, singular: dnsanswer, plural: dnsanswers}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Pod, type: string, jsonPath: .spec.podName}
        - {name: Node, type: string, jsonPath: .spec.nodeName}
      schema:
        openAPIV3Schema:
          description: >-
            The addresses that the cluster's DNS gave one pod for the names in policies. Only the node
            agents may write it, because whoever does decides what a name rule allows.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [nodeName]
              properties:
                nodeName: {type: string, maxLength: 253}
                podName:
                  description: Empty in the object with which an agent announces its DNS proxy.
                  type: string
                  maxLength: 253
                serial:
                  description: Lets the agent see when Open vSwitch has this version's flows.
                  type: integer
                  minimum: 0
                warm:
                  description: In an announcement, whether the proxy has run for 30 minutes.
                  type: boolean
                names:
                  type: array
                  maxItems: 256
                  items:
                    type: object
                    required: [pattern]
                    properties:
                      pattern:
                        description: A name from a rule. `*.` stands for one label, and `**.` for one or more.
                        type: string
                        maxLength: 256
                      addresses:
                        type: array
                        maxItems: 1000
                        items:
                          type: object
                          required: [ip]
                          properties:
                            ip: {type: string, maxLength: 45}
                            ttl:
                              description: >-
                                In seconds. It is absent once it has run out, and only established
                                connections may then use the address.
                              type: integer
                              minimum: 0
                              maximum: 86400
