//! An installation's databases are moved, copied and put back.

use std::fs;

use sotto_common::sql::scratch_database;
use sotto_tests::{
    installation::{DELEGATION, IDENTITY},
    person::{mention, replying},
    proxy::Fault,
    world::World,
};

async fn embedded() -> World {
    let mut w = World::stopped_on(false, &[]).await;
    w.add_agent("a", "", &[]);
    w.add_agent("b", "", &[]);
    w.sotto.start().await;
    w
}

#[tokio::test]
async fn the_move_to_postgres_keeps_devices_keys_and_pending_work() {
    let mut w = embedded().await;
    let ((owner, room), other) = (w.room().await, w.ghosts[1].clone());
    let old = owner.mention(&room, &w.ghost, "/say-before").await;
    w.sotto.audited(DELEGATION, &old).await;
    let identities = w.sotto.run("sotto-crypto", &["identities"]);
    let task = owner.mention(&room, &w.ghost, "/work-8-running").await;
    let queued = owner.mention(&room, &w.ghost, "/say-queued").await;
    w.sotto.job_reaches(&task, "awaiting_task").await;
    w.sotto.job_reaches(&queued, "pending").await;
    let kept = owner.withhold_keys(&room).await;
    let keyless = owner.mention(&room, &other, "/say-keyless").await;
    w.sotto.lacks_the_key_of(&keyless).await;

    let (ledger, keys) = (scratch_database().await, scratch_database().await);
    let moves = |w: &World, program, url| w.sotto.feed(program, &["move-to-postgres"], &format!("{url}\r\n"));
    for program in ["sotto", "sotto-crypto"] {
        let running = moves(&w, program, scratch_database().await);
        assert!(String::from_utf8(running.stderr).unwrap().contains("stop that one first"));
    }
    w.sotto.kill();
    assert!(moves(&w, "sotto", ledger.clone()).status.success());
    assert!(!moves(&w, "sotto-crypto", ledger.clone()).status.success(), "each needs a database of its own");
    assert!(moves(&w, "sotto-crypto", keys.clone()).status.success());
    (w.sotto.ledger_url, w.sotto.key_store_url) = (ledger, keys);
    w.sotto.start().await;

    let late = kept.caught().await;
    drop(kept);
    owner.wire.deliver(&late).await;
    owner.hears(&room, &other, "said-keyless.").await;
    owner.hears(&room, &w.ghost, "said-queued.").await;
    owner.send_as_is(&room, "m.room.encrypted", owner.stored(&room, &old).await["content"].take()).await;
    owner.hears(&room, &w.ghost, "said-running.").await;
    w.answered(&owner, &room, "after").await;
    w.sotto.job_reaches(&queued, "delivered").await;
    w.kept_its_promises(&owner).await;
    assert_eq!((w.calls("").len(), w.sotto.run("sotto-crypto", &["identities"])), (5, identities));
    assert!(w.sotto.audit(IDENTITY).is_empty() && !w.sotto.dir.join("app/ledger.sqlite").exists());
}

#[tokio::test]
async fn backups_taken_while_it_runs_are_restored_and_rerun_nothing() {
    let mut w = embedded().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    let busy = w.agent.inject("/say-ahead", Fault::Hold);
    owner.mention(&room, &w.ghost, "/say-ahead").await;
    let queued = owner.mention(&room, &w.ghost, "/say-queued").await;
    w.sotto.job_reaches(&queued, "pending").await;
    let [ledger, keys] = ["ledger.backup", "keys.backup"].map(|name| w.folder.join(name).display().to_string());
    w.sotto.run("sotto", &["backup", &ledger]);
    w.sotto.run("sotto-crypto", &["backup", &keys]);
    assert!(w.sotto.refused("sotto", &["backup", &ledger]).contains("exists"));
    drop(busy);
    owner.hears(&room, &w.ghost, "said-queued.").await;
    // A restart makes a new Megolm session, whose key moves the Olm session past what the backup has.
    w.sotto.restart().await;
    w.answered(&owner, &room, "since").await;

    assert!(w.sotto.refused("sotto", &["restore", &ledger]).contains("stop that one first"));
    w.sotto.kill();
    assert!(w.sotto.refused("sotto", &["restore", &keys]).contains("is no ledger"));
    w.sotto.run("sotto", &["restore", &ledger]);
    w.sotto.run("sotto-crypto", &["restore", &keys]);
    w.sotto.start().await;
    owner.looks_up(&w.ghost).await;
    w.answered(&owner, &room, "after").await;
    w.kept_its_promises(&owner).await;
    assert_eq!((w.calls("").len(), w.reused_indexes()), (5, vec![]));
}

#[tokio::test]
async fn a_task_that_asked_and_finished_after_the_backup_is_not_answered_again() {
    let mut w = embedded().await;
    let (owner, room) = w.room().await;
    let polling = w.agent.inject("GetTask", Fault::Hold);
    let asked = owner.mention(&room, &w.ghost, "/ask-once").await;
    polling.caught().await;
    let backup = w.folder.join("backup").display().to_string();
    w.sotto.run("sotto", &["backup", &backup]);
    drop(polling);
    owner.hears(&room, &w.ghost, "which-once?").await;
    owner.mention(&room, &w.ghost, "blue").await;
    w.sotto.audited(DELEGATION, &asked).await;

    w.sotto.appservice.kill();
    w.sotto.run("sotto", &["restore", &backup]);
    w.sotto.start().await;
    w.sotto.job_reaches(&asked, "delivered").await;
    w.kept_its_promises(&owner).await;
    assert_eq!(owner.times_heard(&room, &w.ghost, "said-once."), 1);
}

#[tokio::test]
async fn the_store_key_rotates_and_a_crash_in_the_middle_loses_nothing() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    let file = w.sotto.dir.join("crypto/store.key");
    let first = fs::read(&file).unwrap();
    w.sotto.sidecar.kill();
    w.sotto.key_store("CREATE TABLE old_records AS SELECT * FROM sotto_records").await;
    w.sotto.run("sotto-crypto", &["rotate-store-key"]);
    let second = fs::read(&file).unwrap();
    fs::write(&file, first).unwrap();
    assert!(w.sotto.refused("sotto-crypto", &["serve"]).contains("does not open"));
    let unchanged = "SELECT r.kind FROM sotto_records r JOIN old_records o ON r.name = o.name OR r.sealed = o.sealed";
    assert!(w.sotto.key_store(unchanged).await.is_empty());
    fs::write(&file, &second).unwrap();

    let mut command = w.sotto.command("sotto-crypto", &["rotate-store-key"]);
    command.env("SOTTO_FAIL_POINTS", "store_key_committed_pre_rename");
    let mut interrupted = sotto_tests::process::Process::new(command, &w.folder.join("rotation.log"));
    interrupted.start();
    interrupted.logs("stopped at the fail point").await;
    interrupted.kill();
    w.sotto.start().await;
    let earlier = owner.heard(&room, &w.ghost).pop().unwrap();
    owner.post(&room, replying(earlier.original_id(), mention(&w.ghost, "/say-after"))).await;
    owner.hears(&room, &w.ghost, "said-after.").await;
    assert_eq!(w.calls("said-before.").len(), 1, "an old room key still opens");
    assert_ne!(fs::read(&file).unwrap(), second);
}

#[tokio::test]
async fn a_database_from_a_newer_version_is_refused_by_name() {
    let mut w = World::start().await;
    w.sotto.kill();
    let newer = "UPDATE _sqlx_migrations SET version = 99 WHERE version = 1";
    w.sotto.ledger(newer).await;
    w.sotto.key_store(newer).await;
    for program in ["sotto", "sotto-crypto"] {
        assert!(w.sotto.refused(program, &["serve"]).contains("schema version 99, from a newer Sotto"));
    }
}
