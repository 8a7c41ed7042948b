//! Cancels, and answers to an agent's questions.

use serde_json::{Value, json};
use sotto_tests::{
    eventually,
    installation::DELEGATION,
    pause,
    person::{Person, mention, replying},
    proxy::Fault,
    world::World,
};

/// Matches a cancel in every dialect.
const CANCEL: &str = "POST ancel";

fn cross(target: &str) -> Value {
    json!({ "m.relates_to": { "rel_type": "m.annotation", "event_id": target, "key": "❌" } })
}

async fn running(w: &World, asker: &Person, room: &str) -> String {
    let asked = asker.mention(room, &w.ghost, "/work-600-never").await;
    w.sotto.job_reaches(&asked, "awaiting_task").await;
    asked
}

async fn is_cancelled(w: &World, asked: &str) {
    assert_eq!(w.sotto.audited(DELEGATION, asked).await["outcome"], "cancelled");
}

on_both_versions! {
    async fn the_asker_cancels_by_a_cross_a_command_or_a_redaction(agent) {
        let w = World::speaking(&format!("{agent}-stream"), &[]).await;
        let (owner, room) = w.room().await;
        let asker = w.guest("asker", &owner, &room).await;

        let asked = running(&w, &asker, &room).await;
        let placeholder = asker.hears(&room, &w.ghost, "Working on it").await;
        asker.send_as_is(&room, "m.reaction", cross(placeholder.id())).await;
        assert_eq!(asker.hears(&room, &w.ghost, "was cancelled").await.original_id(), placeholder.id());
        is_cancelled(&w, &asked).await;

        let asked = running(&w, &asker, &room).await;
        asker.send_encrypted(&room, "m.reaction", cross(&asked)).await;
        is_cancelled(&w, &asked).await;
        let asked = running(&w, &asker, &room).await;
        asker.say(&room, "!cancel").await;
        is_cancelled(&w, &asked).await;
        let asked = running(&w, &asker, &room).await;
        asker.redact(&room, &asked).await;
        is_cancelled(&w, &asked).await;
        assert_eq!(w.agent.seen(CANCEL).len(), 4);
    }

    async fn only_the_askers_reply_or_next_message_continues_the_task(agent) {
        let mut w = World::speaking(agent, &[]).await;
        let (owner, room) = w.room().await;
        let guest = w.guest("guest", &owner, &room).await;
        let asked = owner.mention(&room, &w.ghost, "/ask-colour").await;
        let question = owner.hears(&room, &w.ghost, "which-colour?").await;
        assert_eq!((&question.content()["msgtype"], &question.content()["m.mentions"]), (&json!("m.text"), &json!({"user_ids": [owner.id]})));
        owner.hears(&room, &w.ghost, "So far, so good.").await;
        w.sotto.restart().await;

        guest.post(&room, replying(question.id(), mention(&w.ghost, "red /say-guest"))).await;
        guest.hears(&room, &w.ghost, "said-guest.").await;
        owner.say(&room, "let me think").await;
        owner.post(&room, replying(question.id(), json!({ "msgtype": "m.text", "body": "teal" }))).await;
        owner.hears(&room, &w.ghost, "said-colour. teal").await;
        assert_eq!(w.calls("teal")[0]["taskId"], w.sotto.audited(DELEGATION, &asked).await["a2a_task_id"]);
        assert!(w.calls("/say-guest")[0]["taskId"].is_null());

        owner.mention(&room, &w.ghost, "/ask-size").await;
        owner.hears(&room, &w.ghost, "which-size?").await;
        owner.mention(&room, &w.ghost, "large").await;
        owner.hears(&room, &w.ghost, "said-size. large").await;
        assert_eq!((w.calls("").len(), owner.times_heard(&room, &w.ghost, "which-")), (5, 2));
    }

    async fn a_question_stops_the_tasks_clock_until_its_own_runs_out_and_a_sign_in_ends_the_task(agent) {
        let w = World::speaking(agent, &[("task_timeout", "5s"), ("input_wait_timeout", "15s")]).await;
        let (owner, room) = w.room().await;
        owner.mention(&room, &w.ghost, "/ask-first").await;
        owner.hears(&room, &w.ghost, "which-first?").await;
        pause(6).await;
        owner.mention(&room, &w.ghost, "this one").await;
        owner.hears(&room, &w.ghost, "said-first. this one").await;

        owner.mention(&room, &w.ghost, "/ask-second").await;
        owner.hears(&room, &w.ghost, "no reply in time").await;
        w.agent.sees(CANCEL).await;
        owner.mention(&room, &w.ghost, "/auth").await;
        owner.hears(&room, &w.ghost, "needs a sign-in").await;
        assert_eq!(owner.times_heard(&room, &w.ghost, "leakmarker"), 0);
    }
}

#[tokio::test]
async fn a_bystander_cannot_cancel_but_a_moderator_and_the_rooms_creator_can() {
    let w = World::start().await;
    let (creator, room) = w.room().await;
    let (asker, other) = (w.guest("asker", &creator, &room).await, w.guest("other", &creator, &room).await);
    let asked = running(&w, &asker, &room).await;
    other.send_as_is(&room, "m.reaction", cross(&asked)).await;
    w.homeserver.sees("m.room.power_levels").await;
    eventually("the verdict", async || {
        w.sotto.ledger("SELECT sender_mxid FROM bridge_cancel_requests").await.is_empty()
    })
    .await;
    assert!(w.sotto.ledger("SELECT kind FROM bridge_delegation_controls").await.is_empty());
    creator.say(&room, "!cancel").await;
    is_cancelled(&w, &asked).await;

    creator.set_state(&room, "m.room.power_levels", json!({ "users": { &other.id: 50 } })).await;
    let asked = running(&w, &asker, &room).await;
    other.send_as_is(&room, "m.reaction", cross(&asked)).await;
    is_cancelled(&w, &asked).await;
}

#[tokio::test]
async fn a_queued_job_or_a_prompt_without_its_key_is_cancelled_with_no_call() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    running(&w, &guest, &room).await;
    let queued = guest.mention(&room, &w.ghost, "/say-uncalled").await;
    w.sotto.job_reaches(&queued, "pending").await;
    guest.send_as_is(&room, "m.reaction", cross(&queued)).await;
    is_cancelled(&w, &queued).await;

    let kept = owner.withhold_keys(&room).await;
    let crossed = owner.mention(&room, &w.ghost, "/say-uncalled").await;
    owner.send_as_is(&room, "m.reaction", cross(&crossed)).await;
    w.sotto.envelope_reaches(&crossed, "cancelled").await;
    let asked = owner.mention(&room, &w.ghost, "/say-uncalled").await;
    let command = owner.say(&room, "!cancel").await;
    w.sotto.lacks_the_key_of(&command).await;
    owner.wire.deliver(&kept.caught().await).await;
    is_cancelled(&w, &asked).await;
    assert!(w.calls("uncalled").is_empty() && w.agent.seen(CANCEL).is_empty());
}

#[tokio::test]
async fn a_refused_or_unconfirmed_cancel_is_told_truthfully_and_never_sent_again() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let asked = running(&w, &owner, &room).await;
    let refusal = w.agent.inject(CANCEL, Fault::Answer(200, json!({ "error": { "code": -32002 } }).to_string()));
    owner.say(&room, "!cancel").await;
    owner.hears(&room, &w.ghost, "would not cancel").await;
    drop(refusal);

    let stuck = w.agent.inject(CANCEL, Fault::Hold);
    owner.say(&room, "!cancel").await;
    stuck.caught().await;
    w.sotto.restart().await;
    owner.hears(&room, &w.ghost, "did not confirm the cancel").await;
    w.sotto.job_reaches(&asked, "awaiting_task").await;
    assert_eq!(w.agent.seen(CANCEL).len(), 2);
}

#[tokio::test]
async fn an_answer_whose_acknowledgement_is_lost_is_not_sent_again_and_the_task_goes_on() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    owner.mention(&room, &w.ghost, "/ask-once").await;
    owner.hears(&room, &w.ghost, "which-once?").await;
    let _lost = w.agent.inject("messageId", Fault::LoseResponse);
    owner.mention(&room, &w.ghost, "that").await;
    owner.hears(&room, &w.ghost, "may have received your reply").await;
    owner.hears(&room, &w.ghost, "said-once. that").await;
    assert_eq!(w.calls("that").len(), 1);
}

#[tokio::test]
async fn an_answer_outlasts_an_outage_and_a_refused_one_can_be_given_again() {
    let mut w = World::with(&[("input_wait_timeout", "12s")]).await;
    let (owner, room) = w.room().await;
    owner.mention(&room, &w.ghost, "/ask-file").await;
    owner.hears(&room, &w.ghost, "which-file?").await;
    owner.post(&room, crate::files::upload(&owner, &w.ghost, "this", "a.exe", b"MZ\x90\0").await).await;
    owner.hears(&room, &w.ghost, "not an accepted type").await;
    w.sotto.kill();
    owner.mention(&room, &w.ghost, "in words, then").await;
    pause(13).await;
    w.sotto.start().await;
    owner.hears(&room, &w.ghost, "said-file. in words, then").await;
}
