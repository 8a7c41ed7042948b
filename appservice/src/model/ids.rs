//! Matrix identifiers: those that ruma accepts, less any with a control character, which could forge a line of a log.

use std::{fmt, ops::Deref, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MAX_ID_BYTES: usize = 255;

#[derive(Debug, thiserror::Error)]
#[error("not a Matrix identifier")]
pub struct InvalidId;

macro_rules! matrix_id {
    ($name:ident, $checked:ty) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Arc<str>);

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                let is_safe = text.len() <= MAX_ID_BYTES && !text.contains(char::is_control);
                (is_safe && <&$checked>::try_from(text).is_ok()).then(|| Self(text.into())).ok_or(InvalidId)
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidId;

            fn try_from(text: String) -> Result<Self, InvalidId> {
                text.parse()
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

matrix_id!(EventId, ruma::EventId);
matrix_id!(RoomId, ruma::RoomId);
matrix_id!(UserId, ruma::UserId);

impl UserId {
    pub fn localpart(&self) -> &str {
        self.split().0
    }

    pub fn server(&self) -> &str {
        self.split().1
    }

    fn split(&self) -> (&str, &str) {
        self[1..].split_once(':').unwrap_or_default()
    }
}

/// SHA-256 in hex, over fields that cannot run into one another.
pub fn digest(fields: &[&str]) -> String {
    let mut hash = Sha256::new();
    for field in fields {
        hash.update((field.len() as u64).to_be_bytes());
        hash.update(field);
    }
    hex::encode(hash.finalize())
}
