//! How the model's types are stored: all as text.

use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Any, Database, Decode, Encode, Type, any::AnyTypeInfo, encode::IsNull, error::BoxDynError};

use super::Standing;
use crate::model::{
    EventId, RoomId, UserId,
    envelope::EnvelopeEnd,
    job::{Arrival, JobEnd},
    outgoing::Kind,
};

/// A value stored as JSON, whose escapes let any text into either database.
#[derive(Debug)]
pub struct Json<T>(pub T);

macro_rules! text_column {
    ($column:ty $(, $inner:ident)?; $write:expr; $read:expr) => {
        impl$(<$inner>)? Type<Any> for $column {
            fn type_info() -> AnyTypeInfo {
                <String as Type<Any>>::type_info()
            }
        }

        impl$(<$inner: Serialize>)? Encode<'_, Any> for $column {
            fn encode_by_ref(&self, buffer: &mut <Any as Database>::ArgumentBuffer) -> Result<IsNull, BoxDynError> {
                let write: fn(&Self) -> Option<String> = $write;
                Encode::<Any>::encode(write(self).ok_or("the value has no stored form")?, buffer)
            }
        }

        impl$(<$inner: DeserializeOwned>)? Decode<'_, Any> for $column {
            fn decode(value: <Any as Database>::ValueRef<'_>) -> Result<Self, BoxDynError> {
                let read: fn(&str) -> Option<Self> = $read;
                // The parser's own error could quote the content.
                Ok(read(&<String as Decode<Any>>::decode(value)?).ok_or("the stored value is damaged")?)
            }
        }
    };
}

macro_rules! named_columns {
    ($($column:ty),*) => {
        $(text_column!($column; |value| Some(value.to_string()); |text| text.parse().ok());)*
    };
}

named_columns!(EventId, RoomId, UserId, EnvelopeEnd, Arrival, JobEnd, Kind, Standing);
text_column!(Json<T>, T; |json| serde_json::to_string(&json.0).ok(); |text| serde_json::from_str(text).ok().map(Json));
