//! A watch for each kind that the controller follows.

use futures::future::{BoxFuture, FutureExt, join_all};

use super::api::{Api, ApiError};
use super::watch::{self, Scope, Watch};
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
        }

        impl Watches {
            pub fn start(api: &Api) -> Self {
                Self { $($field: Watch::start(api, Scope::All),)* }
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
