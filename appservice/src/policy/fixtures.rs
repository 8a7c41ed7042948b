//! Facts for the tests of the decisions.

use std::{fmt::Debug, str::FromStr, sync::Arc};

use sotto_common::namespace::Namespace;
use tokio::sync::watch;

use super::Rules;
use crate::model::{
    Timestamp,
    agent::{Agent, Agents},
    effect::Effect,
    event::Origin,
    job::{Arrival, Job, JobSnapshot, JobState, KnownTask, Prompt, Turn},
    outbox::StoredMessage,
    outgoing::Kind,
    room::{MembershipState, RoomFacts, RoomGhost},
};

pub const A: &str = "@agent-a:x";
pub const B: &str = "@agent-b:x";
pub const ASKER: &str = "@asker:x";
pub const OTHER: &str = "@other:x";
pub const ROOM: &str = "!room:x";
pub const NOW: Timestamp = Timestamp(1_800_000_000_000);

pub fn id<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

/// The defaults, with the agents `a` and `b` for the users of the server `x`.
pub fn rules() -> Rules {
    let agents = ["a", "b"].map(Agent::named).map(|agent| (agent.ghost.clone(), Arc::new(agent)));
    Rules {
        limits: Default::default(),
        conduct: Default::default(),
        namespace: Namespace { prefix: "agent-".into(), server: "x".into() },
        agents: watch::channel(Arc::new(Agents::from(agents))).1,
        has_sidecar: true,
    }
}

pub fn origin(sender: &str) -> Origin {
    Origin {
        event: id("$e"),
        room: id(ROOM),
        sender: id(sender),
        sent_at: NOW,
        received_at: NOW,
        arrived_as: Arrival::Clear,
    }
}

pub fn room(ghosts: &[&str]) -> RoomFacts {
    let joined = |ghost: &&str| RoomGhost {
        room_id: id(ROOM),
        ghost_mxid: id(ghost),
        state: MembershipState::Joined,
        inviter_mxid: None,
        changed_at: NOW,
        settled_at: Some(NOW),
        direct_with: None,
        counted_at: Some(NOW),
        crowded_at: None,
    };
    RoomFacts {
        id: id(ROOM),
        encrypted_since: None,
        settings_version: String::new(),
        members_version: String::new(),
        refused_at: None,
        welcomed_at: Some(NOW),
        paused_at: None,
        is_for_verification: false,
        restored_at: Timestamp(0),
        recaps_from: Some(Timestamp(0)),
        standing_from: None,
        history_is_on: None,
        open_questions: 0,
        used_slots: 0,
        ghosts: ghosts.iter().map(joined).collect(),
    }
}

pub fn pending_job() -> JobSnapshot {
    let prompt = Some(Prompt::default());
    let job = Job {
        id: Some(1),
        mention: origin(ASKER).mention(&id(A), None),
        target_fingerprint: String::new(),
        agent_version: None,
        history: Default::default(),
        state: JobState::Pending,
        turn: Turn { number: 0, began_at: NOW, prompt, placeholder: Default::default() },
    };
    JobSnapshot { job, controls: Vec::new(), messages: Vec::new() }
}

/// It has asked `$q0`, and now waits for the answer to `$q1`.
pub fn asking_job() -> JobSnapshot {
    let mut asking = pending_job();
    let task = KnownTask { id: "t".into(), context: None, called_at: NOW, question_id: None };
    asking.job.state = JobState::AwaitingInput { task, asked_at: NOW, question_sent_at: Some(NOW) };
    asking.job.turn.number = 2;
    asking.messages.extend([0, 1].map(|turn| StoredMessage {
        id: turn,
        marker: turn.to_string(),
        job_id: 1,
        turn,
        kind: Kind::Question,
        due_at: None,
        first_attempt_at: Some(NOW),
        event_id: Some(id(&format!("$q{turn}"))),
        arrival: None,
    }));
    asking
}

/// The texts of the messages that the effects store.
pub fn said(effects: &[Effect]) -> Vec<String> {
    let text = |effect: &Effect| match effect {
        Effect::Enqueue(draft) => draft.content.0.0["body"].as_str().map(Into::into),
        _ => None,
    };
    effects.iter().filter_map(text).collect()
}
