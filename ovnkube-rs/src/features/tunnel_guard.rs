//! Keeps pods from sending to the nodes' tunnel endpoints.
//!
//! Such a packet would leave with its node's address, and another node would take it for a tunnel's.
//! Its content could then reach any pod of any network, from any source, past every egress policy.

use smol_str::{ToSmolStr, format_smolstr};

use crate::model::{Feature, Marks};
use crate::net::Family;
use crate::networks::{Identity, Network, Subject};
use crate::objects::cluster::ClusterDelta;
use crate::ovn::plan::Plan;
use crate::ovn::priorities::TO_TUNNEL_DROP;
use crate::ovn::rows::Map;
use crate::ovn::tables::{AddressSet, Router, RouterPolicy};
use crate::topology::{Inputs, acls};

#[derive(Debug, Default)]
pub(crate) struct TunnelGuard;

fn identity(network: &Network, family: Family) -> Identity {
    network.identity("TunnelGuard", family.pick("v4", "v6"))
}

impl Feature for TunnelGuard {
    fn on_change(&mut self, _: &ClusterDelta, _: Inputs, _: &mut Marks) {}

    fn plan(&self, subject: &Subject, inputs: Inputs, plan: &mut Plan) {
        let network = inputs.network;
        match subject {
            Subject::Network => network
                .families()
                .for_each(|it| add_policy(plan, inputs, it)),
            Subject::Node(name) => {
                let addresses = inputs
                    .cluster
                    .node(name)
                    .into_iter()
                    .flat_map(|it| it.tunnel_addresses());
                for &address in
                    addresses.filter(|&&ip| network.families().any(|it| it == Family::of(ip)))
                {
                    let set = identity(network, Family::of(address)).hashed_name();
                    plan.join(AddressSet::addresses(set), address.to_smolstr());
                }
            }
            _ => {}
        }
    }
}

fn add_policy(
    plan: &mut Plan,
    Inputs {
        network, config, ..
    }: Inputs,
    family: Family,
) {
    let identity = identity(network, family);
    let (name, port) = (identity.hashed_name(), config.node.encap_port);
    let policy = RouterPolicy {
        priority: TO_TUNNEL_DROP,
        r#match: format_smolstr!("{}.dst == ${name} && udp.dst == {port}", acls::ip(family)),
        action: "drop",
        nexthops: Vec::new(),
        options: Map::default(),
        external_ids: identity.external_ids(),
    };
    plan.add_to(Router::policies(network.cluster_router()), policy);
    let external_ids = identity.external_ids();
    plan.add(AddressSet { name, external_ids });
}
