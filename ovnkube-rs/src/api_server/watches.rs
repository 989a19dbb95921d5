//! A watch for each kind that the controller follows.

use futures::future::{BoxFuture, FutureExt, join_all};
use tokio::sync::mpsc;

use super::api::{Api, ApiError};
use super::watch::{self, Kinds, ListFailures, Scope, Watch};
use crate::config::Config;
use crate::objects::cluster::{Cluster, ClusterChange, with_watched_kinds};
use crate::objects::store::Change;
use crate::objects::{self, DnsAnswers, Kind, Source};

macro_rules! watches {
    ($($field:ident: $kind:ident),* $(,)?) => {
        impl Cluster {
            /// One look at the cluster, which fails where a watch would retry.
            pub async fn list(api: &Api, config: &Config, kinds: Kinds) -> Result<Self, ApiError> {
                let ($($field,)*) = tokio::try_join!($(watch::list_for::<objects::$kind>(api, config, kinds)),*)?;
                let mut cluster = Self::default();
                $($field.map(|listed| cluster.$field.apply(listed));)*
                Ok(cluster)
            }
        }

        pub(crate) struct Watches {
            $($field: Watch<objects::$kind>,)*
            failures: ListFailures,
        }

        /// A sender for each kind whose source is this process.
        #[expect(dead_code, reason = "most kinds never have one")]
        pub(crate) struct LocalSenders {
            $(pub $field: Option<mpsc::Sender<Change<objects::$kind>>>,)*
        }

        impl Watches {
            pub fn start(api: &Api, config: &Config) -> (Self, LocalSenders) {
                let failures = ListFailures::default();
                $(let $field = match narrower_scope::<objects::$kind>(config) {
                    Some(scope) => (Watch::reporting_to(api, scope, failures.clone()), None),
                    None => Watch::of_source(api, objects::$kind::source(config), failures.clone()),
                };)*
                (Self { $($field: $field.0,)* failures }, LocalSenders { $($field: $field.1,)* })
            }

            /// Cancel safe.
            pub async fn next(&mut self) -> ClusterChange {
                tokio::select! {
                    $(change = self.$field.next() => change.into(),)*
                }
            }

            /// Hands over the changes that are already waiting.
            pub fn drain(&mut self, mut take: impl FnMut(ClusterChange)) {
                $(self.$field.waiting().for_each(|change| take(change.into()));)*
            }

            /// Completes once [`Self::drain`] would bring every kind up to the present.
            pub fn catch_up(&self) -> BoxFuture<'static, ()> {
                join_all([$(self.$field.catch_up()),*]).map(drop).boxed()
            }
        }
    };
}

with_watched_kinds!(watches);

/// A zone of one node needs only that node's DNS answers, which change too often to send to all.
fn narrower_scope<K: Kind>(config: &Config) -> Option<Scope> {
    let node = (config.roles.node.as_ref()).filter(|node| **node == config.network.zone)?;
    (K::KIND == DnsAnswers::KIND && K::source(config) == Source::ApiServer)
        .then(|| Scope::dns_answers_of(node))
}

impl Watches {
    /// The kinds that `cluster` still lacks, each with the cause if listing it has failed.
    pub fn describe_loading(&self, cluster: &Cluster) -> Vec<String> {
        let failures = self.failures.borrow();
        let described = cluster
            .loading_kinds()
            .map(|kind| match failures.get(kind) {
                Some(cause) => format!("{kind} ({cause})"),
                None => kind.to_owned(),
            });
        described.collect()
    }

    /// Completes at the next change in why a kind cannot be listed.
    pub fn failures_changed(&self) -> impl Future<Output = ()> + use<> {
        let mut failures = self.failures.subscribe();
        async move { _ = failures.changed().await }
    }
}
