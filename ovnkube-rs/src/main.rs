//! The `ovnkube-rs` program.

mod process;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ovnkube_rs::{Config, ConfigError, Inspection};

/// The exit status for settings that cannot be used, and for a subcommand without an answer.
const UNUSABLE: u8 = 2;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        if let Some(text) = error.downcast_ref().and_then(ConfigError::requested_text) {
            print(text);
            return ExitCode::SUCCESS;
        }
        eprintln!("ovnkube-rs: {error}");
        ExitCode::from(UNUSABLE)
    })
}

fn run() -> Result<ExitCode> {
    let args = Vec::from_iter(std::env::args_os().skip(1));
    let Some(inspection) = Inspection::from_args(&args)? else {
        return Ok(process::run(Config::from_args(args)?));
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let interrupt = async { drop(tokio::signal::ctrl_c().await) };
    let findings = runtime.block_on(inspection.run(interrupt))?;
    print(&findings.text);
    Ok(findings.status)
}

/// Ignores write errors, since a reader such as `head` may close the pipe early.
fn print(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}
