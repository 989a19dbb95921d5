//! Checks a server's certificate. Those of `ovs-pki` name no host, so the usual check of the name
//! would refuse them all.

use std::net::Ipv4Addr;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// The DER of object identifier 2.5.4.3.
const COMMON_NAME: &[u8] = &[0x55, 0x04, 0x03];

#[derive(Debug)]
pub(super) struct Verifier {
    pub roots: RootCertStore,
    pub name: Option<String>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let certificate = ParsedCertificate::try_from(end_entity)?;
        verify_server_cert_signed_by_trust_anchor(
            &certificate,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        let Some(wanted) = self.name.as_deref() else {
            return Ok(ServerCertVerified::assertion());
        };
        let as_host = ServerName::try_from(wanted).ok();
        let common_names = common_names(end_entity)?;
        if (as_host.iter()).any(|host| verify_server_name(&certificate, host).is_ok())
            || common_names.iter().any(|name| is_named(name, wanted))
        {
            return Ok(ServerCertVerified::assertion());
        }
        Err(CertificateError::NotValidForNameContext {
            expected: as_host.map_or(Ipv4Addr::UNSPECIFIED.into(), |host| host.to_owned()),
            presented: common_names,
        }
        .into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn is_named(common_name: &str, wanted: &str) -> bool {
    let (without_id, _) = common_name.rsplit_once(" id:").unwrap_or((common_name, ""));
    common_name.eq_ignore_ascii_case(wanted) || without_id.eq_ignore_ascii_case(wanted)
}

fn common_names(certificate: &CertificateDer<'_>) -> Result<Vec<String>, Error> {
    // A store of roots is the only way in which rustls hands out a certificate's subject.
    let mut store = RootCertStore::empty();
    store.add(certificate.clone())?;
    let names = (store.roots.iter())
        .flat_map(|anchor| der_contents(&anchor.subject))
        .flat_map(der_contents)
        .filter_map(|attribute| {
            let mut parts = der_contents(attribute);
            let (kind, value) = (parts.next()?, parts.next()?);
            (kind == COMMON_NAME).then(|| String::from_utf8_lossy(value).into_owned())
        });
    Ok(names.collect())
}

/// The contents of each element in a sequence of DER elements.
fn der_contents(mut der: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = match *der {
            [_tag, length @ ..=0x7f, ref rest @ ..] | [_tag, 0x81, length, ref rest @ ..] => {
                (u16::from(length), rest)
            }
            [_tag, 0x82, high, low, ref rest @ ..] => (u16::from_be_bytes([high, low]), rest),
            _ => return None,
        };
        let (contents, rest) = rest.split_at_checked(length.into())?;
        der = rest;
        Some(contents)
    })
}
