//! A lab whose network comes from the chart.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, Options};
use ovnkube_e2e::objects::{With, named};
use ovnkube_e2e::{Api, Chart, Kind, eventually, members, within};
use serde_json::{Value, json};

/// Written by `e2e/build-test-image`.
pub const ARCHIVE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/image/image.tar");
const REPOSITORY: &str = "lab.invalid/ovnkube-rs";
/// The image that is installed.
pub const FIRST_IMAGE: &str = "lab.invalid/ovnkube-rs:1";
/// What `image.tag=2` names.
pub const NEXT_IMAGE: &str = "lab.invalid/ovnkube-rs:2";

/// These differ from the product's default, so pods get them only if they are read from the
/// cluster.
pub const POD_RANGES: &str = "10.244.0.0/16,fd00:10:244::/48";

pub struct Cluster {
    pub lab: Lab,
    pub chart: Chart,
}

impl Cluster {
    /// Installs this checkout's chart and image. [`NEXT_IMAGE`] is that image under a second tag.
    pub fn install(nodes: u8, values: &[&str]) -> Result<Self> {
        let cluster = Self::boot(nodes)?;
        cluster.install_chart(values)?;
        Ok(cluster)
    }

    /// Installs the chart in `folder` with the image in `archive`. [`NEXT_IMAGE`] is this checkout's.
    pub fn install_from(folder: &Path, archive: &Path, nodes: u8, values: &[&str]) -> Result<Self> {
        let cluster = Self::boot(nodes)?;
        // Every archive is tagged `1`, and the one that is imported last keeps that tag.
        for node in cluster.lab.nodes() {
            node.import_image(archive)?;
        }
        cluster.install_chart_from(folder, values)?;
        Ok(cluster)
    }

    /// A cluster with no network, whose nodes have this checkout's image.
    pub fn boot(nodes: u8) -> Result<Self> {
        ensure!(Path::new(ARCHIVE).exists(), "run `make test-deploy`");
        let lab = Lab::start(Options {
            nodes,
            product: false,
            ovn: false,
            ..Options::default()
        })?;
        for node in lab.nodes() {
            node.import_image(ARCHIVE.as_ref())?;
            node.sh(&format!(
                "ctr --namespace=k8s.io images tag {FIRST_IMAGE} {NEXT_IMAGE}"
            ))?;
        }
        let services = lab.options.families.service_cidrs();
        let kubeadm =
            format!("networking:\n  podSubnet: {POD_RANGES}\n  serviceSubnet: {services}\n");
        lab.api()?.create(
            &named(Kind::CONFIG_MAP, "kube-system/kubeadm-config")
                .with(json!({"data": {"ClusterConfiguration": kubeadm}})),
        )?;

        let chart = Chart::on(lab.api()?);
        Ok(Self { lab, chart })
    }

    pub fn install_chart(&self, values: &[&str]) -> Result<()> {
        self.install_chart_from(Chart::FOLDER.as_ref(), values)
    }

    /// Apart from the datapath, it sets only the values that a user would have to.
    fn install_chart_from(&self, folder: &Path, values: &[&str]) -> Result<()> {
        let image = format!("image.repository={REPOSITORY},image.tag=1");
        let values = [&[&*image, "ovs.datapath=userspace"], values].concat();
        self.chart.apply_from(folder, &values)?;
        self.wait_for_rollout()?;
        let ready = [
            "wait",
            "--for=condition=Ready",
            "nodes",
            "--all",
            "--timeout=5m",
        ];
        self.chart.kubectl(&ready).map(drop)
    }

    pub fn apply(&self, values: &[&str]) -> Result<()> {
        self.chart.apply(values)?;
        self.wait_for_rollout()
    }

    /// Waits until every pod is ready and up to date, and those that they replace are gone.
    pub fn wait_for_rollout(&self) -> Result<()> {
        let api = self.lab.api()?;
        within(Duration::from_secs(400), "the chart's pods", || {
            let mut wanted_pods = 0;
            for (kind, wanted, current) in [
                (
                    "DaemonSet",
                    "/status/desiredNumberScheduled",
                    "updatedNumberScheduled",
                ),
                ("Deployment", "/spec/replicas", "updatedReplicas"),
            ] {
                for object in api.list(Kind("apps/v1", kind))? {
                    let (status, wanted) = (&object["status"], object.pointer(wanted));
                    let wanted = wanted.and_then(Value::as_u64).unwrap_or_default();
                    ensure!(
                        status["observedGeneration"] == object["metadata"]["generation"]
                            && wanted == status[current].as_u64().unwrap_or_default(),
                        "{}: {status}",
                        object["metadata"]["name"]
                    );
                    wanted_pods += wanted;
                }
            }
            let pods = self.objects()?;
            ensure!(
                pods.len() as u64 == wanted_pods,
                "there are {} pods",
                pods.len()
            );
            for pod in pods {
                let (metadata, containers) = (&pod["metadata"], containers(&pod));
                let ready =
                    !containers.is_empty() && containers.iter().all(|it| it["ready"] == true);
                ensure!(
                    ready && metadata["deletionTimestamp"].is_null(),
                    "{} is not ready",
                    metadata["name"]
                );
            }
            Ok(())
        })
    }

    /// The names of the pods of one component.
    pub fn pods(&self, component: &str) -> Result<Vec<String>> {
        self.names(component, |_| true)
    }

    pub fn pod_on(&self, component: &str, node: &str) -> Result<String> {
        let mut names = self.names(component, |pod| pod["spec"]["nodeName"] == node)?;
        names
            .pop()
            .with_context(|| format!("{node} has no {component} pod"))
    }

    pub fn sh(&self, pod: &str, container: &str, script: &str) -> Result<String> {
        (self.chart).kubectl(&[
            "exec",
            pod,
            "--container",
            container,
            "--",
            "sh",
            "-ec",
            script,
        ])
    }

    /// A connection with the rights of a node's agent.
    pub fn agent_of(&self, node: &str) -> Result<Api> {
        let pod = format!("--bound-object-name={}", self.pod_on("node", node)?);
        let token = [
            "create",
            "token",
            "ovnkube-node",
            "--bound-object-kind=Pod",
            &pod,
        ];
        Api::connect(self.kubeconfig_with(&self.chart.kubectl(&token)?)?.path())
    }

    pub fn kubeconfig_with(&self, token: &str) -> Result<tempfile::NamedTempFile> {
        let view = ["config", "view", "--raw", "--output=json"];
        let mut config: Value = serde_json::from_str(&self.chart.kubectl(&view)?)?;
        config["users"][0]["user"] = json!({"token": token});
        let file = tempfile::NamedTempFile::new()?;
        serde_json::to_writer(&file, &config)?;
        Ok(file)
    }

    /// Fails if a container has restarted or a log shows an RBAC refusal. The logs are read because
    /// a refused request may only be logged and retried.
    pub fn ensure_no_crash_or_refusal(&self) -> Result<()> {
        for pod in self.objects()? {
            let name = name(&pod);
            for container in containers(&pod) {
                ensure!(container["restartCount"] == 0, "{name}: {container}");
            }
            let log = eventually("a log", || {
                self.chart.kubectl(&["logs", &name, "--all-containers"])
            })?;
            let refusal = log.lines().find(|line| line.contains("forbidden"));
            ensure!(refusal.is_none(), "{name}: {refusal:?}");
        }
        Ok(())
    }

    fn names(&self, component: &str, chosen: impl Fn(&Value) -> bool) -> Result<Vec<String>> {
        let pods = self.objects()?.into_iter().filter(chosen);
        Ok(pods
            .filter(|pod| pod["metadata"]["labels"]["app.kubernetes.io/component"] == component)
            .map(|pod| name(&pod))
            .collect())
    }

    fn objects(&self) -> Result<Vec<Value>> {
        let mut pods = self.lab.api()?.list(Kind::POD)?;
        pods.retain(|pod| pod["metadata"]["namespace"] == Chart::NAMESPACE);
        Ok(pods)
    }
}

/// Prints the pods and their logs, which the test harness shows only if the test fails.
impl Drop for Cluster {
    fn drop(&mut self) {
        let show = |arguments: &[&str]| match self.chart.kubectl(arguments) {
            Ok(output) => eprintln!("{output}"),
            Err(error) => eprintln!("{error:#}"),
        };
        show(&["get", "pods", "--output=wide"]);
        let all = "--selector=app.kubernetes.io/name=ovnkube-rs";
        show(&[
            "logs",
            all,
            "--all-containers",
            "--prefix",
            "--ignore-errors",
            "--tail=15",
        ]);
    }
}

fn name(object: &Value) -> String {
    object["metadata"]["name"]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

fn containers(pod: &Value) -> &[Value] {
    members(&pod["status"]["containerStatuses"])
}
