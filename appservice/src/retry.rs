//! Why work was not done, and how long until it is tried again.

use std::time::Duration;

use sotto_common::backoff::Backoff;
use tokio::time::sleep;

use crate::{
    homeserver, ledger,
    model::{job::IllegalTransition, retries::Cause},
    sidecar,
};

/// Work is also made due at once when the homeserver or the sidecar comes back.
const BACKOFF: Backoff = Backoff::millis(100, 30_000);
/// About ten minutes.
const MAX_COMMIT_TRIES: u32 = 125;

/// Unless it is final, the work is tried again.
#[derive(Debug, thiserror::Error)]
pub enum RetryReason {
    #[error(transparent)]
    Ledger(#[from] ledger::Error),
    /// An earlier try of the same commit may have landed.
    #[error(transparent)]
    Illegal(#[from] IllegalTransition),
    #[error(transparent)]
    Homeserver(#[from] homeserver::Error),
    #[error(transparent)]
    Sidecar(#[from] sidecar::Error),
    #[error("{1}")]
    Other(Cause, String),
    #[error("{0}")]
    Impossible(&'static str),
}

impl RetryReason {
    pub fn waiting_for(what: &str) -> Self {
        Self::Other(Cause::Waiting, format!("waiting for {what}"))
    }

    pub fn panicked() -> Self {
        Self::Other(Cause::Bug, "the attempt panicked".into())
    }

    pub fn cause(&self) -> Cause {
        match self {
            Self::Ledger(_) => Cause::Ledger,
            Self::Illegal(_) | Self::Impossible(_) => Cause::Bug,
            Self::Homeserver(error) if error.is_refusal() => Cause::Refusal,
            Self::Homeserver(_) => Cause::Homeserver,
            Self::Sidecar(_) => Cause::Sidecar,
            Self::Other(cause, _) => *cause,
        }
    }

    /// Whether this very request was refused, so that trying again cannot help.
    pub fn is_final(&self) -> bool {
        match self {
            Self::Homeserver(error) => error.is_final(),
            Self::Sidecar(error) => error.is_final(),
            Self::Impossible(_) => true,
            Self::Ledger(_) | Self::Illegal(_) | Self::Other(..) => false,
        }
    }

    pub fn has_lost_lease(&self) -> bool {
        matches!(self, Self::Ledger(ledger::Error::LeaseLost))
    }

    pub fn delay(&self, earlier_failures: u32) -> Duration {
        BACKOFF.delay(earlier_failures).max(self.retry_after().unwrap_or_default())
    }

    /// How long the homeserver asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Homeserver(error) => error.retry_after(),
            Self::Sidecar(error) => error.retry_after(),
            _ => None,
        }
    }
}

/// Repeats a commit through a database outage, because what it records exists only in this worker's memory.
pub async fn retry_commit<T, F: Future<Output = Result<T, RetryReason>>>(
    commit: impl Fn() -> F,
) -> Result<T, RetryReason> {
    for tries in 0..MAX_COMMIT_TRIES {
        match commit().await {
            Err(error @ RetryReason::Ledger(ledger::Error::Storage(_))) => tracing::error!("{error}"),
            done => return done,
        }
        sleep(Backoff::RECONNECT.delay(tries)).await;
    }
    commit().await
}
