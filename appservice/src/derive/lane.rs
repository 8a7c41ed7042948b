//! One run over one room's due envelopes.

use std::{sync::Arc, time::Duration};

use sotto_common::{
    fail_point,
    trace::{self, Parent},
};
use tokio::time::Instant;

use super::Woken;
use crate::{
    clock,
    context::{Context, Setback},
    ledger::{Concern, Origin, RoomGhost, Standing},
    model::{
        Private, RoomId, Timestamp, UserId,
        command::Command,
        envelope::{self, Attempt, Envelope, EnvelopeEnd, Holds, Next, Opened, WATCH_FOR},
        event::Body,
    },
    sidecar::{Look, MAX_EVENTS_PER_OPEN, Plaintext, Purpose, Sidecar, Unopened},
};

/// While earlier events are dealt with, a sender may lose a device.
const VERDICT_LASTS: Duration = Duration::from_secs(1);

pub struct Lane {
    context: Arc<Context>,
    pub room: RoomId,
    /// The ghost that was last addressed here, or else last held a key.
    pub opener: Option<UserId>,
}

/// An envelope on its way through a run. It has its ciphertext, unless it has already failed.
struct Item {
    envelope: Envelope,
    ciphertext: Private<String>,
    found: Result<Found, Next>,
}

struct Found {
    body: Body,
    message_index: u32,
    opener: UserId,
    authorised_at: Option<Instant>,
}

impl Found {
    fn authorises(&self, ghost: &UserId) -> bool {
        self.opener == *ghost && self.authorised_at.is_some_and(|at| at.elapsed() < VERDICT_LASTS)
    }

    fn is_cancel(&self) -> bool {
        match &self.body {
            Body::Message(message) => Command::of(message) == Some(Command::Cancel),
            body => matches!(body, Body::Cancel(_)),
        }
    }
}

impl Item {
    fn is_unopened(&self) -> bool {
        matches!(self.found, Err(Next::AwaitKey | Next::AwaitRepair))
    }
}

impl Lane {
    pub fn new(context: Arc<Context>, room: RoomId, opener: Option<UserId>) -> Self {
        Self { context, room, opener }
    }

    /// Returns when the room is due again. After a setback nothing later has been committed, so order holds.
    pub async fn run(&mut self, woken: &Woken) -> Result<Option<Timestamp>, Setback> {
        let context = self.context.clone();
        let ledger = &context.ledger;
        match woken {
            Woken::Sessions(sessions) if sessions.is_empty() => {}
            Woken::Sessions(sessions) => ledger.wake_envelopes(&self.room, Some(sessions), clock::now()).await?,
            Woken::All => ledger.wake_envelopes(&self.room, None, clock::now()).await?,
        }
        let waiting = ledger.envelopes(&self.room).await?;
        let began = clock::now();
        let (batch, others_due) = envelope::due(waiting, MAX_EVENTS_PER_OPEN, began);
        if batch.is_empty() {
            return Ok(others_due);
        }
        let mut ghosts = ledger.ghosts_in(&self.room).await?;
        ghosts.sort_by_key(|ghost| Some(&ghost.ghost_mxid) != self.opener.as_ref());
        let mut items = Vec::with_capacity(batch.len());
        for envelope in batch {
            let (ciphertext, found) = match self.ciphertext(&envelope, &ghosts).await? {
                Ok(ciphertext) => (ciphertext, Next::AwaitKey),
                Err(end) => (Private::default(), Next::End(end)),
            };
            items.push(Item { envelope, ciphertext, found: Err(found) });
        }
        self.find_plaintexts(&mut items, &ghosts, began).await?;

        let (mut holds, mut attempts, mut all_ended) = (Holds::default(), Vec::new(), true);
        // A prompt shares its commit with a cancel that was opened with it, so that it is never called.
        let last_cancel = items.iter().rposition(|item| item.found.as_ref().is_ok_and(Found::is_cancel));
        for (place, item) in items.into_iter().enumerate() {
            // A cancel does not wait behind the prompt that it is for.
            if !item.found.as_ref().is_ok_and(Found::is_cancel) && holds.due_at(&item.envelope) > began {
                continue;
            }
            let attempt = self.attempt(item, &ghosts, began).await?;
            if !matches!(attempt.next, Next::End(_)) {
                holds.still_waiting(&attempt.envelope);
                all_ended = false;
            }
            // Small talk shares a commit. A request waits for nothing, and may change how the next is read.
            let is_request = attempt.opened.as_ref().is_some_and(|opened| opened.request.is_some());
            if is_request {
                fail_point("decrypted_pre_derivation").await;
            }
            attempts.push(attempt);
            if is_request && Some(place) >= last_cancel {
                ledger.derive(&std::mem::take(&mut attempts), clock::now()).await?;
            }
        }
        if !attempts.is_empty() {
            ledger.derive(&attempts, clock::now()).await?;
        }
        Ok(if all_ended && others_due.is_none() { None } else { Some(began) })
    }

    async fn ciphertext(
        &self,
        envelope: &Envelope,
        ghosts: &[RoomGhost],
    ) -> Result<Result<Private<String>, EnvelopeEnd>, Setback> {
        let Context { ledger, homeserver, sidecar, config, .. } = &*self.context;
        if sidecar.is_none() {
            return Ok(Err(EnvelopeEnd::NoSidecar));
        } else if ghosts.is_empty() {
            return Ok(Err(EnvelopeEnd::NoGhostInRoom));
        } else if envelope.deadline + config.limits.retention < clock::now() {
            return Ok(Err(EnvelopeEnd::TooOld));
        } else if let Some(pushed) = ledger.pushed_ciphertext(&envelope.matrix_event_id) {
            return Ok(Ok(pushed));
        } else if sidecar.as_ref().is_some_and(Sidecar::is_away) {
            // The homeserver would be asked for each event at each try, for nothing.
            return Err(Setback::waiting_for("the sidecar"));
        }
        for ghost in ghosts.iter().filter(|ghost| ghost.state == Standing::Joined) {
            let event = match homeserver.room(&self.room, &ghost.ghost_mxid).event(&envelope.matrix_event_id).await {
                Err(error) if error.is_final() => None,
                fetched => fetched?,
            };
            match event.filter(|event| event.fingerprint == envelope.intake_fingerprint).map(|event| event.body) {
                Some(Body::Encrypted(Some(sealed))) if sealed.session_hash == envelope.session_hash => {
                    return Ok(Ok(sealed.json));
                }
                Some(Body::Inert) => return Ok(Err(EnvelopeEnd::Cancelled)),
                _ => {}
            }
        }
        if ghosts.iter().all(|ghost| ghost.state == Standing::Invited) {
            return Err(Setback::waiting_for("a ghost to join"));
        }
        Ok(Err(EnvelopeEnd::EventGone))
    }

    /// Opens each item with the first ghost that can. Usually that is one call for all of them.
    async fn find_plaintexts(
        &mut self,
        items: &mut [Item],
        ghosts: &[RoomGhost],
        began: Timestamp,
    ) -> Result<(), Setback> {
        for RoomGhost { ghost_mxid: ghost, .. } in ghosts {
            for is_last_look in [false, true] {
                let is_wanted =
                    |item: &&mut Item| item.is_unopened() && (item.envelope.deadline <= began) == is_last_look;
                let wanted: Vec<_> = items.iter_mut().filter(is_wanted).collect();
                let looks = wanted.iter().map(|item| look(&item.envelope, ghosts, began));
                let Some(look) = looks.max_by_key(|look| look.synced_since) else { continue };
                let ciphertexts: Vec<_> = wanted.iter().map(|item| &item.ciphertext).collect();
                let peek = self.open(ghost, &ciphertexts, look);
                let openings = trace::span("peek", Parent::Event(look.trigger.map(|event| &**event)), peek).await?;
                for (item, opening) in wanted.into_iter().zip(openings) {
                    if opening.is_ok() {
                        self.opener = Some(ghost.clone());
                    }
                    // A ghost that could not look may hold the key, whatever the others lack.
                    if !matches!(opening, Err(Next::AwaitKey)) {
                        item.found = opening;
                    }
                }
            }
        }
        Ok(())
    }

    /// Plaintext that addresses no agent goes no further than this.
    async fn attempt(
        &mut self,
        Item { envelope, ciphertext, found }: Item,
        ghosts: &[RoomGhost],
        began: Timestamp,
    ) -> Result<Attempt, Setback> {
        let (opened, next) = match found {
            Err(next) => (None, next),
            Ok(found) => match self.context.ledger.concern(&Origin::of(&envelope), &found.body, ghosts, began).await? {
                Concern::Nobody => {
                    (Some(Opened { message_index: found.message_index, request: None }), Next::End(EnvelopeEnd::Opened))
                }
                concern => {
                    let targets =
                        if let Concern::Ghosts(targets) = concern { targets } else { vec![found.opener.clone()] };
                    let authenticate = self.authenticate(&ciphertext, found, targets, look(&envelope, ghosts, began));
                    trace::span("derive", Parent::Event(Some(&envelope.matrix_event_id)), authenticate).await?
                }
            },
        };
        let has_expired = next == Next::AwaitKey && envelope.deadline <= began;
        let next = if has_expired { Next::End(EnvelopeEnd::KeyNeverArrived) } else { next };
        Ok(Attempt { envelope, opened, next })
    }

    /// Each target opens the event for itself, against the sender's current devices.
    async fn authenticate(
        &mut self,
        ciphertext: &Private<String>,
        peeked: Found,
        targets: Vec<UserId>,
        look: Look<'_>,
    ) -> Result<(Option<Opened>, Next), Setback> {
        let (mut admitted, mut opened, mut next) = (Vec::new(), None, Next::End(EnvelopeEnd::Opened));
        let mut peeked = Some(peeked);
        for ghost in targets {
            let opening = match peeked.take_if(|peeked| peeked.authorises(&ghost)) {
                Some(peeked) => Some(Ok(peeked)),
                None => self.open(&ghost, &[ciphertext], Look { purpose: Purpose::Authorise, ..look }).await?.pop(),
            };
            match opening {
                Some(Ok(plaintext)) => {
                    (opened, self.opener) = (Some(plaintext), Some(ghost.clone()));
                    admitted.push(ghost);
                }
                // Waiting outranks a refusal, and a wait that cannot expire outranks one that can.
                Some(Err(other)) if matches!(next, Next::End(_)) || other == Next::AwaitRepair => next = other,
                _ => {}
            }
        }
        let request = |Found { body, message_index, .. }| Opened { message_index, request: Some((body, admitted)) };
        Ok((opened.map(request), next))
    }

    async fn open(
        &self,
        ghost: &UserId,
        events: &[&Private<String>],
        look: Look<'_>,
    ) -> Result<Vec<Result<Found, Next>>, Setback> {
        let sidecar: &Sidecar = self.context.sidecar.as_ref().ok_or_else(|| Setback::waiting_for("a sidecar"))?;
        let found = |plaintext: Plaintext| Found {
            body: Body::read(&plaintext.event_type, &plaintext.content.0),
            message_index: plaintext.message_index,
            opener: ghost.clone(),
            authorised_at: plaintext.is_authorised.then(Instant::now),
        };
        match sidecar.open(ghost, &self.room, events, look).await {
            Err(error) if error.ghost_is_stopped() => Ok(events.iter().map(|_| Err(Next::AwaitRepair)).collect()),
            openings => Ok(openings?.into_iter().map(|opening| opening.map(found).map_err(next_after)).collect()),
        }
    }
}

/// Past the deadline, only a sync that began after it can show that the key never came.
fn look<'a>(envelope: &'a Envelope, ghosts: &'a [RoomGhost], began: Timestamp) -> Look<'a> {
    let (since, watch_for) = match envelope.deadline <= began {
        true => (envelope.deadline, Duration::ZERO),
        false => (envelope.received_at, WATCH_FOR),
    };
    let (trigger, settings_version) = (&envelope.matrix_event_id, ghosts.first().map(|ghost| &*ghost.settings_version));
    Look { trigger: Some(trigger), synced_since: since, purpose: Purpose::Peek, watch_for, settings_version }
}

fn next_after(unopened: Unopened) -> Next {
    match unopened {
        Unopened::KeyMissing => Next::AwaitKey,
        Unopened::SenderUnreachable => Next::AwaitRepair,
        Unopened::SenderMismatch => Next::End(EnvelopeEnd::SenderMismatch),
        Unopened::UntrustedDevice => Next::End(EnvelopeEnd::UntrustedDevice),
        Unopened::RestoredKey => Next::End(EnvelopeEnd::RestoredKey),
        Unopened::UnknownDevice => Next::End(EnvelopeEnd::UnknownDevice),
        Unopened::Undecryptable | Unopened::Unspecified => Next::End(EnvelopeEnd::Undecryptable),
    }
}
