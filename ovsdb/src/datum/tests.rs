use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;
use serde::de::DeserializeSeed;
use serde_json::{Value, json};

use super::*;
use crate::{ColumnType, Field, Uuid};

const TYPES: [&str; 5] = ["integer", "real", "boolean", "string", "uuid"];

fn atom(kind: &str) -> BoxedStrategy<Atom> {
    match kind {
        "integer" => any::<i64>().prop_map(Atom::from).boxed(),
        "real" => (prop::num::f64::NORMAL | prop::num::f64::ZERO)
            .prop_map(Atom::from)
            .boxed(),
        "boolean" => any::<bool>().prop_map(Atom::from).boxed(),
        "string" => "(?s).{0,30}|set|uuid".prop_map(Atom::from).boxed(),
        _ => (any::<u128>().prop_map(|n| Uuid::from_u128(n).into())).boxed(),
    }
}

/// A column type of any kind, and a value of it.
fn typed_datum() -> impl Strategy<Value = (Value, Datum)> {
    let kind = || prop::sample::select(&TYPES[..]);
    (kind(), kind()).prop_flat_map(|(key, value)| {
        let set = json!({"key": key, "min": 0, "max": "unlimited"});
        let map = json!({"key": key, "value": value, "min": 0, "max": "unlimited"});
        prop_oneof![
            (Just(json!(key)), atom(key).prop_map(Datum::from)),
            (Just(set), vec(atom(key), 0..5).prop_map(Datum::set)),
            (
                Just(map),
                vec((atom(key), atom(value)), 0..5).prop_map(Datum::map)
            ),
        ]
    })
}

fn decode(kind: Value, text: &str) -> serde_json::Result<Datum> {
    let kind: ColumnType = serde_json::from_value(kind).unwrap();
    DatumSeed(&kind).deserialize(&mut serde_json::Deserializer::from_str(text))
}

fn check_toggle(mut field: impl Field, diff: &Datum, new: &Datum, difference: &Difference) {
    assert_eq!(&field.toggle(diff.clone()), difference);
    assert_eq!(&*field.to_datum(), new);
    assert_eq!(field.to_datum().is_map(), new.is_map());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_type_round_trips_through_json((kind, datum) in typed_datum()) {
        let text = serde_json::to_string(&datum).unwrap();
        prop_assert_eq!(decode(kind, &text).unwrap(), datum);
    }

    #[test]
    fn a_set_diff_leads_from_old_to_new(
        old in btree_set(0..40i64, 0..20),
        toggled in btree_set(0..40i64, 0..20),
    ) {
        let new: BTreeSet<_> = &old ^ &toggled;
        let difference = Difference {
            removed: Datum::set(&old - &new),
            added: Datum::set(&new - &old),
        };
        let (diff, new) = (Datum::set(toggled), Datum::set(new));
        check_toggle(Datum::set(old.clone()), &diff, &new, &difference);
        check_toggle(Vec::from_iter(old.clone()), &diff, &new, &difference);
        check_toggle(old, &diff, &new, &difference);
    }

    #[test]
    fn a_map_diff_leads_from_old_to_new(
        old in btree_map(0..16i64, 0..3i64, 0..12),
        new in btree_map(0..16i64, 0..3i64, 0..12),
    ) {
        let only_in = |a: &BTreeMap<i64, i64>, b: &BTreeMap<i64, i64>| -> Vec<_> {
            a.clone().into_iter().filter(|(key, value)| b.get(key) != Some(value)).collect()
        };
        let (removed, added) = (only_in(&old, &new), only_in(&new, &old));
        let diff = Datum::map(removed.iter().chain(&added).copied());
        let difference = Difference { removed: Datum::map(removed), added: Datum::map(added) };
        let new = Datum::map(new);
        check_toggle(Datum::map(old.clone()), &diff, &new, &difference);
        check_toggle(old, &diff, &new, &difference);
    }

    #[test]
    fn uuids_read_back_in_either_case(bits: u128) {
        let text = Uuid::from_u128(bits).to_string();
        prop_assert_eq!(text.replace('-', ""), format!("{bits:032x}"));
        prop_assert_eq!(text.to_uppercase().parse(), Ok(Uuid::from_u128(bits)));
    }
}

#[test]
fn sets_and_maps_are_sorted_and_free_of_repeats() {
    let wire = |datum: Datum| serde_json::to_string(&datum).unwrap();
    assert_eq!(wire(Datum::set(["b", "a", "b"])), r#"["set",["a","b"]]"#);
    assert_eq!(wire(Datum::set(["a", "a"])), r#""a""#);
    assert_eq!(wire(Datum::empty_map()), r#"["map",[]]"#);
    assert_eq!(Datum::empty_map(), Datum::default());

    let map = Datum::map([("b", 1), ("a", 2), ("b", 3)]);
    assert_eq!(map.get("b"), Some(&Atom::Integer(3)));
    assert!(map.contains(&"a".into()) && map.get("c").is_none());
    assert_eq!(wire(map), r#"["map",[["a",2],["b",3]]]"#);
}

#[test]
fn a_datum_is_no_larger_than_an_atom() {
    assert_eq!((size_of::<Atom>(), size_of::<Datum>()), (24, 24));
}

#[test]
fn whole_reals_are_reals() {
    let reals = json!({"key": "real", "min": 0, "max": 9});
    let decoded = decode(reals, r#"["set",[2,0.5,-1]]"#).unwrap();
    assert_eq!(decoded, Datum::set([-1.0, 0.5, 2.0]));
}

/// A diff names a set's member by its value, so a real that is parsed inexactly would never be
/// removed.
#[test]
fn reals_are_read_to_the_last_bit() {
    for (text, real) in [
        ("9".repeat(48).as_str(), 1e48),
        ("9.999999999999999e47", 9.999999999999999e47),
    ] {
        assert_eq!(decode(json!("real"), text).unwrap(), Datum::set([real]));
    }
}

#[test]
fn values_of_the_wrong_type_or_shape_are_refused() {
    let set = || json!({"key": "string", "min": 0, "max": "unlimited"});
    let map = || json!({"key": "string", "value": "string", "min": 0, "max": "unlimited"});
    for (kind, text) in [
        (json!("integer"), "1.5"),
        (json!("integer"), "9223372036854775808"),
        (json!("string"), "null"),
        (json!("string"), r#"["set",[]]"#),
        (json!("string"), r#"["set",["a","b"]]"#),
        (json!("uuid"), r#"["uuid"]"#),
        (json!("uuid"), r#"["named-uuid","a"]"#),
        (
            json!("uuid"),
            r#"["uuid","0000000g-0000-0000-0000-000000000000"]"#,
        ),
        (
            json!("uuid"),
            r#"["uuid","000000000000000000000000000000000000"]"#,
        ),
        (set(), r#"["set",[["set",[]]]]"#),
        (set(), r#"["set",["a",1]]"#),
        (set(), r#"["set",[],1]"#),
        (set(), r#"["map",[]]"#),
        (map(), r#""a""#),
        (map(), r#"["map",[["a"]]]"#),
        (map(), r#"["map",[["a",1]]]"#),
    ] {
        assert!(decode(kind, text).is_err(), "{text}");
    }
}
