//! Finds well-known kinds of credential in what an agent says, and masks them. It is a safety net, not a filter.

use super::answer::{Part, Task};

pub const MASK: &str = "(credential masked)";
const KEY_BEGINS: &str = "-----BEGIN ";
const KEY_LABEL_ENDS: &str = "PRIVATE KEY";
const LONGEST_KEY_LABEL: usize = 32;

/// How each kind of token starts, and the fewest characters that follow.
const TOKENS: [(&[&str], usize); 9] = [
    // AWS
    (&["AKIA", "ASIA"], 16),
    // GitHub, GitLab
    (&["ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-"], 20),
    // Slack
    (&["xoxb-", "xoxp-", "xoxa-", "xoxr-", "xoxs-", "xapp-"], 20),
    // Stripe
    (&["sk_live_", "rk_live_"], 20),
    // OpenAI, Anthropic, Hugging Face
    (&["sk-", "hf_"], 32),
    // Google
    (&["AIza", "ya29."], 35),
    // npm, PyPI
    (&["npm_", "pypi-AgE"], 36),
    // Synapse, the Matrix Authentication Service
    (&["syt_", "syr_", "mct_", "mat_"], 30),
    // A JSON Web Token
    (&["eyJ"], 40),
];

impl Task {
    /// Returns whether anything was masked. In an unfinished task, so is what may be the start of a credential.
    pub fn mask_credentials(&mut self, is_finished: bool) -> bool {
        let mut was_masked = false;
        for artifact in &mut self.artifacts {
            // A credential can lie across two chunks.
            artifact.parts.dedup_by(|next, text| match (text, next) {
                (Part::Text(text), Part::Text(next)) => {
                    text.0.push_str(&next.0);
                    true
                }
                _ => false,
            });
        }
        for part in self.artifacts.iter_mut().flat_map(|artifact| &mut artifact.parts) {
            was_masked |= mask_part(part, is_finished);
        }
        self.status.message.iter_mut().fold(was_masked, |was_masked, part| mask_part(part, true) | was_masked)
    }
}

fn mask_part(part: &mut Part, is_whole: bool) -> bool {
    let replace = |text: &mut String, is_whole| masked(text, is_whole).map(|masked| *text = masked).is_some();
    match part {
        Part::Text(text) => replace(&mut text.0, is_whole),
        Part::Data(json) => replace(&mut json.0, true),
        Part::Link { url, name } => {
            replace(&mut url.0, true) | name.as_mut().is_some_and(|name| replace(&mut name.0, true))
        }
        Part::File(file) => {
            let contents = std::str::from_utf8(&file.bytes.0).ok().and_then(|text| masked(text, true));
            contents.map(|contents| file.bytes.0 = contents.into()).is_some() | replace(&mut file.name.0, true)
        }
    }
}

/// `None` if there is nothing to mask.
fn masked(text: &str, is_whole: bool) -> Option<String> {
    let (mut result, mut copied, mut place, bytes) = (String::new(), 0, 0, text.as_bytes());
    while place < bytes.len() {
        // After `\n` in JSON, a word begins too.
        let begins_word = place == 0 || !bytes[place - 1].is_ascii_alphanumeric() || bytes[..place].ends_with(b"\\n");
        let rest = if begins_word && bytes[place].is_ascii_graphic() { &text[place..] } else { "" };
        match private_key(rest).or_else(|| token(rest, is_whole)) {
            Some(Ok(length)) => {
                result.extend([&text[copied..place], MASK]);
                (copied, place) = (place + length, place + length);
            }
            Some(Err(length)) => place += length,
            None => place += 1,
        }
    }
    (copied > 0).then(|| result + &text[copied..])
}

/// The length of the PEM block that `text` starts with. One with no end runs to the end of the text.
fn private_key(text: &str) -> Option<Result<usize, usize>> {
    let label = text.strip_prefix(KEY_BEGINS)?;
    label[..label.floor_char_boundary(LONGEST_KEY_LABEL)].split('-').next()?.contains(KEY_LABEL_ENDS).then_some(())?;
    let end = text.find("-----END ").and_then(|end| Some(end + 9 + text[end + 9..].find("-----")? + 5));
    Some(Ok(end.unwrap_or(text.len())))
}

/// The length of the token that `text` starts with, or as an error that of a word which only starts like one.
fn token(text: &str, is_whole: bool) -> Option<Result<usize, usize>> {
    let first = text.bytes().next()?;
    let mut starts = TOKENS.iter().flat_map(|(starts, fewest)| starts.iter().map(|start| (*start, *fewest)));
    let (start, fewest) = starts.find(|(start, _)| start.as_bytes()[0] == first && text.starts_with(start))?;
    let is_dotted = matches!(start, "eyJ" | "ya29." | "glpat-");
    let body = &text[start.len()..];
    let length = body
        .bytes()
        .take_while(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte) || is_dotted && *byte == b'.')
        .count();
    let may_go_on = !is_whole && length == body.len();
    let body = body[..length].trim_end_matches('.');
    // A long identifier, like `npm_config_…` or `sk-learn-…`, has neither a capital nor many digits.
    let looks_random =
        body.contains(|c: char| c.is_ascii_uppercase()) || body.bytes().filter(u8::is_ascii_digit).count() > 7;
    let is_token = body.len() >= fewest && looks_random && (start != "eyJ" || body.matches('.').count() >= 2);
    Some(if is_token || may_go_on { Ok(start.len() + body.len()) } else { Err(start.len() + body.len()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> Vec<String> {
        let body = "Ab1".repeat(14);
        let tokens = TOKENS.iter().flat_map(|(starts, _)| *starts).map(|start| match *start {
            "eyJ" => format!("eyJ{body}.eyJ{body}.{body}"),
            start => format!("{start}{body}"),
        });
        let keys = ["", "RSA ", "OPENSSH "]
            .map(|kind| format!("{KEY_BEGINS}{kind}PRIVATE KEY-----\n{body}\n-----END {kind}PRIVATE KEY-----"));
        tokens.chain(keys).collect()
    }

    #[test]
    fn each_kind_is_masked_wherever_it_stands_and_the_rest_is_kept() {
        for secret in samples() {
            for (before, after) in
                [("", ""), ("é: `", "`é"), ("KEY=", ". Next"), ("https://x/?t=", "&u"), ("\"a\\n", "\"")]
            {
                assert_eq!(
                    masked(&format!("{before}{secret}{after}"), true),
                    Some(format!("{before}{MASK}{after}")),
                    "{secret}"
                );
            }
        }
    }

    #[test]
    fn no_draft_shows_any_of_a_credential_that_is_still_being_streamed() {
        for secret in samples() {
            for cut in 0..=secret.len() {
                let draft = format!("It is {}", &secret[..cut]);
                assert!(!masked(&draft, false).unwrap_or(draft).contains("Ab1"), "{secret} at {cut}");
            }
        }
    }

    #[test]
    fn ordinary_words_are_left_alone() {
        for text in [
            "ASIA and sk-learn, task-Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1",
            "npm_config_registry_for_all_of_the_private_packages hf_hub_download",
            "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9eyJhbGciOiJIUzI1NiJ9 is only base64",
            "-----BEGIN CERTIFICATE-----\nPRIVATE KEY\n-----END CERTIFICATE-----",
        ] {
            assert_eq!(masked(text, true), None);
        }
    }
}
