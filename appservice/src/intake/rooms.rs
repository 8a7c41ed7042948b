//! Records what changes in a room besides its messages: its members, its settings, and its upgrade.

use std::{collections::HashSet, time::Duration};

use crate::{
    ledger::{Ledger, Transaction, conversations, envelopes, jobs, memberships, outbox, rooms},
    model::{
        EventId, RoomId, Timestamp, UserId,
        event::{Body, Event, Invite, Membership},
        job::JobEnd,
        room::{MAX_DIRECT_CHAT_MEMBERS, MembershipState, RoomFacts},
    },
    policy::{
        Rules,
        memberships::{self as decide, Corrections},
        notices, reading,
    },
    retry::RetryReason,
};

/// Lets a run of departures share one read of the members.
const REVIEW_AFTER: Duration = Duration::from_secs(1);

type Done = Result<(), RetryReason>;

pub(super) async fn apply_state_event(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    event: &Event,
    room: &RoomFacts,
) -> Done {
    match &event.body {
        Body::Membership { user, membership } => {
            change_membership(transaction, rules, event, user, *membership, room).await?
        }
        Body::Upgrade(successor) => {
            let successor = transaction.read(rooms::facts(successor)).await?;
            for (ghost, invite) in decide::after_upgrade(&event.sender, room, &successor, rules) {
                memberships::invite(transaction, &ghost, &invite, MembershipState::Invited);
            }
        }
        Body::EncryptionSettings => {
            rooms::set_settings_version(transaction, &room.id, &event.id);
            set_encrypted(transaction, rules, room);
        }
        Body::VerificationRoom if rules.namespace.contains(&event.sender) => {
            rooms::set_for_verification(transaction, &room.id)
        }
        Body::HistorySettings => rooms::set_settings_version(transaction, &room.id, &event.id),
        Body::PowerLevels => {
            rooms::set_members_version(transaction, &room.id, &event.id);
            transaction.apply(reading::owed_welcome(room, rules, transaction.now));
        }
        _ => {}
    }
    Ok(())
}

async fn change_membership(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    event: &Event,
    user: &UserId,
    membership: Membership,
    room: &RoomFacts,
) -> Done {
    if room.is_for_verification || decide::is_outdated(event.sent_at, room.ghost(user)) {
        return Ok(());
    }
    let is_gone = matches!(membership, Membership::Left | Membership::Removed);
    match (rules.namespace.contains(user), membership) {
        (true, Membership::Invite { is_direct }) => {
            let invite = Invite { room: room.id.clone(), inviter: event.sender.clone(), is_direct };
            memberships::invite(transaction, user, &invite, decide::after_invite(user, &invite, rules));
        }
        (true, Membership::Join) => join(transaction, rules, room, user, event.sent_at),
        (true, _) => leave(transaction, rules, room, user, &event.id).await?,
        (false, Membership::Join) if user.server() != rules.namespace.server => {
            conversations::note_remote_join(transaction, &room.id, user);
        }
        (false, Membership::Left) => conversations::note_departure(transaction, &room.id, user),
        (false, Membership::Removed) => {
            conversations::note_departure(transaction, &room.id, user);
            stop_jobs(transaction, rules, &room.id, user, JobEnd::AskerRemoved, &event.id).await?;
        }
        (false, _) => {}
    }
    rooms::set_members_version(transaction, &room.id, &event.id);
    if is_gone {
        memberships::request_review(transaction, &room.id, transaction.now + REVIEW_AFTER);
    } else {
        memberships::note_arrival(transaction, &room.id, user);
    }
    Ok(())
}

pub(super) fn join(transaction: &mut Transaction, rules: &Rules, room: &RoomFacts, ghost: &UserId, at: Timestamp) {
    memberships::join(transaction, &room.id, ghost, at);
    transaction.apply(reading::welcome(room, ghost, rules, transaction.now));
}

/// `by` names the cancels of its tasks.
async fn leave(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    room: &RoomFacts,
    ghost: &UserId,
    by: &EventId,
) -> Done {
    memberships::delete(transaction, &room.id, ghost);
    outbox::drop_unsent_welcome(transaction, &room.id, ghost);
    if room.ghosts.iter().all(|other| other.ghost_mxid == *ghost || other.state != MembershipState::Joined) {
        rooms::reset(transaction, &room.id);
    }
    stop_jobs(transaction, rules, &room.id, ghost, JobEnd::GhostNotInRoom, by).await
}

async fn stop_jobs(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    room: &RoomId,
    of: &UserId,
    end: JobEnd,
    by: &EventId,
) -> Done {
    let jobs = transaction.read(jobs::open_of(transaction.key(), room, of)).await?;
    transaction.apply(decide::stop_jobs(jobs, end, by, rules, transaction.now)?);
    Ok(())
}

fn set_encrypted(transaction: &mut Transaction, rules: &Rules, room: &RoomFacts) {
    rooms::set_encrypted(transaction, &room.id);
    if !rules.has_sidecar {
        transaction.apply(notices::refuse_room(room));
    }
}

/// For a room that a read, not a push, has shown to be encrypted.
pub async fn note_encrypted(ledger: &Ledger, rules: &Rules, room: &RoomId, now: Timestamp) -> Done {
    let mut transaction = ledger.begin_durable(&[room], now).await?;
    let room = transaction.read(rooms::facts(room)).await?;
    set_encrypted(&mut transaction, rules, &room);
    transaction.commit().await?;
    Ok(())
}

/// Tells the room if its ghosts have stopped or started reading it. It writes nothing if they have not.
pub async fn review_reading(ledger: &Ledger, rules: &Rules, room: &RoomFacts, now: Timestamp) -> Done {
    if reading::review(room, rules, now).is_empty() {
        return Ok(());
    }
    let mut transaction = ledger.begin(&[&room.id], now).await?;
    let room = transaction.read(rooms::facts(&room.id)).await?;
    transaction.apply(reading::review(&room, rules, now));
    Ok(transaction.commit().await?)
}

/// Records how many members and invitees the room had at `read_at`, which says whether a direct chat is one.
pub async fn note_member_count(
    ledger: &Ledger,
    rules: &Rules,
    room: &RoomId,
    members: usize,
    read_at: Timestamp,
) -> Done {
    let mut transaction = ledger.begin(&[room], read_at).await?;
    let is_crowded = members > MAX_DIRECT_CHAT_MEMBERS;
    let facts = transaction.read(rooms::facts(room)).await?;
    for ghost in facts.ghosts.iter().filter(|ghost| is_crowded && ghost.is_uncounted()) {
        let jobs = transaction.read(jobs::open_of(transaction.key(), room, &ghost.ghost_mxid)).await?;
        transaction.apply(decide::drop_direct_prompts(jobs, rules, read_at)?);
    }
    memberships::save_count(&mut transaction, room, is_crowded, read_at);
    envelopes::announce(&mut transaction, room);
    Ok(transaction.commit().await?)
}

/// Repairs what lost pushes have left wrong, from the homeserver's own lists as they were at `read_at`.
pub async fn reconcile(
    ledger: &Ledger,
    rules: &Rules,
    ghost: &UserId,
    joined: &HashSet<RoomId>,
    invites: &[Invite],
    read_at: Timestamp,
) -> Done {
    let known = ledger.read(memberships::of_ghost(ghost)).await?;
    if Corrections::of(&known, joined, invites, read_at).is_empty() {
        return Ok(());
    }
    let mut transaction = ledger.begin_exclusive(read_at).await?;
    let known = transaction.read(memberships::of_ghost(ghost)).await?;
    let corrections = Corrections::of(&known, joined, invites, read_at);
    let changed = Vec::from_iter(corrections.left.iter().chain(&corrections.joined));
    let by = format!("$left-{}", read_at.0).parse().map_err(|_| RetryReason::Impossible("that is no event ID"))?;
    for (id, room) in transaction.read(rooms::facts_of(&changed)).await? {
        if joined.contains(&id) {
            join(&mut transaction, rules, &room, ghost, read_at);
        } else {
            leave(&mut transaction, rules, &room, ghost, &by).await?;
        }
    }
    for invite in &corrections.invites {
        memberships::invite(&mut transaction, ghost, invite, decide::after_invite(ghost, invite, rules));
    }
    transaction.commit().await?;
    Ok(())
}
