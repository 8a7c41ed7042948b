//! Turns a message into jobs, answers, cancels and responses. Clear and decrypted messages both come through here.

pub mod cancels;
mod commands;
pub mod losses;
mod prompts;
mod request;

pub use request::Request;
use sotto_common::sql::IntoQuery;

use crate::{
    ledger::{ContentKey, Query, Transaction, events, jobs},
    model::{
        Timestamp,
        event::{Body, Origin},
        job::JobSnapshot,
        room::RoomFacts,
    },
    policy::{
        Rules,
        routing::{Route, RoutingFacts},
    },
    retry::RetryReason,
};

/// What routing needs to know of the events that the message relates to. For most messages it reads nothing.
pub fn routing_facts(key: &ContentKey, origin: &Origin, body: &Body, room: &RoomFacts) -> Query<RoutingFacts> {
    let relation = match body {
        Body::Cancel(event) => {
            let is_cancellable = cancels::target(key, &origin.room, event).map(|target| target.asker().is_some());
            return is_cancellable.map(|is_cancellable| RoutingFacts { is_cancellable, ..RoutingFacts::default() });
        }
        Body::Message(message) if message.addressed.iter().all(|user| room.ghost(user).is_none()) => &message.relation,
        _ => return Query::ready(RoutingFacts::default()),
    };
    let questions = jobs::awaiting_input_from(key, &origin.room, &origin.sender).only_if(relation.replies_to.is_some());
    let thread = relation.thread.as_ref().map_or(Query::ready(Vec::new()), |root| events::thread_before(origin, root));
    let replies_to = relation.replies_to.clone();
    (questions, thread).into_query().map(move |(questions, thread)| {
        let has_posted = |asking: &JobSnapshot| asking.messages.iter().any(|message| message.event_id == replies_to);
        let asking_ghost = questions.into_iter().find(has_posted).map(|asking| asking.job.mention.ghost_mxid);
        RoutingFacts { asking_ghost, thread, is_cancellable: false }
    })
}

/// The transaction holds the room's lock. A new job that has none ahead of it may start at `start_at`.
pub async fn admit(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    request: &Request,
    start_at: Timestamp,
) -> Result<(), RetryReason> {
    let routed = request.routed();
    match &routed.route {
        Route::Prompt(said, targets) => prompts::admit(transaction, rules, request, said, targets, start_at).await,
        Route::Cancel(event) => cancels::request(transaction, rules, &routed.origin, event).await.map(drop),
        Route::Command(command) => commands::run(transaction, rules, request, command).await,
    }
}
