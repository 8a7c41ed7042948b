//! Typed reads that can be combined, so that PostgreSQL answers several in one round trip.

use super::{Error, Result, Row, Sql, value::Rows};

type Reader<T> = Box<dyn FnOnce(&mut dyn Iterator<Item = Rows>) -> Result<T> + Send>;

/// Statements that only read, and how their rows become a `T`. Each statement's columns need distinct names.
#[must_use]
pub struct Query<T> {
    pub(super) statements: Vec<Sql>,
    read: Reader<T>,
}

impl<R: Row + 'static> Query<Vec<R>> {
    /// Every row of the statement.
    pub fn all(sql: Sql) -> Self {
        Self { statements: vec![sql], read: Box::new(|results| results.next().ok_or(Error::Damaged)?.read()) }
    }

    /// The rows that can be read, so that one which is damaged fails alone.
    pub fn readable(sql: Sql) -> Self {
        let read: Reader<_> =
            Box::new(|results| Ok(results.next().ok_or(Error::Damaged)?.read_each().flatten().collect()));
        Self { statements: vec![sql], read }
    }
}

impl<R: Row + 'static> Query<Option<R>> {
    /// The statement's row, if it has one.
    pub fn optional(sql: Sql) -> Self {
        Query::all(sql).map(|mut rows| rows.pop())
    }
}

impl<T: 'static> Query<T> {
    /// The statement's one row.
    pub fn one(sql: Sql) -> Self
    where
        T: Row,
    {
        Query::optional(sql).try_map(|row| row.ok_or(Error::Damaged))
    }

    /// Reads nothing.
    pub fn ready(value: T) -> Self
    where
        T: Send,
    {
        Self { statements: Vec::new(), read: Box::new(|_| Ok(value)) }
    }

    /// Reads only if `is_needed`, and otherwise gives the default.
    pub fn only_if(self, is_needed: bool) -> Self
    where
        T: Default + Send,
    {
        if is_needed { self } else { Self::ready(T::default()) }
    }

    /// Converts the result.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U + Send + 'static) -> Query<U> {
        self.try_map(|value| Ok(convert(value)))
    }

    /// Converts the result, or finds it damaged.
    pub fn try_map<U>(self, convert: impl FnOnce(T) -> Result<U> + Send + 'static) -> Query<U> {
        Query { statements: self.statements, read: Box::new(|results| convert((self.read)(results)?)) }
    }

    pub(super) fn finish(self, results: Vec<Rows>) -> Result<T> {
        (self.read)(&mut results.into_iter())
    }
}

/// A query, or a tuple of them.
pub trait IntoQuery {
    /// What is read.
    type Output: 'static;

    /// As one query.
    fn into_query(self) -> Query<Self::Output>;
}

impl<T: 'static> IntoQuery for Query<T> {
    type Output = T;

    fn into_query(self) -> Self {
        self
    }
}

macro_rules! tuples {
    ($(($($output:ident $place:tt),*))*) => {$(
        impl<$($output: 'static),*> IntoQuery for ($(Query<$output>,)*) {
            type Output = ($($output,)*);

            fn into_query(mut self) -> Query<Self::Output> {
                let mut statements = Vec::new();
                $(statements.append(&mut self.$place.statements);)*
                Query { statements, read: Box::new(|results| Ok(($((self.$place.read)(results)?,)*))) }
            }
        }
    )*};
}

tuples! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
