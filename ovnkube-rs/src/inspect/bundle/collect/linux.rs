//! A Linux host's addresses, routes, rules, Open vSwitch database and OpenFlow tables.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ovnkube_ovsdb::{Endpoint, Options};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use super::{FileWriter, Redactor, dump, file};

/// A daemon that hangs must not use up the time of the other files.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn send_files(ovs_run_dir: &Path) -> Result<()> {
    for (name, words) in [
        ("addresses.txt", "ip -details -statistics address show"),
        ("neighbours.txt", "ip neighbour show"),
        ("routes-ipv4.txt", "ip -4 route show table all"),
        ("routes-ipv6.txt", "ip -6 route show table all"),
        ("rules-ipv4.txt", "ip -4 rule show"),
        ("rules-ipv6.txt", "ip -6 rule show"),
        ("nftables.txt", "nft list ruleset"),
    ] {
        let words = Vec::from_iter(words.split(' '));
        file(name, async |out| command(&words, out).await).await?;
    }
    let socket = Endpoint::Unix(ovs_run_dir.join("db.sock"));
    let options = Options::default();
    let database = async |out: &mut _| dump(&socket, &options, "Open_vSwitch", out).await;
    file("open-vswitch.jsonl", database).await?;

    // Each bridge has a management socket, which is found even while the database is down.
    let entries = std::fs::read_dir(ovs_run_dir).into_iter().flatten();
    for path in Vec::from_iter(entries.flatten().map(|entry| entry.path())) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(bridge) = name.strip_suffix(".mgmt") else {
            continue;
        };
        let target = format!("unix:{}", path.display());
        for (name, verb) in [
            ("flows", "dump-flows"),
            ("groups", "dump-groups"),
            ("ports", "dump-ports-desc"),
        ] {
            let words = ["ovs-ofctl", "--protocols=OpenFlow15", verb, &target];
            let name = format!("{bridge}-{name}.txt");
            file(&name, async |out| command(&words, out).await).await?;
        }
    }
    Ok(())
}

/// Passes a program's output on as it comes, since a bridge's flows can be larger than the agent.
async fn command(words: &[&str], out: &mut FileWriter) -> Result<()> {
    let (program, arguments) = words.split_first().context("no program")?;
    let mut child = (Command::new(program).args(arguments).kill_on_drop(true))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("{program} does not start"))?;
    let pipes = child.stdout.take().zip(child.stderr.take());
    let (stdout, mut stderr) = pipes.context("no pipes")?;
    let copy = async {
        let (mut lines, mut redactor) = (BufReader::new(stdout).split(b'\n'), Redactor::default());
        let silent = |_| anyhow!("{program} printed nothing for {COMMAND_TIMEOUT:?}");
        while let Some(line) =
            (timeout(COMMAND_TIMEOUT, lines.next_segment()).await).map_err(silent)??
        {
            out.write(&(redactor.text(&String::from_utf8_lossy(&line)) + "\n"))?;
        }
        anyhow::Ok(())
    };
    let mut complaint = Vec::new();
    let listen = async { Ok(stderr.read_to_end(&mut complaint).await?) };
    tokio::try_join!(copy, listen)?;
    let complaint = String::from_utf8_lossy(&complaint);
    ensure!(child.wait().await?.success(), "{program}: {complaint}");
    Ok(())
}
