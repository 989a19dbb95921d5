//! `--pidfile`. The file is locked while the process runs, so a stale or reused process id does not
//! block a start.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

/// Removes the file when it is dropped.
pub struct PidFile {
    path: PathBuf,
    _lock: File,
}

impl PidFile {
    pub fn create(path: &Path) -> Result<Self> {
        Self::claim(path).with_context(|| format!("--pidfile: cannot take {}", path.display()))
    }

    fn claim(path: &Path) -> Result<Self> {
        let mut options = File::options();
        let mut file = options
            .create(true)
            .write(true)
            .truncate(false)
            .open(path)?;
        if !file.metadata()?.is_file() {
            bail!("it is not a regular file");
        }
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another ovnkube-rs is running with it"),
            locked => locked?,
        }
        if let Some(pid) = running_go_ovnkube(path) {
            bail!("ovnkube is running with it, as process {pid}");
        }
        file.set_len(0)?;
        writeln!(file, "{}", std::process::id())?;
        Ok(Self {
            path: path.to_owned(),
            _lock: file,
        })
    }
}

/// The id in the file, if it is that of a running Go ovnkube, which does not lock the file.
fn running_go_ovnkube(path: &Path) -> Option<u32> {
    let pid: u32 = fs::read_to_string(path).ok()?.trim().parse().ok()?;
    let program = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
    (pid != std::process::id() && program.trim() == "ovnkube").then_some(pid)
}

impl Drop for PidFile {
    fn drop(&mut self) {
        // A failure is harmless: the next start finds the file unlocked, and takes it over.
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_file_is_taken_over_and_a_held_one_is_not() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("pid");
        fs::write(&path, "4000000000\n").unwrap();
        let held = PidFile::create(&path).unwrap();
        let refusal = format!("{:#}", PidFile::create(&path).err().unwrap());
        assert!(refusal.contains("another ovnkube-rs"), "{refusal}");
        #[cfg(unix)]
        assert_eq!(
            fs::read_to_string(&path).unwrap(),
            format!("{}\n", std::process::id())
        );
        drop(held);
        assert!(!path.exists());
    }
}
