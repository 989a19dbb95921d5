//! An OVN database as a RAFT cluster of real ovsdb-servers.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::{Daemon, Run, eventually, program, scratch_dir};
use tempfile::TempDir;

pub struct Raft {
    pub members: Vec<Daemon>,
    database: &'static str,
    dir: TempDir,
}

impl Raft {
    /// Starts a member for each list of flags. `database` is `OVN_Northbound` or `OVN_Southbound`.
    pub fn start(database: &'static str, flags: &[Vec<String>]) -> Result<Self> {
        let mut raft = Self {
            members: Vec::new(),
            database,
            dir: scratch_dir()?,
        };
        let short = if database == "OVN_Northbound" {
            "nb"
        } else {
            "sb"
        };
        let schema = ovnkube_e2e::schema(&format!("ovn-{short}"))?;
        let founder = format!("unix:{}", raft.path(0, "raft"));
        for (member, flags) in flags.iter().enumerate() {
            let (file, own) = (
                raft.path(member, "db"),
                format!("unix:{}", raft.path(member, "raft")),
            );
            let mut tool = Command::new(program("ovsdb-tool")?);
            match member {
                0 => tool.args(["create-cluster", &file, &schema, &own]),
                _ => tool.args(["join-cluster", &file, database, &own, &founder]),
            }
            .run()?;
            let usual = [
                file,
                format!("--remote=p{}", raft.address(member)),
                format!("--unixctl={}", raft.path(member, "control")),
            ];
            let log = raft.path(member, "log").into();
            let server = Daemon::spawn(log, &program("ovsdb-server")?, usual.iter().chain(flags))?;
            raft.members.push(server);
            eventually("a member to join", || {
                let status = raft.control(member, &["cluster/status", database])?;
                ensure!(status.contains("Status: cluster member"), "{status}");
                Ok(())
            })?;
        }
        Ok(raft)
    }

    /// A member's own socket.
    pub fn address(&self, member: usize) -> String {
        format!("unix:{}", self.path(member, "socket"))
    }

    /// Waits until a member leads. None may be paused.
    pub fn leader(&self) -> Result<usize> {
        let leads = |&member: &usize| {
            let status = self.control(member, &["cluster/status", self.database]);
            status.is_ok_and(|status| status.contains("Role: leader"))
        };
        eventually("a leader", || {
            (0..self.members.len()).find(leads).context("there is none")
        })
    }

    /// Makes the leader step down, as it does before each compaction.
    pub fn move_leadership(&self) -> Result<()> {
        let words = ["cluster/failure-test", "transfer-leadership"];
        self.control(self.leader()?, &words).map(drop)
    }

    fn control(&self, member: usize, words: &[&str]) -> Result<String> {
        Command::new(program("ovs-appctl")?)
            .args(["--timeout=120", "-t", &self.path(member, "control")])
            .args(words)
            .run()
    }

    fn path(&self, member: usize, file: &str) -> String {
        format!("{}/{member}.{file}", self.dir.path().display())
    }
}
