//! Rows as a plan describes them: by table and name, never by UUID. Nothing here is particular to
//! one database.

use std::fmt;
use std::hash::{Hash, Hasher};

use ovnkube_ovsdb::{Atom, Datum, Record};
use smol_str::{SmolStr, ToSmolStr};

/// The external id that names a row whose table has no name of its own.
pub(crate) const ID_TAG: &str = "k8s.ovn.org/id";

/// The part of a table that is ours to keep right. Its other columns are never read or written.
#[derive(Debug)]
pub(crate) struct Table {
    pub name: &'static str,
    pub identity: Identity,
    /// Its rows are made and removed by someone else, and only kept right while they exist.
    pub borrowed: bool,
    /// A row that its owner drops stays until the next check of the whole database.
    pub lasting: bool,
    /// What a new row with these values gets in a column that OVN keeps from then on.
    pub initial: fn(&[Datum]) -> Option<(&'static str, Datum)>,
    /// Value columns first, then sets.
    pub columns: &'static [Column],
}

/// What tells a table's rows apart.
#[derive(Debug)]
pub(crate) enum Identity {
    Columns(&'static [&'static str]),
    /// [`ID_TAG`] in `external_ids`.
    Tag,
}

#[derive(Debug)]
pub(crate) struct Column {
    pub name: &'static str,
    pub share: Share,
}

/// How much of a column is ours.
#[derive(Debug, PartialEq)]
pub(crate) enum Share {
    Whole,
    /// A map in which we own the keys that the plan gives, and also these, which are removed when
    /// the plan does not give them.
    Keys(&'static [&'static str]),
    /// A set that owners fill member by member, and where other people's rows may stay.
    Members,
    /// A set that owners fill member by member, and that holds nothing else.
    OnlyMembers,
}

impl Column {
    pub fn is_set(&self) -> bool {
        matches!(self.share, Share::Members | Share::OnlyMembers)
    }
}

impl Table {
    pub fn key(&'static self, id: impl Into<SmolStr>) -> RowKey {
        RowKey {
            table: self,
            id: id.into(),
        }
    }

    pub fn column_index(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn value<'a>(&self, record: &'a Record, column: &str) -> Option<&'a Datum> {
        record.columns().get(self.column_index(column)?)
    }

    pub fn text<'a>(&self, record: &'a Record, column: &str) -> Option<&'a str> {
        self.value(record, column)?.as_str()
    }

    pub fn integer(&self, record: &Record, column: &str) -> Option<i64> {
        self.value(record, column)?.as_atom()?.as_integer()
    }

    /// The text under `key` in a map column.
    pub fn entry<'a>(&self, record: &'a Record, column: &str, key: &str) -> Option<&'a str> {
        self.value(record, column)?.get(key)?.as_str()
    }

    /// The key of the row with these values; `None` if they lack the identifying column or id.
    pub fn identify<'a>(
        &'static self,
        value: impl Fn(usize) -> Option<&'a Datum>,
    ) -> Option<RowKey> {
        let named = |name| value(self.column_index(name)?);
        let text = |atom: &Atom| match atom {
            Atom::String(text) => Some(text.clone()),
            _ => None,
        };
        let id = match self.identity {
            Identity::Tag => text(named("external_ids")?.get(ID_TAG)?)?,
            Identity::Columns([only]) => text(named(only)?.atoms().first()?)?,
            Identity::Columns(names) => {
                let parts: Option<Vec<&str>> =
                    names.iter().map(|name| named(name)?.as_str()).collect();
                parts?.join(" ").into()
            }
        };
        Some(self.key(id))
    }
}

/// Each table is a single static, so tables compare by address.
impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Table {}

impl Hash for Table {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct RowKey {
    pub table: &'static Table,
    pub id: SmolStr,
}

impl fmt::Debug for RowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.table.name, self.id)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Row {
    pub key: RowKey,
    /// One for each of the table's value columns.
    pub values: Vec<Datum>,
}

impl Row {
    pub fn new(table: &'static Table, values: Vec<Datum>) -> Self {
        let key = table.identify(|column| values.get(column));
        debug_assert!(
            key.is_some(),
            "a row of {} was planned without its identity",
            table.name
        );
        Self {
            key: key.unwrap_or_else(|| table.key("")),
            values,
        }
    }
}

/// One set column of one row.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct SetKey {
    pub row: RowKey,
    pub column: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    Row(RowKey),
    Text(SmolStr),
}

impl Element {
    pub fn name(&self) -> &SmolStr {
        match self {
            Self::Row(key) => &key.id,
            Self::Text(text) => text,
        }
    }
}

impl From<SmolStr> for Element {
    fn from(text: SmolStr) -> Self {
        Self::Text(text)
    }
}

impl From<RowKey> for Element {
    fn from(key: RowKey) -> Self {
        Self::Row(key)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Member {
    pub set: SetKey,
    pub element: Element,
}

impl Member {
    /// The rows that must exist for it to.
    pub fn rows(&self) -> impl Iterator<Item = &RowKey> {
        let element = match &self.element {
            Element::Row(row) => Some(row),
            Element::Text(_) => None,
        };
        std::iter::once(&self.set.row).chain(element)
    }
}

/// A map column's value.
#[derive(Debug, Clone, Default)]
pub(crate) struct Map(Vec<(SmolStr, SmolStr)>);

impl Map {
    pub fn of(key: &str, value: impl ToSmolStr) -> Self {
        Self::default().with(key, value)
    }

    /// The `external_ids` of a row whose identity is [`Identity::Tag`].
    pub fn tagged(id: impl ToSmolStr) -> Self {
        Self::of(ID_TAG, id)
    }

    pub fn with(mut self, key: &str, value: impl ToSmolStr) -> Self {
        self.0.push((key.into(), value.to_smolstr()));
        self
    }

    /// Shares the strings and does not copy them, so that a long value of many keys is stored once.
    pub fn sharing(pairs: impl IntoIterator<Item = (SmolStr, SmolStr)>) -> Self {
        Self(pairs.into_iter().collect())
    }

    pub fn with_some(self, key: &str, value: Option<impl ToSmolStr>) -> Self {
        value
            .into_iter()
            .fold(self, |map, value| map.with(key, value))
    }
}

impl<K: ToSmolStr, V: ToSmolStr> FromIterator<(K, V)> for Map {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(
            pairs
                .into_iter()
                .map(|(key, value)| (key.to_smolstr(), value.to_smolstr()))
                .collect(),
        )
    }
}

/// The values as text, with `separator` between them.
pub(crate) fn joined(
    values: impl IntoIterator<Item = impl fmt::Display>,
    separator: &str,
) -> String {
    let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
    values.join(separator)
}

/// A field of a typed row.
pub(crate) trait Field {
    fn into_datum(self) -> Datum;
}

impl Field for Map {
    fn into_datum(self) -> Datum {
        Datum::map(self.0)
    }
}

macro_rules! atom_fields {
    ($($type:ty),*) => {$(
        impl Field for $type {
            fn into_datum(self) -> Datum {
                Datum::set([self])
            }
        }

        impl Field for Option<$type> {
            fn into_datum(self) -> Datum {
                Datum::set(self)
            }
        }

        impl Field for Vec<$type> {
            fn into_datum(self) -> Datum {
                Datum::set(self)
            }
        }
    )*};
}

atom_fields!(&'static str, SmolStr, i64, bool);

/// Some column names are Rust keywords.
pub(crate) const fn column_name(field: &'static str) -> &'static str {
    match field.as_bytes() {
        [b'r', b'#', ..] => field.split_at(2).1,
        _ => field,
    }
}

/// Declares a database's tables. Each becomes a struct of its value columns that converts to a
/// [`Row`], with `TABLE`, and for each set a function from a row's name to its [`SetKey`].
/// A map field that lists keys is [`Share::Keys`]; every other field is [`Share::Whole`].
/// A swept set is one that no plan fills, and that is only cleared of strays.
macro_rules! tables {
    ($all:ident: $(
        $type:ident = $name:literal $(($life:ident))? by $identity:ident $(($($part:literal),*))?
        $(starting with $initial:ident)? {
            $($field:ident: $field_type:ty $(= [$($key:expr),* $(,)?])?,)*
        } $(+ sets { $($set:ident: $share:ident,)* } $(+ swept { $($swept:ident,)* })?)?
    )*) => {
        pub(crate) static $all: &[&$crate::ovn::rows::Table] = &[$($type::TABLE),*];

        $(
            #[derive(Debug, Default)]
            pub(crate) struct $type {
                $(pub $field: $field_type,)*
            }

            impl $type {
                pub const TABLE: &'static $crate::ovn::rows::Table = {
                    use $crate::ovn::rows::{Column, Identity, Share, Table, column_name};
                    static TABLE: Table = Table {
                        name: $name,
                        identity: Identity::$identity $((&[$($part),*]))?,
                        borrowed: $crate::ovn::rows::tables!(@borrowed $($life)?),
                        lasting: $crate::ovn::rows::tables!(@lasting $($life)?),
                        initial: $crate::ovn::rows::tables!(@initial $($initial)?),
                        columns: &[
                            $(Column {
                                name: column_name(stringify!($field)),
                                share: $crate::ovn::rows::tables!(@share $($($key),*;)?),
                            },)*
                            $($(Column { name: stringify!($set), share: Share::$share },)*
                              $($(Column { name: stringify!($swept), share: Share::Members },)*)?)?
                        ],
                    };
                    &TABLE
                };

                $($(pub fn $set(row: impl Into<smol_str::SmolStr>) -> $crate::ovn::rows::SetKey {
                    $crate::ovn::rows::SetKey {
                        row: Self::TABLE.key(row),
                        column: Self::TABLE.column_index(stringify!($set)).unwrap_or_default(),
                    }
                })*)?
            }

            impl From<$type> for $crate::ovn::rows::Row {
                fn from(row: $type) -> Self {
                    Self::new($type::TABLE, vec![$($crate::ovn::rows::Field::into_datum(row.$field)),*])
                }
            }
        )*
    };
    (@borrowed borrowed) => { true };
    (@borrowed $(lasting)?) => { false };
    (@lasting lasting) => { true };
    (@lasting $(borrowed)?) => { false };
    (@initial) => { |_| None };
    (@initial $function:ident) => { $function };
    (@share) => { Share::Whole };
    (@share $($key:expr),*;) => { Share::Keys(&[$($key),*]) };
}
pub(crate) use tables;
