//! Every ACL tier, and every priority of an ACL, a QoS rule or a router policy, so that their order
//! is seen in one place.
//!
//! OVN goes through the tiers from the lowest. Within a tier, and among router policies, the highest
//! priority wins.

/// Before any policy: what holds whatever the policies say.
pub(crate) const TIER_INFRASTRUCTURE: i64 = 0;
/// The tiers of the policies are those of Go ovnkube.
pub(crate) const TIER_ADMIN_POLICY: i64 = 1;
pub(crate) const TIER_NETWORK_POLICY: i64 = 2;
pub(crate) const TIER_BASELINE_POLICY: i64 = 3;

/// In the admin and baseline tiers, each later rule has a priority that is one lower.
pub(crate) const FIRST_ADMIN_RULE: i64 = 32_767;
/// Each later rule of an EgressFirewall has a priority that is one lower.
pub(crate) const FIRST_FIREWALL_RULE: i64 = 20_000;
/// On a primary network, no EgressFirewall covers the default network's Services.
pub(crate) const FIREWALL_SERVICES_ALLOW: i64 = FIRST_FIREWALL_RULE + 1;

/// In the infrastructure tier, for the default network's ports of pods whose primary network is
/// another. They are the highest of all, so that no policy opens those ports on an OVN without tiers.
pub(crate) const LOCKED_PORT_ALLOW: i64 = 32_767;
pub(crate) const LOCKED_PORT_DROP: i64 = 32_766;

/// These two run before load balancing, and egress policies after it, so neither overrides the other.
pub(crate) const SOURCE_RANGES_ALLOW: i64 = 1021;
pub(crate) const SOURCE_RANGES_DROP: i64 = 1020;

/// In the infrastructure tier, for the subjects of admin rules that deny pods.
pub(crate) const KNOWN_PEER_PASS: i64 = 901;
pub(crate) const UNKNOWN_PEER_DROP: i64 = 900;
/// Last in that tier, for the sources in a node's own subnet.
pub(crate) const CURRENT_POD_PASS: i64 = 801;
pub(crate) const DELETED_POD_DROP: i64 = 800;

/// In the tier of NetworkPolicy and above its ACLs, so NetworkPolicy has no say in multicast.
pub(crate) const MULTICAST_INFRASTRUCTURE_ALLOW: i64 = 1013;
pub(crate) const MULTICAST_NAMESPACE_ALLOW: i64 = 1012;
pub(crate) const MULTICAST_DROP: i64 = 1011;

pub(crate) const NETWORK_POLICY_ALLOW: i64 = 1001;
pub(crate) const NETWORK_POLICY_DROP: i64 = 1000;

/// QoS: the first rule of a NetworkQoS of priority 0. Later rules and higher priorities count up.
pub(crate) const LOWEST_NETWORK_QOS_RULE: i64 = 10_000;
/// QoS: each later rule of an EgressQoS has a priority that is one lower.
pub(crate) const FIRST_EGRESS_QOS_RULE: i64 = 1000;
/// QoS, and the only one that is `from-lport`: marks the replies of pods whose egress is rerouted.
pub(crate) const MARK_EGRESS_REPLY: i64 = 103;

/// Router policy, above all others: no pod sends to a node's tunnel endpoint.
pub(crate) const TO_TUNNEL_DROP: i64 = 1007;
/// Router policy: a pod reaches its own host through the management port.
pub(crate) const REROUTE_TO_OWN_HOST: i64 = 1004;
/// Router policy: traffic for a hybrid node leaves through the overlay port.
pub(crate) const REROUTE_TO_HYBRID_OVERLAY: i64 = 1002;
/// Router policy, on gateway routers: marks a retransmission for SNAT.
pub(crate) const MARK_RETRANSMISSION: i64 = 1000;
/// Router policy: a pod's query to the cluster's DNS goes to the proxy on its own host.
pub(crate) const REROUTE_TO_DNS_PROXY: i64 = 1005;
/// Router policy, for a pod that has external gateways: its path to other nodes, or that of its
/// replies. EgressIP and EgressService exempt both, so this takes no packet from them.
pub(crate) const EXTERNAL_GATEWAY_DETOUR: i64 = 103;
/// Router policies of EgressService and EgressIP. What stays in the cluster is exempt. What another
/// zone has sent here leaves by the node at which it arrived, or is dropped. The rest is from this
/// zone's own pods.
pub(crate) const EGRESS_EXEMPTION: i64 = 102;
pub(crate) const EGRESS_SERVICE_ARRIVAL: i64 = 101;
pub(crate) const EGRESS_IP_ARRIVAL: i64 = 100;
pub(crate) const EGRESS_ARRIVAL_DROP: i64 = 99;
pub(crate) const EGRESS_SERVICE_REROUTE: i64 = 98;
pub(crate) const EGRESS_IP_REROUTE: i64 = 97;
/// Router policies of external gateways, which get only what no EgressIP or EgressService has taken.
pub(crate) const EXTERNAL_GATEWAY_EXEMPTION: i64 = 96;
pub(crate) const EXTERNAL_GATEWAY_STEERING: i64 = 95;
/// Router policy, on gateway routers: what was steered there is not going to a next hop.
pub(crate) const NO_EXTERNAL_GATEWAY: i64 = 94;
/// Router policies, on a primary network's gateway routers, below those that mark a packet for its
/// egress address. Only a pod that is on the node, and that nothing selects, gets the node's address.
pub(crate) const MARK_SELECTED_POD: i64 = 96;
pub(crate) const PASS_CURRENT_POD: i64 = 95;
pub(crate) const MARK_OTHER_POD: i64 = 94;
/// Router policy, in shared mode: a pod reaches a tenant's external address through its own host.
pub(crate) const REROUTE_TO_TENANT_SERVICE: i64 = 93;
/// Router policy, on a primary network's gateway routers: the host's side claims a source of the network.
pub(crate) const FORGED_SOURCE_DROP: i64 = 1006;
/// Router policies of a primary layer 2 network, which send egress to the gateway of the pod's node.
/// The first is for what [`EGRESS_EXEMPTION`] would otherwise leave with no next hop.
pub(crate) const SEGMENT_EXEMPT_EGRESS: i64 = 104;
pub(crate) const SEGMENT_TO_GATEWAYS: i64 = 11;
pub(crate) const SEGMENT_EGRESS: i64 = 10;
/// Router policy: matches no packet. An agent watches for its flows, to know that an answer is in force.
pub(crate) const DNS_SERIALS: i64 = 1;

/// NAT rows that have a `match`. A pod reaches a node with its own node's address, whatever selects it.
pub(crate) const SNAT_TO_NODES: i64 = 5;
pub(crate) const SNAT_TO_EGRESS_IP: i64 = 4;
pub(crate) const SNAT_TO_DROPPED: i64 = 3;
pub(crate) const SNAT_OF_CURRENT_POD: i64 = 2;
pub(crate) const SNAT_OF_DELETED_POD: i64 = 1;
