//! Reads the API server's protobuf, which costs it and us far less than JSON does.
//!
//! A message is shown to serde as the JSON that the server would have sent for it. So one struct
//! reads both encodings, and fields that it lacks are skipped by their length, unread. A struct
//! with a field that [`schema`] lacks is an error, since that field would always seem to be absent.

pub(super) mod schema;
#[cfg(test)]
mod tests;
mod wire;

use std::borrow::Cow;

use k8s_openapi::jiff::Timestamp;
use serde::de::value::StrDeserializer;
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde::forward_to_deserialize_any;
use serde_json::{Error, Result};

use self::schema::{Field, Type};
pub(super) use self::wire::Fields;
use self::wire::{Raw, malformed};

pub(super) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";

/// The message inside Kubernetes' envelope. `None` if `body` has none, as when it is JSON.
pub(super) fn unwrap(body: &[u8]) -> Option<Result<&[u8]>> {
    Some(Fields(body.strip_prefix(MAGIC)?).bytes(2))
}

/// A value that has not been decoded yet. That of a map or a repeated field is all of its fields.
#[derive(Debug, Clone, Copy)]
pub(super) struct Protobuf<'a>(&'static Type, Raw<'a>);

/// The outermost level of a value, as JSON has it.
enum Shape<'a> {
    Text(Cow<'a, str>),
    Integer(i64),
    Boolean(bool),
    Array(Items<'a>),
    Object(Members<'a>),
}

impl<'a> Protobuf<'a> {
    pub fn new(r#type: &'static Type, bytes: &'a [u8]) -> Self {
        Self(r#type, Raw::Bytes(bytes))
    }

    fn shape(self) -> Result<Shape<'a>> {
        let Self(r#type, raw) = self;
        let fields = || raw.bytes().map(Fields);
        let object = |schema| {
            Ok::<_, Error>(Shape::Object(Members {
                fields: fields()?,
                schema,
                value: None,
            }))
        };
        Ok(match r#type {
            Type::Text => Shape::Text(text(raw.bytes()?)),
            Type::Integer => Shape::Integer(raw.number()?.cast_signed()),
            Type::Boolean => Shape::Boolean(raw.number()? != 0),
            Type::Time => {
                let time = Timestamp::from_second(fields()?.number(1)?.cast_signed());
                Shape::Text(time.map_err(Error::custom)?.to_string().into())
            }
            Type::IntOrString => match fields()?.number(1)? {
                0 => Shape::Integer(fields()?.number(2)?.cast_signed()),
                _ => Shape::Text(text(fields()?.bytes(3)?)),
            },
            Type::Map => object(None)?,
            Type::Message(schema) => object(Some(*schema))?,
            Type::Repeated(item) => Shape::Array(Items(item, fields()?)),
            Type::Inline(field, inner) => Self::new(inner, fields()?.bytes(*field)?).shape()?,
        })
    }

    fn as_struct(self, name: &str, wanted: &[&str]) -> Result<Members<'a>> {
        let Shape::Object(members) = self.shape()? else {
            return Err(Error::custom(format_args!(
                "{name} is not a message or a map"
            )));
        };
        if let Some(schema) = members.schema
            && let Some(field) =
                (wanted.iter()).find(|&&it| schema.iter().all(|known| known.1 != it))
        {
            let problem = format_args!("the protobuf schema lacks the field {field} of {name}");
            return Err(Error::custom(problem));
        }
        Ok(members)
    }
}

/// A client that writes protobuf can store any bytes in a string. JSON replaces the bad ones too.
fn text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

impl<'de> Deserializer<'de> for Protobuf<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.shape()? {
            Shape::Text(text) => visitor.visit_str(&text),
            Shape::Integer(number) => visitor.visit_i64(number),
            Shape::Boolean(truth) => visitor.visit_bool(truth),
            Shape::Array(items) => visitor.visit_seq(items),
            Shape::Object(members) => visitor.visit_map(members),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_map(self.as_struct(name, fields)?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_enum(StrDeserializer::new(&text(self.1.bytes()?)))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map identifier
    }
}

/// The items of a repeated field.
struct Items<'a>(&'static Type, Fields<'a>);

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let item = self.1.read()?.map(|(_, raw)| Protobuf(self.0, raw));
        item.map(|item| seed.deserialize(item)).transpose()
    }
}

/// The fields of a message, or the entries of a map.
struct Members<'a> {
    fields: Fields<'a>,
    /// `None` for a map.
    schema: Option<&'static [Field]>,
    /// That of the name which was returned last.
    value: Option<Protobuf<'a>>,
}

impl<'a> Members<'a> {
    fn next_name(&mut self) -> Result<Option<Cow<'a, str>>> {
        loop {
            let start = self.fields.0;
            let Some((number, mut raw)) = self.fields.read()? else {
                return Ok(None);
            };
            let Some(schema) = self.schema else {
                let entry = Fields(raw.bytes()?);
                self.value = Some(Protobuf::new(&Type::Text, entry.bytes(2)?));
                return Ok(Some(text(entry.bytes(1)?)));
            };
            let Some((_, name, r#type)) = schema.iter().find(|field| field.0 == number) else {
                continue;
            };
            match r#type {
                // The server writes these even when they are unset, and leaves them out of JSON.
                Type::Text | Type::Time if raw == Raw::Bytes(&[]) => continue,
                // It writes the items one after another. Serde would refuse a second run of them.
                Type::Map | Type::Repeated(_) => {
                    let mut ahead = self.fields;
                    while ahead.read()?.is_some_and(|(next, _)| next == number) {
                        self.fields = ahead;
                    }
                    raw = Raw::Bytes(&start[..start.len() - self.fields.0.len()]);
                }
                _ => {}
            }
            self.value = Some(Protobuf(r#type, raw));
            return Ok(Some(Cow::Borrowed(name)));
        }
    }
}

impl<'de> MapAccess<'de> for Members<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let name = self.next_name()?;
        (name.map(|name| seed.deserialize(StrDeserializer::new(&name)))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.value.take().ok_or_else(malformed)?)
    }
}
