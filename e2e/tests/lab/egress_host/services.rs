//! EgressService. Each step starts from where the one before has left the cluster.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, Namespace, Protocol};
use ovnkube_e2e::objects::With;
use ovnkube_e2e::{Kind, eventually, eventually_eq};
use serde_json::{Value, json};

use super::outside::{Flow, Outside};
use super::{SECOND_LINK, assign_to, create_egress_ip, on_network};

struct Scene<'a> {
    lab: &'a Lab,
    /// Of the Service and of its EgressService.
    key: String,
    ingress: Vec<IpAddr>,
    /// Of the pods on `n1` and on `n2`.
    flows: [Flow<'a>; 2],
}

pub fn run(lab: &Lab, outside: &Outside) -> Result<()> {
    let (api, namespace) = (lab.api()?, lab.namespace("services")?);
    let [on_n1, on_n2] =
        namespace.run(["n1", "n2"].map(|node| namespace.pod(&format!("web-{node}"), node)))?;
    let scene = Scene {
        lab,
        key: namespace.key("web"),
        ingress: vec!["203.0.113.7".parse()?, "2001:db8:1::7".parse()?],
        // The replies to this source port look like requests to the Service.
        flows: [outside.flow(&on_n1, 80)?, outside.flow(&on_n2, 80)?],
    };
    api.create(
        &namespace
            .service("web")
            .with(json!({"spec": {"type": "LoadBalancer"}})),
    )?;
    let ingress = Value::from_iter(scene.ingress.iter().map(|ip| json!({"ip": ip})));
    api.patch_status(
        Kind::SERVICE,
        &scene.key,
        &json!({"loadBalancer": {"ingress": ingress}}),
    )?;
    for node in lab.nodes() {
        node.sh(&format!(
            "ip route add default via 172.19.0.1 dev {SECOND_LINK} table 100
             ip route add default via fd00:19::1 dev {SECOND_LINK} table 100"
        ))?;
    }

    let egress_ip = on_network(1, 40)?;
    create_egress_ip(lab, "web", &egress_ip)?;
    assign_to(lab, Some("n1"))?;
    scene.all_leave_as(&egress_ip)?;
    outside.forget()?;
    scene.host_on("n1", None)?;
    scene.all_leave_as(&scene.ingress).context("on n1")?;
    scene.ensure_only(&[("eth1", &egress_ip), ("eth0", &scene.ingress)])?;
    outside.forget()?;
    scene.the_service_answers().context("on n1")?;

    scene.host_on("n2", None)?;
    scene.all_leave_as(&scene.ingress).context("on n2")?;
    scene.the_service_answers().context("on n2")?;
    (scene.a_pod_has_no_other_address_in_its_life(&namespace, outside)).context("a short life")?;
    scene.put(json!({"nodeSelector": {"matchLabels": {"no": "node"}}}), "")?;
    scene
        .flows
        .iter()
        .try_for_each(Flow::is_dropped)
        .context("with no host")?;
    scene.ensure_only(&[("eth0", &scene.ingress)])?;
    api.delete(Kind::EGRESS_IP, "web")?;
    assign_to(lab, None)?;

    outside.forget()?;
    scene
        .a_named_table_is_used_once_it_is_known()
        .context("with a table")?;
    scene
        .by_network_a_pod_leaves_its_own_node()
        .context("by Network")?;
    api.delete(Kind::EGRESS_SERVICE, &scene.key)?;
    for (flow, node) in scene.flows.iter().zip(lab.nodes()) {
        flow.leaves_as(&lab.addresses(&node)?)?;
        eventually_eq("the rules to go", false, || {
            Ok(node.sh("ip -4 rule; ip -6 rule")?.contains("proto"))
        })?;
    }
    Ok(())
}

impl Scene<'_> {
    fn all_leave_as(&self, sources: &[IpAddr]) -> Result<()> {
        self.flows
            .iter()
            .try_for_each(|flow| flow.leaves_as(sources))
    }

    fn ensure_only(&self, allowed: &[(&str, &[IpAddr])]) -> Result<()> {
        self.flows
            .iter()
            .try_for_each(|flow| flow.ensure_only(allowed))
    }

    /// Writes the EgressService, and waits until its status names `host`.
    fn put(&self, spec: Value, host: &str) -> Result<()> {
        let api = self.lab.api()?;
        api.put_spec(Kind::EGRESS_SERVICE, &self.key, spec)?;
        eventually_eq("the EgressService's host", host, || {
            let object = api.get(Kind::EGRESS_SERVICE, &self.key)?;
            Ok(object["status"]["host"]
                .as_str()
                .unwrap_or_default()
                .to_owned())
        })
    }

    /// Also does the load balancer's part, which is to attract the ingress addresses to the host.
    fn host_on(&self, name: &str, table: Option<&str>) -> Result<()> {
        let node = self.lab.host(name);
        let next_hops = match table {
            Some(_) => self.lab.second_addresses(&node)?,
            None => self.lab.addresses(&node)?,
        };
        for (address, next_hop) in self.ingress.iter().zip(next_hops) {
            (self.lab.host("ext")).sh(&format!("ip route replace {address} via {next_hop}"))?;
        }
        let selector = json!({"matchLabels": {"kubernetes.io/hostname": name}});
        self.put(
            json!({"nodeSelector": selector}).with(json!({"network": table})),
            name,
        )
    }

    /// A client outside is answered under both traffic policies, and under `Local` keeps its address.
    fn the_service_answers(&self) -> Result<()> {
        let ext = self.lab.host("ext");
        let clients = [self.lab.addresses(&ext)?, self.lab.second_addresses(&ext)?].concat();
        for policy in ["Local", "Cluster"] {
            let patch = json!({"spec": {"externalTrafficPolicy": policy}});
            self.lab.api()?.patch(Kind::SERVICE, &self.key, &patch)?;
            for &address in &self.ingress {
                eventually(&format!("an answer under {policy}"), || {
                    let answer = ext.netns()?.ask(Protocol::Tcp, (address, 80))?;
                    ensure!(
                        clients.contains(&answer.client) == (policy == "Local"),
                        "{answer:?}"
                    );
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// No slice lists the pod when it starts to send, and it is deleted by force while OVN lags.
    fn a_pod_has_no_other_address_in_its_life(
        &self,
        namespace: &Namespace,
        outside: &Outside,
    ) -> Result<()> {
        let slices = self.lab.host("cp").daemon("kube-controller-manager");
        slices.pause()?;
        let [pod] = namespace.run([namespace.pod("web-brief", "n2")])?;
        let flow = outside.flow(&pod, 0)?;
        flow.leaves_as(&self.ingress)?;
        slices.resume()?;

        let ovn_controller = self.lab.host("n2").daemon("ovn-controller");
        ovn_controller.pause()?;
        (self.lab.api()?).delete(Kind::POD, &namespace.key(&pod.name))?;
        flow.is_dropped()?;
        ovn_controller.resume()?;
        flow.ensure_only(&[("eth0", &self.ingress)])
    }

    fn wait_for_event(&self, reason: &str) -> Result<()> {
        eventually(&format!("the Event {reason}"), || {
            let events = self.lab.api()?.events(Kind::EGRESS_SERVICE, &self.key)?;
            ensure!(events.iter().any(|it| it["reason"] == reason), "{events:?}");
            Ok(())
        })
    }

    fn a_named_table_is_used_once_it_is_known(&self) -> Result<()> {
        let name_table = |node| {
            let script = "mkdir -p /etc/iproute2/rt_tables.d; echo 100 blue >/etc/iproute2/rt_tables.d/lab.conf";
            self.lab.host(node).sh(script)
        };
        self.host_on("n1", Some("blue"))?;
        self.wait_for_event("UnknownRoutingTable")?;
        self.flows.iter().try_for_each(Flow::is_dropped)?;
        self.ensure_only(&[])?;
        name_table("n1")?;
        self.all_leave_as(&self.ingress)?;

        name_table("n2")?;
        self.host_on("n2", Some("blue"))?;
        self.all_leave_as(&self.ingress)?;
        self.the_service_answers()?;
        self.ensure_only(&[("eth1", &self.ingress)])
    }

    fn by_network_a_pod_leaves_its_own_node(&self) -> Result<()> {
        self.put(json!({"sourceIPBy": "Network", "network": "100"}), "ALL")?;
        let own = self.lab.second_addresses(&self.lab.host("n2"))?;
        self.flows[1].leaves_as(&own)?;
        self.flows[1].arrives_by("eth1", &own)?;
        // In shared mode the host never sees the pod's traffic.
        self.wait_for_event("UnsupportedGatewayMode")?;
        self.flows[0].leaves_as(&self.lab.addresses(&self.lab.host("n1"))?)
    }
}
