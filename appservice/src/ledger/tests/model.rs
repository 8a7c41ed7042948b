//! Random histories of pushes, derivations, calls, sends, cancels and crashes, checked step by step against a model.
//! A failure prints its seed, and `LEDGER_SEED` repeats it.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;
use crate::model::job::{JobEnd, JobState};

const STEPS: usize = 250;

/// Where the model has one mention.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Envelope,
    Pending,
    Prepared,
    Task,
    Replying(&'static str),
    Ended(&'static str),
    /// Its envelope ended with no job.
    Dropped,
}

struct Mention {
    event: Value,
    stage: Stage,
    /// Its place among the jobs.
    admitted: usize,
    calls: u32,
    wants_cancel: bool,
}

struct History {
    f: Fixture,
    dice: StdRng,
    model: BTreeMap<String, Mention>,
    admitted: usize,
    held: Vec<Leased<Job>>,
    /// Leases from before a crash, with the process that took them.
    stale: Vec<(Arc<Ledger>, Leased<Job>)>,
}

impl History {
    fn any(&mut self, is_wanted: impl Fn(Stage) -> bool) -> Option<String> {
        let ids: Vec<_> =
            self.model.iter().filter(|(_, mention)| is_wanted(mention.stage)).map(|(id, _)| id.clone()).collect();
        ids.choose(&mut self.dice).cloned()
    }

    fn mention(&mut self, id: &str) -> &mut Mention {
        self.model.get_mut(id).unwrap()
    }

    fn admit(&mut self, id: &str) {
        self.admitted += 1;
        (self.mention(id).stage, self.mention(id).admitted) = (Stage::Pending, self.admitted);
    }

    async fn push(&mut self) {
        let (id, sender) = (format!("${}", self.model.len()), *[ASKER, OTHER].choose(&mut self.dice).unwrap());
        let is_clear = self.dice.random();
        let event = if is_clear { self.f.clear(&id, sender, &[A]) } else { self.f.encrypted(&id, sender) };
        // With any earlier event again, as in a retry.
        let again = self.any(|_| true).map(|id| self.model[&id].event.clone());
        self.f.push(&Vec::from_iter(again.into_iter().chain([event.clone(), event.clone()]))).await;
        self.model
            .insert(id.clone(), Mention { event, stage: Stage::Envelope, admitted: 0, calls: 0, wants_cancel: false });
        if is_clear {
            self.admit(&id);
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
                self.f.derive(opened(envelope.clone(), index, &[A])).await;
                self.admit(&id);
            }
        }
        // As another replica might, a moment later.
        self.f.derive(opened(envelope, index, &[A])).await;
    }

    async fn claim(&mut self) {
        let claimed = self.f.claim::<Job>().await;
        let is_live = |mention: &&Mention| !matches!(mention.stage, Stage::Envelope | Stage::Dropped | Stage::Ended(_));
        let first_of = |sender| {
            self.model
                .values()
                .filter(is_live)
                .filter(|mention| mention.event["sender"] == sender)
                .min_by_key(|mention| mention.admitted)
        };
        let startable = [ASKER, OTHER]
            .into_iter()
            .filter_map(first_of)
            .filter(|mention| !matches!(mention.stage, Stage::Replying(_)));
        let mut expected: Vec<_> = startable.map(|mention| mention.event["event_id"].as_str().unwrap()).collect();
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
        let mut job = self.held.swap_remove(self.dice.random_range(0..self.held.len()));
        let (id, roll, now) = (job.work.mention.matrix_event_id.to_string(), self.dice.random_range(0..4), self.f.now);
        let (ledger, mention) = (&self.f.ledger, self.model.get_mut(&id).unwrap());
        let ids = AgentIds { task: Some("task".into()), context: None };
        match (mention.stage, roll) {
            (Stage::Replying(_) | Stage::Ended(_), _) => {
                return assert!(matches!(ledger.prepare_call(&mut job, "1", now).await, Err(Error::Fenced)));
            }
            (Stage::Pending, _) => {
                assert_eq!(job.work.state, JobState::Pending);
                ledger.prepare_call(&mut job, "1", now).await.unwrap();
                (mention.stage, mention.calls) = (Stage::Prepared, mention.calls + 1);
            }
            (Stage::Prepared, 0) => {
                ledger.never_left(&job, now).await.unwrap();
                (mention.calls, job.work.state) = (mention.calls - 1, JobState::Pending);
                mention.stage = if mention.wants_cancel { Stage::Replying("cancelled") } else { Stage::Pending };
            }
            (Stage::Prepared, 1) => {
                job.work = ledger.task_accepted(&job, &ids, now).await.unwrap();
                mention.stage = Stage::Task;
            }
            (Stage::Task, 0) => return ledger.rest(&job, now, now).await.unwrap(),
            (_, 2) => {
                assert!(ledger.prepare_call(&mut job, "1", now).await.is_err(), "a call is prepared once");
                ledger.conclude(&job, &Outcome::ended(JobEnd::AcknowledgementLost), &ids, now).await.unwrap();
                mention.stage = Stage::Replying("acknowledgement_lost");
            }
            _ => {
                self.f.answer(&job).await;
                mention.stage = Stage::Replying("answered");
            }
        }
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
        let replying = self.model.values_mut().filter_map(|mention| match mention.stage {
            Stage::Replying(end) => Some(std::mem::replace(&mut mention.stage, Stage::Ended(end))),
            _ => None,
        });
        let (outcomes, sent) = (replying.count(), self.f.send_all().await);
        assert_eq!(
            sent.iter().filter(|text| !text.contains("went unread")).count(),
            outcomes,
            "one reply for each outcome"
        );
    }

    async fn crash(&mut self) {
        let old = Arc::new(self.f.replace_process().await);
        self.stale = self.held.drain(..).map(|job| (old.clone(), job)).collect();
    }

    async fn thaw(&mut self) {
        for (old, mut job) in self.stale.drain(..) {
            assert!(matches!(old.prepare_call(&mut job, "1", self.f.now).await, Err(Error::Fenced)));
            let late = old.conclude(&job, &Outcome::ended(JobEnd::AgentFailed), &AgentIds::default(), self.f.now).await;
            assert!(matches!(late, Err(Error::Fenced)));
        }
    }

    async fn compare(&self) {
        let jobs = "SELECT matrix_event_id || ' ' || CASE WHEN ended_at IS NULL THEN state ELSE 'ended' END || COALESCE(' ' || terminal_reason, '')
            FROM bridge_delegations UNION ALL SELECT matrix_event_id || ' envelope' FROM bridge_encrypted_intake WHERE state = 'awaiting_key'";
        let row = |(id, mention): (&String, &Mention)| {
            assert!(mention.calls <= 1);
            Some(match mention.stage {
                Stage::Dropped => return None,
                Stage::Envelope => format!("{id} envelope"),
                Stage::Pending => format!("{id} pending"),
                Stage::Prepared => format!("{id} a2a_prepared"),
                Stage::Task => format!("{id} awaiting_task"),
                Stage::Replying(end) => format!("{id} reply_pending {end}"),
                Stage::Ended(end) => format!("{id} ended {end}"),
            })
        };
        let [mut stored, mut expected] = [self.f.column(jobs).await, self.model.iter().filter_map(row).collect()];
        stored.sort();
        expected.sort();
        assert_eq!(stored, expected);
        let live = expected.iter().filter(|row| !row.contains(" ended ")).count();
        assert_eq!(self.f.column("SELECT CAST(used_slots AS TEXT) FROM bridge_ledger").await, [live.to_string()]);
        let audited = self.f.audit().await.iter().filter(|record| record.get("ghost_mxid").is_some()).count();
        assert_eq!(audited, expected.iter().filter(|row| row.contains(" ended ")).count());
    }
}

async fn follow(f: Fixture, seed: u64) {
    println!("LEDGER_SEED={seed}");
    let dice = StdRng::seed_from_u64(seed);
    let mut history = History { f, dice, model: BTreeMap::new(), admitted: 0, held: Vec::new(), stale: Vec::new() };
    for _ in 0..STEPS {
        (history.f.limits().sender_rate.burst, history.f.limits().room_rate.burst) = (1_000, 1_000);
        match history.dice.random_range(0..20) {
            0..3 => history.push().await,
            3..5 => history.derive().await,
            5..9 => history.claim().await,
            9..15 => history.work().await,
            15..17 => history.send().await,
            17 => history.cancel().await,
            18 => history.crash().await,
            _ => history.thaw().await,
        }
        history.compare().await;
    }
    assert!(
        history.model.values().any(|mention| mention.stage == Stage::Ended("answered")),
        "this history shows too little"
    );
}

fn seeds(count: u64) -> Vec<u64> {
    std::env::var("LEDGER_SEED").map_or_else(|_| (0..count).collect(), |seed| vec![seed.parse().unwrap()])
}

#[tokio::test]
async fn the_ledger_follows_the_model_on_sqlite() {
    for seed in seeds(12) {
        follow(Fixture::sqlite().await, seed).await;
    }
}

#[tokio::test]
async fn the_ledger_follows_the_model_on_postgres() {
    for seed in seeds(4) {
        follow(Fixture::postgres().await, seed).await;
    }
}
