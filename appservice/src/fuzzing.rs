//! A target for each parser that Sotto wrote itself. None may panic, and each checks what its callers rely on.

use html5gum::{Token, Tokenizer};

use crate::{
    backend::a2a::{read_card, read_response},
    cli::event_in,
    model::{
        Private, addressing,
        command::Command,
        event::{Body, Event},
        file::{File, FilePolicy},
        placeholder::Placeholder,
        render,
        transcript::Transcript,
        words,
    },
    policy::presentation::Presentation,
};

/// A parser's name, what drives it, and an input to start from.
pub type Target = (&'static str, fn(&[u8]), &'static str);

/// All of them.
pub const TARGETS: [Target; 6] = [
    (
        "event",
        event,
        r#"{"event_id":"$e","room_id":"!r","sender":"@s:x","origin_server_ts":1,"type":"m.room.message","content":{"msgtype":"m.file",
        "url":"mxc://x/y","body":"> <@a:x> q\n@a:x !ask a b","format":"org.matrix.custom.html","formatted_body":"<a href='matrix:u/a:x'>a</a>",
        "m.relates_to":{"rel_type":"m.thread","event_id":"$t","m.in_reply_to":{"event_id":"$q"}}}}"#,
    ),
    (
        "mentions",
        mentions,
        "é `@a:x` \"@b:x\" https://y/@c:x @d:x:8, <code><a href=\"https://matrix.to/#/%40e:x\">@f:x</a></code>",
    ),
    ("markdown", markdown, "# é\n```rs\n<b>\n```\n|a|b|\n|-|-|\n|[l](javascript:x)|![i](http://y)|\n> - <script>*x*"),
    (
        "response",
        response,
        r#"{"result":{"task":{"id":"t","contextId":"c","status":{"state":"TASK_STATE_COMPLETED","message":{"parts":[{"text":"é AKIA"}]}},
        "artifacts":[{"artifactId":"a","parts":[{"text":"-----BEGIN PRIVATE KEY-----"},{"data":{"k":["eyJa.b.c"]}},{"url":"http://y"},{"raw":"aGk="}]}]}}}"#,
    ),
    (
        "card",
        read_card,
        r#"{"name":"é","iconUrl":"//y/i","supportedInterfaces":[{"url":"http://y/p","protocolBinding":"JSONRPC","protocolVersion":"1.0"}],"url":"/"}"#,
    ),
    ("file", file, "\u{feff}a,b\r\n../%PDF-1.7 MZ.csv"),
];

fn event(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = event_in(&text);
    if let Some(Event { body: Body::Message(message), .. }) = Event::parse(&text) {
        Command::of(&message, |_| true);
        words::without(&message.said.text.0, message.names_of(|_| true));
    }
}

fn mentions(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    assert!(addressing::in_plain_text(&text).iter().all(|user| text.contains(&**user)));
    addressing::in_html(&text);
}

fn markdown(bytes: &[u8]) {
    for html in render::split(&String::from_utf8_lossy(bytes)).filter_map(|body| body.html) {
        for Ok(token) in Tokenizer::new(&html.0) {
            let Token::StartTag(tag) = token else { continue };
            assert!(!matches!(tag.name.as_slice(), b"script" | b"img"));
            let target = tag.attributes.get(b"href".as_slice());
            assert!(target.is_none_or(|target| !target.to_ascii_lowercase().starts_with(b"javascript:")));
        }
    }
}

fn response(bytes: &[u8]) {
    let mut transcript = Transcript::default();
    let text = String::from_utf8_lossy(bytes);
    text.split('\0').flat_map(read_response).for_each(|update| transcript.apply(update));
    let presentation = Presentation::new(None, false);
    presentation.placeholder(&transcript, &Placeholder::default()).body();
    assert!(!presentation.question(&transcript).bodies.is_empty());
    let outcome = presentation.outcome(&transcript);
    assert!((1..=13).contains(&outcome.bodies.len()) && outcome.files.len() <= 11);
}

fn file(bytes: &[u8]) {
    let text = Private(String::from_utf8_lossy(bytes).into_owned());
    if let Ok(file) =
        FilePolicy::default().admit(File { name: text.clone(), media_type: text, bytes: Private(bytes.into()) })
    {
        assert!(!file.name.0.contains(['/', '\\', '\n']));
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn no_target_fails_on_a_spliced_example(cuts in proptest::collection::vec((0..1_000usize, 0..1_000usize, 0..12usize), 0..4)) {
        for (_, run, example) in TARGETS {
            let mut input = example.as_bytes().to_vec();
            for (to, from, length) in &cuts {
                let (to, piece) = (to % input.len(), example.bytes().skip(from % example.len()).take(*length));
                input.splice(to..=to, piece);
            }
            run(&input);
        }
    }
}
