//! The store and the homeserver stop agreeing.

use std::{fs, path::Path, process::Command};

use reqwest::Method;
use serde_json::{Value, json};
use sotto_tests::{eventually, http, installation::IDENTITY, person::Person, proxy::Fault, world::World};

use crate::recovery::{recover, recovery_key};

async fn finds(w: &World, finding: &str) {
    eventually(finding, async || w.sotto.audit(IDENTITY).iter().any(|record| record["finding"] == finding)).await;
    let metrics = http().get(&w.sotto.metrics_url).send().await.unwrap().text().await.unwrap();
    assert!(metrics.contains(&format!("sotto_identity_findings_total{{finding=\"{finding}\"}}")), "{metrics}");
}

fn copy(from: &Path, to: &Path) {
    let _ = fs::remove_dir_all(to);
    assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

async fn device_of(w: &World, person: &Person) -> String {
    person.devices_of(&w.ghost).await.as_object().unwrap().keys().next().unwrap().clone()
}

async fn claim_keys(w: &World, person: &Person, count: usize) {
    let wanted = json!({ "one_time_keys": { &w.ghost: { device_of(w, person).await: "signed_curve25519" } } });
    for _ in 0..count {
        person.call(Method::POST, "keys/claim", wanted.clone()).await;
    }
}

#[tokio::test]
async fn a_rolled_back_store_that_only_its_one_time_keys_give_away_reuses_no_index_and_gets_a_new_device() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;

    // Waited for, so that both sides use the one Olm session that the welcome opens.
    owner.hears(&room, &w.ghost, "Hello").await;
    w.answered(&owner, &room, "first").await;
    w.sotto.kill();
    w.sotto.key_store("CREATE TABLE backup AS SELECT * FROM sotto_records").await;
    w.sotto.start().await;
    // Each exchange of keys turns the Olm ratchet, past what the copy can follow.
    claim_keys(&w, &owner, 30).await;
    for n in 0..3 {
        owner.room(&room).discard_room_key().await.unwrap();
        w.answered(&owner, &room, &format!("turn{n}")).await;
        w.sotto.restart().await;
    }
    assert_eq!(w.sotto.audit(IDENTITY), [] as [Value; 0], "a plain restart is no drift");

    w.sotto.kill();
    w.sotto.key_store("DELETE FROM sotto_records; INSERT INTO sotto_records SELECT * FROM backup").await;
    claim_keys(&w, &owner, 30).await;
    w.as_ghost(Method::PUT, &format!("user/{}/account_data/sotto.store", w.ghost), json!({})).await;
    let earlier = device_of(&w, &owner).await;
    w.sotto.start().await;
    owner.room(&room).discard_room_key().await.unwrap();
    owner.say(&room, "under a key that cannot arrive").await;
    finds(&w, "store_rolled_back").await;
    eventually("the device to go", async || owner.devices_of(&w.ghost).await.get(&earlier).is_none()).await;
    owner.looks_up(&w.ghost).await;
    w.answered(&owner, &room, "mended").await;
    let newcomer = w.guest("newcomer", &owner, &room).await;
    w.answered(&newcomer, &room, "new").await;

    assert_eq!(w.reused_indexes(), []);
    assert!(w.homeserver.seen("/keys/upload").len() < 10);
}

#[tokio::test]
async fn an_olm_message_that_does_not_decrypt_gets_a_fresh_session() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "first").await;
    let kept = owner.withhold_keys(&room).await;
    owner.say(&room, "under a key that is damaged on its way").await;
    let mut damaged = kept.caught().await.remove(0);
    drop(kept);
    let text = String::from_utf8(damaged.body.to_vec()).unwrap();
    let middle = text.find("\"body\":\"").unwrap() + 400;
    damaged.body = format!("{}AAAAAAAA{}", &text[..middle], &text[middle + 8..]).into();
    owner.wire.deliver(&[damaged]).await;
    finds(&w, "olm_session_wedged").await;
    owner.room(&room).discard_room_key().await.unwrap();
    w.answered(&owner, &room, "mended").await;
}

#[tokio::test]
async fn a_deleted_device_stops_that_ghost_alone_until_it_is_recovered() {
    let mut w = World::start().await;
    let healthy = w.add_agent("b", "", &[]);
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    w.as_ghost(Method::DELETE, &format!("devices/{}", device_of(&w, &owner).await), json!({})).await;
    owner.room(&room).discard_room_key().await.unwrap();
    owner.mention(&room, &healthy, "/say-unaffected").await;
    owner.hears(&room, &healthy, "said-unaffected.").await;
    finds(&w, "ghost_device_deleted").await;
    w.sotto.sidecar.logs("run `sotto-crypto recover").await;

    let key = recovery_key(&w);
    assert!(String::from_utf8(recover(&mut w, &key).stdout).unwrap().contains(&format!("{healthy} needs no recovery")));
    w.sotto.start().await;
    owner.looks_up(&w.ghost).await;
    w.answered(&owner, &room, "after").await;
    let set_aside = w.sotto.key_store("SELECT ghost_mxid FROM sotto_devices WHERE set_aside <> 0").await;
    assert!(set_aside.is_empty(), "all of the old store has been copied, so it is deleted");
}

#[tokio::test]
async fn a_foreign_device_is_reported_and_gets_no_keys_and_a_replaced_identity_stops_the_ghost() {
    let mut w = World::with(&[("idle_sync_interval", "2s")]).await;
    let (owner, room) = w.room().await;
    let (master, ghost) = (owner.master_key_of(&w.ghost).await, w.ghost.clone());
    let foreign = matrix_sdk_crypto::OlmMachine::new(ghost.as_str().try_into().unwrap(), "FOREIGN".into()).await;
    let (_, keys) = foreign.upload_device_keys().await.unwrap().unwrap();
    w.as_ghost(Method::PUT, "devices/FOREIGN", json!({})).await;
    let keys = json!({ "device_keys": keys.device_keys, "one_time_keys": keys.one_time_keys });
    w.as_ghost(Method::POST, "keys/upload?device_id=FOREIGN", keys).await;
    finds(&w, "foreign_device").await;
    w.answered(&owner, &room, "private").await;
    assert!(w.homeserver.seen("/sendToDevice/ FOREIGN").is_empty());

    let identity = foreign.bootstrap_cross_signing(true).await.unwrap().upload_signing_keys_req;
    let identity = json!({ "master_key": identity.master_key, "self_signing_key": identity.self_signing_key });
    w.as_ghost(Method::POST, "keys/device_signing/upload", identity).await;
    finds(&w, "ghost_identity_replaced").await;
    assert_ne!(owner.master_key_of(&ghost).await, master);

    let key = recovery_key(&w);
    assert!(String::from_utf8(recover(&mut w, &key).stderr).unwrap().contains("run `sotto-crypto reset`"));
    w.sotto.run("sotto-crypto", &["reset", "a", "--discard-keys"]);
    w.sotto.start().await;
    assert!(owner.devices_of(&ghost).await.get("FOREIGN").is_none());
}

#[tokio::test]
async fn a_homeserver_restored_to_before_a_ghost_was_published_gets_the_same_keys_again() {
    for is_noticed in [true, false] {
        restore_the_homeserver(is_noticed).await;
    }
}

async fn restore_the_homeserver(is_noticed: bool) {
    let (mut w, mut synapse) = World::with_own_synapse().await;
    let backup = w.folder.join("backup");
    let owner = w.person("owner").await;
    synapse.process.kill();
    copy(&synapse.folder, &backup);
    synapse.restart().await;
    w.ghost = w.add_agent("late", "", &[]);
    let room = owner.room_with(std::slice::from_ref(&w.ghost), true).await;
    w.answered(&owner, &room, "before").await;
    let (master, device) = (owner.master_key_of(&w.ghost).await, device_of(&w, &owner).await);

    drop(owner);
    let _quick = (!is_noticed).then(|| w.homeserver.inject("/client/versions", Fault::swallow()));
    synapse.process.kill();
    copy(&backup, &synapse.folder);
    if is_noticed {
        w.sees_an_outage().await;
    }
    synapse.restart().await;
    if is_noticed {
        finds(&w, "homeserver_rolled_back").await;
    }
    let newcomer = Person::register_strict(&w.synapse_url, "newcomer").await;
    let room = newcomer.room_with(std::slice::from_ref(&w.ghost), true).await;
    w.answered(&newcomer, &room, "after").await;
    assert_eq!((newcomer.master_key_of(&w.ghost).await, device_of(&w, &newcomer).await), (master, device));
    finds(&w, "homeserver_rolled_back").await;
}
