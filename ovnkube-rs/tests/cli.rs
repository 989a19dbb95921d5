//! End-to-end tests of the program: output, exit status, signals and files.
#![cfg(test)]

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A directory to run in, so that no setting of this machine is read.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        scratch.write("empty", "");
        scratch
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap_or_default()
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ovnkube-rs"));
        command.current_dir(self.0.path()).env_clear();
        command.args(["--config-file=empty", "--nb-run-dir=.", "--sb-run-dir=."]);
        command.args(flags.split_whitespace());
        command
    }

    fn run(&self, flags: &str) -> Output {
        self.command(flags).output().unwrap()
    }
}

fn printed(flags: &str) -> String {
    let output = Scratch::new().run(flags);
    assert!(output.status.success() && output.stderr.is_empty());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn help_and_version_go_to_standard_output() {
    let version = format!("ovnkube-rs {}\n", env!("CARGO_PKG_VERSION"));
    for flag in ["--version", "-version", "-v"] {
        assert_eq!(printed(flag), version);
    }
    let help = printed("-help");
    assert!(help.contains("[kubernetes] kubeconfig, $KUBECONFIG"));
    assert!(!help.contains("--enable-evpn"));
    assert!(help.lines().all(|line| line.len() <= 100));
    assert!(printed("-h").contains("\nRoles:\n"));
}

#[test]
fn a_bad_start_is_one_line_that_names_the_setting() {
    let scratch = Scratch::new();
    scratch.write("broken", "users:\n- name: a\n  user: s3cret\n");
    scratch.write(
        "proxied",
        "current-context: a\ncontexts: [{name: a, context: {cluster: a}}]\n\
         clusters: [{name: a, cluster: {proxy-url: 'http://me:s3cret@127.0.0.1:0'}}]",
    );
    let https = "--k8s-apiserver=https://127.0.0.1:0";
    for (flags, status, wanted) in [
        ("-nodeprot", 2, "--nodeprot: no such flag"),
        ("-single-node", 2, "--single-node: "),
        ("-cluster-subnet=100.64.0.0/14", 2, "-join-subnet: "),
        ("--config-file=absent", 2, "--config-file: cannot read"),
        ("--init-master=", 1, "give --init-master, --init-node"),
        ("--logfile=empty/log", 1, "--logfile: cannot write"),
        ("--pidfile=absent/pid", 1, "--pidfile: cannot take"),
        ("", 1, "--k8s-kubeconfig: cannot read absent"),
        ("--k8s-kubeconfig=proxied", 1, "proxy-url is not supported"),
        ("--k8s-kubeconfig= --k8s-cacert-data=?", 1, "-data: "),
        ("--k8s-kubeconfig=empty", 1, "--k8s-kubeconfig: "),
        ("--k8s-kubeconfig=broken", 1, "kubeconfig: see line 3"),
        ("--k8s-kubeconfig= --k8s-cacert=absent", 1, "--k8s-cacert: "),
        ("--k8s-kubeconfig= --k8s-cacert=broken", 1, "--k8s-cacert: "),
    ] {
        let usual = format!("--init-master=a --k8s-kubeconfig=absent {https} --ha");
        let output = scratch.run(&format!("{usual} {flags}"));
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{flags}: {error}");
        assert_eq!(error.lines().count(), 1, "{flags}: {error}");
        assert!(error.contains(wanted), "{flags}: {error}");
        assert!(!error.contains("s3cret"), "{error}");
    }
}

#[test]
fn the_log_file_gets_the_same_json_as_standard_error() {
    let scratch = Scratch::new();
    let output = scratch.run("--log-format=json --logfile=logs/a.log");
    assert_eq!(scratch.read("logs/a.log").as_bytes(), output.stderr);
    let line: Value = serde_json::from_slice(&output.stderr).unwrap();
    assert_eq!(line["level"], "ERROR");
    assert!(line["message"].as_str().unwrap().starts_with("no role"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_signal_stops_a_controller_that_waits_for_its_servers() -> anyhow::Result<()> {
    use nix::sys::signal::{Signal, kill};
    use nix::unistd::Pid;
    use ovnkube_e2e::Daemon;

    let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    let kubeconfig = format!(
        "current-context: a
contexts: [{{name: a, context: {{cluster: a, user: a}}}}]
clusters: [{{name: a, cluster: {{server: 'http://{}'}}}}]
users: [{{name: a, user: {{token: s3cret}}}}]",
        silent.local_addr()?
    );
    let flags = "--init-master=a --k8s-kubeconfig=kubeconfig --loglevel=5 --ha --pidfile=pid";
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let scratch = Scratch::new();
        scratch.write("kubeconfig", &kubeconfig);
        let command = scratch.command(flags);
        let log = scratch.0.path().join("log");
        let mut running = Daemon::spawn(log, command.get_program().as_ref(), command.get_args())?;
        running.wait_for_log("--ha: ovnkube-rs does not need it")?;
        assert_eq!(scratch.run(flags).status.code(), Some(1));
        assert_eq!(scratch.read("pid").trim(), running.pid().to_string());

        kill(Pid::from_raw(running.pid().try_into()?), signal)?;
        assert!(running.wait()?.success());
        assert!(!scratch.0.path().join("pid").exists());
        assert!(!running.log()?.contains("s3cret"));
    }
    Ok(())
}
