//! Selections, indexed by a label that their pods must have, so that a pod is tested against few.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;

use foldhash::HashMap;
use smol_str::SmolStr;

use super::Selection;
use super::selection::Scope;
use crate::net::Labels;
use crate::net::selector::{Requirement, Selector, Test};
use crate::objects::{Namespace, Pod};
use crate::ovn::group::SelectionId;

/// A selector with more values is indexed by its label key alone, which bounds the size of the index.
const MOST_VALUES: usize = 16;

/// Something that every object that a selector matches has.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum IndexKey {
    Label(SmolStr, SmolStr),
    Key(SmolStr),
    Any,
}

impl IndexKey {
    /// The keys to index `selector` under. An object that it matches has exactly one of them.
    fn required_by<Id>(selector: &Selector, bucket: Option<&ByPodKey<Id>>) -> Vec<Self> {
        let keys = |Requirement { key, test }: &Requirement| match test {
            Test::In(values) if values.len() <= MOST_VALUES => {
                let label = |value: &SmolStr| Self::Label(key.clone(), value.clone());
                Some(values.iter().map(label).collect())
            }
            Test::In(_) | Test::Exists => Some(vec![Self::Key(key.clone())]),
            Test::NotIn(_) | Test::DoesNotExist => None,
        };
        // Many selectors share a label such as `env=prod`, so the smallest bucket is best.
        let bucket_size = |keys: &Vec<Self>| {
            let entries = keys.iter().filter_map(|key| bucket?.get(key));
            (
                matches!(keys[..], [Self::Key(_)]),
                entries.map(BTreeSet::len).sum::<usize>(),
            )
        };
        let choices = selector.requirements().iter().filter_map(keys);
        choices
            .min_by_key(bucket_size)
            .unwrap_or_else(|| vec![Self::Any])
    }

    /// What `map` holds under the keys of an object with `labels`. It goes through the smaller of
    /// the two, since a tenant can make either large.
    fn look_up<'a, V>(map: &'a HashMap<Self, V>, labels: Option<&Labels>) -> Vec<&'a V> {
        let pairs = || labels.into_iter().flat_map(Labels::iter);
        if pairs().nth(map.len()).is_some() {
            let value_of = |key: &str| labels?.get(key);
            let found = map.iter().filter(|(key, _)| match key {
                Self::Label(key, value) => value_of(key) == Some(value),
                Self::Key(key) => value_of(key).is_some(),
                Self::Any => true,
            });
            return found.map(|(_, entries)| entries).collect();
        }
        let keys = (pairs().cloned())
            .flat_map(|(key, value)| [Self::Key(key.clone()), Self::Label(key, value)]);
        let keys = keys.chain([Self::Any]);
        keys.filter_map(|key| map.get(&key)).collect()
    }

    fn namespace(name: &SmolStr) -> Self {
        Self::Label(SmolStr::new_static(Namespace::NAME_LABEL), name.clone())
    }
}

type ByPodKey<Id> = HashMap<IndexKey, BTreeSet<Id>>;

#[derive(Debug)]
pub(crate) struct SelectorIndex<Id = SelectionId> {
    /// Each with the keys, of namespace and pod, that it is indexed under.
    selections: HashMap<Id, (Selection, Vec<(IndexKey, IndexKey)>)>,
    by_namespace_key: HashMap<IndexKey, ByPodKey<Id>>,
}

impl<Id> Default for SelectorIndex<Id> {
    fn default() -> Self {
        Self {
            selections: HashMap::default(),
            by_namespace_key: HashMap::default(),
        }
    }
}

impl<Id: Clone + Ord + Hash> SelectorIndex<Id> {
    pub fn get(&self, id: Id) -> Option<&Selection> {
        self.selections.get(&id).map(|(selection, _)| selection)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Selection> {
        self.selections.values().map(|(selection, _)| selection)
    }

    pub fn insert(&mut self, id: Id, selection: Selection) {
        if self.selections.contains_key(&id) {
            return;
        }
        let namespace_keys = match &selection.scope {
            Scope::Named(name) => vec![IndexKey::namespace(name)],
            Scope::Labelled(selector) => IndexKey::required_by::<Id>(selector, None),
        };
        let mut places = Vec::new();
        for namespace_key in namespace_keys {
            let bucket = self
                .by_namespace_key
                .entry(namespace_key.clone())
                .or_default();
            for pod_key in IndexKey::required_by(&selection.pods, Some(bucket)) {
                bucket
                    .entry(pod_key.clone())
                    .or_default()
                    .insert(id.clone());
                places.push((namespace_key.clone(), pod_key));
            }
        }
        self.selections.insert(id, (selection, places));
    }

    pub fn remove(&mut self, id: Id) -> Option<Selection> {
        let (selection, places) = self.selections.remove(&id)?;
        for (namespace_key, pod_key) in places {
            let bucket = self
                .by_namespace_key
                .entry(namespace_key.clone())
                .or_default();
            let ids = bucket.entry(pod_key.clone()).or_default();
            ids.remove(&id);
            if ids.is_empty() {
                bucket.remove(&pod_key);
            }
            if bucket.is_empty() {
                self.by_namespace_key.remove(&namespace_key);
            }
        }
        Some(selection)
    }

    fn buckets_for<'a>(
        &'a self,
        namespace: &SmolStr,
        labels: Option<&'a Labels>,
    ) -> impl Iterator<Item = &'a ByPodKey<Id>> + use<'a, Id> {
        let name = labels.is_none().then(|| IndexKey::namespace(namespace));
        let named = name.and_then(|key| self.by_namespace_key.get(&key));
        IndexKey::look_up(&self.by_namespace_key, labels)
            .into_iter()
            .chain(named)
    }

    /// False if no selection can match a pod of this namespace.
    pub fn may_reach(&self, namespace: &SmolStr, labels: Option<&Labels>) -> bool {
        self.buckets_for(namespace, labels).next().is_some()
    }

    /// The selections worth testing against a pod with `pod_labels` in a namespace with `labels`.
    pub fn candidates(
        &self,
        namespace: &SmolStr,
        labels: Option<&Labels>,
        pod_labels: Option<&Labels>,
    ) -> BTreeMap<Id, &Selection> {
        let ids = self
            .buckets_for(namespace, labels)
            .flat_map(|bucket| IndexKey::look_up(bucket, pod_labels))
            .flatten();
        ids.filter_map(|id| Some((id.clone(), self.get(id.clone())?)))
            .collect()
    }

    /// The selections whose selectors match `pod`, whose namespace has `labels`.
    pub fn matching<'a>(
        &'a self,
        pod: &'a Pod,
        labels: Option<&'a Labels>,
    ) -> impl Iterator<Item = (Id, &'a Selection)> {
        let namespace = &pod.key.namespace;
        let candidates = self.candidates(namespace, labels, Some(&pod.labels));
        candidates.into_iter().filter(move |(_, selection)| {
            selection.scope.contains(namespace, labels) && selection.pods.matches(&pod.labels)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::net::selector::WireSelector;
    use crate::selections::Role;

    #[test]
    fn a_pod_is_tested_only_against_selectors_that_could_match() {
        let labels = |index| json!({"a-common-label": "yes", "name": format!("app{index}")});
        let mut index = SelectorIndex::default();
        for number in 0..1000 {
            let pods = json!({"matchLabels": labels(number / 2)});
            let pods: WireSelector = serde_json::from_value(pods).unwrap();
            let namespace = format!("namespace{}", number % 2).into();
            let selection =
                Selection::in_namespace(Role::Subject, &namespace, &pods.try_into().unwrap());
            index.insert(selection.id(), selection);
        }
        let labels = serde_json::from_value(labels(7)).unwrap();
        let candidates = index.candidates(&"namespace1".into(), None, Some(&labels));
        assert_eq!(candidates.len(), 2);
    }
}
