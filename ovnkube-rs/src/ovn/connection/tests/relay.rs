//! A proxy in front of a real ovsdb-server. It holds each transaction until the test delivers it,
//! even if the sender has disconnected by then.

use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::Value;
use tempfile::TempDir;
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;

pub struct Relay {
    folder: TempDir,
    shared: Arc<Mutex<Shared>>,
    _listener: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Shared {
    /// The server's side of each connection so far.
    servers: Vec<UnixStream>,
    /// Each request with the number of its connection.
    held: Vec<(usize, String)>,
}

impl Relay {
    /// `server` is `unix:PATH`.
    pub fn in_front_of(server: &str) -> Self {
        let path = server.strip_prefix("unix:").unwrap().to_owned();
        let folder = TempDir::new().unwrap();
        let listener = UnixListener::bind(folder.path().join("relay")).unwrap();
        let shared = Arc::<Mutex<Shared>>::default();
        let for_listener = shared.clone();
        let listening = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let client = client.into_std().unwrap();
                client.set_nonblocking(false).unwrap();
                if let Ok(server) = UnixStream::connect(&path) {
                    join(client, server, for_listener.clone());
                }
            }
        });
        Self {
            folder,
            shared,
            _listener: AbortOnDropHandle::new(listening),
        }
    }

    pub fn address(&self) -> String {
        format!("unix:{}/relay", self.folder.path().display())
    }

    pub fn held(&self) -> usize {
        self.shared.lock().unwrap().held.len()
    }

    /// Forwards the held transaction at index `place`, and returns the number of its connection.
    pub fn deliver(&self, place: usize) -> usize {
        let mut shared = self.shared.lock().unwrap();
        let (connection, request) = shared.held.remove(place);
        (shared.servers[connection].write_all(request.as_bytes())).unwrap();
        connection
    }
}

fn join(client: UnixStream, mut server: UnixStream, shared: Arc<Mutex<Shared>>) {
    let servers = &mut shared.lock().unwrap().servers;
    let connection = servers.len();
    servers.push(server.try_clone().unwrap());
    let (mut to_client, shared) = (client.try_clone().unwrap(), shared.clone());
    thread::spawn(move || {
        let _ = io::copy(&mut server, &mut to_client);
        let _ = to_client.shutdown(Shutdown::Both);
        // Keep reading, because the server takes no request while its output is blocked.
        let _ = io::copy(&mut server, &mut io::sink());
    });
    thread::spawn(move || {
        let requests = serde_json::Deserializer::from_reader(BufReader::new(client));
        for request in requests.into_iter::<Value>().map_while(Result::ok) {
            let mut shared = shared.lock().unwrap();
            if request["method"] == "transact" {
                shared.held.push((connection, request.to_string()));
            } else {
                let _ = shared.servers[connection].write_all(request.to_string().as_bytes());
            }
        }
    });
}

impl Drop for Relay {
    fn drop(&mut self) {
        for server in &self.shared.lock().unwrap().servers {
            let _ = server.shutdown(Shutdown::Both);
        }
    }
}
