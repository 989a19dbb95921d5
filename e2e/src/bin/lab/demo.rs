//! A short tour: a web app on every node, a client that calls it, a policy between them, and two
//! tenants with networks of their own.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{CLUSTER_DOMAIN, IMAGE, Lab, Namespace, PORT, Pod, Protocol};
use ovnkube_e2e::objects::{With, app, key_of, named, network_policy};
use ovnkube_e2e::{Kind, Run, eventually, product};
use serde_json::{Value, json};

pub fn show(lab: &Lab) -> Result<()> {
    ensure!(
        lab.options.kubelets && lab.options.product,
        "the demo needs kubelets and ovnkube-rs"
    );
    println!("\n== The nodes are ready, with ovnkube-rs as their network");
    kubectl(lab, "get nodes")?;

    println!("\n== Deploying a web app, a Service for it, and a client");
    let demo = lab.namespace("demo")?;
    let replicas = lab.nodes().len();
    lab.api()?.create(&deployment(&demo.key("web"), replicas))?;
    let cluster_ips = demo.expose(&demo.service("web"))?;
    let [client] = demo.run([demo.pod("client", "n1")])?;
    let servers = wait_for_servers(lab, replicas)?;
    kubectl(
        lab,
        &format!(
            "get pods --namespace={} --output=custom-columns={COLUMNS}",
            demo.name
        ),
    )?;

    println!(
        "\n== The client, on n1, calls each pod. Between nodes that goes through a Geneve tunnel"
    );
    for server in &servers {
        let node = server.object["spec"]["nodeName"]
            .as_str()
            .unwrap_or_default();
        for address in server.ips.iter().map(|&ip| SocketAddr::new(ip, PORT)) {
            let answer = client.netns.reach(Protocol::Tcp, address)?;
            println!(
                "{:<36} {} on {node} saw {}",
                format!("http://{address}"),
                answer.server,
                answer.client
            );
        }
    }

    println!(
        "\n== The client calls the Service 20 times. OVN balances the load, with no kube-proxy"
    );
    for address in cluster_ips.into_iter().map(|ip| SocketAddr::new(ip, 80)) {
        let counts = eventually("every pod to be behind the Service", || {
            let mut counts = BTreeMap::<_, u32>::new();
            for _ in 0..20 {
                *counts
                    .entry(client.netns.ask(Protocol::Tcp, address)?.server)
                    .or_default() += 1;
            }
            ensure!(counts.len() >= replicas.min(2), "only {counts:?} answered");
            Ok(counts)
        })?;
        let counts: Vec<_> = counts
            .iter()
            .map(|(pod, count)| format!("{count} x {pod}"))
            .collect();
        println!("{:<36} {}", format!("http://{address}"), counts.join(", "));
    }
    if lab.options.dns {
        call_by_name(lab, &demo)?;
    }
    show_policy(lab, &demo, &client, &servers[0])?;
    show_tenants(lab)
}

fn show_tenants(lab: &Lab) -> Result<()> {
    println!("\n== Two tenants get networks of their own, with the same range");
    let mut tenants = Vec::new();
    for name in ["red", "blue"] {
        let namespace = lab.tenant(name, "layer3")?;
        let [pod] = namespace.run([namespace.pod(name, "n1")])?;
        let service = SocketAddr::new(namespace.expose(&namespace.service(name))?[0], 80);
        let address = pod.primary_ips()?[0];
        println!("{name:<5} has the pod {address}, behind http://{service}");
        tenants.push((pod, service, namespace));
    }
    println!("\n== Each reaches its own Service, and not the other's");
    for (pod, service, _) in &tenants {
        let answer = pod.netns.reach(Protocol::Tcp, *service)?;
        println!(
            "{:<5} calls {:<30} {} answers",
            pod.name,
            format!("http://{service}"),
            answer.server
        );
    }
    let (red, foreign) = (&tenants[0].0, tenants[1].1);
    ensure!(
        red.netns.ask(Protocol::Tcp, foreign).is_err(),
        "red reaches blue's Service"
    );
    println!(
        "{:<5} calls {:<30} no answer",
        red.name,
        format!("http://{foreign}")
    );
    Ok(())
}

fn call_by_name(lab: &Lab, demo: &Namespace) -> Result<()> {
    println!("\n== The client calls the Service by name. Cluster DNS is behind a Service too");
    let url = format!("http://web.{}.svc.{CLUSTER_DOMAIN}", demo.name);
    print!("{url}  ");
    let call = format!("exec client --namespace={} -- wget -qO- {url}", demo.name);
    eventually("an answer", || kubectl(lab, &call))
}

fn show_policy(lab: &Lab, demo: &Namespace, client: &Pod, server: &Pod) -> Result<()> {
    let address = SocketAddr::new(server.ips[0], PORT);
    println!("\n== A NetworkPolicy lets only pods labelled app=frontend call the web app");
    let rule = json!({"from": [{"podSelector": app("frontend")}], "ports": [{"port": "http"}]});
    let spec = json!({"podSelector": app("web"), "ingress": [rule]});
    lab.api()?
        .create(&network_policy(&demo.key("frontend-only"), spec))?;
    eventually("the policy to take effect", || {
        ensure!(
            client.netns.ask(Protocol::Tcp, address).is_err(),
            "the client still gets an answer"
        );
        Ok(())
    })?;
    println!("{:<36} no answer", format!("http://{address}"));

    show_drops(lab, demo, client, address)?;

    let question = format!(
        "explain {} {} --port {PORT}/tcp",
        demo.key("client"),
        address.ip()
    );
    println!("\n== Why? ovnkube-rs {question}");
    let kubeconfig = lab.api()?.kubeconfig();
    let answer = Command::new(product("ovnkube-rs")?)
        .args(question.split(' '))
        .arg("--kubeconfig")
        .arg(kubeconfig)
        .output()?;
    ensure!(
        answer.status.code() == Some(1),
        "explain did not say DENIED: {answer:?}"
    );
    print!("{}", String::from_utf8_lossy(&answer.stdout));

    println!("\n== The client gets the label, and is let in");
    kubectl(
        lab,
        &format!(
            "label pod client app=frontend --overwrite --namespace={}",
            demo.name
        ),
    )?;
    let answer = client.netns.reach(Protocol::Tcp, address)?;
    println!(
        "{:<36} {} saw {}",
        format!("http://{address}"),
        answer.server,
        answer.client
    );
    Ok(())
}

fn show_drops(lab: &Lab, demo: &Namespace, client: &Pod, address: SocketAddr) -> Result<()> {
    let words = format!("flows -n {} --verdict dropped --duration 3", demo.name);
    println!("\n== What is being dropped? kubectl ovnkube {words}");
    let workstation = lab.workstation()?;
    let drops = eventually("a drop to be seen", || {
        let mut command = workstation.command(&words)?;
        let mut watcher = (command.stdout(Stdio::piped()).stderr(Stdio::piped())).spawn()?;
        while watcher.try_wait()?.is_none() {
            let outcome = client.netns.ask(Protocol::Tcp, address);
            ensure!(outcome.is_err(), "the client gets an answer");
        }
        let output = watcher.wait_with_output()?;
        ensure!(!output.stdout.is_empty(), "{output:?}");
        Ok(output.stdout)
    })?;
    print!("{}", String::from_utf8_lossy(&drops));
    Ok(())
}

const COLUMNS: &str =
    "NAME:metadata.name,STATUS:status.phase,NODE:spec.nodeName,IPS:status.podIPs[*].ip";

fn kubectl(lab: &Lab, args: &str) -> Result<()> {
    let mut command = lab.host("cp").command("kubectl")?;
    println!(
        "{}",
        command
            .env("KUBECONFIG", lab.kubeconfig())
            .args(args.split(' '))
            .run()?
    );
    Ok(())
}

fn deployment(key: &str, replicas: usize) -> Value {
    let labels = json!({"app": "web"});
    named(Kind("apps/v1", "Deployment"), key).with(json!({"spec": {
        "replicas": replicas,
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels},
            "spec": {
                "topologySpreadConstraints": [{
                    "maxSkew": 1,
                    "topologyKey": "kubernetes.io/hostname",
                    "whenUnsatisfiable": "DoNotSchedule",
                    "labelSelector": {"matchLabels": labels},
                }],
                "containers": [{
                    "name": "web",
                    "image": IMAGE,
                    "command": ["sh", "-c", format!("exec lab-whoami $(hostname) '[::]:{PORT}'")],
                    "ports": [{"name": "http", "containerPort": PORT}],
                    "readinessProbe": {"httpGet": {"port": PORT}, "periodSeconds": 1},
                }],
            },
        },
    }}))
}

fn wait_for_servers(lab: &Lab, replicas: usize) -> Result<Vec<Pod>> {
    let pods = eventually("the Deployment's pods", || {
        let mut pods = lab.api()?.list(Kind::POD)?;
        pods.retain(|pod| pod["metadata"]["labels"]["app"] == "web");
        ensure!(pods.len() == replicas, "there are {}", pods.len());
        Ok(pods)
    })?;
    pods.iter()
        .map(|pod| lab.wait_for_pod(&key_of(pod)))
        .collect()
}
