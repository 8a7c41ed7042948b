//! How an agent and its policy are shown.

use serde_json::{Map, Value, json};

use crate::model::{
    agent::Agent,
    policy::{BRIDGE_PUPPETS, RoomRules, Senders},
};

pub fn record(agent: &Agent) -> Value {
    let policy = &agent.policy;
    let rules =
        |rules: &RoomRules| json!({ "encryption": <&str>::from(rules.encryption), "daily_budget": rules.daily_budget });
    json!({
        "name": agent.name, "ghost_mxid": agent.ghost, "url": address(agent),
        "allow": names(&policy.allow), "deny_senders": names(&policy.deny), "blocked_bridges": BRIDGE_PUPPETS,
        "allow_rooms": policy.rooms, "encryption": <&str>::from(policy.everywhere.encryption),
        "daily_budget": policy.everywhere.daily_budget, "daily_budget_per_person": policy.daily_budget_per_person,
        "rooms": Map::from_iter(policy.exceptions.iter().map(|(room, own)| (room.to_string(), rules(own)))),
        "credential_scan": <&str>::from(policy.credential_scan),
        "history": <&str>::from(agent.history.mode), "file_types": agent.files.types,
    })
}

pub fn describe(agent: &Agent) -> String {
    let policy = &agent.policy;
    let listed = |items: Vec<String>, or_else: &str| if items.is_empty() { or_else.into() } else { items.join(", ") };
    let limit = |budget: Option<u32>| budget.map_or("any number".into(), |budget| budget.to_string());
    let rules = |rules: &RoomRules| {
        format!("encryption: {}; prompts a day: {}", <&str>::from(rules.encryption), limit(rules.daily_budget))
    };
    let denied = [names(&policy.deny), vec!["bridges' users whom `allow` does not name".into()]].concat();
    let rooms = policy.rooms.as_ref().map(|rooms| listed(rooms.iter().map(ToString::to_string).collect(), "none"));
    let mut exceptions =
        Vec::from_iter(policy.exceptions.iter().map(|(room, own)| ("in one room", format!("{room}: {}", rules(own)))));
    exceptions.sort();
    let lines = [
        ("agent", address(agent)),
        ("who may invoke", listed(names(&policy.allow), "nobody")),
        ("who may not", denied.join(", ")),
        ("for each person", format!("prompts a day: {}", limit(policy.daily_budget_per_person))),
        ("credential scan", <&str>::from(policy.credential_scan).into()),
        ("history", <&str>::from(agent.history.mode).into()),
        ("rooms", rooms.unwrap_or("any".into())),
        ("in each room", rules(&policy.everywhere)),
    ];
    let line = |(label, value)| format!("\n  {:<16} {value}", format!("{label}:"));
    agent.ghost.to_string() + &String::from_iter(lines.into_iter().chain(exceptions).map(line))
}

/// The rest of a URL can hold a credential.
fn address(agent: &Agent) -> String {
    format!("{}{}", agent.url.origin().ascii_serialization(), agent.url.path())
}

fn names(senders: &[Senders]) -> Vec<String> {
    senders.iter().map(ToString::to_string).collect()
}
