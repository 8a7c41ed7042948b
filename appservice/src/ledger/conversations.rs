//! The one A2A context that each conversation keeps.

use super::{Ledger, Result, commit::Commit};
use crate::model::{
    RoomId, Timestamp, UserId,
    job::{AgentIds, Context, Job, Mention},
};

impl Ledger {
    pub async fn seen_joining(&self, room: &RoomId, user: &UserId) -> Result<Option<Timestamp>> {
        let seen = sql!("SELECT seen_at FROM bridge_remote_joins WHERE room_id = $1 AND user_mxid = $2", room, user);
        Ok(self.read(seen).await?.pop().map(|(seen_at,)| seen_at))
    }

    /// The context of the job's conversation, unless it was made by another target.
    pub async fn context(&self, job: &Job) -> Result<Option<Context>> {
        let find = "SELECT * FROM bridge_conversations WHERE conversation = $1 AND target_fingerprint = $2";
        Ok(self.read(sql!(find, job.mention.conversation(), &job.target_fingerprint)).await?.pop())
    }
}

impl Commit<'_> {
    pub async fn keep_context(&mut self, job: &Job, ids: &AgentIds) -> Result<()> {
        let (Some(context), mention) = (&ids.context, &job.mention) else { return Ok(()) };
        let keep = sql!(
            "INSERT INTO bridge_conversations VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (conversation) DO UPDATE SET
                 began_at = CASE WHEN bridge_conversations.a2a_context_id = $4 THEN bridge_conversations.began_at ELSE $5 END,
                 target_fingerprint = $3, a2a_context_id = $4, used_at = $6, asker_mxid = $7
             WHERE bridge_conversations.a2a_context_id <> '' OR bridge_conversations.used_at <= $8",
            mention.conversation(),
            &mention.room_id,
            &job.target_fingerprint,
            context,
            mention.origin_server_ts.min(mention.received_at),
            self.now,
            &mention.sender_mxid,
            mention.received_at,
        );
        self.run(keep).await.map(drop)
    }

    /// Leaves a mark in the context's place, so that a call which is under way cannot put it back.
    pub async fn forget_context(&mut self, command: &Mention) -> Result<()> {
        let forget = "INSERT INTO bridge_conversations VALUES ($1, $2, '', '', $3, $3, NULL)
            ON CONFLICT (conversation) DO UPDATE SET target_fingerprint = '', a2a_context_id = '', used_at = $3";
        self.run(sql!(forget, command.conversation(), &command.room_id, command.received_at)).await.map(drop)
    }

    pub async fn asker_joined(&mut self, room: &RoomId, user: &UserId) -> Result<()> {
        if user.server() == self.rules.namespace.server {
            return Ok(());
        }
        self.run(sql!(
            "INSERT INTO bridge_remote_joins VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            room,
            user,
            self.now
        ))
        .await
        .map(drop)
    }

    /// The next time that `user` asks, their join is compared with the start of the context.
    pub async fn asker_left(&mut self, room: &RoomId, user: &UserId) -> Result<()> {
        self.run(sql!("DELETE FROM bridge_remote_joins WHERE room_id = $1 AND user_mxid = $2", room, user)).await?;
        let forget = "UPDATE bridge_conversations SET asker_mxid = NULL WHERE room_id = $1 AND asker_mxid = $2";
        self.run(sql!(forget, room, user)).await.map(drop)
    }
}
