//! Turns a message into jobs, answers, cancels and responses. Clear and decrypted messages both come through here.

pub mod cancels;
mod commands;
pub mod losses;
mod prompts;
mod request;

pub use request::Request;
use sotto_common::sql::IntoQuery;

use crate::{
    ledger::{ContentKey, Query, Transaction, events},
    model::{
        EventId, Timestamp,
        event::{Body, Origin},
        message::Relation,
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
    let message = match body {
        Body::Cancel(event) => {
            let is_cancellable = cancels::target(key, &origin.room, event).map(|target| target.asker().is_some());
            return is_cancellable.map(|is_cancellable| RoutingFacts { is_cancellable, ..RoutingFacts::default() });
        }
        Body::Message(message) if message.relation.replaces.is_none() => message,
        _ => return Query::ready(RoutingFacts::default()),
    };
    let Relation { thread, replies_to, .. } = &message.relation;
    let mentions_no_ghost = !message.mentions_a_ghost_in(room);
    let antecedents = |event: Option<&EventId>| {
        event.map_or(Query::ready(Vec::new()), |event| events::antecedents(&origin.room, event))
    };
    let root = thread.as_ref().filter(|_| mentions_no_ghost);
    let may_be_an_answer = mentions_no_ghost && replies_to.is_none() && room.open_questions > 0;
    let reads = (
        antecedents(replies_to.as_ref()),
        antecedents(root),
        root.map_or(Query::ready(Vec::new()), |root| events::thread_before(origin, root)),
        events::asking_last(origin, thread.as_ref()).only_if(may_be_an_answer),
    );
    reads.into_query().map(|(replied_to, root, thread, asking)| RoutingFacts {
        replied_to,
        root,
        thread,
        asking,
        is_cancellable: false,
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
        Route::Prompt(asked, targets) => prompts::admit(transaction, rules, request, asked, targets, start_at).await,
        Route::Cancel(event) => cancels::request(transaction, rules, &routed.origin, event, None).await.map(drop),
        Route::Command(command, ghost) => commands::run(transaction, rules, request, command, ghost.as_ref()).await,
    }
}
