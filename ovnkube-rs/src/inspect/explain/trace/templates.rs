//! Finds the backends of a node port that is a template load balancer, whose flows `ovn-trace` skips.

use std::net::SocketAddr;

use anyhow::Result;
use ovnkube_ovsdb::{Condition, Datum, Endpoint, Transaction};

use super::leg::Request;
use crate::config::Config;
use crate::controller::southbound;
use crate::inspect::databases::select;

/// Those to which the sender's switch balances the request, if a template serves its destination there.
pub(super) async fn backends(
    config: &Config,
    server: &Endpoint,
    request: &Request,
) -> Result<Option<Vec<SocketAddr>>> {
    let find = async |table: &str, condition: Condition| {
        let mut query = Transaction::new(southbound::KIND.name);
        query.select(table, &[condition], &[]);
        anyhow::Ok(select(&config.southbound, server, query).await?.concat())
    };
    let is_template = Condition::includes("options", Datum::map([("template", "true")]));
    let balancers = find("Load_Balancer", is_template).await?;
    let named = Condition::equal("logical_port", request.port.as_str());
    let port = find("Port_Binding", named).await?.pop().unwrap_or_default();
    let chassis = (port.get("options")).and_then(|it| it.get("requested-chassis")?.as_str());
    let (Some(chassis), Some(switch)) = (chassis, port.get("datapath")) else {
        return Ok(None);
    };
    let rows = find("Chassis_Template_Var", Condition::equal("chassis", chassis)).await?;
    let variables = rows.iter().filter_map(|it| it.get("variables"));
    let called = request.destination;
    let vips = variables
        .flat_map(Datum::pairs)
        .filter_map(|(name, value)| {
            let is_called = value.as_str()?.parse() == Ok(called.ip());
            is_called.then_some(format!("^{}:{}", name.as_str()?, called.port()))
        });
    let vips = Vec::from_iter(vips);
    let has_switch = Condition::includes("datapaths", switch.clone());
    let groups = find("Logical_DP_Group", has_switch).await?;
    Ok(balancers.iter().find_map(|row| {
        let group = row.get("ls_datapath_group")?;
        let is_here = groups.iter().any(|it| it.get("_uuid") == Some(group));
        let has_protocol = row.get("protocol")?.as_str() == request.protocol.map(|it| it.as_str());
        let served = row.get("vips").filter(|_| is_here && has_protocol)?;
        let list = vips.iter().find_map(|vip| served.get(vip)?.as_str())?;
        Some(list.split(',').filter_map(|it| it.parse().ok()).collect())
    }))
}
