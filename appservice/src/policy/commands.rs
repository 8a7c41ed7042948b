//! Decides what the commands that people type do, and who responds.

use std::sync::Arc;

use super::{
    Rules, admission, consent,
    notices::{self, Purpose},
    routing::{Routed, ghost_named},
};
use crate::model::{
    Timestamp, UserId,
    budget::{Budget, Spent},
    catalogue,
    command::Command,
    effect::Effect,
    event::Origin,
    history::{HistoryMode, Holder},
    job::JobEnd,
    limits::Buckets,
    room::RoomFacts,
};

/// A command that was typed long ago, or by someone who cannot be trusted to have typed it, does nothing.
pub fn counts(command: &Command, origin: &Origin, room: &RoomFacts, rules: &Rules, now: Timestamp) -> bool {
    match admission::refuse_event(origin, room, &rules.limits, now) {
        Some(JobEnd::ClearInEncryptedRoom) => false,
        // A withdrawal of consent is never too late.
        _ if matches!(command, Command::History(Some((_, false)))) => true,
        refusal => refusal.is_none() && origin.sent_at + rules.limits.max_prompt_age >= now,
    }
}

pub struct Invocation<'a> {
    pub typed: &'a Routed,
    /// The one ghost that responds.
    pub speaker: &'a UserId,
    /// The one that the command mentions.
    pub mentioned: Option<&'a UserId>,
    pub room: &'a RoomFacts,
    pub budgets: &'a [Spent],
    pub rules: &'a Rules,
    pub now: Timestamp,
}

impl Invocation<'_> {
    /// For `!cancel`, it is called only if there was nothing to cancel.
    pub fn run(&self, command: &Command, buckets: &mut Buckets) -> Vec<Effect> {
        let Routed { origin, relation, .. } = self.typed;
        let present = self.room.ghosts.iter().filter_map(|ghost| self.rules.agent(&ghost.ghost_mxid));
        let has_history = present.clone().any(|agent| agent.history.mode != HistoryMode::Off);
        let usable = Vec::from_iter(present.filter(|agent| agent.policy.admits(&origin.sender, &origin.room).is_ok()));
        let mut effects = Vec::new();
        let response = match command {
            Command::Cancel => catalogue::NOTHING_TO_CANCEL.into(),
            Command::Help | Command::History(None) => catalogue::HELP.into(),
            Command::History(Some((Holder::Room, true))) if !has_history => catalogue::HISTORY_UNAVAILABLE.into(),
            Command::History(Some((holder, is_on))) => {
                return vec![consent::request(origin.mention(self.speaker, relation.thread.as_ref()), *holder, *is_on)];
            }
            Command::Agents => catalogue::agents(usable.iter().map(Arc::as_ref)),
            Command::Budget => catalogue::budgets(
                usable
                    .iter()
                    .map(|agent| (&*agent.name, Budget::both(agent, &origin.room, &origin.sender, self.budgets))),
            ),
            Command::Verify { ghost } => {
                effects.push(notices::decline_verification(origin, ghost).into());
                catalogue::VERIFICATION_DECLINED.into()
            }
            Command::Ask { .. } | Command::Recap { .. } => catalogue::NO_SUCH_AGENT.into(),
            Command::Forget { name } => {
                let only = usable.first().filter(|_| usable.len() == 1 && name.0.is_empty()).map(|agent| &agent.ghost);
                let named = ghost_named(name, self.room, self.rules).or(self.mentioned).or(only);
                let ghost = named.filter(|ghost| usable.iter().any(|agent| agent.ghost == **ghost));
                effects
                    .extend(ghost.map(|ghost| Effect::ForgetContext(origin.mention(ghost, relation.thread.as_ref()))));
                if ghost.is_some() { catalogue::FORGOTTEN } else { catalogue::NO_SUCH_AGENT }.into()
            }
        };
        // Someone who may use no agent here cannot make one speak.
        if !usable.is_empty() && notices::may_tell(origin, Purpose::Response, self.room, buckets, self.rules, self.now)
        {
            effects.push(notices::reply(&origin.mention(self.speaker, relation.thread.as_ref()), &response).into());
        } else {
            effects.retain(|effect| !matches!(effect, Effect::Enqueue(_)));
        }
        effects
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Private, message::Relation},
        policy::{fixtures::*, routing::Route},
    };

    #[test]
    fn a_command_is_answered_for_those_who_may_use_an_agent() {
        let forget = |name: &str| Command::Forget { name: Private(name.into()) };
        for (sender, ghosts, command, forgets, response) in [
            (ASKER, &[A][..], Command::Budget, false, Some("a: no limit")),
            (ASKER, &[A], forget(""), true, Some("new conversation")),
            (ASKER, &[A, B], forget(""), false, Some("Name an agent")),
            (ASKER, &[A, B], forget("b"), true, Some("new conversation")),
            ("@stranger:y", &[A], forget("a"), false, None),
        ] {
            let route = Route::Command(command.clone(), None);
            let typed = &Routed { origin: origin(sender), relation: Relation::default(), route };
            let invocation = Invocation {
                typed,
                speaker: &id(A),
                mentioned: None,
                room: &room(ghosts),
                budgets: &[],
                rules: &rules(),
                now: NOW,
            };
            let effects = invocation.run(&command, &mut Buckets::default());
            assert_eq!(effects.iter().any(|effect| matches!(effect, Effect::ForgetContext(_))), forgets);
            assert_eq!(said(&effects).len(), usize::from(response.is_some()));
            assert!(said(&effects).concat().contains(response.unwrap_or_default()), "{command:?}");
        }
    }
}
