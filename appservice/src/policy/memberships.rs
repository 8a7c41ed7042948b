//! Decides what a change of a room's members means for its ghosts and their work.

use std::collections::HashSet;

use super::{Rules, job::JobPlan};
use crate::model::{
    EventId, RoomId, Timestamp, UserId,
    effect::Effect,
    event::Invite,
    job::{IllegalTransition, JobEnd, JobSnapshot, JobState},
    room::{MembershipState, RoomFacts, RoomGhost},
};

/// A push can arrive long after a sweep has read what came after it.
pub fn is_outdated(sent_at: Timestamp, current: Option<&RoomGhost>) -> bool {
    current.is_some_and(|ghost| ghost.state == MembershipState::Joined && ghost.changed_at > sent_at)
}

pub fn after_invite(ghost: &UserId, invite: &Invite, rules: &Rules) -> MembershipState {
    let is_allowed = rules.agent(ghost).is_some_and(|agent| agent.policy.admits(&invite.inviter, &invite.room).is_ok());
    if is_allowed { MembershipState::Invited } else { MembershipState::Declining }
}

/// Whoever upgrades a room invites its ghosts to the new one, under the same policy as any inviter.
pub fn after_upgrade(by: &UserId, old: &RoomFacts, new: &RoomFacts, rules: &Rules) -> Vec<(UserId, Invite)> {
    let invite = |ghost: &RoomGhost| {
        let invite = Invite { room: new.id.clone(), inviter: by.clone(), is_direct: ghost.direct_with.is_some() };
        (ghost.ghost_mxid.clone(), invite)
    };
    let invites = old.ghosts.iter().filter(|ghost| new.ghost(&ghost.ghost_mxid).is_none()).map(invite);
    invites.filter(|(ghost, invite)| after_invite(ghost, invite, rules) == MembershipState::Invited).collect()
}

/// Stops the jobs of a ghost that is gone or of an asker who was removed. Those that were not sent end as `end`.
pub fn stop_jobs(
    jobs: Vec<JobSnapshot>,
    end: JobEnd,
    by: &EventId,
    rules: &Rules,
    now: Timestamp,
) -> Result<Vec<Effect>, IllegalTransition> {
    JobPlan::for_each(jobs, &rules.conduct, now, |plan| match plan.job().state {
        JobState::Pending => plan.conclude_quietly(end),
        _ => plan.cancel(by),
    })
}

/// A room that was called direct has turned out to be larger, so what was taken for prompts was talk among people.
pub fn drop_direct_prompts(
    mut jobs: Vec<JobSnapshot>,
    rules: &Rules,
    now: Timestamp,
) -> Result<Vec<Effect>, IllegalTransition> {
    jobs.retain(|JobSnapshot { job, .. }| {
        job.state == JobState::Pending && job.turn.prompt.as_ref().is_some_and(|prompt| prompt.is_direct)
    });
    JobPlan::for_each(jobs, &rules.conduct, now, |plan| plan.conclude_quietly(JobEnd::NotDirect))
}

/// What lost pushes have left wrong about one ghost.
#[derive(Debug, Default)]
pub struct Corrections {
    pub left: Vec<RoomId>,
    pub joined: Vec<RoomId>,
    pub invites: Vec<Invite>,
}

impl Corrections {
    /// `joined` and `invites` are the homeserver's lists as they were at `read_at`.
    pub fn of(known: &[RoomGhost], joined: &HashSet<RoomId>, invites: &[Invite], read_at: Timestamp) -> Self {
        let has_left = |known: &RoomGhost| {
            known.state == MembershipState::Joined && known.changed_at < read_at && !joined.contains(&known.room_id)
        };
        let (left, kept): (Vec<_>, Vec<_>) = known.iter().partition(|known| has_left(known));
        let kept = HashSet::<_>::from_iter(kept.into_iter().map(|known| &known.room_id));
        let is_news = |invite: &&Invite| !kept.contains(&invite.room) && !joined.contains(&invite.room);
        Self {
            left: left.into_iter().map(|known| known.room_id.clone()).collect(),
            joined: joined.iter().filter(|room| !kept.contains(room)).cloned().collect(),
            invites: invites.iter().filter(is_news).cloned().collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.left.is_empty() && self.joined.is_empty() && self.invites.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::*;

    #[test]
    fn a_removed_askers_queued_job_ends_unannounced_and_a_running_one_is_cancelled() {
        let stop = |job| stop_jobs(vec![job], JobEnd::AskerRemoved, &id("$ban"), &rules(), NOW).unwrap();
        let queued = stop(pending_job());
        assert!(said(&queued).is_empty() && queued.iter().any(|effect| matches!(effect, Effect::Audit(_))));
        let is_cancel = |effect: &Effect| matches!(effect, Effect::SaveControl { control, .. } if control.is_cancel());
        assert!(stop(asking_job()).iter().any(is_cancel));
    }

    #[test]
    fn only_someone_who_may_invite_a_ghost_takes_it_along_in_an_upgrade() {
        let taken = |by, there| after_upgrade(&id(by), &room(&[A, B]), &room(there), &rules()).len();
        assert_eq!([taken(ASKER, &[]), taken(ASKER, &[A]), taken("@stranger:y", &[])], [2, 1, 0]);
    }
}
