//! The gRPC contract between Sotto's appservice and its crypto sidecar. `crypto.proto` documents it.

use std::fmt;

#[allow(missing_docs, clippy::all)]
mod generated {
    tonic::include_proto!("sotto.crypto.v1");
}

pub use generated::*;

/// The most events in one `Peek` call.
pub const MAX_EVENTS_PER_PEEK: usize = 128;

/// The largest message either way: above a full batch of the largest events, and the largest file.
pub const MAX_MESSAGE_BYTES: usize = 48 << 20;

/// The metadata of an `UNAVAILABLE` status that passes on the homeserver's `Retry-After`.
pub const RETRY_AFTER_MS: &str = "retry-after-ms";

macro_rules! blank_debug {
    ($($message:ident),*) => {$(
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

blank_debug!(Plaintext, SealRequest, Attachment, SealedAttachment);
