//! A traced packet and its verdict, as a line of text.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::policy::Probe;
use crate::{Tracer, Verdict};

/// As text it is `PORT SOURCE PROTOCOL DESTINATION -> FATE`.
#[derive(Clone, Debug)]
pub struct Traced {
    /// The logical port at which the packet comes in.
    pub port: String,
    /// The packet.
    pub probe: Probe,
    /// The port through which it leaves, or `gateway`, `dropped` or `rejected`.
    pub fate: String,
}

impl Traced {
    /// Traces `probe` as it comes in at `port`.
    pub fn by(tracer: &mut Tracer, port: &str, probe: Probe) -> Result<Self> {
        let trace = tracer.send(port, probe)?;
        let fate = match trace.verdict {
            // The trace is cut off at the gateway router, because the rest depends on its neighbour
            // table.
            _ if trace.text.contains(r#"inport="rtoj-GR_"#) => "gateway".to_owned(),
            Verdict::Delivered(port) => port,
            Verdict::Flooded(ports) => ports.join(","),
            Verdict::Rejected => "rejected".to_owned(),
            Verdict::Dropped => "dropped".to_owned(),
        };
        let port = port.to_owned();
        Ok(Self { port, probe, fate })
    }
}

impl fmt::Display for Traced {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { port, probe, fate } = self;
        let (source, protocol, to) = (probe.source, probe.protocol, probe.destination);
        write!(f, "{port} {source} {protocol} {to} -> {fate}")
    }
}

impl FromStr for Traced {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let [port, source, protocol, to, "->", fate] = Vec::from_iter(line.split(' '))[..] else {
            bail!("this is not PORT SOURCE PROTOCOL DESTINATION -> FATE");
        };
        let known = ["tcp", "udp", "sctp"]
            .into_iter()
            .find(|it| *it == protocol);
        Ok(Self {
            port: port.to_owned(),
            probe: Probe {
                source: source.parse()?,
                destination: to.parse()?,
                protocol: known.with_context(|| format!("{protocol} is no protocol"))?,
            },
            fate: fate.to_owned(),
        })
    }
}
