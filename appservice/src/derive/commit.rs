//! The second commit: envelopes end, and a request is admitted.

use std::collections::{HashMap, HashSet};

use crate::{
    admission::{self, Request, losses},
    ledger::{Ledger, capacity, envelopes, jobs},
    model::{
        RoomId, Timestamp,
        effect::Effect,
        envelope::{EnvelopeEnd, Next},
    },
    policy::{
        Rules,
        envelopes::{EnvelopeFacts, Finding, Loss, ReadMention, verdict},
    },
    retry::RetryReason,
};

/// One try at one envelope. Plaintext that addresses no agent does not get this far.
pub struct Attempt {
    pub finding: Finding,
    /// Set if it was decrypted and concerns Sotto, whoever sent it.
    pub mention: Option<ReadMention>,
    /// Set if a ghost has also authenticated it.
    pub request: Option<Request>,
    /// Its sender's client says that the key will not come.
    pub is_withheld: bool,
}

/// When the jobs that a commit admits may start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Now,
    /// A cancel has been decrypted with them, and may be for them.
    Held {
        until: Timestamp,
    },
    /// Those that earlier commits have held start too.
    WithTheHeld,
}

/// Commits one room's attempts. One whose envelope has ended meanwhile changes nothing.
pub async fn commit(
    ledger: &Ledger,
    rules: &Rules,
    room: &RoomId,
    attempts: Vec<Attempt>,
    start: Start,
    now: Timestamp,
) -> Result<(), RetryReason> {
    capacity::refresh_count(ledger).await?;
    let mut transaction = ledger.begin(&[room], now).await?;
    let findings = || attempts.iter().map(|attempt| &attempt.finding);
    let events = Vec::from_iter(findings().map(|finding| &finding.envelope.matrix_event_id));
    let decrypted = findings().filter(|finding| finding.message_index.is_some());
    let sessions = HashSet::from_iter(decrypted.map(|finding| &*finding.envelope.session_hash));
    let some_wait = findings().any(|finding| !matches!(finding.next, Next::End(_)));
    let read = (
        envelopes::live_among(room, &events),
        envelopes::seen_indexes(room, &sessions),
        envelopes::waiting_by_sender(room).only_if(some_wait),
    );
    let (live, seen, waiting) = transaction.read(read).await?;
    let mut facts = EnvelopeFacts { live, seen, waiting };

    let (mut ended, mut postponed) = (Vec::new(), Vec::new());
    let (mut lost, mut requests) = (Vec::new(), Vec::new());
    let mut withheld = HashMap::new();
    for &Attempt { ref finding, ref mention, ref request, is_withheld } in &attempts {
        let envelope = &finding.envelope;
        let Some(next) = verdict(finding, request.is_some(), &mut facts, &rules.limits, now) else { continue };
        requests.extend(request.as_ref().filter(|_| next != Next::End(EnvelopeEnd::Replay)));
        if is_withheld {
            withheld.entry(&envelope.sender_mxid).or_insert(envelope);
        }
        let Next::End(end) = next else {
            postponed.push((envelope, finding.message_index.is_some()));
            continue;
        };
        ended.push((end, envelope.matrix_event_id.clone()));
        lost.extend(end.is_loss().then(|| Loss {
            origin: envelope.origin(),
            end,
            mention: mention.clone(),
            is_withheld,
        }));
    }
    for alike in ended.chunk_by(|one, next| one.0 == next.0) {
        transaction.apply([Effect::EndEnvelopes(alike.iter().map(|(_, event)| event.clone()).collect(), alike[0].0)]);
    }
    envelopes::save_seen_indexes(&mut transaction, room, facts.seen);
    envelopes::postpone(&mut transaction, &postponed);
    losses::report(&mut transaction, rules, &lost).await?;
    for envelope in withheld.into_values() {
        losses::tell_of_withheld_key(&mut transaction, rules, &envelope.origin()).await?;
    }
    for request in requests {
        let start_at = if let Start::Held { until } = start { until } else { now };
        admission::admit(&mut transaction, rules, request, start_at).await?;
    }
    if start == Start::WithTheHeld {
        jobs::start_held(&mut transaction, room);
    }
    Ok(transaction.commit().await?)
}
