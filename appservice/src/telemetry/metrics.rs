//! Prometheus metrics. Every label comes from a fixed set.

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use serde::Deserialize;

use crate::{ledger::Backlog, model::Timestamp};

type Labelled<M> = Family<Vec<(&'static str, String)>, M>;

pub struct Metrics {
    registry: Registry,
    pushed: Counter,
    malformed: Counter,
    conflicts: Counter,
    envelopes_lost: Labelled<Counter>,
    jobs_ended: Labelled<Counter>,
    job_seconds: Histogram,
    findings: Labelled<Counter>,
    up: Labelled<Gauge>,
    waiting: Labelled<Gauge>,
    oldest_seconds: Labelled<Gauge>,
    pub unready_ghosts: Gauge,
    pub agents_down: Gauge,
    pub settings_valid: Gauge,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let (mut registry, job_seconds) =
            (Registry::with_prefix("sotto"), Histogram::new(exponential_buckets(0.05, 3.0, 10)));
        registry.register("job_seconds", "From a prompt's receipt to the end of its job", job_seconds.clone());
        let to = &mut registry;
        let metrics = Self {
            pushed: add(to, "events_pushed", "Well-formed events that were acknowledged"),
            malformed: add(to, "events_malformed", "Pushed events that were skipped as malformed"),
            conflicts: add(to, "event_conflicts", "Event IDs that came back as another event"),
            envelopes_lost: add(to, "envelopes_lost", "Envelopes that expired or were denied"),
            jobs_ended: add(to, "jobs_ended", "Jobs that reached a terminal state"),
            findings: add(to, "identity_findings", "What the sidecars found wrong with devices and identities"),
            up: add(to, "neighbour_up", "Whether the homeserver, a sidecar and the ledger each answer"),
            waiting: add(to, "waiting", "Unfinished work in the ledger, by state"),
            oldest_seconds: add(to, "oldest_waiting_seconds", "The age of the oldest work in each state"),
            unready_ghosts: add(
                to,
                "unready_ghosts",
                "Ghosts that are not registered, or whose keys are not published",
            ),
            agents_down: add(to, "agents_down", "Agents that did not respond to the latest try"),
            settings_valid: add(to, "settings_valid", "Whether the settings file was valid when it was last read"),
            job_seconds,
            registry,
        };
        metrics.settings_valid.set(1);

        metrics
    }

    pub fn count_pushed(&self, well_formed: usize, malformed: usize) {
        self.pushed.inc_by(well_formed as u64);
        self.malformed.inc_by(malformed as u64);
    }

    /// Counting the audit stream keeps the two in step, and counts only what was committed.
    pub fn count_audited(&self, record: &str) {
        #[derive(Deserialize)]
        struct Counted {
            audit_schema: String,
            outcome: String,
            terminal_reason: String,
            duration_ms: Option<u32>,
        }
        let Ok(Counted { audit_schema, outcome, terminal_reason, duration_ms }) = serde_json::from_str(record) else {
            return;
        };
        duration_ms.into_iter().for_each(|duration| self.job_seconds.observe(f64::from(duration) / 1e3));
        let labels = vec![("outcome", outcome), ("reason", terminal_reason)];
        match audit_schema.as_str() {
            "fgentic.delegation.v1" => self.jobs_ended.get_or_create(&labels).inc(),
            "fgentic.encrypted_intake.v1" => self.envelopes_lost.get_or_create(&labels).inc(),
            _ => self.conflicts.inc(),
        };
    }

    /// A sidecar need have no port of its own, so its counts are shown here too.
    pub fn mirror_findings(&self, counts: impl IntoIterator<Item = (String, u64)>) {
        self.findings.clear();
        for (finding, count) in counts {
            self.findings.get_or_create(&vec![("finding", finding)]).inc_by(count);
        }
    }

    pub fn set_up(&self, neighbour: &str, is_up: bool) {
        self.up.get_or_create(&vec![("neighbour", neighbour.into())]).set(is_up.into());
    }

    pub fn set_backlog(&self, backlog: &[Backlog], now: Timestamp) {
        self.waiting.clear();
        self.oldest_seconds.clear();
        for Backlog { state, count, oldest_at } in backlog {
            let labels = vec![("state", state.clone())];
            self.waiting.get_or_create(&labels).set(*count);
            self.oldest_seconds.get_or_create(&labels).set(now.since(*oldest_at).as_secs() as i64);
        }
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}
