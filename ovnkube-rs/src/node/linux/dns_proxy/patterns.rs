//! The names that policies use. Nothing is watched until a pod's query has been diverted.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use smol_str::SmolStr;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::api_server::api::Api;
use crate::api_server::watch::{Scope, Watch};
use crate::config::Config;
use crate::net::domain::DomainPattern;
use crate::node::spawn;
use crate::objects::store::Store;
use crate::objects::{
    AdminNetworkPolicy, BaselineAdminNetworkPolicy, ClusterNetworkPolicy, EgressFirewall, Kind,
    ObjectKey, egress_firewall,
};
use crate::topology::dns_names::{admin_policy_names, firewall_names};

/// The patterns in the objects of one watch.
pub(super) struct PatternWatch {
    /// `None` until the objects are listed.
    patterns: watch::Receiver<Option<BTreeSet<DomainPattern>>>,
    _task: AbortOnDropHandle<()>,
}

impl PatternWatch {
    fn start<K: Kind + PartialEq>(
        api: &Api,
        scope: Scope,
        names: fn(&K) -> Vec<&DomainPattern>,
    ) -> Arc<Self> {
        let (mut changes, (sender, patterns)) = (Watch::start(api, scope), watch::channel(None));
        let _task = spawn(async move {
            let mut store = Store::default();
            loop {
                let change = changes.next().await;
                store.apply(change);
                sender.send_replace(Some(store.iter().flat_map(names).cloned().collect()));
            }
        });
        Arc::new(Self { patterns, _task })
    }

    /// The patterns that match any of `names`. It waits for the first list.
    pub async fn matching(&self, names: &[SmolStr]) -> Vec<DomainPattern> {
        let mut receiver = self.patterns.clone();
        let Ok(patterns) = receiver.wait_for(Option::is_some).await else {
            return Vec::new();
        };
        let matches = |it: &&DomainPattern| names.iter().any(|name| it.matches(name));
        patterns.iter().flatten().filter(matches).cloned().collect()
    }
}

#[derive(Default)]
pub(super) struct Patterns {
    admin: Vec<Arc<PatternWatch>>,
    /// By namespace.
    pub firewalls: HashMap<SmolStr, Arc<PatternWatch>>,
}

impl Patterns {
    /// The watches that concern a pod in `namespace`. All admin policies count here, whatever their
    /// subjects, since an address in a set allows nothing until an ACL applies to the pod.
    pub fn watches(
        &mut self,
        namespace: &SmolStr,
        api: &Api,
        config: &Config,
    ) -> Vec<Arc<PatternWatch>> {
        if config.features.admin_network_policy && self.admin.is_empty() {
            self.admin = vec![
                PatternWatch::start(api, Scope::All, |it: &AdminNetworkPolicy| {
                    admin_policy_names(it).collect()
                }),
                PatternWatch::start(api, Scope::All, |it: &ClusterNetworkPolicy| {
                    admin_policy_names(it).collect()
                }),
                PatternWatch::start(api, Scope::All, |it: &BaselineAdminNetworkPolicy| {
                    admin_policy_names(it).collect()
                }),
            ];
        }
        let firewall = config.features.egress_firewall.then(|| {
            let start = || {
                let key = ObjectKey::new(namespace.clone(), egress_firewall::NAME);
                PatternWatch::start(api, Scope::Named(key), |it: &EgressFirewall| {
                    firewall_names(it).collect()
                })
            };
            &*self
                .firewalls
                .entry(namespace.clone())
                .or_insert_with(start)
        });
        self.admin.iter().chain(firewall).cloned().collect()
    }
}
