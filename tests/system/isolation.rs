//! Trouble with one agent, one job or one file stops nothing else.

use std::process::Stdio;

use serde_json::json;
use sotto_tests::{
    PATIENCE, eventually,
    installation::DELEGATION,
    person::{in_thread, mention},
    proxy::Fault,
    world::World,
};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use crate::scrape;

#[tokio::test]
async fn an_agent_that_hangs_leaves_workers_for_another() {
    let mut w = World::with(&[("concurrency", "4")]).await;
    let healthy = w.add_agent("b", "", &[]);
    let (owner, room) = w.clear_room().await;
    let hung = w.agent.inject("messageId hung", Fault::Hold);
    for _ in 0..6 {
        let root = owner.say(&room, "a thread").await;
        owner.post(&room, in_thread(&root, mention(&w.ghost, "/say-hung"))).await;
    }
    eventually("its share of the workers", async || w.calls("hung").len() == 3).await;
    owner.mention(&room, &healthy, "/say-healthy").await;
    owner.hears(&room, &healthy, "said-healthy.").await;
    assert_eq!(hung.caught().await.len(), 3);
}

#[tokio::test]
async fn a_frozen_sidecar_stops_no_clear_room() {
    let w = World::with(&[("concurrency", "8"), ("sender_rate_burst", "100")]).await;
    let (owner, sealed) = w.room().await;
    let clear = owner.room_with(&w.ghosts, false).await;
    w.answered(&owner, &sealed, "before").await;
    let unfinished = w.agent.inject("GetTask", Fault::outage());
    for n in 0..10 {
        let root = owner.say(&sealed, "a thread").await;
        owner.post(&sealed, in_thread(&root, mention(&w.ghost, &format!("/work-1-{n}")))).await;
    }
    eventually("every call", async || w.calls("/work").len() == 10).await;
    w.sotto.sidecar.signal("STOP");
    drop(unfinished);
    let stuck = async || w.sotto.json(&["jobs", "--state", "reply_pending"]).as_array().unwrap().len() == 10;
    eventually("every answer to wait for its seal", stuck).await;
    w.answered(&owner, &clear, "meanwhile").await;
    w.sotto.sidecar.signal("CONT");
    owner.hears(&sealed, &w.ghost, "said-9.").await;
}

#[tokio::test]
async fn an_upload_that_is_refused_does_not_block_the_conversation() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    for (told, (status, errcode)) in (1..).zip([(403, "M_USER_LIMIT_EXCEEDED"), (404, "M_UNRECOGNIZED")]) {
        let _refused =
            w.homeserver.inject("POST /upload", Fault::Answer(status, json!({ "errcode": errcode }).to_string()));
        owner.mention(&room, &w.ghost, &format!("/parts-{status}")).await;
        w.answered(&owner, &room, &format!("after{status}")).await;
        assert_eq!(owner.times_heard(&room, &w.ghost, "refused a file"), told);
    }
}

#[tokio::test]
async fn a_job_that_always_panics_ends_and_its_asker_is_told() {
    let mut w = World::start().await;
    let (owner, room) = w.clear_room().await;
    w.sotto.arm("job_begun=always-panic").await;
    let asked = owner.mention(&room, &w.ghost, "/say-never").await;
    owner.hears(&room, &w.ghost, "This service failed").await;
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "internal_error");
}

#[tokio::test]
async fn a_poll_that_learns_nothing_writes_nothing() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    owner.mention(&room, &w.ghost, "/work-60-never").await;
    owner.hears(&room, &w.ghost, "Working on it").await;
    let row =
        async || w.sotto.ledger("SELECT CAST(lease_token AS TEXT), CAST(due_at AS TEXT) FROM bridge_delegations").await;
    let (before, polls) = (row().await, w.agent.seen("GetTask").len());
    eventually("three more polls", async || w.agent.seen("GetTask").len() >= polls + 3).await;
    assert_eq!(row().await, before);
    owner.say(&room, "!cancel").await;
    owner.hears(&room, &w.ghost, "was cancelled").await;
}

#[tokio::test]
async fn an_agent_that_is_down_shows_in_status_and_in_a_metric() {
    let mut w = World::stopped(&[]).await;
    w.add_agent("a", "", &[]);
    let down = w.add_agent_at("down", &format!("http://127.0.0.1:{}", sotto_tests::process::free_port()), &[]);
    w.sotto.start().await;
    eventually("status to say so", async || w.sotto.json(&["status"])["agents_down"] == json!([down])).await;
    assert!(scrape(&w.sotto.metrics_url).await.contains("\nsotto_agents_down 1\n"));
}

#[tokio::test]
async fn a_standard_output_that_nobody_reads_does_not_hold_up_a_stop() {
    let mut w = World::with(&[("sender_rate_burst", "1")]).await;
    let (owner, room) = w.clear_room().await;
    w.sotto.appservice.kill();
    let mut serve = w.sotto.command("sotto", &["serve", "--supervised"]);
    let mut serve = serve.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    eventually("a start", async || sotto_tests::answers(&format!("{}/readyz", w.sotto.url)).await).await;
    // Their audit records are more than a pipe holds.
    let refused = |n| {
        let content = mention(&w.ghost, "/say-never");
        json!({ "event_id": format!("$old{n}"), "room_id": room, "sender": owner.id, "type": "m.room.message", "origin_server_ts": 1, "content": content })
    };
    assert_eq!(w.push("old", json!({ "events": Vec::from_iter((0..300).map(refused)) }).to_string()).await, 200);
    sotto_tests::process::signal(serve.id(), "TERM");
    eventually("the exit", async || serve.try_wait().unwrap().is_some()).await;
    assert!(serve.wait().unwrap().success());

    w.sotto.start().await;
    w.sotto.audited(DELEGATION, "$old299").await;
}

#[tokio::test]
async fn an_operator_can_drop_a_reply_that_is_stuck() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    owner.hears(&room, &w.ghost, "decrypts").await;
    let _stuck = w.homeserver.inject("PUT /send/ said-stuck", Fault::outage());
    let asked = owner.mention(&room, &w.ghost, "/say-stuck").await;
    w.sotto.job_reaches(&asked, "reply_pending").await;
    w.sotto.run("sotto", &["jobs", "drop", "1"]);
    w.answered(&owner, &room, "next").await;
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "reply_undeliverable");
}

#[tokio::test]
async fn a_connection_that_sends_nothing_is_closed() {
    let w = World::start().await;
    let mut idle = TcpStream::connect(w.sotto.url.trim_start_matches("http://")).await.unwrap();
    timeout(PATIENCE, idle.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
}
