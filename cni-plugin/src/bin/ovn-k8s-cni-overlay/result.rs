//! Builds the result of ADD: appends the agent's result to that of earlier plugins, in the CNI
//! version that the runtime asked for.

use ovnkube_cni::{Code, Error};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

type Object = Map<String, Value>;

#[derive(Deserialize)]
struct Reply {
    #[serde(rename = "Result")]
    result: Option<CniResult>,
}

#[derive(Default, Serialize, Deserialize)]
struct CniResult {
    interfaces: Option<Vec<Object>>,
    ips: Option<Vec<Object>>,
    routes: Option<Vec<Object>>,
    #[serde(flatten)]
    rest: Object,
}

pub fn for_runtime(reply: &[u8], version: &str, previous: &Value) -> Result<Value, Error> {
    // Errors never quote the reply, because Go ovnkube's agent puts an API token in it.
    let reply: Reply = serde_json::from_slice(reply).map_err(|error| {
        let message = format!(
            "the agent's answer is unreadable at byte {}",
            error.column()
        );
        Error::new(Code::UNDECODABLE, message)
    })?;
    let ours = reply.result.ok_or_else(|| {
        let message = "the agent runs with --unprivileged-mode, which this plugin does not serve";
        Error::new(Code::INTERNAL, message)
    })?;
    let previous = Option::<CniResult>::deserialize(previous);
    let mut all = previous
        .map_err(|error| Error::new(Code::INVALID_CONFIG, format!("bad prevResult: {error}")))?
        .unwrap_or_default();

    let interfaces = all.interfaces.get_or_insert_default();
    let first = interfaces.len() as u64;
    for mut interface in ours.interfaces.into_iter().flatten() {
        if version != "1.1.0" {
            interface.remove("mtu");
        }
        interfaces.push(interface);
    }
    let ips = all.ips.get_or_insert_default();
    for mut ip in ours.ips.into_iter().flatten() {
        if let Some(index) = ip.get("interface").and_then(Value::as_u64) {
            ip.insert("interface".into(), json!(first.saturating_add(index)));
        }
        if version.starts_with("0.") {
            let address = ip.get("address").and_then(Value::as_str);
            let is_v6 = address.is_some_and(|address| address.contains(':'));
            ip.insert("version".into(), json!(if is_v6 { "6" } else { "4" }));
        }
        ips.push(ip);
    }
    (all.routes.get_or_insert_default()).extend(ours.routes.into_iter().flatten());
    all.rest.insert("cniVersion".into(), json!(version));
    Ok(json!(all))
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLY: &[u8] = br#"{"Result":{"cniVersion":"1.1.0",
        "interfaces":[{"name":"c0ffee"},{"name":"eth0","mtu":1400,"sandbox":"/run/netns/a"}],
        "ips":[{"interface":1,"address":"10.1.0.5/24"},{"interface":1,"address":"fd00::5/64"}]},
        "PodIFInfo":null,"KubeAuth":{"kube-api-token":"secret"}}"#;

    #[test]
    fn each_version_gets_its_own_fields() {
        let result = |version| for_runtime(REPLY, version, &Value::Null).unwrap();
        let old = result("0.3.1");
        assert_eq!(old["cniVersion"], "0.3.1");
        assert_eq!(
            [&old["ips"][0]["version"], &old["ips"][1]["version"]],
            ["4", "6"]
        );
        assert_eq!(old["interfaces"][1].get("mtu"), None);
        let new = result("1.1.0");
        assert_eq!(new["ips"][0].get("version"), None);
        assert_eq!(new["interfaces"][1]["mtu"], 1400);
        assert!(!new.to_string().contains("secret"));
    }

    #[test]
    fn an_earlier_plugins_result_is_kept_and_ours_is_renumbered() {
        let previous = json!({
            "interfaces": [{"name": "net1"}],
            "ips": [{"interface": 0, "address": "192.0.2.7/24"}],
            "routes": [{"dst": "192.0.2.0/24"}],
            "dns": {"nameservers": ["192.0.2.53"]},
        });
        let result = for_runtime(REPLY, "1.0.0", &previous).unwrap();
        assert_eq!(result["ips"][0], previous["ips"][0]);
        assert_eq!(result["ips"][1]["interface"], 2);
        assert_eq!(result["interfaces"][2]["name"], "eth0");
        assert_eq!(result["routes"], previous["routes"]);
        assert_eq!(result["dns"], previous["dns"]);
    }
}
