//! The host's Open vSwitch database. One task owns the connection; everyone reads its replica.

mod rows;

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use ovnkube_ovsdb::{Endpoint, Event, Options, Replica, Session, Transaction, TransactionError};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{info, warn};

pub(super) use self::rows::{Changes, Interface, Port, Qos, Rows, Ssl};
use crate::report::Report;

pub(super) const INTEGRATION_BRIDGE: &str = "br-int";
const DATABASE: &str = "Open_vSwitch";
/// Long enough for ovsdb-server to restart.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub(crate) enum OvsError {
    #[error("the Open vSwitch database does not answer; is ovsdb-server running on this node?")]
    Unreachable,
    #[error("cannot {action} in Open vSwitch")]
    Failed {
        action: String,
        #[source]
        cause: TransactionError,
    },
}

struct State {
    replica: Replica,
    connected: bool,
}

type Submission = (Transaction, oneshot::Sender<Result<(), TransactionError>>);

#[derive(Clone)]
pub(super) struct Ovs {
    state: watch::Receiver<State>,
    submissions: mpsc::UnboundedSender<Submission>,
}

impl Ovs {
    /// A handle, and the task that serves it.
    pub fn new(run_dir: &Path) -> (Self, impl Future<Output = ()> + use<>) {
        let (publisher, state) = watch::channel(State {
            replica: Replica::new(&rows::monitor()),
            connected: false,
        });
        let (submissions, queue) = mpsc::unbounded_channel();
        let endpoint = Endpoint::Unix(run_dir.join("db.sock"));
        (Self { state, submissions }, own(endpoint, publisher, queue))
    }

    pub fn is_connected(&self) -> bool {
        self.state.borrow().connected
    }

    /// Looks at the rows as they were last seen.
    pub fn read<T>(&self, look: impl FnOnce(Rows) -> T) -> T {
        look(Rows::new(&self.state.borrow().replica))
    }

    /// Looks at current rows, waiting a while for the database if it is away.
    pub async fn current<T>(&self, mut look: impl FnMut(Rows) -> T) -> Result<T, OvsError> {
        let found = tokio::time::timeout(TIMEOUT, self.until(|rows| Some(look(rows))));
        found.await.map_err(|_| OvsError::Unreachable)
    }

    /// Waits until `look` finds something in current rows. Cancel safe.
    pub async fn until<T>(&self, mut look: impl FnMut(Rows) -> Option<T>) -> T {
        let mut ovs = self.clone();
        loop {
            let found = {
                let state = ovs.state.borrow_and_update();
                state.connected.then(|| look(Rows::new(&state.replica)))
            };
            match found.flatten() {
                Some(found) => return found,
                None => ovs.changed().await,
            }
        }
    }

    /// Waits for a change since this handle's last call. Cancel safe.
    pub async fn changed(&mut self) {
        crate::node::changed(&mut self.state).await;
    }

    /// Commits what `plan` makes of current rows, if anything. Once this has succeeded, the
    /// replica shows the changes. `action` completes "cannot ...".
    pub async fn change(
        &self,
        action: &str,
        mut plan: impl FnMut(Rows, &mut Changes),
    ) -> Result<(), OvsError> {
        let planned = self.current(|rows| {
            let mut changes = Changes::new(Transaction::new(DATABASE));
            plan(rows, &mut changes);
            changes.transaction
        });
        let transaction = planned.await?;
        if transaction.is_empty() {
            return Ok(());
        }
        let (reply, outcome) = oneshot::channel();
        // If the task has gone, `reply` is dropped, which ends the wait below.
        let _ = self.submissions.send((transaction, reply));
        let Ok(Ok(outcome)) = tokio::time::timeout(TIMEOUT, outcome).await else {
            return Err(OvsError::Unreachable);
        };
        outcome.map_err(|cause| OvsError::Failed {
            action: action.to_owned(),
            cause,
        })
    }
}

async fn own(
    endpoint: Endpoint,
    state: watch::Sender<State>,
    mut queue: mpsc::UnboundedReceiver<Submission>,
) {
    let mut options = Options::default();
    // A Unix socket closes when its server dies, so probes would only wake an idle node.
    options.probe_interval = None;
    let Ok(mut session) = Session::new([endpoint], rows::monitor(), options) else {
        return;
    };
    let mut replies = HashMap::new();
    let mut complained = false;
    loop {
        let event = tokio::select! {
            event = session.next() => event,
            Some((transaction, reply)) = queue.recv() => {
                replies.insert(session.submit(transaction), reply);
                continue;
            }
        };
        match event {
            Event::Connected { update, .. } | Event::Update(update) => {
                if std::mem::take(&mut complained) {
                    info!("connected to Open vSwitch");
                }
                // After a failure the session disconnects, says why, and starts afresh.
                state.send_modify(|it| it.connected = it.replica.apply(update, |_| {}).is_ok());
            }
            Event::Reply { id, result, .. } => {
                if let Some(reply) = replies.remove(&id) {
                    let _ = reply.send(result.map(drop));
                }
            }
            Event::Disconnected {
                endpoint, reason, ..
            } if !complained => {
                complained = true;
                warn!(
                    "waiting for Open vSwitch at {endpoint}: {}",
                    Report(&reason)
                );
                state.send_modify(|state| state.connected = false);
            }
            _ => {}
        }
    }
}
