//! A daemon that crashes fails its test, though every assertion holds.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{HostDaemon, Lab};
use ovnkube_e2e::{Daemon, eventually, program, scratch_dir};

/// The message with which dropping `value` would have failed the test, or else nothing.
pub fn failure_on_drop<T>(value: T) -> String {
    let panic = catch_unwind(AssertUnwindSafe(|| drop(value))).err();
    let message = panic.and_then(|panic| panic.downcast().ok());
    message.map_or_else(String::new, |message| *message)
}

pub fn wait_for_end(daemon: &HostDaemon) -> Result<()> {
    eventually("the daemon to end", || {
        ensure!(daemon.ensure_running().is_err(), "it still runs");
        Ok(())
    })
}

#[test]
fn a_crash_on_the_shared_lab_fails_that_test_and_no_later_one() -> Result<()> {
    let lab = Lab::alone()?;
    let ext = lab.host("ext");
    let start = |name, script| {
        let daemon = ext.daemon(name);
        daemon.create(["sh", "-c", script]).map(|()| daemon)
    };
    let aborts = start("aborts", "echo last words; kill -ABRT $$")?;
    let exits = start("exits", "exit 0")?;
    let panics = start("panics", "exit 101")?;
    let gives_up = start("gives-up", "exit 3")?;
    let stopped = start("stopped", "exec sleep 600")?;
    let killed = start("killed", "exec sleep 600")?;

    wait_for_end(&aborts)?;
    aborts.create(["sleep", "600"])?;
    wait_for_end(&exits)?;
    assert!(panics.expect_exit().is_err());
    assert_eq!(gives_up.expect_exit()?, 3);
    stopped.stop()?;
    [aborts, exits, panics, gives_up, stopped, killed]
        .iter()
        .try_for_each(HostDaemon::remove)?;

    let failure = failure_on_drop(lab);
    let mut causes: Vec<_> = failure
        .lines()
        .filter(|line| line.contains("ended unexpectedly"))
        .collect();
    causes.sort_unstable();
    let wanted = [
        "aborts on ext ended unexpectedly, with signal: 6 (SIGABRT)",
        "exits on ext ended unexpectedly, with exit status: 0",
        "panics on ext ended unexpectedly, with exit status: 101",
    ];
    assert_eq!(causes, wanted, "{failure}");
    assert!(failure.contains("last words"), "{failure}");
    Lab::shared().map(drop)
}

#[test]
fn a_crash_of_a_child_process_fails_the_test_even_after_a_restart() -> Result<()> {
    for (end, cause) in [
        ("kill -SEGV $$", Some("SIGSEGV")),
        ("kill -KILL $$", Some("SIGKILL")),
        ("exit 101", Some("exit status: 101")),
        ("exit 1", None),
    ] {
        let dir = scratch_dir()?;
        let script = format!("[ ! -e ran ] || exec sleep 600; : >ran; echo last words; {end}");
        let mut daemon = Daemon::spawn(dir.path().join("log"), &program("sh")?, ["-c", &script])?;
        daemon.wait()?;
        daemon.restart()?;
        daemon.stop()?;
        daemon.restart()?;
        let failure = failure_on_drop(daemon);
        match cause {
            Some(cause) => assert!(
                failure.contains(cause) && failure.contains("last words"),
                "{end}: {failure}"
            ),
            None => assert_eq!(failure, ""),
        }
    }
    Ok(())
}
