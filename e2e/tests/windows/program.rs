//! The ways in which the agent is started.

use std::fs;

use anyhow::{Result, ensure};
use ovnkube_e2e::{Daemon, ReservedPort, eventually, program, scratch_dir};
use serde_json::json;

use crate::cluster::{ADDRESS, SUBNET};
use crate::machine::{FILES, Machine, OVERLAY, ready, text};
use crate::wine::INSTALLED;

fn utf16(text: &str) -> Vec<u8> {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// The API server over plain HTTP, with an administrator's rights.
fn plain_api_server(machine: &Machine, log: std::path::PathBuf) -> Result<(Daemon, ReservedPort)> {
    let port = ReservedPort::reserve()?;
    let flags = [
        "proxy".to_owned(),
        format!(
            "--kubeconfig={}",
            machine.cluster.plane.api.kubeconfig().display()
        ),
        format!("--port={}", port.address().port()),
    ];
    let proxy = Daemon::spawn(log, &program("kubectl")?, flags)?;
    proxy.wait_for_log("Starting to serve")?;
    Ok((proxy, port))
}

#[test]
fn the_command_line_of_old_installation_guides() -> Result<()> {
    let machine = Machine::unregistered()?;
    machine.cluster.register_windows_node("node", ADDRESS)?;
    machine.cluster.annotate("node", SUBNET, "192.168.1.0/24")?;
    let scratch = scratch_dir()?;
    let (_proxy, port) = plain_api_server(&machine, scratch.path().join("proxy.log"))?;
    let server = port.address();
    let kubeconfig = format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: default\n\
         clusters:\n- name: default\n  cluster:\n    server: http://{server}\n\
         contexts:\n- name: default\n  context:\n    cluster: default\n    user: admin\n\
         users:\n- name: admin\n  user:\n    username: admin\n    password: secret\n"
    );
    machine.write("kubeconfig.yaml", utf16(&kubeconfig))?;
    let (nb, sb) = (ReservedPort::reserve()?, ReservedPort::reserve()?);
    let line = format!(
        "-k8s-kubeconfig kubeconfig.yaml -loglevel=4 -k8s-apiserver=http://{server} -init-node=NODE \
         -nodeport -nb-address=tcp://{} -sb-address=tcp://{} -k8s-token=test \
         -service-cluster-ip-range=172.16.1.0/24 -cluster-subnet=192.168.0.0/16",
        nb.address(),
        sb.address()
    );
    let executable = format!(r"{INSTALLED}\ovnkube.exe");
    let argv: Vec<_> = [executable.as_str()]
        .into_iter()
        .chain(line.split(' '))
        .collect();
    let agent = ready(machine.spawn(&[], &argv)?)?;
    assert!(agent.log()?.contains("no credentials are sent"));
    let network = machine.state()?.network(OVERLAY)?;
    assert_eq!(
        network["Ipams"][0]["Subnets"][0]["IpAddressPrefix"],
        "192.168.1.0/24"
    );
    assert!(
        (machine
            .wine
            .path(r"C:\etc\cni\net.d\10-ovn-kubernetes.conf"))
        .exists()
    );
    Ok(())
}

#[test]
fn the_controller_is_refused() -> Result<()> {
    let machine = Machine::unregistered()?;
    let mut process = machine.spawn_agent(&["--init-master=win"])?;
    assert_eq!(process.wait()?.code(), Some(2));
    let log = process.log()?;
    assert!(
        log.contains("--init-master: the controller runs only on Linux"),
        "{log}"
    );
    Ok(())
}

#[test]
fn a_config_file_as_powershell_and_notepad_save_it() -> Result<()> {
    let machine = Machine::start()?;
    let settings = |folder| {
        format!(
            "[Default]\ncluster-subnets=10.128.0.0/14/23\n\n\
             [Kubernetes]\nservice-cidrs=172.30.0.0/16\nkubeconfig={FILES}\\kubeconfig\n\n[CNI]\nconf-dir = \"{FILES}\\{folder}\"\n"
        )
    };
    let notepad = format!("\u{feff}{}", settings("by notepad").replace('\n', "\r\n"));
    for (folder, bytes) in [
        ("by powershell", utf16(&settings("by powershell"))),
        ("by notepad", notepad.into_bytes()),
    ] {
        machine.write("ovn k8s.conf", bytes)?;
        let argv = [
            format!(r"{INSTALLED}\ovnkube-rs.exe"),
            "--init-node=win".to_owned(),
            format!(r"--config-file={FILES}\ovn k8s.conf"),
        ];
        let _agent = ready(machine.spawn(&[], &argv)?)?;
        let written = format!(r"{FILES}\{folder}\10-ovn-kubernetes.conf");
        assert!(machine.wine.path(&written).exists());
    }
    Ok(())
}

#[test]
fn a_host_process_container_uses_its_service_account() -> Result<()> {
    let machine = Machine::start()?;
    let api = &machine.cluster.plane.api;
    let accounts = "/api/v1/namespaces/default/serviceaccounts";
    let account = json!({"metadata": {"generateName": "agent-"}});
    let account = api.request(http::Method::POST, accounts, Some(&account))?;
    let path = format!("{accounts}/{}/token", text(&account["metadata"]["name"]));
    let token = api.request(http::Method::POST, &path, Some(&json!({"spec": {}})))?;
    let cluster = &machine.cluster.kubeconfig()?["clusters"][0]["cluster"];
    let secrets = (machine.wine).path(r"C:\host\hpc\var\run\secrets\kubernetes.io\serviceaccount");
    fs::create_dir_all(&secrets)?;
    fs::write(secrets.join("token"), text(&token["status"]["token"]))?;
    let authority = text(&cluster["certificate-authority"]);
    fs::copy(authority.trim_start_matches("Z:"), secrets.join("ca.crt"))?;

    let mut argv = Machine::agent_argv(&[&format!("--k8s-apiserver={}", text(&cluster["server"]))]);
    argv.retain(|flag| !flag.starts_with("--k8s-kubeconfig"));
    ready(machine.spawn(&[r"CONTAINER_SANDBOX_MOUNT_POINT=C:\host\hpc\"], &argv)?).map(drop)
}

/// Removes the service, so that no agent outlives a test that failed.
struct Service<'a>(&'a Machine);

impl Drop for Service<'_> {
    fn drop(&mut self) {
        for verb in ["stop", "delete"] {
            self.0.run("sc", &[verb, "ovnkube-rs"]).ok();
        }
    }
}

#[test]
fn a_service_starts_and_stops_and_leaves_its_pods_connected() -> Result<()> {
    let machine = Machine::start()?;
    let (log, pid_file) = (format!(r"{FILES}\service.log"), format!(r"{FILES}\pid"));
    let flags = [format!("--logfile={log}"), format!("--pidfile={pid_file}")];
    let argv = Machine::agent_argv(&["--windows-service", &flags[0], &flags[1]]);
    let line = format!("\"{}\"", argv.join("\" \""));
    drop(Service(&machine));
    let _service = Service(&machine);
    machine.run("sc", &["create", "ovnkube-rs", "binpath=", &line])?;
    machine.run("sc", &["start", "ovnkube-rs"])?;
    eventually("the service to be ready", || {
        let log = fs::read_to_string(machine.wine.path(&log))?;
        ensure!(log.contains("is ready"), "{log}");
        Ok(())
    })?;
    machine.run_pod("a", 1, json!({}))?;
    assert!(machine.wine.path(&pid_file).exists());

    machine.run("sc", &["stop", "ovnkube-rs"])?;
    eventually("an orderly end", || {
        ensure!(
            !machine.wine.path(&pid_file).exists(),
            "the pid file is there"
        );
        machine.fails("STATUS", "", 0, json!({}))
    })?;
    assert_eq!(machine.state()?.addresses(0), ["10.128.2.11"]);

    let mut console = machine.spawn(&[], &argv)?;
    assert_eq!(console.wait()?.code(), Some(1));
    assert!(console.log()?.contains("only for a service's command line"));
    Ok(())
}
