//! What the homeserver never pushes.

use matrix_sdk::ruma::events::room::member::MembershipState;
use sotto_tests::{eventually, installation::DELEGATION, proxy::Fault, world::World};

#[tokio::test]
async fn a_mention_between_the_invite_and_the_join_is_answered_and_an_earlier_one_is_not() {
    let w = World::start().await;
    let owner = w.person("owner").await;
    let room = owner.room_with(&[], true).await;
    owner.mention(&room, &w.ghost, "/say-before").await;
    let joining = w.homeserver.inject("/join/", Fault::Hold);
    owner.invite(&room, &w.ghost).await;
    owner.sees_member(&room, &w.ghost, MembershipState::Invite).await;
    owner.mention(&room, &w.ghost, "/say-between").await;
    drop(joining);
    owner.hears(&room, &w.ghost, "said-between.").await;
    assert_eq!(w.sotto.ledger("SELECT state FROM bridge_encrypted_intake").await, [["derived"]]);
}

#[tokio::test]
async fn a_start_pings_and_finds_the_mentions_and_invites_that_were_never_pushed() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "pushed").await;
    w.sotto.kill();
    w.pushes.forget();
    let _lost = w.pushes.inject("/transactions/", Fault::swallow());
    owner.mention(&room, &w.ghost, "/say-lost").await;
    let second_room = owner.room_with(&[], true).await;
    owner.invite(&second_room, &w.ghost).await;
    w.sotto.start().await;
    owner.hears(&room, &w.ghost, "said-lost.").await;
    owner.sees_member(&second_room, &w.ghost, MembershipState::Join).await;
    w.pushes.sees("/ping").await;
    assert_eq!(w.calls("/say-pushed").len(), 1);
}

#[tokio::test]
async fn a_homeserver_that_comes_back_is_read_at_once() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "warm").await;
    let (_lost, outage) =
        (w.pushes.inject("/transactions/", Fault::swallow()), w.homeserver.inject("", Fault::outage()));
    owner.mention(&room, &w.ghost, "/say-meanwhile").await;
    w.sotto.appservice.logs("the homeserver answered 503").await;
    drop(outage);
    owner.hears(&room, &w.ghost, "said-meanwhile.").await;
}

#[tokio::test]
async fn the_slow_sweep_finds_a_lost_push_and_pauses_at_the_bound() {
    let w = World::with(&[("catch_up_interval", "1s"), ("room_queue_capacity", "2")]).await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "warm").await;
    let (_lost, busy) = (w.pushes.inject("/transactions/", Fault::swallow()), w.agent.inject("messageId", Fault::Hold));
    for n in 0..5 {
        owner.mention(&room, &w.ghost, &format!("/say-n{n}")).await;
    }
    w.sotto.appservice.logs("waiting for room in the queue").await;
    drop(busy);
    eventually("all six to end", async || w.sotto.audit(DELEGATION).len() == 6).await;
    assert!(w.sotto.audit(DELEGATION).iter().all(|record| record["outcome"] == "ok"));
}

#[tokio::test]
async fn a_real_restart_of_synapse_with_its_reused_transaction_ids_loses_nothing() {
    let (w, mut synapse) = World::with_own_synapse().await;
    let (owner, room) = w.room().await;
    for life in 0..2 {
        for n in 0..3 {
            w.answered(&owner, &room, &format!("life{life}n{n}")).await;
        }
        synapse.restart().await;
    }
    assert_eq!(w.calls("/say-").len(), 6);
    w.kept_its_promises(&owner).await;
}
