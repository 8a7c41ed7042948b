//! Decides what a prompt becomes for each ghost: a job, a refusal, or the answer to a question.

use std::time::Duration;

use serde::Deserialize;

use super::{
    Rules, consent,
    job::{self, Answering, JobPlan},
    notices::{self, Purpose},
    routing::{Addressed, Asked},
};
use crate::model::{
    EventId, Timestamp, UserId,
    agent::Agent,
    attachment::MAX_ATTACHMENTS,
    budget::{Budget, Spent},
    catalogue,
    effect::Effect,
    event::{Origin, Tombstone},
    history::{HistoryMode, Tally},
    job::{Arrival, IllegalTransition, Job, JobEnd, JobSnapshot, JobState, Mention, Prompt, Transition, Turn},
    limits::{Bucket, Buckets, Limits},
    message::{Relation, Said},
    outbox::Draft,
    outgoing::{Content, Kind},
    placeholder::Placeholder,
    room::RoomFacts,
};

/// Mention-free messages in a row, which is how a loop with another bot looks. A pause starts the count again.
const MAX_FOLLOW_UPS: i64 = 50;
const PAUSE_ENDS_FOLLOW_UPS: Duration = Duration::from_mins(10);
/// How long files that are sent alone in a direct chat wait for more, or for the words about them.
const FILES_WAIT: Duration = Duration::from_secs(4);

/// Which bound leaves no slot for one more envelope or job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    Room,
    Global,
}

/// The slots that are free under each bound.
#[derive(Clone, Copy)]
pub struct FreeSlots {
    pub in_room: i64,
    pub in_all: i64,
}

impl FreeSlots {
    pub fn new(room: &RoomFacts, used_in_all: i64, limits: &Limits) -> Self {
        Self {
            in_room: i64::from(limits.room_capacity) - room.used_slots,
            in_all: i64::from(limits.global_capacity) - used_in_all,
        }
    }

    pub fn full(self) -> Option<Full> {
        (self.in_room <= 0).then_some(Full::Room).or((self.in_all <= 0).then_some(Full::Global))
    }
}

/// The message that a prompt counts as. An edit counts as its original, so that it runs nothing again.
pub struct Subject {
    pub event: EventId,
    pub thread: Option<EventId>,
    pub quotes: Option<EventId>,
    is_unknown: bool,
}

impl Subject {
    /// `None` for an edit of someone else's message, or of an edit.
    pub fn of(origin: &Origin, relation: &Relation, original: Option<Tombstone>) -> Option<Self> {
        let (Some(event), Some(original)) = (&relation.replaces, original) else {
            return Some(Self {
                event: origin.event.clone(),
                thread: relation.thread.clone(),
                quotes: relation.replies_to.clone(),
                is_unknown: relation.replaces.is_some(),
            });
        };
        (original.sender_mxid == origin.sender && original.replaces.is_none()).then(|| Self {
            event: event.clone(),
            thread: original.thread_root,
            quotes: original.replies_to,
            is_unknown: false,
        })
    }

    pub fn mention(&self, origin: &Origin, ghost: &UserId) -> Mention {
        Mention { matrix_event_id: self.event.clone(), ..origin.mention(ghost, self.thread.as_ref()) }
    }
}

#[derive(Clone, Default, Deserialize)]
pub struct ConversationFacts {
    pub conversation: String,
    pub live_jobs: i64,
    /// These two are of its latest job.
    pub follow_ups: Option<i64>,
    pub ended_at: Option<Timestamp>,
}

#[derive(Default)]
pub struct PromptFacts {
    /// The event's place in the order of arrival.
    pub arrival: i64,
    /// The ghosts for which the subject is a job or a control already.
    pub handled_by: Vec<UserId>,
    /// The sender's in the room: those that wait for an answer, and in a direct chat all.
    pub open_jobs: Vec<JobSnapshot>,
    /// The ghost whose question the message replies to, if that is no longer open.
    pub closed_question_of: Option<UserId>,
    pub conversations: Vec<ConversationFacts>,
    pub budgets: Vec<Spent>,
}

pub struct Admission<'a> {
    pub origin: &'a Origin,
    pub subject: &'a Subject,
    pub room: &'a RoomFacts,
    pub facts: &'a PromptFacts,
    pub free: FreeSlots,
    pub buckets: &'a mut Buckets,
    pub rules: &'a Rules,
    /// When a job that has none ahead of it may start.
    pub start_at: Timestamp,
    pub now: Timestamp,
}

/// Why nothing in the event counts, whatever it says.
pub fn refuse_event(origin: &Origin, room: &RoomFacts, limits: &Limits, now: Timestamp) -> Option<JobEnd> {
    if origin.arrived_as == Arrival::Clear && room.encrypted_since.is_some() {
        Some(JobEnd::ClearInEncryptedRoom)
    } else if origin.sent_at + limits.retention < now {
        Some(JobEnd::TooOld)
    } else if origin.sent_at.min(origin.received_at) < room.restored_at {
        Some(JobEnd::BeforeRestore)
    } else {
        None
    }
}

/// The checks that are made at admission and again before the call.
pub fn vet<'a>(
    mention: &Mention,
    agent: Option<&'a Agent>,
    limits: &Limits,
    now: Timestamp,
) -> Result<&'a Agent, JobEnd> {
    let agent = agent.ok_or(JobEnd::AgentRemoved)?;
    agent.policy.takes(&mention.sender_mxid, &mention.room_id, mention.arrived_as)?;
    if mention.written_at() + limits.max_prompt_age < now { Err(JobEnd::Stale) } else { Ok(agent) }
}

/// The sender's and the room's.
pub fn job_buckets(origin: &Origin, limits: &Limits) -> [Bucket; 2] {
    [
        Bucket { name: format!("jobs {}", origin.sender), rate: limits.sender_rate },
        Bucket { name: format!("jobs {}", origin.room), rate: limits.room_rate },
    ]
}

impl Admission<'_> {
    pub fn decide(mut self, asked: &Asked, targets: &[(UserId, Addressed)]) -> Result<Vec<Effect>, IllegalTransition> {
        let refusal = refuse_event(self.origin, self.room, &self.rules.limits, self.now)
            .or(self.subject.is_unknown.then_some(JobEnd::UnknownOriginal));
        let mut effects = Vec::new();
        for (ghost, addressed) in targets.iter().filter(|(ghost, _)| !self.facts.handled_by.contains(ghost)) {
            let mention = self.subject.mention(self.origin, ghost);
            let (quotes, is_direct) = (self.subject.quotes.clone(), *addressed == Addressed::AsDirectChat);
            let prompt = Prompt { said: asked.said.clone(), quotes, is_direct, recap: asked.recap };
            let refusal = refusal.or((*addressed == Addressed::WhileAbsent).then_some(JobEnd::GhostNotInRoom));
            let may_be_an_answer = refusal.is_none() && asked.recap.is_none();
            match may_be_an_answer.then(|| self.as_answer(&mention, &prompt, asked)).flatten() {
                Some(answered) => effects.extend(answered),
                None if *addressed == Addressed::AsAnswer => {}
                None => effects.extend(self.as_job(mention, prompt, *addressed, asked.is_in_direct_chat, refusal)?),
            }
        }
        let admitted = effects.iter().filter_map(|effect| match effect {
            Effect::Admit { job, .. } if job.state.is_open() => self.rules.agent(&job.mention.ghost_mxid),
            _ => None,
        });
        let notices = consent::owed_notices(self.room, &Vec::from_iter(admitted), asked.recap.is_some(), self.now);
        effects.extend(notices);
        Ok(effects)
    }

    /// `None` if it answers no question, and so is a prompt of its own.
    fn as_answer(&mut self, mention: &Mention, prompt: &Prompt, asked: &Asked) -> Option<Vec<Effect>> {
        let asking = self.facts.open_jobs.iter().filter(|asking| asking.job.mention.ghost_mxid == mention.ghost_mxid);
        let matches =
            asking.filter_map(|asking| Some((job::answering(asking, mention, prompt, self.facts.arrival)?, asking)));
        let found = matches.min_by_key(|(answering, _)| *answering);
        let replies_to_a_closed_one = self.facts.closed_question_of.as_ref() == Some(&mention.ghost_mxid);
        let (answering, asking) = match found {
            Some((Answering::AnEarlierQuestion, _)) => return Some(self.hint(mention, catalogue::QUESTION_IS_OLD)),
            _ if replies_to_a_closed_one => return Some(self.hint(mention, catalogue::QUESTION_IS_CLOSED)),
            found => found?,
        };
        let mut plan = JobPlan::new(asking.clone(), &self.rules.conduct, self.now);
        if answering == Answering::ByReply && plan.has_pending_control() {
            return Some(self.hint(mention, catalogue::QUESTION_IS_CLOSED));
        }
        // The agent needs no reminder of its own question.
        let quotes = prompt.quotes.clone().filter(|_| answering != Answering::ByReply);
        let said = Said { text: asked.as_answer.clone(), ..prompt.said.clone() };
        plan.add_answer(mention, Prompt { said, quotes, ..prompt.clone() }).then(|| plan.finish().1)
    }

    fn hint(&mut self, to: &Mention, text: &str) -> Vec<Effect> {
        let may_tell = notices::may_tell(self.origin, Purpose::Refusal, self.room, self.buckets, self.rules, self.now);
        Vec::from_iter(may_tell.then(|| notices::reply(to, text).into()))
    }

    /// A refusal is a job too, which ends at once.
    fn as_job(
        &mut self,
        mention: Mention,
        mut prompt: Prompt,
        addressed: Addressed,
        is_in_direct_chat: bool,
        refusal: Option<JobEnd>,
    ) -> Result<Vec<Effect>, IllegalTransition> {
        let key = mention.conversation();
        let conversation = self.facts.conversations.iter().find(|facts| facts.conversation == key);
        let mut conversation = conversation.cloned().unwrap_or_default();
        let has_paused = conversation.ended_at.is_some_and(|at| at + PAUSE_ENDS_FOLLOW_UPS <= self.now);
        let follow_ups = match addressed {
            Addressed::Explicitly | Addressed::WhileAbsent => 0,
            _ => 1 + conversation.follow_ups.filter(|_| !has_paused).unwrap_or_default(),
        };
        let agent = self.rules.agent(&mention.ghost_mxid);
        let files_before = waiting_files(&self.facts.open_jobs, &mention, &prompt);
        let lacks_history =
            prompt.recap.is_some() && agent.as_ref().is_some_and(|agent| agent.history.mode == HistoryMode::Off);
        let mut effects = Vec::new();
        let refusal = refusal
            .or((follow_ups > MAX_FOLLOW_UPS).then_some(JobEnd::FollowUpCap))
            .or_else(|| vet(&mention, agent.as_deref(), &self.rules.limits, self.now).err())
            .or(lacks_history.then_some(JobEnd::HistoryOff))
            // Files that it takes over have paid for it.
            .or_else(|| {
                self.take_shares(&mention, agent.as_deref().filter(|_| files_before.is_none())?, &mut effects).err()
            });
        if let Some((waiting, files)) = files_before.filter(|_| refusal.is_none()) {
            prompt.said.attachments.splice(..0, files.said.attachments.clone());
            prompt.quotes = prompt.quotes.or(files.quotes.clone());
            prompt.is_direct |= files.is_direct;
            conversation.live_jobs -= 1;
            let merge = |plan: &mut JobPlan| plan.conclude_quietly(JobEnd::Merged);
            effects.extend(JobPlan::for_each(vec![waiting.clone()], &self.rules.conduct, self.now, merge)?);
        }
        let ready_at = if is_in_direct_chat && prompt.is_only_files() { self.now + FILES_WAIT } else { self.now };
        // A refused prompt is not written even for a moment.
        let prompt = refusal.is_none().then_some(prompt);
        let mut job = Box::new(Job {
            id: None,
            target_fingerprint: agent.map(|agent| agent.fingerprint()).unwrap_or_default(),
            agent_version: None,
            history: Tally::default(),
            state: JobState::Pending,
            turn: Turn { number: 0, began_at: mention.received_at, prompt, placeholder: Placeholder::default() },
            mention,
        });
        let Some(end) = refusal else {
            let message = Some(Box::new(job::first_status(&job, ready_at)));
            let due_at = (conversation.live_jobs == 0).then_some(self.start_at.max(ready_at));
            effects.push(Effect::Admit { job, due_at, follow_ups, message });
            return Ok(effects);
        };
        job.state = job.state.after(Transition::Refuse(end), self.now)?;
        // A second notice would only give the other bot something to answer.
        let message = (follow_ups <= MAX_FOLLOW_UPS + 1).then(|| self.refusal_notice(&job, end)).flatten();
        effects.extend(job::audit_record(&job).map(Effect::Audit));
        effects.push(Effect::Admit { job, due_at: None, follow_ups, message: message.map(Box::new) });
        Ok(effects)
    }

    /// The budgets, then the bounds, then the rates, so that a refused job uses up nothing.
    fn take_shares(&mut self, mention: &Mention, agent: &Agent, effects: &mut Vec<Effect>) -> Result<(), JobEnd> {
        let Mention { room_id: room, ghost_mxid: ghost, .. } = mention;
        let budgets = Budget::both(agent, room, &mention.sender_mxid, &self.facts.budgets);
        if let Some(spent) = budgets.iter().find(|budget| budget.is_spent()) {
            return Err(spent.refusal);
        }
        match self.free.full() {
            Some(Full::Room) => return Err(JobEnd::RoomCapacity),
            Some(Full::Global) => return Err(JobEnd::GlobalCapacity),
            None => {}
        }
        // Another homeserver could backdate its events.
        let is_local = mention.sender_mxid.server() == self.rules.namespace.server;
        let happened = if is_local { mention.origin_server_ts } else { mention.received_at };
        let buckets = job_buckets(self.origin, &self.rules.limits);
        self.buckets
            .spend(&buckets, happened, self.now)
            .map_err(|empty| [JobEnd::SenderRate, JobEnd::RoomRate][empty])?;
        self.free.in_room -= 1;
        self.free.in_all -= 1;
        let counted = budgets.into_iter().filter(|budget| budget.limit.is_some());
        effects.extend(counted.map(|budget| Effect::SpendBudget { holder: budget.holder, ghost: ghost.clone() }));
        Ok(())
    }

    /// A ghost that is not in the room cannot say so itself.
    fn refusal_notice(&mut self, job: &Job, end: JobEnd) -> Option<Draft> {
        let mut notice = Draft::reply(job, Kind::Notice, "", Content::words(catalogue::job_ended(end)));
        if self.room.ghost(&notice.ghost).is_none() {
            notice.ghost = self.room.spokesman()?.clone();
        }
        notices::may_tell(self.origin, Purpose::Refusal, self.room, self.buckets, self.rules, self.now)
            .then_some(notice)
    }
}

/// The conversation's latest job, if it holds only files that were sent just before, and has not been called.
fn waiting_files<'a>(
    open: &'a [JobSnapshot],
    next: &Mention,
    prompt: &Prompt,
) -> Option<(&'a JobSnapshot, &'a Prompt)> {
    let latest = open.iter().rfind(|open| open.job.mention.conversation() == next.conversation())?;
    let files = latest.job.turn.prompt.as_ref().filter(|files| files.is_only_files())?;
    let belongs = latest.job.state == JobState::Pending
        && next.origin_server_ts <= latest.job.mention.origin_server_ts + FILES_WAIT * 2
        && files.said.attachments.len() + prompt.said.attachments.len() <= MAX_ATTACHMENTS;
    belongs.then_some((latest, files))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::*;

    /// The state or the reason of each new job, and how many messages they have.
    fn decide(origin: &Origin, room: &RoomFacts, facts: &PromptFacts, buckets: &mut Buckets) -> (Vec<String>, usize) {
        let rules = rules();
        let subject = &Subject::of(origin, &Relation::default(), None).unwrap();
        let free = FreeSlots::new(room, 0, &rules.limits);
        let admission =
            Admission { origin, subject, room, facts, free, buckets, rules: &rules, start_at: NOW, now: NOW };
        let effects = admission.decide(&Asked::default(), &[A, B].map(|ghost| (id(ghost), Addressed::Explicitly)));
        let jobs = effects.unwrap().into_iter().filter_map(|effect| match effect {
            Effect::Admit { job, message, .. } => {
                assert_eq!(job.turn.prompt.is_some(), job.state.is_open());
                let end = job.state.conclusion().map(|conclusion| conclusion.end.to_string());
                Some((end.unwrap_or("pending".into()), usize::from(message.is_some())))
            }
            _ => None,
        });
        let (jobs, messages): (_, Vec<_>) = jobs.unzip();
        (jobs, messages.into_iter().sum())
    }

    #[test]
    fn each_target_is_admitted_or_refused_for_the_first_reason_that_applies() {
        let both = room(&[A, B]);
        let old = |age| Origin { sent_at: NOW - age, ..origin(ASKER) };
        for (origin, room, expected) in [
            (origin(ASKER), both.clone(), ["pending", "pending"]),
            (origin("@stranger:y"), both.clone(), ["sender_not_allowed"; 2]),
            (origin(ASKER), RoomFacts { used_slots: 1_023, ..both.clone() }, ["pending", "room_capacity"]),
            (origin(ASKER), RoomFacts { encrypted_since: Some(NOW), ..both.clone() }, ["clear_in_encrypted_room"; 2]),
            (old(Duration::from_secs(1)), RoomFacts { restored_at: NOW, ..both.clone() }, ["before_restore"; 2]),
            (old(Duration::from_hours(2)), both.clone(), ["stale"; 2]),
            (old(Duration::from_hours(49)), both.clone(), ["too_old"; 2]),
        ] {
            assert_eq!(decide(&origin, &room, &PromptFacts::default(), &mut Buckets::default()).0, expected);
        }
    }

    #[test]
    fn a_ghost_that_has_the_event_already_gets_no_second_job() {
        let facts = PromptFacts { handled_by: vec![id(A)], ..PromptFacts::default() };
        assert_eq!(decide(&origin(ASKER), &room(&[A, B]), &facts, &mut Buckets::default()).0, ["pending"]);
    }

    #[test]
    fn strangers_cannot_use_up_the_notices_of_those_who_are_allowed() {
        let (room, mut buckets) = (room(&[A, B]), Buckets::default());
        let mut notices = |origin: &Origin| decide(origin, &room, &PromptFacts::default(), &mut buckets).1;
        assert_eq!((0..50).map(|n| notices(&origin(&format!("@stranger{n}:y")))).sum::<usize>(), 3);
        assert_eq!(notices(&Origin { sent_at: NOW - Duration::from_hours(2), ..origin(ASKER) }), 2);
    }
}
