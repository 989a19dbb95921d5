//! The one container image of the lab, made from the machine's own files: there is no registry.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use super::{Host, Lab};
use crate::programs::built;
use crate::{Run, program};

/// Busybox and `lab-whoami`. It sleeps unless given a command, so it is the sandbox image too.
pub const IMAGE: &str = "lab.invalid/app:1";

/// The TCP and UDP port on which `lab-whoami` answers in a pod.
pub const PORT: u16 = 8080;

pub(super) const WHOAMI: &str = "lab-whoami";

pub(super) fn archive(lab: &Lab) -> PathBuf {
    lab.dir.join("image/image.tar")
}

/// Where every host finds the test server.
pub(super) fn whoami(lab: &Lab) -> PathBuf {
    lab.dir.join("image/root/bin").join(WHOAMI)
}

/// Writes [`archive`], in the format of `docker save`.
pub(super) fn build(lab: &Lab) -> Result<()> {
    let dir = lab.dir.join("image");
    fs::create_dir_all(dir.join("root/bin"))?;
    fs::copy(built(WHOAMI)?, whoami(lab))?;
    if !lab.options.kubelets {
        return Ok(());
    }
    fs::copy(program("busybox")?, dir.join("root/bin/busybox"))?;
    let applets = Command::new(program("busybox")?).arg("--list").run()?;
    for applet in applets.lines().filter(|&applet| applet != "busybox") {
        symlink("busybox", dir.join("root/bin").join(applet))?;
    }
    // The image gets the shared libraries of these programs. The DNS pod mounts the `lab` binary
    // from the host.
    let mut programs = vec![whoami(lab)];
    if lab.options.dns {
        programs.push(built("lab")?);
    }
    let sh = |script| {
        Command::new("sh")
            .args(["-ec", script, "sh"])
            .args(&programs)
            .current_dir(&dir)
            .run()
    };
    let digest = sh("
        mkdir root/tmp
        cp --dereference --parents $(ldd \"$@\" | grep -v ':$' | grep -o '/[^ ]*' | sort -u) root
        tar --create --file layer.tar --directory root .
        sha256sum layer.tar | cut -c 1-64")?;
    let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "1000d"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]);
    fs::write(dir.join("config.json"), config.to_string())?;
    fs::write(dir.join("manifest.json"), manifest.to_string())?;
    sh("tar --create --file image.tar manifest.json config.json layer.tar").map(drop)
}

impl Host {
    /// Makes the images of an OCI or Docker archive known to this node's kubelet.
    pub fn import_image(&self, archive: &Path) -> Result<()> {
        let archive =
            fs::File::open(archive).with_context(|| format!("opening {}", archive.display()))?;
        let import = ["--namespace=k8s.io", "images", "import", "-"];
        self.command("ctr")?
            .args(import)
            .stdin(archive)
            .run()
            .map(drop)
    }
}
