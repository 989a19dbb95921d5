//! DNSNameResolver objects, judged by `ovn-trace`.

use anyhow::Result;
use ovnkube_e2e::objects::{self, With, named};
use ovnkube_e2e::{ControlPlane, Kind, Verdict, eventually_eq};
use serde_json::json;

use crate::expect::add_pod;

#[test]
fn a_firewalls_name_follows_its_dns_name_resolver() -> Result<()> {
    const RESOLVER: &str = "ovn-kubernetes/cdn";
    const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
    let plane = ControlPlane::with_northd()?;
    let api = &plane.api;
    api.install_crds(&[Kind::EGRESS_FIREWALL, Kind::DNS_NAME_RESOLVER])?;
    let flags = ["--enable-egress-firewall", "--enable-dns-name-resolver"];
    let _controller = plane.start_controller(&flags)?;
    plane.add_node(0)?;
    api.create(&objects::namespace("shop"))?;
    add_pod(&plane, "shop/web", "node0")?;
    let passes = |ip| {
        let trace = (plane.ovn).connect("shop_web", "tcp", &format!("{ip}:443"), &[])?;
        anyhow::Ok(trace.verdict != Verdict::Dropped)
    };
    let expect = |what, wanted: [bool; 2]| {
        eventually_eq(what, wanted, || {
            Ok([passes(ADDRESSES[0])?, passes(ADDRESSES[1])?])
        })
    };
    expect("no firewall", [true, true])?;

    let rules = json!([
        {"type": "Allow", "to": {"dnsName": "*.cdn.test"}},
        {"type": "Deny", "to": {"cidrSelector": "0.0.0.0/0"}},
    ]);
    let firewall = named(Kind::EGRESS_FIREWALL, "shop/default");
    api.create(&firewall.with(json!({"spec": {"egress": rules}})))?;
    expect("a name with no address", [false, false])?;

    let resolver = named(Kind::DNS_NAME_RESOLVER, RESOLVER);
    api.create(&resolver.with(json!({"spec": {"name": "*.cdn.test."}})))?;
    for (ip, wanted) in ADDRESSES.into_iter().zip([[true, false], [false, true]]) {
        let resolved = json!({"dnsName": "a.cdn.test.", "resolvedAddresses": [{"ip": ip}]});
        let status = json!({"resolvedNames": [resolved]});
        api.patch_status(Kind::DNS_NAME_RESOLVER, RESOLVER, &status)?;
        expect("the resolved address alone", wanted)?;
    }
    api.delete(Kind::DNS_NAME_RESOLVER, RESOLVER)?;
    expect("the resolver to be gone", [false, false])
}
