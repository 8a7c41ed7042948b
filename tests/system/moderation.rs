//! What a room's moderators do to it stops work, and an upgrade loses none.

use matrix_sdk::ruma::events::room::member::MembershipState;
use reqwest::Method;
use serde_json::{Value, json};
use sotto_tests::{installation::DELEGATION, person::Person, proxy::Fault, world::World};

async fn ban(owner: &Person, room: &str, user: &str) {
    owner.call(Method::POST, &format!("rooms/{room}/ban"), json!({ "user_id": user })).await;
}

async fn reason(w: &World, asked: &str) -> Value {
    w.sotto.audited(DELEGATION, asked).await["terminal_reason"].clone()
}

#[tokio::test]
async fn a_banned_askers_task_is_cancelled_and_their_queued_prompts_do_not_run() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let running = guest.mention(&room, &w.ghost, "/work-600-never").await;
    let queued = guest.mention(&room, &w.ghost, "/say-queued").await;
    guest.hears(&room, &w.ghost, "is queued").await;
    ban(&owner, &room, &guest.id).await;
    assert_eq!([reason(&w, &running).await, reason(&w, &queued).await], ["cancelled", "asker_removed"]);
    assert!(w.calls("queued").is_empty() && w.agent.seen("CancelTask").len() == 1);
}

#[tokio::test]
async fn a_banned_ghosts_task_is_cancelled() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    owner.mention(&room, &w.ghost, "/work-600-never").await;
    owner.hears(&room, &w.ghost, "Working on it").await;
    ban(&owner, &room, &w.ghost).await;
    w.agent.sees("CancelTask").await;
}

#[tokio::test]
async fn a_muted_ghost_calls_no_agent_and_welcomes_the_room_once_it_has_its_voice() {
    let w = World::start().await;
    let owner = w.person("owner").await;
    let room = owner
        .create_room(json!({ "invite": [w.ghost], "power_level_content_override": { "events_default": 10 } }))
        .await;
    owner.sees_member(&room, &w.ghost, MembershipState::Join).await;
    assert_eq!(reason(&w, &owner.mention(&room, &w.ghost, "/say-muted").await).await, "ghost_muted");
    assert!(w.calls("").is_empty());

    owner.set_state(&room, "m.room.power_levels", json!({ "events_default": 0 })).await;
    owner.hears(&room, &w.ghost, "decrypts").await;
    w.answered(&owner, &room, "voiced").await;
    assert_eq!(owner.times_heard(&room, &w.ghost, "decrypts"), 1);
}

#[tokio::test]
async fn an_answer_follows_an_upgrade_unless_the_new_room_has_a_new_reader() {
    let w = World::start().await;
    let owner = w.person("owner").await;
    for (tag, has_new_reader) in [("follows", false), ("withheld", true)] {
        let old = owner.room_with(&w.ghosts, true).await;
        let held = w.agent.inject(&format!("messageId {tag}"), Fault::Hold);
        let asked = owner.mention(&old, &w.ghost, &format!("/say-{tag}")).await;
        held.caught().await;
        let upgraded = owner.call(Method::POST, &format!("rooms/{old}/upgrade"), json!({ "new_version": "12" })).await;
        let new = upgraded["replacement_room"].as_str().unwrap();
        owner.sees_member(new, &w.ghost, MembershipState::Join).await;
        if has_new_reader {
            owner.invite(new, &w.person("outsider").await.id).await;
        }
        drop(held);

        let (said, ended) =
            if has_new_reader { ("was upgraded", "reply_undeliverable") } else { ("said-follows.", "answered") };
        assert!(owner.hears(new, &w.ghost, said).await.was_encrypted);
        assert_eq!(reason(&w, &asked).await, ended);
        assert_eq!(owner.times_heard(new, &w.ghost, "said-withheld."), 0);
    }
}
