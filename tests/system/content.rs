//! What is said is encrypted in the ledger, under a key that the database never has.

use std::{env, fs, path::Path};

use sotto_tests::{
    installation::{DELEGATION, files_holding},
    process::Process,
    proxy::Fault,
    world::World,
};

#[tokio::test]
async fn no_file_of_the_database_holds_a_prompt_or_an_answer_even_while_they_are_in_flight() {
    let mut w = World::on_postgres(&[]).await;
    let (owner, room) = w.room().await;
    let secret = format!("inflight{}", rand::random::<u64>());
    let busy = w.agent.inject("messageId", Fault::Hold);
    let answered = owner.mention(&room, &w.ghost, &format!("/say-{secret}")).await;
    let queued = owner.mention(&room, &w.ghost, &format!("/say-{secret}2")).await;
    w.sotto.job_reaches(&queued, "pending").await;
    w.sotto.sidecar.kill();
    drop(busy);
    w.sotto.job_reaches(&answered, "reply_pending").await;
    w.sotto.ledger("ANALYZE").await;
    w.sotto.ledger("CHECKPOINT").await;

    let database = w.sotto.ledger("SELECT oid::text FROM pg_database WHERE datname = current_database()").await;
    let data = env::var("TEST_POSTGRES_DATA").unwrap();
    let tables = Path::new(&data).join("base").join(&database[0][0]);
    assert!(!files_holding(&tables, &queued).is_empty(), "these are not the ledger's files");
    assert_eq!(files_holding(&tables, &secret), [] as [&Path; 0]);
    w.sotto.start().await;
    owner.hears(&room, &w.ghost, &format!("said-{secret}2.")).await;
}

/// Stops Sotto with an answer that waits to be posted, and a prompt behind it.
async fn stop_with_work_in_flight(w: &mut World, owner: &sotto_tests::person::Person, room: &str) -> [String; 2] {
    let busy = w.agent.inject("messageId", Fault::Hold);
    let answered = owner.mention(room, &w.ghost, "/parts-answered").await;
    let queued = owner.mention(room, &w.ghost, "/say-queued").await;
    w.sotto.job_reaches(&queued, "pending").await;
    w.sotto.sidecar.kill();
    drop(busy);
    w.sotto.job_reaches(&answered, "reply_pending").await;
    w.sotto.kill();
    [answered, queued]
}

#[tokio::test]
async fn a_lost_key_ends_only_the_jobs_in_flight_and_each_asker_is_told_once() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let in_flight = stop_with_work_in_flight(&mut w, &owner, &room).await;
    fs::remove_file(w.sotto.dir.join("app/ledger.key")).unwrap();
    w.sotto.start().await;
    for asked in &in_flight {
        assert_eq!(w.sotto.audited(DELEGATION, asked).await["terminal_reason"], "content_lost");
    }
    w.answered(&owner, &room, "after").await;
    assert_eq!((owner.times_heard(&room, &w.ghost, "lost its stored copy"), w.calls("queued").len()), (2, 0));
}

#[tokio::test]
async fn the_key_rotates_with_work_in_flight_and_a_crash_in_the_middle_loses_nothing() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    w.sotto.refused("sotto", &["rotate-ledger-key"]);
    stop_with_work_in_flight(&mut w, &owner, &room).await;
    let file = w.sotto.dir.join("app/ledger.key");
    let first = fs::read(&file).unwrap();
    w.sotto.run("sotto", &["rotate-ledger-key"]);
    let second = w.sotto.edit("app/ledger.key", |_| String::from_utf8(first).unwrap());
    assert!(w.sotto.refused("sotto", &["serve"]).contains("ledger.key is not the key"));
    fs::write(&file, format!("\u{feff}{second}\r\n")).unwrap();

    let mut command = w.sotto.command("sotto", &["rotate-ledger-key"]);
    command.env("SOTTO_FAIL_POINTS", "ledger_key_committed_pre_rename");
    let mut interrupted = Process::new(command, &w.folder.join("rotation.log"));
    interrupted.start();
    interrupted.logs("stopped at the fail point").await;
    interrupted.kill();
    w.sotto.start().await;
    assert_eq!(owner.download(&owner.hears(&room, &w.ghost, "notes.txt").await).await, b"in-file-answered");
    owner.hears(&room, &w.ghost, "said-queued.").await;
    assert!(files_holding(&w.sotto.dir, &second).is_empty());
}

#[tokio::test]
async fn a_replica_with_another_key_or_none_refuses_to_start() {
    let w = World::on_postgres(&[]).await;
    let dir = w.sotto.copy_of("app");
    let serve = || {
        let mut command = w.sotto.command_in(&dir, "sotto", &["serve"]);
        String::from_utf8(sotto_tests::process::run_to_end(&mut command, "").stderr).unwrap()
    };
    fs::write(dir.join("app/ledger.key"), "ab".repeat(32)).unwrap();
    assert!(serve().contains("ledger.key is not the key"));
    fs::remove_file(dir.join("app/ledger.key")).unwrap();
    assert!(serve().contains("copy ledger.key from a replica"));
}
