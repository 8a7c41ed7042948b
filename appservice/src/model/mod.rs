//! Sotto's vocabulary, as plain data, and the text that it reads and writes. Nothing here does I/O.

pub mod addressing;
pub mod agent;
pub mod attachment;
pub mod audit;
pub mod budget;
pub mod catalogue;
pub mod command;
pub mod credentials;
pub mod effect;
pub mod envelope;
pub mod event;
pub mod failure;
pub mod file;
pub mod history;
mod ids;
pub mod job;
pub mod limits;
pub mod media_type;
pub mod message;
pub mod outbox;
pub mod outgoing;
pub mod placeholder;
pub mod policy;
pub mod posted;
mod private;
pub mod render;
pub mod replay;
pub mod retries;
pub mod room;
mod time;
pub mod transcript;
pub mod update;
pub mod words;

pub use ids::{EventId, RoomId, UserId, digest};
pub use private::Private;
pub use time::Timestamp;
