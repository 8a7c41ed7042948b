//! Each framework's own server, recorded by `tests/python/record.py` in front of the scripted model.

use super::*;
use crate::model::{catalogue, job::JobEnd, update::TaskState};

const ANSWER: &str = "We have two red pens and two red pads.";
const RECORDINGS: [(&str, &str); 7] = [
    ("adk", include_str!("recordings/adk.jsonl")),
    ("ag2", include_str!("recordings/ag2.jsonl")),
    ("agno", include_str!("recordings/agno.jsonl")),
    ("langgraph", include_str!("recordings/langgraph.jsonl")),
    ("microsoft", include_str!("recordings/microsoft.jsonl")),
    ("pydantic_ai", include_str!("recordings/pydantic_ai.jsonl")),
    ("strands", include_str!("recordings/strands.jsonl")),
];

fn events(framework: &str, script: &str, call: &str) -> Vec<Value> {
    let (_, recording) = RECORDINGS.iter().find(|(name, _)| *name == framework).unwrap();
    let lines = recording.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["script"] == script && line["call"] == call).map(|mut line| line["body"].take()).collect()
}

/// The turn as it is streamed, as it is polled, and as it is polled once its stream has broken at each place.
fn every_way(script: &str) -> Vec<(String, Turn)> {
    let mut turns = Vec::new();
    for (framework, _) in RECORDINGS {
        let (stream, poll) = (events(framework, script, "stream"), events(framework, script, "poll"));
        turns.push((format!("{framework} {script}, streamed"), Turn::of(script, &stream)));
        for cut in 0..=stream.len() {
            let turn = Turn::of(script, &[&stream[..cut], &poll].concat());
            turns.push((format!("{framework} {script}, polled after {cut} events"), turn));
        }
    }
    turns
}

#[test]
fn the_answer_is_whole_and_stands_once() {
    for (name, turn) in every_way("answer").into_iter().chain(every_way("reason")) {
        assert_eq!(turn.text(), ANSWER, "{name}");
    }
    for (name, turn) in every_way("tool") {
        assert_eq!(turn.text().trim_start_matches("Let me check. "), ANSWER, "{name}");
    }
}

#[test]
fn no_reasoning_argument_result_or_error_is_ever_shown() {
    for (name, turn) in ["reason", "tool", "refuse"].into_iter().flat_map(every_way) {
        assert!(!format!("{:?} {}", turn.placeholders, turn.text()).contains("marker"), "{name}");
    }
}

#[test]
fn tokens_grow_the_draft_and_a_tool_shows_by_its_name() {
    for framework in ["ag2", "agno", "langgraph", "pydantic_ai", "strands"] {
        let placeholders = Turn::of("", &events(framework, "answer", "stream")).placeholders;
        assert!(placeholders.contains(&"We have two red pens and two\n\n⏳ Still writing…".into()), "{framework}");
    }
    for (framework, expected) in
        [("adk", "Working on it: Using read_stock…"), ("agno", "Let me check.\n\n⏳ Using read_stock…")]
    {
        assert!(
            Turn::of("", &events(framework, "tool", "stream")).placeholders.contains(&expected.into()),
            "{framework}"
        );
    }
}

#[test]
fn a_models_error_fails_the_task() {
    for (name, turn) in every_way("refuse") {
        assert_eq!(turn.text(), catalogue::job_ended(JobEnd::AgentFailed), "{name}");
    }
    let error = Turn::of("", &events("adk", "refuse", "stream")).transcript.error().unwrap();
    assert!(error.0.contains("errormarker"));
}

#[test]
fn a_question_says_what_it_is_about_even_after_a_poll_that_does_not() {
    for framework in ["adk", "agno", "langgraph", "strands"] {
        let turn = Turn::of("", &[events(framework, "order", "stream"), events(framework, "order", "poll")].concat());
        assert_eq!(turn.transcript.state(), TaskState::InputRequired);
        assert!(text_of(&present(|room| room.question(&turn.transcript)).bodies).contains("pens"), "{framework}");
    }
}

#[test]
fn after_a_question_only_the_new_turn_is_the_answer() {
    let question_id = Some(Turn::of("", &events("adk", "order", "stream")).transcript.question().id);
    for call in ["answer stream", "answer poll"] {
        let turn = Turn::after(
            Earlier { question_id: question_id.clone(), ..Earlier::default() },
            &events("adk", "order", call),
        );
        assert_eq!(turn.text(), ANSWER);
    }
}
