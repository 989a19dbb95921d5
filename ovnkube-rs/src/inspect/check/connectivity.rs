//! Real traffic between test pods. They report through their termination messages, so the API
//! server need not be able to reach a kubelet.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::api_server::api::Api;
use crate::net::Family;
use crate::node::Check;

const OPEN_PORT: u16 = 8080;
/// The servers listen here too, and the policy does not allow it.
const CLOSED_PORT: u16 = 8081;
const POLL: Duration = Duration::from_millis(250);
const SERVER_SCRIPT: &str = r#"httpd -p "$1" -h /etc && exec httpd -f -p "$2" -h /etc"#;
/// The client's script. It takes `TRIES URL` pairs, and reports the indexes of the URLs that
/// answered.
const CLIENT_SCRIPT: &str = r#"ask() {
    for _ in $(seq "$2"); do
        timeout 2 wget -q -O /dev/null "$3" && echo "$1" >>/dev/termination-log && return
        sleep 1
    done
}
number=0
while [ $# -gt 0 ]; do ask "$number" "$1" "$2" & number=$((number + 1)); shift 2; done
wait"#;

#[derive(Debug, Args)]
pub(super) struct ConnectivityOptions {
    /// The test pods' image, which must hold BusyBox
    #[arg(long, default_value = "busybox:1.37", requires = "connectivity")]
    image: String,
    /// How many of the ready Linux nodes get test pods
    #[arg(
        long,
        value_name = "COUNT",
        default_value = "3",
        requires = "connectivity"
    )]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=100))]
    nodes: u8,
    /// How long a test pod may take to start
    #[arg(
        long,
        value_name = "SECONDS",
        default_value = "120",
        requires = "connectivity"
    )]
    timeout: u16,
}

struct Probe {
    name: String,
    target: SocketAddr,
    is_allowed: bool,
}

/// The temporary namespace that holds the test pods.
struct TestNamespace<'a> {
    options: &'a ConnectivityOptions,
    api: &'a Api,
    name: String,
}

impl ConnectivityOptions {
    pub async fn run(&self, api: &Api, interrupt: impl Future<Output = ()>) -> Result<Vec<Check>> {
        let nodes = self.choose_nodes(api).await?;
        let namespace = json!({"metadata": {"generateName": "ovnkube-check-"}});
        let namespace: Value = api.create("/api/v1/namespaces", &namespace).await?;
        let name = namespace["metadata"]["name"].as_str();
        let test_namespace = TestNamespace {
            options: self,
            api,
            name: name.context("the new namespace has no name")?.to_owned(),
        };
        let checks = tokio::select! {
            checks = test_namespace.run_probes(&nodes) => checks,
            () = interrupt => Err(anyhow!("interrupted")),
        };
        let removal = api.delete(&test_namespace.path("")).await;
        removal.with_context(|| format!("namespace {} is left; delete it", test_namespace.name))?;
        checks
    }

    async fn choose_nodes(&self, api: &Api) -> Result<Vec<String>> {
        let path = "/api/v1/nodes?labelSelector=kubernetes.io/os%3Dlinux";
        let nodes: Value = api.get(path).await?;
        let is_ready = |it: &Value| it["type"] == "Ready" && it["status"] == "True";
        let ready = items(&nodes["items"])
            .filter(|node| items(&node["status"]["conditions"]).any(is_ready))
            .map(|node| text(&node["metadata"]["name"]).to_owned());
        let mut ready = Vec::from_iter(ready);
        ensure!(
            !ready.is_empty(),
            "no Linux node is Ready; run `ovnkube-rs status`, and `ovnkube-rs check` on a node"
        );
        fastrand::shuffle(&mut ready);
        ready.truncate(self.nodes.into());
        ready.sort();
        Ok(ready)
    }
}

impl TestNamespace<'_> {
    fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}{rest}", self.name)
    }

    async fn run_probes(&self, nodes: &[String]) -> Result<Vec<Check>> {
        let cluster_ips = self.create_policy_and_service().await?;
        let started = nodes.iter().enumerate().map(|it| self.start_server(it));
        let (mut checks, mut servers) = (Vec::new(), Vec::new());
        for (node, outcome) in nodes.iter().zip(try_join_all(started).await?) {
            servers.extend(outcome.clone().map(|ips| (node.as_str(), ips)));
            let outcome = outcome.map(|_| "it runs".to_owned());
            checks.push(Check::new(format!("a pod starts on {node}"), outcome));
        }
        let clients = (0..servers.len()).map(|index| {
            let probes = probes(index, &servers, &cluster_ips);
            self.run_client(index, servers[index].0, probes)
        });
        checks.extend(try_join_all(clients).await?.into_iter().flatten());
        Ok(checks)
    }

    /// Makes the policy and the Service, and returns the Service's addresses.
    async fn create_policy_and_service(&self) -> Result<Vec<IpAddr>> {
        let servers = json!({"role": "server"});
        let rule = json!({"from": [{"podSelector": {}}], "ports": [{"port": OPEN_PORT}]});
        let policy = json!({
            "metadata": {"name": "one-port"},
            "spec": {"podSelector": {"matchLabels": servers}, "ingress": [rule]},
        });
        let policies = format!("/apis/networking.k8s.io/v1/namespaces/{}", self.name);
        let _: Value = (self
            .api
            .create(&format!("{policies}/networkpolicies"), &policy))
        .await?;
        let service = json!({
            "metadata": {"name": "servers"},
            "spec": {
                "selector": servers,
                "ipFamilyPolicy": "PreferDualStack",
                "ports": [{"port": OPEN_PORT}],
            },
        });
        let service: Value = self.api.create(&self.path("/services"), &service).await?;
        Ok(addresses(items(&service["spec"]["clusterIPs"])))
    }

    /// The server's addresses, or why it does not run.
    async fn start_server(&self, (index, node): (usize, &String)) -> Result<Outcome<Vec<IpAddr>>> {
        let ports = [CLOSED_PORT, OPEN_PORT].map(|port| port.to_string());
        let mut pod = self.pod("server", index, node, SERVER_SCRIPT, ports);
        // The probe proves that the server listens on the closed port, so only the policy can be
        // what blocks it.
        pod["spec"]["containers"][0]["readinessProbe"] =
            json!({"tcpSocket": {"port": CLOSED_PORT}, "periodSeconds": 1});
        self.run_until(pod, |status| {
            let ips = items(&status["podIPs"]).map(|it| &it["ip"]);
            (status["containerStatuses"][0]["ready"] == true).then(|| addresses(ips))
        })
        .await
    }

    async fn run_client(&self, index: usize, node: &str, probes: Vec<Probe>) -> Result<Vec<Check>> {
        let arguments = probes.iter().flat_map(|probe| {
            let tries = if probe.is_allowed { "4" } else { "1" };
            [tries.to_owned(), format!("http://{}/hosts", probe.target)]
        });
        let pod = self.pod("client", index, node, CLIENT_SCRIPT, arguments);
        let report = self.run_until(pod, |status| {
            let ended = status["containerStatuses"][0]["state"].get("terminated")?;
            Some(text(&ended["message"]).to_owned())
        });
        let report = report.await?;
        let checks = probes.into_iter().enumerate().map(|(number, probe)| {
            let target = probe.target;
            let outcome = report.clone().and_then(|report| {
                let answered = report.lines().any(|line| line == number.to_string());
                match (probe.is_allowed, answered) {
                    (true, true) => Ok(format!("{target} answers")),
                    (false, false) => Ok(format!("{target} is closed")),
                    (true, false) => Err(format!("{target} does not answer")),
                    (false, true) => Err(format!("{target} answers, against the policy")),
                }
            });
            Check::new(probe.name, outcome)
        });
        Ok(checks.collect())
    }

    /// A test pod. It meets the restricted Pod Security level, and exits by itself if this process
    /// is killed.
    fn pod(
        &self,
        role: &str,
        index: usize,
        node: &str,
        script: &str,
        arguments: impl IntoIterator<Item = String>,
    ) -> Value {
        // Kubelet expands `$(NAME)`, and reads `$$` as `$`.
        let command = ["sh", "-c", &script.replace('$', "$$"), "sh"].map(String::from);
        json!({
            "metadata": {"name": format!("{role}-{index}"), "labels": {"role": role}},
            "spec": {
                "nodeName": node,
                "restartPolicy": "Never",
                "activeDeadlineSeconds": 3 * u32::from(self.options.timeout) + 60,
                "terminationGracePeriodSeconds": 0,
                "automountServiceAccountToken": false,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{
                    "name": role,
                    "image": self.options.image,
                    "command": Vec::from_iter(command.into_iter().chain(arguments)),
                    "securityContext": {
                        "runAsNonRoot": true,
                        "runAsUser": 65534,
                        "allowPrivilegeEscalation": false,
                        "capabilities": {"drop": ["ALL"]},
                        "seccompProfile": {"type": "RuntimeDefault"},
                    },
                }],
            },
        })
    }

    /// Creates `pod`, and waits until `goal` finds something in its status.
    async fn run_until<T>(
        &self,
        pod: Value,
        goal: impl Fn(&Value) -> Option<T>,
    ) -> Result<Outcome<T>> {
        let deadline = Instant::now() + Duration::from_secs(self.options.timeout.into());
        let name = loop {
            match self.api.create::<Value>(&self.path("/pods"), &pod).await {
                Ok(pod) => break text(&pod["metadata"]["name"]).to_owned(),
                // A new namespace gets its default service account a moment later.
                Err(error) if error.mentions("service") && Instant::now() < deadline => {}
                Err(error) => bail!(error),
            }
            sleep(POLL).await;
        };
        loop {
            let pod: Value = self.api.get(&self.path(&format!("/pods/{name}"))).await?;
            let status = &pod["status"];
            if let Some(found) = goal(status) {
                return Ok(Ok(found));
            } else if Instant::now() > deadline || status["phase"] == "Failed" {
                return Ok(Err(self.why_not_running(&name, status).await?));
            }
            sleep(POLL).await;
        }
    }

    /// Why a pod did not start. Its Events are read now, because they are deleted with the
    /// namespace.
    async fn why_not_running(&self, pod: &str, status: &Value) -> Result<String> {
        let query = format!("/events?fieldSelector=type%3DWarning,involvedObject.name%3D{pod}");
        let events: Value = self.api.get(&self.path(&query)).await?;
        let latest = items(&events["items"]).last();
        let cause = latest.and_then(|event| event["message"].as_str());
        Ok(format!(
            "pod {pod} is {}: {}",
            text(&status["phase"]),
            cause.unwrap_or("no Event says why; does --image hold BusyBox?")
        ))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn addresses<'a>(values: impl Iterator<Item = &'a Value>) -> Vec<IpAddr> {
    values.filter_map(|it| text(it).parse().ok()).collect()
}

/// What a pod found, or why it found nothing.
type Outcome<T> = Result<T, String>;

/// The probes from the node of server `from`: to its own server and to the next node's, so that the
/// nodes are tested in a ring.
fn probes(from: usize, servers: &[(&str, Vec<IpAddr>)], cluster_ips: &[IpAddr]) -> Vec<Probe> {
    let ((node, own), (other, next)) = (&servers[from], &servers[(from + 1) % servers.len()]);
    let mut probes = Vec::new();
    let mut add = |name: String, ips: &[IpAddr], port| {
        probes.extend(ips.iter().map(|&ip| Probe {
            name: format!("{name}, {}", Family::of(ip)),
            target: SocketAddr::new(ip, port),
            is_allowed: port == OPEN_PORT,
        }));
    };
    add(format!("pod to pod on {node}"), own, OPEN_PORT);
    if other != node {
        add(format!("pod on {node} to pod on {other}"), next, OPEN_PORT);
    }
    add(format!("pod on {node} to Service"), cluster_ips, OPEN_PORT);
    add(format!("policy, on {node}"), own, CLOSED_PORT);
    probes
}
