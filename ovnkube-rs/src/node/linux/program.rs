//! Runs one of the host's tools.

use std::io;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Runs `program` and returns its standard output. If it fails, the error has the first two lines
/// of its standard error.
pub(super) async fn run(program: &str, arguments: &[&str], input: &str) -> io::Result<Vec<u8>> {
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        // If this future is dropped, kill the program: it would otherwise see the end of its input,
        // and apply half a script.
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| {
            io::Error::other(format!("{program} does not start; install it: {error}"))
        })?;
    let stdin = child.stdin.take();
    let feed = async {
        match stdin {
            Some(mut stdin) => stdin.write_all(input.as_bytes()).await,
            None => Ok(()),
        }
    };
    let (fed, output) = tokio::join!(feed, child.wait_with_output());
    let output = output?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let stderr: Vec<_> = stderr.lines().take(2).map(str::trim).collect();
        return Err(io::Error::other(stderr.join(" in: ")));
    }
    fed.map(|()| output.stdout)
}
