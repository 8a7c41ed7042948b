//! Who gets the key to an answer.

use matrix_sdk::ruma::events::room::member::MembershipState;
use reqwest::Method;
use serde_json::{Value, json};
use sotto_tests::{
    pause,
    person::{Heard, Person},
    proxy::Fault,
    world::World,
};

async fn session(reader: &Person, answer: &Heard) -> Value {
    reader.stored(&answer.room, answer.id()).await["content"]["session_id"].take()
}

/// Whether a key has been sent to `who`, a user or a device, since the proxy last forgot.
fn got_a_key(w: &World, who: &str) -> bool {
    !w.homeserver.seen(&format!("/sendToDevice/m.room.encrypted {who}")).is_empty()
}

#[tokio::test]
async fn whoever_left_or_lost_a_device_gets_no_later_key() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let phone = Person::log_in(&w.synapse_url, &owner.id, None).await;
    let first = w.answered(&owner, &room, "all").await;
    assert!(got_a_key(&w, &guest.id) && got_a_key(&w, &phone.device));

    guest.leave(&room).await;
    w.homeserver.forget();
    let second = w.answered(&owner, &room, "fewer").await;
    assert!(!got_a_key(&w, &guest.id) && got_a_key(&w, &phone.device));
    assert_ne!(session(&owner, &first).await, session(&owner, &second).await);

    phone.log_out().await;
    w.homeserver.forget();
    let third = w.answered(&owner, &room, "fewest").await;
    assert!(!got_a_key(&w, &phone.device));
    assert_ne!(session(&owner, &second).await, session(&owner, &third).await);
}

#[tokio::test]
async fn members_are_read_while_the_agent_thinks_and_again_if_it_thinks_long() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let first = w.answered(&owner, &room, "warm").await;
    w.homeserver.forget();
    let busy = w.agent.inject("messageId", Fault::Hold);
    owner.mention(&room, &w.ghost, "/say-late").await;
    w.homeserver.sees("/members").await;
    pause(3).await;
    guest.leave(&room).await;
    pause(6).await;
    drop(busy);
    let second = owner.hears(&room, &w.ghost, "said-late.").await;
    assert_ne!(session(&owner, &first).await, session(&owner, &second).await);
}

#[tokio::test]
async fn new_keys_under_a_known_device_id_are_a_new_device() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let first = w.answered(&owner, &room, "old").await;
    guest.log_out().await;
    let successor = Person::log_in(&w.synapse_url, &guest.id, Some(&guest.device)).await;
    let second = w.answered(&owner, &room, "new").await;
    successor.hears(&room, &w.ghost, "said-new.").await;
    assert_ne!(session(&owner, &first).await, session(&owner, &second).await);
}

#[tokio::test]
async fn an_invitee_gets_keys_on_every_device_unless_history_starts_at_the_join() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let invitee = w.person("invitee").await;
    owner.invite(&room, &invitee.id).await;
    w.answered(&owner, &room, "shared").await;
    assert!(got_a_key(&w, &invitee.device));
    let phone = Person::log_in(&w.synapse_url, &invitee.id, None).await;
    w.answered(&owner, &room, "again").await;
    assert!(got_a_key(&w, &phone.device));

    owner.set_state(&room, "m.room.history_visibility", json!({ "history_visibility": "joined" })).await;
    w.homeserver.forget();
    w.answered(&owner, &room, "private").await;
    assert!(got_a_key(&w, &owner.device) && !got_a_key(&w, &invitee.id));

    let laptop = Person::log_in(&w.synapse_url, &invitee.id, None).await;
    laptop.call(Method::POST, &format!("join/{room}"), json!({})).await;
    owner.sees_member(&room, &invitee.id, MembershipState::Join).await;
    w.answered(&owner, &room, "joined").await;
    laptop.hears(&room, &w.ghost, "said-joined.").await;
}

#[tokio::test]
async fn the_rooms_rotation_settings_are_obeyed_as_they_change() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let sessions_of_two = async |tag: &str| {
        let (first, second) =
            (w.answered(&owner, &room, &format!("{tag}1")).await, w.answered(&owner, &room, &format!("{tag}2")).await);
        (session(&owner, &first).await, session(&owner, &second).await)
    };
    let (first, second) = sessions_of_two("kept").await;
    assert_eq!(first, second);
    owner
        .set_state(
            &room,
            "m.room.encryption",
            json!({ "algorithm": "m.megolm.v1.aes-sha2", "rotation_period_msgs": 1 }),
        )
        .await;
    let (third, fourth) = sessions_of_two("rotated").await;
    assert!(second != third && third != fourth);
}
