//! Admits a prompt.

use sotto_common::sql::IntoQuery;

use super::Request;
use crate::{
    ledger::{ContentKey, Query, Transaction, capacity, events, jobs, rooms},
    model::{Timestamp, UserId, event::Origin},
    policy::{
        Rules,
        admission::{Admission, FreeSlots, PromptFacts, Subject, job_buckets},
        notices, reading,
        routing::{Addressed, Asked, Routed},
    },
    retry::RetryReason,
};

pub async fn admit(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    request: &Request,
    asked: &Asked,
    targets: &[(UserId, Addressed)],
    start_at: Timestamp,
) -> Result<(), RetryReason> {
    let (Routed { origin, relation, .. }, now) = (request.routed(), transaction.now);
    let original = match &relation.replaces {
        Some(original) => transaction.read(events::tombstone(&origin.room, original)).await?,
        None => None,
    };
    let Some(subject) = Subject::of(origin, relation, original) else { return Ok(()) };
    let counts = |(ghost, how): &&(UserId, Addressed)| request.counts_for(ghost) || *how == Addressed::WhileAbsent;
    let targets = Vec::from_iter(targets.iter().filter(counts).cloned());

    let buckets = job_buckets(origin, &rules.limits).map(|bucket| bucket.name);
    let buckets = capacity::buckets(buckets.into_iter().chain(notices::bucket_names(origin)));
    let read = (rooms::facts(&origin.room), facts(transaction.key(), origin, &subject, asked, &targets, now), buckets);
    let (room, facts, levels) = transaction.read(read).await?;
    transaction.buckets.learn(levels);

    let admission = Admission {
        origin,
        subject: &subject,
        room: &room,
        facts: &facts,
        free: FreeSlots::new(&room, capacity::used_in_all(transaction), &rules.limits),
        buckets: &mut transaction.buckets,
        rules,
        start_at,
        now,
    };
    let effects = admission.decide(asked, &targets)?;
    transaction.apply(reading::owed_welcome(&room, rules, now));
    transaction.apply(effects);
    Ok(())
}

fn facts(
    key: &ContentKey,
    origin: &Origin,
    subject: &Subject,
    asked: &Asked,
    targets: &[(UserId, Addressed)],
    now: Timestamp,
) -> Query<PromptFacts> {
    let conversations = Vec::from_iter(targets.iter().map(|(ghost, _)| subject.mention(origin, ghost).conversation()));
    let closed_question =
        subject.quotes.as_ref().map_or(Query::ready(None), |event| jobs::closed_question(&origin.room, event));
    let open_jobs = match asked.is_in_direct_chat {
        true => jobs::open_of(key, &origin.room, &origin.sender),
        false => jobs::awaiting_input_from(key, &origin.room, &origin.sender),
    };
    let reads = (
        events::arrival(&origin.event),
        jobs::ghosts_handling(&subject.event),
        (open_jobs, closed_question).into_query(),
        jobs::conversations(&conversations),
        capacity::budgets(origin, now),
    );
    reads.into_query().map(|(arrival, handled_by, (open_jobs, closed_question_of), conversations, budgets)| {
        PromptFacts { arrival, handled_by, open_jobs, closed_question_of, conversations, budgets }
    })
}
