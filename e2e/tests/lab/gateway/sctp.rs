//! SCTP, which needs the kernel's datapath and its `sctp` module.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::thread;

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::Protocol::Sctp;
use ovnkube_e2e::lab::{PORT, Pod};
use ovnkube_e2e::objects::{With, app, network_policy};
use ovnkube_e2e::{Kind, eventually};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::scene::{PodOrHost, Scene, at};

/// Answers as `lab-whoami` does. Opening an SCTP socket can load a module, so that does not try.
fn serve(pod: &Pod) -> Result<()> {
    let open = || {
        Ok(Socket::new(
            Domain::IPV6,
            Type::STREAM,
            Some(socket2::Protocol::SCTP),
        )?)
    };
    let socket = pod.netns.enter(open)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)).into())?;
    socket.listen(16)?;
    let (listener, name) = (TcpListener::from(socket), pod.name.clone());
    thread::spawn(move || {
        while let Ok((mut stream, client)) = listener.accept() {
            let answer = format!("{name} saw {}", client.ip().to_canonical());
            // A client that cannot be answered finds that out by itself.
            let _ = stream
                .read(&mut [0; 64])
                .and_then(|_| stream.write_all(answer.as_bytes()));
        }
    });
    Ok(())
}

pub fn is_balanced_and_policed(scene: &Scene) -> Result<()> {
    let Scene {
        api,
        ns,
        client,
        n1,
        ext,
        ..
    } = scene;
    let [pod] = ns.run([ns.pod("signalling", "n2")])?;
    serve(&pod)?;
    let node_port = 30_003;
    let ports =
        json!([{"protocol": "SCTP", "port": 80, "targetPort": PORT, "nodePort": node_port}]);
    let service = ns
        .service("signalling")
        .with(json!({"spec": {"type": "NodePort", "ports": ports}}));
    let cluster_ips = at(&ns.expose(&service)?, 80);
    let from_pod = [at(&pod.ips, PORT), cluster_ips.clone()].concat();
    let reaches = |caller: &PodOrHost, addresses: &[SocketAddr]| {
        addresses.iter().try_for_each(|&to| {
            let answer = caller.netns.reach(Sctp, to)?;
            ensure!(answer.server == pod.name, "{answer:?}");
            Ok(())
        })
    };
    reaches(client, &from_pod)?;
    reaches(n1, &cluster_ips)?;
    reaches(ext, &n1.at(node_port))?;

    let key = ns.key("signalling");
    let admit = |protocol| {
        let rule = json!({"ports": [{"protocol": protocol, "port": PORT}]});
        network_policy(
            &key,
            json!({"podSelector": app("signalling"), "ingress": [rule]}),
        )
    };
    api.create(&admit("TCP"))?;
    for &to in &from_pod {
        eventually("SCTP to be denied", || client.netns.ensure_denied(Sctp, to))?;
    }
    api.patch(Kind::NETWORK_POLICY, &key, &admit("SCTP"))?;
    reaches(client, &from_pod)?;
    api.delete(Kind::NETWORK_POLICY, &key)?;
    ns.delete(&pod)
}
