//! The state of the simulated Windows host, and the file that stores it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const STATE: &str = r"C:\host\state.json";
/// A test puts top-level fields here, and the next call takes them over.
const EDIT: &str = r"C:\host\edit.json";

/// An HRESULT, and what was wrong.
pub type Refusal = (i32, String);

/// Objects are kept under their ids in capitals, which is how Windows writes some of them.
pub type Objects = BTreeMap<String, Value>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub adapters: Vec<Adapter>,
    pub routes: Vec<Route>,
    pub networks: Objects,
    pub endpoints: Objects,
    pub balancers: Objects,
    pub namespaces: Objects,
    /// The functions that fail, each with its HRESULT.
    pub failing: BTreeMap<String, u32>,
    /// Every call that changed something.
    pub changes: Vec<String>,
    /// Each list of policies that a local endpoint has had, for the addresses that a test puts here.
    pub policy_history: BTreeMap<String, Vec<Value>>,
    /// An endpoint with more policies than this is refused.
    pub most_policies: Option<usize>,
    /// Every call that the schema does not allow.
    pub malformed: Vec<String>,
    /// Makes ids and router MACs that were never used before.
    pub serial: u16,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    pub index: u32,
    pub name: String,
    pub address: Option<Ipv4Addr>,
    pub mac: [u8; 6],
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub adapter: u32,
    pub destination: Ipv4Addr,
    pub prefix: u8,
    pub next_hop: Ipv4Addr,
    pub metric: u32,
}

impl Host {
    /// Loads the host, runs `work` on it under a lock, and saves it.
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        let lock = File::create(r"C:\host\lock")?;
        lock.lock()?;
        let before = fs::read_to_string(STATE)?;
        let mut fields: Map<_, _> = serde_json::from_str(&before)?;
        let edit = fs::read(EDIT).ok();
        if let Some(edit) = &edit {
            fields.extend(serde_json::from_slice::<Map<_, _>>(edit)?);
        }
        let mut host = serde_json::from_value(fields.into())?;
        let outcome = work(&mut host);
        let after = serde_json::to_string(&host)?;
        if after != before {
            fs::write(r"C:\host\draft", after)?;
            fs::rename(r"C:\host\draft", STATE)?;
        }
        if edit.is_some() {
            fs::remove_file(EDIT)?;
        }
        Ok(outcome)
    }

    pub fn next_serial(&mut self) -> u16 {
        self.serial += 1;
        self.serial
    }
}
