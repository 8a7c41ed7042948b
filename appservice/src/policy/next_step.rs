//! What a job does next, from the moment that its agent has responded until its turn ends.

use std::time::Duration;

use crate::model::{Timestamp, job::JobEnd, update::TaskState};

/// A stream that has said how its task ends may have more to send, so it is left only after this much silence.
const LAST_EVENTS_WITHIN: Duration = Duration::from_millis(500);
/// A stream can hang while its task goes on, so the task is polled after this much silence.
const SILENCE_BEFORE_A_POLL: Duration = Duration::from_secs(10);
/// For this long after its answer, an agent that still shows the same question has not yet moved on.
const OLD_QUESTION_LINGERS: Duration = Duration::from_secs(10);
const SHORTEST_POLL: Duration = Duration::from_millis(20);
const USUAL_POLL: Duration = Duration::from_secs(5);
const LONGEST_POLL: Duration = Duration::from_mins(1);
/// A longer pause holds no worker.
const LONGEST_HELD_PAUSE: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub state: TaskState,
    pub task: TaskName,
    pub stream: Option<OpenStream>,
    pub shows_old_question: bool,
    /// The transcript may be behind the task.
    pub needs_poll: bool,
    pub may_resume_stream: bool,
    /// When the room is due to see what has changed.
    pub draft_due_at: Option<Timestamp>,
    pub has_control: bool,
    pub is_draining: bool,
    pub turn_began_at: Timestamp,
    pub deadline: Timestamp,
    pub request_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskName {
    /// There is no task to ask about: the call is its connection.
    Unnamed {
        has_spoken: bool,
    },
    Unrecorded,
    Recorded,
}

#[derive(Clone, Copy, Debug)]
pub struct OpenStream {
    pub heard_at: Timestamp,
    /// The later of that and the latest poll.
    pub checked_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Learn more from the agent.
    Read(Read),
    RecordTask,
    ApplyControl,
    ShowDraft,
    Ask,
    Finish,
    /// Give the worker back, and poll then.
    Release {
        until: Timestamp,
    },
    GiveUp(JobEnd),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    Listen { until: Timestamp },
    PollBesideStream,
    HangUp,
    Poll,
    PollAfter(Duration),
    ResumeStream,
}

pub fn next_step(situation: &Situation, now: Timestamp) -> Step {
    if situation.task == TaskName::Unrecorded && !situation.state.has_ended() {
        return Step::RecordTask;
    }
    match situation.stream {
        Some(stream) => while_streaming(situation, stream, now),
        None => without_stream(situation, now),
    }
}

fn while_streaming(situation: &Situation, stream: OpenStream, now: Timestamp) -> Step {
    let listen = |until: Timestamp| Step::Read(Read::Listen { until: until.min(situation.deadline) });
    if situation.state != TaskState::Working && !situation.shows_old_question {
        let until = stream.heard_at + LAST_EVENTS_WITHIN;
        return if now < until.min(situation.deadline) { listen(until) } else { Step::Read(Read::HangUp) };
    }
    let silence_ends_at = match situation.task {
        // Hanging up is the only cancel. An agent that has said nothing yet may be about to name its task.
        TaskName::Unnamed { has_spoken: true } if situation.has_control => return Step::GiveUp(JobEnd::Cancelled),
        TaskName::Unnamed { .. } if now >= situation.deadline => return Step::GiveUp(JobEnd::TaskTimeout),
        TaskName::Unnamed { .. } => stream.heard_at + situation.request_timeout,
        _ if situation.has_control => return Step::ApplyControl,
        _ if now >= situation.deadline || situation.is_draining => return Step::Read(Read::HangUp),
        _ => stream.checked_at + SILENCE_BEFORE_A_POLL,
    };
    match situation.draft_due_at {
        Some(due_at) if due_at <= now => Step::ShowDraft,
        _ if silence_ends_at <= now && situation.task == TaskName::Recorded => Step::Read(Read::PollBesideStream),
        _ if silence_ends_at <= now => Step::GiveUp(JobEnd::AcknowledgementLost),
        due_at => listen(due_at.map_or(silence_ends_at, |due_at| due_at.min(silence_ends_at))),
    }
}

fn without_stream(situation: &Situation, now: Timestamp) -> Step {
    let turn_age = now.since(situation.turn_began_at);
    let pause = (turn_age / 4).clamp(SHORTEST_POLL, (turn_age / 200).clamp(USUAL_POLL, LONGEST_POLL));
    let is_unnamed = matches!(situation.task, TaskName::Unnamed { .. });
    let lingers = situation.shows_old_question && turn_age < OLD_QUESTION_LINGERS;
    if situation.state.has_ended() {
        if situation.needs_poll && !is_unnamed { Step::Read(Read::Poll) } else { Step::Finish }
    } else if is_unnamed {
        Step::GiveUp(JobEnd::AcknowledgementLost)
    } else if situation.has_control {
        Step::ApplyControl
    } else if situation.needs_poll {
        // Even past the deadline: after an outage the answer may be waiting.
        Step::Read(Read::Poll)
    } else if situation.state == TaskState::InputRequired && !lingers {
        Step::Ask
    } else if now >= situation.deadline {
        Step::GiveUp(JobEnd::TaskTimeout)
    } else if situation.may_resume_stream && !situation.is_draining {
        Step::Read(Read::ResumeStream)
    } else if pause <= LONGEST_HELD_PAUSE && !situation.is_draining {
        Step::Read(Read::PollAfter(pause))
    } else if situation.draft_due_at.is_some() {
        Step::ShowDraft
    } else {
        Step::Release { until: (now + pause).min(situation.deadline) }
    }
}

#[cfg(test)]
mod tests {
    use super::{Read::*, Step::*, *};

    const NOW: Timestamp = Timestamp(100_000);
    const POLLED: Situation = Situation {
        state: TaskState::Working,
        task: TaskName::Recorded,
        stream: None,
        shows_old_question: false,
        needs_poll: false,
        may_resume_stream: false,
        draft_due_at: None,
        has_control: false,
        is_draining: false,
        turn_began_at: Timestamp(96_000),
        deadline: Timestamp(i64::MAX),
        request_timeout: Duration::from_secs(60),
    };
    const STREAMED: Situation = Situation { stream: silent_for(0), ..POLLED };
    const UNNAMED: Situation = Situation { task: TaskName::Unnamed { has_spoken: true }, ..STREAMED };

    const fn silent_for(millis: i64) -> Option<OpenStream> {
        Some(OpenStream { heard_at: Timestamp(NOW.0 - millis), checked_at: Timestamp(NOW.0 - millis) })
    }

    fn listen(millis: i64) -> Step {
        Read(Listen { until: Timestamp(NOW.0 + millis) })
    }

    #[track_caller]
    fn check<const N: usize>(table: [(Situation, Step); N]) {
        for (situation, step) in table {
            assert_eq!(next_step(&situation, NOW), step, "{situation:?}");
        }
    }

    #[test]
    fn a_stream_is_read_to_its_end_and_polled_when_it_falls_silent() {
        check([
            (Situation { task: TaskName::Unrecorded, has_control: true, ..STREAMED }, RecordTask),
            (STREAMED, listen(10_000)),
            (Situation { draft_due_at: Some(Timestamp(NOW.0 + 70)), ..STREAMED }, listen(70)),
            (Situation { draft_due_at: Some(NOW), ..STREAMED }, ShowDraft),
            (Situation { stream: silent_for(10_000), ..STREAMED }, Read(PollBesideStream)),
            (Situation { has_control: true, ..STREAMED }, ApplyControl),
            (Situation { state: TaskState::Completed, draft_due_at: Some(NOW), ..STREAMED }, listen(500)),
            (Situation { state: TaskState::Completed, stream: silent_for(500), ..STREAMED }, Read(HangUp)),
            (Situation { state: TaskState::InputRequired, shows_old_question: true, ..STREAMED }, listen(10_000)),
            (Situation { is_draining: true, ..STREAMED }, Read(HangUp)),
            (Situation { deadline: NOW, ..STREAMED }, Read(HangUp)),
        ]);
    }

    #[test]
    fn drafts_and_cancels_need_no_task() {
        check([
            (Situation { draft_due_at: Some(NOW), ..UNNAMED }, ShowDraft),
            (Situation { has_control: true, ..UNNAMED }, GiveUp(JobEnd::Cancelled)),
            (Situation { has_control: true, task: TaskName::Unnamed { has_spoken: false }, ..UNNAMED }, listen(60_000)),
            (Situation { is_draining: true, stream: silent_for(20_000), ..UNNAMED }, listen(40_000)),
            (Situation { stream: silent_for(60_000), ..UNNAMED }, GiveUp(JobEnd::AcknowledgementLost)),
            (Situation { stream: None, ..UNNAMED }, GiveUp(JobEnd::AcknowledgementLost)),
            (Situation { stream: None, state: TaskState::Completed, needs_poll: true, ..UNNAMED }, Finish),
        ]);
    }

    #[test]
    fn a_polled_task_is_asked_about_less_often_as_it_ages() {
        let began = |millis_ago: i64| Situation { turn_began_at: Timestamp(NOW.0 - millis_ago), ..POLLED };
        let release = |millis: i64| Release { until: Timestamp(NOW.0 + millis) };
        check([
            (began(0), Read(PollAfter(SHORTEST_POLL))),
            (began(4_000), release(1_000)),
            (began(600_000), release(5_000)),
            (began(3 * 86_400_000), release(60_000)),
            (Situation { draft_due_at: Some(NOW), ..POLLED }, ShowDraft),
            (Situation { may_resume_stream: true, ..POLLED }, Read(ResumeStream)),
            (Situation { deadline: NOW, needs_poll: true, ..POLLED }, Read(Poll)),
            (Situation { deadline: NOW, ..POLLED }, GiveUp(JobEnd::TaskTimeout)),
            (Situation { state: TaskState::Completed, has_control: true, ..POLLED }, Finish),
        ]);
    }

    #[test]
    fn an_old_question_is_asked_again_only_if_it_stays() {
        let asks = Situation { state: TaskState::InputRequired, ..POLLED };
        check([
            (asks, Ask),
            (Situation { shows_old_question: true, ..asks }, Release { until: Timestamp(NOW.0 + 1_000) }),
            (Situation { shows_old_question: true, turn_began_at: Timestamp(0), ..asks }, Ask),
        ]);
    }
}
