//! The key store is lost, and comes back.

use std::process::Output;

use reqwest::Method;
use serde_json::json;
use sotto_tests::{
    eventually,
    installation::{DELEGATION, INTAKE, files_holding},
    pause,
    person::{Person, mention, replying},
    proxy::Fault,
    world::World,
};

/// Stops the sidecar and runs `sotto-crypto recover`.
pub fn recover(w: &mut World, key: &str) -> Output {
    w.sotto.sidecar.kill();
    w.sotto.feed("sotto-crypto", &["recover"], key)
}

pub fn recovery_key(w: &World) -> String {
    w.sotto.run("sotto-crypto", &["recovery-key"])
}

#[tokio::test]
async fn a_full_loss_is_refused_then_recovered_under_the_same_identity_and_a_pending_reply_is_sent_once() {
    let mut w = World::start().await;
    w.add_agent("b", "", &[]);
    let strict = Person::register_strict(&w.synapse_url, &w.name("strict")).await;
    let room = strict.room_with(&w.ghosts, true).await;
    let earlier = strict.say(&room, "from before the loss").await;
    let unposted = strict.seal(&room, mention(&w.ghost, "/say-never")).await;
    let session = unposted["session_id"].as_str().unwrap().to_owned();
    let busy = w.agent.inject("messageId", Fault::Hold);
    let pending = strict.mention(&room, &w.ghost, "/say-pending").await;
    busy.caught().await;
    w.homeserver
        .sees(&format!("PUT /room_keys/keys user_id=%40{} {session}", w.ghost[1..].split(':').next().unwrap()))
        .await;
    let (key, master, devices) =
        (recovery_key(&w), strict.master_key_of(&w.ghost).await, strict.devices_of(&w.ghost).await);

    w.sotto.lose_keys().await;
    drop(busy);
    w.sotto.job_reaches(&pending, "reply_pending").await;
    assert!(w.sotto.refused("sotto-crypto", &["serve"]).contains("run `sotto-crypto recover`"));
    let another_key = recovery_key(&World::start().await);
    for wrong in ["nonsense", &another_key] {
        assert!(!recover(&mut w, wrong).status.success());
        assert_eq!(strict.devices_of(&w.ghost).await, devices);
    }
    let interrupted = w.homeserver.inject("GET /room_keys/keys", Fault::outage());
    assert!(!recover(&mut w, &key).status.success());
    drop(interrupted);
    let recovered = recover(&mut w, &key);
    assert!(recovered.status.success() && String::from_utf8(recovered.stderr).unwrap().contains("room keys"));

    strict.looks_up(&w.ghost).await;
    w.sotto.start().await;
    assert!(strict.trusts(&strict.hears(&room, &w.ghost, "said-pending.").await).await);
    let now = strict.devices_of(&w.ghost).await;
    assert!(now.as_object().unwrap().len() == 1 && now != devices && strict.master_key_of(&w.ghost).await == master);

    let asked = strict.post(&room, replying(&earlier, mention(&w.ghost, "/say-quoted"))).await;
    w.sotto.audited(DELEGATION, &asked).await;
    assert_eq!(w.calls("before the loss").len(), 1);
    let forged = strict.send_as_is(&room, "m.room.encrypted", unposted).await;
    assert_eq!(w.sotto.audited(INTAKE, &forged).await["terminal_reason"], "restored_key");
    w.kept_its_promises(&strict).await;
    assert_eq!(files_holding(&w.folder, key.trim()), [w.sotto.dir.join("crypto/recovery.key")]);
}

#[tokio::test]
async fn reset_is_the_last_resort_and_only_it_replaces_an_identity() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let master = owner.master_key_of(&w.ghost).await;
    w.sotto.lose_keys().await;
    // With the list of ghosts out of reach at start, the ghost itself finds out.
    let unlisted = w.homeserver.inject("sotto.ghosts", Fault::outage());
    w.sotto.sidecar.start();
    w.sotto.sidecar.logs("has keys on the homeserver but none in the store").await;
    drop(unlisted);
    assert_eq!(owner.master_key_of(&w.ghost).await, master);

    w.sotto.sidecar.kill();
    assert!(w.sotto.refused("sotto-crypto", &["reset", "a"]).contains("--discard-keys"));
    w.sotto.run("sotto-crypto", &["reset", "a", "--discard-keys"]);
    w.sotto.start().await;
    owner.looks_up(&w.ghost).await;
    w.answered(&owner, &room, "anew").await;
    assert_ne!(owner.master_key_of(&w.ghost).await, master);
}

#[tokio::test]
async fn the_sidecar_warns_until_the_recovery_key_is_fetched_and_key_backup_can_be_off() {
    let mut w = World::with(&[("key_backup", "false")]).await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "unsaved").await;
    w.sotto.sidecar.logs("has not been fetched").await;
    let key = recovery_key(&w);
    w.sotto.restart().await;
    pause(3).await;
    assert_eq!(w.sotto.sidecar.log().matches("has not been fetched").count(), 1);
    assert!(w.homeserver.seen("/room_keys/").is_empty());
    w.sotto.lose_keys().await;
    assert!(recover(&mut w, &key).status.success());
}

#[tokio::test]
async fn a_backup_that_is_not_the_ghosts_own_gets_no_keys() {
    let w = World::with(&[("idle_sync_interval", "2s")]).await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "first").await;
    w.homeserver.sees("PUT /room_keys/keys").await;
    let foreign =
        json!({ "algorithm": "m.megolm_backup.v1.curve25519-aes-sha2", "auth_data": { "public_key": "A".repeat(43) } });
    let foreign = w.as_ghost(Method::POST, "room_keys/version", foreign).await["version"].take();
    eventually("the keys to be in a new backup", async || {
        let latest = w.as_ghost(Method::GET, "room_keys/version", json!({})).await;
        latest["version"] != foreign && latest["count"] == 2
    })
    .await;
    assert!(w.homeserver.seen(&format!("PUT /room_keys/keys version={}", foreign.as_str().unwrap())).is_empty());
}
