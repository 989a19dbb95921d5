//! `flows`, from a workstation, and what the agent does for it.

mod export;
mod flood;

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::path::PathBuf;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, Netns, PORT, Protocol, Workstation};
use ovnkube_e2e::objects::{app, network_policy};
use ovnkube_e2e::{Kind, Run, eventually, members};
use serde_json::{Value, json};

/// A `flows --follow -ojson`. Dropping it kills it.
pub struct Watcher {
    process: Child,
    output: PathBuf,
}

impl Watcher {
    /// Returns once every node samples.
    pub fn start(workstation: &Workstation, name: &str, flags: &str) -> Result<Self> {
        let output = workstation.folder().join(name);
        let progress = output.with_extension("progress");
        let mut command = workstation.command(&format!("flows --follow -ojson {flags}"))?;
        command.stdout(File::create(&output)?);
        let process = command.stderr(File::create(&progress)?).spawn()?;
        let watcher = Self { process, output };
        eventually("the nodes to be reached", || {
            let text = fs::read_to_string(&progress)?;
            let is_complete = text.ends_with("1 of 1\n") || text.ends_with("2 of 2\n");
            ensure!(is_complete && !text.contains("left out"), "{text}");
            Ok(())
        })?;
        Ok(watcher)
    }

    pub fn lines(&self) -> Result<Vec<Value>> {
        let text = fs::read_to_string(&self.output)?;
        Ok((text.lines().map(serde_json::from_str)).collect::<Result<_, _>>()?)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub fn udp_socket(from: &Netns) -> Result<UdpSocket> {
    from.enter(|| Ok(UdpSocket::bind("[::]:0")?))
}

/// Such as `dropped client > web 8080/udp via web:80 by NetworkPolicy only-http ingress[null]`.
pub fn summary(line: &Value) -> String {
    let short = |name: &Value| Some(name.as_str()?.rsplit('/').next()?.to_owned());
    let end = |end: &Value| short(&end["name"]).unwrap_or_else(|| "outside".to_owned());
    let (verdict, protocol) = (&line["verdict"], &line["protocol"]);
    let (from, to) = (end(&line["source"]), end(&line["destination"]));
    let mut text = format!(
        "{verdict} {from} > {to} {}/{protocol}",
        line["destination"]["port"]
    );
    if let Some(service) = short(&line["service"]["name"]) {
        text += &format!(" via {service}:{}", line["service"]["port"]);
    }
    for rule in members(&line["rules"]) {
        let (kind, policy) = (&rule["kind"], short(&rule["policy"]).unwrap_or_default());
        text += &format!(
            " by {kind} {policy} {}[{}]",
            rule["direction"], rule["rule"]
        );
    }
    text.replace('"', "")
}

#[test]
fn connections_are_shown_with_the_rules_that_decided() -> Result<()> {
    let lab = Lab::shared()?;
    let (api, ns) = (lab.api()?, lab.namespace("flows")?);
    api.install_crds(&[
        Kind::ADMIN_POLICY,
        Kind::CLUSTER_POLICY,
        Kind::EGRESS_FIREWALL,
    ])?;
    let (workstation, name) = (lab.workstation()?, &ns.name);
    // The watcher starts first, so it learns of every object by its watches.
    let watcher = Watcher::start(&workstation, "all", &format!("-n {name}"))?;
    let pods = [("client", "n1"), ("web", "n2"), ("db", "n1")];
    let [client, web, db] = ns.run(pods.map(|(name, node)| ns.pod(name, node)))?;
    let cluster_ips = ns.expose(&ns.service("web"))?;
    let outside = lab.addresses(&lab.host("ext"))?;

    let http = json!({"from": [{"podSelector": app("client")}], "ports": [{"port": "http"}]});
    let only_http = json!({"podSelector": app("web"), "ingress": [{"ports": [{"port": 1}]}, http]});
    api.create(&network_policy(&ns.key("only-http"), only_http))?;
    let here = json!({"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": name}}});
    let port = json!({"portNumber": {"protocol": "UDP", "port": 7001}});
    let deny = json!({"action": "Deny", "to": [here], "ports": [port]});
    let admin = json!({"priority": 900, "subject": here, "egress": [deny]});
    api.put_spec(Kind::ADMIN_POLICY, name, admin)?;
    let port = json!({"udp": {"destinationPort": {"number": 7002}}});
    let deny = json!({"action": "Deny", "from": [here], "protocols": [port]});
    let baseline = json!({"tier": "Baseline", "priority": 900, "subject": here, "ingress": [deny]});
    api.put_spec(Kind::CLUSTER_POLICY, name, baseline)?;
    let deny = ["0.0.0.0/0", "::/0"].map(|it| json!({"type": "Deny", "to": {"cidrSelector": it}}));
    api.put_spec(
        Kind::EGRESS_FIREWALL,
        &ns.key("default"),
        json!({"egress": deny}),
    )?;

    let isolated = "by NetworkPolicy only-http ingress[null]";
    let seen = eventually("every verdict in both families", || {
        let mut wanted = Vec::new();
        for family in 0..2 {
            let service = SocketAddr::new(cluster_ips[family], 80);
            client.netns.reach(Protocol::Tcp, service)?;
            let to_db = |port| SocketAddr::new(db.ips[family], port);
            let denied = [
                service,
                to_db(7001),
                to_db(7002),
                (outside[family], 7003).into(),
            ];
            for address in denied.into_iter().chain([to_db(PORT)]) {
                udp_socket(&client.netns)?.send_to(b"?", address)?;
            }
            let ping = format!("ping -c1 -W0.01 {} || true", web.ips[family]);
            client.netns.sh(&ping)?;
            let icmp = ["icmp", "icmpv6"][family];
            let lines = [
                "allowed client > web 8080/tcp via web:80 by NetworkPolicy only-http ingress[1]"
                    .into(),
                "allowed client > db 8080/udp".into(),
                format!("dropped client > web 8080/udp via web:80 {isolated}"),
                format!("dropped client > web null/{icmp} {isolated}"),
                format!("dropped client > db 7001/udp by AdminNetworkPolicy {name} egress[0]"),
                format!("dropped client > db 7002/udp by ClusterNetworkPolicy {name} ingress[0]"),
                format!(
                    "dropped client > outside 7003/udp by EgressFirewall default egress[{family}]"
                ),
            ];
            wanted.extend(lines.map(|line| (client.ips[family].to_string(), line)));
        }
        let lines = watcher.lines()?;
        let found = Vec::from_iter(
            lines
                .iter()
                .map(|it| (&it["source"]["address"], summary(it))),
        );
        wanted.retain(|(from, line)| !found.iter().any(|it| it.0 == from && it.1 == *line));
        ensure!(wanted.is_empty(), "no {wanted:#?} in {found:#?}");
        Ok(lines)
    });
    api.delete(Kind::ADMIN_POLICY, name)?;
    api.delete(Kind::CLUSTER_POLICY, name)?;
    for line in seen?.iter().filter(|line| line["missed"].is_null()) {
        assert!(line.to_string().contains(name), "{line}");
    }
    a_lost_node_is_followed_again(&lab, &watcher, name, &client.netns, outside[0])?;
    drop(watcher);

    // One connection stays open to each server, and the new policy spares the one to `db`.
    let open = [(cluster_ips[0], 80), (db.ips[1], PORT)].map(|address| {
        let patience = Duration::from_secs(30);
        (client.netns).enter(|| Ok(TcpStream::connect_timeout(&address.into(), patience)?))
    });
    let open = open.into_iter().collect::<Result<Vec<_>>>()?;
    let what_if = |spec: Value| {
        let policy = network_policy(&ns.key("only-http"), spec).to_string();
        fs::write(workstation.folder().join("new.json"), policy)?;
        let mut command = workstation.command("flows --what-if -f new.json -ojson")?;
        let output = command.output()?;
        let answer: Value =
            serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
        anyhow::Ok((output.status.code(), answer))
    };
    let (status, answer) = what_if(json!({"podSelector": app("web")}))?;
    // Datagrams that were sent before the policy took effect may count as open too.
    let cut = Vec::from_iter(
        members(&answer["cut"])
            .iter()
            .filter(|it| it["protocol"] == "tcp"),
    );
    let line = format!("dropped client > web 8080/tcp via web:80 {isolated}");
    assert_eq!(
        Vec::from_iter(cut.iter().map(|it| summary(it))),
        [line],
        "{answer:#}"
    );
    assert_eq!(cut[0]["source"]["port"], open[0].local_addr()?.port());
    assert_eq!(status, Some(1));
    let (status, answer) = what_if(json!({"podSelector": app("web"), "ingress": [{}]}))?;
    assert_eq!(
        (status, &answer["cut"]),
        (Some(0), &json!([])),
        "{answer:#}"
    );

    let words = format!("flows -omap --duration=1 --pod={name}/client --port=80 --verdict=allowed");
    let map = workstation.command(&words)?.run()?;
    assert!(map.starts_with(&format!("{name}/client\n")), "{map}");
    assert!(
        map.contains(&format!("  -> svc/{name}/web 80/tcp  ALLOWED ")),
        "{map}"
    );
    assert!(!map.contains("/db") && !map.contains("UNANSWERED"), "{map}");
    Ok(())
}

/// Kills the watcher's process on `n1`, where an egress firewall drops what `client` sends `outside`.
fn a_lost_node_is_followed_again(
    lab: &Lab,
    watcher: &Watcher,
    namespace: &str,
    client: &Netns,
    outside: IpAddr,
) -> Result<()> {
    let (n1, flag) = (lab.host("n1"), format!("\0--namespace={namespace}\0"));
    let is_the_watchers = |entry: &fs::DirEntry| {
        let arguments = fs::read_to_string(entry.path().join("cmdline")).unwrap_or_default();
        arguments.contains("\0--local\0") && arguments.contains(&flag)
    };
    let process = fs::read_dir(n1.path("/proc")?)?
        .flatten()
        .find(is_the_watchers);
    let pid = process.context("no process watches n1")?.file_name();
    n1.sh(&format!("kill -KILL {}", pid.display()))?;
    eventually("a drop after the loss", || {
        let progress = fs::read_to_string(watcher.output.with_extension("progress"))?;
        ensure!(progress.contains("n1 is left out"), "{progress}");
        udp_socket(client)?.send_to(b"?", (outside, 7004))?;
        let lines = watcher.lines()?;
        ensure!(
            lines
                .iter()
                .any(|it| summary(it).starts_with("dropped client > outside 7004/udp"))
        );
        Ok(())
    })
}
