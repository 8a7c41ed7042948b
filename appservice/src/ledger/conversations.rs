//! The one A2A context that each conversation keeps.

use super::{Ledger, Result, commit::Commit};
use crate::model::{
    RoomId, UserId,
    job::{AgentIds, Context, Job},
};

impl Ledger {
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
                 target_fingerprint = $3, a2a_context_id = $4, used_at = $6, asker_mxid = $7",
            mention.conversation(),
            &mention.room_id,
            &job.target_fingerprint,
            context,
            mention.origin_server_ts.min(mention.received_at),
            self.now,
            &mention.sender_mxid,
        );
        self.run(keep).await.map(drop)
    }

    pub async fn forget_context(&mut self, conversation: &str) -> Result<()> {
        self.run(sql!("DELETE FROM bridge_conversations WHERE conversation = $1", conversation)).await.map(drop)
    }

    /// The next time that `user` asks, their join is compared with the start of the context.
    pub async fn asker_left(&mut self, room: &RoomId, user: &UserId) -> Result<()> {
        let forget = "UPDATE bridge_conversations SET asker_mxid = NULL WHERE room_id = $1 AND asker_mxid = $2";
        self.run(sql!(forget, room, user)).await.map(drop)
    }
}
