//! Decides what a message asks for, and of which ghosts.

use super::{Ledger, Origin, Result, RoomGhost, commit::Commit};
use crate::model::{
    EventId, Private, Timestamp, UserId,
    command::Command,
    event::Body,
    message::{Message, Said},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressed {
    /// By a mention, by `!ask`, or by a reply to the ghost's question.
    Explicitly,
    AsFollowUp,
    AsDirectChat,
    /// Mentioned where it is not known to be. That may be a lost invite, so it is refused aloud.
    InVain,
}

pub enum Route {
    Nowhere,
    Cancel(EventId),
    Command(Command),
    Prompt(Said, Vec<(UserId, Addressed)>),
}

/// Who must hold a message's key and check its sender before it counts.
#[derive(Debug, PartialEq, Eq)]
pub enum Concern {
    Nobody,
    AnyGhost,
    Ghosts(Vec<UserId>),
}

impl Ledger {
    /// `ghosts` are the room's. Small talk is told apart without touching the database.
    pub async fn concern(
        &self,
        origin: &Origin<'_>,
        body: &Body,
        ghosts: &[RoomGhost],
        now: Timestamp,
    ) -> Result<Concern> {
        let needs_the_ledger =
            |message: &Message| message.relation.thread.is_some() || message.relation.replies_to.is_some();
        let route = match body {
            Body::Cancel(target) => {
                let mut commit = self.begin(now).await?;
                let is_live = commit.targets(origin.room, target).await?.asker().is_some();
                commit
                    .finish_lazily()
                    .await
                    .map(|()| if is_live { Route::Cancel(target.clone()) } else { Route::Nowhere })?
            }
            Body::Message(message) if needs_the_ledger(message) => {
                let mut commit = self.begin(now).await?;
                let route = commit.route(origin, message, ghosts).await?;
                commit.finish_lazily().await.map(|()| route)?
            }
            Body::Message(message) => self.route_by_words(message, ghosts),
            _ => Route::Nowhere,
        };
        Ok(match route {
            Route::Nowhere => Concern::Nobody,
            Route::Cancel(_) | Route::Command(_) => Concern::AnyGhost,
            Route::Prompt(_, targets) => {
                let present: Vec<_> =
                    targets.into_iter().filter(|(_, how)| *how != Addressed::InVain).map(|(ghost, _)| ghost).collect();
                if present.is_empty() { Concern::AnyGhost } else { Concern::Ghosts(present) }
            }
        })
    }

    /// The ghost in the room that a command's NAME stands for.
    pub(super) fn ghost_named<'a>(&self, name: &Private<String>, ghosts: &'a [RoomGhost]) -> Option<&'a UserId> {
        let is_named = |ghost: &&UserId| {
            [Some(&***ghost), Some(ghost.localpart()), self.rules.namespace.name_of(ghost)].contains(&Some(&name.0))
        };
        ghosts.iter().map(|ghost| &ghost.ghost_mxid).find(is_named)
    }

    fn route_by_words(&self, message: &Message, ghosts: &[RoomGhost]) -> Route {
        let is_edit = message.relation.replaces.is_some();
        match Command::of(message) {
            Some(Command::Ask { name, text }) => {
                let said = Said { text, attachment: message.said.attachment.clone() };
                let has_request =
                    !said.text.0.is_empty() || said.attachment.is_some() || message.relation.replies_to.is_some();
                return match self.ghost_named(&name, ghosts) {
                    Some(ghost) if has_request => Route::Prompt(said, vec![(ghost.clone(), Addressed::Explicitly)]),
                    _ if is_edit => Route::Nowhere,
                    Some(_) => Route::Command(Command::Help),
                    None => Route::Command(Command::Ask { name, text: Private::default() }),
                };
            }
            Some(_) if is_edit => return Route::Nowhere,
            Some(command) => return Route::Command(command),
            None => {}
        }
        let addressed = |ghost: &RoomGhost| match message.addressed.contains(&ghost.ghost_mxid) {
            true => Some((ghost.ghost_mxid.clone(), Addressed::Explicitly)),
            false => (ghost.is_direct_chat() && !is_edit).then(|| (ghost.ghost_mxid.clone(), Addressed::AsDirectChat)),
        };
        let agents = self.rules.agents.borrow();
        let is_absent =
            |user: &&UserId| agents.contains_key(*user) && ghosts.iter().all(|ghost| ghost.ghost_mxid != **user);
        let absent = message.addressed.iter().filter(is_absent).map(|ghost| (ghost.clone(), Addressed::InVain));
        prompt(message, ghosts.iter().filter_map(addressed).chain(absent).collect())
    }
}

fn prompt(message: &Message, targets: Vec<(UserId, Addressed)>) -> Route {
    if targets.is_empty() { Route::Nowhere } else { Route::Prompt(message.said.clone(), targets) }
}

impl Commit<'_> {
    pub async fn route(&mut self, origin: &Origin<'_>, message: &Message, ghosts: &[RoomGhost]) -> Result<Route> {
        let route = self.ledger.route_by_words(message, ghosts);
        match (route, &message.relation.replies_to) {
            (Route::Command(Command::Cancel), Some(target)) => return Ok(Route::Cancel(target.clone())),
            (Route::Nowhere, _) => {}
            (route, _) => return Ok(route),
        }
        if let Some(replied_to) = &message.relation.replies_to
            && let Some(ghost) = self.ghost_that_asked(origin, replied_to).await?
        {
            return Ok(prompt(message, vec![(ghost, Addressed::Explicitly)]));
        }
        // A message that names somebody else is for them.
        let names_nobody = message.addressed.iter().all(|user| user == origin.sender);
        let Some(thread) = message.relation.thread.as_ref().filter(|_| names_nobody) else { return Ok(Route::Nowhere) };
        let mut partners = self.partners_in_thread(origin, thread).await?;
        partners.retain(|partner| ghosts.iter().any(|ghost| ghost.ghost_mxid == *partner));
        Ok(prompt(message, partners.into_iter().map(|ghost| (ghost, Addressed::AsFollowUp)).collect()))
    }

    async fn ghost_that_asked(&mut self, origin: &Origin<'_>, question: &EventId) -> Result<Option<UserId>> {
        let asking = sql!(
            "SELECT j.ghost_mxid FROM bridge_delegations j JOIN bridge_outbox o ON o.job_id = j.id
             WHERE j.ended_at IS NULL AND j.room_id = $1 AND j.sender_mxid = $2 AND j.state = 'awaiting_input' AND o.event_id = $3",
            origin.room,
            origin.sender,
            question,
        );
        Ok(self.optional(asking).await?.map(|(ghost,)| ghost))
    }

    /// The ghosts that the sender last asked in the thread, unless someone else has posted there since.
    async fn partners_in_thread(&mut self, origin: &Origin<'_>, thread: &EventId) -> Result<Vec<UserId>> {
        let earlier = sql!(
            "SELECT e.id, e.sender_mxid, j.ghost_mxid FROM bridge_events e
             LEFT JOIN bridge_delegations j ON j.matrix_event_id = e.matrix_event_id
             WHERE e.thread_root = $1 AND e.room_id = $2 AND e.id < (SELECT id FROM bridge_events WHERE matrix_event_id = $3)
             ORDER BY e.id DESC LIMIT 500",
            thread,
            origin.room,
            origin.event,
        );
        let earlier: Vec<(i64, UserId, Option<UserId>)> = self.all(earlier).await?;
        let by_people = earlier.into_iter().filter(|(_, sender, _)| !self.rules.namespace.contains(sender));
        let own = by_people.take_while(|(_, sender, _)| sender == origin.sender);
        let asked: Vec<_> = own.filter_map(|(event, _, ghost)| Some((event, ghost?))).collect();
        Ok(asked.iter().filter(|(event, _)| *event == asked[0].0).map(|(_, ghost)| ghost.clone()).collect())
    }
}
