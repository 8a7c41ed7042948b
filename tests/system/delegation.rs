//! An agent is called at most once.

use serde_json::{Value, json};
use sotto_tests::{
    installation::DELEGATION,
    pause,
    person::{in_thread, mention},
    process::free_port,
    proxy::{Fault, Proxy},
    world::World,
};

#[tokio::test]
async fn a_conversation_runs_in_order_and_holds_up_no_other() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let busy = w.agent.inject("/say-first", Fault::Hold);
    for tag in ["first", "second", "third"] {
        owner.mention(&room, &w.ghost, &format!("/say-{tag}")).await;
    }
    busy.caught().await;
    w.answered(&guest, &room, "other").await;
    drop(busy);
    owner.hears(&room, &w.ghost, "said-third.").await;
    let calls = w.calls("");
    let prompts: Vec<_> = calls.iter().map(|call| call["parts"][0]["text"].clone()).collect();
    assert_eq!(prompts, ["/say-first", "/say-other", "/say-second", "/say-third"]);
    assert!(
        calls[0]["contextId"] != calls[1]["contextId"]
            && calls[2..].iter().all(|call| call["contextId"] == calls[0]["contextId"])
    );
}

#[tokio::test]
async fn a_thread_shares_its_context_but_not_with_someone_who_joined_later() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let early = w.guest("early", &owner, &room).await;
    let root = owner.say(&room, "a topic").await;
    let context_of = async |person: &sotto_tests::person::Person, tag: &str| -> Value {
        let asked = person.post(&room, in_thread(&root, mention(&w.ghost, &format!("/say-{tag}")))).await;
        w.sotto.audited(DELEGATION, &asked).await["a2a_context_id"].take()
    };
    let first = context_of(&owner, "one").await;
    early.client.account().set_display_name(Some("A new name is no new join")).await.unwrap();
    assert_eq!(context_of(&early, "two").await, first);
    let late = w.guest("late", &owner, &room).await;
    assert_ne!(context_of(&late, "three").await, first);
    let answer = owner.hears(&room, &w.ghost, "said-one.").await;
    assert_eq!(owner.read(&room, answer.original_id()).await.content()["m.relates_to"]["event_id"], root);
}

#[tokio::test]
async fn a_lost_acknowledgement_is_ambiguous_and_never_sent_again() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let _lost = w.agent.inject("messageId", Fault::LoseResponse);
    let asked = owner.mention(&room, &w.ghost, "/say-once").await;
    owner.hears(&room, &w.ghost, "may have received").await;
    w.sotto.job_reaches(&asked, "ambiguous").await;
    assert_eq!(w.calls("").len(), 1);
}

#[tokio::test]
async fn a_kill_during_the_call_is_ambiguous_and_the_next_job_runs() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let asked = owner.mention(&room, &w.ghost, "/stall-30-once").await;
    w.agent.sees("/stall").await;
    w.sotto.restart().await;
    owner.hears(&room, &w.ghost, "may have received").await;
    let record = w.sotto.audited(DELEGATION, &asked).await;
    assert_eq!((&record["outcome"], &record["terminal_stage"]), (&json!("ambiguous"), &json!("a2a_prepared")));
    w.answered(&owner, &room, "next").await;
    assert_eq!(w.calls("/stall").len(), 1);
}

#[tokio::test]
async fn a_known_task_is_resumed_after_a_kill_and_through_an_outage() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let outage = w.agent.inject("GetTask", Fault::outage());
    let asked = owner.mention(&room, &w.ghost, "/work-2-long").await;
    outage.caught().await;
    w.sotto.restart().await;
    drop(outage);
    owner.hears(&room, &w.ghost, "said-long.").await;
    assert!(w.sotto.audited(DELEGATION, &asked).await["a2a_task_id"].is_string());
    assert_eq!(w.calls("").len(), 1);
    w.kept_its_promises(&owner).await;
}

#[tokio::test]
async fn a_call_that_never_left_is_retried_until_the_agent_is_back_or_given_up() {
    let (mut w, port) = (World::start().await, free_port());
    let card = format!("{}/.well-known/agent-card.json", w.agent.url);
    let returning = w.add_agent_at("returning", &format!("http://127.0.0.1:{port}"), &["--card", &card]);
    let gone = w.add_agent_at("gone", &format!("http://127.0.0.1:{}", free_port()), &[]);
    let (owner, room) = w.room().await;
    let hopeless = owner.mention(&room, &gone, "/say-never").await;
    let asked = owner.mention(&room, &returning, "/say-back").await;
    w.sotto.job_is_postponed(&asked).await;
    let _back = Proxy::on_port(port, &w.agent.url).await;
    owner.hears(&room, &returning, "said-back.").await;

    owner.hears(&room, &gone, "Waiting for the agent, which cannot be reached").await;
    assert!(!owner.hears(&room, &gone, "nothing was run").await.text().contains("127.0.0.1"));
    assert_eq!(owner.times_heard(&room, &gone, "queued"), 0);
    assert_eq!(w.sotto.audited(DELEGATION, &hopeless).await["a2a_attempted"], false);
    assert_eq!(w.calls("").len(), 1);
}

#[tokio::test]
async fn a_task_that_runs_too_long_is_given_up() {
    let w = World::with(&[("task_timeout", "1s")]).await;
    let (owner, room) = w.room().await;
    let asked = owner.mention(&room, &w.ghost, "/work-600-never").await;
    owner.hears(&room, &w.ghost, "did not finish in time").await;
    w.sotto.job_reaches(&asked, "dead").await;
}

#[tokio::test]
async fn a_queued_job_is_denied_if_its_target_or_its_policy_has_changed() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let changes: [(&str, &[&str], &str); 2] =
        [("/moved", &[], "target_changed"), ("", &["--allow", "elsewhere.example"], "sender_not_allowed")];
    for (path, policy, reason) in changes {
        let busy = w.agent.inject("/say-ahead", Fault::Hold);
        owner.mention(&room, &w.ghost, "/say-ahead").await;
        let queued = owner.mention(&room, &w.ghost, "/say-never").await;
        w.sotto.job_reaches(&queued, "pending").await;
        busy.caught().await;
        w.sotto.run("sotto", &["agent", "remove", "a"]);
        w.add_agent("a", path, policy);
        drop(busy);
        assert_eq!(w.sotto.audited(DELEGATION, &queued).await["terminal_reason"], reason);
        w.sotto.run("sotto", &["agent", "remove", "a"]);
        w.add_agent("a", "", &[]);
    }
    assert!(w.calls("never").is_empty());
}

#[tokio::test]
async fn a_stale_mention_is_told_to_ask_again() {
    let mut w = World::with(&[("max_prompt_age", "2s")]).await;
    let (owner, room) = w.room().await;
    w.sotto.sidecar.kill();
    let asked = owner.mention(&room, &w.ghost, "/say-never").await;
    pause(3).await;
    w.sotto.start().await;
    assert_eq!(owner.hears(&room, &w.ghost, "please ask again").await.replies_to(), Some(&*asked));
    assert!(w.calls("").is_empty());
}

#[tokio::test]
async fn sigterm_lets_a_call_finish_and_sends_its_answer() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let busy = w.agent.inject("messageId", Fault::Hold);
    owner.mention(&room, &w.ghost, "/say-drained").await;
    busy.caught().await;
    w.sotto.appservice.signal("TERM");
    w.sotto.appservice.logs("draining").await;
    drop(busy);
    assert!(w.sotto.appservice.exited().await.success());
    owner.hears(&room, &w.ghost, "said-drained.").await;
    assert_eq!(w.sotto.audit(DELEGATION)[0]["outcome"], "ok");
}
