//! Prometheus metrics. Every label comes from a fixed set.

use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde::Deserialize;

type Labelled = Family<Vec<(&'static str, String)>, Counter>;

pub struct Metrics {
    registry: Registry,
    pushed: Counter,
    malformed: Counter,
    conflicts: Counter,
    envelopes_lost: Labelled,
    jobs_ended: Labelled,
    findings: Labelled,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("sotto");
        let (pushed, malformed, conflicts) = <(Counter, Counter, Counter)>::default();
        let (envelopes_lost, jobs_ended, findings) = <(Labelled, Labelled, Labelled)>::default();
        registry.register("events_pushed", "Well-formed events that were acknowledged", pushed.clone());
        registry.register("events_malformed", "Pushed events that were skipped as malformed", malformed.clone());
        registry.register("event_conflicts", "Event IDs that came back as another event", conflicts.clone());
        registry.register("envelopes_lost", "Envelopes that expired or were denied", envelopes_lost.clone());
        registry.register("jobs_ended", "Jobs that reached a terminal state", jobs_ended.clone());
        registry.register(
            "identity_findings",
            "What the sidecar found wrong with devices and identities",
            findings.clone(),
        );
        Self { registry, pushed, malformed, conflicts, envelopes_lost, jobs_ended, findings }
    }

    pub fn count_pushed(&self, well_formed: usize, malformed: usize) {
        self.pushed.inc_by(well_formed as u64);
        self.malformed.inc_by(malformed as u64);
    }

    /// Counting the audit stream keeps the two in step, and counts only what was committed.
    pub fn count_audited(&self, record: &str) {
        #[derive(Deserialize)]
        struct Labels {
            audit_schema: String,
            outcome: String,
            terminal_reason: String,
        }

        let Ok(Labels { audit_schema, outcome, terminal_reason }) = serde_json::from_str(record) else { return };
        let labels = vec![("outcome", outcome), ("reason", terminal_reason)];
        match audit_schema.as_str() {
            "fgentic.delegation.v1" => self.jobs_ended.get_or_create(&labels).inc(),
            "fgentic.encrypted_intake.v1" => self.envelopes_lost.get_or_create(&labels).inc(),
            _ => self.conflicts.inc(),
        };
    }

    /// The sidecar has no port of its own, so its counts are shown here.
    pub fn mirror_findings(&self, counts: impl IntoIterator<Item = (String, u64)>) {
        self.findings.clear();
        for (finding, count) in counts {
            self.findings.get_or_create(&vec![("finding", finding)]).inc_by(count);
        }
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}
