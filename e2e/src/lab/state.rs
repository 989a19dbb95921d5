//! Creates a lab's folder, and removes it together with everything that runs in it.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::{Host, Options, filesystem};
use crate::programs::built;

/// The environment variable that names the folder of a kept lab.
pub const DIR_VARIABLE: &str = "OVNKUBE_LAB";

const OPTIONS: &str = "lab.json";
/// A file that marks a lab as being taken down, so that a host that is still starting does not
/// outlive it.
pub(super) const CLOSING: &str = "closing";

/// A process that takes the lab down when its standard input closes, as it does when we die.
pub(super) struct CleanupProcess(Child);

impl CleanupProcess {
    pub fn cancel(mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

pub(super) fn create(dir: &Path, options: &Options) -> Result<CleanupProcess> {
    ensure_root()?;
    let dir = std::path::absolute(dir)?;
    for hidden in filesystem::PRIVATE {
        ensure!(
            !dir.starts_with(hidden),
            "a lab cannot be under {hidden}: each host has its own"
        );
    }
    let lab = built("lab")?;
    DirBuilder::new()
        .mode(0o700)
        .create(&dir)
        .with_context(|| {
            format!(
                "making {} (if a lab is there, run `make lab-down`)",
                dir.display()
            )
        })?;
    fs::write(dir.join(OPTIONS), serde_json::to_vec_pretty(options)?)?;
    let cleanup_process = Command::new("sh")
        .args(["-c", r#"read -r _; exec "$0" down"#])
        .arg(lab)
        .env(DIR_VARIABLE, dir)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .process_group(0)
        .spawn()?;
    Ok(CleanupProcess(cleanup_process))
}

pub(super) fn read_options(dir: &Path) -> Result<Options> {
    ensure_root()?;
    let no_lab = || format!("{} holds no lab (`make lab-up` starts one)", dir.display());
    // Check the owner: root acts on this folder's contents, and any user can create a folder in its
    // default place.
    let owner = fs::symlink_metadata(dir).with_context(no_lab)?.uid();
    ensure!(
        owner == 0,
        "{} does not belong to root, so it is no lab",
        dir.display()
    );
    Ok(serde_json::from_slice(
        &fs::read(dir.join(OPTIONS)).with_context(no_lab)?,
    )?)
}

/// Ends every process of the lab in `dir`, and removes its cgroups and files. No lab is no error.
pub fn down(dir: &Path) -> Result<()> {
    // Lock the folder, since the clean-up process may be taking the lab down at the same time.
    let _lock = File::open(dir).and_then(|folder| folder.lock().map(|()| folder));
    if !dir.try_exists()? {
        return Ok(());
    }
    read_options(dir)?;
    File::create(dir.join(CLOSING))?;
    for entry in fs::read_dir(dir)? {
        Host::new(dir, &entry?.file_name().to_string_lossy()).destroy()?;
    }
    // The options go last: they mark the folder as a lab, should this be cut short and run again.
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            fs::remove_dir_all(&path).with_context(|| format!("removing {}", path.display()))?;
        }
    }
    fs::remove_dir_all(dir).with_context(|| format!("removing {}", dir.display()))
}

fn ensure_root() -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "the lab needs root: use `make`, or put `e2e/as-root` first"
    );
    Ok(())
}
