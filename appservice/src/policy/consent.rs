//! What a room has been promised about its history, and what its members have chosen.

use std::sync::Arc;

use super::{
    Rules,
    notices::{self, Purpose},
    reading::tell,
};
use crate::model::{
    Timestamp,
    agent::Agent,
    catalogue,
    effect::Effect,
    history::{Choice, Consent, HistoryMode, HistoryRequest, Holder},
    job::Mention,
    limits::Buckets,
    outbox::Draft,
    outgoing::Kind,
    room::RoomFacts,
};

/// What was said under an earlier and smaller promise stays under it.
pub fn promised_by_welcome(room: &RoomFacts, agent: &Agent, now: Timestamp) -> Effect {
    let mode = agent.history.mode;
    Effect::PromiseHistory {
        room: room.id.clone(),
        recaps_from: (mode != HistoryMode::Off).then(|| room.recaps_from.unwrap_or(now)),
        standing_from: (mode == HistoryMode::On).then_some(now),
    }
}

/// Tells the room once, when a prompt for one of these agents would first show more than it has been promised.
pub fn owed_notices(room: &RoomFacts, agents: &[Arc<Agent>], is_recap: bool, now: Timestamp) -> Vec<Effect> {
    let recapping = agents.first().filter(|_| is_recap && room.recaps_from.is_none());
    let is_undecided = room.standing_from.is_none() && room.history_is_on.is_none();
    let standing = agents.iter().find(|agent| agent.history.mode == HistoryMode::On && is_undecided);
    let owed = [(recapping, catalogue::RECAPS_FROM_NOW), (standing, catalogue::HISTORY_ON)].into_iter();
    let mut effects = Vec::from_iter(owed.filter_map(|(agent, text)| Some(tell(room, &agent?.ghost, text, now))));
    if !effects.is_empty() {
        effects.push(Effect::PromiseHistory {
            room: room.id.clone(),
            recaps_from: recapping.map(|_| now).or(room.recaps_from),
            standing_from: standing.map(|_| now).or(room.standing_from),
        });
    }
    effects
}

/// Whether it is worth reading the room's [`Consent`] for a prompt that is no recap.
pub fn may_have_standing_history(room: &RoomFacts, agent: &Agent) -> bool {
    agent.history.mode != HistoryMode::Off && room.history_is_on.unwrap_or(agent.history.mode == HistoryMode::On)
}

/// Since when what is said goes with each of the agent's prompts.
pub fn standing_since(room: &RoomFacts, agent: &Agent, consent: &Consent) -> Option<Timestamp> {
    match (agent.history.mode, consent.of(&room.id)) {
        (HistoryMode::Off, _) | (HistoryMode::OnRequest, None) => None,
        (_, Some(choice)) => choice.is_on.then_some(choice.chosen_at),
        (HistoryMode::On, None) => room.standing_from,
    }
}

pub fn request(command: Mention, holder: Holder, is_on: bool) -> Effect {
    let holder = match holder {
        Holder::Room => command.room_id.to_string(),
        Holder::Sender => command.sender_mxid.to_string(),
    };
    // By the later of the two clocks, so that nothing from before an `on` is shown.
    let chosen_at = command.origin_server_ts.max(command.received_at);
    Effect::RequestHistory(HistoryRequest { command, choice: Choice { holder, is_on, chosen_at } })
}

/// `is_granted` is false for a choice about the room by someone who is no moderator.
pub fn settle(
    request: &HistoryRequest,
    is_granted: bool,
    room: &RoomFacts,
    buckets: &mut Buckets,
    rules: &Rules,
    now: Timestamp,
) -> Vec<Effect> {
    let HistoryRequest { command, choice: choice @ Choice { is_on, .. } } = request;
    let response = notices::reply(
        command,
        match (is_granted, request.is_for_the_room(), is_on) {
            (false, ..) => catalogue::HISTORY_IS_FOR_MODERATORS,
            (true, true, true) => catalogue::HISTORY_ON,
            (true, true, false) => catalogue::HISTORY_OFF,
            (true, false, true) => catalogue::OPTED_IN,
            (true, false, false) => catalogue::OPTED_OUT,
        },
    );
    let response = match is_granted && request.is_for_the_room() {
        // Everyone must learn of it, as of a welcome.
        true => Some(Draft { kind: Kind::Welcome, ..response }),
        false => notices::may_tell(&command.origin(), Purpose::Response, room, buckets, rules, now).then_some(response),
    };
    let saved = is_granted.then(|| Effect::SaveHistoryChoice(room.id.clone(), choice.clone()));
    saved.into_iter().chain(response.map(Effect::from)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::history::{HistoryPolicy, Withdrawals},
        policy::fixtures::*,
    };

    fn agent(mode: HistoryMode) -> Arc<Agent> {
        Arc::new(Agent { history: HistoryPolicy { mode, ..Default::default() }, ..Agent::named("a") })
    }

    #[test]
    fn a_room_that_was_promised_less_is_told_at_the_first_use() {
        for (mode, recaps_from, is_recap, expected) in [
            (HistoryMode::OnRequest, Some(NOW), true, &[][..]),
            (HistoryMode::OnRequest, None, false, &[]),
            (HistoryMode::OnRequest, None, true, &[catalogue::RECAPS_FROM_NOW]),
            (HistoryMode::On, Some(NOW), false, &[catalogue::HISTORY_ON]),
        ] {
            let room = RoomFacts { recaps_from, ..room(&[A]) };
            assert_eq!(said(&owed_notices(&room, &[agent(mode)], is_recap, NOW)), expected);
        }
    }

    #[test]
    fn the_homeservers_copy_can_take_consent_away_and_never_give_it() {
        let room = RoomFacts { standing_from: Some(Timestamp(1)), ..room(&[A]) };
        for (mode, on_at, withdrawn_at, expected) in [
            (HistoryMode::OnRequest, None, None, None),
            (HistoryMode::OnRequest, Some(5), Some(3), Some(5)),
            (HistoryMode::OnRequest, Some(5), Some(7), None),
            (HistoryMode::Off, Some(5), None, None),
            (HistoryMode::On, None, None, Some(1)),
            (HistoryMode::On, None, Some(7), None),
        ] {
            let stored = on_at.map(|at| Choice { holder: ROOM.into(), is_on: true, chosen_at: Timestamp(at) });
            let withdrawn_at = withdrawn_at.map(|at| (ROOM.into(), Timestamp(at))).into_iter().collect();
            let consent = Consent::new(Vec::from_iter(stored), Withdrawals { withdrawn_at });
            assert_eq!(standing_since(&room, &agent(mode), &consent), expected.map(Timestamp));
        }
    }
}
