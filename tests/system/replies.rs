//! An answer appears once, and never in the clear.

use serde_json::json;
use sotto_tests::{installation::DELEGATION, pause, person::megolm, proxy::Fault, world::World};

#[tokio::test]
async fn a_stored_answer_waits_for_the_sidecar_and_is_sealed_when_it_is_sent() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let busy = w.agent.inject("messageId", Fault::Hold);
    let asked = owner.mention(&room, &w.ghost, "/say-kept").await;
    busy.caught().await;
    w.sotto.sidecar.kill();
    drop(busy);
    w.sotto.job_reaches(&asked, "reply_pending").await;
    w.sotto.kill();
    assert_eq!(
        w.sotto
            .ledger(
                "SELECT kind FROM bridge_outbox WHERE content IS NOT NULL AND kind <> 'status' AND kind <> 'welcome'"
            )
            .await,
        [["outcome"]]
    );
    w.sotto.start().await;
    owner.hears(&room, &w.ghost, "said-kept.").await;
    w.kept_its_promises(&owner).await;
}

#[tokio::test]
async fn a_room_that_turns_encrypted_unannounced_while_the_agent_thinks_gets_a_sealed_answer() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    let busy = w.agent.inject("messageId", Fault::Hold);
    owner.mention(&room, &w.ghost, "/say-sealed").await;
    busy.caught().await;
    let _lost = w.pushes.inject("m.room.encryption", Fault::swallow());
    owner.set_state(&room, "m.room.encryption", megolm()).await;
    drop(busy);
    assert!(owner.hears(&room, &w.ghost, "said-sealed.").await.was_encrypted);
}

#[tokio::test]
async fn a_proxys_404_is_no_proof_that_a_room_is_clear() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    let busy = w.agent.inject("messageId", Fault::Hold);
    owner.mention(&room, &w.ghost, "/say-later").await;
    busy.caught().await;
    let misrouted = w.homeserver.inject("/state/m.room.encryption", Fault::Answer(404, "Not Found".into()));
    drop(busy);
    misrouted.caught().await;
    pause(1).await;
    assert_eq!(owner.times_heard(&room, &w.ghost, "said-later."), 0);
    drop(misrouted);
    owner.hears(&room, &w.ghost, "said-later.").await;
}

#[tokio::test]
async fn refusals_run_out_of_notices_but_never_out_of_audit_records() {
    let w = World::with(&[("sender_rate_burst", "1"), ("sender_rate_per_minute", "1")]).await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "allowed").await;
    for _ in 0..6 {
        let asked = owner.mention(&room, &w.ghost, "/say-never").await;
        assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "sender_rate");
    }
    w.kept_its_promises(&owner).await;
    assert_eq!((w.calls("").len(), owner.times_heard(&room, &w.ghost, "too quickly")), (1, 3));
}

#[tokio::test]
async fn an_answer_for_a_room_that_removed_the_ghost_is_dead_and_audited() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let busy = w.agent.inject("messageId", Fault::Hold);
    let asked = owner.mention(&room, &w.ghost, "/say-unheard").await;
    busy.caught().await;
    owner.call(reqwest::Method::POST, &format!("rooms/{room}/kick"), json!({ "user_id": w.ghost })).await;
    drop(busy);
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "reply_undeliverable");
    assert!(w.sotto.ledger("SELECT content FROM bridge_outbox WHERE content IS NOT NULL").await.is_empty());
}
