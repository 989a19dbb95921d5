//! Reads where an OVN database is, and how to reach it.

use std::mem::discriminant;

use ovnkube_ovsdb::{Endpoint, Options, Tls};

use super::parse::{self, Parsed};
use super::setting::Setting;
use super::sources::Sources;
use super::{ConfigError, Database, DatabaseTls, table};

pub(super) struct Settings {
    address: &'static Setting,
    run_dir: &'static Setting,
    socket: &'static str,
    private_key: &'static Setting,
    certificate: &'static Setting,
    ca_certificate: &'static Setting,
    server_name: &'static Setting,
}

pub(super) const NORTHBOUND: Settings = Settings {
    address: table::NB_ADDRESS,
    run_dir: table::NB_RUN_DIR,
    socket: "ovnnb_db.sock",
    private_key: table::NB_KEY,
    certificate: table::NB_CERTIFICATE,
    ca_certificate: table::NB_CA,
    server_name: table::NB_SERVER_NAME,
};

pub(super) const SOUTHBOUND: Settings = Settings {
    address: table::SB_ADDRESS,
    run_dir: table::SB_RUN_DIR,
    socket: "ovnsb_db.sock",
    private_key: table::SB_KEY,
    certificate: table::SB_CERTIFICATE,
    ca_certificate: table::SB_CA,
    server_name: table::SB_SERVER_NAME,
};

pub(super) fn read(sources: &Sources, settings: &Settings) -> Result<Database, ConfigError> {
    let run_dir = sources.text(settings.run_dir).trim_end_matches('/');
    let addresses = sources.optional(settings.address, addresses)?;
    let local_socket = format!("{run_dir}/{}", settings.socket);
    let addresses = addresses.unwrap_or_else(|| vec![format!("unix:{local_socket}")]);
    let uses_tls = addresses.iter().any(|address| address.starts_with("ssl:"));
    let files = [
        settings.private_key,
        settings.certificate,
        settings.ca_certificate,
    ];
    if !uses_tls && let Some(file) = files.into_iter().find(|file| sources.is_given(file)) {
        let address = sources.name(settings.address);
        return Err(sources.error(file, format!("needs an ssl: address in {address}")));
    }
    let tls = uses_tls.then(|| DatabaseTls {
        private_key: sources.text(settings.private_key).into(),
        certificate: sources.text(settings.certificate).into(),
        ca_certificate: sources.text(settings.ca_certificate).into(),
        server_name: sources.given_text(settings.server_name).map(Into::into),
    });
    Ok(Database {
        addresses,
        tls,
        local_socket: local_socket.into(),
        transaction_timeout: sources.get(table::TRANSACTION_TIMEOUT, parse::duration)?,
    })
}

fn addresses(text: &str) -> Parsed<Vec<String>> {
    let endpoints = parse::list(endpoint)(text)?;
    let mut pairs = endpoints.iter().zip(endpoints.iter().skip(1));
    match pairs.find(|&(one, other)| discriminant(one) != discriminant(other)) {
        Some((one, other)) => Err(format!("{one} and {other} must have the same scheme")),
        None => Ok(endpoints.iter().map(Endpoint::to_string).collect()),
    }
}

/// Also accepts the URL form, such as `tcp://HOST:PORT`, which old installation guides use.
fn endpoint(text: &str) -> Parsed<Endpoint> {
    let text = text.trim_end_matches('/').replacen("://", ":", 1);
    text.parse::<Endpoint>().map_err(|error| error.to_string())
}

impl Database {
    /// The folder with the sockets of this host's OVN daemons.
    #[cfg(target_os = "linux")]
    pub fn run_dir(&self) -> &std::path::Path {
        self.local_socket.parent().unwrap_or(&self.local_socket)
    }

    /// The servers' endpoints. There is always at least one.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        // Parsing cannot fail, because each address was formatted from an `Endpoint`.
        let endpoints = self.addresses.iter().map(|address| address.parse());
        endpoints.flatten().collect()
    }

    /// The client options for these servers, with the TLS files if there are any.
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.tls = self.tls.as_ref().map(|files| {
            let mut tls = Tls::new(
                &files.private_key,
                &files.certificate,
                &files.ca_certificate,
            );
            tls.server_name = files.server_name.clone();
            tls
        });
        options
    }
}
