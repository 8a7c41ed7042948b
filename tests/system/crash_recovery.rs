//! The process is killed at each persisted boundary, and a replacement finishes the work.
//! Each test is named after its boundary, and first shows that the process stopped there.

use reqwest::Method;
use serde_json::{Value, json};
use sotto_tests::{
    eventually,
    installation::{DELEGATION, INTAKE, TRANSACTION, query},
    megolm_index,
    person::{Person, mention, replying},
    proxy::{Fault, Seen},
    world::World,
};

use crate::recovery::{recover, recovery_key};

/// The fail points before a claim are named after the queue's table.
const ENVELOPES: &str = "bridge_encrypted_intake";
const JOBS: &str = "bridge_delegations";
const OUTBOX: &str = "bridge_outbox";
const SEND: &str = "PUT /send/m.room.encrypted";
const CONTROLS: &str = "SELECT state FROM bridge_delegation_controls";

/// An encrypted room that has had one answer, and has nothing under way.
struct Scene {
    w: World,
    owner: Person,
    room: String,
}

impl Scene {
    async fn new() -> Self {
        Self::in_world(World::start().await).await
    }

    async fn in_world(w: World) -> Self {
        let (owner, room) = w.room().await;
        let scene = Self { w, owner, room };
        scene.settle("warm").await;
        scene
    }

    /// One more answer, which is then forgotten.
    async fn settle(&self, tag: &str) {
        self.w.sotto.audited(DELEGATION, &self.ask(&format!("/say-{tag}")).await).await;
        let answer = self.owner.hears(&self.room, &self.w.ghost, &format!("said-{tag}.")).await;
        eventually("the answer's echo", async || self.pushed(answer.id())).await;
        self.w.agent.forget();
    }

    async fn ask(&self, prompt: &str) -> String {
        self.owner.mention(&self.room, &self.w.ghost, prompt).await
    }

    async fn running(&self, prompt: &str) -> String {
        let asked = self.ask(prompt).await;
        self.w.sotto.job_reaches(&asked, "awaiting_task").await;
        asked
    }

    async fn hears(&self, text: &str) -> String {
        self.owner.hears(&self.room, &self.w.ghost, text).await.original_id().into()
    }

    async fn state_of(&self, table: &str, event: &str) -> Vec<String> {
        self.w.sotto.ledger(&format!("SELECT state FROM {table} WHERE matrix_event_id = '{event}'")).await.concat()
    }

    /// The messages that have been tried and are not recorded as sent.
    async fn in_flight(&self) -> Vec<String> {
        self.w
            .sotto
            .ledger("SELECT kind FROM bridge_outbox WHERE due_at IS NOT NULL AND first_attempt_at IS NOT NULL")
            .await
            .concat()
    }

    fn pushed(&self, event: &str) -> bool {
        self.w.pushes.seen(event).iter().any(|push| push.status.get().is_some_and(|status| status.is_success()))
    }

    /// Starts the replacement. Then the job ends as `outcome`, after `calls` messages to the agent, and `text` is said once.
    async fn recovers(&mut self, asked: &str, outcome: &str, calls: usize, text: &str) -> Value {
        self.w.sotto.start().await;
        let record = self.w.sotto.audited(DELEGATION, asked).await;
        self.hears(text).await;
        self.w.kept_its_promises(&self.owner).await;
        let said = self.owner.times_heard(&self.room, &self.w.ghost, text);
        assert_eq!((&record["outcome"], self.w.calls("").len(), said), (&json!(outcome), calls, 1));
        assert!(self.w.reused_indexes().is_empty() && self.w.sotto.audit(INTAKE).is_empty());
        record
    }
}

#[tokio::test]
async fn ledger_committed_pre_ack() {
    let mut s = Scene::new().await;
    s.w.sotto.arm("ledger_committed_pre_ack,decrypted_pre_derivation").await;
    let asked = s.ask("/say-once").await;
    s.w.sotto.appservice.logs("fail point ledger_committed_pre_ack").await;
    s.w.sotto.appservice.kill();
    assert_eq!((s.state_of(ENVELOPES, &asked).await, s.pushed(&asked)), (vec!["awaiting_key".into()], false));
    s.recovers(&asked, "ok", 1, "said-once.").await;
    let first = s.w.pushes.seen(&asked).remove(0);
    let is_retry = |push: &Seen| {
        push.uri == first.uri && push.body != first.body && push.status.get().is_some_and(|status| *status == 200)
    };
    eventually("the retry to be acknowledged", async || s.w.pushes.seen(&asked).iter().any(is_retry)).await;
    assert!(s.w.sotto.audit(TRANSACTION).is_empty());
}

#[tokio::test]
async fn acknowledged_pre_claim() {
    let mut s = Scene::new().await;
    s.w.sotto.arm(JOBS).await;
    let asked = s.ask("/say-once").await;
    s.w.sotto.job_reaches(&asked, "pending").await;
    eventually("the acknowledgement", async || s.pushed(&asked)).await;
    s.w.sotto.appservice.kill();
    assert!(s.w.calls("").is_empty());
    s.recovers(&asked, "ok", 1, "said-once.").await;
}

#[tokio::test]
async fn room_key_received_pre_persist() {
    let mut s = Scene::new().await;
    s.w.sotto.arm("room_key_received_pre_persist").await;
    let room_keys = "SELECT CAST(COUNT(*) AS TEXT) FROM sotto_records WHERE kind = 'room_key'";
    let before = s.w.sotto.key_store(room_keys).await;
    // From a new device, so that the key comes in a new Olm session, which uses up a one-time key.
    let newcomer = s.w.guest("newcomer", &s.owner, &s.room).await;
    let asked = newcomer.mention(&s.room, &s.w.ghost, "/say-once").await;
    s.w.sotto.sidecar.logs("fail point room_key_received_pre_persist").await;
    s.w.sotto.sidecar.kill();
    assert_eq!(s.w.sotto.key_store(room_keys).await, before);
    s.recovers(&asked, "ok", 1, "said-once.").await;
}

#[tokio::test]
async fn decrypted_pre_derivation() {
    let mut s = Scene::new().await;
    s.w.sotto.arm("decrypted_pre_derivation").await;
    let asked = s.ask("/say-once").await;
    s.w.sotto.appservice.logs("fail point decrypted_pre_derivation").await;
    s.w.sotto.appservice.kill();
    assert_eq!(
        (s.state_of(ENVELOPES, &asked).await, s.state_of(JOBS, &asked).await),
        (vec!["awaiting_key".into()], vec![])
    );
    s.recovers(&asked, "ok", 1, "said-once.").await;
}

#[tokio::test]
async fn a2a_accepted_pre_record() {
    let mut s = Scene::new().await;
    let accepted = s.w.agent.inject("messageId", Fault::Mute);
    let asked = s.ask("/say-once").await;
    assert!(accepted.caught().await[0].status.get().unwrap().is_success());
    s.w.sotto.appservice.kill();
    drop(accepted);
    assert_eq!(s.state_of(JOBS, &asked).await, ["a2a_prepared"]);
    s.recovers(&asked, "ambiguous", 1, "may have received").await;
}

#[tokio::test]
async fn control_intent_committed_pre_claim() {
    let mut s = Scene::new().await;
    let asked = s.running("/work-600-never").await;
    s.w.sotto.arm(JOBS).await;
    s.owner.say(&s.room, "!cancel").await;
    eventually("the control", async || s.w.sotto.ledger(CONTROLS).await == [["pending"]]).await;
    s.w.sotto.appservice.kill();
    assert!(s.w.agent.seen("CancelTask").is_empty());
    s.recovers(&asked, "cancelled", 1, "was cancelled").await;
    assert_eq!(s.w.agent.seen("CancelTask").len(), 1);
}

#[tokio::test]
async fn cancel_accepted_pre_record() {
    let mut s = Scene::new().await;
    let asked = s.running("/work-600-never").await;
    let accepted = s.w.agent.inject("CancelTask", Fault::Mute);
    s.owner.say(&s.room, "!cancel").await;
    accepted.caught().await;
    s.w.sotto.appservice.kill();
    assert_eq!(s.w.sotto.ledger(CONTROLS).await, [["a2a_prepared"]]);
    s.recovers(&asked, "cancelled", 1, "was cancelled").await;
    assert_eq!(
        (s.w.agent.seen("CancelTask").len(), s.owner.times_heard(&s.room, &s.w.ghost, "still be running")),
        (1, 0)
    );
}

#[tokio::test]
async fn continuation_accepted_pre_record() {
    let mut s = Scene::new().await;
    let asked = s.ask("/ask-once").await;
    let question = s.hears("which-once?").await;
    let accepted = s.w.agent.inject("messageId blue", Fault::Mute);
    s.owner.post(&s.room, replying(&question, mention(&s.w.ghost, "blue"))).await;
    accepted.caught().await;
    s.w.sotto.appservice.kill();
    assert_eq!(s.w.sotto.ledger(CONTROLS).await, [["a2a_prepared"]]);
    s.recovers(&asked, "ok", 2, "said-once. blue").await;
    assert_eq!(s.owner.times_heard(&s.room, &s.w.ghost, "may have received your reply"), 1);
}

/// Kills the appservice once the homeserver has taken a message of that kind, which `ask` leads to.
async fn accepted_unrecorded(s: &mut Scene, kind: &str, ask: Option<&str>, text: &str) {
    // The event is encrypted, so the ledger has to say which it is.
    let ledger = s.w.sotto.ledger_url.clone();
    let find = format!("SELECT marker FROM bridge_outbox WHERE kind = '{kind}'");
    let is_it = move |send: &mut Seen| {
        let markers = tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(query(&ledger, &find)));
        markers.concat().iter().any(|marker| send.uri.contains(marker)).then_some(Fault::Mute)
    };
    let _muted = s.w.homeserver.inject(SEND, Fault::Pick(std::sync::Arc::new(is_it)));
    if let Some(prompt) = ask {
        s.ask(prompt).await;
    }
    s.hears(text).await;
    s.w.sotto.appservice.kill();
    assert_eq!(s.in_flight().await, [kind]);
}

async fn latest_job(s: &Scene) -> String {
    s.w.sotto.ledger("SELECT matrix_event_id FROM bridge_delegations ORDER BY id DESC").await.concat().remove(0)
}

#[tokio::test]
async fn question_accepted_pre_record() {
    let mut s = Scene::new().await;
    accepted_unrecorded(&mut s, "question", Some("/ask-once"), "which-once?").await;
    let asked = latest_job(&s).await;
    s.owner.post(&s.room, replying(&s.hears("which-once?").await, mention(&s.w.ghost, "blue"))).await;
    s.recovers(&asked, "ok", 2, "which-once?").await;
}

#[tokio::test]
async fn progress_accepted_pre_record() {
    let mut s = Scene::new().await;
    let asked = s.ask("/notes-once").await;
    s.hears("step 1").await;
    accepted_unrecorded(&mut s, "status", None, "step 2").await;
    s.recovers(&asked, "ok", 1, "said-once.").await;
    assert_eq!(s.owner.times_heard(&s.room, &s.w.ghost, "step 2"), 1);
}

#[tokio::test]
async fn pin_accepted_pre_record() {
    let mut s = Scene::in_world(World::with(&[("pin_placeholders", "true")]).await).await;
    s.owner.set_state(&s.room, "m.room.power_levels", json!({ "users": { &s.w.ghost: 50 } })).await;
    let accepted = s.w.homeserver.inject("PUT m.room.pinned_events", Fault::Mute);
    let asked = s.ask("/work-8-once").await;
    assert!(accepted.caught().await[0].status.get().unwrap().is_success());
    s.w.sotto.appservice.kill();
    drop(accepted);
    assert_eq!(s.in_flight().await, ["pin"]);
    s.recovers(&asked, "ok", 1, "said-once.").await;
    let pins = s.owner.timeline().into_iter().filter(|heard| heard.event["type"] == "m.room.pinned_events");
    assert_eq!(
        Vec::from_iter(pins.map(|pins| pins.content()["pinned"].clone())),
        [json!([s.hears("said-once.").await]), json!([])]
    );
    let now = s.owner.call(Method::GET, &format!("rooms/{}/state/m.room.pinned_events/", s.room), Value::Null).await;
    assert_eq!(now["pinned"], json!([]));
}

#[tokio::test]
async fn long_task_polling() {
    let mut s = Scene::new().await;
    let polling = s.w.agent.inject("GetTask", Fault::Stall);
    let asked = s.ask("/work-3-once").await;
    polling.caught().await;
    s.w.sotto.appservice.kill();
    drop(polling);
    assert_eq!(s.state_of(JOBS, &asked).await, ["awaiting_task"]);
    s.recovers(&asked, "ok", 1, "said-once.").await;
}

#[derive(Clone, Copy, PartialEq)]
enum Boundary {
    Persisted,
    Sealed,
    Accepted,
}

/// What happens while the appservice is down.
#[derive(Clone, Copy, PartialEq)]
enum Meanwhile {
    Nothing,
    SynapseRestarts,
    SessionRotates,
    DeviceIsReplaced,
    DeduplicationExpires,
}

async fn reply_survives(boundary: Boundary, meanwhile: Meanwhile) {
    let (w, mut synapse) = match meanwhile {
        Meanwhile::SynapseRestarts | Meanwhile::DeduplicationExpires => {
            let (w, synapse) = World::with_own_synapse().await;
            (w, Some(synapse))
        }
        _ => (World::start().await, None),
    };
    let mut s = Scene::in_world(w).await;
    let leaver = s.w.guest("leaver", &s.owner, &s.room).await;
    s.settle("shared").await;
    if boundary == Boundary::Persisted {
        s.w.sotto.arm(OUTBOX).await;
    }
    let only_the_answer = s.w.agent.inject("messageId", Fault::Hold);
    let asked = s.ask("/say-once").await;
    only_the_answer.caught().await;
    if boundary != Boundary::Persisted {
        // Waited for, so that no placeholder can be the send that is caught.
        s.owner.hears_reply(&s.room, &s.w.ghost, &asked).await;
        eventually("the placeholder to be recorded", async || s.in_flight().await.is_empty()).await;
    }
    let send = s.w.homeserver.inject(SEND, if boundary == Boundary::Accepted { Fault::Mute } else { Fault::Stall });
    drop(only_the_answer);
    s.w.sotto.job_reaches(&asked, "reply_pending").await;
    match boundary {
        Boundary::Persisted => {}
        Boundary::Sealed => drop(send.caught().await),
        Boundary::Accepted => drop(s.hears("said-once.").await),
    }
    s.w.sotto.appservice.kill();
    drop(send);
    assert_eq!(s.in_flight().await, if boundary == Boundary::Persisted { vec![] } else { vec!["outcome"] });
    assert_eq!(s.owner.times_heard(&s.room, &s.w.ghost, "said-once."), usize::from(boundary == Boundary::Accepted));
    let (sends_before, device) = (s.w.homeserver.seen(SEND), s.owner.devices_of(&s.w.ghost).await);
    let (session, index) = megolm_index(&sends_before.last().unwrap().json());

    match meanwhile {
        Meanwhile::SessionRotates => {
            leaver.leave(&s.room).await;
            // A read of the members is good for five seconds.
            sotto_tests::pause(6).await;
        }
        Meanwhile::DeviceIsReplaced => {
            let key = recovery_key(&s.w);
            s.w.sotto.lose_keys().await;
            assert!(recover(&mut s.w, &key).status.success());
            assert_ne!(s.owner.devices_of(&s.w.ghost).await, device);
        }
        _ => {}
    }

    if let Some(synapse) = &mut synapse {
        synapse.process.kill();
        if meanwhile == Meanwhile::DeduplicationExpires {
            // What a day does to each.
            query(
                &format!("sqlite:{}", synapse.folder.join("homeserver.db").display()),
                "DELETE FROM event_txn_id_device_id",
            )
            .await;
            s.w.sotto.ledger("UPDATE bridge_outbox SET first_attempt_at = first_attempt_at - 86400000").await;
        }
        synapse.restart().await;
    }

    let record = s.recovers(&asked, "ok", 1, "said-once.").await;
    assert_eq!(record["reply_event_id"], s.hears("said-once.").await);
    let resealed = s.w.homeserver.seen(SEND).get(sends_before.len()).map(|send| megolm_index(&send.json()));
    match (meanwhile, resealed) {
        (_, resealed) if boundary == Boundary::Accepted => assert_eq!(resealed, None, "it is found in the room"),
        (Meanwhile::SessionRotates | Meanwhile::DeviceIsReplaced, resealed) => assert_ne!(resealed.unwrap().0, session),
        (_, resealed) => assert!(resealed.is_some_and(|resealed| resealed.0 == session && resealed.1 > index)),
    }
}

macro_rules! reply_boundaries {
    ($($name:ident: $boundary:ident),*) => {$(
        mod $name {
            reply_boundaries!(@each $boundary; alone: Nothing, synapse_restarted: SynapseRestarts, session_rotated: SessionRotates,
                device_replaced: DeviceIsReplaced, deduplication_expired: DeduplicationExpires);
        }
    )*};
    (@each $boundary:ident; $($name:ident: $meanwhile:ident),*) => {$(
        #[tokio::test]
        async fn $name() {
            super::reply_survives(super::Boundary::$boundary, super::Meanwhile::$meanwhile).await;
        }
    )*};
}

reply_boundaries!(
    result_persisted_pre_matrix: Persisted,
    outbound_megolm_prepared_pre_send: Sealed,
    matrix_accepted_pre_record: Accepted
);
