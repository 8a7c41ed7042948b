//! Who may cancel what. The asker may at once; anyone else waits for their power level to be read.

use super::{Rules, job::JobPlan};
use crate::model::{
    EventId, Timestamp, UserId,
    effect::Effect,
    envelope::EnvelopeEnd,
    event::{OpenPrompt, Origin},
    job::{IllegalTransition, JobSnapshot},
};

/// The power level from which a person may cancel anyone's request.
pub const MODERATOR: i32 = 50;
/// Requests that one person may have waiting in one room.
const MAX_WAITING_REQUESTS: i64 = 64;

/// What an event stands for.
pub struct Target {
    pub event: EventId,
    /// The open jobs that it prompted, or that posted it.
    pub jobs: Vec<JobSnapshot>,
    /// Its sender, if its envelope is live.
    pub envelope_sender: Option<UserId>,
}

impl Target {
    /// `None` if there is nothing to cancel.
    pub fn asker(&self) -> Option<&UserId> {
        self.envelope_sender.as_ref().or(self.jobs.first().map(|snapshot| &snapshot.job.mention.sender_mxid))
    }
}

/// `waiting` counts the sender's earlier requests in the room.
pub fn request(
    origin: &Origin,
    target: Target,
    waiting: i64,
    rules: &Rules,
    now: Timestamp,
) -> Result<Vec<Effect>, IllegalTransition> {
    match target.asker() {
        Some(asker) if *asker == origin.sender => cancel(target, &origin.event, rules, now),
        Some(_) if waiting < MAX_WAITING_REQUESTS => {
            let Origin { event: by, room, sender, .. } = origin.clone();
            Ok(vec![Effect::RequestCancel { by, room, sender, target: target.event }])
        }
        _ => Ok(Vec::new()),
    }
}

pub fn cancel(target: Target, by: &EventId, rules: &Rules, now: Timestamp) -> Result<Vec<Effect>, IllegalTransition> {
    let envelope = target.envelope_sender.map(|_| Effect::EndEnvelopes(vec![target.event], EnvelopeEnd::Cancelled));
    let jobs = JobPlan::for_each(target.jobs, &rules.conduct, now, |plan| plan.cancel(by))?;
    Ok(envelope.into_iter().chain(jobs).collect())
}

/// What a bare `!cancel` means: all that the sender has asked in the thread or the room, or else the latest of
/// anyone's. `earlier` is latest first.
pub fn meant_by_bare_cancel(sender: &UserId, thread: Option<&EventId>, mut earlier: Vec<OpenPrompt>) -> Vec<EventId> {
    earlier.retain(|prompt| {
        thread.is_none_or(|root| prompt.thread_root.as_ref() == Some(root) || prompt.matrix_event_id == *root)
    });
    if earlier.iter().any(|prompt| prompt.sender_mxid == *sender) {
        earlier.retain(|prompt| prompt.sender_mxid == *sender);
    } else {
        earlier.truncate(1);
    }
    earlier.into_iter().map(|prompt| prompt.matrix_event_id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::*;

    #[test]
    fn only_the_asker_cancels_at_once() {
        let decide = |sender, waiting| {
            let target = Target { event: id("$e"), jobs: vec![pending_job()], envelope_sender: None };
            request(&origin(sender), target, waiting, &rules(), NOW).unwrap()
        };
        assert_eq!(said(&decide(ASKER, 64)), ["This request was cancelled."]);
        assert!(matches!(decide(OTHER, 63)[..], [Effect::RequestCancel { .. }]));
        assert!(decide(OTHER, 64).is_empty());
    }

    #[test]
    fn a_bare_cancel_means_ones_own_prompts_or_else_the_latest() {
        let earlier = [("$3", OTHER, None), ("$2", ASKER, Some("$root")), ("$1", ASKER, None), ("$root", OTHER, None)];
        let earlier = earlier.map(|(event, sender, thread)| OpenPrompt {
            matrix_event_id: id(event),
            sender_mxid: id(sender),
            thread_root: thread.map(id),
        });
        for (sender, thread, expected) in [
            (ASKER, None, &["$2", "$1"][..]),
            (ASKER, Some("$root"), &["$2"]),
            (OTHER, Some("$root"), &["$root"]),
            ("@moderator:x", None, &["$3"]),
        ] {
            let meant = meant_by_bare_cancel(&id(sender), thread.map(id).as_ref(), earlier.to_vec());
            assert_eq!(Vec::from_iter(meant.iter().map(|event| &**event)), expected);
        }
    }
}
