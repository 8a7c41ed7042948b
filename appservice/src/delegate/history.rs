//! Reads a room's earlier messages for a recap, or for a prompt in a room whose history is on.

use super::{Delegation, Step, Stop, Worker, call::unreadable_room};
use crate::{
    ledger::{conversations, history},
    model::{
        agent::Agent,
        history::{Consent, HistoryMode},
        job::{JobEnd, LastTurn, Prompt},
        posted::Posted,
        room::RoomFacts,
    },
    policy::{
        consent,
        gathering::{Excerpt, Gathering, Scope, Span},
    },
    retry::RetryReason,
    sidecar::MAX_EVENTS_PER_PEEK,
};

/// Events beyond those that are wanted, for the edits and commands among them. Later pages double.
const PAGE_MARGIN: usize = 20;
const LARGEST_PAGE: u32 = 256;
/// Past either of these, the search ends with what it has.
const MAX_PAGES: usize = 40;
const MAX_READ_BYTES: usize = 32 << 20;

impl Worker {
    /// `None` if the prompt is to have none.
    pub(super) async fn history(&self, prompt: &Prompt, agent: &Agent, room: &RoomFacts) -> Step<Option<Excerpt>> {
        let (Delegation { ledger, homeserver, sidecar, rules, .. }, job) = (&*self.stage, &self.job.work);
        if prompt.recap.is_some() && agent.history.mode == HistoryMode::Off {
            return Err(Stop::End(JobEnd::HistoryOff));
        } else if prompt.recap.is_none() && !consent::may_have_standing_history(room, agent) {
            return Ok(None);
        }
        // In this order, so that a request which ends between the two has left its choice.
        let read = (history::has_requests(&room.id), history::choices(&room.id), conversations::last_turn(job));
        let (has_requests, choices, last_turn) = ledger.read(read).await?;
        if has_requests {
            return Err(RetryReason::waiting_for("a `!history` command").into());
        }
        // Keys that came with the invite may have been late, or still be on their way in.
        let shared = async {
            let membership =
                room.ghost(&agent.ghost).filter(|_| prompt.recap.is_some() && room.encrypted_since.is_some());
            if let (Some(sidecar), Some(membership)) = (sidecar, membership) {
                sidecar.take_shared_history(membership, agent.history.mode, job.turn.began_at).await;
            }
        };
        let (withdrawals, joined_at, ()) =
            tokio::join!(homeserver.withdrawals(&room.id), self.asker_joined_at(), shared);
        let consent = Consent::new(choices, withdrawals?);
        let (span, promised_from) = match (prompt.recap, consent::standing_since(room, agent, &consent)) {
            (Some(count), _) => (Span::Recap(count), room.recaps_from),
            (None, Some(since)) => (Span::Since(LastTurn { at: last_turn.at.max(since), ..last_turn }), Some(since)),
            (None, None) => return Ok(None),
        };
        let readable_from =
            joined_at?.zip(promised_from).map(|(joined_at, promised_from)| joined_at.max(promised_from));
        let scope = Scope {
            prompt: &job.mention,
            span,
            readable_from,
            consent: &consent,
            bounds: agent.history,
            ghosts: &rules.namespace,
        };
        let mut gathering = Gathering::new(scope);
        self.gather(&mut gathering, prompt.recap.unwrap_or_default()).await?;
        Ok(Some(gathering.finish()))
    }

    /// It reads back from the room's end, so that it meets each edit before the message that it edits.
    async fn gather(&self, gathering: &mut Gathering<'_>, expected: usize) -> Step {
        let mention = &self.job.work.mention;
        let (room, thread) =
            (self.stage.homeserver.room(&mention.room_id, &mention.ghost_mxid), mention.thread_root.as_ref());
        let mut limit = (expected.min(LARGEST_PAGE as usize) + PAGE_MARGIN) as u32;
        let (mut cursor, mut bytes) = (None, 0);
        for _ in 0..MAX_PAGES {
            let page = match room.posts_before(thread, cursor.as_deref(), limit.min(LARGEST_PAGE)).await {
                // The thread's root is hidden from the ghost.
                Err(error) if error.is_final() && thread.is_some() => break,
                page => page.map_err(unreadable_room)?,
            };
            self.take_page(gathering, page.posts()).await?;
            bytes += page.bytes();
            (cursor, limit) = (page.end, limit.saturating_mul(2));
            if !gathering.wants_another_page() || bytes > MAX_READ_BYTES {
                break;
            } else if cursor.is_none() {
                let root = if let Some(root) = thread { self.post(root).await? } else { None };
                return self.take_page(gathering, Vec::from_iter(root)).await;
            }
        }
        Ok(())
    }

    async fn take_page(&self, gathering: &mut Gathering<'_>, page: Vec<Posted>) -> Step {
        let messages = gathering.sift(page);
        let mut rest = &messages[..];
        while gathering.wanted() > 0 && !rest.is_empty() {
            let (batch, later) =
                rest.split_at(rest.len().min(gathering.wanted() + PAGE_MARGIN).min(MAX_EVENTS_PER_PEEK));
            batch.iter().zip(self.open(batch).await?).for_each(|(posted, content)| gathering.take(posted, content));
            rest = later;
        }
        Ok(())
    }
}
