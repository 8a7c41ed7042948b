//! Decides what a message asks for, and of which ghosts.

use super::Rules;
use crate::model::{
    EventId, Private, UserId, catalogue,
    command::Command,
    event::{Antecedent, Body, Origin, ThreadEvent},
    history::DEFAULT_RECAP,
    message::{Message, Relation, Said},
    room::RoomFacts,
    words,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressed {
    /// By a mention or a command.
    Explicitly,
    /// By a reply to the ghost, or by its thread.
    AsFollowUp,
    AsDirectChat,
    /// Only by coming after the ghost's question, so it is that question's answer or nothing.
    AsAnswer,
    /// Mentioned where it is not known to be. That may be a lost invite, so it is refused aloud.
    WhileAbsent,
}

pub type Targets = Vec<(UserId, Addressed)>;

#[derive(Clone, Debug)]
pub enum Route {
    /// A ❌ or a redaction of this event.
    Cancel(EventId),
    /// With the ghost that it mentions.
    Command(Command, Option<UserId>),
    Prompt(Asked, Targets),
}

#[derive(Clone, Debug, Default)]
pub struct Asked {
    pub said: Said,
    /// Its text without the mentions, for an agent that expects nothing but the answer to its question.
    pub as_answer: Private<String>,
    pub recap: Option<usize>,
    pub is_in_direct_chat: bool,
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
        match &self.route {
            Route::Prompt(_, targets) => {
                let present = targets.iter().filter(|(_, how)| *how != Addressed::WhileAbsent);
                present.map(|(ghost, _)| ghost.clone()).collect()
            }
            Route::Command(_, ghost) => Vec::from_iter(ghost.clone()),
            Route::Cancel(_) => Vec::new(),
        }
    }
}

/// What is known of the events that a message relates to.
#[derive(Default)]
pub struct RoutingFacts {
    pub replied_to: Vec<Antecedent>,
    pub root: Vec<Antecedent>,
    /// Latest first.
    pub thread: Vec<ThreadEvent>,
    /// The ghosts that wait here for the sender's answer, and since whose question nobody else has posted.
    pub asking: Vec<UserId>,
    /// Whether the target of a ❌ or a redaction stands for anything that can be cancelled.
    pub is_cancellable: bool,
}

/// `None` for small talk.
pub fn route(origin: Origin, body: &Body, room: &RoomFacts, facts: &RoutingFacts, rules: &Rules) -> Option<Routed> {
    let (route, relation) = match body {
        Body::Cancel(target) if facts.is_cancellable => (Route::Cancel(target.clone()), Relation::default()),
        Body::Message(message) => {
            (Routing { sender: &origin.sender, message, room, facts, rules }.decide()?, message.relation.clone())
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

struct Routing<'a> {
    sender: &'a UserId,
    message: &'a Message,
    room: &'a RoomFacts,
    facts: &'a RoutingFacts,
    rules: &'a Rules,
}

impl Routing<'_> {
    fn decide(&self) -> Option<Route> {
        match Command::of(self.message, |user| self.is_here(user)) {
            Some((command, mentioned)) => self.by_command(command, mentioned),
            None => {
                let targets = Some(self.targets()).filter(|targets| !targets.is_empty())?;
                Some(self.prompt(self.message.said.text.clone(), None, targets))
            }
        }
    }

    /// An edit may add an `!ask` or a `!recap`, but it runs no other command.
    fn by_command(&self, command: Command, mut mentioned: Vec<UserId>) -> Option<Route> {
        let explicitly = |ghosts: Vec<UserId>| {
            let here = self.room.ghosts.iter().map(|ghost| &ghost.ghost_mxid).filter(|ghost| ghosts.contains(ghost));
            Vec::from_iter(here.map(|ghost| (ghost.clone(), Addressed::Explicitly)))
        };
        let no_such_agent = Command::Ask { name: Private::default(), text: Private::default() };
        let Message { said, relation, .. } = self.message;
        let command = match command {
            Command::Ask { name, text } => {
                mentioned.extend(ghost_named(&name, self.room, self.rules).cloned());
                match text.0.is_empty() && said.attachments.is_empty() && relation.replies_to.is_none() {
                    _ if mentioned.is_empty() => no_such_agent,
                    true => Command::Help,
                    false => return Some(self.prompt(text, None, explicitly(mentioned))),
                }
            }
            Command::Recap { count, text } => {
                let text = if text.0.is_empty() { Private(catalogue::SUMMARISE.into()) } else { text };
                match explicitly(if mentioned.is_empty() { self.meant_by_a_bare_recap() } else { mentioned.clone() }) {
                    targets if targets.is_empty() => no_such_agent,
                    targets => return Some(self.prompt(text, Some(count.unwrap_or(DEFAULT_RECAP)), targets)),
                }
            }
            Command::Verify { ghost } if !self.is_here(&ghost) => return None,
            command => command,
        };
        mentioned.extend(self.mentioned_ghosts());
        let ghost = mentioned.into_iter().find(|ghost| self.rules.agent(ghost).is_some());
        relation.replaces.is_none().then_some(Route::Command(command, ghost))
    }

    fn prompt(&self, text: Private<String>, recap: Option<usize>, targets: Targets) -> Route {
        let names = self.message.names_of(|user| targets.iter().any(|(ghost, _)| ghost == user));
        let as_answer = Private(words::without(&text.0, names));
        let said = Said { text, attachments: self.message.said.attachments.clone() };
        Route::Prompt(Asked { said, as_answer, recap, is_in_direct_chat: self.direct_partner().is_some() }, targets)
    }

    /// The ghost that the message would ask anyway, or else the room's only one.
    fn meant_by_a_bare_recap(&self) -> Vec<UserId> {
        let implied = Vec::from_iter(self.targets().into_iter().map(|(ghost, _)| ghost));
        let working = self.room.ghosts.iter().map(|ghost| ghost.ghost_mxid.clone());
        let working = Vec::from_iter(working.filter(|ghost| self.rules.agent(ghost).is_some()));
        if implied.is_empty() && working.len() == 1 { working } else { implied }
    }

    /// By the message's mentions, or else by where it stands.
    fn targets(&self) -> Targets {
        let all = |ghosts: Vec<UserId>, how| Vec::from_iter(ghosts.into_iter().map(|ghost| (ghost, how)));
        let Message { addressed, relation, .. } = self.message;
        let mut targets = all(self.mentioned_ghosts(), Addressed::Explicitly);
        if targets.is_empty() && relation.replaces.is_none() {
            targets.extend(self.direct_partner().map(|ghost| (ghost.clone(), Addressed::AsDirectChat)));
        }
        let absent = addressed.iter().filter(|user| self.rules.agent(user).is_some() && !self.is_here(user));
        targets.extend(absent.map(|ghost| (ghost.clone(), Addressed::WhileAbsent)));
        if !targets.is_empty() || self.mentions_somebody_else() {
            return targets;
        }
        match self.replied_to().filter(|author| *author != self.sender) {
            Some(author) if self.is_here(author) => vec![(author.clone(), Addressed::AsFollowUp)],
            Some(_) => Vec::new(),
            None => match self.thread_partners() {
                partners if partners.is_empty() => all(self.facts.asking.clone(), Addressed::AsAnswer),
                partners => all(partners, Addressed::AsFollowUp),
            },
        }
    }

    /// Some clients add the author of a replied-to message by themselves, which must make no difference.
    fn mentioned_ghosts(&self) -> Vec<UserId> {
        let Message { addressed, named, .. } = self.message;
        let is_only_added = |ghost: &UserId| self.replied_to() == Some(ghost) && !named.contains(ghost);
        let is_meant =
            |ghost: &&UserId| addressed.contains(*ghost) && !(is_only_added(ghost) && self.mentions_somebody_else());
        self.room.ghosts.iter().map(|ghost| &ghost.ghost_mxid).filter(is_meant).cloned().collect()
    }

    fn mentions_somebody_else(&self) -> bool {
        self.message.addressed.iter().any(|user| user != self.sender && Some(user) != self.replied_to())
    }

    /// The ghosts that the sender last asked in the thread or at its root, unless someone else has posted there since.
    fn thread_partners(&self) -> Vec<UserId> {
        let RoutingFacts { thread, root, .. } = self.facts;
        let mut by_people = thread.iter().filter(|event| !self.rules.namespace.contains(&event.sender_mxid));
        let partners: Vec<_> =
            match by_people.find(|event| event.sender_mxid != *self.sender || event.ghost_mxid.is_some()) {
                Some(latest) if latest.sender_mxid != *self.sender => Vec::new(),
                Some(latest) => {
                    let of_latest = thread.iter().filter(|event| event.arrival == latest.arrival);
                    of_latest.filter_map(|event| event.ghost_mxid.as_ref()).collect()
                }
                None => {
                    let of_root = root.iter().map(|root| match root.sender_mxid == *self.sender {
                        true => root.ghost_mxid.as_ref(),
                        false => Some(&root.sender_mxid),
                    });
                    of_root.flatten().collect()
                }
            };
        partners.into_iter().filter(|ghost| self.is_here(ghost)).cloned().collect()
    }

    fn direct_partner(&self) -> Option<&UserId> {
        match &self.room.ghosts[..] {
            [only] if only.is_direct_chat() => Some(&only.ghost_mxid),
            _ => None,
        }
    }

    /// The author of the message that this one replies to.
    fn replied_to(&self) -> Option<&UserId> {
        self.facts.replied_to.first().map(|earlier| &earlier.sender_mxid)
    }

    fn is_here(&self, ghost: &UserId) -> bool {
        self.room.ghost(ghost).is_some()
    }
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
            ("@agent-b:x !ask why", room(&[A, B]), vec![(B.into(), Explicitly)]),
            ("!recap", room(&[A]), vec![(A.into(), Explicitly)]),
            ("!recap", room(&[A, B]), vec![]),
            ("!recap 5 please @agent-b:x", room(&[A, B]), vec![(B.into(), Explicitly)]),
            ("hello", direct, vec![(A.into(), AsDirectChat)]),
        ] {
            assert_eq!(asked(text, &room, &RoutingFacts::default()), expected, "{text}");
        }
        assert!(matches!(
            routed("!ask a", &room(&[A]), &RoutingFacts::default()),
            Some(Route::Command(Command::Help, _))
        ));
    }

    fn by(sender: &str, ghost: Option<&str>) -> Vec<Antecedent> {
        vec![Antecedent { sender_mxid: id(sender), ghost_mxid: ghost.map(id) }]
    }

    #[test]
    fn a_reply_asks_the_same_ghosts_whether_or_not_its_client_adds_a_mention() {
        for (author, text, expected) in [
            (A, "why?", &[A][..]),
            (A, "@other:x look", &[]),
            (A, "@agent-b:x is that so?", &[B]),
            (A, "@agent-a:x tell @other:x", &[A]),
            (OTHER, "why?", &[]),
        ] {
            for added in [&[author][..], &[]] {
                let content = json!({ "msgtype": "m.text", "body": text, "m.mentions": { "user_ids": added } });
                let facts = RoutingFacts { replied_to: by(author, None), root: by(A, None), ..Default::default() };
                let routed =
                    route(origin(ASKER), &Body::read("m.room.message", &content), &room(&[A, B]), &facts, &rules());
                let ghosts = routed.map(|routed| routed.addressed_ghosts()).unwrap_or_default();
                assert_eq!(
                    ghosts,
                    Vec::from_iter(expected.iter().map(|ghost| id::<UserId>(ghost))),
                    "{text} {added:?}"
                );
            }
        }
    }

    #[test]
    fn a_thread_on_a_ghosts_message_or_on_ones_own_prompt_needs_no_mention() {
        for (root, is_asked) in
            [(by(A, None), true), (by(ASKER, Some(A)), true), (by(OTHER, Some(A)), false), (by(ASKER, None), false)]
        {
            let targets = asked("more", &room(&[A]), &RoutingFacts { root, ..Default::default() });
            assert_eq!(targets, Vec::from_iter(is_asked.then(|| (A.into(), AsFollowUp))));
        }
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
