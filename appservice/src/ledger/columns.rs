//! How the model's types are stored.

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};
use sotto_common::sql::{Parameter, Value};

use crate::model::{
    EventId, RoomId, Timestamp, UserId,
    envelope::EnvelopeEnd,
    job::{Arrival, ControlState, JobEnd, StateName},
    outgoing::{EventType, Kind},
    room::MembershipState,
};

/// A value stored as JSON, whose escapes let any text into either database.
#[derive(Debug)]
pub struct Json<T>(pub T);

impl<T: Serialize> Parameter for Json<T> {
    const NULL: Value = String::NULL;

    fn value(&self) -> Value {
        Value::Text(serde_json::to_string(&self.0).ok())
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Json<T> {
    fn deserialize<D: Deserializer<'de>>(column: D) -> Result<Self, D::Error> {
        serde_json::from_str(&String::deserialize(column)?).map(Self).map_err(D::Error::custom)
    }
}

/// The value of a JSON column, unless it is NULL or cannot be read.
pub fn parsed<T: DeserializeOwned>(json: Option<String>) -> Option<T> {
    serde_json::from_str(&json?).ok()
}

impl Parameter for Timestamp {
    const NULL: Value = i64::NULL;

    fn value(&self) -> Value {
        self.0.value()
    }
}

macro_rules! stored_by_name {
    ($($column:ty),*) => {$(
        impl Parameter for $column {
            const NULL: Value = String::NULL;

            fn value(&self) -> Value {
                Value::Text(Some(self.to_string()))
            }
        }
    )*};
}

stored_by_name!(
    EventId,
    RoomId,
    UserId,
    EnvelopeEnd,
    Arrival,
    JobEnd,
    Kind,
    EventType,
    MembershipState,
    StateName,
    ControlState
);
