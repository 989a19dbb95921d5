//! The bundle's tar.gz file, which several tasks add to, and the list of what it lacks.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::redact::Redactor;
use crate::report::Report;

const LARGEST_FILE_MIB: u64 = 2048;

pub(super) struct Archive {
    /// The one folder that it unpacks to.
    root: String,
    state: Mutex<State>,
}

struct State {
    tar: tar::Builder<GzEncoder<File>>,
    missing: Vec<String>,
    /// After a failed write the archive is damaged, whatever comes later.
    failure: Option<io::Error>,
}

/// A file that is still growing. It joins the archive when it is dropped, so that what came before
/// a time-out is kept.
pub(super) struct Draft<'a> {
    archive: &'a Archive,
    name: String,
    spool: BufWriter<File>,
    size: u64,
}

impl Archive {
    pub fn create(path: &Path, root: String) -> Result<Self> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        let state = Mutex::new(State {
            tar: tar::Builder::new(GzEncoder::new(file, Compression::fast())),
            missing: Vec::new(),
            failure: None,
        });
        Ok(Self { root, state })
    }

    /// Part of `name` comes from a node, so it is refused if it could lead out of the folder.
    pub fn draft(&self, name: &str) -> Result<Draft<'_>> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let is_name = |it: &str| !it.trim_matches('.').is_empty() && it.chars().all(is_plain);
        ensure!(name.split('/').all(is_name), "{name:?} is no plain path");
        let spool = tempfile::tempfile().context("cannot make a temporary file")?;
        Ok(Draft {
            archive: self,
            name: format!("{}/{name}", self.root),
            spool: BufWriter::new(spool),
            size: 0,
        })
    }

    pub fn add(&self, name: &str, text: &str) -> Result<()> {
        self.draft(name)?.write(text)
    }

    /// Records that `part` is missing or incomplete.
    pub fn note(&self, part: &str, cause: &anyhow::Error) {
        let cause = Redactor::default().text(&Report(&**cause).to_string());
        let note = format!("{part}: {}", cause.trim()).replace(char::is_control, " ");
        self.state().missing.push(note);
    }

    /// Adds README.txt, and returns what is missing.
    pub fn finish(self, heading: &str) -> Result<Vec<String>> {
        let mut missing = std::mem::take(&mut self.state().missing);
        missing.sort();
        let notes = String::from_iter(missing.iter().map(|it| format!("Missing: {it}\n")));
        self.add("README.txt", &format!("{heading}{notes}"))?;
        let state = self.state.into_inner();
        let State { tar, failure, .. } = state.unwrap_or_else(PoisonError::into_inner);
        failure.map_or(Ok(()), Err)?;
        tar.into_inner()?.finish()?;
        Ok(missing)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Draft<'_> {
    pub fn write(&mut self, text: &str) -> Result<()> {
        self.size += text.len() as u64;
        ensure!(
            self.size <= LARGEST_FILE_MIB << 20,
            "{} was cut at {LARGEST_FILE_MIB} MiB",
            self.name
        );
        Ok(self.spool.write_all(text.as_bytes())?)
    }

    fn append_to(&mut self, tar: &mut tar::Builder<impl Write>) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(self.spool.stream_position()?);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        header.set_mtime(now.as_secs());
        self.spool.rewind()?;
        tar.append_data(&mut header, &self.name, self.spool.get_ref())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let mut state = self.archive.state();
        if let Err(error) = self.append_to(&mut state.tar) {
            state.failure.get_or_insert(error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_leads_out_of_the_folder_and_no_file_is_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("bundle.tar.gz");
        let archive = Archive::create(&path, "root".into()).unwrap();
        for name in ["/etc/x", "a/../../x", "a//b", "a\\b", "c:x", "", "."] {
            assert!(archive.draft(name).is_err(), "{name}");
        }
        archive.add("nodes/n1.example/br-int.txt", "x").unwrap();
        assert!(archive.finish("").unwrap().is_empty());
        assert!(Archive::create(&path, "root".into()).is_err());
    }
}
