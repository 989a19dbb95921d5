//! The lab's cluster DNS server. It answers with the cluster IPs of Services, over UDP.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::TryStreamExt;
use hickory_proto::op::{Message, Metadata, ResponseCode};
use hickory_proto::rr::{RData, Record};
use k8s_openapi::api::core::v1::Service;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client, ResourceExt};
use ovnkube_e2e::lab::CLUSTER_DOMAIN;
use tokio::net::UdpSocket;

const TTL_SECONDS: u32 = 5;

/// The cluster IPs of each Service, by its full name. `None` until they have been listed.
type Names = RefCell<Option<BTreeMap<String, Vec<IpAddr>>>>;

pub fn serve() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let services = Api::all(Client::try_default().await?);
        let names = Names::default();
        let follow = async {
            loop {
                if let Err(error) = list_and_watch(&services, &names).await {
                    eprintln!("watching Services: {error:#}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        };
        tokio::select! {
            ended = follow => ended,
            ended = answer_queries(&names) => ended,
        }
    })
}

async fn list_and_watch(services: &Api<Service>, names: &Names) -> Result<()> {
    let list = services.list(&ListParams::default()).await?;
    names.replace(Some(list.iter().map(name_and_addresses).collect()));
    let version = list.metadata.resource_version.unwrap_or_default();
    // The short timeout limits how long a silently dropped connection goes unnoticed.
    let params = WatchParams::default().timeout(20);
    let mut events = pin!(services.watch(&params, &version).await?);
    let patience = Duration::from_secs(25);
    while let Some(event) = tokio::time::timeout(patience, events.try_next()).await?? {
        let mut names = names.borrow_mut();
        let names = names.get_or_insert_default();
        match event {
            WatchEvent::Added(service) | WatchEvent::Modified(service) => {
                names.extend([name_and_addresses(&service)]);
            }
            WatchEvent::Deleted(service) => {
                names.remove(&name_and_addresses(&service).0);
            }
            WatchEvent::Bookmark(_) => {}
            WatchEvent::Error(status) => bail!("{status:?}"),
        }
    }
    Ok(())
}

fn name_and_addresses(service: &Service) -> (String, Vec<IpAddr>) {
    let namespace = service.namespace().unwrap_or_default();
    let name = format!("{}.{namespace}.svc.{CLUSTER_DOMAIN}.", service.name_any());
    let ips = service.spec.iter().flat_map(|spec| &spec.cluster_ips);
    // A headless Service has "None" here.
    (name, ips.flatten().flat_map(|ip| ip.parse()).collect())
}

async fn answer_queries(names: &Names) -> Result<()> {
    let socket = UdpSocket::bind("[::]:53").await?;
    let mut packet = [0; 4096];
    loop {
        let (size, client) = socket.recv_from(&mut packet).await?;
        if let Some(reply) = reply_to(&packet[..size], names) {
            // A failed send is ignored, since the client will ask again.
            socket.send_to(&reply, client).await.ok();
        }
    }
}

fn reply_to(packet: &[u8], names: &Names) -> Option<Vec<u8>> {
    let mut request = Message::from_vec(packet).ok()?;
    let query = request.queries.pop()?;
    let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&request.metadata);
    reply.metadata.authoritative = true;
    let name = query.name.to_lowercase().to_ascii();
    match names.borrow().as_ref().map(|names| names.get(&name)) {
        None => reply.metadata.response_code = ResponseCode::ServFail,
        Some(None) => reply.metadata.response_code = ResponseCode::NXDomain,
        Some(Some(ips)) => {
            let data = ips.iter().map(|&ip| RData::from(ip));
            let asked = data.filter(|data| data.record_type() == query.query_type);
            reply.add_answers(
                asked.map(|data| Record::from_rdata(query.name.clone(), TTL_SECONDS, data)),
            );
        }
    }
    reply.add_query(query);
    reply.to_vec().ok()
}
