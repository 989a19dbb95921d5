//! Which pods, or which policies, name each attachment definition.

use std::collections::{BTreeMap, BTreeSet};

use crate::networks::NetworkId;
use crate::objects::ObjectKey;

/// Which attachment definitions the objects of one kind name, and which networks those lead to.
#[derive(Debug, Default)]
pub(super) struct Users {
    pub by_object: BTreeMap<ObjectKey, (Vec<ObjectKey>, BTreeSet<NetworkId>)>,
    by_definition: BTreeSet<(ObjectKey, ObjectKey)>,
    pub changed: BTreeSet<ObjectKey>,
}

impl Users {
    pub fn networks_of(&self, object: &ObjectKey) -> impl Iterator<Item = NetworkId> + use<'_> {
        self.by_object
            .get(object)
            .into_iter()
            .flat_map(|(_, networks)| networks)
            .copied()
    }

    pub fn of_definition<'a>(
        &'a self,
        definition: &'a ObjectKey,
    ) -> impl Iterator<Item = &'a ObjectKey> {
        let onward = self
            .by_definition
            .range((definition.clone(), ObjectKey::default())..);
        onward
            .take_while(move |(it, _)| it == definition)
            .map(|(_, user)| user)
    }

    /// Returns the networks that the object is on, or was on.
    pub fn replace(
        &mut self,
        object: &ObjectKey,
        definitions: Vec<ObjectKey>,
        networks: BTreeSet<NetworkId>,
    ) -> BTreeSet<NetworkId> {
        let (named_before, mut all) = self.by_object.remove(object).unwrap_or_default();
        for definition in named_before {
            self.by_definition.remove(&(definition, object.clone()));
        }
        (self.by_definition).extend(definitions.iter().map(|it| (it.clone(), object.clone())));
        all.extend(&networks);
        if !definitions.is_empty() {
            self.by_object
                .insert(object.clone(), (definitions, networks));
        }
        all
    }
}
