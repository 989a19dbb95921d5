//! One HTTP exchange with the node agent.

use std::io::{self, Read, Write};
use std::time::Duration;

use ovnkube_cni::{Call, Code, Error, Request, SOCKET};

/// How long the plugin waits beyond the agent's own deadline for ADD.
const GRACE_PERIOD: Duration = Duration::from_secs(60);

/// Sends the request to the agent, and returns the body of its answer.
pub fn ask(request: &Request, call: &Call) -> Result<Vec<u8>, Error> {
    let (timeout, code_without_answer) = match call {
        Call::Add(sandbox) => (sandbox.timeout + GRACE_PERIOD, Code::TRY_AGAIN),
        Call::Status => (GRACE_PERIOD, Code::UNAVAILABLE),
        _ => (GRACE_PERIOD, Code::TRY_AGAIN),
    };
    let answer = connect(timeout).and_then(|stream| exchange(stream, request));
    answer.unwrap_or_else(|cause| {
        // CHECK succeeds while the agent is down: pods keep working without it, and the runtime
        // would replace a sandbox that failed.
        if matches!(call, Call::Check(..)) {
            return Ok(Vec::new());
        }
        let message = format!(
            "no node agent answers at {SOCKET}: {cause}; is ovnkube-rs --init-node running here?"
        );
        Err(Error::new(code_without_answer, message))
    })
}

#[cfg(unix)]
fn connect(timeout: Duration) -> io::Result<impl Read + Write> {
    let stream = std::os::unix::net::UnixStream::connect(SOCKET)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    Ok(stream)
}

/// Once it is open, a named pipe has no timeout; the runtime's own applies.
#[cfg(windows)]
fn connect(timeout: Duration) -> io::Result<impl Read + Write> {
    /// `ERROR_PIPE_BUSY`: the agent has yet to make the pipe's next instance.
    const BUSY: Option<i32> = Some(231);
    let started = std::time::Instant::now();
    loop {
        match std::fs::File::options().read(true).write(true).open(SOCKET) {
            Err(error) if error.raw_os_error() == BUSY && started.elapsed() < timeout => {
                std::thread::sleep(Duration::from_millis(10));
            }
            opened => return opened,
        }
    }
}

/// With HTTP/1.0 the answer is never chunked, and ends when the connection does.
fn exchange(
    mut stream: impl Read + Write,
    request: &Request,
) -> io::Result<Result<Vec<u8>, Error>> {
    let body = serde_json::to_string(request)?;
    let length = body.len();
    let head = "POST / HTTP/1.0\r\nHost: agent\r\nContent-Type: application/json";
    stream.write_all(format!("{head}\r\nContent-Length: {length}\r\n\r\n{body}").as_bytes())?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response)?;
    read_response(&response).ok_or_else(|| io::Error::other("it hung up before its answer"))
}

fn read_response(response: &[u8]) -> Option<Result<Vec<u8>, Error>> {
    let head_length = response.windows(4).position(|end| end == b"\r\n\r\n")?;
    let body = &response[head_length + 4..];
    if response.split(|byte| *byte == b' ').nth(1)? == b"200" {
        return Some(Ok(body.to_vec()));
    }
    // Go ovnkube sends most errors as plain text.
    let plain = |_| Error::new(Code::INTERNAL, String::from_utf8_lossy(body).trim());
    Some(Err(serde_json::from_slice(body).unwrap_or_else(plain)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_read_as_json_or_as_text() {
        let error = |body: &str| {
            let response = format!("HTTP/1.0 400 Bad Request\r\nDate: now\r\n\r\n{body}");
            read_response(response.as_bytes()).unwrap().unwrap_err()
        };
        let typed = error(r#"{"code":11,"msg":"later","details":""}"#);
        assert_eq!(typed, Error::new(Code::TRY_AGAIN, "later"));
        assert_eq!(error("no luck\n"), Error::new(Code::INTERNAL, "no luck"));
    }

    #[test]
    fn an_answer_cut_short_is_no_answer() {
        assert_eq!(read_response(b""), None);
        assert_eq!(read_response(b"HTTP/1.0 200 OK\r\n"), None);
    }
}
