//! `capture`, read by the real tcpdump.

use std::fs::File;
use std::io::{BufRead, BufReader, Lines};
use std::net::UdpSocket;
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ovnkube_e2e::lab::{Lab, PORT, Protocol, Workstation};
use ovnkube_e2e::{Run, eventually, eventually_eq, program};

use super::outcome;

pub struct Capture {
    process: Child,
    remarks: Lines<BufReader<ChildStderr>>,
    file: PathBuf,
}

impl Capture {
    /// Returns once the agent is listening.
    pub fn start(workstation: &Workstation, name: &str, words: &str) -> Result<Self> {
        let file = workstation.folder().join(name);
        let mut command = workstation.command(&format!("capture {words}"))?;
        let command = command.stdout(File::create(&file)?).stderr(Stdio::piped());
        let mut process = command.spawn()?;
        let mut remarks = BufReader::new(process.stderr.take().context("no pipe")?).lines();
        let first = remarks.next().context("it said nothing")??;
        ensure!(first.starts_with("capturing "), "{first}");
        Ok(Self {
            process,
            remarks,
            file,
        })
    }

    /// What tcpdump makes of the file, which must be whole.
    pub fn packets(&self) -> Result<String> {
        let mut tcpdump = Command::new(program("tcpdump")?);
        let tcpdump = tcpdump.args(["-nn", "-e", "-r", "-"]);
        tcpdump.stdin(File::open(&self.file)?).run()
    }

    fn ended_by(&mut self, cause: &str) -> Result<String> {
        let last = self.remarks.next().context("it said nothing")??;
        ensure!(last.ends_with(&format!("stopped by {cause}")), "{last}");
        ensure!(self.process.wait()?.success());
        self.packets()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

#[test]
fn a_capture_has_one_pods_packets_and_keeps_to_its_limits_central_only() -> Result<()> {
    let lab = Lab::shared()?;
    let (workstation, ns) = (lab.workstation()?, lab.namespace("capture")?);
    let [web, client, other] = ns.run(["web", "client", "other"].map(|it| ns.pod(it, "n2")))?;
    let key = ns.key("web");
    let start = |name, flags| Capture::start(&workstation, name, &format!("{key} {flags}"));
    let mut whole = start("whole", "--seconds 600")?;
    let mut few = start("few", "--seconds 600 --count 3 --snaplen 60")?;
    client.netns.reach(Protocol::Tcp, (other.ips[0], PORT))?;
    for &ip in &web.ips {
        client.netns.reach(Protocol::Tcp, (ip, PORT))?;
    }
    eventually("both directions in both families", || {
        let packets = whole.packets()?;
        for (server, caller) in web.ips.iter().zip(&client.ips) {
            ensure!(
                packets.contains(&format!("> {server}.{PORT}: Flags [S]")),
                "{packets}"
            );
            ensure!(
                packets.contains(&format!("{server}.{PORT} > {caller}.")),
                "{packets}"
            );
        }
        Ok(())
    })?;
    kill(
        Pid::from_raw(whole.process.id().try_into()?),
        Signal::SIGINT,
    )?;
    let packets = whole.ended_by("an interrupt")?;
    assert!(!packets.contains(&format!("{}.{PORT}", other.ips[0])));
    assert_eq!(few.ended_by("--count")?.lines().count(), 3);
    assert!(few.file.metadata()?.len() <= 24 + 3 * (16 + 60));
    start("brief", "--seconds 1")?.ended_by("--seconds")?;

    let mut small = start("small", "--seconds 600 --max-size 1")?;
    let socket = web.netns.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    eventually("the file to be full", || {
        for _ in 0..200 {
            socket.send_to(&[0; 1300], (client.ips[0], 9))?;
        }
        small.process.try_wait()?.context("it still runs")
    })?;
    assert!(small.ended_by("--max-size")?.contains("length 1300"));
    let size = small.file.metadata()?.len();
    assert!(((1 << 20) - 1500..=1 << 20).contains(&size), "{size}");

    // Nothing is sent that could tell the agent's process of a closed pipe.
    let count = format!("grep -las 'second[s]=3599.*{key}' /proc/[0-9]*/cmdline | wc -l");
    let abandoned = start("abandoned", "--seconds 3599")?;
    assert_eq!(lab.host("n2").sh(&count)?, "1");
    drop(abandoned);
    eventually_eq("the agent's process to end", "0", || {
        lab.host("n2").sh(&count)
    })?;

    let mut last = start("last", "--seconds 600")?;
    ns.delete(&web)?;
    last.ended_by("the removal of the pod's interface")?;
    for (words, wanted) in [
        ("ovn-kubernetes/ovnkube-node-n1", "uses hostNetwork"),
        (&key, "not found"),
        ("a/../b", "write NAMESPACE/POD"),
    ] {
        let (status, stdout, complaint) =
            outcome(&mut workstation.command(&format!("capture {words}"))?)?;
        assert!(
            status == 2 && stdout.is_empty() && complaint.contains(wanted),
            "{complaint}"
        );
    }
    Ok(())
}
