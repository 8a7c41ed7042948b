//! The notice plane: all that Sotto says outside an admitted job. It has its own limits, and is silent when spent.

use super::{Result, capacity::Bucket, commit::Commit, jobs::JobRow, outbox::Draft};
use crate::model::{
    EventId, RoomId, UserId, catalogue,
    job::Mention,
    limits::Rate,
    outgoing::{Content, Kind},
};

// A sender's limits keep one person from spending a whole room's.
const REFUSALS_PER_SENDER: Rate = Rate { per_minute: 2, burst: 3 };
const RESPONSES_PER_SENDER: Rate = Rate { per_minute: 4, burst: 8 };
const PER_ROOM: Rate = Rate { per_minute: 10, burst: 15 };
const IN_ALL: Rate = Rate { per_minute: 120, burst: 200 };

impl Commit<'_> {
    /// Replies to a refused mention.
    pub async fn tell_asker(&mut self, job: &JobRow, text: &str) -> Result<()> {
        let own = Bucket { name: format!("refusals {}", job.mention.sender_mxid), rate: REFUSALS_PER_SENDER };
        self.notice(Draft::reply(job, Kind::Notice, "", Content::words(text)), Some(own)).await
    }

    /// Replies to a command.
    pub async fn respond(&mut self, command: &Mention, text: &str) -> Result<()> {
        let Mention { room_id: room, ghost_mxid: ghost, matrix_event_id: event, .. } = command;
        let content = Content::words(text).replying(event, command.thread_root.as_ref());
        let own = Bucket { name: format!("responses {}", command.sender_mxid), rate: RESPONSES_PER_SENDER };
        self.notice(Draft::announcement(room, ghost, Kind::Notice, event, content), Some(own)).await
    }

    /// Tells the room, through one of its ghosts.
    pub async fn tell_room(&mut self, room: &RoomId, about: &EventId, text: &str) -> Result<()> {
        let Some(ghost) = self.spokesman(room).await? else { return Ok(()) };
        self.notice(Draft::announcement(room, &ghost, Kind::Notice, about, Content::words(text)), None).await
    }

    /// Tells an encrypted room, once and for all, that there is no sidecar.
    pub async fn refuse_room(&mut self, room: &RoomId) -> Result<()> {
        let Some(ghost) = self.spokesman(room).await? else { return Ok(()) };
        let claim = "UPDATE bridge_rooms SET refused_at = $2 WHERE room_id = $1 AND refused_at IS NULL";
        if self.run(sql!(claim, room, self.now)).await? == 0 {
            return Ok(());
        }
        self.notice(
            Draft::announcement(room, &ghost, Kind::Refusal, room, Content::words(catalogue::NO_ENCRYPTION)),
            None,
        )
        .await
    }

    /// Once for as long as any ghost is in the room. People must learn who reads them, so no rate applies.
    pub async fn welcome(&mut self, room: &RoomId, ghost: &UserId) -> Result<()> {
        let Some(agent) = self.rules.agents.borrow().get(ghost).cloned() else { return Ok(()) };
        let claim = "UPDATE bridge_rooms SET welcomed_at = $2 WHERE room_id = $1 AND welcomed_at IS NULL";
        if self.run(sql!(claim, room, self.now)).await? == 0 {
            return Ok(());
        }
        let about = format!("{room} {}", self.now.0);
        self.enqueue(Draft::announcement(
            room,
            ghost,
            Kind::Welcome,
            &about,
            Content::words(&catalogue::welcome(&agent)),
        ))
        .await
    }

    async fn notice(&mut self, draft: Draft<'_>, own: Option<Bucket>) -> Result<()> {
        let shared = [
            Bucket { name: "notices".into(), rate: IN_ALL },
            Bucket { name: format!("notices {}", draft.room), rate: PER_ROOM },
        ];
        match self.spend(&Vec::from_iter(shared.into_iter().chain(own)), self.now).await? {
            None => self.enqueue(draft).await,
            Some(_) => Ok(()),
        }
    }
}
