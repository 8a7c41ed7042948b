//! Invites, policy, and life without a sidecar.

use matrix_sdk::ruma::events::room::member::MembershipState;
use sotto_tests::{
    installation::{DELEGATION, INTAKE},
    world::World,
};

#[tokio::test]
async fn only_someone_who_may_invoke_a_ghost_can_invite_it_or_be_answered() {
    let mut w = World::stopped(&[]).await;
    let (owner, stranger) = (w.person("owner").await, w.person("stranger").await);
    w.add_agent("a", "", &["--allow", &owner.id]);
    w.sotto.start().await;
    let strangers_room = stranger.room_with(&[], true).await;
    stranger.invite(&strangers_room, &w.ghost).await;
    stranger.sees_member(&strangers_room, &w.ghost, MembershipState::Leave).await;

    let room = owner.room_with(&w.ghosts, true).await;
    stranger.join(&room).await;
    let asked = stranger.mention(&room, &w.ghost, "/say-never").await;
    assert_eq!(stranger.hears(&room, &w.ghost, "not allowed").await.replies_to(), Some(&*asked));
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["outcome"], "denied");
    w.answered(&owner, &room, "allowed").await;
    assert_eq!(w.calls("").len(), 1);
}

#[tokio::test]
async fn with_no_sidecar_clear_rooms_work_and_an_encrypted_room_is_refused_once() {
    let mut w = World::with(&[("sidecar", "")]).await;
    w.sotto.sidecar.kill();
    let (owner, clear) = w.clear_room().await;
    assert!(!w.answered(&owner, &clear, "clear").await.was_encrypted);

    let room = owner.room_with(&w.ghosts, true).await;
    for _ in 0..2 {
        let asked = owner.mention(&room, &w.ghost, "/say-never").await;
        assert_eq!(w.sotto.audited(INTAKE, &asked).await["terminal_reason"], "no_sidecar");
    }
    let asked = owner.send_as_is(&room, "m.room.message", sotto_tests::person::mention(&w.ghost, "/say-never")).await;
    w.sotto.audited(DELEGATION, &asked).await;
    owner.hears(&room, &w.ghost, "not set up for encrypted rooms").await;
    sotto_tests::pause(1).await;
    assert_eq!((owner.heard(&room, &w.ghost).len(), w.calls("never").len()), (1, 0));
}
