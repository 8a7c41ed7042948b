//! Random histories of pushes, derivations, calls, questions, sends, cancels and crashes, checked step by step against
//! a model. A failure prints its seed, and `LEDGER_SEED` repeats it.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::model::job::{ControlState, JobState};

const STEPS: usize = 300;
const FOR_EVER: Duration = Duration::from_hours(1);

/// Where the model has one mention.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Envelope,
    Pending,
    Prepared,
    Task,
    /// Its question has yet to be sent.
    Asking,
    Asked,
    Replying(&'static str),
    Ended(&'static str),
    /// It never became a job: its envelope ended, or it was the answer to a question.
    Dropped,
}

struct Mention {
    event: Value,
    /// Its thread, or else its sender.
    conversation: String,
    stage: Stage,
    /// Its place among the jobs.
    admitted: usize,
    /// How often the ledger has let it be sent to the agent, less the calls that never left.
    calls: u32,
    wants_cancel: bool,
    /// The answer to its question that waits to be passed on.
    answer: Option<String>,
}

struct History {
    f: Fixture,
    dice: StdRng,
    model: BTreeMap<String, Mention>,
    admitted: usize,
    held: Vec<Leased<Job>>,
    /// Leases from before a crash, with the process that took them.
    stale: Vec<(Arc<Ledger>, Leased<Job>)>,
    answers_passed_on: usize,
}

impl History {
    fn any(&mut self, is_wanted: impl Fn(Stage) -> bool) -> Option<String> {
        let wanted = self.model.iter().filter(|(_, mention)| is_wanted(mention.stage));
        Vec::from_iter(wanted.map(|(id, _)| id.clone())).choose(&mut self.dice).cloned()
    }

    fn mention(&mut self, id: &str) -> &mut Mention {
        self.model.get_mut(id).unwrap()
    }

    fn admit(&mut self, id: &str) {
        self.admitted += 1;
        self.mention(id).stage = Stage::Pending;
        self.mention(id).admitted = self.admitted;
    }

    /// A batch of up to three, with an earlier event again, as in a retry.
    async fn push(&mut self) {
        let mut batch = Vec::from_iter(self.any(|_| true).map(|id| self.model[&id].event.clone()));
        for _ in 0..self.dice.random_range(1..=3) {
            let event = self.new_mention();
            batch.extend([event.clone(), event]);
        }
        self.f.push(&batch).await;
    }

    fn new_mention(&mut self) -> Value {
        let id = format!("${}", self.model.len());
        let sender = *[ASKER, OTHER].choose(&mut self.dice).unwrap();
        let (event, conversation) = match self.dice.random_range(0..3) {
            0 => (self.f.encrypted(&id, sender), sender),
            1 => (self.f.clear(&id, sender, &[A]), sender),
            _ => (with(self.f.in_thread(&id, &[A]), "sender", sender), "thread"),
        };
        let (conversation, stage) = (conversation.to_owned(), Stage::Envelope);
        let new = Mention {
            event: event.clone(),
            conversation,
            stage,
            admitted: 0,
            calls: 0,
            wants_cancel: false,
            answer: None,
        };
        self.model.insert(id.clone(), new);
        if event["type"] == "m.room.message" {
            self.answer_or_admit(&id);
        }
        event
    }

    fn answer_or_admit(&mut self, id: &str) {
        let (conversation, sender) = (self.model[id].conversation.clone(), self.model[id].event["sender"].clone());
        let is_for = |asking: &&mut Mention| {
            asking.stage == Stage::Asked && asking.conversation == conversation && asking.event["sender"] == sender
        };
        match self.model.values_mut().find(is_for).filter(|asking| asking.answer.is_none() && !asking.wants_cancel) {
            Some(asking) => {
                asking.answer = Some(id.into());
                self.mention(id).stage = Stage::Dropped;
            }
            None => self.admit(id),
        }
    }

    async fn derive(&mut self) {
        let Some(id) = self.any(|stage| stage == Stage::Envelope) else { return };
        let (envelope, index) = (self.f.envelope(&id).await, id[1..].parse().unwrap());
        match self.dice.random_range(0..4) {
            0 => return self.f.derive(unopened(envelope, Next::AwaitKey)).await,
            1 => {
                self.f.derive(unopened(envelope.clone(), Next::End(EnvelopeEnd::KeyNeverArrived))).await;
                self.mention(&id).stage = Stage::Dropped;
            }
            _ => {
                self.f.open(envelope.clone(), index, &[A]).await;
                self.answer_or_admit(&id);
            }
        }
        // As another replica might, a moment later.
        self.f.open(envelope, index, &[A]).await;
    }

    async fn claim(&mut self) {
        let claimed = self.f.claim::<Job>().await;
        let is_live = |mention: &&Mention| !matches!(mention.stage, Stage::Envelope | Stage::Dropped | Stage::Ended(_));
        let first_of = |conversation| {
            let live = self.model.values().filter(is_live).filter(|mention| mention.conversation == conversation);
            live.min_by_key(|mention| mention.admitted)
        };
        let is_due = |mention: &&Mention| match mention.stage {
            Stage::Replying(_) => false,
            Stage::Asking | Stage::Asked => mention.wants_cancel || mention.answer.is_some(),
            _ => true,
        };
        let due = [ASKER, OTHER, "thread"].into_iter().filter_map(first_of).filter(is_due);
        let mut expected = Vec::from_iter(due.map(|mention| mention.event["event_id"].as_str().unwrap()));
        expected.retain(|id| !event_ids(&self.held).contains(id));
        let mut got = event_ids(&claimed);
        got.sort();
        expected.sort();
        assert_eq!(got, expected, "each conversation's first job is handed out, once");
        self.held.extend(claimed);
    }

    async fn work(&mut self) {
        if self.held.is_empty() {
            return;
        }
        let job = self.held.swap_remove(self.dice.random_range(0..self.held.len()));
        let (f, roll) = (&self.f, self.dice.random_range(0..4));
        let mention = self.model.get_mut(&*job.work.mention.matrix_event_id).unwrap();
        // In any state, as a confused worker might. The ledger alone has to keep the count at one.
        let prepared = f.try_step(&job, |plan| plan.prepare_call("1")).await;
        mention.calls += u32::from(prepared.is_ok());
        mention.stage = match (mention.stage, roll) {
            (Stage::Replying(_) | Stage::Ended(_), _) => return assert!(prepared.unwrap_err().has_lost_lease()),
            (Stage::Pending, _) => {
                assert!(matches!(prepared.unwrap().state, JobState::Prepared { .. }));
                Stage::Prepared
            }
            (Stage::Prepared, 0) => {
                f.step(&job, |plan| plan.call_never_left()).await;
                mention.calls -= 1;
                if mention.wants_cancel { Stage::Replying("cancelled") } else { Stage::Pending }
            }
            (Stage::Prepared, 1 | 2) => {
                f.step(&job, |plan| plan.accept("task", None)).await;
                Stage::Task
            }
            (Stage::Task, 0) => return f.ledger.release(Queue::Jobs, &[job.lease.id], f.now).await.unwrap(),
            (Stage::Task, 1 | 2) => {
                f.step(&job, |plan| plan.ask(&question("Shall I?"), FOR_EVER)).await;
                mention.stage = Stage::Asking;
                return;
            }
            (Stage::Asking | Stage::Asked, _) if mention.wants_cancel => {
                f.step(&job, conclude(JobEnd::Cancelled)).await;
                Stage::Replying("cancelled")
            }
            (Stage::Asked, _) => {
                let answer = id(&mention.answer.take().unwrap());
                f.step(&job, |plan| plan.prepare_control(&answer)).await;
                assert!(f.try_step(&job, |plan| plan.prepare_control(&answer)).await.is_err());
                f.step(&job, |plan| plan.end_control(&answer, ControlState::Done, None)).await;
                self.answers_passed_on += 1;
                Stage::Task
            }
            _ => {
                f.answer(&job).await;
                Stage::Replying("answered")
            }
        };
        self.held.push(job);
    }

    async fn cancel(&mut self) {
        let Some(id) = self.any(|_| true) else { return };
        let sender = self.model[&id].event["sender"].as_str().unwrap();
        let by = format!("$redaction{}", self.dice.random::<u64>());
        self.f.push(&[self.f.event(&by, sender, "m.room.redaction", json!({ "redacts": id }))]).await;
        let mention = self.mention(&id);
        match mention.stage {
            Stage::Envelope => mention.stage = Stage::Dropped,
            Stage::Pending => mention.stage = Stage::Replying("cancelled"),
            _ => mention.wants_cancel = true,
        }
    }

    async fn send(&mut self) {
        let mut due = 0;
        for mention in self.model.values_mut() {
            mention.stage = match mention.stage {
                Stage::Replying(end) => Stage::Ended(end),
                Stage::Asking => Stage::Asked,
                _ => continue,
            };
            due += usize::from(mention.stage != Stage::Asked);
        }
        let is_outcome = |text: &&String| !text.contains("went unread") && !text.starts_with("Shall I?");
        assert_eq!(self.f.send_all().await.iter().filter(is_outcome).count(), due, "one reply for each outcome");
    }

    async fn crash(&mut self) {
        let old = self.f.replace_process().await;
        self.stale = self.held.drain(..).map(|job| (old.clone(), job)).collect();
    }

    async fn thaw(&mut self) {
        for (old, job) in self.stale.drain(..) {
            assert!(self.f.step_in(&old, &job, |plan| plan.prepare_call("1")).await.unwrap_err().has_lost_lease());
            assert!(self.f.step_in(&old, &job, conclude(JobEnd::AgentFailed)).await.unwrap_err().has_lost_lease());
        }
    }

    async fn compare(&self) {
        let jobs = "SELECT matrix_event_id || ' ' || CASE WHEN ended_at IS NULL THEN state ELSE 'ended' END || COALESCE(' ' || terminal_reason, '')
            FROM bridge_delegations UNION ALL SELECT matrix_event_id || ' envelope' FROM bridge_encrypted_intake WHERE state = 'awaiting_key'";
        let row = |(id, mention): (&String, &Mention)| {
            assert!(mention.calls <= 1, "{id} was let through twice");
            Some(match mention.stage {
                Stage::Dropped => return None,
                Stage::Envelope => format!("{id} envelope"),
                Stage::Pending => format!("{id} pending"),
                Stage::Prepared => format!("{id} a2a_prepared"),
                Stage::Task => format!("{id} awaiting_task"),
                Stage::Asking | Stage::Asked => format!("{id} awaiting_input"),
                Stage::Replying(end) => format!("{id} reply_pending {end}"),
                Stage::Ended(end) => format!("{id} ended {end}"),
            })
        };
        let [mut stored, mut expected] = [self.f.column(jobs).await, self.model.iter().filter_map(row).collect()];
        stored.sort();
        expected.sort();
        assert_eq!(stored, expected);
        let ended = expected.iter().filter(|row| row.contains(" ended ")).count();
        assert_eq!(self.f.audit().await.iter().filter(|record| record.get("ghost_mxid").is_some()).count(), ended);
        ledger::capacity::refresh_count(&self.f.ledger).await.unwrap();
        let transaction = self.f.ledger.begin(&[], self.f.now).await.unwrap();
        assert_eq!(ledger::capacity::used_in_all(&transaction), (expected.len() - ended) as i64);
        transaction.commit().await.unwrap();
    }
}

/// Returns how many jobs were answered, and how many questions.
async fn follow(mut f: Fixture, seed: u64) -> (usize, usize) {
    println!("LEDGER_SEED={seed}");
    f.limits().sender_rate.burst = 1_000;
    f.limits().room_rate.burst = 1_000;
    let dice = StdRng::seed_from_u64(seed);
    let mut history = History {
        f,
        dice,
        model: BTreeMap::new(),
        admitted: 0,
        held: Vec::new(),
        stale: Vec::new(),
        answers_passed_on: 0,
    };
    for _ in 0..STEPS {
        match history.dice.random_range(0..20) {
            0..2 => history.push().await,
            2..4 => history.derive().await,
            4..8 => history.claim().await,
            8..15 => history.work().await,
            15..17 => history.send().await,
            17 => history.cancel().await,
            18 => history.crash().await,
            _ => history.thaw().await,
        }
        history.compare().await;
    }
    (
        history.model.values().filter(|mention| mention.stage == Stage::Ended("answered")).count(),
        history.answers_passed_on,
    )
}

async fn follow_seeds(count: u64, fixture: impl AsyncFn() -> Fixture) {
    let seeds = std::env::var("LEDGER_SEED").map_or_else(|_| (0..count).collect(), |seed| vec![seed.parse().unwrap()]);
    for seed in seeds {
        let (jobs, questions) = follow(fixture().await, seed).await;
        assert!(jobs > 0 && questions > 0, "this history shows too little");
    }
}

#[tokio::test]
async fn the_ledger_follows_the_model_on_sqlite() {
    follow_seeds(8, Fixture::sqlite).await;
}

#[tokio::test]
async fn the_ledger_follows_the_model_on_postgres() {
    follow_seeds(4, Fixture::postgres).await;
}
