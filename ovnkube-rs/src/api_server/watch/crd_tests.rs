//! A custom resource on a real API server, from before its CRD is installed until after it is removed.

use ovnkube_e2e::{ApiServer, Kind as TestKind, Relay, eventually, eventually_eq};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::*;
use crate::api_server::api::JSON;
use crate::api_server::client;
use crate::config::Config;
use crate::fixtures::patiently;
use crate::objects::patch::Patch;
use crate::objects::{Namespace, Node, Pod, Revision, Service};

const CRD: TestKind = TestKind("apiextensions.k8s.io/v1", "CustomResourceDefinition");
const WIDGET: TestKind = TestKind("example.com/v1", "Widget");

#[derive(Debug, Deserialize)]
#[serde(try_from = "Value")]
struct Widget {
    key: ObjectKey,
    revision: Revision,
    /// `None` in the stand-in for a Widget whose size is no number.
    size: Option<u8>,
    finalizers: Vec<SmolStr>,
}

impl Widget {
    fn of(metadata: &Value, size: Option<u8>) -> serde_json::Result<Self> {
        let meta: crate::objects::Meta = Deserialize::deserialize(metadata)?;
        Ok(Self {
            key: meta.key(),
            revision: meta.revision(),
            size,
            finalizers: Deserialize::deserialize(&metadata["finalizers"]).unwrap_or_default(),
        })
    }
}

impl TryFrom<Value> for Widget {
    type Error = serde_json::Error;

    fn try_from(object: Value) -> serde_json::Result<Self> {
        Self::of(&object["metadata"], Some(u8::deserialize(&object["size"])?))
    }
}

impl Kind for Widget {
    const KIND: &'static str = WIDGET.1;
    const API_VERSION: &'static str = WIDGET.0;
    const PLURAL: &'static str = "widgets";
    const IS_OPTIONAL: bool = true;

    fn key(&self) -> &ObjectKey {
        &self.key
    }

    fn revision(&self) -> &Revision {
        &self.revision
    }

    fn stand_in(metadata: &Value, _: &str) -> Option<Self> {
        Self::of(metadata, None).ok()
    }
}

type Sizes = BTreeMap<SmolStr, Option<u8>>;

fn crd() -> Value {
    let zones =
        json!({"type": "array", "items": {"type": "string"}, "x-kubernetes-list-type": "set"});
    let schema = json!({
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": {"status": {"type": "object", "properties": {"zones": zones}}},
    });
    json!({
        "apiVersion": CRD.0, "kind": CRD.1, "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com", "scope": "Cluster",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "subresources": {"status": {}}, "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

/// A client that reaches `server` through a relay, which counts its connections.
fn relayed(server: &ApiServer, runtime: &Runtime) -> (Api, Relay) {
    let plane = ovnkube_e2e::ControlPlane::on(server).unwrap();
    let (relay, kubeconfig) = plane.api_relay().unwrap();
    let config = Config::for_test(&format!("--k8s-kubeconfig={}", kubeconfig.display()));
    let _entered = runtime.enter();
    (
        Api::new(client::connect(&config.api_access).unwrap()),
        relay,
    )
}

#[test]
fn a_crd_comes_and_goes_and_its_objects_take_statuses_and_finalizers() {
    let (server, runtime) = (ApiServer::start(&[]).unwrap(), Runtime::new().unwrap());
    let (api, relay) = relayed(&server, &runtime);
    watches_share_a_connection(&api, &relay, &runtime);

    let mut watch = runtime.block_on(async { Watch::<Widget>::start(&api, Scope::All) });
    let mut known = Sizes::new();
    let mut follow_until = |done: &dyn Fn(&Sizes) -> bool| loop {
        let entry = |widget: Widget| (widget.key.name, widget.size);
        match runtime.block_on(async { patiently(watch.next()).await }) {
            Change::Listed(all) => known = all.into_iter().map(entry).collect(),
            Change::Applied(widget) => known.extend([entry(widget)]),
            Change::Deleted(key) => drop(known.remove(&key.name)),
        }
        if done(&known) {
            return;
        }
    };
    follow_until(&BTreeMap::is_empty);
    for _installed_twice in 0..2 {
        eventually("the CRD's name to be free", || server.api.create(&crd())).unwrap();
        for (name, size) in [("bad", json!("large")), ("good", json!(7))] {
            let metadata = json!({"name": name});
            let widget = json!({"apiVersion": WIDGET.0, "kind": WIDGET.1, "metadata": metadata, "size": size});
            eventually("the CRD to be served", || server.api.create(&widget)).unwrap();
        }
        follow_until(&|known| *known == [("bad".into(), None), ("good".into(), Some(7))].into());
        writes_arrive(&api, &server, &runtime);
        server.api.delete(CRD, "widgets.example.com").unwrap();
        follow_until(&BTreeMap::is_empty);
    }
}

fn watches_share_a_connection(api: &Api, relay: &Relay, runtime: &Runtime) {
    let paths = [
        Node::collection_path,
        Pod::collection_path,
        Service::collection_path,
        Namespace::collection_path,
    ];
    // A slow answer makes the client open another connection, so one quick round must show it.
    let four_watches = || {
        let before = relay.connections();
        let _streams = paths.map(|path| {
            let url = url(
                &path(""),
                "",
                &[("watch", "true"), ("resourceVersion", "0")],
            );
            runtime.block_on(api.stream(&url, JSON)).unwrap()
        });
        Ok(relay.connections() - before)
    };
    eventually_eq("four watches with no new connection", 0, four_watches).unwrap();
}

fn writes_arrive(api: &Api, server: &ApiServer, runtime: &Runtime) {
    let stored = || server.api.get(WIDGET, "good").unwrap();
    let widget = || Widget::try_from(stored()).unwrap();
    let send = |patch: Patch| runtime.block_on(api.patch(&patch.path, &patch.method, &patch.body));

    let first = widget();
    let apply =
        |zone, zones: &[&str]| send(Patch::apply_status(&first, zone, json!({"zones": zones})));
    apply("east & west", &["east"]).unwrap();
    apply("north", &["north"]).unwrap();
    assert_eq!(stored()["status"]["zones"], json!(["east", "north"]));
    apply("east & west", &[]).unwrap();
    assert_eq!(stored()["status"]["zones"], json!(["north"]));
    let mut replaced = widget();
    replaced.revision.uid = "another".into();
    assert!(send(Patch::apply_status(&replaced, "north", json!({}))).is_err());

    let finalizer = |widget: &Widget, name, is_wanted| {
        Patch::finalizer(widget, &widget.finalizers, name, is_wanted)
    };
    let outdated = send(finalizer(&first, "example.com/a", true).unwrap());
    assert!(outdated.unwrap_err().is_conflict());
    for (name, is_wanted, expected) in [
        ("example.com/a", true, &["example.com/a"][..]),
        ("example.com/b", true, &["example.com/a", "example.com/b"]),
        ("example.com/a", false, &["example.com/b"]),
        ("example.com/b", false, &[]),
    ] {
        send(finalizer(&widget(), name, is_wanted).unwrap()).unwrap();
        assert_eq!(widget().finalizers, expected);
        assert_eq!(finalizer(&widget(), name, is_wanted), None);
    }
}
