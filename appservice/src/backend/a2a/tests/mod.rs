//! From the wire to the room: what is shown for the streams of real frameworks, and for shapes that others send.

mod recorded;
mod shapes;

use serde_json::Value;

use super::read_response;
use crate::{
    model::{
        Private,
        agent::Agent,
        job::{AgentIds, Outcome},
        outgoing::Body,
        placeholder::Placeholder,
        transcript::{Earlier, Transcript},
    },
    policy::presentation::Presentation,
};

/// One turn, with the placeholder as it was after each event.
struct Turn {
    transcript: Transcript,
    placeholders: Vec<String>,
}

impl Turn {
    fn of(prompt: &str, events: &[Value]) -> Self {
        Self::after(Earlier { prompt: Private(prompt.into()), ..Earlier::default() }, events)
    }

    fn after(earlier: Earlier, events: &[Value]) -> Self {
        let mut turn = Self { transcript: Transcript::new(AgentIds::default(), earlier), placeholders: Vec::new() };
        for update in events.iter().flat_map(|event| read_response(&event.to_string())) {
            turn.transcript.apply(update);
            let placeholder = present(|room| room.placeholder(&turn.transcript, &Placeholder::default()));
            turn.placeholders.push(placeholder.body().plain.0);
        }
        turn
    }

    fn outcome(&self) -> Outcome {
        present(|room| room.outcome(&self.transcript))
    }

    fn text(&self) -> String {
        text_of(&self.outcome().bodies)
    }
}

fn present<T>(show: impl FnOnce(Presentation) -> T) -> T {
    show(Presentation::new(Some(&Agent::named("a")), false))
}

fn text_of(bodies: &[Body]) -> String {
    Vec::from_iter(bodies.iter().map(|body| &*body.plain.0)).join("|")
}
