//! What a decision wants written. The ledger applies these in order, in the transaction that read the facts.

use super::{
    EventId, RoomId, Timestamp, UserId,
    audit::Record,
    envelope::{EnvelopeEnd, Episode},
    history::{Choice, HistoryRequest},
    job::{Control, Job, Mention},
    outbox::{Delivery, Draft},
    outgoing::Content,
};

#[derive(Debug)]
pub enum Effect {
    /// A new job and its first message. With no `due_at` it waits for its conversation, or has been refused.
    Admit {
        job: Box<Job>,
        due_at: Option<Timestamp>,
        follow_ups: i64,
        message: Option<Box<Draft>>,
    },
    /// A job that has its outcome also leaves its queue, whoever holds its lease.
    SaveJob(Box<Job>),
    /// Ends the job's lease.
    RestJob {
        id: i64,
        until: Timestamp,
    },
    /// The job has a new control, which its worker must see at once.
    NudgeJob(i64),
    /// The job has ended, which frees its slot, its files and its conversation.
    FreeJob {
        id: i64,
        conversation: String,
    },
    SaveControl {
        job: i64,
        control: Box<Control>,
    },
    /// A cancel that waits for its sender's power level to be read.
    RequestCancel {
        by: EventId,
        room: RoomId,
        sender: UserId,
        target: EventId,
    },

    Enqueue(Box<Draft>),
    /// Changes a message that has not been sent, and drops its file.
    Rewrite {
        marker: String,
        ghost: UserId,
        content: Content,
        due_at: Timestamp,
    },
    /// Makes messages due now.
    Hurry(Vec<i64>),
    /// Deletes messages that were never tried.
    Withdraw(Vec<i64>),
    /// Ends a message's lease, and clears its content unless it has moved.
    Settle {
        id: i64,
        delivery: Delivery,
    },
    Disarmed {
        job: i64,
        turn: i64,
    },

    KeepContext {
        mention: Mention,
        target_fingerprint: String,
        context: String,
        began_at: Timestamp,
    },
    /// The conversation's agent is about to be shown a message that was written then. Others may share its `context`.
    BackdateContext {
        mention: Mention,
        context: Option<String>,
        to: Timestamp,
    },
    ForgetContext(Mention),
    SpendBudget {
        holder: String,
        ghost: UserId,
    },

    RequestHistory(HistoryRequest),
    SaveHistoryChoice(RoomId, Choice),
    /// The room has been told how far back an agent may be shown it. `None` is not at all.
    PromiseHistory {
        room: RoomId,
        recaps_from: Option<Timestamp>,
        standing_from: Option<Timestamp>,
    },

    /// They must be live.
    EndEnvelopes(Vec<EventId>, EnvelopeEnd),
    SaveEpisode(RoomId, Episode),
    SetWelcomed(RoomId, bool),
    /// The room has been told that no agent works in it.
    SetPaused(RoomId),
    SetRefused(RoomId),
    Audit(Record),
}

impl From<Draft> for Effect {
    fn from(draft: Draft) -> Self {
        Self::Enqueue(Box::new(draft))
    }
}
