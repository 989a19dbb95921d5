//! What a release stored for one cluster, as text files that later versions are started on.
//!
//! `e2e/tests/data/releases/README.md` describes the files, and how to record a release.

mod rows;
mod verdicts;

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub use rows::{Database, Row};
pub use verdicts::Traced;

use crate::objects::{With, key_of};
use crate::{Api, ControlPlane, Daemon, Kind, Ovn};

/// The first line of `about.txt`. It changes when the files can no longer be read in this way.
const FORMAT: &str = "format 1";

/// The recorded kinds, in an order in which they can be created.
const KINDS: [Kind; 7] = [
    Kind::NAMESPACE,
    Kind::NODE,
    Kind::POD,
    Kind::SERVICE,
    Kind::ENDPOINT_SLICE,
    Kind::NETWORK_POLICY,
    Kind::LEASE,
];

/// One cluster, as its controllers left it when they were killed.
pub struct Recording {
    /// The flags of each controller. The last one writes the databases.
    pub controllers: Vec<String>,
    /// The Kubernetes objects.
    pub objects: Vec<Value>,
    /// The northbound rows.
    pub nb: Vec<Row>,
    /// The southbound rows, but for the logical flows.
    pub sb: Vec<Row>,
    /// What `ovn-trace` said of some packets.
    pub verdicts: Vec<Traced>,
}

impl Recording {
    /// The folder that holds a folder for each release, and in that one for each cluster.
    pub fn releases() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/releases")
    }

    /// Reads the objects and rows of `plane`.
    pub fn of(
        plane: &ControlPlane,
        controllers: Vec<String>,
        verdicts: Vec<Traced>,
    ) -> Result<Self> {
        let mut objects = Vec::new();
        for kind @ Kind(version, name) in KINDS {
            let typed = json!({"apiVersion": version, "kind": name});
            let noise = json!({"metadata": {"managedFields": null, "resourceVersion": null}});
            let all = plane.api.list(kind)?.into_iter();
            let kept = all.filter(|object| !key_of(object).starts_with("kube-system/"));
            objects.extend(kept.map(|object| object.with(typed.clone()).with(noise.clone())));
        }
        let mut sb = Database::southbound(&plane.ovn).rows()?;
        // Logical flows are left out: they are most of the database, and ovn-northd regenerates
        // them.
        sb.retain(|row| row.table != "Logical_Flow");
        Ok(Self {
            controllers,
            objects,
            nb: Database::northbound(&plane.ovn).rows()?,
            sb,
            verdicts,
        })
    }

    /// Writes it to `folder`, with `about` to say where it is from.
    pub fn write(&self, folder: &Path, about: &[String]) -> Result<()> {
        fs::create_dir_all(folder)?;
        write_lines(folder, "about.txt", &[&[FORMAT.to_owned()], about].concat())?;
        write_lines(folder, "controllers.txt", &self.controllers)?;
        write_lines(folder, "objects.jsonl", &self.objects)?;
        write_lines(folder, "nb.txt", &self.nb)?;
        write_lines(folder, "sb.txt", &self.sb)?;
        write_lines(folder, "verdicts.txt", &self.verdicts)
    }

    /// Reads what [`Recording::write`] wrote.
    pub fn read(folder: &Path) -> Result<Self> {
        let about: Vec<String> = read_lines(folder, "about.txt")?;
        ensure!(
            about.first().is_some_and(|line| line == FORMAT),
            "{} is not in {FORMAT}",
            folder.display()
        );
        Ok(Self {
            controllers: read_lines(folder, "controllers.txt")?,
            objects: read_lines(folder, "objects.jsonl")?,
            nb: read_lines(folder, "nb.txt")?,
            sb: read_lines(folder, "sb.txt")?,
            verdicts: read_lines(folder, "verdicts.txt")?,
        })
    }

    /// Creates the objects. The API server picks new UIDs, which replace the recorded ones in the
    /// objects and rows.
    pub fn create_objects(&mut self, api: &Api) -> Result<()> {
        let text = |value: &Value| value.as_str().map(String::from).context("it is no text");
        let mut uids = Vec::new();
        for object in &mut self.objects {
            *object = replace_all(object, &uids)?;
            let (version, name) = (text(&object["apiVersion"])?, text(&object["kind"])?);
            let (kind, key) = (Kind(&version, &name), key_of(object));
            let new = object.clone().with(json!({"metadata": {"uid": null}}));
            // Objects that the API server creates by itself, such as the namespace `default`, are
            // patched instead.
            let created = match api.find(kind, &key)? {
                Some(_) => api.patch(
                    kind,
                    &key,
                    &json!({"metadata": {"annotations": new["metadata"]["annotations"]}}),
                )?,
                None => api.create(&new)?,
            };
            if object["status"] != created["status"] {
                api.patch_status(kind, &key, &object["status"])?;
            }
            let uid = |object: &Value| text(&object["metadata"]["uid"]);
            uids.push((uid(object)?, uid(&created)?));
        }
        for row in self.nb.iter_mut().chain(&mut self.sb) {
            row.columns = replace_all(&row.columns, &uids)?;
        }
        Ok(())
    }

    /// Puts the rows in two new databases, whatever their schemas.
    pub fn insert_rows(&self, ovn: &Ovn) -> Result<()> {
        Database::northbound(ovn).fill(&self.nb)?;
        Database::southbound(ovn).fill(&self.sb)
    }

    /// Starts a controller with `flags`, as in [`Recording::controllers`], on the databases `ovn`.
    pub fn start_controller(plane: &ControlPlane, flags: &str, ovn: &Ovn) -> Result<Daemon> {
        let (nb, sb) = (
            format!("--nb-address={}", ovn.nb),
            format!("--sb-address={}", ovn.sb),
        );
        plane.start_controller(&Vec::from_iter(flags.split(' ').chain([&*nb, &*sb])))
    }
}

fn replace_all(value: &Value, pairs: &[(String, String)]) -> Result<Value> {
    let text = (pairs.iter()).fold(value.to_string(), |text, (old, new)| text.replace(old, new));
    Ok(text.parse()?)
}

fn write_lines(folder: &Path, name: &str, lines: &[impl Display]) -> Result<()> {
    let path = folder.join(name);
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    fs::write(&path, text).with_context(|| format!("writing {}", path.display()))
}

fn read_lines<T: FromStr<Err: Into<anyhow::Error>>>(folder: &Path, name: &str) -> Result<Vec<T>> {
    let path = folder.join(name);
    let text = fs::read_to_string(&path).with_context(|| format!("reading {}", path.display()))?;
    let parse = |(line, number): (&str, usize)| {
        (line.parse().map_err(Into::into)).with_context(|| format!("{}:{number}", path.display()))
    };
    text.lines().zip(1..).map(parse).collect()
}
