//! One suite, run on both databases, on a clock that the tests move by hand.

/// Makes each function a test on SQLite and a test on PostgreSQL.
macro_rules! on_both_databases {
    ($(async fn $name:ident($fixture:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn story(#[allow(unused_mut)] mut $fixture: Fixture) $body

            #[tokio::test]
            async fn sqlite() {
                story(Fixture::sqlite().await).await;
            }

            #[tokio::test]
            async fn postgres() {
                story(Fixture::postgres().await).await;
            }
        }
    )*};
}

mod conversations;
mod envelopes;
mod intake;
mod jobs;
mod model;

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use sotto_common::{namespace::Namespace, sql::scratch_database};
use tempfile::TempDir;
use tokio::sync::watch;

use super::*;
use crate::model::{
    RoomId, Timestamp,
    agent::Agent,
    envelope::{Attempt, Envelope, EnvelopeEnd, Next, Opened},
    event::{self, Event},
    job::{AgentIds, Job, JobEnd, Outcome},
    outgoing::Body,
};

const A: &str = "@agent-a:x";
const B: &str = "@agent-b:x";
const ASKER: &str = "@asker:x";
const OTHER: &str = "@other:x";

struct Fixture {
    ledger: Ledger,
    location: Location,
    now: Timestamp,
    _folder: Option<TempDir>,
}

fn rules() -> Rules {
    let agent = |name: &str| {
        let agent = Agent::named(name);
        (agent.ghost.clone(), Arc::new(agent))
    };
    let (_, agents) = watch::channel(Arc::new(Agents::from(["a", "b"].map(agent))));
    let namespace = Namespace { prefix: "agent-".into(), server: "x".into() };
    Rules { limits: Limits::default(), conduct: Conduct::default(), namespace, agents, has_sidecar: true }
}

fn room() -> RoomId {
    "!room".parse().unwrap()
}

fn addressed(ghosts: &[&str]) -> Value {
    json!({ "msgtype": "m.text", "body": "the prompt", "m.mentions": { "user_ids": ghosts } })
}

/// An attempt that opened the envelope at `index` and found it addressed to `ghosts`.
fn opened(envelope: Envelope, index: u32, ghosts: &[&str]) -> Attempt {
    let targets: Vec<_> = ghosts.iter().map(|ghost| ghost.parse().unwrap()).collect();
    let request = (!ghosts.is_empty()).then(|| (event::Body::read("m.room.message", &addressed(ghosts)), targets));
    Attempt { envelope, opened: Some(Opened { message_index: index, request }), next: Next::End(EnvelopeEnd::Opened) }
}

fn unopened(envelope: Envelope, next: Next) -> Attempt {
    Attempt { envelope, opened: None, next }
}

impl Fixture {
    async fn sqlite() -> Self {
        let folder = TempDir::new().unwrap();
        Self::at(Location::Sqlite(folder.path().join("a ledger?.sqlite")), Some(folder)).await
    }

    async fn postgres() -> Self {
        Self::at(Location::Postgres(scratch_database().await.into()), None).await
    }

    async fn at(location: Location, folder: Option<TempDir>) -> Self {
        let ledger = Ledger::open(&location, rules()).await.unwrap();
        let now = Timestamp(1_800_000_000_000);
        for ghost in [A, B] {
            let rooms = [room(), "!second".parse().unwrap()].into();
            ledger.reconcile(&ghost.parse().unwrap(), rooms, &[], now).await.unwrap();
        }
        let fixture = Self { ledger, location, now, _folder: folder };
        assert_eq!(fixture.send_all().await.len(), 2, "each room is welcomed once");
        fixture
    }

    /// Opens the ledger as a new process, and returns the old one, which does not know that it was replaced.
    async fn replace_process(&mut self) -> Ledger {
        self.ledger.database.withdraw().await;
        let successor = Ledger::open(&self.location, rules()).await.unwrap();
        std::mem::replace(&mut self.ledger, successor)
    }

    fn limits(&mut self) -> &mut Limits {
        &mut self.ledger.rules.limits
    }

    fn wait(&mut self, duration: Duration) {
        self.now = self.now + duration;
    }

    fn event(&self, id: &str, sender: &str, event_type: &str, content: Value) -> Value {
        json!({
            "event_id": id, "room_id": room(), "sender": sender, "type": event_type,
            "origin_server_ts": self.now.0, "content": content,
        })
    }

    fn clear(&self, id: &str, sender: &str, ghosts: &[&str]) -> Value {
        self.event(id, sender, "m.room.message", addressed(ghosts))
    }

    fn encrypted(&self, id: &str, sender: &str) -> Value {
        let content = json!({ "algorithm": "m.megolm.v1.aes-sha2", "session_id": sender, "ciphertext": "sealed" });
        self.event(id, sender, "m.room.encrypted", content)
    }

    async fn push(&self, events: &[Value]) {
        let (id, body_sha256) = ("txn".into(), rand::random::<u64>().to_string());
        self.ledger
            .record_transaction(&Transaction { id, body_sha256, events: parsed(events) }, self.now)
            .await
            .unwrap();
    }

    async fn envelope(&self, id: &str) -> Envelope {
        self.ledger
            .envelopes(&room())
            .await
            .unwrap()
            .into_iter()
            .find(|envelope| &*envelope.matrix_event_id == id)
            .unwrap()
    }

    async fn derive(&self, attempt: Attempt) {
        self.ledger.derive(&[attempt], self.now).await.unwrap();
    }

    async fn claim<W: Work>(&self) -> Vec<Leased<W>> {
        self.ledger.claim(100, self.now).await.unwrap().leased
    }

    async fn answer(&self, job: &Leased<Job>) {
        let answer = Outcome { end: JobEnd::Answered, bodies: vec![Body::plain("the answer")], files: Vec::new() };
        self.ledger.conclude(job, &answer, &AgentIds::default(), self.now).await.unwrap();
    }

    /// Sends all that is due, and returns the texts.
    async fn send_all(&self) -> Vec<String> {
        let mut texts = Vec::new();
        while let Some(message) = self.ledger.claim::<Outgoing>(1, self.now).await.unwrap().leased.pop() {
            let content = message.work.content(false).0.0;
            texts.push(content["body"].as_str().unwrap().to_owned());
            let event = format!("$sent{}", message.lease.id).parse().unwrap();
            self.ledger.settle(&message, &Delivery::Sent(event), self.now).await.unwrap();
        }
        texts
    }

    async fn column(&self, select: &'static str) -> Vec<String> {
        self.ledger.read(sql!(select)).await.unwrap().into_iter().map(|(text,)| text).collect()
    }

    /// Each as "event state" or "event reason".
    async fn envelopes(&self) -> Vec<String> {
        self.column("SELECT matrix_event_id || ' ' || COALESCE(terminal_reason, state) FROM bridge_encrypted_intake ORDER BY arrival").await
    }

    async fn jobs(&self) -> Vec<String> {
        self.column(
            "SELECT matrix_event_id || ' ' || COALESCE(terminal_reason, state) FROM bridge_delegations ORDER BY id",
        )
        .await
    }

    async fn audit(&self) -> Vec<Value> {
        let records = self.ledger.unwritten_audit().await.unwrap();
        records.iter().map(|(_, record)| serde_json::from_str(record).unwrap()).collect()
    }
}

fn parsed(events: &[Value]) -> Vec<Event> {
    events.iter().map(|event| Event::parse(&event.to_string()).unwrap()).collect()
}

fn with(mut event: Value, key: &str, value: impl Into<Value>) -> Value {
    event[key] = value.into();
    event
}

fn event_ids(jobs: &[Leased<Job>]) -> Vec<&str> {
    jobs.iter().map(|job| &*job.work.mention.matrix_event_id).collect()
}
