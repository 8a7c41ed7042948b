//! Decides what a message asks for, and of which ghosts.

use super::Rules;
use crate::model::{
    EventId, Private, UserId,
    command::Command,
    event::{Body, Origin, ThreadEvent},
    message::{Message, Relation, Said},
    room::{RoomFacts, RoomGhost},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressed {
    /// By a mention, by `!ask`, or by a reply to the ghost's question.
    Explicitly,
    AsFollowUp,
    AsDirectChat,
    /// Mentioned where it is not known to be. That may be a lost invite, so it is refused aloud.
    WhileAbsent,
}

#[derive(Clone, Debug)]
pub enum Route {
    /// A ❌ or a redaction of this event.
    Cancel(EventId),
    Command(Command),
    Prompt(Said, Vec<(UserId, Addressed)>),
}

/// A message that concerns Sotto. Nothing vouches for its sender yet.
#[derive(Clone, Debug)]
pub struct Routed {
    pub origin: Origin,
    pub relation: Relation,
    pub route: Route,
}

impl Routed {
    /// The ghosts that must each decrypt it for themselves. If there are none, any ghost will do.
    pub fn addressed_ghosts(&self) -> Vec<UserId> {
        let Route::Prompt(_, targets) = &self.route else { return Vec::new() };
        targets.iter().filter(|(_, how)| *how != Addressed::WhileAbsent).map(|(ghost, _)| ghost.clone()).collect()
    }
}

/// What the ledger knows of the events that a message relates to.
#[derive(Default)]
pub struct RoutingFacts {
    /// The ghost that posted the replied-to message, if it is waiting for the sender's answer.
    pub asking_ghost: Option<UserId>,
    /// Latest first.
    pub thread: Vec<ThreadEvent>,
    /// Whether the target of a ❌ or a redaction stands for anything that can be cancelled.
    pub is_cancellable: bool,
}

/// `None` for small talk.
pub fn route(origin: Origin, body: &Body, room: &RoomFacts, facts: &RoutingFacts, rules: &Rules) -> Option<Routed> {
    let (route, relation) = match body {
        Body::Cancel(target) if facts.is_cancellable => (Route::Cancel(target.clone()), Relation::default()),
        Body::Message(message) => {
            let route = match Command::of(message) {
                Some(command) => by_command(command, message, room, rules)?,
                None => Route::Prompt(message.said.clone(), targets(&origin.sender, message, room, facts, rules)?),
            };
            (route, message.relation.clone())
        }
        _ => return None,
    };
    Some(Routed { origin, relation, route })
}

/// The ghost in the room that a command's NAME stands for.
pub fn ghost_named<'a>(name: &Private<String>, room: &'a RoomFacts, rules: &Rules) -> Option<&'a UserId> {
    let is_named = |ghost: &&UserId| {
        [Some(&***ghost), Some(ghost.localpart()), rules.namespace.name_of(ghost)].contains(&Some(&name.0))
    };
    room.ghosts.iter().map(|ghost| &ghost.ghost_mxid).find(is_named)
}

/// An edit may add an `!ask`, but it runs no other command.
fn by_command(command: Command, message: &Message, room: &RoomFacts, rules: &Rules) -> Option<Route> {
    let command = match command {
        Command::Ask { name, text } => {
            let said = Said { text, attachment: message.said.attachment.clone() };
            let asks_something =
                !said.text.0.is_empty() || said.attachment.is_some() || message.relation.replies_to.is_some();
            match ghost_named(&name, room, rules) {
                Some(ghost) if asks_something => {
                    return Some(Route::Prompt(said, vec![(ghost.clone(), Addressed::Explicitly)]));
                }
                Some(_) => Command::Help,
                None => Command::Ask { name, text: Private::default() },
            }
        }
        Command::Verify { ghost } if room.ghost(&ghost).is_none() => return None,
        command => command,
    };
    message.relation.replaces.is_none().then_some(Route::Command(command))
}

/// By the message's words, or else by the question that it replies to, or else by its thread.
fn targets(
    sender: &UserId,
    message: &Message,
    room: &RoomFacts,
    facts: &RoutingFacts,
    rules: &Rules,
) -> Option<Vec<(UserId, Addressed)>> {
    let is_edit = message.relation.replaces.is_some();
    let present = |ghost: &RoomGhost| match message.addressed.contains(&ghost.ghost_mxid) {
        true => Some((ghost.ghost_mxid.clone(), Addressed::Explicitly)),
        false => (ghost.is_direct_chat() && room.ghosts.len() == 1 && !is_edit)
            .then(|| (ghost.ghost_mxid.clone(), Addressed::AsDirectChat)),
    };
    let absent = message.addressed.iter().filter(|user| rules.agent(user).is_some() && room.ghost(user).is_none());
    let mut targets = Vec::from_iter(room.ghosts.iter().filter_map(present));
    targets.extend(absent.map(|ghost| (ghost.clone(), Addressed::WhileAbsent)));
    if targets.is_empty() {
        targets.extend(facts.asking_ghost.clone().map(|ghost| (ghost, Addressed::Explicitly)));
    }
    // A message that names somebody else is for them.
    if targets.is_empty() && message.addressed.iter().all(|user| user == sender) {
        let partners = last_asked(sender, &facts.thread, rules).filter(|ghost| room.ghost(ghost).is_some());
        targets.extend(partners.map(|ghost| (ghost.clone(), Addressed::AsFollowUp)));
    }
    Some(targets).filter(|targets| !targets.is_empty())
}

/// The ghosts that the sender last asked in the thread, unless someone else has posted there since.
fn last_asked<'a>(sender: &UserId, thread: &'a [ThreadEvent], rules: &Rules) -> impl Iterator<Item = &'a UserId> {
    let by_people = thread.iter().filter(|event| !rules.namespace.contains(&event.sender_mxid));
    let mut own = by_people.take_while(|event| event.sender_mxid == *sender);
    let latest = own.find(|event| event.ghost_mxid.is_some()).map(|event| event.arrival);
    thread.iter().filter(move |event| Some(event.arrival) == latest).filter_map(|event| event.ghost_mxid.as_ref())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Addressed::*, *};
    use crate::policy::fixtures::*;

    fn routed(text: &str, room: &RoomFacts, facts: &RoutingFacts) -> Option<Route> {
        let body = Body::read("m.room.message", &json!({ "msgtype": "m.text", "body": text }));
        route(origin(ASKER), &body, room, facts, &rules()).map(|routed| routed.route)
    }

    fn asked(text: &str, room: &RoomFacts, facts: &RoutingFacts) -> Vec<(String, Addressed)> {
        let Some(Route::Prompt(_, targets)) = routed(text, room, facts) else { return Vec::new() };
        targets.into_iter().map(|(ghost, how)| (ghost.to_string(), how)).collect()
    }

    #[test]
    fn words_choose_the_ghosts() {
        let mut direct = room(&[A]);
        direct.ghosts[0].direct_with = Some(id(ASKER));
        for (text, room, expected) in [
            ("hello", room(&[A, B]), vec![]),
            ("@agent-b:x hello", room(&[A, B]), vec![(B.into(), Explicitly)]),
            ("@agent-a:x @agent-b:x", room(&[A]), vec![(A.into(), Explicitly), (B.into(), WhileAbsent)]),
            ("@agent-unknown:x", room(&[A]), vec![]),
            ("!ask b why", room(&[A, B]), vec![(B.into(), Explicitly)]),
            ("hello", direct, vec![(A.into(), AsDirectChat)]),
        ] {
            assert_eq!(asked(text, &room, &RoutingFacts::default()), expected, "{text}");
        }
        assert!(matches!(routed("!ask a", &room(&[A]), &RoutingFacts::default()), Some(Route::Command(Command::Help))));
    }

    #[test]
    fn a_thread_follows_the_ghost_last_asked_until_someone_else_posts() {
        for (latest_first, text, expected) in [
            (vec![(A, None), (ASKER, None), (ASKER, Some(B)), (ASKER, Some(A))], "more", vec![(B.into(), AsFollowUp)]),
            (vec![(OTHER, None), (ASKER, Some(A))], "more", vec![]),
            (vec![(ASKER, Some(A))], "@other:x look", vec![]),
        ] {
            let event = |(age, (sender, ghost)): (i64, (&str, Option<&str>))| ThreadEvent {
                arrival: -age,
                sender_mxid: id(sender),
                ghost_mxid: ghost.map(id),
            };
            let facts = RoutingFacts { thread: (0..).zip(latest_first).map(event).collect(), ..Default::default() };
            assert_eq!(asked(text, &room(&[A, B]), &facts), expected);
        }
    }
}
