//! The ledger or the key store goes back to an earlier state, and nobody says so.

use std::fs;

use sotto_tests::{
    installation::{DELEGATION, IDENTITY},
    person::{Person, mention, replying},
    proxy::Fault,
    snapshot::Snapshot,
    world::World,
};

const NOTICED: &str = "the ledger has been rolled back";

async fn snapshot_of_the_ledger(w: &mut World) -> Snapshot {
    w.sotto.appservice.kill();
    let snapshot = Snapshot::take(&w.sotto.ledger_url).await;
    w.sotto.start().await;
    snapshot
}

async fn roll_back(w: &mut World, snapshot: &Snapshot) {
    w.sotto.kill();
    snapshot.put_back().await;
    w.sotto.start().await;
}

#[tokio::test]
async fn what_has_run_since_the_snapshot_does_not_run_again() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let busy = w.agent.inject("/say-ahead", Fault::Hold);
    owner.mention(&room, &w.ghost, "/say-ahead").await;
    let queued = owner.mention(&room, &w.ghost, "/say-queued").await;
    w.sotto.job_reaches(&queued, "pending").await;
    busy.caught().await;
    let snapshot = snapshot_of_the_ledger(&mut w).await;
    owner.hears(&room, &w.ghost, "said-queued.").await;
    let paid = owner.mention(&room, &w.ghost, "/say-paid").await;
    owner.hears(&room, &w.ghost, "said-paid.").await;

    // The queued job has to find it out by itself.
    let no_catch_up = w.homeserver.inject("/messages dir=f", Fault::Hold);
    roll_back(&mut w, &snapshot).await;
    w.sotto.job_reaches(&queued, "ambiguous").await;
    drop(no_catch_up);
    w.sotto.job_reaches(&paid, "denied").await;
    w.answered(&owner, &room, "after").await;
    w.kept_its_promises(&owner).await;
    assert_eq!(["queued", "paid"].map(|tag| w.calls(tag).len()), [1, 1]);
    assert!(w.sotto.run("sotto", &["status"]).contains("put back to an earlier state"));

    w.sotto.restart().await;
    w.answered(&owner, &room, "later").await;
    assert_eq!(w.sotto.appservice.log().matches(NOTICED).count(), 1);
}

#[tokio::test]
async fn the_answer_to_a_question_is_not_passed_on_again() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let asked = owner.mention(&room, &w.ghost, "/ask-once").await;
    let question = owner.hears(&room, &w.ghost, "which-once?").await;
    let snapshot = snapshot_of_the_ledger(&mut w).await;
    owner.post(&room, replying(question.id(), mention(&w.ghost, "blue"))).await;
    w.sotto.audited(DELEGATION, &asked).await;
    roll_back(&mut w, &snapshot).await;
    w.sotto.appservice.logs(NOTICED).await;
    w.kept_its_promises(&owner).await;
    assert_eq!(w.calls("blue").len(), 1);
}

#[tokio::test]
async fn a_failover_that_loses_the_commit_of_a_call_repeats_nothing_though_the_room_shows_nothing() {
    let mut w = World::on_postgres(&[]).await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    let snapshot = snapshot_of_the_ledger(&mut w).await;
    let silent = w.homeserver.inject("PUT /send/", Fault::outage());
    let asked = owner.mention(&room, &w.ghost, "/say-paid").await;
    w.sotto.job_reaches(&asked, "reply_pending").await;
    snapshot.put_back().await;
    w.sotto.appservice.logs(NOTICED).await;
    drop(silent);
    owner.hears(&room, &w.ghost, "may have received").await;
    w.answered(&owner, &room, "after").await;
    assert_eq!(w.calls("paid").len(), 1);
}

#[tokio::test]
async fn another_replicas_sends_a_delayed_notice_and_deleted_rows_raise_no_alarm() {
    let settings =
        [("outage_notice_after", "3s"), ("catch_up_interval", "1s"), ("retention", "12s"), ("max_prompt_age", "12s")];
    let mut w = World::on_postgres(&settings).await;
    let (owner, room) = w.room().await;
    let (mut replica, _) = w.sotto.replica().await;
    let first = owner.mention(&room, &w.ghost, "/say-first").await;
    for tag in ["second", "third"] {
        w.answered(&owner, &room, tag).await;
    }
    replica.kill();
    let running = owner.mention(&room, &w.ghost, "/work-8-running").await;
    w.homeserver.sees("/delayed_events/ /restart").await;
    w.sotto.appservice.kill();
    owner.hears(&room, &w.ghost, "stopped responding").await;
    w.sotto.start().await;
    assert_eq!(w.sotto.audited(DELEGATION, &running).await["outcome"], "ok");
    w.sotto.explains(&first, "deleted", |found| found.is_null()).await;

    // Written while it is down, so that the room is read before the call.
    w.sotto.appservice.kill();
    owner.mention(&room, &w.ghost, "/say-looked").await;
    w.sotto.start().await;
    owner.hears(&room, &w.ghost, "said-looked.").await;
    assert!(!w.homeserver.seen("/messages senders limit=10").is_empty());
    assert!(!w.sotto.appservice.log().contains(NOTICED) && !replica.log().contains(NOTICED));
}

/// Waits until the person's client knows the ghost's one device, which must be a new one, and returns it.
pub async fn sees_a_new_device(w: &World, person: &Person, earlier: &str) -> String {
    let devices = person.devices_of(&w.ghost).await;
    let [device] = Vec::from_iter(devices.as_object().unwrap().keys())[..] else { panic!("{devices}") };
    assert_ne!(device, earlier);
    person.looks_up(&w.ghost).await;
    device.clone()
}

pub fn device(w: &World) -> String {
    w.sotto.json(&["status"])["ghosts"][0]["device_id"].as_str().unwrap().into()
}

#[tokio::test]
async fn after_a_rollback_of_the_key_store_everyone_is_answered_under_the_same_identity() {
    let mut w = World::start().await;
    let strict = Person::register_strict(&w.synapse_url, &w.name("strict")).await;
    let (room, clear) = (strict.room_with(&w.ghosts, true).await, strict.room_with(&w.ghosts, false).await);
    w.answered(&strict, &room, "before").await;
    let (master, mut latest_device) = (strict.master_key_of(&w.ghost).await, device(&w));
    w.sotto.sidecar.kill();
    let snapshot = Snapshot::take(&w.sotto.key_store_url).await;
    w.sotto.start().await;
    let newcomer = w.guest("newcomer", &strict, &room).await;
    w.answered(&newcomer, &room, "since").await;
    assert_eq!((w.sotto.audit(IDENTITY).len(), device(&w)), (0, latest_device.clone()), "a restart is no rollback");

    // The second time, the snapshot's device has long been deleted.
    for round in ["first", "second"] {
        roll_back(&mut w, &snapshot).await;
        latest_device = sees_a_new_device(&w, &newcomer, &latest_device).await;
        strict.looks_up(&w.ghost).await;
        w.answered(&newcomer, &room, &format!("newcomer{round}")).await;
        assert!(strict.trusts(&w.answered(&strict, &room, &format!("strict{round}")).await).await);
    }
    w.answered(&strict, &clear, "clear").await;
    assert_eq!((strict.master_key_of(&w.ghost).await, w.reused_indexes()), (master, vec![]));
    assert!(w.sotto.audit(IDENTITY).iter().any(|record| record["finding"] == "store_rolled_back"));
    assert!(String::from_utf8(w.sotto.output("sotto", &["doctor"]).stdout).unwrap().contains("ok    ghost"));
}

#[tokio::test]
async fn no_olm_message_leaves_before_the_homeserver_could_show_a_rollback_of_it() {
    let w = World::start().await;
    let owner = w.person("owner").await;
    let room = owner.room_with(&[], true).await;
    // The key of the welcome is the ghost's first Olm message, in either direction.
    let witness = w.homeserver.inject("PUT /account_data/sotto.store", Fault::Hold);
    owner.invite(&room, &w.ghost).await;
    witness.caught().await;
    assert!(w.homeserver.seen("/sendToDevice/m.room.encrypted").is_empty());
    drop(witness);
    owner.hears(&room, &w.ghost, "Hello").await;
}

#[tokio::test]
async fn a_mention_that_came_while_the_key_store_was_being_restored_is_answered() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    w.sotto.kill();
    w.sotto.run("sotto-crypto", &["restored"]);
    owner.room(&room).discard_room_key().await.unwrap();
    owner.mention(&room, &w.ghost, "/say-meanwhile").await;
    let earlier = device(&w);
    let interrupted = w.homeserver.inject("DELETE /devices/", Fault::outage());
    w.sotto.sidecar.start();
    w.sotto.appservice.start();
    interrupted.caught().await;
    w.sotto.kill();
    drop(interrupted);
    w.sotto.start().await;
    sees_a_new_device(&w, &owner, &earlier).await;
    owner.hears(&room, &w.ghost, "said-meanwhile.").await;
    let deleted = w.homeserver.seen("DELETE /devices/");
    assert!(
        deleted.iter().all(|request| request.uri.contains(&format!("/devices/{earlier}"))),
        "it was replaced twice"
    );
}

#[tokio::test]
async fn one_backup_and_one_restore_bring_an_installation_back_on_an_empty_host() {
    let mut w = World::stopped_on(false, &[]).await;
    w.add_agent("a", "", &[]);
    w.sotto.start().await;
    let (owner, room) = w.room().await;
    let remark = owner.say(&room, "from before the backup").await;
    w.answered(&owner, &room, "before").await;
    let recovery_key = w.sotto.run("sotto-crypto", &["recovery-key"]);
    let folder = format!("{}/backups/", w.folder.display());
    let [_, backup] = [(); 2].map(|()| w.sotto.run("sotto", &["backup", &folder]).trim().to_owned());
    for key in ["store.key", "recovery.key"] {
        let key = fs::read_to_string(w.sotto.dir.join("crypto").join(key)).unwrap();
        assert!(sotto_tests::installation::files_holding(folder.as_ref(), &key).is_empty());
    }
    w.answered(&owner, &room, "since").await;
    let (master, mut latest_device) = (owner.master_key_of(&w.ghost).await, device(&w));
    assert!(w.sotto.refused("sotto", &["restore", &backup]).contains("stop that one first"));

    for is_host_empty in [false, true] {
        w.sotto.kill();
        if is_host_empty {
            fs::remove_dir_all(&w.sotto.dir).unwrap();
            assert!(w.sotto.refused("sotto", &["restore", &backup]).contains("not a recovery key"));
        } else {
            w.sotto.run("sotto", &["rotate-ledger-key"]);
            w.sotto.run("sotto-crypto", &["rotate-store-key"]);
        }
        let restored = w.sotto.feed("sotto", &["restore", &backup], if is_host_empty { &recovery_key } else { "" });
        assert!(restored.status.success(), "{}", String::from_utf8_lossy(&restored.stderr));
        w.sotto.start().await;
        latest_device = sees_a_new_device(&w, &owner, &latest_device).await;
        let tag = format!("after{is_host_empty}");
        owner.post(&room, replying(&remark, mention(&w.ghost, &format!("/say-{tag}")))).await;
        owner.hears(&room, &w.ghost, &format!("said-{tag}.")).await;
    }
    assert_eq!([w.calls("-since").len(), w.calls("before the backup").len()], [1, 2]);
    assert_eq!(owner.master_key_of(&w.ghost).await, master);
}
