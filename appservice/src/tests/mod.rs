//! The stages' commits, with no network: one suite, run on both databases, on a clock that the tests move by hand.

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
use sotto_common::{
    key_file::KeyFile,
    sql::{Location, scratch_database},
};
use tempfile::TempDir;

use crate::{
    admission::{self, Request},
    delegate::commits::Commits,
    derive::commit::{Attempt, Start, commit},
    intake::{Page, Push, Recorder, rooms::reconcile},
    ledger::{self, Leased, Ledger, Query, Queue, Work, outbox::ClaimedMessage},
    model::{
        RoomId, Timestamp,
        envelope::{Envelope, EnvelopeEnd, Next},
        event::{self, Event},
        job::{AgentIds, Job, JobEnd, Outcome, Question},
        limits::Limits,
        outbox::Delivery,
        outgoing::Body,
    },
    policy::{
        Rules,
        envelopes::Finding,
        fixtures::{A, ASKER, B, NOW, OTHER, ROOM, id, rules},
        job::{JobPlan, Planned},
        routing,
    },
    reply,
    retry::RetryReason,
    sidecar::Authenticated,
};

struct Fixture {
    ledger: Arc<Ledger>,
    rules: Arc<Rules>,
    location: Location,
    now: Timestamp,
    key_file: KeyFile,
    _folder: TempDir,
}

fn room() -> RoomId {
    id(ROOM)
}

fn addressed(ghosts: &[&str]) -> Value {
    json!({ "msgtype": "m.text", "body": "the prompt", "m.mentions": { "user_ids": ghosts } })
}

fn unopened(envelope: Envelope, next: Next) -> Attempt {
    Attempt {
        finding: Finding { envelope, message_index: None, next },
        mention: None,
        request: None,
        is_withheld: false,
    }
}

fn question(text: &str) -> Question {
    Question { id: text.into(), preamble: Vec::new(), bodies: vec![Body::plain(text)], shown: Vec::new() }
}

fn conclude(end: JobEnd) -> impl Fn(&mut JobPlan) -> Planned {
    move |plan| plan.conclude(&Outcome::ended(end), &AgentIds::default())
}

impl Fixture {
    async fn sqlite() -> Self {
        let folder = TempDir::new().unwrap();
        Self::at(Location::Sqlite(folder.path().join("a ledger?.sqlite")), folder).await
    }

    async fn postgres() -> Self {
        Self::at(Location::Postgres(scratch_database().await.into()), TempDir::new().unwrap()).await
    }

    async fn at(location: Location, folder: TempDir) -> Self {
        let key_file = KeyFile(folder.path().join("ledger.key"));
        let ledger = Arc::new(Ledger::open(&location, &key_file).await.unwrap());
        for ghost in [A, B] {
            let rooms = [room(), id("!second")].into();
            reconcile(&ledger, &rules(), &id(ghost), &rooms, &[], NOW).await.unwrap();
        }
        let fixture = Self { ledger, rules: Arc::new(rules()), location, now: NOW, key_file, _folder: folder };
        assert_eq!(fixture.send_all().await.len(), 2, "each room is welcomed once");
        fixture
    }

    /// Opens the ledger as a new process, and returns the old one, which does not know that it was replaced.
    async fn replace_process(&mut self) -> Arc<Ledger> {
        self.ledger.database().withdraw().await;
        let successor = Ledger::open(&self.location, &self.key_file).await.unwrap();
        std::mem::replace(&mut self.ledger, Arc::new(successor))
    }

    fn limits(&mut self) -> &mut Limits {
        &mut Arc::get_mut(&mut self.rules).unwrap().limits
    }

    fn recorder(&self) -> Recorder {
        Recorder { ledger: self.ledger.clone(), rules: self.rules.clone(), ciphertexts: Arc::default() }
    }

    async fn read<T: 'static>(&self, query: Query<T>) -> T {
        self.ledger.read(query).await.unwrap()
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

    fn in_thread(&self, id: &str, ghosts: &[&str]) -> Value {
        let mut event = self.clear(id, ASKER, ghosts);
        event["content"]["m.relates_to"] = json!({ "rel_type": "m.thread", "event_id": "$root" });
        event
    }

    async fn push(&self, events: &[Value]) {
        let push = Push { id: "txn".into(), body_sha256: rand::random::<u64>().to_string(), events: parsed(events) };
        self.recorder().record_push(&push, self.now).await.unwrap();
    }

    /// Returns whether all of it was taken.
    async fn catch_up(&self, events: &[Value]) -> bool {
        let page = Page { room: &room(), events: &parsed(events), cursor: Some("end") };
        match self.recorder().record_page(page, self.now).await {
            Err(RetryReason::Other(..)) => false,
            recorded => recorded.map(|()| true).unwrap(),
        }
    }

    async fn live_envelopes(&self) -> Vec<Envelope> {
        self.read(ledger::envelopes::live_in(&room())).await
    }

    async fn envelope(&self, id: &str) -> Envelope {
        self.live_envelopes().await.into_iter().find(|envelope| &*envelope.matrix_event_id == id).unwrap()
    }

    /// An attempt that has decrypted the envelope at `index`, and in which each of `ghosts` has authenticated it.
    async fn opened(&self, envelope: Envelope, index: u32, ghosts: &[&str]) -> Attempt {
        let (origin, body) = (envelope.origin(), event::Body::read("m.room.message", &addressed(ghosts)));
        let room = self.read(ledger::rooms::facts(&room())).await;
        let facts = self.read(admission::routing_facts(&self.ledger.key, &origin, &body, &room)).await;
        let proofs = Vec::from_iter(ghosts.iter().map(|ghost| Authenticated::assumed(id(ghost))));
        let routed = routing::route(origin, &body, &room, &facts, &self.rules);
        Attempt {
            finding: Finding { envelope, message_index: Some(index), next: Next::End(EnvelopeEnd::Opened) },
            mention: None,
            is_withheld: false,
            request: routed.and_then(|routed| Request::decrypted(routed, &proofs)),
        }
    }

    async fn derive(&self, attempt: Attempt) {
        commit(&self.ledger, &self.rules, &room(), vec![attempt], Start::Now, self.now).await.unwrap();
    }

    async fn open(&self, envelope: Envelope, index: u32, ghosts: &[&str]) {
        self.derive(self.opened(envelope, index, ghosts).await).await;
    }

    async fn claim<W: Work>(&self) -> Vec<Leased<W>> {
        self.claim_up_to(100).await
    }

    async fn claim_up_to<W: Work>(&self, most: usize) -> Vec<Leased<W>> {
        let waiting = self.ledger.waiting(W::QUEUE, &[], most).await.unwrap();
        let claimed = self.ledger.claim(&Vec::from_iter(waiting.iter().map(|row| row.id)), self.now).await.unwrap();
        claimed.into_iter().map(|Leased { lease, work }| Leased { lease, work: work.unwrap() }).collect()
    }

    /// Takes a step as a worker of the process that has `ledger`.
    async fn step_in(
        &self,
        ledger: &Ledger,
        job: &Leased<Job>,
        step: impl FnOnce(&mut JobPlan) -> Planned,
    ) -> Result<Job, RetryReason> {
        Commits { ledger, conduct: &self.rules.conduct }.lazy(job, self.now, step).await
    }

    async fn try_step(
        &self,
        job: &Leased<Job>,
        step: impl FnOnce(&mut JobPlan) -> Planned,
    ) -> Result<Job, RetryReason> {
        self.step_in(&self.ledger, job, step).await
    }

    async fn step(&self, job: &Leased<Job>, step: impl FnOnce(&mut JobPlan) -> Planned) -> Job {
        self.try_step(job, step).await.unwrap()
    }

    async fn answer(&self, job: &Leased<Job>) {
        let answer = Outcome { end: JobEnd::Answered, bodies: vec![Body::plain("the answer")], files: Vec::new() };
        self.step(job, |plan| plan.conclude(&answer, &AgentIds::default())).await;
    }

    async fn settle(&self, message: &Leased<ClaimedMessage>, delivery: Delivery) {
        reply::settle(&self.ledger, &self.rules.conduct, message, delivery, self.now).await.unwrap();
    }

    /// Sends all that is due, and returns the texts.
    async fn send_all(&self) -> Vec<String> {
        let mut texts = Vec::new();
        while let Some(claimed) = self.claim_up_to::<ClaimedMessage>(1).await.pop() {
            texts.push(
                claimed.work.message.as_sent(claimed.work.content.clone().unwrap(), false).0.0["body"]
                    .as_str()
                    .unwrap()
                    .to_owned(),
            );
            self.settle(&claimed, Delivery::Sent(id(&format!("$sent{}", claimed.lease.id)))).await;
        }
        texts
    }

    async fn column(&self, select: &'static str) -> Vec<String> {
        self.read(Query::all(sql!(select))).await.into_iter().map(|(text,)| text).collect()
    }

    async fn write(&self, statement: &'static str) -> Result<(), String> {
        let written = self.ledger.database().execute(sql!(statement), sotto_common::sql::Durability::Lazy).await;
        written.map(drop).map_err(|error| error.to_string())
    }

    async fn purge(&self) {
        ledger::upkeep::purge(&self.ledger, self.now - self.rules.limits.retention, self.now).await.unwrap();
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
        let records = self.read(ledger::audit::unwritten()).await;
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
