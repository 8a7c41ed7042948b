//! Decides which of a room's earlier messages an agent is shown: no more than the asker could have pasted, and none
//! whose author has opted out.

use std::collections::HashMap;

use serde_json::Value;
use sotto_common::namespace::Namespace;

use crate::model::{
    EventId, Private, Timestamp, UserId, catalogue,
    command::Command,
    event::Body,
    history::{Consent, HistoryPolicy, Tally},
    job::{LastTurn, Mention},
    message::Said,
    outgoing::FROM_AGENT_KEY,
    posted::Posted,
};

pub enum Span {
    /// This many of the latest messages.
    Recap(usize),
    /// All since then. The agent knows what it has answered to that turn.
    Since(LastTurn),
}

pub struct Scope<'a> {
    pub prompt: &'a Mention,
    pub span: Span,
    /// The later of the asker's join and the room's promise. `None` if nothing may be shown.
    pub readable_from: Option<Timestamp>,
    pub consent: &'a Consent,
    pub bounds: HistoryPolicy,
    pub ghosts: &'a Namespace,
}

/// What an agent is shown of the room.
pub struct Excerpt {
    pub text: Option<Private<String>>,
    pub tally: Tally,
    pub oldest: Option<Timestamp>,
}

/// It is fed the room's events, newest first.
pub struct Gathering<'a> {
    scope: Scope<'a>,
    /// Each sender's latest edit of an event that has yet to come.
    edits: HashMap<(EventId, UserId), Posted>,
    shown: Vec<(Timestamp, String)>,
    bytes: usize,
    left_out: usize,
    /// Those of them that are too old, or do not fit. They end the search as shown ones do, or it would read it all.
    out_of_reach: usize,
    has_passed_its_start: bool,
}

impl<'a> Gathering<'a> {
    pub fn new(scope: Scope<'a>) -> Self {
        let (edits, shown) = Default::default();
        Self { scope, edits, shown, bytes: 0, left_out: 0, out_of_reach: 0, has_passed_its_start: false }
    }

    /// How many more messages it can take.
    pub fn wanted(&self) -> usize {
        let most = self.scope.bounds.max_messages as usize;
        let asked_for = if let Span::Recap(count) = self.scope.span { count.min(most) } else { most };
        asked_for.saturating_sub(self.shown.len() + self.out_of_reach)
    }

    pub fn wants_another_page(&self) -> bool {
        self.wanted() > 0 && !self.has_passed_its_start
    }

    /// The messages of the page that lie in the span, as last edited. Each must be opened and then [`Self::take`]n.
    pub fn sift(&mut self, page: Vec<Posted>) -> Vec<Posted> {
        let Mention { matrix_event_id: prompt, thread_root: thread, ghost_mxid: ghost, .. } = self.scope.prompt;
        let last_turn = if let Span::Since(last_turn) = &self.scope.span { Some(last_turn) } else { None };
        let is_known = |posted: &Posted| {
            last_turn.is_some_and(|turn| {
                let is_its_answer = posted.sender == *ghost && posted.relation.replies_to == turn.prompt;
                posted.sent_at <= turn.at || turn.prompt.is_some() && is_its_answer
            })
        };
        self.has_passed_its_start |= last_turn.zip(page.last()).is_some_and(|(turn, last)| last.sent_at <= turn.at);
        let mut messages = Vec::new();
        for posted in page {
            if let Some(original) = posted.relation.replaces.clone() {
                self.edits.entry((original, posted.sender.clone())).or_insert(posted);
                continue;
            }
            let edit = self.edits.remove(&(posted.id.clone(), posted.sender.clone()));
            let is_in_place = posted.relation.thread == *thread || Some(&posted.id) == thread.as_ref();
            let is_earlier = posted.sent_at <= self.scope.prompt.origin_server_ts && posted.id != *prompt;
            if is_in_place && is_earlier && !is_known(&posted) {
                messages.push(posted.with_last_edit(Vec::from_iter(edit)));
            }
        }
        messages
    }

    /// `content` is `None` if the message could not be opened, or nothing vouches for it.
    pub fn take(&mut self, posted: &Posted, content: Option<Private<Value>>) {
        let is_ghost = self.scope.ghosts.contains(&posted.sender);
        let said = match content {
            _ if self.wanted() == 0 => return,
            Some(Private(content)) if !is_conversation(&content, is_ghost) => return,
            content => content.and_then(|content| Said::read(&content.0)),
        };
        let is_too_old = self.scope.readable_from.is_none_or(|from| posted.sent_at < from);
        let said = said.filter(|_| !is_too_old && !self.scope.consent.is_withdrawn(&posted.sender));
        let quoted = said.map(|said| posted.as_quoted(&said));
        self.bytes += quoted.as_ref().map_or(0, String::len);
        let is_full = self.bytes > self.scope.bounds.max_bytes as usize;
        self.out_of_reach += usize::from(is_too_old || is_full);
        match quoted.filter(|_| !is_full) {
            Some(quoted) => self.shown.push((posted.sent_at, quoted)),
            None => self.left_out += 1,
        }
    }

    pub fn finish(self) -> Excerpt {
        let is_recap = matches!(self.scope.span, Span::Recap(_));
        let oldest_first = self.shown.iter().rev().map(|(_, quoted)| &**quoted);
        let text = match self.shown.is_empty() {
            true => is_recap.then(|| catalogue::NO_HISTORY.into()),
            false => Some(Vec::from_iter([catalogue::HISTORY_LABEL].into_iter().chain(oldest_first)).join("\n\n")),
        };
        Excerpt {
            text: text.map(Private),
            tally: Tally { shown: self.shown.len() as i64, left_out: is_recap.then_some(self.left_out as i64) },
            oldest: self.shown.iter().map(|(sent_at, _)| *sent_at).min(),
        }
    }
}

/// Commands, placeholders, Sotto's own words and what is no message are not, and nobody misses them.
fn is_conversation(content: &Value, is_ghost: bool) -> bool {
    let command = || match Body::read("m.room.message", content) {
        Body::Message(message) => Command::of(&message, |_| true),
        _ => None,
    };
    match is_ghost {
        true => content[FROM_AGENT_KEY] == true,
        false => content["msgtype"].is_string() && matches!(command(), None | Some((Command::Ask { .. }, _))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        model::posted::Form,
        policy::fixtures::{A, ASKER, ROOM, id, origin, rules},
    };

    /// `room` is oldest first. The time of each message is its place, and its ID is `$` and that.
    fn gather(room: &[(&str, Value)], span: Span, readable_from: i64, max_bytes: u32) -> (String, Tally) {
        let posted = room.iter().enumerate().rev().filter_map(|(place, (sender, content))| {
            Posted::read(json!({
                "type": "m.room.message", "event_id": format!("${place}"), "room_id": ROOM, "sender": sender,
                "origin_server_ts": place, "content": content,
            }))
        });
        let (prompt, consent, rules) = (&origin(ASKER).mention(&id(A), None), &Consent::default(), rules());
        let (readable_from, bounds) =
            (Some(Timestamp(readable_from)), HistoryPolicy { max_bytes, ..Default::default() });
        let mut gathering =
            Gathering::new(Scope { prompt, span, readable_from, consent, bounds, ghosts: &rules.namespace });
        for posted in gathering.sift(posted.collect()) {
            let Form::Clear(content) = posted.form.clone() else { unreachable!() };
            gathering.take(&posted, Some(posted.shown_content(content)));
        }
        let Excerpt { text, tally, .. } = gathering.finish();
        (String::from_iter(text.unwrap_or_default().0.lines().filter_map(|line| line.strip_prefix("> "))), tally)
    }

    #[test]
    fn the_conversation_is_shown_within_its_span_and_its_bounds() {
        let text = |body: &str| json!({ "msgtype": "m.text", "body": body });
        let with = |mut content: Value, key: &str, value: Value| (content[key] = value, content).1;
        let edit = |of: &str, new: Value| {
            with(
                with(text("*"), "m.new_content", new),
                "m.relates_to",
                json!({ "rel_type": "m.replace", "event_id": of }),
            )
        };
        let room = [
            (ASKER, text("a")),
            (ASKER, text("!ask a b")),
            (A, with(text("Working"), "m.relates_to", json!({ "m.in_reply_to": { "event_id": "$1" } }))),
            (A, edit("$2", with(text("c"), FROM_AGENT_KEY, true.into()))),
            (A, text("Working")),
            (ASKER, text("!help")),
            (ASKER, with(text("aside"), "m.relates_to", json!({ "rel_type": "m.thread", "event_id": "$0" }))),
            ("@bot:x", json!({ "msgtype": "m.notice", "body": "d" })),
            (ASKER, edit("$7", text("forged"))),
            (ASKER, json!({})),
        ];
        let since = LastTurn { prompt: Some(id("$1")), at: Timestamp(1) };
        for (span, readable_from, max_bytes, expected, shown, left_out) in [
            (Span::Recap(50), 0, 999, "a!ask a bcd", 4, Some(0)),
            (Span::Recap(2), 0, 999, "cd", 2, Some(0)),
            (Span::Recap(50), 2, 999, "cd", 2, Some(2)),
            (Span::Recap(50), 0, 50, "d", 1, Some(3)),
            (Span::Since(since), 0, 999, "d", 1, None),
        ] {
            assert_eq!(gather(&room, span, readable_from, max_bytes), (expected.into(), Tally { shown, left_out }));
        }
    }
}
