//! The one context that each conversation keeps with its agent, and who may share it.

use sotto_common::sql::IntoQuery;

use super::{Query, Transaction};
use crate::model::{
    EventId, RoomId, Timestamp, UserId,
    job::{Context, Job, LastTurn, Mention},
};

/// The context of the job's conversation, unless it was made by another target.
pub fn context(job: &Job) -> Query<Option<Context>> {
    let find = "SELECT * FROM bridge_conversations WHERE conversation = $1 AND target_fingerprint = $2";
    Query::optional(sql!(find, job.mention.conversation(), job.target_fingerprint))
}

/// For the first job of a thread on the ghost's answer or on the asker's own prompt: the context in which that ran.
pub fn context_of_root(job: &Job) -> Query<Option<Context>> {
    let Mention { room_id, ghost_mxid, sender_mxid, thread_root, .. } = &job.mention;
    let find = "SELECT c.* FROM bridge_events root
        JOIN bridge_delegations j ON j.ghost_mxid = $3 AND j.room_id = $2 AND j.terminal_reason IS NOT NULL
            AND j.matrix_event_id = CASE root.sender_mxid WHEN $3 THEN root.replies_to WHEN $4 THEN root.matrix_event_id END
        JOIN bridge_conversations c ON c.conversation = j.conversation AND c.a2a_context_id = j.a2a_context_id
        WHERE root.matrix_event_id = $1 AND c.target_fingerprint = $5
        AND NOT EXISTS (SELECT 1 FROM bridge_conversations WHERE conversation = $6)";
    let (target, conversation) = (&job.target_fingerprint, job.mention.conversation());
    Query::optional(sql!(find, thread_root, room_id, ghost_mxid, sender_mxid, target, conversation))
        .only_if(thread_root.is_some())
}

/// Once its job has been deleted, the time at which the conversation was last used stands in.
pub fn last_turn(job: &Job) -> Query<LastTurn> {
    let called = "SELECT matrix_event_id, origin_server_ts FROM bridge_delegations
        WHERE conversation = $1 AND id < $2 AND called_at IS NOT NULL ORDER BY id DESC LIMIT 1";
    let used = "SELECT a2a_context_id, used_at FROM bridge_conversations WHERE conversation = $1";
    let called = Query::<Option<(EventId, Timestamp)>>::optional(sql!(called, job.mention.conversation(), job.id));
    let used = Query::<Option<(String, Timestamp)>>::optional(sql!(used, job.mention.conversation()));
    (called, used).into_query().map(|(called, used)| {
        let used_at = used.filter(|(context, _)| context.is_empty() || called.is_none()).map(|(_, at)| at);
        let (prompt, called_at) = called.unzip();
        LastTurn { prompt, at: called_at.max(used_at).unwrap_or_default() }
    })
}

/// When a user of another homeserver was seen to join.
pub fn seen_joining(room: &RoomId, user: &UserId) -> Query<Option<Timestamp>> {
    let seen = "SELECT seen_at FROM bridge_remote_joins WHERE room_id = $1 AND user_mxid = $2";
    Query::optional(sql!(seen, room, user)).map(|seen| seen.map(|(seen_at,)| seen_at))
}

/// It leaves in place a mark that [`forget`] has made since the mention.
pub(super) fn keep(transaction: &mut Transaction, mention: &Mention, target: &str, context: &str, began_at: Timestamp) {
    transaction.write(sql!(
        "INSERT INTO bridge_conversations VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (conversation) DO UPDATE SET
             began_at = CASE WHEN bridge_conversations.a2a_context_id = $4 AND bridge_conversations.began_at < $5
                 THEN bridge_conversations.began_at ELSE $5 END,
             target_fingerprint = $3, a2a_context_id = $4, used_at = $6, asker_mxid = $7
         WHERE bridge_conversations.a2a_context_id <> '' OR bridge_conversations.used_at <= $8",
        mention.conversation(),
        mention.room_id,
        target,
        context,
        began_at,
        transaction.now,
        mention.sender_mxid,
        mention.received_at,
    ));
}

/// Its latest asker is forgotten too, since they may have joined later than that.
pub(super) fn backdate(transaction: &mut Transaction, mention: &Mention, context: Option<&str>, to: Timestamp) {
    let backdate = "UPDATE bridge_conversations SET began_at = $4, asker_mxid = NULL
        WHERE room_id = $1 AND (conversation = $2 OR a2a_context_id = $3) AND began_at > $4";
    transaction.write(sql!(backdate, mention.room_id, mention.conversation(), context, to));
}

/// Leaves a mark in the context's place, so that a call which is under way cannot put it back.
pub(super) fn forget(transaction: &mut Transaction, command: &Mention) {
    let forget = "INSERT INTO bridge_conversations VALUES ($1, $2, '', '', $3, $3, NULL)
        ON CONFLICT (conversation) DO UPDATE SET target_fingerprint = '', a2a_context_id = '', used_at = $3";
    transaction.write(sql!(forget, command.conversation(), command.room_id, command.received_at));
}

pub fn note_remote_join(transaction: &mut Transaction, room: &RoomId, user: &UserId) {
    let note = "INSERT INTO bridge_remote_joins VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
    transaction.write(sql!(note, room, user, transaction.now));
}

/// The next time that `user` asks, their join is compared with the start of the context.
pub fn note_departure(transaction: &mut Transaction, room: &RoomId, user: &UserId) {
    transaction.write(sql!("DELETE FROM bridge_remote_joins WHERE room_id = $1 AND user_mxid = $2", room, user));
    let forget = "UPDATE bridge_conversations SET asker_mxid = NULL WHERE room_id = $1 AND asker_mxid = $2";
    transaction.write(sql!(forget, room, user));
}
