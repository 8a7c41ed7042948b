//! Every way in which a job can end.

use serde::{Deserialize, Serialize};
use strum::Display;

use super::StateName;
use crate::model::file::FileProblem;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::EnumIter))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobEnd {
    Answered,
    EmptyAnswer,
    Merged,

    AgentFailed,
    AgentRejected,
    Cancelled,
    AuthRequired,
    InputTimeout,

    SenderNotAllowed,
    RoomNotAllowed,
    EncryptionRequired,
    EncryptionRefused,
    BudgetSpent,
    SenderBudgetSpent,
    Quarantined,
    AgentRemoved,
    TargetChanged,
    GhostNotInRoom,
    GhostMuted,
    AskerRemoved,
    ClearInEncryptedRoom,
    Stale,
    TooOld,
    BeforeRestore,
    UnknownOriginal,
    RoomCapacity,
    GlobalCapacity,
    SenderRate,
    RoomRate,
    FollowUpCap,
    NotDirect,
    HistoryOff,
    FileTooLarge,
    FileType,
    FileUnavailable,
    FileDamaged,

    AcknowledgementLost,
    Restored,

    AgentUnreachable,
    CardUnusable,
    CredentialsRefused,
    WrongAddress,
    AgentRedirected,
    AgentRateLimited,
    ExtensionRequired,
    ContentRefused,
    AgentRefused,
    ResponseUnreadable,
    ResponseTooLarge,
    TaskLost,
    TaskTimeout,
    ReplyUndeliverable,
    ContentLost,
    InternalError,
}

impl From<&FileProblem> for JobEnd {
    fn from(problem: &FileProblem) -> Self {
        match problem {
            FileProblem::TooLarge | FileProblem::TooMany => Self::FileTooLarge,
            FileProblem::Type(_) => Self::FileType,
            FileProblem::Unavailable => Self::FileUnavailable,
            FileProblem::Damaged => Self::FileDamaged,
        }
    }
}

impl JobEnd {
    /// Whether another message could succeed where this one failed.
    pub fn faults_the_message(self) -> bool {
        use JobEnd::*;
        matches!(self, NotDirect | ClearInEncryptedRoom)
    }

    /// The job's terminal state.
    pub fn state(self) -> StateName {
        match self.outcome() {
            AuditOutcome::Ok | AuditOutcome::Failed | AuditOutcome::Cancelled => StateName::Delivered,
            AuditOutcome::Denied => StateName::Denied,
            AuditOutcome::Ambiguous => StateName::Ambiguous,
            AuditOutcome::Dead => StateName::Dead,
        }
    }

    pub fn outcome(self) -> AuditOutcome {
        use JobEnd::*;
        match self {
            Answered | EmptyAnswer | Merged => AuditOutcome::Ok,
            AgentFailed | AgentRejected | AuthRequired => AuditOutcome::Failed,
            Cancelled | InputTimeout => AuditOutcome::Cancelled,
            SenderNotAllowed | RoomNotAllowed | EncryptionRequired | EncryptionRefused | BudgetSpent
            | SenderBudgetSpent | Quarantined | AgentRemoved | TargetChanged | GhostNotInRoom | GhostMuted
            | AskerRemoved | ClearInEncryptedRoom | Stale | TooOld | BeforeRestore | UnknownOriginal | RoomCapacity
            | GlobalCapacity | SenderRate | RoomRate | FollowUpCap | NotDirect | HistoryOff | FileTooLarge
            | FileType | FileUnavailable | FileDamaged => AuditOutcome::Denied,
            AcknowledgementLost | Restored => AuditOutcome::Ambiguous,
            AgentUnreachable | CardUnusable | CredentialsRefused | WrongAddress | AgentRedirected
            | AgentRateLimited | ExtensionRequired | ContentRefused | AgentRefused | ResponseUnreadable
            | ResponseTooLarge | TaskLost | TaskTimeout | ReplyUndeliverable | ContentLost | InternalError => {
                AuditOutcome::Dead
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AuditOutcome {
    Ok,
    Failed,
    Cancelled,
    Denied,
    Ambiguous,
    Dead,
}
