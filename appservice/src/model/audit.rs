//! The audit schemas. No field holds message content.

use serde::Serialize;

use super::{
    EventId, RoomId, UserId,
    job::{AuditOutcome, JobEnd, StateName},
};

#[derive(Debug, Serialize)]
#[serde(tag = "audit_schema")]
pub enum Record {
    /// An event came back as another event.
    #[serde(rename = "fgentic.appservice_transaction.v1")]
    Transaction {
        transaction_id: Option<String>,
        matrix_event_id: EventId,
        room_id: RoomId,
        outcome: &'static str,
        terminal_reason: &'static str,
    },
    /// An envelope expired or was denied. Nobody knows whom it addressed.
    #[serde(rename = "fgentic.encrypted_intake.v1")]
    EncryptedIntake { room_id: RoomId, matrix_event_id: EventId, outcome: &'static str, terminal_reason: &'static str },
    /// A job ended.
    #[serde(rename = "fgentic.delegation.v1")]
    Delegation {
        matrix_event_id: EventId,
        room_id: RoomId,
        sender_mxid: UserId,
        ghost_mxid: UserId,
        target_fingerprint: String,
        agent_version: Option<String>,
        a2a_attempted: bool,
        a2a_context_id: Option<String>,
        a2a_task_id: Option<String>,
        reply_event_id: Option<EventId>,
        outcome: AuditOutcome,
        terminal_stage: StateName,
        terminal_reason: JobEnd,
        duration_ms: u128,
        history_messages: i64,
    },
}
