//! EgressFirewall, with real packets.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use ipnetwork::IpNetwork;
use ovnkube_e2e::lab::{Lab, Netns, PORT, Protocol};
use ovnkube_e2e::objects::{With, app};
use ovnkube_e2e::{Kind, eventually};
use serde_json::{Value, json};

use crate::policy::{Probe, expect};

const HOST_PORT: u16 = 8092;

fn everywhere(r#type: &str) -> [Value; 2] {
    ["0.0.0.0/0", "::/0"].map(|cidr| json!({"type": r#type, "to": {"cidrSelector": cidr}}))
}

#[test]
fn a_firewall_judges_hosts_and_the_outside_and_spares_pods_services_and_replies() -> Result<()> {
    let lab = Lab::shared()?;
    let (api, namespace, free) = (lab.api()?, lab.namespace("walled")?, lab.namespace("free")?);
    api.install_crds(&[Kind::EGRESS_FIREWALL])?;
    let logging = r#"{"deny": "alert"}"#;
    api.annotate(
        Kind::NAMESPACE,
        &namespace.name,
        "k8s.ovn.org/acl-logging",
        Some(logging),
    )?;
    let [client] = namespace.run([namespace.pod("client", "n1")])?;
    let [web] = free.run([free.pod("web", "n1")])?;
    let cluster_ips = free.expose(&free.service("web"))?;
    let local = json!({"spec": {"type": "NodePort", "externalTrafficPolicy": "Local"}});
    let mut service = api.create(&namespace.service("client").with(local))?;
    let node_port: u16 = serde_json::from_value(service["spec"]["ports"][0]["nodePort"].take())?;
    let hosts = ["n1", "n2", "ext"].map(|name| lab.host(name));
    let servers = hosts
        .iter()
        .map(|host| lab.serve(host, HOST_PORT))
        .collect::<Result<Vec<_>>>()?;
    let outside = hosts[2].netns()?;
    let [n1, n2, ext] = [
        lab.addresses(&hosts[0])?,
        lab.addresses(&hosts[1])?,
        lab.addresses(&hosts[2])?,
    ];

    let key = namespace.key("default");
    // The client's verdicts: to n1, to n2, to ext by TCP, to ext by UDP, and to the pod `web`.
    let check = |what, rules: Vec<Value>, [to_n1, to_n2, tcp, udp, to_web]: [bool; 5]| {
        api.put_spec(Kind::EGRESS_FIREWALL, &key, json!({"egress": rules}))?;
        let targets: [(&Netns, &[IpAddr], _, _, _); 8] = [
            (&client.netns, &n1, HOST_PORT, Protocol::Tcp, to_n1),
            (&client.netns, &n2, HOST_PORT, Protocol::Tcp, to_n2),
            (&client.netns, &ext, HOST_PORT, Protocol::Tcp, tcp),
            (&client.netns, &ext, HOST_PORT, Protocol::Udp, udp),
            (&client.netns, &web.ips, PORT, Protocol::Tcp, to_web),
            (&client.netns, &cluster_ips, 80, Protocol::Tcp, to_web),
            (&web.netns, &ext, HOST_PORT, Protocol::Tcp, true),
            (&outside, &n1, node_port, Protocol::Tcp, true),
        ];
        let probes = targets.into_iter().enumerate().flat_map(
            |(row, (from, ips, port, protocol, answered))| {
                ips.iter().map(move |&ip| Probe {
                    label: format!("target {row}"),
                    from,
                    protocol,
                    to: SocketAddr::new(ip, port),
                    answered,
                })
            },
        );
        expect(what, &Vec::from_iter(probes))
    };
    check("no rule", Vec::new(), [true; 5])?;
    check(
        "deny all",
        everywhere("Deny").into(),
        [false, false, false, false, true],
    )?;
    let n2_only = json!({"type": "Allow", "to": {"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "n2"}}}});
    let udp_only = ext.iter().map(|&ip| {
        let ports = json!([{"protocol": "TCP", "port": 1}, {"protocol": "UDP", "port": HOST_PORT}]);
        json!({"type": "Allow", "to": {"cidrSelector": IpNetwork::from(ip)}, "ports": ports})
    });
    let exceptions = Vec::from_iter(udp_only.chain([n2_only]));
    let rules = [&exceptions[..], &everywhere("Deny")].concat();
    check("exceptions", rules, [false, true, false, true, true])?;
    check("the last rules deleted", exceptions, [true; 5])?;

    let isolated = json!({"podSelector": app("web"), "policyTypes": ["Ingress"]});
    api.put_spec(Kind::NETWORK_POLICY, &free.key("isolated"), isolated)?;
    check(
        "an Allow opens no pod",
        everywhere("Allow").into(),
        [true, true, true, true, false],
    )?;

    api.delete(Kind::EGRESS_FIREWALL, &key)?;
    servers.iter().try_for_each(|server| server.remove())?;
    eventually("the verdict in ovn-controller's log", || {
        let line = format!(
            "name=\"EF:{}:0\", verdict=drop, severity=alert",
            namespace.name
        );
        ensure!(
            hosts[0].daemon("ovn-controller").log()?.contains(&line),
            "no {line}"
        );
        Ok(())
    })
}
