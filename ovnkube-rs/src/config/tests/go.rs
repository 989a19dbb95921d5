//! The settings that Go ovnkube's chart and image make.

use super::*;

const COMMAND_LINES: &str = include_str!("go_command_lines.txt");
const VARIABLES: [(&str, &str); 2] = [
    ("K8S_APISERVER", "https://172.25.0.2:6443"),
    ("OVN_HOST_NETWORK_NAMESPACE", "ovn-host-network"),
];
/// The keys of the file in its image. The chart's own file is empty, or has the last key.
const IMAGE_FILE: &str = "[Default]\nmtu=1400\nconntrack-zone=64000\n\
    [Logging]\nlogfile=/var/log/openvswitch/ovn-k8s-cni-overlay.log\nloglevel=5\n\
    [CNI]\nconf-dir=/etc/cni/net.d\nplugin=ovn-k8s-cni-overlay\n\
    [Kubernetes]\ncacert=/var/run/secrets/kubernetes.io/serviceaccount/ca.crt\n\
    [ovnkubenode]\nrouting-table-id-start = 1000\n";

#[test]
fn every_default_command_line_starts_in_its_mode() {
    let entries = Vec::from_iter(COMMAND_LINES.split("\n\n").skip(1));
    assert_eq!(entries.len(), 9);
    for entry in entries {
        let (title, line) = entry.split_once('\n').unwrap();
        let flags = line.replace("--config-file=/run/ovnkube-config/ovnkube.conf", "");
        for file in ["", IMAGE_FILE] {
            let config = read(&flags, file.as_bytes(), &VARIABLES).expect(title);
            let config = config.with_ranges(&FoundRanges::default()).expect(title);
            let warnings = config.warnings.concat();
            assert!(warnings.contains("--metrics-enable-pprof"), "{title}");
            assert!(!warnings.contains("no such key"), "{title}: {warnings}");
            let zone = match title {
                _ if title.contains("no-ic") || title.ends_with("cluster-manager") => GLOBAL_ZONE,
                _ if title.contains("multi-node-zone") => "z1",
                _ => "n1",
            };
            let network = &config.network;
            assert_eq!(network.zone, zone, "{title}");
            assert_eq!(network.interconnect, !title.contains("no-ic"), "{title}");
            let node = config.node_identity.map(|it| it.node);
            assert_eq!(node, line.contains("--cert-dir").then(|| "n1".into()));
        }
    }
}

#[test]
fn halves_of_the_controller_stay_central_if_they_name_a_database_or_the_mode() {
    for flags in [
        "--init-cluster-manager=a --nb-address=tcp:db:6641",
        "--init-cluster-manager=a --enable-interconnect=false",
        "--init-cluster-manager=a --init-ovnkube-controller=a",
        "--init-ovnkube-controller=a --init-node=a --sb-address=tcp:db:6642",
        "--init-ovnkube-controller=a",
        "--init-node=a",
    ] {
        assert!(!Config::for_test(flags).network.interconnect, "{flags}");
    }
}

#[test]
fn a_node_identity_that_cannot_work_is_refused() {
    let node = "--init-node=a --cert-dir=/c --k8s-apiserver=https://api";
    assert_eq!(Config::for_test(node).network.mtu, Some(1400));
    for (more, wanted) in [
        ("--cert-dir= --bootstrap-kubeconfig=k", "needs --cert-dir"),
        ("--cert-duration=9m", "is less than 10m"),
        ("--init-master=a", "run the cluster manager apart"),
        ("--k8s-apiserver=http://api", "needs an https URL"),
    ] {
        let message = refusal(&format!("{node} {more}"));
        assert!(message.contains(wanted), "{message}");
    }
}
