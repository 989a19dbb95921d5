//! An object's labels.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use smol_str::SmolStr;

/// Labels, sorted by key and cheap to clone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Option<BTreeMap<SmolStr, SmolStr>>")]
pub(crate) struct Labels(Arc<[(SmolStr, SmolStr)]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&SmolStr> {
        let index = self
            .0
            .binary_search_by(|(known, _)| known.as_str().cmp(key));
        index.ok().map(|index| &self.0[index].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(SmolStr, SmolStr)> {
        self.0.iter()
    }
}

impl From<Option<BTreeMap<SmolStr, SmolStr>>> for Labels {
    fn from(labels: Option<BTreeMap<SmolStr, SmolStr>>) -> Self {
        Self(labels.into_iter().flatten().collect())
    }
}
