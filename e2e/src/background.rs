//! A tokio runtime whose threads outlive every test. It serves sockets, and spawns shared servers.

use std::sync::{LazyLock, mpsc};

use anyhow::{Context, Result, anyhow};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
});

/// Runs `work` on those threads and waits for it. Unlike `block_on`, it also suits an async caller.
pub(crate) fn run<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let runtime = RUNTIME
        .as_ref()
        .map_err(|error| anyhow!("starting tokio: {error}"))?;
    let (done, result) = mpsc::channel();
    runtime.spawn(async move { done.send(work.await).ok() });
    result.recv().context("a background task panicked")?
}
