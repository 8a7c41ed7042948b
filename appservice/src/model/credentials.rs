//! Finds well-known kinds of credential in what an agent says, and masks them. It is a safety net, not a filter.

use std::{ops::Range, sync::LazyLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::answer::{Part, Task};

pub const MASK: &str = "(credential masked)";
/// A random token changes between capitals, small letters and digits far more often than a long name does.
const FEWEST_CHANGES: usize = 5;
/// Enough of what follows a key's first line to tell a key from a sentence about one.
const KEY_PROBE_BYTES: usize = 96;

#[derive(Clone, Copy)]
enum Shape {
    /// At least this many letters, digits, dashes and underscores follow.
    Token(usize),
    /// The same, but with two dots or more among them.
    Dotted(usize),
    AwsKeyId,
    /// The start is a label, and forty characters of base64 follow it.
    AwsSecret,
    PrivateKey,
}

/// How each kind starts.
const KINDS: [(&[&str], Shape); 12] = [
    (&["AKIA", "ASIA"], Shape::AwsKeyId),
    (&["aws_secret_access_key", "AWS_SECRET_ACCESS_KEY", "SecretAccessKey"], Shape::AwsSecret),
    // GitHub, GitLab
    (&["ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-"], Shape::Token(20)),
    // Slack
    (&["xoxb-", "xoxp-", "xoxa-", "xoxr-", "xoxs-", "xapp-"], Shape::Token(20)),
    // Stripe
    (&["sk_live_", "rk_live_"], Shape::Token(20)),
    // OpenAI, Anthropic, Hugging Face
    (&["sk-", "hf_"], Shape::Token(32)),
    // Google
    (&["AIza", "ya29.", "ya29.c."], Shape::Token(35)),
    // npm, PyPI
    (&["npm_", "pypi-AgE"], Shape::Token(36)),
    // Synapse
    (&["syt_", "syr_"], Shape::Token(30)),
    // The Matrix Authentication Service
    (&["mct_", "mat_"], Shape::Token(36)),
    // A JSON Web Token
    (&["eyJ"], Shape::Dotted(40)),
    (&["-----BEGIN "], Shape::PrivateKey),
];

/// Each start, also as Markdown escapes it.
static STARTS: LazyLock<Option<(AhoCorasick, Vec<Shape>)>> = LazyLock::new(|| {
    let starts = KINDS.iter().flat_map(|(starts, shape)| starts.iter().map(move |start| (start, *shape)));
    let (starts, shapes): (Vec<_>, _) =
        starts.flat_map(|(start, shape)| [(start.to_string(), shape), (start.replace('_', r"\_"), shape)]).unzip();
    Some((
        AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(starts)
            .ok()?,
        shapes,
    ))
});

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
    // Only ASCII is taken out, or all to the end, so text stays text.
    let replace = |text: &mut String, is_whole| {
        masked(text.as_bytes(), is_whole).map(|masked| *text = String::from_utf8_lossy(&masked).into()).is_some()
    };
    match part {
        Part::Text(text) => replace(&mut text.0, is_whole),
        Part::Data(json) => replace(&mut json.0, true),
        Part::Link { url, name } => {
            replace(&mut url.0, true) | name.as_mut().is_some_and(|name| replace(&mut name.0, true))
        }
        Part::File(file) => {
            // An image or a document would be broken by a change of its length.
            let is_text = infer::get(&file.bytes.0).is_none_or(|kind| kind.matcher_type() == infer::MatcherType::Text);
            let contents = is_text.then(|| masked(&file.bytes.0, true)).flatten();
            contents.map(|contents| file.bytes.0 = contents).is_some() | replace(&mut file.name.0, true)
        }
    }
}

/// `None` if there is nothing to mask.
fn masked(text: &[u8], is_whole: bool) -> Option<Vec<u8>> {
    let (finder, shapes) = STARTS.as_ref()?;
    let (mut result, mut copied, mut looked_at) = (Vec::new(), 0, 0);
    while let Some(start) = finder.find(aho_corasick::Input::new(text).range(looked_at..)) {
        let (is_credential, extent) = examine(text, start.range(), shapes[start.pattern()], is_whole);
        if is_credential {
            result.extend([&text[copied..extent.start], MASK.as_bytes()].concat());
            copied = extent.end;
        }
        looked_at = extent.end;
    }
    (copied > 0).then(|| [&result, &text[copied..]].concat())
}

/// Whether a credential follows `start`, and what to mask or else pass over.
fn examine(text: &[u8], start: Range<usize>, shape: Shape, is_whole: bool) -> (bool, Range<usize>) {
    let run = |from: usize, also: &[u8]| {
        {
            let belongs = |place: &usize| match text[*place..] {
                // Markdown's escape, where JSON's `\n` ends a word.
                [b'\\', next, ..] => also.contains(&next),
                [byte, ..] => byte.is_ascii_alphanumeric() || also.contains(&byte) || byte == b'\\',
                [] => false,
            };
            from + (from..text.len()).take_while(belongs).count()
        }
    };
    let may_go_on = |end: usize| !is_whole && end == text.len();
    match shape {
        // The shortest starts are also parts of words, as in "task-" and "format_".
        Shape::Token(_) if matches!(&text[start.clone()], b"sk-" | b"mat_") && ends_in_a_word(&text[..start.start]) => {
            (false, start)
        }
        Shape::Token(fewest) | Shape::Dotted(fewest) => {
            let is_dotted = matches!(shape, Shape::Dotted(_));
            let end = run(start.end, if is_dotted { b"_-." } else { b"_-" });
            let body = &text[start.end..end];
            let body = &body[..body.iter().rposition(|byte| !br".\".contains(byte)).map_or(0, |last| last + 1)];
            let classes = body
                .iter()
                .filter(|byte| byte.is_ascii_alphanumeric())
                .map(|byte| (byte.is_ascii_digit(), byte.is_ascii_uppercase()));
            let changes = classes.clone().zip(classes.skip(1)).filter(|(one, next)| one != next).count();
            let has_dots = !is_dotted || body.iter().filter(|byte| **byte == b'.').count() >= 2;
            (
                may_go_on(end) || body.len() >= fewest && changes >= FEWEST_CHANGES && has_dots,
                start.start..start.end + body.len(),
            )
        }
        Shape::AwsKeyId => {
            let end = run(start.end, b"");
            let is_id = end - start.end == 16 && !text[start.end..end].iter().any(u8::is_ascii_lowercase);
            (is_id || may_go_on(end), start.start..end)
        }
        Shape::AwsSecret => {
            let secret = start.end + text[start.end..].iter().take_while(|byte| br#" =:"'`*\"#.contains(byte)).count();
            let end = run(secret, b"+/");
            (end - secret == 40 || end > secret && may_go_on(end), secret..end)
        }
        Shape::PrivateKey => {
            let probe = String::from_utf8_lossy(&text[start.end..text.len().min(start.end + KEY_PROBE_BYTES)]);
            let Some((_, body)) = probe.split_once("-----").filter(|(label, _)| label.contains("PRIVATE KEY")) else {
                return (false, start);
            };
            let body = body.replace(r"\r", "").replace(r"\n", "");
            let encoded = body
                .trim_start()
                .bytes()
                .take_while(|byte| byte.is_ascii_alphanumeric() || b"+/".contains(byte))
                .count();
            let is_cut_short = !is_whole && text.len() < start.end + KEY_PROBE_BYTES;
            if encoded < 24
                && !is_cut_short
                && !["Proc-Type:", "Version:", "Comment:"].iter().any(|header| body.contains(header))
            {
                return (false, start);
            }
            let after = |from: usize, mark: &[u8]| {
                Some(from + text[from..].windows(mark.len()).position(|window| window == mark)? + mark.len())
            };
            (
                true,
                start.start..after(start.end, b"-----END ").and_then(|end| after(end, b"-----")).unwrap_or(text.len()),
            )
        }
    }
}

/// The letter of an escape, as in `\n`, `%3D` or a terminal's colour, is no word.
fn ends_in_a_word(before: &[u8]) -> bool {
    match before {
        [.., b'\\', _] | [.., b'%', _, _] | [.., b'0'..=b'9', b'm'] => false,
        _ => before.last().is_some_and(u8::is_ascii_alphabetic),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(text: &str, is_whole: bool) -> String {
        masked(text.as_bytes(), is_whole).map_or(text.into(), |masked| String::from_utf8(masked).unwrap())
    }

    /// Each with what is left of it.
    fn samples() -> Vec<(String, String)> {
        let body = "Ab1".repeat(14);
        let sample = |start: &str, shape| match shape {
            Shape::Token(_) => (format!("{start}{body}"), MASK.into()),
            Shape::Dotted(_) => (format!("{start}{body}.{body}.{body}"), MASK.into()),
            Shape::AwsKeyId => (format!("{start}{}", body[..16].to_uppercase()), MASK.into()),
            Shape::AwsSecret => (format!("{start} = {}/", &body[..39]), format!("{start} = {MASK}")),
            Shape::PrivateKey => {
                (format!("{start}RSA PRIVATE KEY-----\r\n{body}\n{body}\n-----END RSA PRIVATE KEY-----"), MASK.into())
            }
        };
        let samples = KINDS.iter().flat_map(|(starts, shape)| starts.iter().map(|start| sample(start, *shape)));
        samples.chain([(format!(r"ghp\_{body}\_{body}"), MASK.into())]).collect()
    }

    #[test]
    fn each_kind_is_masked_wherever_it_stands_and_the_rest_is_kept() {
        for (secret, left) in samples() {
            for (before, after) in [
                ("", ""),
                ("é: `", "`é"),
                ("KEY=", ". Next"),
                ("https://x/?t%3D", "&u"),
                (r#""a\t"#, r#"\""#),
                (r"sk-learn\n", r"\nword"),
                ("\x1b[32m", " "),
            ] {
                assert_eq!(mask(&format!("{before}{secret}{after}"), true), format!("{before}{left}{after}"));
            }
        }
    }

    #[test]
    fn no_draft_shows_any_of_a_credential_that_is_still_being_streamed() {
        for (secret, _) in samples() {
            for cut in 0..=secret.len() {
                assert!(
                    !mask(&format!("It is {}", &secret[..cut]), false).to_uppercase().contains("AB1"),
                    "{secret} at {cut}"
                );
            }
        }
    }

    #[test]
    fn ordinary_words_are_left_alone() {
        for text in [
            "ASIA_PACIFIC_SOUTHEAST_1 and sk-learn, task-Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1",
            "$npm_package_devDependencies_typescript_eslint https://x/sk-hynix-q3-2025-earnings-call-20251029",
            "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9eyJhbGciOiJIUzI1NiJ9 is only base64; set aws_secret_access_key = yours",
            "-----BEGIN CERTIFICATE-----\nAb1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1\n-----END CERTIFICATE-----",
            "It starts with `-----BEGIN PRIVATE KEY-----`. Next, do this.",
        ] {
            assert_eq!(mask(text, true), text);
        }
    }
}
