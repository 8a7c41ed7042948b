//! Finds well-known kinds of credential in what an agent says, and masks them. It is a safety net, not a filter.

use std::{ops::Range, sync::LazyLock};

use regex::bytes::{Regex, RegexBuilder};

pub const MASK: &str = "(credential masked)";
/// A random token changes between capitals, small letters and digits far more often than a placeholder does.
const FEWEST_CHANGES: usize = 5;
const AWS_SECRET_BYTES: usize = 40;
/// How far from the end of a text an unfinished credential can start. Above the largest private key.
const LONGEST_CREDENTIAL_BYTES: usize = 16 << 10;

/// How each kind of token starts, and the rest of it. `[\w-]` also takes Markdown's `\_`.
const TOKENS: [(&str, &str); 17] = [
    // AWS access key IDs. ASIA is also a word, so it is held to the real alphabet.
    ("AKIA", "[A-Z0-9]{16}"),
    ("ASIA", "[A-Z2-7]{16}"),
    // GitHub, GitLab
    ("gh[pousr]_", "[A-Za-z0-9]{36,}"),
    ("github_pat_", "[A-Za-z0-9]{22}_[A-Za-z0-9]{59,}"),
    ("glpat-", r"[\w-]{20,}(?:\.[0-9a-z]{2}\.[0-9a-z]{9})?"),
    // Slack
    ("xox[abprs]-", "[0-9]+-[A-Za-z0-9-]{20,}"),
    ("xapp-", "[0-9]-[A-Z0-9]+-[0-9]+-[A-Za-z0-9]{20,}"),
    // Stripe
    ("[rs]k_live_", "[A-Za-z0-9]{24,}"),
    // OpenAI, Anthropic and their like
    ("sk-", r"(?:(?:proj|svcacct|admin|or-v1|ant-[a-z]+[0-9]{2})-[\w-]{40,}|[A-Za-z0-9]{32,})"),
    // Hugging Face
    ("hf_", "[A-Za-z0-9]{34,40}"),
    // Google
    ("AIza", r"[\w-]{35}"),
    (r"ya29\.", r"(?:c\.)?[\w-]{50,}"),
    // npm, PyPI
    ("npm_", "[A-Za-z0-9]{36}"),
    ("pypi-AgE", r"[\w-]{50,}"),
    // Synapse, and the Matrix Authentication Service
    ("sy[rt]_", "[A-Za-z0-9+/]+_[A-Za-z]{20}_[A-Za-z0-9]{6}"),
    ("m[ac][rt]_", "[A-Za-z0-9]{30}_[A-Za-z0-9]{6}"),
    // A JSON Web Token
    ("eyJ", r"[\w-]{7,}\.eyJ[\w-]{7,}\.[\w-]{16,}"),
];

/// An AWS secret key has no start of its own, only a label.
const AWS_LABEL: &str = r#"(?:aws_secret_access_key|AWS_SECRET_ACCESS_KEY|SecretAccessKey)[ =:"'`*\\]{1,12}"#;
const KEY_BEGIN: &str = "-----BEGIN [A-Z ]{0,12}PRIVATE KEY(?: BLOCK)?-----";
const KEY_END: &str = "-----END [A-Z ]{0,12}PRIVATE KEY(?: BLOCK)?-----";
/// Between the lines of a key, which may be indented, quoted, or in a JSON string.
const KEY_BREAK: &str = r#"(?:[\s>"]|\\[rn])"#;
const KEY_HEADER: &str = r"(?:Proc-Type|DEK-Info|Version|Comment): [^\r\n\\]{1,100}";
const BASE64: &str = "[A-Za-z0-9+/=]";

static WHOLE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let tokens = TOKENS.map(|(start, rest)| format!("{start}{rest}")).join("|");
    let lines = format!("(?:{KEY_BREAK}+{KEY_HEADER})*{KEY_BREAK}*{BASE64}{{40,}}(?:{KEY_BREAK}+{BASE64}{{16,}})*");
    let end = format!("(?:{KEY_BREAK}+{BASE64}+){{0,2}}{KEY_BREAK}*{KEY_END}");
    compile(&format!("{tokens}|{AWS_LABEL}[A-Za-z0-9+/]{{40}}|{KEY_BEGIN}{lines}(?:{end})?"))
});

/// The start of a credential that runs to the end of the text.
static UNFINISHED: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let starts = TOKENS.map(|(start, _)| start).join("|");
    let key = format!(
        r"{KEY_BEGIN}(?:{KEY_BREAK}*(?:{KEY_HEADER}|{BASE64}{{16,}}))*{KEY_BREAK}*(?:\S*\s*){{0,3}}(?:[A-Z]+ ?){{0,4}}-*"
    );
    compile(&format!(r"(?:(?:{starts})[A-Za-z0-9\x5f+/.\\-]*|{AWS_LABEL}[A-Za-z0-9+/]*|{key})$"))
});

fn compile(pattern: &str) -> Option<Regex> {
    let pattern = pattern.replace('_', r"\\?_").replace(r"[\w-]", r"(?:[\w-]|\\_)");
    RegexBuilder::new(&pattern).unicode(false).build().ok()
}

/// `None` if there is nothing to mask. Only ASCII is taken out, so text stays text.
pub fn masked(text: &[u8]) -> Option<Vec<u8>> {
    let secrets = WHOLE.as_ref()?.find_iter(text).filter_map(|found| secret_in(text, found.range()));
    let mut result = Vec::new();
    let mut copied = 0;
    for secret in secrets {
        result.extend_from_slice(&text[copied..secret.start]);
        result.extend_from_slice(MASK.as_bytes());
        copied = secret.end;
    }
    (copied > 0).then(|| [&result, &text[copied..]].concat())
}

/// Where `text` ends in what may become a credential.
pub fn unfinished_from(text: &str) -> Option<usize> {
    let (pattern, text) = (UNFINISHED.as_ref()?, text.as_bytes());
    let mut from = text.len().saturating_sub(LONGEST_CREDENTIAL_BYTES);
    loop {
        let start = pattern.find_at(text, from)?.start();
        if text[start] == b'-' || starts_a_word(&text[..start]) {
            return Some(start);
        }
        from = start + 1;
    }
}

/// What to mask of a text that has the shape of a credential.
fn secret_in(text: &[u8], found: Range<usize>) -> Option<Range<usize>> {
    let candidate = &text[found.clone()];
    if candidate.starts_with(b"-----") {
        return Some(found);
    }
    let is_labelled = [b"aws", b"AWS", b"Sec"].iter().any(|label| candidate.starts_with(*label));
    let ends_a_word = text.get(found.end).is_none_or(|next| !next.is_ascii_alphanumeric());
    let secret = if is_labelled { found.end - AWS_SECRET_BYTES..found.end } else { found };
    let is_key_id = candidate.starts_with(b"AKIA") || candidate.starts_with(b"ASIA");
    let stands_alone = ends_a_word && (is_labelled || starts_a_word(&text[..secret.start]));
    (stands_alone && (is_key_id || looks_random(&text[secret.clone()]))).then_some(secret)
}

fn starts_a_word(before: &[u8]) -> bool {
    match before {
        // The last character of `\n`, of `%3D` or of a terminal's colour belongs to no word.
        [.., b'\\', b'n' | b'r' | b't'] | [.., b'%', _, _] => true,
        [.., b'[' | b';', b'0'..=b'9', b'm'] | [.., b'[' | b';', b'0'..=b'9', b'0'..=b'9', b'm'] => true,
        _ => before.last().is_none_or(|last| !last.is_ascii_alphanumeric()),
    }
}

fn looks_random(token: &[u8]) -> bool {
    let characters = token.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let classes = characters.map(|byte| (byte.is_ascii_digit(), byte.is_ascii_uppercase()));
    classes.clone().zip(classes.skip(1)).filter(|(one, next)| one != next).count() >= FEWEST_CHANGES
}

#[cfg(test)]
mod tests {
    use base64::{
        Engine,
        prelude::{BASE64_STANDARD, BASE64_URL_SAFE},
    };
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    fn mask(text: &str) -> String {
        masked(text.as_bytes()).map_or(text.into(), |masked| String::from_utf8(masked).unwrap())
    }

    /// One of each kind, with what is left of it. They are put together here so that no scanner reports this file.
    fn samples() -> Vec<(String, String)> {
        let random = |length: usize| String::from_iter("Zq7".chars().cycle().take(length));
        let letters = String::from_iter("Zq".chars().cycle().take(20));
        let lines = [random(64), random(64), random(7) + "="];
        let key = |kind: &str, header: &str, line_break: &str| {
            let body = lines.join(line_break);
            format!("-----BEGIN {kind}-----{line_break}{header}{body}{line_break}-----END {kind}-----")
        };
        let whole = [
            format!("AKIA{}", random(16).to_uppercase()),
            format!("ASIA{}", random(16).to_uppercase()),
            format!("ghp_{}", random(36)),
            format!(r"ghs\_{}", random(36)),
            format!("github_pat_{}_{}", random(22), random(59)),
            format!("glpat-{}", random(20)),
            format!("xoxb-1234567890-1234567890123-{}", random(24)),
            format!("xapp-1-A0123-1234567890123-{}", random(64)),
            format!("sk_live_{}", random(24)),
            format!("sk-{}", random(48)),
            format!("sk-proj-{}_{}", random(70), random(80)),
            format!(r"sk-ant-api03-{}\_{}", random(50), random(44)),
            format!("hf_{}", random(34)),
            format!("AIza{}", random(35)),
            format!("ya29.{}", random(160)),
            format!("npm_{}", random(36)),
            format!("pypi-AgE{}", random(150)),
            format!("syt_YWRh_{letters}_{}", random(6)),
            format!("mct_{}_{}", random(30), random(6)),
            format!("eyJ{}.eyJ{}.{}", random(17), random(60), random(43)),
            key("PRIVATE KEY", "", "\n"),
            key("OPENSSH PRIVATE KEY", "", r"\n"),
            key("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\r\n    DEK-Info: AES-128-CBC,00\r\n\r\n    ", "\r\n    "),
            key("PGP PRIVATE KEY BLOCK", "Version: 2\n\n", "\n"),
        ];
        let labelled = (format!("aws_secret_access_key = {}/", random(39)), format!("aws_secret_access_key = {MASK}"));
        whole.into_iter().map(|secret| (secret, MASK.into())).chain([labelled]).collect()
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
                assert_eq!(mask(&format!("{before}{secret}{after}")), format!("{before}{left}{after}"));
            }
        }
    }

    #[test]
    fn no_draft_shows_any_of_a_credential_that_is_still_being_streamed() {
        for (secret, _) in samples() {
            for cut in 0..=secret.len() {
                let draft = format!("The task-list has {}", &secret[..cut]);
                let shown = mask(&draft[..unfinished_from(&draft).unwrap_or(draft.len())]);
                assert!(shown.starts_with("The task-list has ") && !shown.to_uppercase().contains("ZQ"), "{shown}");
            }
        }
    }

    #[test]
    fn a_key_with_no_end_costs_only_its_own_lines() {
        let text = format!("-----BEGIN PRIVATE KEY-----\n{}\n\nThen restart it.", "Zq7".repeat(21));
        assert_eq!(mask(&text), format!("{MASK}\n\nThen restart it."));
    }

    #[test]
    fn ordinary_words_are_left_alone() {
        for text in [
            "ASIA_PACIFIC_SOUTHEAST_1, ASIAPACIFICZONE2024A and sk-learn, task-Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1",
            "highs_and_lows_2024Q1_2024Q2_v3 in runs/dpo_hf_Mistral7B_v3_lr2e6_step900_2026Q4_final_v2",
            "$npm_package_devDependencies_typescript_eslint https://x/sk-hynix-q3-2025-earnings-call-20251029",
            "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9eyJhbGciOiJIUzI1NiJ9 is only base64; set aws_secret_access_key = yours",
            "export TOKEN=ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx",
            "-----BEGIN CERTIFICATE-----\nAb1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1Ab1\n-----END CERTIFICATE-----",
            "After `-----BEGIN RSA PRIVATE KEY-----` comes `Proc-Type:`.\n\nNext, do this.",
            "-----BEGIN PGP PRIVATE KEY BLOCK-----\nVersion: any\n\n(your key)\n-----END PGP PRIVATE KEY BLOCK-----",
        ] {
            assert_eq!(mask(text), text);
        }
    }

    #[test]
    fn megabytes_of_base64_have_no_hit() {
        let mut bytes = vec![0; 3 << 20];
        StdRng::seed_from_u64(1).fill(&mut bytes[..]);
        let wrapped = Vec::from_iter(bytes.chunks(57).map(|line| BASE64_STANDARD.encode(line))).join("\n");
        for text in [BASE64_STANDARD.encode(&bytes), BASE64_URL_SAFE.encode(&bytes), wrapped] {
            assert!(masked(text.as_bytes()).is_none());
        }
    }
}
