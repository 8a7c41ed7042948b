//! Who can invoke an agent, and how.

use serde_json::json;
use sotto_tests::{
    installation::{DELEGATION, INTAKE},
    pause,
    person::{Person, edit, in_thread, mention, replying},
    proxy::Fault,
    world::World,
};

#[tokio::test]
async fn a_pill_or_a_typed_id_addresses_alike_in_clear_and_encrypted_rooms() {
    let w = World::start().await;
    let (owner, ghost) = (w.person("owner").await, &w.ghost);
    for encrypted in [true, false] {
        let room = owner.room_with(&w.ghosts, encrypted).await;
        let pill = format!(r#"<a href="https://matrix.to/#/{ghost}">A</a> /say-pill"#);
        for content in [
            json!({"msgtype": "m.text", "body": format!("`{ghost}` /say-never")}),
            json!({"msgtype": "m.notice", "body": format!("{ghost} /say-never")}),
            json!({"msgtype": "m.text", "body": format!("{ghost} /say-never"), "m.automated": true}),
            json!({"msgtype": "m.text", "body": "A /say-pill", "format": "org.matrix.custom.html", "formatted_body": pill}),
            json!({"msgtype": "m.text", "body": format!("well, {ghost}! /say-typed"), "m.mentions": {}}),
        ] {
            owner.post(&room, content).await;
        }
        assert_eq!(owner.hears(&room, ghost, "said-typed.").await.was_encrypted, encrypted);
    }
    let prompts: Vec<_> = w.calls("").iter().map(|call| call["parts"].clone()).collect();
    assert_eq!((prompts.len(), &prompts[..2]), (4, &prompts[2..]));
}

#[tokio::test]
async fn one_message_addresses_several_ghosts_and_their_answers_invoke_nothing() {
    let mut w = World::start().await;
    w.add_agent("b", "", &[]);
    let bystander = w.add_agent("c", "", &[]);
    let (owner, room) = w.room().await;
    owner
        .post(&room, json!({"msgtype": "m.text", "body": "/say-both", "m.mentions": {"user_ids": w.ghosts[..2]}}))
        .await;
    for ghost in &w.ghosts[..2] {
        owner.hears(&room, ghost, "said-both.").await;
    }
    w.kept_its_promises(&owner).await;
    assert_eq!((w.calls("").len(), owner.times_heard(&room, &bystander, "said-")), (2, 0));
    assert_eq!(w.sotto.ledger("SELECT sender_mxid FROM bridge_encrypted_intake").await, [[&*owner.id]]);
}

#[tokio::test]
async fn an_edit_never_reruns_a_prompt_and_counts_only_from_the_author() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let asked = owner.mention(&room, &w.ghost, "/say-first").await;
    owner.post(&room, edit(&asked, mention(&w.ghost, "/say-never"))).await;
    let plain = owner.say(&room, "I forgot the mention").await;
    let forged = guest.post(&room, edit(&plain, mention(&w.ghost, "/say-never"))).await;
    w.sotto.envelope_reaches(&forged, "derived").await;
    for tag in ["added", "never"] {
        owner.post(&room, edit(&plain, mention(&w.ghost, &format!("/say-{tag}")))).await;
    }
    w.answered(&owner, &room, "last").await;
    assert_eq!(w.sotto.audited(DELEGATION, &plain).await["outcome"], "ok");
    assert_eq!((w.calls("").len(), w.calls("never").len()), (3, 0));
}

#[tokio::test]
async fn a_copied_ciphertext_is_a_replay_even_after_a_restart() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let asked = owner.mention(&room, &w.ghost, "/say-once").await;
    w.sotto.audited(DELEGATION, &asked).await;
    w.sotto.restart().await;
    let copy = owner.send_as_is(&room, "m.room.encrypted", owner.stored(&room, &asked).await["content"].take()).await;
    assert_eq!(w.sotto.audited(INTAKE, &copy).await["terminal_reason"], "replay");
    assert_eq!(w.calls("").len(), 1);
}

#[tokio::test]
async fn a_ciphertext_under_someone_elses_session_invokes_nothing_and_spoils_nothing() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let sealed = owner.seal(&room, mention(&w.ghost, "/say-mine")).await;
    let borrowed = guest.send_as_is(&room, "m.room.encrypted", sealed.clone()).await;
    assert_eq!(w.sotto.audited(INTAKE, &borrowed).await["outcome"], "denied");
    assert!(w.calls("").is_empty());
    owner.send_as_is(&room, "m.room.encrypted", sealed).await;
    owner.hears(&room, &w.ghost, "said-mine.").await;
}

#[tokio::test]
async fn a_session_of_a_device_that_has_logged_out_is_denied() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "warm").await;
    let sealed = owner.seal(&room, mention(&w.ghost, "/say-never")).await;
    let second = Person::log_in(&w.synapse_url, &owner.id, None).await;
    owner.log_out().await;
    let late = second.send_as_is(&room, "m.room.encrypted", sealed).await;
    assert_eq!(w.sotto.audited(INTAKE, &late).await["terminal_reason"], "unknown_device");
    w.answered(&second, &room, "second").await;
    assert!(w.calls("never").is_empty());
}

#[tokio::test]
async fn a_clear_message_in_an_encrypted_room_invokes_nothing_even_if_the_change_was_never_pushed() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    w.answered(&owner, &room, "clear").await;
    let lost = w.pushes.inject("m.room.encryption", Fault::swallow());
    owner.set_state(&room, "m.room.encryption", sotto_tests::person::megolm()).await;
    lost.caught().await;
    for _ in 0..2 {
        let asked = owner.send_as_is(&room, "m.room.message", mention(&w.ghost, "/say-never")).await;
        assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "clear_in_encrypted_room");
    }
    owner.hears(&room, &w.ghost, "your message was not").await;
    assert!(w.calls("never").is_empty());
    w.kept_its_promises(&owner).await;
}

#[tokio::test]
async fn a_room_over_capacity_is_refused_after_the_acknowledgement_and_told_once() {
    let w = World::with(&[("room_queue_capacity", "2")]).await;
    let (owner, room) = w.room().await;
    let busy = w.agent.inject("messageId", Fault::Hold);
    let mut asked = Vec::new();
    for n in 0..4 {
        asked.push(owner.mention(&room, &w.ghost, &format!("/say-n{n}")).await);
    }
    for refused in &asked[2..] {
        assert_eq!(w.sotto.audited(INTAKE, refused).await["terminal_reason"], "room_capacity");
    }
    drop(busy);
    owner.hears(&room, &w.ghost, "said-n1.").await;
    pause(1).await;
    assert_eq!((w.calls("").len(), owner.times_heard(&room, &w.ghost, "too many messages")), (2, 1));
}

#[tokio::test]
async fn a_follow_up_that_shares_a_batch_with_its_mention_and_a_cancel_is_answered() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let root = owner.say(&room, "a thread").await;
    w.answered(&owner, &room, "warm").await;
    w.sotto.sidecar.kill();
    owner.post(&room, in_thread(&root, mention(&w.ghost, "/say-first"))).await;
    owner.post(&room, in_thread(&root, json!({ "msgtype": "m.text", "body": "/say-second" }))).await;
    let cancelled = owner.mention(&room, &w.ghost, "/say-never").await;
    let cancel = owner.post(&room, replying(&cancelled, json!({ "msgtype": "m.text", "body": "!cancel" }))).await;
    w.sotto.envelope_reaches(&cancel, "awaiting_key").await;
    w.sotto.start().await;
    owner.hears(&room, &w.ghost, "said-second.").await;
    assert_eq!(w.sotto.audited(DELEGATION, &cancelled).await["terminal_reason"], "cancelled");
    assert!(w.calls("never").is_empty());
}
