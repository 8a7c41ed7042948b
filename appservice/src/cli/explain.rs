//! `sotto explain`.

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;
use serde_json::json;
use sotto_common::{process::NotFound, trace};

use super::report::{Report, age};
use crate::{
    clock,
    ledger::{EventRecord, JobRecord, Records},
    model::{EventId, catalogue, envelope::EnvelopeEnd, job::JobEnd},
};

/// An event ID, or a matrix.to or `matrix:` link to an event.
pub fn event_in(text: &str) -> Result<EventId, &'static str> {
    let text = text.trim();
    let link = percent_decode_str(text.split('?').next().unwrap_or_default()).decode_utf8_lossy();
    let id = match (link.rsplit_once("/$"), link.strip_prefix("matrix:").and_then(|path| path.split_once("/e/"))) {
        _ if text.starts_with('$') => text.into(),
        (Some((_, id)), _) | (_, Some((_, id))) => format!("${id}"),
        _ => String::new(),
    };
    id.parse()
        .map_err(|_| "expected an event ID or a link to a message; put it in single quotes, or the shell takes the `$`")
}

pub async fn run(event: EventId, report: Report) -> Result<()> {
    let (config, database) = report.open().await?;
    let found = Records(&database).event(&event).await?.with_context(|| {
        NotFound(format!(
            "the ledger has no record of {event}. No ghost was in its room, or it is older than `retention`, or the \
            homeserver has not delivered it; `sotto doctor` checks the last"
        ))
    })?;
    let is_a_ghosts = config.shared.namespace.contains(&found.sender_mxid);
    let jobs = Records(&database).jobs_of(&event, is_a_ghosts).await?;
    let mut story = vec![format!("{event} was sent by {} in {}.", found.sender_mxid, found.room_id)];
    story.extend(of_the_envelope(&found));
    story.extend(jobs.iter().map(|job| of_the_job(job, &event, is_a_ghosts)));
    if jobs.is_empty() && found.envelope_reason.map_or(found.envelope_state.is_none(), |end| end == EnvelopeEnd::Opened)
    {
        story.push(match (is_a_ghosts, found.ghosts_in_room) {
            (true, _) => "A ghost's own event invokes nothing.".into(),
            (_, 0) => "It started no job, and no ghost is in that room. Invite one.".into(),
            _ => "It started no job: it mentioned no agent, or was a command, an edit, a notice or no message at all."
                .into(),
        });
    }
    let trace_id = config.shared.otlp_endpoint.as_ref().map(|_| trace::id_of(&event));
    story.extend(trace_id.iter().map(|id| format!("Its trace is {id}.")));
    report.print(&json!({ "event": found, "jobs": jobs, "trace_id": trace_id, "explanation": story }), || {
        story.join("\n")
    })
}

fn of_the_envelope(event: &EventRecord) -> Option<String> {
    Some(match (event.envelope_reason, event.attempts?) {
        (None, 0) => "It is encrypted, and has not been opened yet. If that lasts, run `sotto doctor`.".into(),
        (None, _) => format!(
            "It is encrypted, and waits for its key, for a stopped ghost or for its sender's homeserver. A key has {} s more to come.",
            event.deadline?.since(clock::now()).as_secs()
        ),
        (Some(EnvelopeEnd::Opened), _) => "It was decrypted.".into(),
        (Some(EnvelopeEnd::Cancelled), _) => "It was redacted or cancelled before it was opened.".into(),
        (Some(EnvelopeEnd::NoGhostInRoom), _) => "It was not opened, because no ghost was in the room.".into(),
        (Some(EnvelopeEnd::NoAgentInRoom), _) => {
            "It was not opened, because the room's agents have been removed or are not allowed there.".into()
        }
        (Some(EnvelopeEnd::NoSidecar), _) => "It was not opened (no_sidecar). Set `sidecar` in sotto.toml.".into(),
        (Some(end), _) => {
            format!("It was {} ({end}). As a room is told: {}", end.state(), catalogue::envelopes_lost(end))
        }
    })
}

fn of_the_job(job: &JobRecord, event: &EventId, is_a_ghosts: bool) -> String {
    let relation = match job.matrix_event_id == *event {
        true => "It started",
        false if is_a_ghosts => "It was posted by",
        false => "It was a cancel or an answer for",
    };
    let standing = match (job.terminal_reason, job.ended_at, &*job.state, job.behind_job) {
        (Some(JobEnd::Answered), Some(at), ..) => format!("was answered {} ago", age(at)),
        (Some(end), Some(at), state, _) => {
            format!("ended as {state} {} ago ({end}): {}", age(at), catalogue::job_ended(end).trim_end_matches('.'))
        }
        (Some(end), None, ..) => format!("has its outcome ({end}), and has yet to post it"),
        (_, _, "pending", Some(ahead)) => format!("waits behind job {ahead} in its conversation"),
        (_, _, "pending", None) => "has not been sent to the agent yet".into(),
        (_, _, "awaiting_input", _) => "waits for its asker to answer a question".into(),
        _ => "is with the agent".into(),
    };
    let reply = job.reply_event_id.iter().map(|reply| format!(" The reply is {reply}."));
    let failure = job.retry_reason.iter().map(|reason| format!(" Its last try failed: {reason}."));
    format!(
        "{relation} job {} of {}, which {standing}.{}",
        job.id,
        job.ghost_mxid,
        String::from_iter(reply.chain(failure))
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_found_in_each_form_that_clients_copy() {
        for text in [
            " $a/b+c\n",
            "https://matrix.to/#/!r:x/$a/b+c?via=x",
            "https://matrix.to/#/%21r%3Ax/%24a%2Fb%2Bc",
            "matrix:roomid/r:x/e/a%2Fb+c?via=x",
        ] {
            assert_eq!(&*event_in(text).unwrap(), "$a/b+c", "{text}");
        }
        assert!(event_in("").is_err() && event_in("https://matrix.to/#/!r:x").is_err());
    }
}
