//! One connection of a session, and the steps that set it up.

use std::sync::Arc;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::{sleep, timeout};

use super::cluster::{Requirements, Status};
use crate::{
    Client, Condition, Endpoint, Error, Monitor, MonitorId, Notifications, Options, Refusal,
    Replica, Schema, TableRequest, Update, Uuid,
};

const SERVER_DATABASE: &str = "_Server";

/// The state of the database that a replica shows.
#[derive(Clone, Debug)]
pub(super) struct Position {
    pub schema: Arc<Schema>,
    pub transaction: Uuid,
}

#[derive(Debug)]
pub(super) struct Link {
    pub client: Client,
    pub notifications: Notifications,
    pub data_monitor: MonitorId,
    pub status: StatusWatch,
    /// The schema in the status when the data monitor was made.
    pub schema_json: Option<SmolStr>,
}

impl Drop for Link {
    /// Clones of the client must not keep a second connection alive.
    fn drop(&mut self) {
        self.client.close();
    }
}

/// Monitors one database's row in `_Server`.
#[derive(Debug)]
pub(super) struct StatusWatch {
    pub monitor: MonitorId,
    database: SmolStr,
    replica: Replica,
}

impl StatusWatch {
    async fn start(client: &Client, database: &SmolStr) -> Result<(Self, Status), Error> {
        let row =
            TableRequest::of::<Status>().condition(Condition::equal("name", database.clone()));
        let request = Monitor::new(SERVER_DATABASE).table(row);
        let schema = client.get_schema(SERVER_DATABASE).await?;
        let (monitor, update) = client.monitor_cond_since(&request, &schema, None).await?;
        let mut watch = Self {
            monitor,
            database: database.clone(),
            replica: Replica::new(&request),
        };
        let status = watch.apply(update)?;
        Ok((watch, status))
    }

    pub fn apply(&mut self, update: Update) -> Result<Status, Error> {
        self.replica.apply(update, |_| {})?;
        match self.replica.table::<Status>().iter().next() {
            Some((_, status)) => Ok(status.clone()),
            None => Err(Refusal::NoDatabase(self.database.to_string()).into()),
        }
    }
}

/// One try at one endpoint.
pub(super) struct Attempt {
    pub delay: Duration,
    pub endpoint: Endpoint,
    pub options: Options,
    pub monitor: Arc<Monitor>,
    pub requirements: Requirements,
    pub position: Option<Position>,
}

pub(super) struct AttemptOutcome {
    /// The server's status, if the attempt got far enough to read it.
    pub status: Option<Status>,
    pub result: Result<(Link, Arc<Schema>, Update), Error>,
}

impl AttemptOutcome {
    pub fn failed(reason: Error) -> Self {
        Self {
            status: None,
            result: Err(reason),
        }
    }
}

impl Attempt {
    pub async fn run(self) -> AttemptOutcome {
        if !self.delay.is_zero() {
            sleep(self.delay).await;
        }
        let mut status = None;
        let result = self.establish(&mut status).await;
        AttemptOutcome { status, result }
    }

    async fn establish(
        &self,
        seen: &mut Option<Status>,
    ) -> Result<(Link, Arc<Schema>, Update), Error> {
        let database = &self.monitor.database;
        let greet = async {
            let (client, notifications) = Client::connect(&self.endpoint, &self.options).await?;
            let (watch, status) = StatusWatch::start(&client, database).await?;
            Ok((client, notifications, watch, status))
        };
        let limit = self.options.connect_timeout;
        let (client, notifications, watch, status) =
            (timeout(limit, greet).await).unwrap_or(Err(Error::TimedOut(limit)))?;
        let status = seen.insert(status);
        self.requirements.admit(status)?;
        status.schema.as_ref().ok_or(Refusal::CutOff)?;
        // After a conversion, a standalone server goes on showing the old schema in its status.
        let schema = timeout(limit, client.get_schema(database)).await;
        let schema = Arc::new(schema.unwrap_or(Err(Error::TimedOut(limit)))?);

        // The snapshot has no deadline: the inactivity probe ends the connection only if bytes stop
        // arriving.
        let since = (self.position.as_ref())
            .filter(|position| position.schema == schema && position.transaction != Uuid::default())
            .map(|position| position.transaction);
        let (data_monitor, update) =
            (client.monitor_cond_since(&self.monitor, &schema, since)).await?;
        let link = Link {
            client,
            notifications,
            data_monitor,
            status: watch,
            schema_json: status.schema.clone(),
        };
        Ok((link, schema, update))
    }
}
