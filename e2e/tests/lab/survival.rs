//! Traffic does not depend on our processes being alive.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::eventually;
use ovnkube_e2e::lab::{Lab, Netns, OVNKUBE, Options, PORT, Protocol};

/// One UDP conversation that never repeats a datagram, so that any loss ends it.
struct Flow {
    socket: UdpSocket,
    answers: AtomicUsize,
}

impl Flow {
    fn open(from: &Netns, to: impl Into<SocketAddr>) -> Result<Self> {
        let to = to.into();
        from.reach(Protocol::Udp, to)?;
        let any = if to.is_ipv4() {
            IpAddr::from([0; 4])
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = from.enter(|| Ok(UdpSocket::bind((any, 0))?))?;
        socket.connect(to)?;
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;
        Ok(Self {
            socket,
            answers: AtomicUsize::new(0),
        })
    }

    fn run(&self, stop: &AtomicBool) -> Result<()> {
        while !stop.load(Ordering::Relaxed) {
            let exchange = self
                .socket
                .send(b"?")
                .and_then(|_| self.socket.recv(&mut [0; 512]));
            exchange.with_context(|| {
                format!(
                    "{:?} to {:?} lost a packet",
                    self.socket,
                    self.socket.peer_addr()
                )
            })?;
            self.answers.fetch_add(1, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

fn wait_for_traffic(flows: &[Flow]) -> Result<()> {
    let answers = |flow: &Flow| flow.answers.load(Ordering::Relaxed);
    let before: Vec<_> = flows.iter().map(answers).collect();
    eventually("100 more answers in each flow", || {
        ensure!(
            flows
                .iter()
                .zip(&before)
                .all(|(flow, before)| answers(flow) >= before + 100)
        );
        Ok(())
    })
}

#[test]
fn killing_and_restarting_the_controller_and_every_agent_loses_no_packet() -> Result<()> {
    // Use a lab of its own, since on the shared one other tests' pods would still be terminating.
    let lab = Lab::start(Options {
        kubelets: false,
        ..Options::default()
    })?;
    let ns = lab.namespace("survival")?;
    let [client, near, far] = ns.run([
        ns.pod("client", "n1"),
        ns.pod("near", "n1"),
        ns.pod("far", "n2"),
    ])?;
    let (outside, node) = (lab.host("ext"), lab.host("n1").netns()?);
    lab.serve(&outside, PORT + 77)?;
    let mut flows = Vec::new();
    for &address in near.ips.iter().chain(&far.ips) {
        flows.push(Flow::open(&client.netns, (address, PORT))?);
    }
    for address in ns.expose(&ns.service("far"))? {
        flows.push(Flow::open(&client.netns, (address, 80))?);
        flows.push(Flow::open(&node, (address, 80))?);
    }
    for address in lab.addresses(&outside)? {
        flows.push(Flow::open(&client.netns, (address, PORT + 77))?);
    }

    let stop = AtomicBool::new(false);
    let hosts = [vec![lab.host("cp")], lab.nodes()].concat();
    let upheaval = || {
        wait_for_traffic(&flows)?;
        hosts
            .iter()
            .try_for_each(|host| host.daemon(OVNKUBE).kill())?;
        wait_for_traffic(&flows)?;
        hosts
            .iter()
            .try_for_each(|host| host.daemon(OVNKUBE).restart())?;
        ns.ensure_new_service_works("afterwards", "far")?;
        wait_for_traffic(&flows)
    };
    thread::scope(|scope| {
        let running: Vec<_> = flows
            .iter()
            .map(|flow| scope.spawn(|| flow.run(&stop)))
            .collect();
        let outcome = upheaval();
        stop.store(true, Ordering::Relaxed);
        running
            .into_iter()
            .try_for_each(|flow| flow.join().ok().context("a flow panicked")?)?;
        outcome
    })?;
    ns.run([ns.pod("new-1", "n1"), ns.pod("new-2", "n2")])
        .map(drop)
}
