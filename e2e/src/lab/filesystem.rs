//! A host's view of the files: the machine's programs, with state and settings of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use super::{Host, cgroup};
use crate::Run;

/// The folders in which a host's writes are its own.
pub(super) const PRIVATE: [&str; 5] = ["/etc", "/opt", "/run", "/var/lib", "/var/log"];

/// The archive, in a powered-off host's folder, of its changes to `/etc` and `/opt`.
const SAVED: &str = "overlays.tar";
/// overlayfs marks a replaced folder with an extended attribute.
const TAR_FLAGS: [&str; 3] = ["--xattrs", "--xattrs-include=*", "--directory"];

/// kubelet sets these sysctls, which are not namespaced, and would make the machine reboot on an
/// oops. Each host therefore gets plain files in their place.
const MACHINE_SYSCTLS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];

/// Rearranges the calling process's mount namespace for the host `name`, whose folder is `dir`.
pub(super) fn make_private(dir: &Path, name: &str) -> Result<()> {
    let cgroups = cgroup::enter(dir)?;
    // sysfs shows the links of the network namespace that mounted it.
    umount2("/sys", MntFlags::MNT_DETACH).context("unmounting /sys")?;
    mount_new("sysfs", "/sys", "")?;
    if let Some(cgroups) = cgroups {
        cgroups.mount()?;
    }

    // An overlay's upper layer cannot be on every kind of file system, but it can be on tmpfs.
    let memory = dir.join("memory");
    mount_new("tmpfs", &memory, "mode=755")?;
    let first_boot = !dir.join(SAVED).exists();
    if !first_boot {
        let mut tar = Command::new("tar");
        tar.args(TAR_FLAGS).arg(&memory);
        tar.args(["--extract", "--file"])
            .arg(dir.join(SAVED))
            .run()?;
    }
    for folder in ["etc", "opt"] {
        let [upper, work] = ["upper", "work"].map(|layer| memory.join(folder).join(layer));
        fs::create_dir_all(&upper)?;
        fs::create_dir_all(&work)?;
        let layers = format!(
            "lowerdir=/{folder},upperdir={},workdir={}",
            upper.display(),
            work.display()
        );
        mount_new("overlay", format!("/{folder}"), &layers)?;
    }
    for (own, usual) in [
        ("run", "/run"),
        ("lib", "/var/lib"),
        ("log", "/var/log"),
        ("cni-bin", "/opt/cni/bin"),
        ("cni-conf", "/etc/cni/net.d"),
    ] {
        fs::create_dir_all(dir.join(own))?;
        fs::create_dir_all(usual)?;
        bind(&dir.join(own), Path::new(usual))?;
    }
    for parent in ["/run", "/var/lib", "/var/log"] {
        fs::create_dir_all(format!("{parent}/openvswitch"))?;
        fs::create_dir_all(format!("{parent}/ovn"))?;
    }
    for sysctl in MACHINE_SYSCTLS {
        let (real, stand_in) = (
            Path::new("/proc/sys").join(sysctl),
            memory.join(sysctl.replace('/', ".")),
        );
        fs::write(&stand_in, fs::read(&real)?)?;
        bind(&stand_in, &real)?;
    }
    if first_boot {
        write_identity(name)?;
    }

    // Pods with mount propagation need this. The machine's mounts are not peers of these.
    let shared = MsFlags::MS_REC | MsFlags::MS_SHARED;
    mount(None::<&str>, "/", None::<&str>, shared, None::<&str>).context("sharing /")
}

/// Saves the host's `/etc` and `/opt`, which are in its memory, for its next boot.
pub(super) fn save_overlays(host: &Host) -> Result<()> {
    let mut tar = host.command("tar")?;
    tar.args(TAR_FLAGS).arg(host.dir().join("memory"));
    tar.args(["--create", "--file"]).arg(host.dir().join(SAVED));
    tar.args(["etc/upper", "opt/upper"]).run().map(drop)
}

fn write_identity(name: &str) -> Result<()> {
    for (file, text) in [
        ("resolv.conf", String::new()),
        (
            "hosts",
            format!("127.0.0.1 localhost {name}\n::1 localhost\n"),
        ),
        ("machine-id", format!("{:032x}\n", fastrand::u128(..))),
    ] {
        // Renaming replaces a symbolic link, where writing would follow it out of the overlay.
        fs::write("/etc/.new", text)?;
        fs::rename("/etc/.new", Path::new("/etc").join(file))?;
    }
    Ok(())
}

pub(super) fn mount_new(kind: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)?;
    mount(
        Some(kind),
        target,
        Some(kind),
        MsFlags::empty(),
        Some(options),
    )
    .with_context(|| format!("mounting {kind} on {}", target.display()))
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    mount(
        Some(source),
        target,
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )
    .with_context(|| format!("binding {} on {}", source.display(), target.display()))
}
