//! Who holds the leases.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;
use smol_str::SmolStr;

use super::Reports;
use crate::api_server::api::Api;
use crate::api_server::lease;
use crate::config::Config;
use crate::objects::cluster::Cluster;

#[derive(Serialize)]
pub(super) struct Leader {
    pub of: String,
    pub holder: Option<String>,
    pub standbys: Vec<SmolStr>,
    pub problem: Option<String>,
}

pub(super) async fn read(
    api: &Api,
    config: &Config,
    cluster: &Cluster,
    reports: &Reports,
) -> Result<Vec<Leader>> {
    // A zone that is named after its node takes no lease.
    let zones = (cluster.nodes.iter().filter(|_| config.network.interconnect))
        .filter_map(|node| node.zone.as_ref().filter(|zone| *zone != node.name()));
    let zones = BTreeSet::from_iter(zones).into_iter().map(Some);
    let mut leaders = Vec::new();
    for zone in [None].into_iter().chain(zones) {
        let collection = lease::collection(&config.kubernetes.config_namespace);
        let spec = match api
            .get(&format!("{collection}/{}", lease::name(zone)))
            .await
        {
            Err(error) if error.is_not_found() => None,
            lease => lease
                .map(|it: Lease| it.spec)
                .context("cannot read a lease")?,
        };
        let of = zone.map_or("cluster".to_owned(), |zone| format!("zone {zone}"));
        let election = lease::name(zone);
        leaders.push(Leader::new(
            of,
            spec.unwrap_or_default(),
            reports.candidates(&election),
        ));
    }
    Ok(leaders)
}

impl Leader {
    fn new<'a>(
        of: String,
        lease: LeaseSpec,
        candidates: impl Iterator<Item = &'a SmolStr>,
    ) -> Self {
        let holder = lease.holder_identity.filter(|holder| !holder.is_empty());
        let renewed = lease.renew_time.map_or(0, |time| time.0.as_second());
        let age = Timestamp::now().as_second() - renewed;
        let others = candidates.filter(|name| holder.as_deref() != Some(name));
        let standbys = Vec::from_iter(others.cloned());
        let problem = if holder.is_none() && standbys.is_empty() {
            Some("no controller is running".to_owned())
        } else if holder.is_none() {
            Some("no controller has taken the lease".to_owned())
        } else if age > lease.lease_duration_seconds.unwrap_or_default().into() {
            Some(format!("it has not renewed its lease for {age} s"))
        } else {
            None
        };
        Self {
            of,
            holder,
            standbys,
            problem,
        }
    }
}
