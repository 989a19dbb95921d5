//! The harness itself: a fault in it could make any other test pass for the wrong reason.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Api, ControlPlane, Databases, Kind, Relay, Verdict, eventually};
use serde_json::json;

#[test]
fn a_reused_api_server_is_empty() -> Result<()> {
    for _ in 0..2 {
        let plane = ControlPlane::start()?;
        let api = &plane.api;
        assert!(api.list(Kind::POD)?.is_empty());
        assert!(api.get(Kind::NAMESPACE, "default")?["metadata"]["annotations"].is_null());

        // Creating any of these a second time would be refused.
        plane.add_node(0)?;
        api.create(&objects::namespace("shop"))?;
        let held = json!({"metadata": {"finalizers": ["example.com/held"]}});
        api.create(&objects::pod("shop/web", "node0").with(held))?;
        api.create(&objects::service(
            "shop/web",
            &["172.30.0.10", "fd00:172:30::10"],
        ))?;
        api.create(&objects::endpoint_slice(
            "shop/web-1",
            "web",
            &["10.128.0.3"],
        ))?;
        api.patch_status(Kind::POD, "shop/web", &objects::running(&["10.128.0.3"]))?;
        api.annotate(Kind::NAMESPACE, "default", "left", Some("behind"))?;

        let (relay, kubeconfig) = plane.api_relay()?;
        let relayed = Api::connect(&kubeconfig)?;
        assert!(relayed.find(Kind::NODE, "node0")?.is_some());
        relay.cut();
        assert!(relayed.find(Kind::NODE, "node0").is_err());
    }
    Ok(())
}

#[test]
fn a_trace_tells_delivery_from_a_drop_and_a_rejection() -> Result<()> {
    let mut databases = Databases::start()?;
    databases.start_northd()?;
    let ovn = databases.ovn();
    let nbctl = |line: &str| ovn.nbctl(&line.split_whitespace().collect::<Vec<_>>());
    nbctl("lr-add router")?;
    for (n, pod) in [(1, "a"), (2, "b")] {
        nbctl(&format!(
            "ls-add n{n} -- lrp-add router rtos-n{n} 0a:00:00:00:0{n}:01 10.0.{n}.1/24
             -- lsp-add n{n} stor-n{n} -- lsp-set-type stor-n{n} router
             -- lsp-set-addresses stor-n{n} router -- lsp-set-options stor-n{n} router-port=rtos-n{n}
             -- lsp-add n{n} {pod}"
        ))?;
        ovn.nbctl(&[
            "lsp-set-addresses",
            pod,
            &format!("0a:00:00:00:0{n}:03 10.0.{n}.3"),
        ])?;
    }
    nbctl("acl-add n2 to-lport 1 tcp.dst==81 drop -- acl-add n2 to-lport 1 tcp.dst==82 reject")?;
    nbctl("lb-add web 172.30.0.10:80 10.0.2.3:80 -- ls-lb-add n1 web")?;
    nbctl(r#"set load_balancer web options:reject=true vips:"172.30.0.11:80"="""#)?;

    for (to, verdict) in [
        ("10.0.2.3:80", Verdict::to("b")),
        ("10.0.2.3:81", Verdict::Dropped),
        ("10.0.2.3:82", Verdict::Rejected),
        ("172.30.0.10:80", Verdict::to("b")),
        ("172.30.0.11:80", Verdict::Rejected),
    ] {
        let trace = ovn.connect("a", "tcp", to, &[])?;
        assert_eq!(trace.verdict, verdict, "{}", trace.text);
    }
    assert!(ovn.trace("n1", "nonsense", &[]).is_err());

    let dump = ovn.dump()?;
    let switch = dump.row("Logical_Switch", "n2")?;
    assert_eq!(
        switch["ports"],
        json!(["Logical_Switch_Port:b", "Logical_Switch_Port:stor-n2"])
    );
    assert_eq!(switch["acls"][0]["match"], "tcp.dst==81");
    Ok(())
}

#[test]
fn a_relay_delays_and_loses_replies() -> Result<()> {
    let databases = Databases::start()?;
    let ovn = databases.ovn();
    let relay = Relay::in_front_of(&ovn.nb)?;
    let mut client = TcpStream::connect(relay.address())?;
    let add_switch = |name: &str| {
        let insert = json!({"op": "insert", "table": "Logical_Switch", "row": {"name": name}});
        json!({"id": 1, "method": "transact", "params": ["OVN_Northbound", insert]}).to_string()
    };
    let mut reply = [0; 1024];

    relay.stall();
    client.write_all(add_switch("late").as_bytes())?;
    client.set_read_timeout(Some(Duration::from_millis(100)))?;
    assert_eq!(
        client.read(&mut reply).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    client.set_read_timeout(None)?;
    relay.heal();
    assert!(client.read(&mut reply)? > 0);

    relay.drop_replies();
    client.write_all(add_switch("unanswered").as_bytes())?;
    eventually("the reply to be lost", || {
        ensure!(relay.dropped_bytes() > 0);
        Ok(())
    })?;
    relay.heal();
    assert_eq!(client.read(&mut reply)?, 0);
    assert_eq!(ovn.dump()?.names("Logical_Switch"), ["late", "unanswered"]);
    Ok(())
}
