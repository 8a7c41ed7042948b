//! An upgraded room refuses further messages, so what its jobs still have to say follows the people to its successor.

use super::Replies;
use crate::{
    homeserver,
    ledger::rooms,
    model::{
        RoomId,
        outbox::Outgoing,
        retries::{Cause, Retries},
    },
    policy::delivery::{self, Upgrade},
    retry::RetryReason,
};

/// About three seconds of backoff, for the push of an upgrade to arrive and invite the ghost.
const MAX_WAITS_FOR_THE_INVITE: u32 = 5;

impl Replies {
    /// The room to try next, for a message that has just been refused for good.
    pub(super) async fn successor_for(
        &self,
        message: &Outgoing,
        reason: &RetryReason,
        retries: &Retries,
    ) -> Result<Option<RoomId>, RetryReason> {
        let is_forbidden = matches!(reason, RetryReason::Homeserver(error) if error.is("M_FORBIDDEN"));
        if !is_forbidden || !delivery::follows_upgrade(message) {
            return Ok(None);
        }
        let successor =
            unless_unreadable(self.homeserver.room(&message.room_id, &message.ghost_mxid).successor().await)?;
        let Some(successor) = successor.flatten().filter(|successor| *successor != message.room_id) else {
            return Ok(None);
        };
        match self.ledger.read(rooms::facts(&successor)).await?.ghost(&message.ghost_mxid) {
            Some(_) => Ok(Some(successor)),
            None if retries.count(Cause::Waiting) < MAX_WAITS_FOR_THE_INVITE => {
                Err(RetryReason::waiting_for("the ghost to follow the room's upgrade"))
            }
            None => Ok(None),
        }
    }

    /// Asked at every attempt, since the successor's members may change between two.
    pub(super) async fn may_be_shown_where_it_is(&self, message: &Outgoing) -> Result<bool, RetryReason> {
        let (Some(old_id), Some(asker)) = (message.moved_from(), &message.asker) else { return Ok(true) };
        let ghost = &message.ghost_mxid;
        let (old, new) = (self.homeserver.room(old_id, ghost), self.homeserver.room(&message.room_id, ghost));
        let read =
            tokio::try_join!(new.predecessor(), old.is_encrypted(), new.is_encrypted(), old.members(), new.members());
        let Some((predecessor, was_encrypted, is_encrypted, old_members, new_members)) = unless_unreadable(read)?
        else {
            return Ok(false);
        };
        let upgrade = Upgrade {
            old: old_id.clone(),
            new: message.room_id.clone(),
            predecessor,
            was_encrypted: was_encrypted || self.ledger.read(rooms::facts(old_id)).await?.encrypted_since.is_some(),
            is_encrypted,
            old_readers: old_members.into_iter().filter(|member| member.has_joined).map(|member| member.user).collect(),
            new_readers: new_members.into_iter().map(|member| member.user).collect(),
        };
        Ok(delivery::may_show_in_successor(&upgrade, ghost, asker, &self.rules))
    }
}

fn unless_unreadable<T>(read: homeserver::Result<T>) -> homeserver::Result<Option<T>> {
    match read {
        Err(error) if error.is_final() || matches!(error, homeserver::Error::Malformed) => Ok(None),
        read => read.map(Some),
    }
}
