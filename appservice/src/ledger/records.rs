//! What an operator can read of the ledger, beside a running appservice or without one. No content is selected.

use serde::{Deserialize, Serialize};
use sotto_common::sql::Database;

use super::{Ledger, Result};
use crate::model::{EventId, RoomId, Timestamp, UserId, envelope::EnvelopeEnd, job::JobEnd};

/// `j` is the job. The reason for its retry is its own, or else that of its next message.
const JOBS: &str = "SELECT id, state, matrix_event_id, room_id, sender_mxid, ghost_mxid, received_at, ended_at, terminal_reason,
    a2a_task_id, reply_event_id, (SELECT COUNT(*) FROM bridge_dismissals WHERE job_id = j.id) AS dismissals,
    CASE WHEN ended_at IS NOT NULL THEN NULL WHEN failures > 0 AND due_at IS NOT NULL THEN retry_reason ELSE
        (SELECT retry_reason FROM bridge_outbox WHERE job_id = j.id AND due_at IS NOT NULL ORDER BY id LIMIT 1) END AS setback,
    (SELECT MIN(id) FROM bridge_delegations WHERE ended_at IS NULL AND conversation = j.conversation AND id < j.id
        AND j.ended_at IS NULL) AS behind_job
    FROM bridge_delegations j";
const NEEDS_A_LOOK: &str =
    "state IN ('ambiguous', 'dead') AND NOT EXISTS (SELECT 1 FROM bridge_dismissals WHERE job_id = j.id)";

#[derive(Clone, Copy)]
pub struct Records<'a>(pub &'a Database);

#[derive(Serialize, Deserialize)]
pub struct Backlog {
    pub state: String,
    pub count: i64,
    pub oldest_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct GhostRecord {
    pub ghost_mxid: UserId,
    pub device_id: Option<String>,
    pub rooms: i64,
    pub invites: i64,
}

#[derive(Serialize, Deserialize)]
pub struct EpisodeRecord {
    pub room_id: RoomId,
    pub began_at: Timestamp,
    pub last_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct JobRecord {
    pub id: i64,
    pub state: String,
    pub matrix_event_id: EventId,
    pub room_id: RoomId,
    pub sender_mxid: UserId,
    pub ghost_mxid: UserId,
    pub received_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub terminal_reason: Option<JobEnd>,
    pub a2a_task_id: Option<String>,
    pub reply_event_id: Option<EventId>,
    pub dismissals: i64,
    #[serde(rename = "setback")]
    pub retry_reason: Option<String>,
    pub behind_job: Option<i64>,
}

#[derive(Serialize, Deserialize)]
pub struct EventRecord {
    pub room_id: RoomId,
    pub sender_mxid: UserId,
    /// These four are set if it came encrypted.
    pub envelope_state: Option<String>,
    pub envelope_reason: Option<EnvelopeEnd>,
    pub attempts: Option<i64>,
    pub deadline: Option<Timestamp>,
    pub ghosts_in_room: i64,
}

pub struct RoomRecord {
    pub id: RoomId,
    pub ghosts: Vec<UserId>,
    pub is_encrypted: bool,
    /// No agent works in it, so it is not read.
    pub is_paused: bool,
    pub used_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
pub struct UntrustedSender {
    pub sender_mxid: UserId,
    pub mentions: i64,
    pub last_at: Timestamp,
}

#[derive(Default)]
pub struct JobFilter {
    pub state: Option<String>,
    pub ghost: Option<UserId>,
    pub room: Option<RoomId>,
    pub most: i64,
}

impl Ledger {
    pub fn records(&self) -> Records<'_> {
        Records(&self.database)
    }
}

impl Records<'_> {
    /// Envelopes, jobs, and messages that belong to no job.
    pub async fn backlog(self) -> Result<Vec<Backlog>> {
        let backlog = "SELECT state, COUNT(*) AS count, MIN(since) AS oldest_at FROM (
            SELECT state, received_at AS since FROM bridge_encrypted_intake WHERE terminal_reason IS NULL
            UNION ALL SELECT state, received_at FROM bridge_delegations WHERE ended_at IS NULL
            UNION ALL SELECT 'notice_pending', created_at FROM bridge_outbox WHERE due_at IS NOT NULL AND +job_id IS NULL
        ) AS waiting GROUP BY state ORDER BY state";
        Ok(self.0.read(sql!(backlog)).await?)
    }

    pub async fn ghosts(self) -> Result<Vec<GhostRecord>> {
        let ghosts = "SELECT ghost_mxid, device_id,
            (SELECT COUNT(*) FROM bridge_memberships WHERE ghost_mxid = g.ghost_mxid AND state = 'joined') AS rooms,
            (SELECT COUNT(*) FROM bridge_memberships WHERE ghost_mxid = g.ghost_mxid AND state = 'invited') AS invites
            FROM bridge_ghosts g";
        Ok(self.0.read(sql!(ghosts)).await?)
    }

    /// How many rooms have a ghost, how many of those are encrypted, and how many ended jobs need a look.
    pub async fn totals(self) -> Result<(i64, i64, i64)> {
        let totals = format!(
            "SELECT COUNT(*), COUNT(encrypted_since), (SELECT COUNT(*) FROM bridge_delegations j WHERE {NEEDS_A_LOOK})
            FROM bridge_rooms r WHERE EXISTS (SELECT 1 FROM bridge_memberships WHERE room_id = r.room_id AND state = 'joined')"
        );
        Ok(self.0.read(sql!(totals)).await?.pop().unwrap_or_default())
    }

    /// Those that a ghost has joined.
    pub async fn rooms(self) -> Result<Vec<RoomRecord>> {
        type Row = (RoomId, UserId, Option<Timestamp>, Option<Timestamp>, Option<Timestamp>);
        let memberships = "SELECT room_id, ghost_mxid, encrypted_since, paused_at, COALESCE(latest, used_at)
            FROM bridge_memberships JOIN bridge_rooms USING (room_id)
            LEFT JOIN (SELECT room_id, MAX(received_at) AS latest FROM bridge_delegations GROUP BY room_id) AS jobs USING (room_id)
            WHERE state = 'joined' ORDER BY room_id, ghost_mxid";
        let memberships: Vec<Row> = self.0.read(sql!(memberships)).await?;
        let room = |rows: &[Row]| {
            let (id, _, encrypted_since, paused_at, used_at) = rows[0].clone();
            let ghosts = rows.iter().map(|(_, ghost, ..)| ghost.clone()).collect();
            RoomRecord { id, ghosts, is_encrypted: encrypted_since.is_some(), is_paused: paused_at.is_some(), used_at }
        };
        Ok(memberships.chunk_by(|one, next| one.0 == next.0).map(room).collect())
    }

    /// The people whose mentions have been refused for their device since then, the latest first.
    pub async fn untrusted_senders(self, since: Timestamp) -> Result<Vec<UntrustedSender>> {
        let senders =
            "SELECT sender_mxid, COUNT(*) AS mentions, MAX(received_at) AS last_at FROM bridge_encrypted_intake
            WHERE terminal_reason = $1 AND received_at > $2 GROUP BY sender_mxid ORDER BY 3 DESC";
        Ok(self.0.read(sql!(senders, EnvelopeEnd::UntrustedDevice, since)).await?)
    }

    /// When the ledger was last restored or found rolled back.
    pub async fn restored_at(self) -> Result<Option<Timestamp>> {
        Ok(self.0.read(sql!("SELECT floor_at FROM bridge_ledger WHERE floor_at > 0")).await?.pop().map(|(at,)| at))
    }

    /// The rooms that have lost an envelope since then, the latest first.
    pub async fn episodes(self, since: Timestamp) -> Result<Vec<EpisodeRecord>> {
        let episodes = "SELECT room_id, MIN(began_at) AS began_at, MAX(last_at) AS last_at FROM bridge_episodes
            WHERE last_at > $1 GROUP BY room_id ORDER BY 3 DESC";
        Ok(self.0.read(sql!(episodes, since)).await?)
    }

    /// Those that need a look, then those under way, then the rest; the latest first in each.
    pub async fn jobs(self, JobFilter { state, ghost, room, most }: &JobFilter) -> Result<Vec<JobRecord>> {
        let mut jobs = Vec::new();
        for group in [NEEDS_A_LOOK, "ended_at IS NULL", &format!("ended_at IS NOT NULL AND NOT ({NEEDS_A_LOOK})")] {
            let select = format!(
                "{JOBS} WHERE {group} AND state = COALESCE($1, state) AND ghost_mxid = COALESCE($2, ghost_mxid)
                AND room_id = COALESCE($3, room_id) ORDER BY id DESC LIMIT $4"
            );
            jobs.extend(self.0.read(sql!(select, state, ghost, room, most - jobs.len() as i64)).await?);
        }
        Ok(jobs)
    }

    pub async fn event(self, event: &EventId) -> Result<Option<EventRecord>> {
        let find = "SELECT e.room_id, e.sender_mxid, i.state AS envelope_state, i.terminal_reason AS envelope_reason, attempts, deadline,
            (SELECT COUNT(*) FROM bridge_memberships WHERE room_id = e.room_id AND state = 'joined') AS ghosts_in_room
            FROM bridge_events e LEFT JOIN bridge_encrypted_intake i USING (matrix_event_id) WHERE matrix_event_id = $1";
        Ok(self.0.read(sql!(find, event)).await?.pop())
    }

    /// The jobs that the event started or controlled, or that posted it.
    pub async fn jobs_of(self, event: &EventId, is_a_ghosts: bool) -> Result<Vec<JobRecord>> {
        let related = match is_a_ghosts {
            true => "SELECT job_id FROM bridge_outbox WHERE event_id = $1",
            false => {
                "SELECT id FROM bridge_delegations WHERE matrix_event_id = $1
                UNION SELECT job_id FROM bridge_delegation_controls WHERE matrix_event_id = $1"
            }
        };
        Ok(self.0.read(sql!(format!("{JOBS} WHERE id IN ({related}) ORDER BY id"), event)).await?)
    }
}
