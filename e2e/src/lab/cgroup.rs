//! A cgroup tree for each node, so that every kubelet has a `/kubepods` of its own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use serde::{Deserialize, Serialize};

use super::filesystem::mount_new;
use crate::eventually;

const ROOT: &str = "/sys/fs/cgroup";
/// The file in a host's folder that lists its cgroups. It is written before they are created, so
/// that clean-up misses none.
const CGROUPS_FILE: &str = "cgroups.json";
/// The child group of a node's daemons, since in v2 a group has processes or children, not both.
const DAEMONS: &str = "system";

/// A node's group in each hierarchy.
#[derive(Serialize, Deserialize)]
pub(super) enum Cgroups {
    /// Each group, with the controllers of its hierarchy, such as `cpu,cpuacct` or `name=systemd`.
    V1(Vec<(String, PathBuf)>),
    V2(PathBuf),
}

/// Makes the groups of the host whose folder is `host`.
pub(super) fn create(host: &Path) -> Result<()> {
    let name = format!("ovnkube-lab-{:08x}", fastrand::u32(..));
    let cgroups = if Path::new(ROOT).join("cgroup.controllers").exists() {
        // Create the group under the root: our own cgroup has processes, so in v2 it cannot enable
        // controllers for children.
        Cgroups::V2(Path::new(ROOT).join(name))
    } else {
        // These go below our own groups, so that the limits on us hold for the lab too.
        let ours = fs::read_to_string("/proc/self/cgroup")?;
        let groups = ours.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let parent = mount_point(controllers).join(path);
            (!controllers.is_empty() && parent.exists())
                .then(|| (controllers.into(), parent.join(&name)))
        });
        Cgroups::V1(groups.collect())
    };
    fs::write(host.join(CGROUPS_FILE), serde_json::to_vec(&cgroups)?)?;
    if let Cgroups::V2(_) = cgroups {
        delegate_controllers()?;
    }
    for group in cgroups.folders() {
        make_group(group)?;
        make_group(&group.join(DAEMONS))?;
    }
    Ok(())
}

/// Moves this process into the host's groups, if it has any, and makes them its root.
pub(super) fn enter(host: &Path) -> Result<Option<Cgroups>> {
    let Some(cgroups) = recorded(host)? else {
        return Ok(None);
    };
    cgroups.folders().into_iter().try_for_each(join)?;
    unshare(CloneFlags::CLONE_NEWCGROUP).context("making a cgroup namespace")?;
    cgroups
        .folders()
        .iter()
        .try_for_each(|group| join(&group.join(DAEMONS)))?;
    Ok(Some(cgroups))
}

/// Removes the groups of a host whose processes have been killed.
pub(super) fn remove(host: &Path) -> Result<()> {
    for group in recorded(host)?.iter().flat_map(Cgroups::folders) {
        eventually(&format!("{} to empty", group.display()), || {
            remove_tree(group)
        })?;
    }
    Ok(())
}

impl Cgroups {
    /// Mounts the hierarchies under `/sys/fs/cgroup`, on a fresh `/sys`.
    pub fn mount(&self) -> Result<()> {
        match self {
            Self::V1(groups) => {
                mount_new("tmpfs", ROOT, "mode=755")?;
                groups.iter().try_for_each(|(controllers, _)| {
                    let none = if controllers.starts_with("name=") {
                        "none,"
                    } else {
                        ""
                    };
                    mount_new(
                        "cgroup",
                        mount_point(controllers),
                        &format!("{none}{controllers}"),
                    )
                })
            }
            Self::V2(_) => {
                mount_new("cgroup2", ROOT, "")?;
                delegate_controllers()
            }
        }
    }

    fn folders(&self) -> Vec<&Path> {
        match self {
            Self::V1(groups) => groups.iter().map(|(_, group)| group.as_path()).collect(),
            Self::V2(group) => vec![group],
        }
    }
}

fn recorded(host: &Path) -> Result<Option<Cgroups>> {
    let record = host.join(CGROUPS_FILE);
    record
        .exists()
        .then(|| Ok(serde_json::from_slice(&fs::read(record)?)?))
        .transpose()
}

fn mount_point(controllers: &str) -> PathBuf {
    Path::new(ROOT).join(controllers.trim_start_matches("name="))
}

fn make_group(group: &Path) -> Result<()> {
    fs::create_dir(group).with_context(|| format!("making the cgroup {}", group.display()))?;
    // A new v1 cpuset is empty, and takes no process until it is filled.
    if group.join("tasks").exists() && group.join("cpuset.cpus").exists() {
        for file in ["cpuset.cpus", "cpuset.mems"] {
            fs::write(group.join(file), fs::read(group.with_file_name(file))?)?;
        }
    }
    Ok(())
}

fn join(group: &Path) -> Result<()> {
    fs::write(group.join("cgroup.procs"), "0")
        .with_context(|| format!("joining {}", group.display()))
}

/// Lets the children of the v2 root use the controllers that kubelet insists on.
fn delegate_controllers() -> Result<()> {
    let file = Path::new(ROOT).join("cgroup.subtree_control");
    fs::write(&file, "+cpu +cpuset +memory +pids")
        .with_context(|| format!("writing {}", file.display()))
}

/// Removes a cgroup and its children. Only folders are removed, since a cgroup's files cannot be
/// unlinked.
fn remove_tree(group: &Path) -> Result<()> {
    if !group.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(group)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    Ok(fs::remove_dir(group)?)
}
