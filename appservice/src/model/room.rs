//! What the ledger knows of a room.

use serde::Deserialize;
use strum::Display;

use super::{RoomId, Timestamp, UserId};

/// A ghost and one person, counting invitees.
pub const MAX_DIRECT_CHAT_MEMBERS: usize = 2;

#[derive(Clone, Debug, Deserialize)]
pub struct RoomFacts {
    pub id: RoomId,
    pub encrypted_since: Option<Timestamp>,
    /// Changes with the room's encryption settings and history visibility.
    pub settings_version: String,
    /// Changes with its members and their power.
    pub members_version: String,
    /// When it was told that there is no sidecar.
    pub refused_at: Option<Timestamp>,
    pub welcomed_at: Option<Timestamp>,
    /// When it was told that no agent works in it.
    pub paused_at: Option<Timestamp>,
    /// A ghost made it to compare emoji in, so it takes no prompts.
    pub is_for_verification: bool,
    /// When the ledger was last restored from a backup.
    pub restored_at: Timestamp,
    /// Recaps reach back to this time. `None` while it has been promised that there are none.
    pub recaps_from: Option<Timestamp>,
    /// When it was told that its operator has prompts carry history.
    pub standing_from: Option<Timestamp>,
    /// Whether a moderator has turned history on or off.
    pub history_is_on: Option<bool>,
    /// Its jobs that wait for an answer.
    pub open_questions: i64,
    /// Its live envelopes and jobs.
    pub used_slots: i64,
    /// The joined come first, and of those the earliest.
    #[serde(skip)]
    pub ghosts: Vec<RoomGhost>,
}

impl RoomFacts {
    pub fn ghost(&self, ghost: &UserId) -> Option<&RoomGhost> {
        self.ghosts.iter().find(|present| present.ghost_mxid == *ghost)
    }

    /// The ghost that speaks for all of them.
    pub fn spokesman(&self) -> Option<&UserId> {
        self.ghosts.first().map(|ghost| &ghost.ghost_mxid)
    }

    /// A ghost through which the room can be read.
    pub fn reader(&self) -> Option<&UserId> {
        self.ghosts.iter().find(|ghost| ghost.state == MembershipState::Joined).map(|ghost| &ghost.ghost_mxid)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MembershipState {
    /// By someone who may invoke the ghost. Mentions already count, and wait for the join.
    Invited,
    Declining,
    Joined,
}

/// One ghost's membership of one room.
#[derive(Clone, Debug, Deserialize)]
pub struct RoomGhost {
    pub room_id: RoomId,
    pub ghost_mxid: UserId,
    pub state: MembershipState,
    pub inviter_mxid: Option<UserId>,
    pub changed_at: Timestamp,
    /// Set once what was said between the invite and the join has been read.
    pub settled_at: Option<Timestamp>,
    /// The inviter, if the invite said that this is a direct chat.
    pub direct_with: Option<UserId>,
    pub counted_at: Option<Timestamp>,
    /// Since when it has had a third member.
    pub crowded_at: Option<Timestamp>,
}

impl RoomGhost {
    pub fn is_direct_chat(&self) -> bool {
        self.direct_with.is_some() && self.crowded_at.is_none()
    }

    /// Anyone can call an invite direct, so that proves nothing until the members have been counted.
    pub fn is_uncounted(&self) -> bool {
        self.is_direct_chat() && self.counted_at.is_none()
    }
}
