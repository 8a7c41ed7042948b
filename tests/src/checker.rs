//! Judges a run by what the rooms, the agent's log and the audit stream show. It knows nothing of Sotto's insides.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use crate::{person::Heard, reused_indexes};

const ROLLBACK_REASONS: [&str; 4] = ["restored", "before_restore", "restored_key", "key_never_arrived"];

/// A mention whose prompt ends with `-TAG`, and whose answer is `said-TAG.`.
#[derive(Clone)]
pub struct Asked {
    pub event: String,
    pub tag: String,
    pub room: String,
    pub sender: String,
    pub ghost: String,
}

#[derive(Clone, Default)]
pub struct Evidence {
    /// Each conversation's in the order of sending.
    pub asked: Vec<Asked>,
    /// Everything that the ghosts said: as stored, and as read.
    pub said: Vec<(Value, Heard)>,
    /// A line `call PROMPT` for each run.
    pub agent_log: String,
    pub audit: String,
    /// Wherever a prompt or an answer can still be read.
    pub leaks: Vec<String>,
    /// Whether a database was put back, so that a mention may be given up for one of the `ROLLBACK_REASONS`.
    pub had_rollbacks: bool,
}

#[derive(Default)]
pub struct Verdict {
    pub answered: usize,
    pub unknown: usize,
    pub rolled_back: usize,
    pub ordered_pairs: usize,
    pub broken: Vec<String>,
}

enum Outcome {
    Answered,
    /// Its asker was told so.
    Unknown,
    RolledBack,
}

impl Evidence {
    /// The mentions that have no audit record yet.
    pub fn open(&self) -> usize {
        self.asked.iter().filter(|asked| !self.audit.contains(&asked.event)).count()
    }

    /// `arrived_first` says whether Sotto had the first mention, and its key, no later than the second.
    pub fn judge(&self, arrived_first: impl Fn(&Asked, &Asked) -> bool) -> Verdict {
        let mut verdict = Verdict::default();
        let mut runs: HashMap<&str, Vec<usize>> = HashMap::new();
        for (place, line) in self.agent_log.lines().filter(|line| line.starts_with("call ")).enumerate() {
            runs.entry(line.rsplit('-').next().unwrap()).or_default().push(place);
        }
        let records: Vec<Value> = self.audit.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        for (place, asked) in self.asked.iter().enumerate() {
            let ran = runs.get(&*asked.tag).map_or(&[][..], Vec::as_slice);
            match self.outcome(asked, &records, ran.len()) {
                Ok(Outcome::Answered) => verdict.answered += 1,
                Ok(Outcome::Unknown) => verdict.unknown += 1,
                Ok(Outcome::RolledBack) => verdict.rolled_back += 1,
                Err(problem) => verdict.broken.push(format!("{} ({}): {problem}", asked.tag, asked.event)),
            }
            let is_along = |other: &&Asked| {
                (&other.room, &other.sender, &other.ghost) == (&asked.room, &asked.sender, &asked.ghost)
            };
            for earlier in self.asked[..place].iter().filter(is_along).filter(|earlier| arrived_first(earlier, asked)) {
                if let (Some(first), Some(second)) = (runs.get(&*earlier.tag), ran.first()) {
                    verdict.ordered_pairs += 1;
                    verdict.broken.extend(
                        (first[0] > *second).then(|| format!("{} ran out of order, before {}", asked.tag, earlier.tag)),
                    );
                }
            }
        }
        let (sealed, clear): (Vec<_>, Vec<_>) =
            self.said.iter().partition(|(stored, _)| stored["type"] == "m.room.encrypted");
        let unreadable = sealed.iter().filter(|(_, heard)| heard.event["type"] == "m.room.encrypted");
        let reused = reused_indexes(sealed.iter().map(|(stored, _)| stored["content"].clone()));
        verdict.broken.extend(clear.iter().map(|(_, heard)| format!("{} went out in the clear", heard.id())));
        verdict.broken.extend(unreadable.map(|(_, heard)| format!("{} is unreadable", heard.id())));
        verdict.broken.extend(reused.iter().map(|(session, index)| format!("index {index} of {session} was reused")));
        verdict.broken.extend(self.leaks.iter().map(|place| format!("content is left in {place}")));
        verdict
    }

    fn outcome(&self, asked: &Asked, records: &[Value], runs: usize) -> Result<Outcome, String> {
        // A crash may repeat a record.
        let records = records.iter().filter(|record| record["matrix_event_id"] == *asked.event);
        let outcomes = BTreeSet::from_iter(
            records.map(|record| [&record["outcome"], &record["terminal_reason"]].map(|field| field.as_str().unwrap())),
        );
        let said = || self.said.iter().map(|(_, heard)| heard);
        let replies =
            BTreeSet::from_iter(said().filter(|heard| heard.replies_to() == Some(&asked.event)).map(Heard::id));
        let answer = format!("said-{}.", asked.tag);
        let answers = said().filter(|heard| heard.text() == answer).count();
        let warnings = said()
            .filter(|heard| replies.contains(heard.original_id()) && heard.text().contains("may have received"))
            .count();
        match (&Vec::from_iter(outcomes)[..], runs, answers, warnings) {
            (_, 2.., ..) => Err(format!("the agent ran {runs} times")),
            (_, _, 2.., _) => Err(format!("it was answered {answers} times")),
            ([], ..) => Err("it was lost".into()),
            ([["ok", _]], 1, 1, 0) => Ok(Outcome::Answered),
            ([["ambiguous", _]], _, 0, 1) => Ok(Outcome::Unknown),
            (outcomes, ..) if self.had_rollbacks && outcomes.iter().any(|[_, why]| ROLLBACK_REASONS.contains(why)) => {
                Ok(Outcome::RolledBack)
            }
            (outcomes, ..) => {
                Err(format!("it ended as {outcomes:?}, with {runs} runs, {answers} answers and {warnings} warnings"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use matrix_sdk_crypto::vodozemac::megolm::{GroupSession, SessionConfig};
    use serde_json::json;

    use super::*;

    fn clean() -> Evidence {
        let (mut evidence, mut session) = (Evidence::default(), GroupSession::new(SessionConfig::version_1()));
        for tag in ["a", "b"] {
            let (event, same) = (format!("${tag}"), String::new);
            let content = json!({ "session_id": "s", "ciphertext": session.encrypt(tag).to_base64() });
            let read = json!({ "event_id": format!("$re{tag}"), "type": "m.room.message", "content": { "body": format!("said-{tag}.") } });
            evidence.said.push((
                json!({ "type": "m.room.encrypted", "content": content }),
                Heard { room: same(), event: read, was_encrypted: true },
            ));
            evidence.agent_log += format!("call /say-{tag}\n").as_str();
            let record = json!({ "matrix_event_id": event, "outcome": "ok", "terminal_reason": "answered" });
            evidence.audit += format!("{record}\n").as_str();
            evidence.asked.push(Asked { event, tag: tag.into(), room: same(), sender: same(), ghost: same() });
        }
        evidence
    }

    #[test]
    fn each_broken_promise_is_found() {
        assert_eq!(clean().judge(|_, _| true).broken, [""; 0]);
        type Spoil = fn(&mut Evidence);
        let spoiled: [(&str, Spoil); 10] = [
            ("was lost", |evidence| evidence.audit.clear()),
            ("ran 2 times", |evidence| evidence.agent_log += "call /say-a"),
            ("answered 2 times", |evidence| evidence.said.push(evidence.said[0].clone())),
            ("0 answers", |evidence| evidence.said.truncate(1)),
            ("\"ambiguous\"", |evidence| evidence.audit += evidence.audit.replace("ok", "ambiguous").as_str()),
            ("out of order", |evidence| evidence.asked.reverse()),
            ("in the clear", |evidence| evidence.said[0].0["type"] = "m.room.message".into()),
            ("unreadable", |evidence| evidence.said[0].1.event["type"] = "m.room.encrypted".into()),
            ("was reused", |evidence| evidence.said[1].0["content"] = clean().said[0].0["content"].take()),
            ("content is left", |evidence| evidence.leaks.push("a log".into())),
        ];
        for (finding, spoil) in spoiled {
            let mut evidence = clean();
            spoil(&mut evidence);
            assert!(evidence.judge(|_, _| true).broken.concat().contains(finding), "{finding}");
        }
    }
}
