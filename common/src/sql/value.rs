//! What goes into a statement, and how its rows become Rust values.

use std::fmt::Display;

use futures_util::{TryStreamExt, stream::BoxStream};
use serde::{
    Deserializer,
    de::{
        self, DeserializeOwned, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use sqlx::{Column, Either};

use super::{Error, Result};

/// PostgreSQL needs a type even for NULL. It has no `Debug`, because it may be content or a key.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Value {
    Integer(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

impl Value {
    pub(super) fn is_null(&self) -> bool {
        matches!(self, Self::Integer(None) | Self::Text(None) | Self::Bytes(None))
    }
}

/// What can be bound to a statement.
pub trait Parameter {
    /// The NULL of its type.
    const NULL: Value;

    /// Its stored form.
    fn value(&self) -> Value;
}

macro_rules! parameters {
    ($($parameter:ty => $variant:ident),*) => {$(
        impl Parameter for $parameter {
            const NULL: Value = Value::$variant(None);

            fn value(&self) -> Value {
                Value::$variant(Some(self.to_owned().into()))
            }
        }
    )*};
}

parameters!(i64 => Integer, bool => Integer, str => Text, String => Text, Vec<u8> => Bytes, [u8; 32] => Bytes);

impl<T: Parameter + ?Sized> Parameter for &T {
    const NULL: Value = T::NULL;

    fn value(&self) -> Value {
        T::value(self)
    }
}

impl<T: Parameter> Parameter for Option<T> {
    const NULL: Value = T::NULL;

    fn value(&self) -> Value {
        self.as_ref().map_or(T::NULL, T::value)
    }
}

/// A tuple, which takes the columns in order, or a struct, which takes them by name.
pub trait Row: DeserializeOwned {}

impl<T: DeserializeOwned> Row for T {}

/// What a statement returned.
#[derive(Default)]
pub struct Rows {
    pub(super) columns: Vec<String>,
    pub(super) values: Vec<Vec<Value>>,
    pub(super) changed: u64,
}

impl Rows {
    /// Gathers what a driver streams for one statement. `changed` and `value` read that driver's own types.
    pub(super) async fn collect<Done, R: sqlx::Row>(
        mut results: BoxStream<'_, sqlx::Result<Either<Done, R>>>,
        changed: fn(&Done) -> u64,
        value: fn(&R, usize) -> sqlx::Result<Value>,
    ) -> Result<Self> {
        let mut rows = Self::default();
        while let Some(result) = results.try_next().await? {
            match result {
                Either::Left(done) => rows.changed = changed(&done),
                Either::Right(row) => {
                    if rows.columns.is_empty() {
                        rows.columns = row.columns().iter().map(|column| column.name().into()).collect();
                    }
                    rows.values.push((0..row.len()).map(|column| value(&row, column)).collect::<sqlx::Result<_>>()?);
                }
            }
        }
        Ok(rows)
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.values.len()
    }

    /// Each as its key, which must be readable, and as a whole, which need not be.
    pub fn read_with_keys<K: Row, T: Row>(self) -> Result<Vec<(K, Option<T>)>> {
        let read = |values: Vec<Value>| {
            let key = K::deserialize(OneRow(&self.columns, values.clone()))?;
            Ok((key, T::deserialize(OneRow(&self.columns, values)).ok()))
        };
        self.values.into_iter().map(read).collect()
    }

    pub(super) fn read<T: Row>(self) -> Result<Vec<T>> {
        self.read_each().collect()
    }

    pub(super) fn read_each<T: Row>(self) -> impl Iterator<Item = Result<T>> {
        self.values.into_iter().map(move |values| T::deserialize(OneRow(&self.columns, values)))
    }
}

impl de::Error for Error {
    /// The reader's own message could quote the value.
    fn custom<T: Display>(_: T) -> Self {
        Self::Damaged
    }
}

struct OneRow<'a>(&'a [String], Vec<Value>);

impl<'de> Deserializer<'de> for OneRow<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(MapDeserializer::new(self.0.iter().map(String::as_str).zip(self.1)))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(SeqDeserializer::new(self.1.into_iter()))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de> Deserializer<'de> for Value {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self {
            Self::Integer(Some(number)) => visitor.visit_i64(number),
            Self::Text(Some(text)) => visitor.visit_string(text),
            Self::Bytes(Some(bytes)) => visitor.visit_byte_buf(bytes),
            _ => visitor.visit_none(),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        let Self::Text(Some(variant)) = self else { return Err(Error::Damaged) };
        visitor.visit_enum(variant.into_deserializer())
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Self::Integer(Some(number)) = self else { return Err(Error::Damaged) };
        visitor.visit_bool(number != 0)
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for Value {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
