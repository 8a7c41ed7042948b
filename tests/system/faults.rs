//! The machine and the neighbours misbehave, and nothing is lost.

use std::{fs, process::Command, time::Duration};

use sotto_tests::{eventually, installation::DELEGATION, pause, proxy::Fault, world::World};

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_is_not_acknowledged_and_loses_nothing() {
    let mut w = World::stopped_on(false, &[]).await;
    w.add_agent("a", "", &[]);
    // With this signal ignored, a write past the limit on file size fails as it does on a full disk.
    w.sotto.appservice.wrap(&["sh", "-c", "trap '' XFSZ; exec \"$@\"", "sh"]);
    w.sotto.start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    let limit = |size| Command::new("prlimit").args(["--pid", &w.sotto.appservice.id().to_string(), size]).status();
    assert!(limit("--fsize=0:").unwrap().success());
    let asked = owner.mention(&room, &w.ghost, "/say-kept").await;
    let refused = async || {
        w.pushes.seen("/transactions/").iter().any(|push| push.status.get().is_some_and(|status| *status == 503))
    };
    eventually("a refusal", refused).await;
    assert!(w.pushes.seen(&asked).iter().all(|push| push.status.get().is_none_or(|status| *status == 503)));
    assert!(!sotto_tests::answers(&format!("{}/healthz", w.sotto.url)).await && w.calls("kept").is_empty());
    assert!(limit("--fsize=unlimited:").unwrap().success());
    owner.hears(&room, &w.ghost, "said-kept.").await;
    w.kept_its_promises(&owner).await;
}

#[tokio::test]
async fn retry_after_is_obeyed_in_its_room_and_stalls_no_other() {
    for request in ["PUT /send/", "GET /members"] {
        let w = World::start().await;
        let (owner, room) = w.room().await;
        let other = owner.room_with(&w.ghosts, true).await;
        owner.hears(&room, &w.ghost, "Hello").await;
        let pattern = format!("{request} {}", &room[1..]);
        let limited = w.homeserver.inject(&pattern, Fault::slow_down(Duration::from_secs(600)));
        let asked = owner.mention(&room, &w.ghost, "/say-limited").await;
        w.sotto.job_reaches(&asked, "reply_pending").await;
        eventually("the wait", async || {
            !w.sotto.ledger("SELECT kind FROM bridge_outbox WHERE may_be_hurried = 0").await.is_empty()
        })
        .await;
        let tries = limited.caught().await.len();
        w.answered(&owner, &other, "elsewhere").await;
        // Neither does a new ghost, which makes other postponed work due, end the wait.
        w.sotto.run("sotto", &["agent", "add", "late", &w.agent.url]);
        pause(3).await;
        assert_eq!(limited.caught().await.len(), tries, "{request}");
    }
}

#[tokio::test]
async fn a_homeserver_outage_of_any_length_kills_no_finished_answer() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let busy = w.agent.inject("messageId", Fault::Hold);
    let asked = owner.mention(&room, &w.ghost, "/say-kept").await;
    busy.caught().await;
    let outage = w.homeserver.inject("", Fault::outage());
    drop(busy);
    w.sotto.job_reaches(&asked, "reply_pending").await;
    w.sotto.appservice.kill();
    w.sotto
        .ledger(r#"UPDATE bridge_outbox SET retries = '{"sidecar": 1000000, "homeserver": 1000000}', created_at = 0, due_at = 0 WHERE due_at IS NOT NULL"#)
        .await;
    w.sotto.appservice.start();
    w.sotto.appservice.logs("failures=1000000").await;
    drop(outage);
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["outcome"], "ok");
    owner.hears(&room, &w.ghost, "said-kept.").await;
}

#[tokio::test]
async fn one_ghosts_panic_stops_no_other_and_costs_no_answer() {
    let mut w = World::start().await;
    let other = w.add_agent("b", "", &[]);
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "warm").await;
    w.sotto.arm("seal=panic").await;
    let process = w.sotto.sidecar.id();
    owner.mention(&room, &w.ghost, "/say-first").await;
    w.sotto.sidecar.logs("panic at").await;
    owner.mention(&room, &other, "/say-second").await;
    owner.hears(&room, &other, "said-second.").await;
    owner.hears(&room, &w.ghost, "said-first.").await;
    w.sotto.start().await;
    assert_eq!(w.sotto.sidecar.id(), process);
}

#[tokio::test]
async fn a_clock_that_is_days_ahead_forgets_no_event_that_could_then_run_again() {
    let (mut w, offset) = (World::start().await, tempfile::NamedTempFile::new().unwrap());
    let (owner, room) = w.clear_room().await;
    w.sotto.audited(DELEGATION, &owner.mention(&room, &w.ghost, "/say-once").await).await;
    fs::write(offset.path(), (100 * 3_600_000).to_string()).unwrap();
    w.sotto.set("clock_offset_file", offset.path().to_str().unwrap());
    w.sotto.kill();
    let purges = |w: &World| w.sotto.appservice.log().matches("deleted what is past retention").count();
    let before = purges(&w);
    w.sotto.start().await;
    eventually("a purge", async || purges(&w) > before).await;
    fs::write(offset.path(), "0").unwrap();
    let events = Vec::from_iter(w.pushes.seen("/say-once").iter().map(|push| push.json()["events"].take()));
    assert_eq!(w.push("again", serde_json::json!({ "events": events[0] }).to_string()).await, 200);
    w.answered(&owner, &room, "after").await;
    assert_eq!(w.calls("/say-once").len(), 1);
}

#[tokio::test]
async fn a_clock_that_jumps_either_way_reruns_nothing_and_loses_nothing_silently() {
    let offset = tempfile::NamedTempFile::new().unwrap();
    let jump = |hours: i64| fs::write(offset.path(), (hours * 3_600_000).to_string()).unwrap();
    let w = World::with(&[("clock_offset_file", offset.path().to_str().unwrap()), ("catch_up_interval", "1s")]).await;
    let (owner, room) = w.room().await;
    let first = owner.mention(&room, &w.ghost, "/say-first").await;
    w.sotto.audited(DELEGATION, &first).await;

    // Back, in the middle of a task: what was due in a moment must not wait a day.
    let running = owner.mention(&room, &w.ghost, "/work-5-across").await;
    w.sotto.job_reaches(&running, "awaiting_task").await;
    jump(-24);
    owner.hears(&room, &w.ghost, "said-across.").await;
    w.answered(&owner, &room, "behind").await;

    // Forward, past `max_prompt_age`: the asker is told.
    jump(3);
    owner.mention(&room, &w.ghost, "/say-ahead").await;
    owner.hears(&room, &w.ghost, "please ask again").await;
    jump(0);
    w.answered(&owner, &room, "mended").await;
    w.pushes.deliver(&w.pushes.seen("/transactions/")).await;
    w.kept_its_promises(&owner).await;
    assert_eq!(w.calls("").len(), 4);
}
