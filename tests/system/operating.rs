//! `status`, `explain` and `jobs`, beside a running service and without one.

use serde_json::{Value, json};
use sotto_tests::{
    eventually,
    installation::{DELEGATION, INTAKE},
    proxy::Fault,
    world::World,
};

fn column(rows: &Value, name: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[tokio::test]
async fn every_kind_of_event_is_explained_and_counted_without_its_content() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let answered = owner.mention(&room, &w.ghost, "/say-secretword").await;
    let reply = w.sotto.audited(DELEGATION, &answered).await["reply_event_id"].as_str().unwrap().to_owned();
    let small_talk = owner.say(&room, "secretword").await;
    let garbage = owner.send_as_is(&room, "m.room.encrypted", json!({ "algorithm": "other" })).await;
    w.sotto.audited(INTAKE, &garbage).await;
    let running = owner.mention(&room, &w.ghost, "/work-600-secretword").await;
    let queued = owner.mention(&room, &w.ghost, "/say-secretword").await;
    w.sotto.job_reaches(&running, "awaiting_task").await;
    let _kept = owner.withhold_keys(&room).await;
    let keyless = owner.say(&room, "secretword").await;
    w.sotto.lacks_the_key_of(&keyless).await;

    let link = format!("https://matrix.to/#/{room}/{}?via=localhost", answered.replace('$', "%24"));
    for (event, explanation) in [
        (&link, "was answered"),
        (&reply, "It was posted by job"),
        (&small_talk, "It started no job"),
        (&garbage, "denied (unsupported_encryption)"),
        (&running, "is with the agent"),
        (&queued, "waits behind job"),
        (&keyless, "waits for its key"),
    ] {
        let (words, found) = (w.sotto.run("sotto", &["explain", event]), w.sotto.json(&["explain", event]));
        assert!(words.contains(explanation) && !format!("{words}{found}").contains("secretword"), "{words}");
    }
    let code = |event| w.sotto.output("sotto", &["explain", event]).status.code();
    assert_eq!((code("$unknown"), code("no ID")), (Some(3), Some(2)));

    let status = w.sotto.json(&["status"]);
    assert_eq!(
        (&status["service"], &status["encrypted_rooms"], &status["ghosts"][0]["rooms"]),
        (&json!("ready"), &json!(1), &json!(1))
    );
    assert_eq!(column(&status["waiting"], "state"), json!(["awaiting_key", "awaiting_task", "pending"]));
    assert_eq!(column(&status["key_loss_episodes"], "room_id"), json!([room]));
    w.sotto.kill();
    let words = w.sotto.run("sotto", &["status"]);
    assert!(words.contains("not running") && words.contains("awaiting_task") && words.contains(&room), "{words}");
}

#[tokio::test]
async fn jobs_that_need_a_look_come_first_until_dismissed_and_an_operator_can_cancel() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let lost = w.agent.inject("/say-lost", Fault::LoseResponse);
    for prompt in ["/say-lost", "/say-fine"] {
        w.sotto.audited(DELEGATION, &owner.mention(&room, &w.ghost, prompt).await).await;
    }
    drop(lost);
    let running = owner.mention(&room, &w.ghost, "/work-600-never").await;
    let queued = owner.mention(&room, &w.ghost, "/say-never").await;
    w.sotto.job_reaches(&running, "awaiting_task").await;
    w.sotto.job_reaches(&queued, "pending").await;

    let jobs = w.sotto.json(&["jobs"]);
    assert_eq!(column(&jobs, "state"), json!(["ambiguous", "pending", "awaiting_task", "delivered"]));
    let [ambiguous, pending, task, done] = [0, 1, 2, 3].map(|place| jobs[place]["id"].to_string());
    assert!(w.sotto.run("sotto", &["jobs"]).lines().nth(1).unwrap().contains("acknowledgement_lost"));
    let count = |filter: &[&str]| w.sotto.json(&[&["jobs"], filter].concat()).as_array().unwrap().len();
    let filters: [&[&str]; 5] =
        [&["--state", "pending"], &["--agent", "a"], &["--agent", "b"], &["--room", &room], &["--limit", "2"]];
    assert_eq!(filters.map(count), [1, 4, 0, 4, 2]);

    assert!(w.sotto.refused("sotto", &["jobs", "cancel", &done]).contains("has its outcome"));
    assert!(w.sotto.refused("sotto", &["jobs", "dismiss", &task]).contains("neither"));
    assert_eq!(w.sotto.output("sotto", &["jobs", "cancel", "999"]).status.code(), Some(3));
    w.sotto.run("sotto", &["jobs", "dismiss", &ambiguous]);
    assert_eq!(
        (&w.sotto.json(&["jobs"])[3]["state"], &w.sotto.json(&["status"])["jobs_needing_a_look"]),
        (&json!("ambiguous"), &json!(0))
    );

    w.sotto.appservice.kill();
    w.sotto.run("sotto", &["jobs", "cancel", &pending]);
    let outage = w.homeserver.inject("PUT /send/", Fault::outage());
    w.sotto.start().await;
    eventually("the reason for the wait", async || {
        w.sotto.run("sotto", &["explain", &queued]).contains("answered 503")
    })
    .await;
    drop(outage);
    w.sotto.run("sotto", &["jobs", "cancel", &task]);
    for event in [&queued, &running] {
        assert_eq!(w.sotto.audited(DELEGATION, event).await["outcome"], "cancelled");
    }
    assert_eq!((w.agent.seen("CancelTask").len(), w.calls("/say-never").len()), (1, 0));
}
