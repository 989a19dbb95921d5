//! Kubernetes objects from files, as `kubectl apply -f` reads them.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::networking::v1::NetworkPolicySpec;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::objects::cluster::{Cluster, ClusterChange};
use crate::objects::store::Change;
use crate::objects::{Kind, Namespace, NetworkPolicy, ObjectKey, misspelling};

const MAX_MIB: usize = 256;
const EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];

pub(super) struct Manifest {
    /// The file that it came from.
    pub origin: String,
    pub api_version: String,
    pub kind: String,
    pub key: ObjectKey,
    /// With its namespace filled in, and without nulls.
    pub object: Value,
}

impl Manifest {
    /// Compares the API group as well as the kind, because other groups have a `Service` and a
    /// `NetworkPolicy` too.
    pub fn is<K: Kind>(&self) -> bool {
        self.kind == K::KIND && self.api_version == K::API_VERSION
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} in {}", self.kind, self.key, self.origin)
    }
}

/// Manifests by their object. If two describe the same object, the later one wins.
#[derive(Default)]
pub(super) struct Manifests(BTreeMap<(String, String, ObjectKey), Manifest>);

impl Manifests {
    pub fn read(paths: &[PathBuf], recursive: bool, namespace: &str) -> Result<Self> {
        let mut manifests = Self::default();
        for path in paths {
            let mut files = Vec::new();
            if path.is_dir() {
                find_files(path, recursive, &mut files)
                    .with_context(|| format!("cannot list {}", path.display()))?;
                let advice = if recursive {
                    ""
                } else {
                    "; -R also reads the folders in it"
                };
                ensure!(
                    !files.is_empty(),
                    "{} holds no .json, .yaml or .yml file{advice}",
                    path.display()
                );
            } else {
                files.push(path.clone());
            }
            for file in files {
                let (origin, input) = open(&file);
                let read = || manifests.add_all(documents(input?)?, &origin, namespace);
                read().with_context(|| format!("cannot read {origin}"))?;
            }
        }
        ensure!(!manifests.0.is_empty(), "the manifests hold no object");
        Ok(manifests)
    }

    pub fn add_all(&mut self, documents: Vec<Value>, origin: &str, namespace: &str) -> Result<()> {
        let documents = documents.into_iter().filter(|document| !document.is_null());
        for (mut document, number) in documents.zip(1..) {
            drop_nulls(&mut document);
            self.add(document, origin, namespace)
                .with_context(|| format!("document {number}"))?;
        }
        Ok(())
    }

    fn add(&mut self, mut object: Value, origin: &str, namespace: &str) -> Result<()> {
        let field = |path| {
            object
                .pointer(path)
                .and_then(Value::as_str)
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
        };
        let (Some(api_version), Some(kind)) = (field("/apiVersion"), field("/kind")) else {
            bail!("it is no Kubernetes object, for it lacks apiVersion or kind");
        };
        let name = field("/metadata/name").or_else(|| field("/metadata/generateName"));
        let namespace = match ClusterChange::is_cluster_scoped(&kind) {
            true => String::new(),
            false => field("/metadata/namespace").unwrap_or_else(|| namespace.to_owned()),
        };
        let Some(name) = name else {
            let item_kind = kind
                .strip_suffix("List")
                .with_context(|| format!("a {kind} lacks metadata.name"))?;
            for mut item in
                Option::<Vec<Value>>::deserialize(object["items"].take())?.unwrap_or_default()
            {
                // The API server's own lists do not repeat these in each item.
                if let Some(fields) = item.as_object_mut() {
                    fields.entry("kind").or_insert(item_kind.into());
                    fields
                        .entry("apiVersion")
                        .or_insert(api_version.as_str().into());
                }
                self.add(item, origin, &namespace)?;
            }
            return Ok(());
        };
        misspelling::check(&api_version, &kind).map_err(anyhow::Error::msg)?;
        object["metadata"]["name"] = name.as_str().into();
        object["metadata"]["namespace"] = namespace.as_str().into();
        let manifest = Manifest {
            origin: origin.to_owned(),
            api_version: api_version.clone(),
            kind: kind.clone(),
            key: ObjectKey::new(namespace, name),
            object,
        };
        self.0
            .insert((api_version, kind, manifest.key.clone()), manifest);
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Manifest> {
        self.0.values()
    }

    /// The objects of the kinds that the controller watches. An invalid policy is an error, since a
    /// typing mistake in one can allow all traffic.
    pub fn cluster(&self) -> Result<Cluster> {
        let mut cluster = Cluster::default();
        for manifest in self
            .iter()
            .filter(|manifest| ClusterChange::is_watched(&manifest.api_version, &manifest.kind))
        {
            let mut add = || {
                if let Some(change) = ClusterChange::applied(&manifest.object)? {
                    cluster.apply(change);
                }
                check_spec_fields(manifest)?;
                match cluster.network_policies.get(&manifest.key) {
                    Some(policy) if manifest.is::<NetworkPolicy>() => {
                        check_policy(policy, &manifest.object)
                    }
                    _ => Ok(()),
                }
            };
            add().with_context(|| format!("{manifest} is invalid"))?;
        }
        for name in self.iter().map(|manifest| &manifest.key.namespace) {
            if !name.is_empty() && cluster.namespace(name).is_none() {
                let implied = Namespace::deserialize(json!({"metadata": {"name": name}}))?;
                cluster.namespaces.apply(Change::Applied(implied));
            }
        }
        Ok(cluster)
    }
}

/// An API server would refuse or drop a misspelt field, and the policy would then mean something else.
fn check_spec_fields(manifest: &Manifest) -> Result<()> {
    let known: &[&str] = match manifest.kind.as_str() {
        "AdminNetworkPolicy" => &["priority", "subject", "ingress", "egress"],
        "BaselineAdminNetworkPolicy" => &["subject", "ingress", "egress"],
        "ClusterNetworkPolicy" => &["tier", "priority", "subject", "ingress", "egress"],
        "MultiNetworkPolicy" => &["podSelector", "policyTypes", "ingress", "egress"],
        "EgressFirewall" | "EgressQoS" => &["egress"],
        "NetworkQoS" => &["networkSelectors", "podSelector", "priority", "egress"],
        _ => return Ok(()),
    };
    let spec = manifest.object["spec"]
        .as_object()
        .context("it has no spec")?;
    match spec.keys().find(|field| !known.contains(&field.as_str())) {
        Some(field) => bail!("spec.{field} is not one of {}", known.join(", ")),
        None => Ok(()),
    }
}

/// Lists manifest files in name order. Symbolic links to folders are not followed, so there can be
/// no loop.
fn find_files(folder: &Path, recursive: bool, files: &mut Vec<PathBuf>) -> io::Result<()> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        let extension = path.extension().unwrap_or_default();
        if recursive && entry.file_type()?.is_dir() {
            find_files(&path, recursive, files)?;
        } else if !path.is_dir()
            && EXTENSIONS
                .iter()
                .any(|known| extension.eq_ignore_ascii_case(known))
        {
            files.push(path);
        }
    }
    Ok(())
}

fn open(path: &Path) -> (String, io::Result<Box<dyn Read>>) {
    if path == Path::new("-") {
        return ("standard input".to_owned(), Ok(Box::new(io::stdin())));
    }
    (
        path.display().to_string(),
        File::open(path).map(|file| Box::new(file) as _),
    )
}

fn documents(input: impl Read) -> Result<Vec<Value>> {
    let limit = MAX_MIB << 20;
    let mut bytes = Vec::new();
    input.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= limit,
        "it is larger than the limit of {MAX_MIB} MiB"
    );
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    // Try JSON first, because a stream of concatenated JSON objects is not valid YAML.
    if let Ok(objects) = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect()
    {
        return Ok(objects);
    }
    // The limit on the file's size makes most of the parser's limits needless. Those on alias
    // expansion stay.
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_documents: limit,
            max_events: limit,
            max_nodes: limit,
            max_total_scalar_bytes: limit,
            enforce_alias_anchor_ratio: false,
        },
    };
    Ok(serde_saphyr::from_multiple_with_options(&text, options)?)
}

/// Removes null fields, because the API server treats an empty `ingress:` as absent.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn check_policy(policy: &NetworkPolicy, object: &Value) -> Result<()> {
    let spec = Option::<NetworkPolicySpec>::deserialize(&object["spec"])?;
    let mut known = Value::from_iter(
        ["apiVersion", "kind", "metadata", "status"].map(|field| (field, object[field].clone())),
    );
    known["spec"] = serde_json::to_value(spec)?;
    if let Some(path) = unknown_field(object, &known) {
        bail!("it has the unknown field {}", path.trim_start_matches('.'));
    }
    ensure!(
        policy.unreadable.is_empty(),
        "{}",
        policy.unreadable.join("; ")
    );
    Ok(())
}

/// The path of the first field that `given` has and `known` lacks.
fn unknown_field(given: &Value, known: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields
            .iter()
            .find_map(|(name, field)| match known.get(name) {
                Some(known) => Some(format!(".{name}{}", unknown_field(field, known)?)),
                None => Some(format!(".{name}")),
            }),
        Value::Array(items) => (items.iter().enumerate()).find_map(|(index, item)| {
            Some(format!("[{index}]{}", unknown_field(item, &known[index])?))
        }),
        _ => None,
    }
}
