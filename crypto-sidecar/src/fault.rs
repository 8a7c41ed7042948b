//! The ways in which a ghost's work can fail.

use matrix_sdk_crypto::{CryptoStoreError, OlmError};

use sotto_common::{homeserver, sql};

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Homeserver(#[from] homeserver::Error),
    /// The machine may now disagree with its store, so it is reopened.
    #[error("the key store failed: {0}")]
    Store(String),
    /// The same, but nothing is damaged, and this or another sidecar can try again.
    #[error("the key store cannot be used now: {0}")]
    Interrupted(String),
    /// Loading the ghost again puts it right, or names what is wrong.
    #[error("the ghost is being loaded again, because {0}")]
    Outdated(&'static str),
    #[error("the ghost is retired")]
    Retired,
    #[error("another sidecar owns the ghost")]
    Elsewhere,
    /// Going on would need new keys, which is the operator's decision. The text names the remedy.
    #[error("{0}")]
    Stopped(String),
    #[error("the ghost may not read the room")]
    NotInRoom,
    /// What an operator asked for cannot be done.
    #[error("{0}")]
    Refused(&'static str),
    #[error("the ghost has too much waiting work, or is restarting")]
    Busy,
}

impl From<CryptoStoreError> for Fault {
    fn from(error: CryptoStoreError) -> Self {
        match error {
            CryptoStoreError::Io(_) => Self::Interrupted(error.to_string()),
            // The others come from parsers, which may quote a key.
            _ => Self::Store("a record cannot be read or written".into()),
        }
    }
}

impl From<OlmError> for Fault {
    fn from(error: OlmError) -> Self {
        match error {
            OlmError::Store(error) => error.into(),
            _ => Self::Store("an Olm operation did not complete".into()),
        }
    }
}

impl From<sql::Error> for Fault {
    fn from(error: sql::Error) -> Self {
        Self::Interrupted(error.to_string())
    }
}
