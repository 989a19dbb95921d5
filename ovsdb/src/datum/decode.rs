//! Reads datums in the notation of RFC 7047, section 5.1, with no tree in between.

use std::fmt;

use serde::de::{DeserializeSeed, Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{Atom, AtomicType, ColumnType, Datum};

#[derive(Deserialize)]
#[serde(variant_identifier, rename_all = "kebab-case")]
enum Tag {
    Uuid,
    NamedUuid,
    Set,
    Map,
}

fn element<'de, T: Deserialize<'de>, A: SeqAccess<'de>>(array: &mut A) -> Result<T, A::Error> {
    array
        .next_element()?
        .ok_or_else(|| Error::custom("an array that should have two elements is too short"))
}

fn tagged_atom<'de, A: SeqAccess<'de>>(tag: Tag, array: &mut A) -> Result<Atom, A::Error> {
    match tag {
        Tag::Uuid => element(array).map(Atom::Uuid),
        Tag::NamedUuid => element(array).map(Atom::NamedUuid),
        Tag::Set | Tag::Map => Err(Error::custom("sets and maps cannot be nested")),
    }
}

/// The visitor methods for JSON's scalars, which atoms and datums share.
macro_rules! visit_scalars {
    () => {
        fn visit_bool<E: Error>(self, truth: bool) -> Result<Self::Value, E> {
            Ok(truth.into())
        }

        fn visit_i64<E: Error>(self, number: i64) -> Result<Self::Value, E> {
            Ok(number.into())
        }

        fn visit_u64<E: Error>(self, number: u64) -> Result<Self::Value, E> {
            Ok(i64::try_from(number).map_or_else(|_| (number as f64).into(), Into::into))
        }

        fn visit_f64<E: Error>(self, number: f64) -> Result<Self::Value, E> {
            Ok(number.into())
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
            Ok(text.into())
        }
    };
}

struct AtomVisitor;

impl<'de> Visitor<'de> for AtomVisitor {
    type Value = Atom;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an OVSDB atom")
    }

    visit_scalars!();

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Atom, A::Error> {
        tagged_atom(element(&mut array)?, &mut array)
    }
}

impl<'de> Deserialize<'de> for Atom {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AtomVisitor)
    }
}

struct DatumVisitor;

impl<'de> Visitor<'de> for DatumVisitor {
    type Value = Datum;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an OVSDB atom, set or map")
    }

    visit_scalars!();

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Datum, A::Error> {
        match element(&mut array)? {
            Tag::Set => element::<Vec<Atom>, A>(&mut array).map(Datum::set),
            Tag::Map => element::<Vec<(Atom, Atom)>, A>(&mut array).map(Datum::map),
            tag => tagged_atom(tag, &mut array).map(Datum::from),
        }
    }
}

impl<'de> Deserialize<'de> for Datum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(DatumVisitor)
    }
}

/// Reads a datum, or a diff of one, and checks it against a column's type.
pub(crate) struct DatumSeed<'a>(pub &'a ColumnType);

impl DatumSeed<'_> {
    fn admits(&self, datum: &Datum) -> bool {
        let key = self.0.key.atomic;
        let types_match = match &self.0.value {
            Some(value) => (datum.pairs().iter()).all(|(k, v)| key.has(k) && value.atomic.has(v)),
            None => datum.atoms().iter().all(|atom| key.has(atom)),
        };
        // The diff of a larger column may have any size.
        let size_matches = self.0.max > 1 || (self.0.min..=1).contains(&datum.len());
        types_match && size_matches && datum.is_map() == self.0.is_map()
    }

    /// JSON writes a whole real like an integer, so only the schema tells them apart.
    fn with_reals(&self, datum: &Datum) -> Datum {
        let convert = |atom: &Atom, wanted: AtomicType| match atom.as_real() {
            Some(number) if wanted == AtomicType::Real => Atom::Real(number),
            _ => atom.clone(),
        };
        let key = self.0.key.atomic;
        match &self.0.value {
            Some(value) if datum.is_map() => Datum::map(
                (datum.pairs().iter()).map(|(k, v)| (convert(k, key), convert(v, value.atomic))),
            ),
            None if !datum.is_map() => Datum::set(datum.atoms().iter().map(|a| convert(a, key))),
            _ => datum.clone(),
        }
    }
}

impl<'de> DeserializeSeed<'de> for DatumSeed<'_> {
    type Value = Datum;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Datum, D::Error> {
        let datum = Datum::deserialize(deserializer)?;
        if self.admits(&datum) {
            return Ok(datum);
        }
        Some(self.with_reals(&datum))
            .filter(|datum| self.admits(datum))
            .ok_or_else(|| Error::custom("a value does not have the type of its column"))
    }
}
