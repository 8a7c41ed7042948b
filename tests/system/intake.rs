//! The homeserver's pushes, and what is left of them on disk.

use serde_json::{Value, json};
use sotto_tests::{
    answers, http,
    installation::{DELEGATION, INTAKE, TRANSACTION, files_holding},
    pause,
    person::{Person, mention},
    proxy::Fault,
    world::World,
};

fn transaction(events: &[Value]) -> String {
    json!({ "events": events }).to_string()
}

/// A clear mention that the homeserver never pushed.
async fn unpushed(w: &World, person: &Person, room: &str, tag: &str) -> Value {
    let mut event = person.stored(room, &person.say(room, "a template").await).await;
    event["event_id"] = format!("${tag}").into();
    event["content"] = mention(&w.ghost, &format!("/say-{tag}"));
    event
}

async fn metrics(w: &World) -> String {
    http().get(&w.sotto.metrics_url).send().await.unwrap().text().await.unwrap()
}

#[tokio::test]
async fn an_encrypted_mention_gets_one_encrypted_answer_and_one_audit_record() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let asked = owner.mention(&room, &w.ghost, "/say-hello").await;
    let answer = owner.hears(&room, &w.ghost, "said-hello.").await;

    assert!(answer.was_encrypted);
    assert_eq!(owner.read(&room, answer.original_id()).await.replies_to(), Some(&*asked));
    assert_eq!((&answer.shown()["msgtype"], &answer.shown()["m.automated"]), (&json!("m.notice"), &json!(true)));
    assert_eq!(answer.shown()["m.mentions"], json!({}));
    let [call] = &w.calls("")[..] else { panic!("not one call") };
    assert_eq!(
        (&call["parts"], &call["metadata"]["matrix_sender"]),
        (&json!([{"text": "/say-hello"}]), &json!(owner.id))
    );

    let mut record = w.sotto.audited(DELEGATION, &asked).await;
    for varying in ["target_fingerprint", "a2a_context_id", "duration_ms"] {
        assert!(!record.as_object_mut().unwrap().remove(varying).unwrap().is_null());
    }
    let expected = json!({
        "audit_schema": DELEGATION, "matrix_event_id": asked, "room_id": room, "sender_mxid": owner.id,
        "ghost_mxid": w.ghost, "agent_version": "7.1", "a2a_attempted": true, "a2a_task_id": null,
        "reply_event_id": answer.original_id(), "outcome": "ok", "terminal_stage": "reply_pending", "terminal_reason": "answered",
        "history_messages": 0,
    });
    assert_eq!(record, expected);
    w.kept_its_promises(&owner).await;
}

#[tokio::test]
async fn an_acknowledgement_waits_for_nobody_and_survives_a_kill() {
    let mut w = World::start().await;
    let (owner, room) = w.clear_room().await;
    let event = unpushed(&w, &owner, &room, "durable").await;
    w.sotto.sidecar.kill();
    let frozen = (w.homeserver.inject("", Fault::Hold), w.agent.inject("", Fault::Hold));
    assert_eq!(w.push("t", transaction(&[event])).await, 200);
    w.sotto.kill();
    drop(frozen);
    w.sotto.start().await;
    owner.hears(&room, &w.ghost, "said-durable.").await;
}

#[tokio::test]
async fn a_storage_failure_is_not_acknowledged_and_the_retry_loses_nothing() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    let body = transaction(&[unpushed(&w, &owner, &room, "retried").await]);
    w.sotto.ledger("ALTER TABLE bridge_ledger RENAME TO broken").await;
    assert_eq!(w.push("t", body.clone()).await, 503);
    assert!(!answers(&format!("{}/healthz", w.sotto.url)).await);
    w.sotto.ledger("ALTER TABLE broken RENAME TO bridge_ledger").await;
    assert_eq!(w.push("t", body).await, 200);
    owner.hears(&room, &w.ghost, "said-retried.").await;
}

#[tokio::test]
async fn only_a_bad_token_or_a_bad_body_is_refused() {
    let w = World::start().await;
    let url = format!("{}/_matrix/app/v1/transactions/1", w.sotto.url);
    assert_eq!(http().put(&url).body(transaction(&[])).send().await.unwrap().status(), 401);
    assert_eq!(http().put(&url).bearer_auth(w.as_token()).body(transaction(&[])).send().await.unwrap().status(), 403);
    for not_a_transaction in ["", "{", "{}", r#"{"events": 7}"#] {
        assert_eq!(w.push("1", not_a_transaction).await, 400);
    }
    let padded = |size: usize| format!(r#"{{"events": []{}}}"#, " ".repeat(size - 14));
    assert_eq!(w.push("1", padded(32 << 20)).await, 200);
    assert_eq!(w.push("1", padded((32 << 20) + 1)).await, 413);
    assert_eq!(w.push("%00", transaction(&[])).await, 200);
}

#[tokio::test]
async fn malformed_events_are_counted_and_the_good_one_among_them_is_answered() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    let mut good = unpushed(&w, &owner, &room, "good").await;
    good["content"]["body"] = "a NUL \u{0} is text too /say-good".into();
    let with = |key: &str, value: &str| {
        let mut event = good.clone();
        event[key] = "HERE".into();
        event.to_string().replace(r#""HERE""#, value)
    };
    let bad = [
        "7".into(),
        r#"{"type": 7}"#.into(),
        with("event_id", r#""$nul\u0000""#),
        with("origin_server_ts", "1e99"),
        with("content", r#"{"body": "\ud800"}"#),
        with("content", &format!(r#"{{"deep": {}{}}}"#, "[".repeat(20_000), "]".repeat(20_000))),
    ];
    assert_eq!(w.push("t", format!(r#"{{"events": [{}, {good}]}}"#, bad.join(","))).await, 200);
    owner.hears(&room, &w.ghost, "said-good.").await;
    assert!(metrics(&w).await.contains("sotto_events_malformed_total 6\n"));
}

#[tokio::test]
async fn the_event_id_is_the_identity_whatever_the_transaction() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    let (first, second) = (unpushed(&w, &owner, &room, "one").await, unpushed(&w, &owner, &room, "two").await);
    let (mut aged, mut impostor) = (first.clone(), first.clone());
    aged["unsigned"]["age"] = 99.into();
    impostor["sender"] = "@someone:localhost".into();
    for (id, event) in [("1", &first), ("1", &first), ("1", &aged), ("2", &first), ("1", &second), ("3", &impostor)] {
        assert_eq!(w.push(&format!("t{id}"), transaction(std::slice::from_ref(event))).await, 200);
    }
    owner.hears(&room, &w.ghost, "said-two.").await;
    assert_eq!(w.calls("/say-one").len(), 1);
    assert_eq!(w.sotto.audited(TRANSACTION, "$one").await["transaction_id"], "t3");
    assert_eq!(w.sotto.audit(TRANSACTION).len(), 1);
}

#[tokio::test]
async fn garbage_and_unknown_algorithms_are_denied_and_hold_up_nothing() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let mut garbage = owner.seal(&room, mention(&w.ghost, "/say-never")).await;
    garbage["ciphertext"] = "bm90IG1lZ29sbQ".into();
    let unknown = json!({"algorithm": "org.example.rot13", "ciphertext": "uryyb", "session_id": "s"});
    for (content, reason) in [(garbage, "undecryptable"), (unknown, "unsupported_encryption")] {
        let event = owner.send_as_is(&room, "m.room.encrypted", content).await;
        assert_eq!(w.sotto.audited(INTAKE, &event).await["terminal_reason"], reason);
    }
    w.answered(&owner, &room, "after").await;
    assert!(metrics(&w).await.contains(r#"sotto_envelopes_lost_total{outcome="denied",reason="undecryptable"} 1"#));
}

#[tokio::test]
async fn no_file_keeps_a_message_or_a_ciphertext_and_no_log_a_token() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    owner.say(&room, "smalltalkmarker").await;
    let stalled = w.agent.inject("messageId", Fault::Hold);
    let asked = owner.mention(&room, &w.ghost, &format!("{} /say-answermarker", "promptmarker ".repeat(2_000))).await;
    stalled.caught().await;
    assert_eq!(files_holding(&w.folder, "smalltalkmarker"), [] as [std::path::PathBuf; 0]);
    drop(stalled);
    w.sotto.audited(DELEGATION, &asked).await;
    let _kept = owner.withhold_keys(&room).await;
    let waiting = owner.say(&room, "waiting").await;
    w.sotto.lacks_the_key_of(&waiting).await;
    pause(2).await;

    let ciphertext = owner.stored(&room, &waiting).await["content"].take();
    let (sealed, session) =
        (&ciphertext["ciphertext"].as_str().unwrap()[..40], ciphertext["session_id"].as_str().unwrap());
    for text in ["promptmarker", "answermarker", sealed, session, &w.as_token(), "hs-token"] {
        assert_eq!(files_holding(&w.folder, text), [] as [std::path::PathBuf; 0], "{text}");
    }
    assert!(w.agent.seen("smalltalkmarker").is_empty());
    assert!(!files_holding(&w.folder, &asked).is_empty(), "the search finds nothing at all");
}

#[tokio::test]
async fn a_user_query_knows_the_configured_ghosts_only() {
    let w = World::start().await;
    let token = w.as_token().replace("as-", "hs-");
    for (user, status) in [(w.ghost.clone(), 200), (w.ghost.replace("-a:", "-unknown:"), 404)] {
        let query = http().get(format!("{}/_matrix/app/v1/users/{user}", w.sotto.url)).bearer_auth(&token);
        assert_eq!(query.send().await.unwrap().status(), status);
    }
}
