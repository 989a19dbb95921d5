use super::*;

const V1: &str = r#"{"cniVersion":"1.1.0"}"#;

fn call(command: &str, changed: &[(&str, &str)], config: &str) -> Result<Call, Error> {
    let usual = [
        ("CNI_COMMAND", command),
        ("CNI_CONTAINERID", "c0ffee"),
        ("CNI_IFNAME", "eth0"),
        ("CNI_NETNS", "/run/netns/a"),
        (
            "CNI_ARGS",
            "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=1a.b;",
        ),
    ];
    let variable = |name: &str| {
        let found = changed.iter().chain(&usual).find(|(key, _)| *key == name);
        found.map(|(_, value)| value.to_string())
    };
    Request::new(variable, config.into()).call()
}

#[test]
fn bad_variables_are_named() {
    for bad in [
        ("CNI_COMMAND", "add"),
        ("CNI_CONTAINERID", ""),
        ("CNI_CONTAINERID", "a b"),
        ("CNI_IFNAME", "sixteen-letters0"),
        ("CNI_IFNAME", "eth%d"),
        ("CNI_IFNAME", ".."),
        ("CNI_NETNS", ""),
        ("CNI_ARGS", "K8S_POD_NAMESPACE=shop"),
        ("CNI_ARGS", "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=a/b"),
    ] {
        let error = call("ADD", &[bad], V1).unwrap_err();
        assert_eq!(error.code, Code::INVALID_ENVIRONMENT, "{bad:?}");
        assert!(error.message.contains(bad.0), "{error}");
    }
}

#[test]
fn bad_configurations_get_the_specifications_codes() {
    let oversized = format!("{V1}{}", " ".repeat(crate::CONFIG_LIMIT));
    let secondary = r#"{"cniVersion":"1.1.0","topology":"layer2"}"#;
    for (command, config, code) in [
        ("ADD", "{", Code::UNDECODABLE),
        ("ADD", r#"{"cniVersion":1}"#, Code::INVALID_CONFIG),
        ("ADD", &oversized, Code::INVALID_CONFIG),
        ("ADD", "{}", Code::INCOMPATIBLE_VERSION),
        (
            "ADD",
            r#"{"cniVersion":"2.0.0"}"#,
            Code::INCOMPATIBLE_VERSION,
        ),
        (
            "CHECK",
            r#"{"cniVersion":"0.3.1"}"#,
            Code::INCOMPATIBLE_VERSION,
        ),
        (
            "GC",
            r#"{"cniVersion":"1.0.0"}"#,
            Code::INCOMPATIBLE_VERSION,
        ),
        ("ADD", secondary, Code::INVALID_CONFIG),
        (
            "ADD",
            r#"{"cniVersion":"1.1.0","topology":2}"#,
            Code::INVALID_CONFIG,
        ),
        ("CHECK", V1, Code::INVALID_CONFIG),
        ("GC", V1, Code::INVALID_CONFIG),
    ] {
        let error = call(command, &[], config).unwrap_err();
        assert_eq!(error.code, code, "{command}: {error}");
    }
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let saved = "\u{feff}{\r\n\"cniVersion\": \"1.1.0\"\r\n}\r\n";
    assert_eq!(
        call("ADD", &[], saved).unwrap(),
        call("ADD", &[], V1).unwrap()
    );
}

#[test]
fn del_needs_only_the_attachment() {
    let config = r#"{"cniVersion":"0.3.1","prevResult":7,"name":7,"topology":7}"#;
    let del = call("DEL", &[("CNI_NETNS", ""), ("CNI_ARGS", "")], config);
    assert_eq!(
        del,
        Ok(Call::Del(
            Network::Default,
            Attachment::new("c0ffee", "eth0")
        ))
    );
}

#[test]
fn bandwidth_is_read_in_either_spelling() {
    let config = r#"{"cniVersion":"1.0.0",
            "runtimeConfig":{"bandwidth":{"IngressRate":1000,"egressRate":2000,"EgressBurst":9}}}"#;
    let Ok(Call::Add(Sandbox { bandwidth, .. })) = call("ADD", &[], config) else {
        panic!("ADD was refused");
    };
    assert_eq!((bandwidth.ingress, bandwidth.egress), (1000, 2000));
}

#[test]
fn check_expects_only_the_addresses_of_its_own_interface() {
    let config = r#"{"cniVersion":"1.0.0","prevResult":{
            "interfaces":[{"name":"eth0"},{"name":"eth0","sandbox":"/run/netns/a"}],
            "ips":[{"interface":0,"address":"10.9.0.1/8"},{"interface":1,"address":"10.1.0.5/24"}]}}"#;
    let Ok(Call::Check(_, expected)) = call("CHECK", &[], config) else {
        panic!("CHECK was refused");
    };
    assert_eq!(expected.addresses, ["10.1.0.5/24".parse().unwrap()]);
}

#[test]
fn null_valid_attachments_are_an_empty_list() {
    let config = r#"{"cniVersion":"1.1.0","cni.dev/valid-attachments":null}"#;
    assert_eq!(
        call("GC", &[], config),
        Ok(Call::Gc(Network::Default, Vec::new()))
    );
}

#[test]
fn add_names_the_definition_of_a_network_with_a_topology() {
    let config =
        r#"{"cniVersion":"1.0.0","name":"blue","topology":"layer2","netAttachDefName":"shop/b"}"#;
    let Ok(Call::Add(sandbox)) = call("ADD", &[("CNI_IFNAME", "net1")], config) else {
        panic!("ADD was refused");
    };
    assert_eq!(sandbox.network, Network::Named("blue".into()));
    assert_eq!(sandbox.definition.as_deref(), Some("shop/b"));
}

#[test]
fn del_and_gc_name_a_network_only_with_a_topology() {
    for (topology, network) in [
        ("", Network::Default),
        ("layer2", Network::Named("blue".into())),
    ] {
        let config = serde_json::json!({"cniVersion": "1.1.0", "name": "blue", "topology": topology, "cni.dev/valid-attachments": []}).to_string();
        let del = Call::Del(network.clone(), Attachment::new("c0ffee", "eth0"));
        assert_eq!(call("DEL", &[], &config), Ok(del));
        assert_eq!(call("GC", &[], &config), Ok(Call::Gc(network, Vec::new())));
    }
}
