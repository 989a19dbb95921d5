//! Selections, filed under a label that their pods must have, so that a pod meets few of them.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use smol_str::SmolStr;

use super::selection::{Scope, Selection, SelectionId};
use crate::net::Labels;
use crate::net::selector::{Requirement, Selector, Test};
use crate::objects::{Namespace, Pod};

/// A selector with more values is filed under its key, which bounds the size of the files.
const MOST_VALUES: usize = 16;

/// Something that every object that a selector matches has.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Mark {
    Label(SmolStr, SmolStr),
    Key(SmolStr),
    Nothing,
}

impl Mark {
    /// A match has exactly one of these.
    fn required_by(selector: &Selector, files: Option<&Files>) -> Vec<Self> {
        let marks = |Requirement { key, test }: &Requirement| match test {
            Test::In(values) if values.len() <= MOST_VALUES => {
                let label = |value: &SmolStr| Self::Label(key.clone(), value.clone());
                Some(values.iter().map(label).collect())
            }
            Test::In(_) | Test::Exists => Some(vec![Self::Key(key.clone())]),
            Test::NotIn(_) | Test::DoesNotExist => None,
        };
        // Many selectors share a label such as `env=prod`, so the emptiest file is best.
        let crowding = |marks: &Vec<Self>| {
            let filed = marks.iter().filter_map(|mark| files?.get(mark));
            (
                matches!(marks[..], [Self::Key(_)]),
                filed.map(BTreeSet::len).sum::<usize>(),
            )
        };
        let choices = selector.requirements().iter().filter_map(marks);
        choices
            .min_by_key(crowding)
            .unwrap_or_else(|| vec![Self::Nothing])
    }

    /// What `map` holds under the marks of an object with `labels`. It goes through the smaller of
    /// the two, since a tenant can make either large.
    fn look_up<'a, V>(map: &'a HashMap<Self, V>, labels: Option<&Labels>) -> Vec<&'a V> {
        let pairs = || labels.into_iter().flat_map(Labels::iter);
        if pairs().nth(map.len()).is_some() {
            let value_of = |key: &str| labels?.get(key);
            let found = map.iter().filter(|(mark, _)| match mark {
                Self::Label(key, value) => value_of(key) == Some(value),
                Self::Key(key) => value_of(key).is_some(),
                Self::Nothing => true,
            });
            return found.map(|(_, filed)| filed).collect();
        }
        let marks = (pairs().cloned())
            .flat_map(|(key, value)| [Self::Key(key.clone()), Self::Label(key, value)]);
        let marks = marks.chain([Self::Nothing]);
        marks.filter_map(|mark| map.get(&mark)).collect()
    }

    fn namespace(name: &SmolStr) -> Self {
        Self::Label(SmolStr::new_static(Namespace::NAME_LABEL), name.clone())
    }
}

/// By the mark of the pod.
type Files = HashMap<Mark, BTreeSet<SelectionId>>;

#[derive(Debug, Default)]
pub(super) struct Catalog {
    /// Each with the marks, of namespace and pod, that it is filed under.
    selections: HashMap<SelectionId, (Selection, Vec<(Mark, Mark)>)>,
    /// By the mark of the namespace.
    shelves: HashMap<Mark, Files>,
}

impl Catalog {
    pub fn get(&self, id: SelectionId) -> Option<&Selection> {
        self.selections.get(&id).map(|(selection, _)| selection)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Selection> {
        self.selections.values().map(|(selection, _)| selection)
    }

    pub fn insert(&mut self, id: SelectionId, selection: Selection) {
        if self.selections.contains_key(&id) {
            return;
        }
        let shelves = match &selection.scope {
            Scope::Named(name) => vec![Mark::namespace(name)],
            Scope::Labelled(selector) => Mark::required_by(selector, None),
        };
        let mut places = Vec::new();
        for shelf in shelves {
            let files = self.shelves.entry(shelf.clone()).or_default();
            for file in Mark::required_by(&selection.pods, Some(files)) {
                files.entry(file.clone()).or_default().insert(id);
                places.push((shelf.clone(), file));
            }
        }
        self.selections.insert(id, (selection, places));
    }

    pub fn remove(&mut self, id: SelectionId) -> Option<Selection> {
        let (selection, places) = self.selections.remove(&id)?;
        for (shelf, file) in places {
            let files = self.shelves.entry(shelf.clone()).or_default();
            let ids = files.entry(file.clone()).or_default();
            ids.remove(&id);
            if ids.is_empty() {
                files.remove(&file);
            }
            if files.is_empty() {
                self.shelves.remove(&shelf);
            }
        }
        Some(selection)
    }

    fn shelves_for<'a>(
        &'a self,
        namespace: &SmolStr,
        labels: Option<&'a Labels>,
    ) -> impl Iterator<Item = &'a Files> + use<'a> {
        let name = labels.is_none().then(|| Mark::namespace(namespace));
        let named = name.and_then(|mark| self.shelves.get(&mark));
        Mark::look_up(&self.shelves, labels)
            .into_iter()
            .chain(named)
    }

    /// False if no selection can match a pod of this namespace.
    pub fn may_reach(&self, namespace: &SmolStr, labels: Option<&Labels>) -> bool {
        self.shelves_for(namespace, labels).next().is_some()
    }

    /// The selections worth testing against a pod with `pod_labels` in a namespace with `labels`.
    pub fn candidates(
        &self,
        namespace: &SmolStr,
        labels: Option<&Labels>,
        pod_labels: Option<&Labels>,
    ) -> BTreeMap<SelectionId, &Selection> {
        let ids = self
            .shelves_for(namespace, labels)
            .flat_map(|files| Mark::look_up(files, pod_labels))
            .flatten();
        ids.filter_map(|&id| Some((id, self.get(id)?))).collect()
    }

    /// The selections whose selectors match `pod`, whose namespace has `labels`.
    pub fn matching<'a>(
        &'a self,
        pod: &'a Pod,
        labels: Option<&'a Labels>,
    ) -> impl Iterator<Item = (SelectionId, &'a Selection)> {
        let namespace = &pod.key.namespace;
        let candidates = self.candidates(namespace, labels, Some(&pod.labels));
        candidates.into_iter().filter(move |(_, selection)| {
            selection.scope.contains(namespace, labels) && selection.pods.matches(&pod.labels)
        })
    }
}
