//! One run over one room's due envelopes: each is decrypted, routed, authenticated if it matters, and committed.

use std::{sync::Arc, time::Duration};

use sotto_common::{
    fail_point,
    trace::{self, Parent},
};

use super::{
    Derivation, Woken,
    commit::{Attempt, Start, commit},
};
use crate::{
    admission::{self, Request},
    clock,
    intake::rooms::review_reading,
    ledger::{envelopes, rooms},
    model::{
        Private, RoomId, Timestamp, UserId,
        command::Command,
        envelope::{self, Envelope, EnvelopeEnd, Holds, Next, WATCH_FOR},
        event::{Antecedent, Body},
        message::Relation,
        room::{MembershipState, RoomFacts, RoomGhost},
    },
    policy::{
        envelopes::{Finding, ReadMention},
        reading,
        routing::{self, Routed, RoutingFacts},
    },
    retry::RetryReason,
    sidecar::{MAX_EVENTS_PER_PEEK, OpenOptions, Plaintext, Sidecar, Unopened},
};

/// How long jobs wait for a cancel that was decrypted with them, if the run fails before it has been committed.
const HOLD_FOR_A_CANCEL: Duration = Duration::from_secs(10);
/// The count of a direct chat's members wakes its room. This is only the backstop.
const AWAIT_MEMBER_COUNT: Duration = Duration::from_secs(1);

pub struct RoomWorker {
    stage: Arc<Derivation>,
    pub room: RoomId,
    /// The ghost that was last addressed here, or else last held a key.
    pub opener: Option<UserId>,
}

/// An envelope on its way through a run. It has its ciphertext, unless it has already failed.
struct Item {
    envelope: Envelope,
    ciphertext: Private<String>,
    peeked: Result<Peeked, Next>,
    is_withheld: bool,
}

/// Nothing vouches for its sender.
struct Peeked {
    plaintext: Plaintext,
    body: Body,
    opener: UserId,
}

impl Item {
    fn is_unopened(&self) -> bool {
        matches!(self.peeked, Err(Next::AwaitKey | Next::AwaitRepair))
    }

    fn is_cancel(&self) -> bool {
        self.peeked.as_ref().is_ok_and(|peeked| match &peeked.body {
            Body::Message(message) => matches!(Command::of(message, |_| true), Some((Command::Cancel, _))),
            body => matches!(body, Body::Cancel(_)),
        })
    }
}

impl RoomWorker {
    pub fn new(stage: Arc<Derivation>, room: RoomId, opener: Option<UserId>) -> Self {
        Self { stage, room, opener }
    }

    /// Returns when the room is due again. After a failure nothing later has been committed, so order holds.
    pub async fn run(&mut self, woken: &Woken) -> Result<Option<Timestamp>, RetryReason> {
        self.apply_wakes(woken).await?;
        let (waiting, room) =
            self.stage.ledger.read((envelopes::live_in(&self.room), rooms::facts(&self.room))).await?;
        let began = clock::now();
        let (batch, others_due) = envelope::due(waiting, MAX_EVENTS_PER_PEEK, began);
        if batch.is_empty() {
            return Ok(others_due);
        } else if matches!(&room.ghosts[..], [only] if only.is_uncounted()) {
            return Ok(Some(began + AWAIT_MEMBER_COUNT));
        }
        review_reading(&self.stage.ledger, &self.stage.rules, &room, began).await?;
        let readers = reading::readers(&room, &self.stage.rules);
        let mut items = Vec::with_capacity(batch.len());
        for envelope in batch {
            let (ciphertext, next) = match self.ciphertext(&envelope, &room, &readers).await? {
                Ok(ciphertext) => (ciphertext, Next::AwaitKey),
                Err(end) => (Private::default(), Next::End(end)),
            };
            items.push(Item { envelope, ciphertext, peeked: Err(next), is_withheld: false });
        }
        self.peek(&mut items, &readers, began).await?;
        let have_all_ended = self.derive(items, &room, began).await?;
        Ok(if have_all_ended && others_due.is_none() { None } else { Some(began) })
    }

    async fn apply_wakes(&self, woken: &Woken) -> Result<(), RetryReason> {
        let sessions = match woken {
            Woken::Sessions(sessions) if sessions.is_empty() => return Ok(()),
            Woken::Sessions(sessions) => Some(sessions),
            Woken::All => None,
        };
        let mut transaction = self.stage.ledger.begin(&[&self.room], clock::now()).await?;
        envelopes::wake(&mut transaction, &self.room, sessions);
        Ok(transaction.commit().await?)
    }

    /// Small talk shares a commit. A request is committed at once, since it may change how the next is routed.
    async fn derive(&mut self, items: Vec<Item>, room: &RoomFacts, began: Timestamp) -> Result<bool, RetryReason> {
        let last_cancel = items.iter().rposition(Item::is_cancel);
        let (mut holds, mut attempts) = (Holds::default(), Vec::new());
        let (mut have_all_ended, mut has_held_jobs) = (true, false);
        for (place, item) in items.into_iter().enumerate() {
            // A cancel does not wait behind the prompt that it is for.
            if !item.is_cancel() && holds.due_at(&item.envelope) > began {
                continue;
            }
            let attempt = self.attempt(item, room, began).await?;
            if !matches!(attempt.finding.next, Next::End(_)) {
                holds.still_waiting(&attempt.finding.envelope);
                have_all_ended = false;
            }
            let is_request = attempt.request.is_some();
            attempts.push(attempt);
            if is_request {
                fail_point("decrypted_pre_derivation").await;
                let is_held = Some(place) < last_cancel;
                let start = if is_held { Start::Held { until: clock::now() + HOLD_FOR_A_CANCEL } } else { Start::Now };
                has_held_jobs |= is_held;
                self.commit(std::mem::take(&mut attempts), start).await?;
            }
        }
        if has_held_jobs || !attempts.is_empty() {
            self.commit(attempts, if has_held_jobs { Start::WithTheHeld } else { Start::Now }).await?;
        }
        Ok(have_all_ended)
    }

    async fn commit(&self, attempts: Vec<Attempt>, start: Start) -> Result<(), RetryReason> {
        let Derivation { ledger, rules, ciphertexts, .. } = &*self.stage;
        attempts.iter().for_each(|attempt| ciphertexts.forget(&attempt.finding.envelope.matrix_event_id));
        commit(ledger, rules, &self.room, attempts, start, clock::now()).await
    }

    /// As it was pushed, or else as the homeserver has it now.
    async fn ciphertext(
        &self,
        envelope: &Envelope,
        room: &RoomFacts,
        readers: &[RoomGhost],
    ) -> Result<Result<Private<String>, EnvelopeEnd>, RetryReason> {
        let Derivation { homeserver, sidecar, rules, ciphertexts, .. } = &*self.stage;
        if sidecar.is_none() {
            return Ok(Err(EnvelopeEnd::NoSidecar));
        } else if room.ghosts.is_empty() {
            return Ok(Err(EnvelopeEnd::NoGhostInRoom));
        } else if readers.is_empty() {
            return Ok(Err(EnvelopeEnd::NoAgentInRoom));
        } else if envelope.deadline + rules.limits.retention < clock::now() {
            return Ok(Err(EnvelopeEnd::TooOld));
        } else if let Some(pushed) = ciphertexts.get(&envelope.matrix_event_id) {
            return Ok(Ok(pushed));
        } else if sidecar.as_ref().is_some_and(Sidecar::is_away) {
            // The homeserver would be asked for each event at each try, for nothing.
            return Err(RetryReason::waiting_for("the sidecar"));
        }
        for ghost in readers.iter().filter(|ghost| ghost.state == MembershipState::Joined) {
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
        if readers.iter().all(|ghost| ghost.state == MembershipState::Invited) {
            return Err(RetryReason::waiting_for("a ghost to join"));
        }
        Ok(Err(EnvelopeEnd::EventGone))
    }

    /// Decrypts each item with the first ghost that can. Usually that is one call for all of them.
    async fn peek(&mut self, items: &mut [Item], readers: &[RoomGhost], began: Timestamp) -> Result<(), RetryReason> {
        let mut ghosts = Vec::from_iter(readers.iter().map(|ghost| &ghost.ghost_mxid));
        ghosts.sort_by_key(|ghost| Some(*ghost) != self.opener.as_ref());
        for (ghost, is_overdue) in ghosts.into_iter().flat_map(|ghost| [(ghost, false), (ghost, true)]) {
            let is_wanted = |item: &&mut Item| item.is_unopened() && (item.envelope.deadline <= began) == is_overdue;
            let wanted = Vec::from_iter(items.iter_mut().filter(is_wanted));
            let options = wanted.iter().map(|item| open_options(&item.envelope, began));
            let Some(options) = options.max_by_key(|options| options.synced_since) else { continue };
            let ciphertexts = Vec::from_iter(wanted.iter().map(|item| &item.ciphertext));
            let peek = self.sidecar()?.peek(ghost, &self.room, &ciphertexts, options);
            let openings = match trace::span("peek", Parent::Event(Some(options.trigger)), peek).await {
                Err(error) if error.ghost_is_stopped() => {
                    wanted.into_iter().for_each(|item| item.peeked = Err(Next::AwaitRepair));
                    continue;
                }
                openings => openings?,
            };
            for (item, opening) in wanted.into_iter().zip(openings) {
                item.is_withheld |= matches!(opening, Err(Unopened::KeyWithheld));
                match opening.map_err(next_after) {
                    Ok(plaintext) => {
                        let body = Body::read(&plaintext.event_type, &plaintext.content.0);
                        item.peeked = Ok(Peeked { plaintext, body, opener: ghost.clone() });
                        self.opener = Some(ghost.clone());
                    }
                    // A ghost that could not look may hold the key, whatever the others lack.
                    Err(Next::AwaitKey) => {}
                    Err(next) => item.peeked = Err(next),
                }
            }
        }
        Ok(())
    }

    async fn attempt(&mut self, item: Item, room: &RoomFacts, began: Timestamp) -> Result<Attempt, RetryReason> {
        let Item { envelope, ciphertext, peeked, is_withheld } = item;
        let unrequested = |envelope, message_index, next| Attempt {
            finding: Finding { envelope, message_index, next },
            mention: None,
            request: None,
            is_withheld: is_withheld && next == Next::AwaitKey,
        };
        let mut attempt = match peeked {
            Err(next) => unrequested(envelope, None, next),
            Ok(peeked) => {
                let origin = envelope.origin();
                let ledger = &self.stage.ledger;
                let mut facts = ledger.read(admission::routing_facts(&ledger.key, &origin, &peeked.body, room)).await?;
                self.look_up_forgotten(&peeked, room, &mut facts).await;
                match routing::route(origin, &peeked.body, room, &facts, &self.stage.rules) {
                    None => unrequested(envelope, Some(peeked.plaintext.message_index), Next::End(EnvelopeEnd::Opened)),
                    Some(routed) => {
                        let event = envelope.matrix_event_id.clone();
                        let authenticate = self.authenticate(envelope, &ciphertext, peeked, routed, began);
                        trace::span("derive", Parent::Event(Some(&event)), authenticate).await?
                    }
                }
            }
        };
        if attempt.finding.next == Next::AwaitKey && attempt.finding.envelope.deadline <= began {
            attempt.finding.next = Next::End(EnvelopeEnd::KeyNeverArrived);
        }
        Ok(attempt)
    }

    /// The ledger forgets events after `retention`, but a reply to an older answer still asks its ghost.
    async fn look_up_forgotten(
        &self,
        Peeked { body, opener, .. }: &Peeked,
        room: &RoomFacts,
        facts: &mut RoutingFacts,
    ) {
        let Body::Message(message) = body else { return };
        let Relation { thread, replies_to, .. } = &message.relation;
        let is_new_thread = facts.thread.is_empty() && !message.mentions_a_ghost_in(room);
        for (event, known) in
            [(replies_to.as_ref(), &mut facts.replied_to), (thread.as_ref().filter(|_| is_new_thread), &mut facts.root)]
        {
            if let Some(event) = event.filter(|_| known.is_empty()) {
                // Anyone can name an event that the homeserver fails on, so that must not hold up the room.
                let found = self.stage.homeserver.room(&self.room, opener).event(event).await.ok().flatten();
                known.extend(found.map(|event| Antecedent { sender_mxid: event.sender, ghost_mxid: None }));
            }
        }
    }

    /// Each addressed ghost decrypts the event for itself, and checks it against the sender's current devices.
    async fn authenticate(
        &mut self,
        envelope: Envelope,
        ciphertext: &Private<String>,
        peeked: Peeked,
        routed: Routed,
        began: Timestamp,
    ) -> Result<Attempt, RetryReason> {
        let ghosts = Some(routed.addressed_ghosts()).filter(|ghosts| !ghosts.is_empty()).unwrap_or(vec![peeked.opener]);
        let (mut proofs, mut next) = (Vec::new(), Next::End(EnvelopeEnd::Opened));
        let mut is_withheld = false;
        for ghost in ghosts {
            let options = open_options(&envelope, began);
            let refusal = match self.sidecar()?.authenticate(&ghost, &self.room, ciphertext, options).await {
                Ok(Ok(proof)) if *proof.plaintext() == peeked.plaintext => {
                    proofs.push(proof);
                    self.opener = Some(ghost);
                    continue;
                }
                Ok(Ok(_)) => Next::End(EnvelopeEnd::Undecryptable),
                Ok(Err(unopened)) => {
                    is_withheld |= unopened == Unopened::KeyWithheld;
                    next_after(unopened)
                }
                Err(error) if error.ghost_is_stopped() => Next::AwaitRepair,
                Err(error) => return Err(error.into()),
            };
            // Waiting outranks a refusal, and a wait that cannot expire outranks one that can.
            if matches!(next, Next::End(_)) || refusal == Next::AwaitRepair {
                next = refusal;
            }
        }
        let message_index = (!proofs.is_empty()).then_some(peeked.plaintext.message_index);
        let is_message = matches!(peeked.body, Body::Message(_));
        Ok(Attempt {
            finding: Finding { envelope, message_index, next },
            mention: is_message.then(|| ReadMention { thread: routed.relation.thread.clone() }),
            request: Request::decrypted(routed, &proofs),
            is_withheld,
        })
    }

    fn sidecar(&self) -> Result<&Sidecar, RetryReason> {
        self.stage.sidecar.as_ref().ok_or_else(|| RetryReason::waiting_for("a sidecar"))
    }
}

/// Past the deadline, only a sync that began after it can show that the key never came.
fn open_options(envelope: &Envelope, began: Timestamp) -> OpenOptions<'_> {
    let trigger = &envelope.matrix_event_id;
    match envelope.deadline <= began {
        true => OpenOptions { trigger, synced_since: envelope.deadline, watch_for: Duration::ZERO },
        false => OpenOptions { trigger, synced_since: envelope.received_at, watch_for: WATCH_FOR },
    }
}

fn next_after(unopened: Unopened) -> Next {
    match unopened {
        Unopened::KeyMissing | Unopened::KeyWithheld => Next::AwaitKey,
        Unopened::SenderUnreachable => Next::AwaitRepair,
        Unopened::SenderMismatch => Next::End(EnvelopeEnd::SenderMismatch),
        Unopened::UntrustedDevice => Next::End(EnvelopeEnd::UntrustedDevice),
        Unopened::RestoredKey => Next::End(EnvelopeEnd::RestoredKey),
        Unopened::UnknownDevice => Next::End(EnvelopeEnd::UnknownDevice),
        Unopened::Undecryptable | Unopened::Unspecified => Next::End(EnvelopeEnd::Undecryptable),
    }
}
