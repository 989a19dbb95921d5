//! The CNI plugin: checks a runtime's call, hands it to the node agent, and prints the answer.

mod agent;
mod result;

use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use ovnkube_cni::{CONFIG_LIMIT, Call, Code, Error, Request, VERSIONS};
use serde_json::{Value, json};

const NEWEST_VERSION: &str = VERSIONS[VERSIONS.len() - 1];

fn main() -> ExitCode {
    let variable = |name: &str| std::env::var(name).ok();
    if variable("CNI_COMMAND").is_none() && io::stdin().is_terminal() {
        eprintln!(
            "ovn-k8s-cni-overlay {}: a container runtime runs this CNI plugin (CNI {})",
            env!("CARGO_PKG_VERSION"),
            VERSIONS.join(", ")
        );
        return ExitCode::SUCCESS;
    }

    let mut config = Vec::new();
    // Read only a few bytes past the limit. That is enough to refuse the input, even after a byte
    // order mark is stripped.
    let read = (io::stdin().take(CONFIG_LIMIT as u64 + 4)).read_to_end(&mut config);
    let request = Request::new(variable, config);
    let config: Value = request.config().unwrap_or_default();
    let version = config["cniVersion"].as_str().unwrap_or(NEWEST_VERSION);
    let outcome = read
        .map_err(|error| Error::new(Code::IO, format!("cannot read standard input: {error}")))
        .and_then(|_| answer(&request, version, &config["prevResult"]));

    let (output, status) = match outcome {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(output)) => (output, ExitCode::SUCCESS),
        Err(error) => (
            json!({"cniVersion": version, "code": error.code, "msg": error.message}),
            ExitCode::FAILURE,
        ),
    };
    writeln!(io::stdout(), "{output}").map_or(ExitCode::FAILURE, |()| status)
}

fn answer(request: &Request, version: &str, previous: &Value) -> Result<Option<Value>, Error> {
    if request.command() == "VERSION" {
        let versions = json!({"cniVersion": version, "supportedVersions": VERSIONS});
        return Ok(Some(versions));
    }
    let call = request.call()?;
    let body = agent::ask(request, &call)?;
    match call {
        Call::Add(_) => result::for_runtime(&body, version, previous).map(Some),
        _ => Ok(None),
    }
}
