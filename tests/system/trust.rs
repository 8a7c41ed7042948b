//! Whom a ghost trusts, and who trusts a ghost.

use sotto_tests::{
    installation::{DELEGATION, IDENTITY, INTAKE},
    person::{Person, mention},
    proxy::Fault,
    until,
    world::World,
};

pub async fn is_refused(w: &World, person: &Person, room: &str) {
    let asked = person.mention(room, &w.ghost, "/say-never").await;
    assert_eq!(w.sotto.audited(INTAKE, &asked).await["terminal_reason"], "untrusted_device");
    assert!(w.calls("never").is_empty());
}

#[tokio::test]
async fn a_strict_client_talks_to_a_fresh_ghost_with_no_warning() {
    let w = World::start().await;
    let strict = Person::register_strict(&w.synapse_url, &w.name("strict")).await;
    let room = strict.room_with(&w.ghosts, true).await;
    assert!(strict.trusts(&w.answered(&strict, &room, "strict").await).await);
    let printed = w.sotto.run("sotto-crypto", &["identities"]).replace(' ', "");
    assert!(printed.contains(&w.ghost) && printed.contains(&strict.master_key_of(&w.ghost).await));
}

#[tokio::test]
async fn an_unsigned_device_of_a_signed_user_can_neither_invoke_nor_read() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    owner.cross_sign().await;
    let unsigned = Person::log_in(&w.synapse_url, &owner.id, None).await;
    let small_talk = unsigned.say(&room, "only chatting").await;
    w.sotto.envelope_reaches(&small_talk, "derived").await;
    let answer = w.answered(&owner, &room, "signed").await;
    assert_eq!(owner.times_heard(&room, &w.ghost, "verify that device"), 0);
    w.homeserver.sees(&format!("/sendToDevice/m.room_key.withheld {}", unsigned.device)).await;
    assert_eq!(unsigned.read(&room, answer.id()).await.event["type"], "m.room.encrypted");

    is_refused(&w, &unsigned, &room).await;
    owner.hears(&room, &w.ghost, "verify that device").await;
    let sign = async || unsigned.timeline().into_iter().find(|heard| heard.event["type"] == "m.reaction");
    assert_eq!(until("a sign that needs no key", sign).await.content()["m.relates_to"]["key"], "🔐 Verify this device");
    assert_eq!(w.sotto.json(&["status"])["untrusted_senders"][0]["sender_mxid"], owner.id);

    let encryption = owner.client.encryption();
    let find =
        async || encryption.get_device(owner.client.user_id().unwrap(), unsigned.device.as_str().into()).await.unwrap();
    until("the new device", find).await.verify().await.unwrap();
    w.answered(&unsigned, &room, "verified").await;
}

#[tokio::test]
async fn removing_an_identity_lowers_nothing() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    owner.cross_sign().await;
    w.answered(&owner, &room, "signed").await;
    let unsigned = Person::log_in(&w.synapse_url, &owner.id, None).await;
    let stripped = serde_json::json!({ "device_keys": { &owner.id: owner.devices_of(&owner.id).await } });
    let _no_identity =
        w.homeserver.inject(&format!("/keys/query {}", owner.id), Fault::Answer(200, stripped.to_string()));
    w.sotto.restart().await;
    is_refused(&w, &unsigned, &room).await;
}

#[tokio::test]
async fn a_device_slipped_into_the_query_of_another_user_gets_no_key() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    owner.cross_sign().await;
    w.answered(&owner, &room, "signed").await;
    // The ghost hears of no change to the owner, and queries only the guest.
    let quiet = serde_json::json!({ "pos": "0", "extensions": { "e2ee": { "device_one_time_keys_count": { "signed_curve25519": 50 } } } });
    let _deaf = w.homeserver.inject("/sync to_device", Fault::Answer(200, quiet.to_string()));
    let unsigned = Person::log_in(&w.synapse_url, &owner.id, None).await;
    let slipped = serde_json::json!({ "device_keys": { &owner.id: owner.devices_of(&owner.id).await } });
    let padded =
        w.homeserver.inject(&format!("/keys/query {}", w.name("guest")), Fault::Answer(200, slipped.to_string()));
    let sealed = owner.seal(&room, mention(&w.ghost, "/say-private")).await;
    owner.invite(&room, &w.person("guest").await.id).await;
    let asked = owner.send_as_is(&room, "m.room.encrypted", sealed).await;
    w.sotto.audited(DELEGATION, &asked).await;
    padded.caught().await;
    assert!(w.homeserver.seen(&format!("/sendToDevice/m.room.encrypted {}", unsigned.device)).is_empty());
}

#[tokio::test]
async fn device_trust_can_demand_cross_signing_or_waive_it() {
    let mut w = World::with(&[("device_trust", "cross-signed")]).await;
    let (owner, room) = w.room().await;
    is_refused(&w, &owner, &room).await;
    owner.cross_sign().await;
    w.answered(&owner, &room, "signed").await;
    w.sotto.set("device_trust", "any");
    w.sotto.restart().await;
    w.answered(&Person::log_in(&w.synapse_url, &owner.id, None).await, &room, "anyone").await;
}

#[tokio::test]
async fn a_changed_identity_is_audited_and_accepted() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    for tag in ["first", "second"] {
        owner.cross_sign().await;
        w.answered(&owner, &room, tag).await;
    }
    let [record] = &w.sotto.audit(IDENTITY)[..] else { panic!("not one record") };
    assert_eq!(
        [&record["finding"], &record["subject"]],
        ["user_identity_changed", &owner.master_key_of(&owner.id).await]
    );
}
