//! Keeps planning off the runtime's threads, which renew the lease and answer probes and CNI calls.

use std::io;

use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// Polls `work` on a thread of its own, until it ends or this future is dropped. Its timers, sockets
/// and tasks stay on the caller's runtime, whichever kind that is.
pub(super) async fn run<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> io::Result<T> {
    let (runtime, work) = (Handle::current(), Box::pin(work));
    let (mut sender, outcome) = oneshot::channel();
    let until_dropped = async move {
        tokio::select! {
            biased;
            () = sender.closed() => {}
            value = work => drop(sender.send(value)),
        }
    };
    let thread = std::thread::Builder::new().name("controller".to_owned());
    thread.spawn(move || runtime.block_on(until_dropped))?;
    outcome
        .await
        .map_err(|_| io::Error::other("its thread panicked"))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;

    #[tokio::test(flavor = "current_thread")]
    async fn a_task_runs_while_the_work_does_not_yield() {
        let work = async {
            let (sender, answer) = mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            answer.recv_timeout(Duration::from_secs(60))
        };
        assert_eq!(run(work).await.unwrap(), Ok(()));
    }

    #[tokio::test]
    async fn the_work_ends_with_its_caller() {
        let (held, ended) = oneshot::channel::<()>();
        let work = async move {
            let _held = held;
            std::future::pending::<()>().await
        };
        assert!(run(work).now_or_never().is_none());
        assert!(ended.await.is_err());
    }
}
