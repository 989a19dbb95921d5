apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusteruserdefinednetworks.k8s.ovn.org
spec:
  group: k8s.ovn.org
  scope: Cluster
  names: {kind: ClusterUserDefinedNetwork, plural: clusteruserdefinednetworks, shortNames: [cudn]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Topology, type: string, jsonPath: .spec.network.topology}
        - {name: Created, type: string, jsonPath: '.status.conditions[?(@.type=="NetworkCreated")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A network that the pods of the selected namespaces share.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [namespaceSelector, network]
              properties:
                namespaceSelector:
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
                uplinks:
                  description: Not built. With any, the condition NetworkCreated says so.
                  type: array
                  maxItems: 8
                  items: {type: string, maxLength: 253}
                network:
                  type: object
                  required: [topology]
                  properties:
                    topology: {type: string, enum: [Layer3, Layer2, Localnet]}
                    layer3:
                      description: A subnet for each node, with a router between them.
                      type: object
                      required: [role, subnets]
                      properties:
                        role:
                          description: A Primary network replaces the default one for its namespaces. Pods ask for a Secondary one by name.
                          type: string
                          enum: [Primary, Secondary]
                        mtu: {type: integer, format: int32, minimum: 576, maximum: 65536}
                        subnets:
                          description: A Primary network can gain more, in the families that it has.
                          type: array
                          minItems: 1
                          maxItems: 400
                          items:
                            type: object
                            required: [cidr]
                            properties:
                              cidr: {type: string, maxLength: 43, pattern: "^[0-9a-fA-F:.]+/[0-9]{1,3}$"}
                              hostSubnet:
                                description: The prefix length of each node's part, by default 24 in IPv4 and 64 in IPv6.
                                type: integer
                                format: int32
                                minimum: 1
                                maximum: 127
                        joinSubnets:
                          description: Internal ranges of a Primary network, by default 100.65.0.0/16 and fd99::/64.
                          type: array
                          minItems: 1
                          maxItems: 2
                          items: {type: string, maxLength: 43, pattern: "^[0-9a-fA-F:.]+/[0-9]{1,3}$"}
                      x-kubernetes-validations:
                        - rule: "self.role == 'Primary' || !has(self.joinSubnets)"
                          message: only a Primary network has joinSubnets
                        - rule: "self.role == oldSelf.role && has(self.mtu) == has(oldSelf.mtu) && (!has(self.mtu) || self.mtu == oldSelf.mtu) && has(self.joinSubnets) == has(oldSelf.joinSubnets) && (!has(self.joinSubnets) || self.joinSubnets == oldSelf.joinSubnets)"
                          message: a network cannot be changed; delete it and create another
                        - rule: "self.role == 'Primary' ? oldSelf.subnets.all(it, it in self.subnets) : self.subnets == oldSelf.subnets"
                          message: subnets can only be added, and only to a Primary network
                        - rule: "[':', '.'].all(sign, self.subnets.exists(it, it.cidr.contains(sign)) == oldSelf.subnets.exists(it, it.cidr.contains(sign)))"
                          message: a network cannot gain an address family
                    layer2:
                      description: One switch across all nodes.
                      type: object
                      required: [role]
                      properties:
                        role:
                          description: A Primary network replaces the default one for its namespaces. Pods ask for a Secondary one by name.
                          type: string
                          enum: [Primary, Secondary]
                        mtu: {type: integer, format: int32, minimum: 576, maximum: 65536}
                        subnets:
                          description: At most one in each family.
                          type: array
                          minItems: 1
                          maxItems: 2
                          items: {type: string, maxLength: 43, pattern: "^[0-9a-fA-F:.]+/[0-9]{1,3}$"}
                        joinSubnets:
                          description: Internal ranges of a Primary network, by default 100.65.0.0/16 and fd99::/64.
                          type: array
                          minItems: 1
                          maxItems: 2
                          items: {type: string, maxLength: 43, pattern: "^[0-9a-fA-F:.]+/[0-9]{1,3}$"}
                        reservedSubnets:
                          description: Addresses that only a pod which asks for one gets.
                          type: array
                          minItems: 1
                          maxItems: 25
                          items: {type: string, maxLength: 43, pattern: "^[0-9a-fA-F:.]+/[0-9]{1,3}$"}
                        infrastructureSubnets:
                          description: Addresses that no pod gets. The gateway's comes from here.
                          type: array
                          minItems: 1
                          maxItems: 4
                          items: {type: string, maxLength: 43, pattern: "^[0-9a-fA-F:.]+/[0-9]{1,3}$"}
                        defaultGatewayIPs:
                          type: array
                          minItems: 1
                          maxItems: 2
                          items: {type: string, maxLength: 39}
                        ipam:
                          type: object
                          properties:
                            mode:
                              description: With Disabled, pods get a MAC and no address.
                              type: string
                              enum: [Enabled, Disabled]
                            lifecycle:
                              description: Lets a pod keep its addresses in an IPAMClaim.
                              type: string
                              enum: [Persistent]
                      x-kubernetes-validations:
                        - rule: "self == oldSelf"
                          message: a network cannot be changed; delete it and create another
                        - rule: "has(self.subnets) != (has(self.ipam) && has(self.ipam.mode) && self.ipam.mode == 'Disabled')"
                          message: give subnets unless ipam.mode is Disabled, and then none
                        - rule: "has(self.subnets) || !has(self.ipam) || !has(self.ipam.lifecycle)"
                          message: ipam.lifecycle needs subnets
                        - rule: "self.role != 'Primary' || has(self.subnets)"
                          message: a Primary network needs subnets
                        - rule: "self.role == 'Primary' || !(has(self.joinSubnets) || has(self.infrastructureSubnets) || has(self.defaultGatewayIPs))"
                          message: only a Primary network has joinSubnets, infrastructureSubnets and defaultGatewayIPs
                    localnet:
                      description: One switch that is joined to a physical network on each node.
                      type: object
                      required: [role, physicalNetworkName]
                      properties:
                        role: {type: string, enum: [Secondary]}
                        physicalNetworkName:
                          description: Its name in the ovn-bridge-mappings of each node.
                          type: string
                          maxLength: 253
                          pattern: "^[a-zA-Z0-9][a-zA-Z0-9._-]*$"
                        mtu: {type: integer, format: int32, minimum: 576, maximum: 65536}
                        subnets:
                          description: At most one in each family.
                          type: array
                          minItems: 1
                          maxItems: 2
                          items: {type: string, maxLength: 43, pattern: "^[0-9a-fA-F:.]+/[0-9]{1,3}$"}
                        excludeSubnets:
                          description: Addresses that no pod gets.
                          type: array
                          minItems: 1
                          maxItems: 25
                          items: {type: string, maxLength: 43, pattern: "^[0-9a-fA-F:.]+/[0-9]{1,3}$"}
                        ipam:
                          type: object
                          properties:
                            mode:
                              description: With Disabled, pods get a MAC and no address.
                              type: string
                              enum: [Enabled, Disabled]
                            lifecycle:
                              description: Lets a pod keep its addresses in an IPAMClaim.
                              type: string
                              enum: [Persistent]
                        vlan:
                          type: object
                          required: [mode, access]
                          properties:
                            mode: {type: string, enum: [Access]}
                            access:
                              type: object
                              required: [id]
                              properties:
                                id: {type: integer, format: int32, minimum: 1, maximum: 4094}
                      x-kubernetes-validations:
                        - rule: "self == oldSelf"
                          message: a network cannot be changed; delete it and create another
                        - rule: "has(self.subnets) != (has(self.ipam) && has(self.ipam.mode) && self.ipam.mode == 'Disabled')"
                          message: give subnets unless ipam.mode is Disabled, and then none
                        - rule: "has(self.subnets) || !has(self.ipam) || !has(self.ipam.lifecycle)"
                          message: ipam.lifecycle needs subnets
                    transport:
                      description: Only Geneve, the default, is built. With another, the condition NetworkCreated says so.
                      type: string
                      maxLength: 32
                    evpn: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    noOverlay: {type: object, x-kubernetes-preserve-unknown-fields: true}
                  x-kubernetes-validations:
                    - rule: "self.topology == oldSelf.topology"
                      message: a network cannot be changed; delete it and create another
                    - rule: "has(self.layer3) == (self.topology == 'Layer3') && has(self.layer2) == (self.topology == 'Layer2') && has(self.localnet) == (self.topology == 'Localnet')"
                      message: give the field that the topology names, and no other
                    - rule: "has(self.transport) == has(oldSelf.transport) && (!has(self.transport) || self.transport == oldSelf.transport)"
                      message: a network cannot be changed; delete it and create another
            status:
              type: object
              properties:
                conditions:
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
