//! Keys that come late, or never.

use matrix_sdk::encryption::LocalTrust;
use serde_json::json;
use sotto_tests::{
    eventually,
    installation::{DELEGATION, INTAKE},
    pause,
    proxy::Fault,
    world::World,
};

#[tokio::test]
async fn a_late_key_is_used_after_a_crash_and_the_mentions_keep_their_order() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let kept = owner.withhold_keys(&room).await;
    owner.mention(&room, &w.ghost, "/say-one").await;
    let second = owner.mention(&room, &w.ghost, "/say-two").await;
    w.sotto.lacks_the_key_of(&second).await;
    w.sotto.restart().await;
    owner.wire.deliver(&kept.caught().await).await;
    owner.hears(&room, &w.ghost, "said-two.").await;
    let prompts: Vec<_> = w.calls("").iter().map(|call| call["parts"][0]["text"].clone()).collect();
    assert_eq!(prompts, ["/say-one", "/say-two"]);
}

#[tokio::test]
async fn a_key_wakes_its_own_session_only_and_the_first_attempt_fetches_nothing() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let mut sent = Vec::new();
    for tag in ["never", "late"] {
        let kept = owner.withhold_keys(&room).await;
        let event = owner.mention(&room, &w.ghost, &format!("/say-{tag}")).await;
        w.sotto.lacks_the_key_of(&event).await;
        sent.push((event, kept.caught().await));
    }
    assert!(w.homeserver.seen(&format!("/event/{}", sent[1].0)).is_empty());
    // With the timers out of reach, only the sidecar's word can wake anything.
    w.sotto.ledger("UPDATE bridge_encrypted_intake SET next_attempt_at = deadline").await;
    w.homeserver.forget();
    owner.wire.deliver(&sent[1].1).await;
    owner.hears(&room, &w.ghost, "said-late.").await;
    let fetched: Vec<_> = w.homeserver.seen("/event/").into_iter().map(|request| request.uri).collect();
    assert!(fetched.len() == 1 && fetched[0].contains(&sent[1].0), "{fetched:?}");
}

#[tokio::test]
async fn a_missing_key_holds_up_neither_others_nor_for_long_its_own_sender() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let kept = guest.withhold_keys(&room).await;
    let keyless = guest.mention(&room, &w.ghost, "/say-never").await;
    drop(kept);
    w.answered(&owner, &room, "other").await;
    guest.room(&room).discard_room_key().await.unwrap();
    w.answered(&guest, &room, "own").await;
    w.sotto.envelope_reaches(&keyless, "awaiting_key").await;
}

#[tokio::test]
async fn each_target_needs_the_key_itself_and_the_others_do_not_wait_for_it() {
    let mut w = World::start().await;
    let slow = w.add_agent("b", "", &[]);
    let (owner, room) = w.room().await;
    let kept = owner.withhold_keys(&room).await;
    let asked = owner
        .post(&room, json!({"msgtype": "m.text", "body": "/say-both", "m.mentions": {"user_ids": w.ghosts}}))
        .await;
    let key_for = async |ghost: &str| {
        let mut share = kept.caught().await.remove(0);
        share.body = json!({ "messages": { ghost: share.json()["messages"][ghost] } }).to_string().into();
        share.uri.push_str(if ghost == slow { "-second" } else { "-first" });
        owner.wire.deliver(&[share]).await;
    };
    key_for(&w.ghost).await;
    owner.hears(&room, &w.ghost, "said-both.").await;
    w.sotto.envelope_reaches(&asked, "awaiting_key").await;
    assert_eq!(w.calls("").len(), 1);
    key_for(&slow).await;
    owner.hears(&room, &slow, "said-both.").await;
    w.sotto.envelope_reaches(&asked, "derived").await;
    assert_eq!(w.calls("").len(), 2);
}

#[tokio::test]
async fn a_redaction_or_a_purge_ends_a_waiting_envelope() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let kept = guest.withhold_keys(&room).await;
    let mut asked = Vec::new();
    for _ in 0..3 {
        asked.push(guest.mention(&room, &w.ghost, "/say-never").await);
    }
    w.sotto.lacks_the_key_of(&asked[2]).await;
    guest.redact(&room, &asked[0]).await;
    owner.redact(&room, &asked[1]).await;
    for redacted in &asked[..2] {
        w.sotto.envelope_reaches(redacted, "cancelled").await;
    }
    let _purged = w.homeserver.inject("/event/", Fault::Answer(404, json!({"errcode": "M_NOT_FOUND"}).to_string()));
    guest.wire.deliver(&kept.caught().await).await;
    assert_eq!(w.sotto.audited(INTAKE, &asked[2]).await["terminal_reason"], "event_gone");
    assert!(w.calls("").is_empty());
}

#[tokio::test]
async fn keys_that_never_come_give_one_notice_whose_remedy_works() {
    let w = World::with(&[("encrypted_intake_key_wait", "2s")]).await;
    let (owner, room) = w.room().await;
    let kept = owner.withhold_keys(&room).await;
    let mut asked = Vec::new();
    for _ in 0..3 {
        asked.push(owner.mention(&room, &w.ghost, "/say-never").await);
    }
    drop(kept);
    for event in &asked {
        let expected = json!({
            "audit_schema": INTAKE, "room_id": room, "matrix_event_id": event,
            "outcome": "expired", "terminal_reason": "key_never_arrived",
        });
        assert_eq!(w.sotto.audited(INTAKE, event).await, expected);
    }
    assert!(w.sotto.audit(DELEGATION).is_empty());
    owner.room(&room).discard_room_key().await.unwrap();
    w.answered(&owner, &room, "again").await;
    assert_eq!(owner.times_heard(&room, &w.ghost, "/discardsession"), 1);
    w.kept_its_promises(&owner).await;
}

#[tokio::test]
async fn an_outage_expires_nothing() {
    let w = World::with(&[("encrypted_intake_key_wait", "3s")]).await;
    let (owner, room) = w.room().await;
    let kept = owner.withhold_keys(&room).await;
    let outage = w.homeserver.inject("/sync to_device", Fault::outage());
    owner.mention(&room, &w.ghost, "/say-patient").await;
    outage.caught().await;
    pause(5).await;
    owner.wire.deliver(&kept.caught().await).await;
    drop(outage);
    owner.hears(&room, &w.ghost, "said-patient.").await;
    assert!(w.sotto.audit(INTAKE).is_empty());
}

#[tokio::test]
async fn a_flood_of_keyless_events_takes_a_quarter_of_the_room_and_few_requests() {
    let w = World::with(&[("room_queue_capacity", "40")]).await;
    let (owner, room) = w.room().await;
    let flooder = w.guest("guest", &owner, &room).await;
    let _kept = flooder.withhold_keys(&room).await;
    let first = flooder.say(&room, "noise").await;
    w.sotto.lacks_the_key_of(&first).await;
    w.homeserver.forget();
    for _ in 1..25 {
        flooder.say(&room, "noise").await;
    }
    eventually("the rest to be denied", async || w.sotto.audit(INTAKE).len() == 15).await;
    assert!(w.sotto.audit(INTAKE).iter().all(|record| record["terminal_reason"] == "sender_keyless_share"));
    assert!(w.homeserver.seen("/sync to_device").len() < 10);
    w.answered(&owner, &room, "unhindered").await;

    w.homeserver.sees("/sendToDevice/m.room_key_request").await;
    // All ten are tried again, and that is for one session.
    w.sotto.explains(&first, "tried again", |found| found["event"]["attempts"].as_i64() > Some(1)).await;
    w.answered(&owner, &room, "afterwards").await;
    assert_eq!(w.homeserver.seen("/sendToDevice/m.room_key_request").len(), 1);
}

#[tokio::test]
async fn a_request_to_the_senders_device_brings_the_key_and_nobody_elses_copy_counts() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    w.answered(&guest, &room, "known").await;
    let kept = owner.withhold_keys(&room).await;
    let asked = owner.mention(&room, &w.ghost, "/say-shared").await;
    let mut for_the_guest = kept.caught().await.remove(0);
    drop(kept);
    for_the_guest.body =
        json!({ "messages": { &guest.id: for_the_guest.json()["messages"][&guest.id] } }).to_string().into();
    owner.wire.deliver(&[for_the_guest]).await;

    let request =
        w.homeserver.sees("/sendToDevice/m.room_key_request").await.json()["messages"][&owner.id][&owner.device].take();
    guest.forward_key(&request, &w.ghost).await;
    pause(2).await;
    w.sotto.envelope_reaches(&asked, "awaiting_key").await;
    owner.forward_key(&request, &w.ghost).await;
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "answered");
}

#[tokio::test]
async fn someone_whose_client_withholds_its_keys_is_told_at_once_and_only_once() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    owner.looks_up(&w.ghost).await;
    let devices = owner.client.encryption().get_user_devices(w.ghost.as_str().try_into().unwrap()).await.unwrap();
    let ghosts_device = devices.devices().next().unwrap();
    ghosts_device.set_local_trust(LocalTrust::BlackListed).await.unwrap();
    let first = owner.mention(&room, &w.ghost, "/say-never").await;
    assert!(owner.hears_reply(&room, &w.ghost, &first).await.text().contains("will not give this agent the key"));
    w.sotto.lacks_the_key_of(&owner.mention(&room, &w.ghost, "/say-never").await).await;
    ghosts_device.set_local_trust(LocalTrust::Unset).await.unwrap();
    w.answered(&owner, &room, "shared").await;
    assert_eq!(owner.times_heard(&room, &w.ghost, "will not give"), 1);
}
