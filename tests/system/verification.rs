//! Emoji verification, and a ghost's identity under the Matrix Authentication Service.

use std::{
    io::Write,
    process::{Child, Stdio},
};

use matrix_sdk::{
    encryption::verification::SasVerification,
    ruma::{UserId, events::room::member::MembershipState},
};
use reqwest::Method;
use serde_json::json;
use sotto_tests::{
    authentication_service::AuthenticationService, eventually, pause, person::Person, snapshot::Snapshot, until,
    world::World,
};

use crate::{
    recovery::{recover, recovery_key},
    rollbacks::{device, sees_a_new_device},
    trust::is_refused,
};

/// Starts `sotto-crypto verify`, whose operator will say `answer`, and has the person join its room.
async fn join_verification(w: &World, person: &Person, answer: &str) -> (Child, String) {
    let mut command = w.sotto.command("sotto-crypto", &["verify", "a", &person.id]);
    let mut operator = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    writeln!(operator.stdin.take().unwrap(), "{answer}").unwrap();
    let room = until("the invite", async || person.client.invited_rooms().pop()).await.room_id().to_string();
    pause(1).await;
    assert!(w.homeserver.seen(&format!("PUT {room}/send/")).is_empty(), "something was said before the person joined");
    person.join(&room).await;
    (operator, room)
}

/// Takes the person as far as the emoji.
async fn accept(w: &World, person: &Person, room: &str) -> SasVerification {
    let invitation =
        async || person.heard(room, &w.ghost).into_iter().find(|heard| heard.content()["methods"].is_array());
    let (invitation, ghost) = (until("the request", invitation).await, UserId::parse(&w.ghost).unwrap());
    assert!(invitation.was_encrypted);
    let encryption = person.client.encryption();
    let request = async || encryption.get_verification_request(&ghost, invitation.id()).await;
    until("the client to take it up", request).await.accept().await.unwrap();
    let sas = until("the start", async || encryption.get_verification(&ghost, invitation.id()).await?.sas()).await;
    sas.accept().await.unwrap();
    sas
}

async fn verify(w: &World, person: &Person) {
    let (mut operator, room) = join_verification(w, person, "y").await;
    let sas = accept(w, person, &room).await;
    let emoji = until("the emoji", async || sas.emoji()).await;
    sas.confirm().await.unwrap();
    eventually("the end", async || sas.is_done() && operator.try_wait().unwrap().is_some()).await;
    let output = operator.wait_with_output().unwrap();
    let shown = emoji.map(|emoji| format!("{} {}", emoji.symbol, emoji.description)).join("\n  ");
    assert!(output.status.success() && String::from_utf8(output.stdout).unwrap().contains(&shown));
    let ghost = UserId::parse(&w.ghost).unwrap();
    eventually("the ghost to be verified", async || {
        person.client.encryption().request_user_identity(&ghost).await.unwrap().unwrap().is_verified()
    })
    .await;
    person.sees_member(&room, &w.ghost, MembershipState::Leave).await;
}

#[tokio::test]
async fn a_verified_identity_is_pinned_through_a_recovery_until_it_is_verified_again() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    owner.cross_sign().await;
    w.answered(&owner, &room, "before").await;
    verify(&w, &owner).await;
    w.answered(&owner, &room, "verified").await;

    let (key, earlier) = (recovery_key(&w), device(&w));
    w.as_ghost(Method::DELETE, &format!("devices/{earlier}"), json!({})).await;
    assert!(recover(&mut w, &key).status.success());
    owner.cross_sign().await;
    w.sotto.start().await;
    sees_a_new_device(&w, &owner, &earlier).await;
    is_refused(&w, &owner, &room).await;
    verify(&w, &owner).await;
    w.answered(&owner, &room, "again").await;
    assert!(!w.sotto.appservice.log().contains("rolled back"));
}

#[tokio::test]
async fn the_room_takes_no_prompts_and_is_left_however_the_verification_ends() {
    let mut w = World::with(&[("catch_up_interval", "1s")]).await;
    let person = w.person("person").await;
    person.cross_sign().await;
    for end in ["no", "the command is killed", "the sidecar is killed"] {
        let (mut operator, room) = join_verification(&w, &person, "no").await;
        let asked = person.mention(&room, &w.ghost, "/say-never").await;
        w.sotto.envelope_reaches(&asked, "no_ghost_in_room").await;
        match end {
            "no" => drop(accept(&w, &person, &room).await),
            "the command is killed" => operator.kill().unwrap(),
            _ => w.sotto.restart().await,
        }
        person.sees_member(&room, &w.ghost, MembershipState::Leave).await;
        assert!(!operator.wait().unwrap().success(), "{end}");
        assert_eq!(person.times_heard(&room, &w.ghost, "Hello"), 0);
    }
}

#[tokio::test]
async fn a_request_that_a_person_starts_is_declined_and_is_no_prompt() {
    let w = World::start().await;
    let person = w.person("person").await;
    person.cross_sign().await;
    let ghost = UserId::parse(&w.ghost).unwrap();
    let room = person.client.create_dm(&ghost).await.unwrap().room_id().to_string();
    person.sees_member(&room, &w.ghost, MembershipState::Join).await;
    w.answered(&person, &room, "direct").await;
    let identity = person.client.encryption().request_user_identity(&ghost).await.unwrap().unwrap();
    let request = identity.request_verification().await.unwrap();
    eventually("the refusal", async || request.is_cancelled()).await;
    person.hears(&room, &w.ghost, "Ask its operator to start").await;
    assert_eq!(w.calls("").len(), 1);
}

#[tokio::test]
async fn every_change_of_device_or_identity_works_under_the_authentication_service() {
    let service = AuthenticationService::start().await;
    let (mut w, _synapse) = World::with_synapse_that_has(service.synapse_settings()).await;
    let owner = service.person(&w.synapse_url, "owner").await;
    owner.cross_sign().await;
    let room = owner.room_with(&w.ghosts, true).await;
    let (key, master) = (recovery_key(&w), owner.master_key_of(&w.ghost).await);
    w.sotto.sidecar.kill();
    let snapshot = Snapshot::take(&w.sotto.key_store_url).await;
    w.sotto.start().await;
    verify(&w, &owner).await;

    let mut latest_device = device(&w);
    for change in ["rollback", "recover", "reset"] {
        w.sotto.kill();
        match change {
            "rollback" => snapshot.put_back().await,
            "recover" => {
                w.sotto.lose_keys().await;
                assert!(recover(&mut w, &key).status.success());
            }
            _ => drop(w.sotto.run("sotto-crypto", &["reset", "a", "--discard-keys"])),
        }
        w.sotto.start().await;
        latest_device = sees_a_new_device(&w, &owner, &latest_device).await;
        w.answered(&owner, &room, change).await;
        assert_eq!(owner.master_key_of(&w.ghost).await == master, change != "reset");
    }
    w.sotto.run("sotto", &["agent", "remove", "a", "--retire"]);
    assert!(owner.devices_of(&w.ghost).await.as_object().is_none_or(|devices| devices.is_empty()));
}
