//! How a task that takes its time shows itself.

use reqwest::Method;
use serde_json::{Value, json};
use sotto_tests::{eventually, installation::DELEGATION, pause, proxy::Fault, world::World};

on_both_versions! {
    async fn a_slow_task_types_then_posts_a_placeholder_that_survives_a_kill_and_becomes_the_answer(agent) {
        let mut w = World::speaking(agent, &[("notify_after", "3s")]).await;
        let (owner, room) = w.room().await;
        let asked = owner.mention(&room, &w.ghost, "/work-5-slow").await;
        w.homeserver.sees("/typing/ true").await;
        let placeholder = owner.hears(&room, &w.ghost, "Working on it").await;
        assert_eq!(placeholder.replies_to(), Some(&*asked));
        w.sotto.restart().await;
        let answer = owner.hears(&room, &w.ghost, "said-slow.").await;
        assert_eq!((answer.original_id(), &answer.shown()["m.mentions"]), (placeholder.id(), &json!({})));

        let ping = owner.hears(&room, &w.ghost, "has finished").await;
        let expected = [json!("m.text"), json!({"user_ids": [owner.id]}), json!(true)];
        assert_eq!(["msgtype", "m.mentions", "m.automated"].map(|key| ping.content()[key].clone()), expected);
        assert_eq!(w.sotto.audited(DELEGATION, &asked).await["reply_event_id"], placeholder.id());
        assert_eq!(w.calls("").len(), 1);
        w.kept_its_promises(&owner).await;
    }

    async fn a_stream_is_shown_in_coalesced_edits_and_picked_up_after_a_kill(agent) {
        let mut w = World::speaking(&format!("{agent}-stream"), &[]).await;
        let (owner, room) = w.room().await;
        owner.mention(&room, &w.ghost, "/stream-90-streamed").await;
        let first = owner.hears(&room, &w.ghost, "c0 c1").await;
        assert!(w.agent.seen("POST").len() == 1, "it was polled");
        w.sotto.restart().await;
        let answer = owner.hears(&room, &w.ghost, "said-streamed.").await;
        let whole: String = (0..90).map(|n| format!("c{n} ")).collect();
        assert_eq!((answer.text(), answer.original_id()), (&*format!("{whole}said-streamed."), first.original_id()));

        let tried = w.sotto.ledger("SELECT CAST(first_attempt_at AS TEXT) FROM bridge_outbox WHERE kind = 'status' ORDER BY id").await;
        let tried: Vec<i64> = tried.iter().map(|row| row[0].parse().unwrap()).collect();
        assert!(tried.len() >= 3 && tried.windows(2).all(|pair| pair[1] - pair[0] >= 1_000), "{tried:?}");
        assert_eq!((w.calls("").len(), w.agent.seen("ubscribe").len()), (1, usize::from(agent.starts_with("/1.0"))));
    }

    async fn progress_replaces_the_placeholders_line_all_the_way_and_opens_no_thread(agent) {
        let w = World::speaking(&format!("{agent}-stream"), &[]).await;
        let (owner, room) = w.room().await;
        owner.mention(&room, &w.ghost, "/notes-done").await;
        let answer = owner.hears(&room, &w.ghost, "said-done.").await;
        let said = owner.heard(&room, &w.ghost).split_off(1);
        assert!(said.iter().all(|heard| heard.original_id() == answer.original_id()) && answer.text() == "said-done.");
        assert_eq!(owner.hears(&room, &w.ghost, "step 4").await.text(), "Working on it: step 4");
    }

    async fn a_cancel_keeps_the_text_so_far_even_after_a_kill(agent) {
        let mut w = World::speaking(&format!("{agent}-stream"), &[]).await;
        let (owner, room) = w.room().await;
        owner.mention(&room, &w.ghost, "/stream-6000-never").await;
        let draft = owner.hears(&room, &w.ghost, "c0 c1").await;
        assert!(draft.text().ends_with("Still writing…"));
        w.sotto.restart().await;
        owner.say(&room, "!cancel").await;
        let end = owner.hears(&room, &w.ghost, "was cancelled. The text above is unfinished.").await;
        assert!(end.text().starts_with("c0 c1") && end.original_id() == draft.original_id());
    }
}

#[tokio::test]
async fn an_answer_whose_placeholder_was_deleted_is_a_new_message() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let busy = w.agent.inject("messageId", Fault::Hold);
    let asked = owner.mention(&room, &w.ghost, "/say-anew").await;
    let placeholder = owner.hears(&room, &w.ghost, "Working on it").await;
    owner.redact(&room, placeholder.id()).await;
    drop(busy);
    let answer = owner.hears(&room, &w.ghost, "said-anew.").await;
    assert_eq!((answer.replies_to(), answer.original_id()), (Some(&*asked), answer.id()));
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["reply_event_id"], answer.id());
}

#[tokio::test]
async fn a_polled_task_holds_no_worker_and_a_queued_job_says_so() {
    let w = World::speaking("/1.0-rpc-stream", &[("concurrency", "1")]).await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let long = owner.mention(&room, &w.ghost, "/work-600-never").await;
    let queued = owner.mention(&room, &w.ghost, "/say-queued").await;
    assert_eq!(owner.hears(&room, &w.ghost, "is queued").await.replies_to(), Some(&*queued));
    w.answered(&guest, &room, "meanwhile").await;
    w.sotto.job_reaches(&long, "awaiting_task").await;
}

#[tokio::test]
async fn a_placeholder_is_pinned_while_it_runs_if_the_ghost_has_the_power() {
    let w = World::with(&[("pin_placeholders", "true")]).await;
    let (owner, room) = w.room().await;
    owner.mention(&room, &w.ghost, "/work-3-powerless").await;
    w.homeserver.sees("PUT m.room.pinned_events").await;
    owner.hears(&room, &w.ghost, "said-powerless.").await;

    owner.set_state(&room, "m.room.pinned_events", json!({ "pinned": ["$theirs"] })).await;
    owner.set_state(&room, "m.room.power_levels", json!({ "users": { &w.ghost: 50 } })).await;
    let pins = async || {
        owner.call(Method::GET, &format!("rooms/{room}/state/m.room.pinned_events/"), Value::Null).await["pinned"]
            .take()
    };
    let busy = w.agent.inject("messageId", Fault::Hold);
    let asked = owner.mention(&room, &w.ghost, "/say-pinned").await;
    eventually("the pin", async || pins().await.as_array().unwrap().len() == 2).await;
    drop(busy);
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["outcome"], "ok");
    assert_eq!(pins().await, json!(["$theirs"]));
}

#[tokio::test]
async fn the_outage_notice_stays_back_while_sotto_lives_and_speaks_when_it_dies() {
    let mut w = World::with(&[("outage_notice_after", "4s")]).await;
    let (owner, room) = w.room().await;
    let asked = owner.mention(&room, &w.ghost, "/work-8-alive").await;
    w.sotto.audited(DELEGATION, &asked).await;
    w.homeserver.sees("/delayed_events/ /cancel").await;
    pause(5).await;
    assert_eq!(owner.times_heard(&room, &w.ghost, "stopped responding"), 0);

    w.homeserver.forget();
    owner.mention(&room, &w.ghost, "/work-600-never").await;
    w.homeserver.sees("/delayed_events/ /restart").await;
    w.sotto.kill();
    assert!(owner.hears(&room, &w.ghost, "stopped responding").await.was_encrypted);
}
