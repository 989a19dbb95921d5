//! End-to-end tests of `explain` on manifests.
#![cfg(test)]

use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const SHOP: &str = include_str!("data/shop.yaml");
const TIERS: &str = include_str!("data/tiers.yaml");

/// Runs `explain` in `folder` with `input` on standard input, and returns its exit status and
/// output.
fn run_in(folder: &Path, question: &str, input: &[u8]) -> (i32, String) {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input).unwrap();
    stdin.rewind().unwrap();
    let settings = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_ovnkube-rs"))
        .current_dir(folder)
        .env_clear()
        .env("HOME", folder)
        .args(["explain", "--config-file"])
        .arg(settings.path())
        .args(question.split(' '))
        .stdin(stdin)
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.code().unwrap(), text.unwrap())
}

fn ask(question: &str, manifests: impl AsRef<[u8]>) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    run_in(
        folder.path(),
        &format!("{question} -f -"),
        manifests.as_ref(),
    )
}

#[test]
fn answers_name_the_policy_and_the_rule() {
    let questions = [
        "front/web back/db --port 5432/tcp",
        "front/web svc/back/db -p 15432",
        "front/report back/db -p 5432/TCP",
        "front/web back/db -p 5432/udp",
        "svc/back/db 198.51.100.1 -p 443",
        "192.0.2.7 db -n back -p 9187",
        "192.0.2.200 back/db -p 9187",
        "back/db back/db -p 5432",
        "front/web svc/back/db -p 15432 -o json",
        "front/nobody back/db -p 80",
        "front/web svc/back/db -p 80",
        "front/web back/db -p 0",
        "front/web 10.0.0.1:80 -p 80",
        "front/web back/db",
        "front/web back/db -p 80 -o yaml",
    ];
    let transcript = questions.map(|question| {
        let (status, text) = ask(question, SHOP);
        format!("$ explain {question}\n{text}[{status}]\n")
    });
    insta::assert_snapshot!(transcript.join("\n"));
}

#[test]
fn answers_name_the_tier_and_the_firewall() {
    let questions = [
        "front/report back/db -p 9187",
        "front/report back/db -p 5432",
        "front/report front/web -p 80",
        "front/web dns/WWW.example.org. -p 443",
        "front/web dns/a.b.example.org -p 443",
        "front/web 192.0.2.1 -p 443",
        "dns/example.org front/web -p 443",
    ];
    let transcript = questions.map(|question| {
        let (status, text) = ask(question, format!("{SHOP}---\n{TIERS}"));
        format!("$ explain {question}\n{text}[{status}]\n")
    });
    insta::assert_snapshot!(transcript.join("\n"));

    let misspelt = format!("{SHOP}---\n{}", TIERS.replace("  ingress:", "  ingres:"));
    let (status, text) = ask(questions[0], misspelt);
    assert!(status == 2 && text.contains("spec.ingres is not"), "{text}");
}

#[test]
fn manifests_read_alike_however_they_are_saved() {
    let question = "front/report back/db -p 5432";
    let clean = ask(question, SHOP);
    assert_eq!(clean.0, 1);
    let windows = format!("\u{feff}{}", SHOP.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    let objects: Vec<Value> = serde_saphyr::from_multiple(SHOP).unwrap();
    let stream = String::from_iter(objects.iter().map(Value::to_string));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    let filler = (0..2000)
        .map(|n| format!("---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: c{n}}}}}\n"));
    let long = SHOP.to_owned() + &String::from_iter(filler);
    for form in [
        windows.into_bytes(),
        utf16,
        stream.into(),
        list.into(),
        long.into(),
    ] {
        assert_eq!(ask(question, form), clean);
    }

    let folder = tempfile::tempdir().unwrap();
    let (workloads, policies) = SHOP.split_at(SHOP.find("apiVersion: networking").unwrap());
    fs::create_dir(folder.path().join("policies")).unwrap();
    for (name, text) in [
        ("apps.YML", workloads),
        ("policies/all.yaml", policies),
        ("README", "{"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let from = |files| run_in(folder.path(), &format!("{question} {files}"), b"");
    for files in [
        "-R -f .",
        "-f . -f policies",
        "--filename=apps.YML,policies",
    ] {
        assert_eq!(from(files), clean);
    }
    assert_eq!(from("-f .").0, 0);
    assert!(from("-f missing").1.contains("cannot read missing"));
}

#[test]
fn a_mistake_in_a_manifest_is_an_error_and_never_a_verdict() {
    let bomb = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1));
    let bomb = "a0: &a0 x\n".to_owned() + &String::from_iter(bomb);
    for (manifests, message) in [
        (
            SHOP.replace("    - from:", "    - to:"),
            "unknown field spec.ingress[0].to",
        ),
        (
            SHOP.replace("podSelector: {}", "podselector: {}"),
            "unknown field spec.podselector",
        ),
        (
            SHOP.replace("  ingress:\n---", "ingress: []\n---"),
            "unknown field ingress",
        ),
        (
            SHOP.replace("9187", "'9187'"),
            "write a number without quotes",
        ),
        (
            SHOP.replace("192.0.2.0/24", "192.0.2.0"),
            "is not a plain CIDR",
        ),
        (
            SHOP.replace("[Ingress,", "[ingress,"),
            "is not Ingress or Egress",
        ),
        (
            SHOP.replace("kind: Service\n", ""),
            "lacks apiVersion or kind",
        ),
        (
            SHOP.replace("kind: Namespace", "kind: NAMESPACE"),
            "write kind: Namespace",
        ),
        (
            SHOP.replace("kind: NetworkPolicy", "kind: Networkpolicy"),
            "write kind: NetworkPolicy",
        ),
        (SHOP.replace("[Ingress, Egress]", "[Ingress"), "line"),
        (String::new(), "no object"),
        ("[".repeat(100_000), "cannot read standard input"),
        (bomb, "cannot read standard input"),
    ] {
        let (status, text) = ask("front/web back/db -p 5432", manifests);
        assert!(
            status == 2 && text.contains(message) && text.lines().count() == 1,
            "{message}: {text}"
        );
    }
}

#[test]
fn another_projects_policy_is_left_out_and_named() {
    let calico = SHOP.replace("networking.k8s.io/v1", "projectcalico.org/v3");
    let (status, text) = ask("front/report back/db -p 5432", calico);
    assert!(
        status == 0 && text.contains("back/deny-all in standard input is left out"),
        "{text}"
    );
}

#[test]
fn a_service_without_a_backend_has_its_own_answer() {
    let manifests = SHOP.replace("  selector: {app: db}", "  selector: {app: none}");
    let (status, text) = ask("front/web svc/back/db -p 15432", manifests);
    assert!(status == 4 && text.starts_with("NO BACKEND: "), "{text}");
}

#[test]
fn a_policy_that_its_pods_port_numbers_make_too_large_allows_nothing() {
    let rules = vec![json!({"ports": [{"port": "web"}]}); 1000];
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "p"}, "spec": {"ingress": rules}});
    for (pods, expected) in [(10, 0), (11, 1)] {
        let pods = (0..pods).map(|n| {
            let containers = json!([{"ports": [{"name": "web", "containerPort": 80 + n}]}]);
            let spec = json!({"nodeName": "a", "containers": containers});
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": format!("p{n}")}, "spec": spec})
        });
        let manifests = String::from_iter(pods.chain([policy.clone()]).map(|it| it.to_string()));
        let (status, text) = ask("p1 p0 -p 80", manifests);
        assert_eq!(
            (status, text.contains("too large")),
            (expected, expected == 1)
        );
    }
}

#[test]
fn a_connection_to_the_outside_names_its_external_gateways() {
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a"}},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "a", "name": "web"}, "spec": {"nodeName": "n1"}},
        {"apiVersion": "k8s.ovn.org/v1", "kind": "AdminPolicyBasedExternalRoute", "metadata": {"name": "p"}, "spec": {
            "from": {"namespaceSelector": {}},
            "nextHops": {"static": [{"ip": "172.18.0.4"}, {"ip": "172.18.0.5"}]},
        }},
    ]});
    for (question, status, words) in [
        (
            "198.51.100.1",
            0,
            "from node n1 with the node's address, by way of 172.18.0.4 or 172.18.0.5",
        ),
        (
            "198.51.100.1 --disable-snat-multiple-gws",
            0,
            "keeps the pod's own address",
        ),
        (
            "2001:db8::1",
            1,
            "DROPPED: AdminPolicyBasedExternalRoute p selects its namespace, but it has no IPv6 next hop",
        ),
        (
            "2001:db8::1 --egress-fall-back-to-node",
            0,
            "so --egress-fall-back-to-node applies",
        ),
    ] {
        let answer = ask(&format!("a/web {question} -p 443"), objects.to_string());
        assert!(answer.0 == status && answer.1.contains(words), "{answer:?}");
    }
}

#[test]
fn ports_may_be_named_and_ends_may_be_workloads() {
    let named = SHOP.replace("[{port: 15432,", "[{name: main, port: 15432,");
    let all_tcp = named.replace("[{port: sql}]", "[{protocol: TCP}]");
    let any_port = named.replace("      ports: [{port: sql}]\n", "");
    let namesake = format!(
        "{named}---\n{{apiVersion: v1, kind: Pod, metadata: {{namespace: front, name: web}}}}\n\
         ---\n{{apiVersion: v1, kind: Pod, metadata: {{namespace: job, name: x}}}}"
    );
    for (manifests, question, status, words) in [
        (
            &named,
            "front/web back/db -p sql",
            0,
            "back/db, port 5432/tcp",
        ),
        (&named, "front/web svc/back/db -p main", 0, "port 5432/tcp"),
        (
            &named,
            "front/web back/db -p sql/udp",
            2,
            "no port named sql",
        ),
        (&named, "front/web 192.0.2.1 -p sql", 2, "no port named sql"),
        (&named, "front/web back/db -p 70000", 2, "from 1 to 65535"),
        (&all_tcp, "front/web back/db -p 1", 0, "port 1/tcp"),
        (&all_tcp, "front/web back/db -p icmp", 1, "but not the port"),
        (&any_port, "front/web back/db -p ICMP", 0, "back/db, ICMP\n"),
        (
            &named,
            "front/web svc/back/db -p icmp",
            2,
            "carries no ICMP",
        ),
        (
            &named,
            "deploy/front/web sts/db -n back -p sql",
            0,
            "deploy/front/web to sts/back/db",
        ),
        (
            &named,
            "cronjobs.batch/front/report svc/db -n back -p main",
            1,
            "DENIED",
        ),
        (
            &named,
            "ds/front/web back/db -p sql",
            2,
            "no DaemonSet front/web",
        ),
        (
            &named,
            "deploy/../web back/db -p sql",
            2,
            "write NAMESPACE/POD",
        ),
        (&namesake, "front/web back/db -p sql", 1, "DENIED"),
        (&namesake, "deploy/front/web back/db -p sql", 0, "ALLOWED"),
        (&namesake, "job/x front/web -p 80", 0, "job/x to front/web"),
        (
            &named,
            "front/web back/db -p sql --trace",
            2,
            "cannot be used with",
        ),
    ] {
        let answer = ask(question, manifests);
        assert!(
            answer.0 == status && answer.1.contains(words),
            "{question}: {answer:?}"
        );
    }
}

#[test]
fn tenants_are_cut_off_and_a_secondary_network_has_its_own_policies() {
    for (question, status, words) in [
        ("red/web red/db -p 80", 0, "primary network red_net"),
        ("red/web blue/web -p 80", 1, "not on the source's network"),
        ("red/web default/plain -p 80", 1, "are cut off"),
        (
            "default/plain red/db -p 80",
            1,
            "not on the source's network",
        ),
        ("default/plain red/db -p 9100", 0, "opens this port"),
        (
            "red/web red/db -p 3260 --network storage",
            0,
            "allowed by red/disks ingress[0]",
        ),
        (
            "red/web red/db -p 80 --network red/storage",
            1,
            "isolated by red/disks",
        ),
        (
            "red/web blue/web -p 80 --network storage",
            2,
            "blue/web is not on the network red_storage",
        ),
        (
            "red/web red/db -p 80 --network net",
            2,
            "no secondary network red/net",
        ),
    ] {
        let (found, text) = ask(question, include_str!("data/tenants.yaml"));
        assert!(
            found == status && text.contains(words),
            "{question}: {found} {text}"
        );
    }
}
