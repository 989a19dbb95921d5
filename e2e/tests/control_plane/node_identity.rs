//! A node's certificate, from a real API server and signer. The test approves as Go ovnkube does.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use http::Method;
use k8s_openapi::ByteString;
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::{
    Api, ApiServer, Authority, ControlPlane, Daemon, Kind, Run, eventually, program, scratch_dir,
};
use serde_json::{Value, json};

use crate::expect::POD_NETWORKS;

const REQUEST: Kind = Kind("certificates.k8s.io/v1", "CertificateSigningRequest");
const KUBELET: &str = "system:node:node0";
const OWN_USER: &str = "system:ovn-node:node0";

/// Waits for a request, checks it, approves it, and returns who made it.
fn approve(api: &Api) -> Result<Value> {
    let request = eventually("a request", || {
        let mut requests = api.list(REQUEST)?.into_iter();
        (requests.find(|it| it["status"]["conditions"].is_null())).context("none is pending")
    })?;
    let spec = &request["spec"];
    assert_eq!(spec["signerName"], "kubernetes.io/kube-apiserver-client");
    assert_eq!(spec["usages"], json!(["digital signature", "client auth"]));
    assert_eq!(spec["expirationSeconds"], 600);
    let ByteString(pem) = serde_json::from_value(spec["request"].clone())?;
    let subject = Command::new(program("openssl")?)
        .args(["req", "-noout", "-subject", "-nameopt", "RFC2253"])
        .run_with_input(std::str::from_utf8(&pem)?)?;
    assert_eq!(subject, format!("subject=CN={OWN_USER},O=system:ovn-nodes"));
    let path = format!("{}/approval", REQUEST.path(&key_of(&request)));
    let approved = json!({"status": {"conditions": [{"type": "Approved", "status": "True"}]}});
    api.request(Method::PATCH, &path, Some(&approved))?;
    Ok(spec["username"].clone())
}

#[test]
fn a_zone_gets_and_renews_its_certificate_and_writes_only_what_gos_webhook_allows() -> Result<()> {
    let server = ApiServer::start(&["--authorization-mode=Node,RBAC"])?;
    let (plane, scratch) = (ControlPlane::on(&server)?, scratch_dir()?);
    let (api, authority) = (&plane.api, Authority::of(server.api.kubeconfig())?);
    let start_signer = |lifetime: &str| {
        let mut flags = authority.signer_flags();
        flags.push(format!("--cluster-signing-duration={lifetime}"));
        let log = scratch.path().join(format!("signer-{lifetime}.log"));
        Daemon::spawn(log, &program("kube-controller-manager")?, flags)
    };
    let mut hasty_signer = start_signer("10s")?;
    api.grant_gos_node_role()?;
    // A zone's controller that runs apart from its agent takes a Lease.
    let role = Kind("rbac.authorization.k8s.io/v1", "ClusterRole");
    let mut rules = api.get(role, "ovnkube-node")?["rules"].take();
    (rules.as_array_mut().context("no rules")?)
        .push(json!({"apiGroups": ["*"], "resources": ["leases"], "verbs": ["*"]}));
    api.patch(role, "ovnkube-node", &json!({"rules": rules}))?;

    let in_zones = ["--init-master=", "--enable-interconnect"];
    let _manager =
        plane.start_controller(&[&in_zones[..], &["--init-cluster-manager=m"]].concat())?;
    // As under Go ovnkube's later versions, the node names no zone.
    let unnamed = json!({"metadata": {"annotations": {"k8s.ovn.org/zone-name": null}}});
    api.create(&objects::node("node0", 0, plane.families).with(unnamed))?;
    let folder = scratch.path().join("certs");
    let current = folder.join("ovnkube-client-current.pem");
    fs::create_dir(&folder)?;
    let [certificate, key] = ["admin.crt", "admin.key"].map(|it| fs::read(authority.file(it)));
    fs::write(&current, [certificate?, key?].concat())?;
    let identity = authority.flags_of_node("node0", &folder.display().to_string())?;
    let own = [
        "--init-ovnkube-controller=node0",
        "--zone=node0",
        "--loglevel=5",
    ];
    // Go ovnkube's role does not name all the kinds that this flag makes us read.
    let flags = (in_zones
        .into_iter()
        .chain(own)
        .chain(["--enable-egress-firewall"]))
    .chain(identity.iter().map(String::as_str));
    let zone = plane.start_controller(&Vec::from_iter(flags))?;

    assert_eq!(approve(api)?, KUBELET);
    let first = eventually("a certificate", || Ok(fs::read_link(&current)?))?;
    hasty_signer.stop()?;
    let _signer = start_signer("1h")?;

    // The renewal stays unapproved until the certificate has expired.
    eventually("the certificate to expire", || {
        let mut check = Command::new(program("openssl")?);
        check.args(["x509", "-checkend", "0", "-in"]).arg(&current);
        ensure!(
            check
                .output()?
                .stdout
                .starts_with(b"Certificate will expire")
        );
        Ok(())
    })?;
    assert_eq!(approve(api)?, OWN_USER);
    let before = api.create(&objects::pod("default/first", "node0"))?;
    api.wait_for_annotation(Kind::POD, "default/first", POD_NETWORKS)?;
    let after = api.get(Kind::POD, "default/first")?;
    assert_eq!(after["status"], before["status"]);
    let annotations = after["metadata"]["annotations"].as_object();
    assert_eq!(annotations.map(|it| it.len()), Some(1));

    eventually("the earlier key to go", || {
        ensure!(!folder.join(&first).exists());
        Ok(())
    })?;
    assert_eq!(fs::metadata(&current)?.permissions().mode() & 0o777, 0o600);
    let pem = fs::read_to_string(&current)?;
    let mut key = pem.lines().skip_while(|line| !line.contains("PRIVATE KEY"));
    assert!(!zone.log()?.contains(key.nth(2).context("no key")?));
    Ok(())
}
