//! Everything that Sotto says in its own words. No agent's error text or address enters a room.

use super::{envelope::EnvelopeEnd, job::JobEnd};

pub const NO_ENCRYPTION: &str = "This room is encrypted, and this agent is not set up for encrypted rooms, so it \
    cannot read or answer anything here. Ask its operator to turn on Sotto's crypto sidecar.";

/// What the asker is told when a job ends with no answer.
pub fn job_ended(end: JobEnd) -> &'static str {
    use JobEnd::*;
    match end {
        Answered | EmptyAnswer => "The agent finished, but its answer was empty.",
        AgentFailed => "The agent could not complete this request.",
        AgentRejected => "The agent declined this request.",
        AgentCancelled => "The agent cancelled this task.",
        AuthRequired => "The agent needs a sign-in that cannot be done from this room, so the task has ended.",
        InputRequired => "The agent needs more information. Please ask again with more detail.",
        SenderNotAllowed => "You are not allowed to use this agent. Its operator can add you.",
        AgentRemoved => "This agent is no longer in service, so nothing was run.",
        TargetChanged => "This agent was reconfigured while your request waited, so nothing was run; please ask again.",
        GhostNotInRoom => "This agent is not in the room, so nothing was run.",
        ClearInEncryptedRoom => "This room is encrypted but your message was not, so nothing was run.",
        Stale | TooOld | UnknownOriginal => "That message is too old to act on now; please ask again.",
        BeforeRestore => "This service was restored from a backup. If that message got no answer, please ask again.",
        RoomCapacity | GlobalCapacity => {
            "Too many requests are waiting, so this one was not run; please ask again later."
        }
        SenderRate => "You are asking too quickly, so this was not run; please ask again in a minute.",
        RoomRate => "This room is asking too quickly, so this was not run; please ask again in a minute.",
        AcknowledgementLost | Restored => {
            "The agent may have received this request, but no answer came back. It was not sent twice: check \
             whether it took effect before you ask again."
        }
        AgentUnreachable => "The agent cannot be reached, so nothing was run; please ask again later.",
        CardUnusable => "The agent is not set up correctly, so nothing was run. Its operator's log says why.",
        AgentRefused => "The agent answered this request with an error.",
        ResponseUnreadable => "The agent received this request, but its response could not be read.",
        ResponseTooLarge => "The agent received this request, but its response was too large to accept.",
        TaskLost => "The agent started this task but no longer knows of it. It may have been partly done.",
        TaskTimeout => "The agent did not finish in time. It may have done part of the work.",
        ReplyUndeliverable => "The agent's answer could not be posted.",
    }
}

/// What a room is told, once per episode, about encrypted messages that could not be used.
pub fn envelopes_lost(end: EnvelopeEnd) -> String {
    use EnvelopeEnd::*;
    let (condition, remedy) = match end {
        KeyNeverArrived | SenderKeylessShare => (
            "their keys never arrived",
            "have your client start a new session (in Element, send /discardsession) and ask again, \
             or remove the agent and invite it afresh",
        ),
        RoomCapacity | GlobalCapacity => ("too many messages were waiting", "please ask again in a few minutes"),
        SenderMismatch | UnknownDevice => {
            ("they did not come from a current device of their sender", "please ask again from a signed-in device")
        }
        Replay => ("they were copies of earlier messages", "please ask again in a new message"),
        TooOld | EventGone => ("they were too old or no longer available", "please ask again"),
        UnsupportedEncryption | Undecryptable | NoSidecar | Opened | Redacted | NoGhostInRoom => {
            ("they could not be decrypted", "please ask again, from another client if this goes on")
        }
    };
    format!("Some encrypted messages here went unread, because {condition}. If one was for an agent, {remedy}.")
}
