//! Shapes that the specification allows, and that samples and hand-written agents use.

use serde_json::json;

use super::*;
use crate::model::{catalogue, job::JobEnd};

const TOKENS: [&str; 9] = ["One", " by", " one", ",", " step", " by", " step", ".", " Ok"];

fn said(texts: &[&str]) -> Value {
    json!({ "role": "agent", "parts": Vec::from_iter(texts.iter().map(|text| json!({ "text": text }))) })
}

fn status(state: &str, texts: &[&str]) -> Value {
    json!({ "taskId": "t", "status": { "state": state, "message": said(texts) } })
}

fn working(text: &str) -> Value {
    status("working", &[text])
}

fn completed(text: &str) -> Value {
    status("completed", &[text])
}

fn artifact(id: &str, text: &str, append: bool) -> Value {
    json!({ "taskId": "t", "append": append, "artifact": { "artifactId": id, "parts": [{ "text": text }] } })
}

fn snapshot(state: &str, artifacts: &[(&str, &str)], history: &[&str]) -> Value {
    let artifacts = Vec::from_iter(artifacts.iter().map(|(id, text)| artifact(id, text, false)["artifact"].take()));
    let history = Vec::from_iter(history.iter().map(|text| said(&[text])));
    json!({ "id": "t", "status": { "state": state }, "artifacts": artifacts, "history": history })
}

#[test]
fn tokens_in_any_shape_grow_one_text_which_no_copy_doubles() {
    let whole = TOKENS.concat();
    let so_far = |place: usize| TOKENS[..=place].concat();
    type Shape<'a> = &'a dyn Fn(usize, &str) -> Value;
    let shapes: [Shape; 6] = [
        &|_, token| working(token),
        &|place, _| working(&so_far(place)),
        &|_, token| said(&[token]),
        &|place, token| artifact("a", token, place > 0),
        &|place, _| artifact("a", &so_far(place), false),
        &|place, token| artifact(&place.to_string(), token, false),
    ];
    for (number, shape) in shapes.iter().enumerate() {
        let tokens = Vec::from_iter(TOKENS.iter().enumerate().map(|(place, token)| shape(place, token)));
        for end in [
            vec![status("completed", &[])],
            vec![completed(&whole)],
            vec![completed("Task finished.")],
            vec![working(&whole), status("completed", &[])],
            vec![artifact("whole", &whole, false), completed(&whole)],
            vec![snapshot("completed", &[], &[&whole])],
            vec![snapshot("completed", &[], &[])],
        ] {
            let turn = Turn::of("", &[tokens.clone(), end.clone()].concat());
            assert_eq!(turn.text(), whole, "shape {number}, then {end:?}");
            assert_eq!(turn.placeholders[5], "One by one, step by\n\n⏳ Still writing…", "shape {number}");
        }
    }
}

#[test]
fn the_answer_is_found_and_only_progress_echoes_and_stock_phrases_are_left_out() {
    let data = |id: &str| json!({ "artifact": { "artifactId": id, "parts": [{ "data": true }] } });
    let end = status("completed", &[]);
    for (events, expected) in [
        (vec![working("Searching..."), working("Reading the rates."), completed("42")], "42"),
        (vec![working("step 1"), working("step 2"), working("It is 42."), end.clone()], "It is 42."),
        (vec![working("42"), completed("Task completed successfully.")], "42"),
        (vec![working("It is 42."), completed("Anything else?")], "It is 42.\n\nAnything else?"),
        (vec![working("Searching…"), completed("Done.")], "Done."),
        (vec![artifact("a", "Report", false), completed("Sent to 3 people.")], "Report\n\nSent to 3 people."),
        (vec![artifact("a", "I cannot say", false), completed("no")], "I cannot say\n\nno"),
        (
            vec![working("Searching"), artifact("a", "PASS", false), artifact("b", "PASS", false), end.clone()],
            "PASS\n\nPASS",
        ),
        (vec![data("a"), data("b"), end.clone()], "```json\ntrue\n```\n\n```json\ntrue\n```"),
        (vec![said(&["First, this."]), said(&["Then that."]), end.clone()], "First, this.\n\nThen that."),
        (vec![status("completed", &["A:", "ok", "B:", "ok"])], "A:\n\nok\n\nB:\n\nok"),
        (vec![artifact("a", "the prompt", false), artifact("b", "Yes.", false), completed("the prompt")], "Yes."),
        (vec![status("completed", &["the prompt", "Yes."])], "Yes."),
        (vec![completed("the prompt")], "the prompt"),
        (
            vec![
                working("<think>"),
                working("Hm."),
                working("So it is."),
                working("</think>"),
                working("Yes."),
                end.clone(),
            ],
            "Yes.",
        ),
        (vec![artifact("a", "It is", true), snapshot("completed", &[], &["It is 42."])], "It is 42."),
        (vec![artifact("a", "It is 42.", true), snapshot("completed", &[("a", "It is")], &[])], "It is 42."),
        (vec![completed("Task completed successfully")], catalogue::job_ended(JobEnd::EmptyAnswer)),
    ] {
        assert_eq!(Turn::of("the prompt", &events).text(), expected);
    }
}

#[test]
fn progress_replaces_one_line_beneath_the_draft() {
    let events = [
        working("Step 1"),
        working("Step 2"),
        artifact("a", "So", true),
        working("Step 1"),
        artifact("a", " far", true),
    ];
    let expected = [
        "Working on it: Step 1",
        "Working on it: Step 2",
        "So\n\n⏳ Still writing…",
        "So\n\n⏳ Step 1",
        "So far\n\n⏳ Still writing…",
    ];
    assert_eq!(Turn::of("", &events).placeholders, expected);
}

#[test]
fn a_cancel_or_a_failure_keeps_the_text_so_far() {
    for (state, sentence) in
        [("canceled", "This request was cancelled."), ("failed", "The agent could not complete this request.")]
    {
        let turn = Turn::of("", &[artifact("a", "```\nSo far", true), status(state, &["errormarker"])]);
        assert_eq!(turn.text(), format!("```\nSo far\n\n⚠️ {sentence} The text above is unfinished."));
        assert!(turn.outcome().bodies[0].html.as_ref().unwrap().0.contains("</pre>\n<p><em>⚠️"));
        assert_eq!(Turn::of("", &[working("Searching…"), status(state, &[])]).text(), sentence);
    }
}

#[test]
fn what_was_shown_before_a_question_is_not_shown_again() {
    let question =
        Turn::of("", &[artifact("a", "A plan.", false), status("input-required", &["Go on?"])]).transcript.question();
    assert_eq!([&question.preamble.0, &question.text.0], ["A plan.", "Go on?"]);
    for (polled, expected) in [
        (snapshot("completed", &[("a", "A plan."), ("b", "It ran.")], &[]), "It ran."),
        (snapshot("completed", &[("a", "A plan.")], &["It ran."]), "It ran."),
        (snapshot("completed", &[("a", "Another plan.")], &[]), "Another plan."),
        (snapshot("completed", &[("a", "A plan.")], &[]), "A plan."),
    ] {
        let earlier = Earlier { shown_before_questions: question.shown.clone(), ..Earlier::default() };
        assert_eq!(Turn::after(earlier, &[polled]).text(), expected);
    }
}

#[test]
fn a_draft_outlives_a_restart_but_is_not_passed_off_as_complete() {
    let earlier = || Earlier { draft: Private("So far".into()), ..Earlier::default() };
    let turn = Turn::after(earlier(), &[snapshot("working", &[], &[]), snapshot("completed", &[], &[])]);
    assert_eq!(turn.placeholders[0], "So far\n\n⏳ Still writing…");
    assert_eq!(turn.text(), format!("So far|{}", catalogue::MAY_BE_CUT_SHORT));
    assert_eq!(Turn::after(earlier(), &[snapshot("completed", &[], &["So far, so good."])]).text(), "So far, so good.");
}

#[test]
fn no_piece_of_a_streamed_credential_is_shown() {
    let text = format!("The key is ghp_{} now.", "Zq7".repeat(12));
    for size in [1, 3, 5, 17] {
        let pieces = Vec::from_iter(text.as_bytes().chunks(size).map(|piece| working(str::from_utf8(piece).unwrap())));
        let turn = Turn::of("", &[pieces, vec![status("completed", &[])]].concat());
        assert!(!turn.placeholders.concat().contains(['Z', 'q', '7']), "{:?}", turn.placeholders);
        assert_eq!(turn.text(), format!("The key is (credential masked) now.|{}", catalogue::MASKED));
    }
}

#[test]
fn a_text_that_is_sent_again_with_each_token_is_kept_once() {
    let mut transcript = Transcript::default();
    let mut text = String::new();
    for _ in 0..300 {
        text.push_str(&"word ".repeat(200));
        transcript.apply(read_response(&working(&text).to_string()).unwrap());
    }
    assert!(!transcript.is_too_large() && transcript.draft().0 == text);
    (0..120).for_each(|_| transcript.apply(read_response(&artifact("a", &text, true).to_string()).unwrap()));
    assert!(transcript.is_too_large());
}

#[test]
fn a_link_cannot_break_out_and_a_picture_takes_its_artifacts_name() {
    let png = "iVBORw0KGgoAAAANSUhEUgAAAAMAAAAC";
    let parts = json!([{ "url": "https://a.example/>) [x](y", "filename": "a]b" }, { "raw": png }]);
    let turn = Turn::of("", &[json!({ "artifact": { "name": "chart", "parts": parts } }), status("completed", &[])]);
    assert_eq!(turn.text(), r"[a)b](<https://a.example/\>) [x](y>)");
    let content = crate::model::outgoing::Content::file(&turn.outcome().files[0]).0.0;
    assert_eq!(
        [&content["filename"], &content["info"]["w"], &content["info"]["h"]],
        [&json!("chart.png"), &json!(3), &json!(2)]
    );
}
