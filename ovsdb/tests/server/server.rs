//! Runs `ovsdb-server`, alone or as a member of a cluster.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ovnkube_ovsdb::{Client, Datum, Endpoint, Options, Outcome, Transaction, Uuid};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

pub const DATABASE: &str = "Test";
pub const SCHEMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/test.ovsschema");
const INSTALL: &str = "install Open vSwitch (on Debian: openvswitch-common)";

/// Gives a future far more time than it should need.
pub async fn patiently<T>(future: impl Future<Output = T>) -> T {
    let outcome = timeout(Duration::from_secs(120), future).await;
    outcome.expect("the awaited condition never came about")
}

pub async fn eventually<T>(mut check: impl AsyncFnMut() -> Option<T>) -> T {
    patiently(async {
        loop {
            match check().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(10)).await,
            }
        }
    })
    .await
}

/// A directory in which Open vSwitch's programs find and put everything.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.0);
        command.envs(["OVS_RUNDIR", "OVS_LOGDIR", "OVS_DBDIR"].map(|name| (name, self.0.path())));
        command.stdin(Stdio::null());
        command
    }

    pub fn run(&self, words: &[&str]) -> String {
        let output = self.command(words).output().expect(INSTALL);
        assert!(output.status.success(), "{words:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

pub struct OvsdbServer {
    pub sandbox: Sandbox,
    process: Child,
}

impl OvsdbServer {
    pub async fn standalone() -> Self {
        Self::with(SCHEMA, &[]).await
    }

    pub async fn with(schema: &str, flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        sandbox.run(&["ovsdb-tool", "create", "db", schema]);
        Self::start(sandbox, flags).await
    }

    /// A cluster of one. Unlike a standalone server, it remembers transaction ids.
    pub async fn clustered() -> Self {
        let sandbox = Sandbox::new();
        sandbox.run(&["ovsdb-tool", "create-cluster", "db", SCHEMA, "unix:raft"]);
        Self::start(sandbox, &[]).await.joined().await
    }

    pub async fn cluster_of_three() -> [Self; 3] {
        let address = |sandbox: &Sandbox| format!("unix:{}", sandbox.path("raft"));
        let [first, second, third] = [(); 3].map(|()| Sandbox::new());
        let seed = address(&first);
        first.run(&["ovsdb-tool", "create-cluster", "db", SCHEMA, &seed]);
        for member in [&second, &third] {
            member.run(&[
                "ovsdb-tool",
                "join-cluster",
                "db",
                DATABASE,
                &address(member),
                &seed,
            ]);
        }
        let start = async |sandbox| Self::start(sandbox, &[]).await.joined().await;
        [start(first).await, start(second).await, start(third).await]
    }

    /// Another server, started on a copy of this one's file.
    pub async fn copy(&self) -> Self {
        let sandbox = Sandbox::new();
        fs::copy(self.sandbox.path("db"), sandbox.path("db")).unwrap();
        Self::start(sandbox, &[]).await.joined().await
    }

    async fn start(sandbox: Sandbox, flags: &[&str]) -> Self {
        let process = spawn(&sandbox, flags);
        let server = Self { sandbox, process };
        // A member drops its clients at the moment when it has joined its cluster.
        eventually(async || server.client().await.echo().await.ok()).await;
        server
    }

    async fn joined(self) -> Self {
        let wait = [
            "ovsdb-client",
            "--timeout=120",
            "wait",
            "unix:socket",
            DATABASE,
            "connected",
        ];
        self.sandbox.run(&wait);
        self
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    pub fn restart(&mut self) {
        self.process = spawn(&self.sandbox, &[]);
    }

    /// Stops the process, which leaves its sockets open and silent.
    pub fn freeze(&self) {
        let kill = format!("kill -STOP {}", self.process.id());
        self.sandbox.run(&["sh", "-c", &kill]);
    }

    pub fn control(&self, words: &[&str]) -> String {
        let socket = self.sandbox.path("control");
        let appctl = ["ovs-appctl", "--timeout=120", "-t", &socket];
        self.sandbox.run(&[&appctl, words].concat())
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::Unix(self.sandbox.path("socket").into())
    }

    /// The port that the kernel picked for a `ptcp:0` or `pssl:0` remote.
    pub async fn port(&self) -> u16 {
        eventually(async || {
            let log = fs::read_to_string(self.sandbox.path("log")).ok()?;
            let (_, rest) = log.split_once("listening on port ")?;
            rest.split_once('\n')?.0.parse().ok()
        })
        .await
    }

    pub async fn client(&self) -> Client {
        let (endpoint, options) = (self.endpoint(), Options::default());
        eventually(async || Client::connect(&endpoint, &options).await.ok())
            .await
            .0
    }

    pub async fn commit(&self, transaction: Transaction) -> Vec<Outcome> {
        let client = self.client().await;
        patiently(client.transact(transaction)).await.unwrap()
    }

    pub async fn add_item(&self, name: &str) -> Uuid {
        match self.commit(new_items([name])).await[..] {
            [Outcome::Inserted(uuid)] => uuid,
            ref other => panic!("{other:?}"),
        }
    }
}

impl Drop for OvsdbServer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(sandbox: &Sandbox, flags: &[&str]) -> Child {
    let words = [
        "ovsdb-server",
        "db",
        "--remote=punix:socket",
        "--unixctl=control",
    ];
    let mut command = sandbox.command(&words);
    command.args(["--log-file=log", "-vconsole:off", "-vsyslog:off"]);
    command.args(flags).stderr(Stdio::null());
    command.spawn().expect(INSTALL)
}

pub fn transaction<T>(build: impl FnOnce(&mut Transaction) -> T) -> Transaction {
    let mut transaction = Transaction::new(DATABASE);
    build(&mut transaction);
    transaction
}

pub fn new_items(names: impl IntoIterator<Item = impl AsRef<str>>) -> Transaction {
    transaction(|t| {
        for name in names {
            t.insert("Item", [("name", Datum::from(name.as_ref()))]);
        }
    })
}

/// An insert that is safe to repeat.
pub fn guarded_insert(name: &str) -> Transaction {
    transaction(|t| {
        t.require_absent("Item", &[ovnkube_ovsdb::Condition::equal("name", name)]);
        t.insert("Item", [("name", Datum::from(name))])
    })
}
