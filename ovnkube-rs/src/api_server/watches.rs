//! A watch for each kind that the controller follows.

use futures::future::{BoxFuture, FutureExt, join_all};

use super::api::{Api, ApiError};
use super::watch::{self, ListFailures, Scope, Watch};
use crate::objects;
use crate::objects::cluster::{Cluster, ClusterChange, with_watched_kinds};
use crate::objects::store::Change;

macro_rules! watches {
    ($($field:ident: $kind:ident),* $(,)?) => {
        impl Cluster {
            /// One look at the cluster, which fails where a watch would retry.
            pub async fn list(api: &Api) -> Result<Self, ApiError> {
                let ($($field,)*) = tokio::try_join!($(watch::list::<objects::$kind>(api, Scope::All)),*)?;
                let mut cluster = Self::default();
                $(cluster.$field.apply(Change::Listed($field));)*
                Ok(cluster)
            }
        }

        pub(crate) struct Watches {
            $($field: Watch<objects::$kind>,)*
            failures: ListFailures,
        }

        impl Watches {
            pub fn start(api: &Api) -> Self {
                let failures = ListFailures::default();
                Self { $($field: Watch::reporting_to(api, Scope::All, failures.clone()),)* failures }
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
