//! What the program adds to the library: a logger, a pid file, a runtime and signal handlers.
//! These modules belong to `main.rs`.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod heap;
mod log_file;
mod logging;
mod pid_file;
#[cfg(windows)]
mod service;
mod signals;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ovnkube_rs::{Config, Runner};
use tokio_util::sync::CancellationToken;
use tracing::{error, info};

use pid_file::PidFile;
use signals::Signals;

/// One worker thread is enough. A second would cost more in memory and wake-ups than it gains.
const WORKERS: usize = 1;
/// How long exit waits for blocking calls that a role left behind, such as a name look-up.
const BLOCKING_GRACE: Duration = Duration::from_secs(2);

pub fn run(config: Config) -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    heap::keep_small();
    #[cfg(windows)]
    if config.process().windows_service {
        return service::run();
    }
    run_until(config, CancellationToken::new())
}

/// A signal cancels `shutdown` too.
fn run_until(config: Config, shutdown: CancellationToken) -> ExitCode {
    if let Err(error) = logging::install(config.process()) {
        eprintln!("ovnkube-rs: {error:#}");
        return ExitCode::FAILURE;
    }
    match on_a_runtime(config, shutdown) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn on_a_runtime(config: Config, shutdown: CancellationToken) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKERS)
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let outcome = runtime.block_on(until_signalled(config, shutdown));
    runtime.shutdown_timeout(BLOCKING_GRACE);
    outcome
}

async fn until_signalled(config: Config, shutdown: CancellationToken) -> Result<()> {
    // Install the signal handlers first, since whoever reads the pid file may send a signal at
    // once.
    let mut signals = Signals::install().context("cannot handle signals")?;
    let pid_file = config.process().pid_file.as_deref();
    let _pid_file = pid_file.map(PidFile::create).transpose()?;
    let signalled_twice = async {
        let signal = signals.next().await;
        info!("stopping on {signal}");
        shutdown.cancel();
        signals.next().await
    };
    let roles = Runner::new(config).run(shutdown.cancelled());
    tokio::select! {
        outcome = roles => Ok(outcome?),
        signal = signalled_twice => Err(anyhow!("{signal} came while stopping; leaving at once")),
    }
}
