//! A runtime's call, in the form in which the plugin sends it to the agent.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{CONFIG_LIMIT, Code, Error};

const VARIABLES: [&str; 5] = [
    "CNI_COMMAND",
    "CNI_CONTAINERID",
    "CNI_NETNS",
    "CNI_IFNAME",
    "CNI_ARGS",
];

/// The plugin's environment and standard input. It has no `Debug`, because Go ovnkube's plugin
/// sends the runtime's whole environment, secrets included.
#[derive(Serialize, Deserialize)]
pub struct Request {
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default, serialize_with = "encode", deserialize_with = "decode")]
    config: Vec<u8>,
}

impl Request {
    /// Takes the `CNI_*` variables from `environment`, and `config` from standard input.
    pub fn new(environment: impl Fn(&str) -> Option<String>, config: Vec<u8>) -> Self {
        // Go ovnkube's agent wants every variable present, even if it is empty.
        let env = VARIABLES.map(|name| (name.to_owned(), environment(name).unwrap_or_default()));
        let mut config = config;
        if config.starts_with("\u{feff}".as_bytes()) {
            config.drain(..3);
        }
        Self {
            env: env.into(),
            config,
        }
    }

    /// `CNI_COMMAND` as it was given; [`Request::call`] validates it.
    pub fn command(&self) -> &str {
        self.variable("CNI_COMMAND")
    }

    /// Reads the network configuration.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T, Error> {
        if self.config.len() > CONFIG_LIMIT {
            let message = format!("the network configuration is over {CONFIG_LIMIT} bytes");
            return Err(Error::new(Code::INVALID_CONFIG, message));
        }
        serde_json::from_slice(&self.config).map_err(|error| {
            let code = match error.is_data() {
                true => Code::INVALID_CONFIG,
                false => Code::UNDECODABLE,
            };
            Error::new(code, format!("bad network configuration: {error}"))
        })
    }

    pub(crate) fn variable(&self, name: &str) -> &str {
        self.env.get(name).map_or("", String::as_str)
    }
}

fn encode<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn decode<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    let text = String::deserialize(deserializer)?;
    (BASE64_STANDARD.decode(text)).map_err(serde::de::Error::custom)
}
