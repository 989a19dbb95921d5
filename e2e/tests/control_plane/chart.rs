//! What the chart reads from a cluster, and keeps across upgrades. `make test-deploy` runs its pods.

use anyhow::{Context, Result, ensure};
use http::Method;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Api, ApiServer, Chart, Families, Kind, eventually, scratch_dir};
use serde_json::{Value, json};

#[test]
fn the_chart_finds_its_settings_and_keeps_what_must_not_change() -> Result<()> {
    let server = ApiServer::start(&["--allow-privileged=true"])?;
    let (api, chart) = (&server.api, Chart::on(&server.api));
    let refused = |values: &[&str], words: &str| {
        let error = format!("{:#}", chart.apply(values).unwrap_err());
        assert!(error.contains(words), "{error}");
    };
    let add_node = |name, index, labels: Value| {
        let node = objects::node(name, index, Families::Dual);
        let node = node.with(json!({"metadata": {"labels": {"kubernetes.io/os": "linux"}}}));
        api.create(&node.with(json!({"metadata": {"labels": labels}})))
    };
    let get = |kind, name| api.get(kind, &Chart::key(name));
    let members = || {
        let config = get(Kind::CONFIG_MAP, "ovnkube-config")?;
        let text = config["data"]["database-nodes"]
            .as_str()
            .unwrap_or_default();
        let nodes: Vec<Value> = serde_json::from_str(text)?;
        anyhow::Ok(
            nodes
                .iter()
                .map(|node| node["name"].clone())
                .collect::<Vec<_>>(),
        )
    };
    let lasting = || {
        anyhow::Ok([
            get(Kind("v1", "Secret"), "ovnkube-control-tls")?["data"].take(),
            get(Kind("v1", "Secret"), "ovnkube-node-tls")?["data"].take(),
            get(Kind("apps/v1", "DaemonSet"), "ovnkube-ovs")?["spec"].take(),
        ])
    };
    let control_plane = json!({"node-role.kubernetes.io/control-plane": ""});

    add_node("a-windows", 0, json!({"kubernetes.io/os": "windows"}))?;
    add_node("b-worker", 1, json!({}))?;
    add_node("m-control", 2, control_plane.clone())?;
    refused(&[], "set apiServer=");
    let kubeconfig = "clusters:\n- cluster:\n    server: https://api.lab.invalid:6443\n";
    let info = objects::named(Kind::CONFIG_MAP, "kube-public/cluster-info");
    api.create(&info.with(json!({"data": {"kubeconfig": kubeconfig}})))?;
    refused(&["database.members=3"], "2 Linux nodes");
    refused(&["database.member=3"], "'member' not allowed");

    refused(&["config.gateway.single-node=true"], "does not have");

    chart.apply(&[])?;
    let config = get(Kind::CONFIG_MAP, "ovnkube-config")?["data"].to_string();
    assert!(config.contains("enable-interconnect = true"), "{config}");
    assert!(
        config.contains(r#"v4-masquerade-subnet = \"169.254.0.0/17\""#),
        "{config}"
    );
    let controller = get(Kind("apps/v1", "Deployment"), "ovnkube-controller")?["spec"].take();
    assert_eq!(controller["replicas"], 2);
    assert!(
        controller
            .to_string()
            .contains("--metrics-bind-address=127.0.0.1:")
    );

    chart.apply(&["mode=central"])?;
    chart.apply(&["mode="])?;
    let config = get(Kind::CONFIG_MAP, "ovnkube-config")?["data"].to_string();
    assert!(config.contains("https://api.lab.invalid:6443"), "{config}");
    assert!(config.contains(r#"mode = \"local\""#), "{config}");
    assert!(
        config.contains(r#"v6-masquerade-subnet = \"fd69::/112\""#),
        "{config}"
    );
    assert_eq!(members()?, ["m-control"]);
    networks_are_guarded(api, &chart)?;
    let before = lasting()?;

    add_node("c-control", 3, control_plane)?;
    chart.apply(&[
        "image.tag=next",
        "database.members=3",
        "mtu=1300",
        "windows.enabled=true",
    ])?;
    assert_eq!(members()?, ["m-control", "c-control", "b-worker"]);
    assert!(
        lasting()? == before,
        "a certificate or Open vSwitch's pod changed"
    );
    api.delete(Kind::NODE, "m-control")?;
    chart.apply(&["database.members=1"])?;
    assert_eq!(members()?, ["c-control"]);

    chart.apply(&["gateway.mode=shared"])?;
    chart.apply(&["mode=zones", "gateway.mode="])?;
    let config = get(Kind::CONFIG_MAP, "ovnkube-config")?["data"].to_string();
    assert!(config.contains(r#"mode = \"shared\""#), "{config}");
    let blind = [
        "mode=zones",
        "apiServer=https://api.lab.invalid",
        "ovs.image=ovs:1",
    ];
    let error = format!("{:#}", chart.render(&blind).unwrap_err());
    assert!(error.contains("set gateway.mode="), "{error}");
    renders_are_stable_or_fail(&chart)?;

    // The API server checks what the optional values become.
    let digest = format!("sha256:{}", "0".repeat(64));
    chart.apply(&[
        &format!("image.digest={digest}"),
        "podLabels.team=network",
        "podAnnotations.note=kept",
        "node.updateStrategy=OnDelete",
        "node.nodeSelector.pool=ovn",
        "controller.replicas=2",
    ])?;
    let daemon_set = |name| anyhow::Ok(get(Kind("apps/v1", "DaemonSet"), name)?["spec"].take());
    let (agent, windows) = (daemon_set("ovnkube-node")?, daemon_set("ovnkube-windows")?);
    let (pod, image) = (&agent["template"], "localhost/ovnkube-rs:next");
    assert_eq!(agent["updateStrategy"]["type"], "OnDelete");
    assert_eq!(pod["metadata"]["labels"]["team"], "network");
    assert_eq!(pod["metadata"]["annotations"]["note"], "kept");
    assert_eq!(pod["spec"]["nodeSelector"]["pool"], "ovn");
    assert_eq!(
        pod["spec"]["containers"][0]["image"],
        format!("{image}@{digest}")
    );
    assert_eq!(
        windows["template"]["spec"]["containers"][0]["image"],
        format!("{image}-windows")
    );
    get(
        Kind("policy/v1", "PodDisruptionBudget"),
        "ovnkube-controller",
    )?;

    let databases = Chart::key("ovnkube-database");
    assert_eq!(api.find(Kind("apps/v1", "DaemonSet"), &databases)?, None);
    Ok(())
}

/// Upgrades a release that has no masquerade subnets in its settings to one with many networks.
fn networks_are_guarded(api: &Api, chart: &Chart) -> Result<()> {
    let (key, narrow) = (
        Chart::key("ovnkube-config"),
        json!({"data": {"ovn_k8s.conf": "[gateway]\nmode = \"local\""}}),
    );
    // Helm owns this field, and would refuse to take it back from another manager.
    let path = format!(
        "{}?fieldManager=helm&force=true",
        Kind::CONFIG_MAP.path(&key)
    );
    let installed = api.get(Kind::CONFIG_MAP, &key)?.with(narrow);
    api.request(
        Method::PATCH,
        &path,
        Some(&installed.with(json!({"metadata": {"managedFields": null}}))),
    )?;
    chart.apply(&["features.networkSegmentation=true,features.attachWithoutMultus=true"])?;
    let config = api.get(Kind::CONFIG_MAP, &key)?["data"].to_string();
    assert!(
        config.contains("attach-without-multus = true") && !config.contains("masquerade"),
        "{config}"
    );

    let refused = |words: &str, attempt: &dyn Fn() -> Result<()>| {
        eventually(words, || {
            let error = format!("{:#}", attempt().err().context("it is allowed")?);
            ensure!(error.contains(words), "{error}");
            Ok(())
        })
    };
    refused("cannot be added or removed", &|| {
        let label = "k8s.ovn.org/primary-user-defined-network=";
        chart
            .kubectl(&["label", "--dry-run=server", "namespace", "default", label])
            .map(drop)
    })?;
    api.patch(
        Kind::NAMESPACE,
        "default",
        &json!({"metadata": {"labels": {"other": ""}}}),
    )?;

    // kubectl cannot impersonate the node in an agent's token, but a kubeconfig can.
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(api.kubeconfig())?)?;
    let user = &mut kubeconfig["users"][0]["user"];
    user["as"] = format!("system:serviceaccount:{}:ovnkube-node", Chart::NAMESPACE).into();
    user["as-user-extra"] = json!({"authentication.kubernetes.io/node-name": ["b-worker"]});
    let folder = scratch_dir()?;
    let file = folder.path().join("kubeconfig");
    std::fs::write(&file, kubeconfig.to_string())?;
    let as_agent = |pod: &str, patch: Value| {
        let (file, patch) = (
            format!("--kubeconfig={}", file.display()),
            format!("--patch={patch}"),
        );
        chart
            .kubectl(&[
                &file,
                "patch",
                "pod",
                pod,
                "--subresource=status",
                "--dry-run=server",
                &patch,
            ])
            .map(drop)
    };
    api.create(&objects::pod(&Chart::key("own"), "b-worker"))?;
    api.create(&objects::pod(&Chart::key("other"), "m-control"))?;
    let annotation = |name: &str| json!({"metadata": {"annotations": {name: "[]"}}});
    let status = annotation("k8s.v1.cni.cncf.io/network-status");
    refused("only its own node", &|| as_agent("other", status.clone()))?;
    for patch in [
        annotation("k8s.ovn.org/pod-networks"),
        json!({"status": {"phase": "Running"}}),
    ] {
        refused("only the network-status", &|| {
            as_agent("own", patch.clone())
        })?;
    }
    as_agent("own", status)
}

/// As with GitOps, which renders the chart again and again with no cluster to look at.
fn renders_are_stable_or_fail(chart: &Chart) -> Result<()> {
    let complete = [
        "apiServer=https://api.lab.invalid",
        "gateway.mode=local",
        "database.nodes[0].name=a,database.nodes[0].address=192.0.2.1",
        "database.createCertificates=false",
        "ovs.image=ovs:1",
        "clusterSubnets={10.244.0.0/16/24,fd01::/48}",
        "serviceCIDRs={10.96.0.0/12,fd02::/112}",
        "monitoring.podMonitor=true,monitoring.prometheusRule=true",
    ];
    let rendered = chart.render(&complete)?;
    assert_eq!(rendered, chart.render(&complete)?);
    assert!(rendered.contains("--ovn-metrics-bind-address=[$(NODE_IP)]:9412"));
    assert!(rendered.contains("kind: PodMonitor") && rendered.contains("alert: OvnkubeNoLeader"));
    let general = [complete[0], complete[1], complete[4]];
    let error = format!("{:#}", chart.render(&general).err().context("no mode")?);
    assert!(error.contains("set mode="), "{error}");
    let issued = [&general[..], &["database.certManager=true"]].concat();
    let rendered = chart.render(&issued)?;
    assert_eq!(rendered, chart.render(&issued)?);
    assert_eq!(rendered.matches("kind: Certificate").count(), 5);
    for (value, words) in [
        ("database.createCertificates=true", "would replace them"),
        ("ovs.image=", "set ovs.image"),
        ("monitoring.listenOn=loopback", "cannot reach loopback"),
        (
            "database.nodes[1].name=b,database.nodes[1].address=192.0.2.2",
            "an odd number",
        ),
        ("clusterSubnets={10.244.0.0/33}", "clusterSubnets"),
        ("serviceCIDRs={10.256.0.0/16}", "serviceCIDRs"),
    ] {
        let error = chart.render(&[&complete[..], &[value]].concat()).err();
        let error = format!("{:#}", error.context(value)?);
        assert!(error.contains(words), "{value}: {error}");
    }
    Ok(())
}
