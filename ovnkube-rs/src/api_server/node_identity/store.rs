//! The node's certificate and key on disk: one dated file, and a link to it. Go ovnkube shares the
//! folder, and cannot renew unless the current file is a link.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::PathBuf;
use std::time::SystemTime;

use k8s_openapi::jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::config::node_identity::NodeIdentity;

const PREFIX: &str = "ovnkube-client-";
const CURRENT: &str = "ovnkube-client-current.pem";
const NEXT: &str = "ovnkube-client-updated.pem";

pub(crate) struct CertificateStore {
    directory: PathBuf,
    user: String,
}

impl CertificateStore {
    pub fn of(identity: &NodeIdentity) -> Self {
        Self {
            directory: identity.directory.clone(),
            user: format!("system:ovn-node:{}", identity.node),
        }
    }

    /// The file with both the certificate and its key.
    pub fn current(&self) -> PathBuf {
        self.directory.join(CURRENT)
    }

    pub(super) fn user(&self) -> &str {
        &self.user
    }

    /// Makes the folder, and removes a certificate that is not this node's, as on a cloned disk.
    pub(super) fn prepare(&self) -> io::Result<()> {
        (DirBuilder::new().recursive(true).mode(0o700)).create(&self.directory)?;
        match self.validity() {
            Some(_) => Ok(()),
            None => self.remove(CURRENT),
        }
    }

    /// From when we got the certificate until it expires. `None` unless there is one for this node.
    /// Its own start would not do, since signers date that back.
    pub(super) fn validity(&self) -> Option<Range<SystemTime>> {
        let file = File::open(self.current()).ok()?;
        let written = file.metadata().and_then(|it| it.modified()).ok()?;
        let end = self.expiry(&CertificateDer::from_pem_reader(file).ok()?)?;
        Some(written.min(SystemTime::now())..end)
    }

    fn expiry(&self, certificate: &[u8]) -> Option<SystemTime> {
        let certificate = Certificate::from_der(certificate).ok()?.tbs_certificate;
        let common_name = format!("CN={}", self.user);
        let mut names = certificate.subject.0.iter();
        (names.any(|it| it.to_string() == common_name))
            .then(|| certificate.validity.not_after.to_system_time())
    }

    /// Replaces the certificate and the key in one step, and deletes the earlier ones.
    pub(super) fn replace(&self, certificate: &[u8], key: &str) -> io::Result<()> {
        let parsed = CertificateDer::from_pem_slice(certificate).ok();
        if parsed.and_then(|it| self.expiry(&it)).is_none() {
            let problem = format!("the signer did not give a certificate for {}", self.user);
            return Err(io::Error::other(problem));
        }
        self.prepare()?;
        let now = Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S-%N");
        let name = format!("{PREFIX}{now}.pem");
        let mut options = File::options();
        options.write(true).create_new(true).mode(0o600);
        let mut file = options.open(self.directory.join(&name))?;
        file.write_all(&[certificate.trim_ascii_end(), b"\n", key.as_bytes()].concat())?;
        file.sync_all()?;
        self.remove(NEXT)?;
        symlink(&name, self.directory.join(NEXT))?;
        fs::rename(self.directory.join(NEXT), self.current())?;
        for entry in fs::read_dir(&self.directory)? {
            let other = entry?.file_name().to_string_lossy().into_owned();
            if other.starts_with(PREFIX) && other != name && other != CURRENT {
                self.remove(&other)?;
            }
        }
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.directory.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}
