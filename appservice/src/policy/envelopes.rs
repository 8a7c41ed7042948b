//! Decides whether an encrypted event gets an envelope, how an attempt ends it, and what its room is told of a loss.

use std::collections::HashMap;

use super::{
    Rules,
    admission::{FreeSlots, Full},
    notices::{self, Purpose},
};
use crate::model::{
    EventId, Timestamp, UserId,
    audit::Record,
    catalogue,
    effect::Effect,
    envelope::{Envelope, EnvelopeEnd, Episode, Next},
    event::{Ciphertext, Event, Origin},
    limits::{Buckets, Limits},
    outgoing::Kind,
    replay::SeenIndexes,
    room::RoomFacts,
};

/// Why the event's envelope ends at intake, if it does.
pub fn refuse(
    event: &Event,
    ciphertext: Option<&Ciphertext>,
    free: FreeSlots,
    rules: &Rules,
    now: Timestamp,
) -> Option<EnvelopeEnd> {
    if !rules.has_sidecar {
        Some(EnvelopeEnd::NoSidecar)
    } else if ciphertext.is_none() {
        Some(EnvelopeEnd::UnsupportedEncryption)
    } else if event.sent_at + rules.limits.retention < now {
        Some(EnvelopeEnd::TooOld)
    } else {
        free.full().map(|full| match full {
            Full::Room => EnvelopeEnd::RoomCapacity,
            Full::Global => EnvelopeEnd::GlobalCapacity,
        })
    }
}

/// What one attempt at an envelope found.
#[derive(Debug)]
pub struct Finding {
    pub envelope: Envelope,
    /// Set if it was decrypted, unless every ghost refused its sender.
    pub message_index: Option<u32>,
    pub next: Next,
}

/// What a room's derivations depend on. Each verdict updates it for the next.
#[derive(Default)]
pub struct EnvelopeFacts {
    /// The attempted envelopes that are still live. Another replica or a cancel may have ended some.
    pub live: Vec<Envelope>,
    /// By the hash of the session.
    pub seen: HashMap<String, SeenIndexes>,
    /// How many envelopes each sender has waiting after a first attempt.
    pub waiting: HashMap<UserId, i64>,
}

/// What becomes of the envelope, or `None` if it has ended already. `is_request` says that it would start something.
pub fn verdict(
    Finding { envelope, message_index, next }: &Finding,
    is_request: bool,
    facts: &mut EnvelopeFacts,
    limits: &Limits,
    now: Timestamp,
) -> Option<Next> {
    let is_repeat =
        message_index.is_some_and(|index| !facts.seen.entry(envelope.session_hash.clone()).or_default().record(index));
    let stored = facts.live.iter().find(|live| live.matrix_event_id == envelope.matrix_event_id)?;
    let waiting = facts.waiting.entry(envelope.sender_mxid.clone()).or_default();
    let is_first_attempt = stored.attempts == 0;
    let has_no_share_left = is_first_attempt && *waiting >= limits.keyless_share().into();
    Some(match next {
        _ if is_repeat && is_request && stored.index_recorded_at.is_none() => Next::End(EnvelopeEnd::Replay),
        Next::End(_) => *next,
        // By now it could only be stale, whatever is repaired.
        Next::AwaitRepair if envelope.deadline + limits.max_prompt_age < now => Next::End(EnvelopeEnd::TooOld),
        Next::AwaitRepair if has_no_share_left => Next::End(EnvelopeEnd::RoomCapacity),
        Next::AwaitKey if has_no_share_left => Next::End(EnvelopeEnd::SenderKeylessShare),
        Next::AwaitRepair | Next::AwaitKey => {
            *waiting += i64::from(is_first_attempt);
            *next
        }
    })
}

/// An envelope that expired or was denied.
pub struct Loss {
    pub origin: Origin,
    pub end: EnvelopeEnd,
    /// Set if it was decrypted, and found to address an agent.
    pub mention: Option<ReadMention>,
    /// Its sender has been told that their client withholds the key, so the room needs no notice.
    pub is_withheld: bool,
}

#[derive(Clone)]
pub struct ReadMention {
    pub thread: Option<EventId>,
}

/// Each is audited. A mention that was read gets a reply. Of the others, the first of each episode gets a notice.
pub fn report(
    losses: &[Loss],
    room: &RoomFacts,
    mut episodes: Vec<Episode>,
    buckets: &mut Buckets,
    rules: &Rules,
    now: Timestamp,
) -> Vec<Effect> {
    let mut effects = Vec::from_iter(losses.iter().map(|Loss { origin, end, .. }| {
        Effect::Audit(Record::EncryptedIntake {
            room_id: origin.room.clone(),
            matrix_event_id: origin.event.clone(),
            outcome: end.state(),
            terminal_reason: end.into(),
        })
    }));
    let Some(ghost) = room.spokesman() else { return effects };
    if losses.iter().any(|loss| loss.end == EnvelopeEnd::NoSidecar) {
        effects.extend(notices::refuse_room(room));
        return effects;
    }
    episodes.retain(|episode| episode.is_open(now));
    for Loss { origin, end, mention, is_withheld } in losses {
        let is_refused_sender = matches!(
            end.cause(),
            EnvelopeEnd::UnknownDevice | EnvelopeEnd::UntrustedDevice | EnvelopeEnd::RestoredKey | EnvelopeEnd::Replay
        );
        // The episode is claimed first, so one whose notice finds no capacity stays silent.
        let open = episodes.iter_mut().find(|episode| episode.cause == end.cause());
        let is_new = open.map(|episode| episode.last_at = now).is_none();
        episodes.extend(is_new.then_some(Episode { cause: end.cause(), began_at: now, last_at: now }));
        let mut may_tell = |purpose| notices::may_tell(origin, purpose, room, buckets, rules, now);
        if let Some(ReadMention { thread }) = mention.as_ref().filter(|_| is_refused_sender) {
            let reply = notices::reply(&origin.mention(ghost, thread.as_ref()), catalogue::mention_refused(*end));
            let sign = (*end == EnvelopeEnd::UntrustedDevice).then(|| notices::ask_to_verify(origin, ghost));
            if may_tell(Purpose::Refusal) {
                effects.extend([reply].into_iter().chain(sign).map(Effect::from));
            }
        } else if is_new && !is_withheld && may_tell(Purpose::Episode) {
            let text = catalogue::envelopes_lost(*end);
            effects.push(notices::announce(&room.id, ghost, Kind::Notice, &origin.event, &text));
        }
    }
    episodes.retain(|episode| episode.last_at == now);
    effects.extend(episodes.into_iter().map(|episode| Effect::SaveEpisode(room.id.clone(), episode)));
    effects
}

#[cfg(test)]
mod tests {
    use super::{EnvelopeEnd::*, *};
    use crate::policy::fixtures::*;

    #[test]
    fn each_cause_has_its_own_episode_and_each_read_mention_its_own_reply() {
        let keyless = Episode { cause: KeyNeverArrived, began_at: NOW, last_at: NOW };
        for (ends, is_read, expected) in [
            (&[KeyNeverArrived, SenderKeylessShare][..], false, &[][..]),
            (&[Undecryptable, KeyNeverArrived, Undecryptable], false, &["could not be decrypted"]),
            (&[UntrustedDevice, UntrustedDevice], true, &["have not verified", "have not verified"]),
        ] {
            let mention = || is_read.then_some(ReadMention { thread: None });
            let losses = Vec::from_iter(ends.iter().map(|end| Loss {
                origin: origin(ASKER),
                is_withheld: false,
                end: *end,
                mention: mention(),
            }));
            let said = said(&report(&losses, &room(&[A]), vec![keyless], &mut Buckets::default(), &rules(), NOW));
            assert_eq!(said.len(), expected.len(), "{ends:?}");
            assert!(said.iter().zip(expected).all(|(said, expected)| said.contains(expected)), "{said:?}");
        }
    }
}
