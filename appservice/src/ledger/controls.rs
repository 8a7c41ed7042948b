//! Each job's cancels, and the answers to its questions.

use serde::Deserialize;
use sotto_common::sql::Sql;

use super::{ContentKey, Query, Transaction, content_key::Column};
use crate::model::{
    EventId,
    job::{Arrival, Control, ControlKind, ControlState},
};

#[derive(Deserialize)]
struct ControlRow {
    job_id: i64,
    matrix_event_id: EventId,
    kind: String,
    state: ControlState,
    arrived_as: Arrival,
    prompt: Option<String>,
}

pub fn of_job(key: &ContentKey, id: i64) -> Query<Vec<Control>> {
    of_jobs(key, &sql!("$1", id)).map(|controls| controls.into_iter().map(|(_, control)| control).collect())
}

/// Each with its job. `jobs` selects their IDs.
pub(super) fn of_jobs(key: &ContentKey, jobs: &Sql) -> Query<Vec<(i64, Control)>> {
    let text = format!("SELECT * FROM bridge_delegation_controls WHERE job_id IN ({}) ORDER BY id", jobs.text);
    let key = key.clone();
    let control = move |row: ControlRow| {
        let answer = key.decrypt_json(&Column::ANSWER.of(&row.matrix_event_id, row.job_id), row.prompt.as_deref());
        let kind = if row.kind == "cancel" { ControlKind::Cancel } else { ControlKind::Answer(answer) };
        (row.job_id, Control { event: row.matrix_event_id, arrived_as: row.arrived_as, kind, state: row.state })
    };
    Query::all(Sql { text: text.into(), parameters: jobs.parameters.clone() })
        .map(move |rows| rows.into_iter().map(control).collect())
}

/// An answer is erased when its control ends.
pub(super) fn save(transaction: &mut Transaction, job: i64, control: &Control) {
    let (kind, answer) = match &control.kind {
        ControlKind::Cancel => ("cancel", None),
        ControlKind::Answer(answer) => {
            let cell = Column::ANSWER.of(&control.event, job);
            ("continue", control.is_open().then(|| transaction.key().encrypt_json(&cell, answer)))
        }
    };
    transaction.write(sql!(
        "INSERT INTO bridge_delegation_controls (job_id, matrix_event_id, kind, state, arrived_as, prompt, received_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (job_id, matrix_event_id) DO UPDATE SET state = $4, prompt = $6",
        job,
        control.event,
        kind,
        control.state,
        control.arrived_as,
        answer,
        transaction.now,
    ));
    transaction.wakes.scrub |= !control.is_open();
}
