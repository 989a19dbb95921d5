//! A seeded mix of churn and faults. `CHAOS_FAULTS` and `CHAOS_SEED` set its length and its seed.

mod churn;
mod egress;
mod invariants;
mod tenants;
mod verdicts;

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use ovnkube_e2e::{
    ApiServer, ControlPlane, Daemon, Databases, Kind, Relay, eventually, eventually_eq, scratch_dir,
};
use serde_json::{Value, json};

use crate::damage;
use crate::egress::holders;
use crate::egress::nodes::Nodes;
use crate::election::{LEASE, LONG_LEASE, shorten_lease};
use crate::observer::Observer;
use crate::raft::Raft;
use crate::sample_cluster::{self, fresh_plan_in, number_from_env, wait_for_rows};
use crate::southbound::{ensure_northd_commits, machine, northd, register, wait_for_mark};
use churn::TRANSIENT_NODES;
use invariants::Invariants;

/// Four subnets of twelve addresses, so that both are reused all the time.
const SUBNETS: &str = "--cluster-subnets=10.128.0.0/26/28,fd00:10:128::/62/64";
const EGRESS_IP: &str = "--enable-egress-ip";
/// For a controller that only builds the rows to compare with.
const FRESH: [&str; 6] = [
    SUBNETS,
    EGRESS_IP,
    tenants::FLAGS[0],
    tenants::FLAGS[1],
    tenants::FLAGS[2],
    "--egressip-reachability-total-timeout=0",
];
const NAMES: [&str; 2] = ["one", "two"];
/// The columns that show who owns a row. They are not damaged, because a row that loses them while
/// no controller runs counts as another program's.
const OWNERSHIP_COLUMNS: [&str; 4] = ["name", "external_ids", "options", "logical_port"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillLeader,
    KillStandby,
    HandOver,
    PauseLeader,
    MoveRaftLeader,
    KillRaftMember,
    CutDatabase,
    StallDatabase,
    DropReplies,
    CutApi,
    StallApi,
    Damage,
    PauseNorthd,
    WipeSouthbound,
    ReplaceMachine,
    SilenceEgressNode,
    RestoreEtcd,
}

#[rustfmt::skip]
const FAULTS: [Fault; 19] = {
    use Fault::*;
    [
        KillLeader, KillLeader, KillStandby, HandOver, PauseLeader, MoveRaftLeader, KillRaftMember,
        CutDatabase, StallDatabase, DropReplies, CutApi, StallApi, Damage, Damage, Damage,
        PauseNorthd, WipeSouthbound, ReplaceMachine, SilenceEgressNode,
    ]
};
/// A restore costs as much as a whole round of the other faults, so only some rounds have one.
const ROUNDS_PER_RESTORE: usize = 5;

struct Chaos {
    rng: Rng,
    controllers: Vec<Daemon>,
    /// A relay in front of each RAFT member.
    links: Vec<Relay>,
    api_link: Relay,
    /// Connected to the first member, which is never killed, so that it misses no commit.
    nb: Observer,
    invariants: Invariants,
    raft: Raft,
    /// How many times the machine behind the last of the [`TRANSIENT_NODES`] has been replaced.
    machines: usize,
    egress_nodes: Nodes,
    plane: ControlPlane,
    server: ApiServer,
}

impl Chaos {
    fn start(seed: u64) -> Result<Self> {
        let server = ApiServer::start(&[])?;
        let mut plane = ControlPlane::on(&server)?;
        let raft = Raft::start("OVN_Northbound", &[vec![], vec![], vec![]])?;
        plane.ovn.nb = Vec::from_iter((0..3).map(|member| raft.address(member))).join(",");
        plane.databases.start_northd_on(&plane.ovn.nb)?;
        let links = (0..3).map(|member| Relay::in_front_of(&raft.address(member)));
        let links = links.collect::<Result<Vec<_>>>()?;
        let (api_link, kubeconfig) = plane.api_relay()?;
        let addresses = Vec::from_iter(links.iter().map(Relay::ovsdb_address)).join(",");
        let egress_nodes = Nodes::new()?;
        plane.api.install_crds(&[Kind::EGRESS_IP])?;
        plane.api.install_crds(&tenants::KINDS)?;
        let start = |name| {
            let own = [
                &format!("--init-master={name}"),
                &format!("--nb-address={addresses}"),
                &format!("--k8s-kubeconfig={}", kubeconfig.display()),
                &egress_nodes.port_flag(),
                SUBNETS,
                EGRESS_IP,
                "--udn-deletion-grace-period=1s",
            ];
            sample_cluster::start(&plane, &[&own[..], &tenants::FLAGS, &LONG_LEASE].concat())
        };
        let controllers = NAMES.into_iter().map(start).collect::<Result<_>>()?;
        sample_cluster::populate(&plane)?;
        egress::populate(&plane)?;
        tenants::populate(&plane)?;
        wait_for_rows(
            &plane.ovn,
            &fresh_plan_in(&plane, &Databases::start()?.ovn(), &FRESH)?,
        )?;
        Ok(Self {
            rng: Rng::with_seed(seed),
            nb: Observer::connect(&raft.address(0))?,
            invariants: Invariants::default(),
            controllers,
            links,
            api_link,
            raft,
            machines: 0,
            egress_nodes,
            plane,
            server,
        })
    }

    fn leader(&self) -> Result<usize> {
        eventually("a holder of the lease", || {
            let holder = self.plane.api.get(Kind::LEASE, LEASE)?["spec"]["holderIdentity"].take();
            NAMES
                .iter()
                .position(|name| holder == *name)
                .context("there is none")
        })
    }

    /// Changes some objects, and gives the controllers a random time to get halfway with them.
    fn churn(&mut self) -> Result<()> {
        for _ in 0..2 {
            churn::step(&self.plane, &mut self.rng)?;
        }
        if self.rng.bool() {
            egress::step(&self.plane, &mut self.rng)?;
        }
        tenants::step(&self.plane, &mut self.rng)?;
        sleep(Duration::from_millis(self.rng.u64(..20)));
        Ok(())
    }

    fn inject(&mut self, fault: Fault) -> Result<()> {
        let leader = self.leader()?;
        self.churn()?;
        match fault {
            Fault::KillLeader | Fault::KillStandby => {
                let victim = leader ^ usize::from(fault == Fault::KillStandby);
                self.controllers[victim].kill()?;
                self.churn()?;
                self.controllers[victim].restart()?;
            }
            Fault::HandOver => {
                self.controllers[leader].stop()?;
                self.churn()?;
                self.controllers[leader].restart()?;
            }
            Fault::PauseLeader => {
                self.controllers[leader].pause()?;
                self.churn()?;
                // A renewal that was under way may undo the first shortening.
                eventually("the standby to take over", || {
                    if self.leader()? == leader {
                        shorten_lease(&self.plane)?;
                    }
                    ensure!(self.leader()? != leader);
                    Ok(())
                })?;
                self.wait_until_all_have_addresses()?;
                self.controllers[leader].resume()?;
            }
            Fault::MoveRaftLeader => self.raft.move_leadership()?,
            Fault::KillRaftMember => {
                let member = self.rng.usize(1..3);
                self.raft.members[member].kill()?;
                self.churn()?;
                self.raft.members[member].restart()?;
            }
            Fault::CutDatabase => self.links.iter().for_each(Relay::cut),
            Fault::StallDatabase => self.links.iter().for_each(Relay::stall),
            Fault::DropReplies => self.links.iter().for_each(Relay::drop_replies),
            Fault::CutApi => self.api_link.cut(),
            Fault::StallApi => self.api_link.stall(),
            Fault::Damage => eventually("damage to be done", || self.damage())?,
            Fault::PauseNorthd => self.repair_while_northd_is_paused()?,
            Fault::WipeSouthbound => self.plane.databases.wipe_sb()?,
            Fault::ReplaceMachine => self.replace_machine()?,
            Fault::SilenceEgressNode => self.fail_over(leader)?,
            Fault::RestoreEtcd => {
                let folder = scratch_dir()?;
                self.server.snapshot_etcd(&folder.path().join("etcd"))?;
                self.churn()?;
                self.wait_until_all_have_addresses()?;
                self.server.restore_etcd(&folder.path().join("etcd"))?;
                self.invariants.forget_annotations();
                self.let_the_lease_run_out()?;
            }
        }
        self.churn()?;
        self.links
            .iter()
            .chain([&self.api_link])
            .for_each(Relay::heal);
        // Half the faults hit a system that is still recovering from the one before.
        if self.rng.bool() {
            self.wait_until_all_have_addresses()?;
        }
        self.check().map(drop)
    }

    /// Expires the Lease. After a restore it may name a process that has since been killed, and its
    /// duration is hours.
    fn let_the_lease_run_out(&self) -> Result<()> {
        let duration = || {
            let mut lease = self.plane.api.get(Kind::LEASE, LEASE)?;
            anyhow::Ok(lease["spec"]["leaseDurationSeconds"].take())
        };
        let long = duration()?;
        shorten_lease(&self.plane)?;
        eventually_eq("a controller to take the lease", long, duration)
    }

    /// Has a router deleted and recreated while ovn-northd is paused, so that it sees both changes
    /// at once, mixed with others.
    fn repair_while_northd_is_paused(&mut self) -> Result<()> {
        northd(&mut self.plane)?.pause()?;
        let router = ["GR_node0", "GR_node1", "ovn_cluster_router"][self.rng.usize(..3)];
        let named = json!([["name", "==", router]]);
        let delete = json!({"op": "delete", "table": "Logical_Router", "where": named});
        eventually("a router to go", || self.do_damage(vec![delete.clone()]))?;
        self.churn()?;
        eventually("the router to be back", || {
            self.plane.ovn.dump()?.row("Logical_Router", router)?;
            Ok(())
        })?;
        northd(&mut self.plane)?.resume()?;
        ensure_northd_commits(&self.plane)
    }

    /// An egress node falls silent, and half the time the leader dies as well.
    fn fail_over(&mut self, leader: usize) -> Result<()> {
        let index = self.rng.u16(..2);
        self.egress_nodes.silence(index)?;
        self.churn()?;
        if self.rng.bool() {
            self.controllers[leader].kill()?;
            self.controllers[leader].restart()?;
        }
        egress::wait_until_served(&self.plane, Some(&format!("node{index}")))?;
        self.egress_nodes.revive(index);
        Ok(())
    }

    /// A machine with a new system-id joins at the address of the one before.
    fn replace_machine(&mut self) -> Result<()> {
        let (api, ovn, name) = (&self.plane.api, &self.plane.ovn, TRANSIENT_NODES[1]);
        churn::delete_pods_on(&self.plane, name)?;
        if api.find(Kind::NODE, name)?.is_some() {
            api.delete(Kind::NODE, name)?;
        }
        self.machines += 1;
        let chassis = format!("machine-{}", self.machines);
        api.create(&egress::unprobed(machine(&self.plane, 3, &chassis)))?;
        eventually("a free address", || register(ovn, &chassis, "172.18.0.13"))?;
        wait_for_mark(ovn, &chassis, name)
    }

    fn damage(&mut self) -> Result<()> {
        let rows = self
            .nb
            .rows
            .iter()
            .filter(|(table, rows)| *table != "NB_Global" && !rows.is_empty());
        let (table, rows) = self.rng.choice(Vec::from_iter(rows)).context("no table")?;
        let (uuid, row) = self.rng.choice(rows).context("no row")?;
        ensure!(
            !TRANSIENT_NODES
                .iter()
                .any(|node| row.to_string().contains(node)),
            "its links are its marks"
        );
        let mut choices = damage::of_row(&self.nb, table, uuid);
        choices.retain(|operations| {
            OWNERSHIP_COLUMNS
                .iter()
                .all(|mark| operations[0]["row"][mark].is_null())
        });
        let operations = self.rng.choice(choices).context("no damage")?;
        self.do_damage(operations)
    }

    fn do_damage(&mut self, mut operations: Vec<Value>) -> Result<()> {
        operations.push(json!({"op": "mutate", "table": "NB_Global", "where": [], "mutations": [[invariants::DAMAGE_COUNTER, "+=", 1]]}));
        self.nb.transact(operations)
    }

    /// Returns how many nodes, pods and networks still wait to be served.
    fn check(&mut self) -> Result<usize> {
        self.nb
            .replay(|commit, rows| self.invariants.check_commit(&commit, rows))?;
        self.controllers
            .iter_mut()
            .try_for_each(Daemon::ensure_running)?;
        northd(&mut self.plane)?.ensure_running()?;
        // This fails if an egress address has two owners.
        holders(&self.plane)?;
        Ok(self.invariants.check_annotations(&self.plane)? + tenants::waiting(&self.plane)?)
    }

    fn wait_until_all_have_addresses(&mut self) -> Result<()> {
        eventually("every node and pod to be served", || match self.check() {
            Ok(waiting @ 1..) => anyhow::bail!("{waiting} wait"),
            served_or_violated => Ok(served_or_violated.map(drop)),
        })?
    }
}

#[test]
fn churn_and_faults_break_no_invariant_and_end_in_the_fresh_plan() -> Result<()> {
    let (faults, seed) = (
        number_from_env("CHAOS_FAULTS", 30)?,
        number_from_env("CHAOS_SEED", 1)?,
    );
    let mut chaos = Chaos::start(seed)?;
    let (mut order, mut remaining, mut rounds) = (Rng::with_seed(seed), Vec::new(), 0);
    let mut tally = BTreeMap::<Fault, u64>::new();
    for number in 0..faults {
        if remaining.is_empty() {
            remaining = FAULTS.to_vec();
            remaining.extend((rounds % ROUNDS_PER_RESTORE == 0).then_some(Fault::RestoreEtcd));
            rounds += 1;
            order.shuffle(&mut remaining);
        }
        let fault = remaining.pop().context("an empty deck")?;
        eprintln!("fault {number}: {fault:?}");
        chaos
            .inject(fault)
            .with_context(|| format!("fault {number} of seed {seed}, {fault:?}"))?;
        *tally.entry(fault).or_default() += 1;
    }
    chaos.wait_until_all_have_addresses()?;
    egress::wait_until_served(&chaos.plane, None)?;
    let mut fresh = Databases::start()?;
    let rows = fresh_plan_in(&chaos.plane, &fresh.ovn(), &FRESH)?;
    wait_for_rows(&chaos.plane.ovn, &rows)?;
    ensure_northd_commits(&chaos.plane)?;
    fresh.start_northd()?;
    let traces = verdicts::compare(&chaos.plane, &fresh.ovn())?;
    chaos.check()?;
    println!("{tally:?}\n{}, and {traces} verdicts", chaos.invariants);
    Ok(())
}
