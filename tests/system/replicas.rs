//! Two appservices on one PostgreSQL ledger.

use serde_json::Value;
use sotto_tests::{eventually, pause, process::Process, proxy::Fault, world::World};

const UNLIMITED: [(&str, &str); 2] = [("sender_rate_burst", "1000"), ("room_rate_burst", "1000")];

/// The jobs that either replica has audited.
fn audited(w: &World, replica: &Process) -> Vec<Value> {
    [w.sotto.appservice.output(), replica.output()]
        .concat()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[tokio::test]
async fn either_replica_takes_any_transaction_and_a_conversation_stays_in_order() {
    let w = World::on_postgres(&UNLIMITED).await;
    let (replica, replica_url) = w.sotto.replica().await;
    let (owner, room) = w.room().await;
    for n in 0..20 {
        w.pushes.switch_to([&replica_url, &w.sotto.url][n % 2]);
        owner.mention(&room, &w.ghost, &format!("/say-n{n}")).await;
    }
    owner.hears(&room, &w.ghost, "said-n19.").await;
    w.kept_its_promises(&owner).await;
    let prompts: Vec<_> = w.calls("").iter().map(|call| call["parts"][0]["text"].clone()).collect();
    assert_eq!(prompts, Vec::from_iter((0..20).map(|n| format!("/say-n{n}"))));
    eventually("the audit", async || audited(&w, &replica).len() >= 20).await;
    assert_eq!(audited(&w, &replica).len(), 20);
    assert!(w.sotto.refused("sotto", &["restored"]).contains("stop every replica"));
}

#[tokio::test]
async fn a_cancel_taken_by_one_replica_wakes_the_worker_in_the_other() {
    let mut w = World::on_postgres(&[]).await;
    let ghost = w.add_agent("b", "/1.0-rpc-stream", &[]);
    let (owner, room) = w.room().await;
    let asked = owner.mention(&room, &ghost, "/work-600-never").await;
    w.sotto.job_reaches(&asked, "awaiting_task").await;
    let (_replica, replica_url) = w.sotto.replica().await;
    w.pushes.switch_to(&replica_url);
    owner.say(&room, "!cancel").await;
    owner.hears(&room, &ghost, "was cancelled").await;
}

#[tokio::test]
async fn the_work_of_a_killed_or_frozen_replica_moves_and_the_thawed_one_repeats_nothing() {
    for signal in ["KILL", "STOP"] {
        let mut w = World::on_postgres(&[]).await;
        let streaming = w.add_agent("b", "/1.0-rpc-stream", &[]);
        let (owner, room) = w.room().await;
        let calling = w.agent.inject("/say-doubtful", Fault::Hold);
        let task = owner.mention(&room, &streaming, "/work-8-moved").await;
        owner.mention(&room, &w.ghost, "/say-doubtful").await;
        calling.caught().await;
        w.sotto.job_reaches(&task, "awaiting_task").await;

        let (_replica, replica_url) = w.sotto.replica().await;
        w.pushes.switch_to(&replica_url);
        w.sotto.appservice.signal(signal);
        owner.hears(&room, &w.ghost, "may have received").await;
        owner.hears(&room, &streaming, "said-moved.").await;
        drop(calling);
        if signal == "STOP" {
            w.sotto.appservice.signal("CONT");
            w.sotto.appservice.logs("no longer this worker's").await;
            w.pushes.switch_to(&w.sotto.url);
        }
        w.answered(&owner, &room, "after").await;
        w.kept_its_promises(&owner).await;
        assert_eq!((w.calls("").len(), owner.times_heard(&room, &w.ghost, "said-doubtful.")), (3, 0));
    }
}

#[tokio::test]
async fn replicas_that_lose_every_connection_at_once_lose_no_work() {
    let w = World::on_postgres(&[]).await;
    let (owner, room) = w.room().await;
    let (_replica, _) = w.sotto.replica().await;
    let calling = w.agent.inject("messageId", Fault::Hold);
    owner.mention(&room, &w.ghost, "/say-through").await;
    calling.caught().await;
    let others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
    w.sotto.ledger(&format!("SELECT pg_terminate_backend(pid)::text {others}")).await;
    pause(5).await;
    drop(calling);
    owner.hears(&room, &w.ghost, "said-through.").await;
    w.answered(&owner, &room, "after").await;
    assert_eq!(w.calls("").len(), 2);
}
