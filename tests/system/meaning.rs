//! An agent gets what the person meant, whichever way their client has put it.

use serde_json::{Value, json};
use sotto_tests::{
    installation::DELEGATION,
    person::{in_thread, megolm, mention, replying},
    world::World,
};

use crate::files::{PNG, upload};

pub fn text(body: &str) -> Value {
    json!({ "msgtype": "m.text", "body": body })
}

/// The first call whose prompt ends so.
fn call(w: &World, tag: &str) -> Value {
    let is_its = |call: &Value| texts(call).ends_with(&format!("-{tag}"));
    w.calls(tag).into_iter().find(is_its).unwrap()
}

fn texts(call: &Value) -> String {
    Vec::from_iter(call["parts"].as_array().unwrap().iter().filter_map(|part| part["text"].as_str())).join("\n")
}

/// All of the text in that call.
pub fn shown(w: &World, tag: &str) -> String {
    texts(&call(w, tag))
}

fn file_names(w: &World, tag: &str) -> Vec<String> {
    let call = call(w, tag);
    call["parts"].as_array().unwrap().iter().filter_map(|part| Some(part["filename"].as_str()?.into())).collect()
}

fn after_a_pill(ghost: &str, words: &str) -> Value {
    let mut content = mention(ghost, &format!("[{ghost}](https://matrix.to/#/{ghost}) {words}"));
    content["format"] = "org.matrix.custom.html".into();
    content["formatted_body"] = format!("<a href='https://matrix.to/#/{ghost}'>{ghost}</a> {words}").into();
    content
}

#[tokio::test]
async fn a_threads_first_prompt_brings_its_root_and_a_file_there_never_bars_the_thread() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let root = guest.post(&room, upload(&guest, &guest.id, "db-3 is full", "graph.png", PNG).await).await;
    let program = guest.post(&room, upload(&guest, &guest.id, "try this", "fix.exe", b"MZ\x90\0\x03\0").await).await;
    let poll = guest.send_encrypted(&room, "m.poll.start", json!({ "body": "lunch?" })).await;
    for (root, tag) in [(&root, "first"), (&root, "second"), (&program, "program"), (&poll, "poll")] {
        owner.post(&room, in_thread(root, mention(&w.ghost, &format!("/say-{tag}")))).await;
        owner.hears(&room, &w.ghost, &format!("said-{tag}.")).await;
    }
    assert!(shown(&w, "first").contains(&guest.id) && shown(&w, "first").contains("> db-3 is full"));
    assert_eq!([file_names(&w, "first"), file_names(&w, "program")], [vec!["graph.png"], vec![]]);
    assert_eq!([shown(&w, "second"), shown(&w, "poll")], ["/say-second", "/say-poll"]);
    owner.hears(&room, &w.ghost, "the file \"fix.exe\" is application/").await;
}

#[tokio::test]
async fn a_reply_or_a_thread_on_an_answer_goes_on_with_no_mention_even_once_the_ledger_has_forgotten_it() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let answer = w.answered(&owner, &room, "first").await;
    owner.post(&room, in_thread(answer.original_id(), text("/say-threaded"))).await;
    owner.hears(&room, &w.ghost, "said-threaded.").await;
    assert_eq!(call(&w, "threaded")["contextId"], call(&w, "first")["contextId"]);

    w.sotto.ledger(&format!("DELETE FROM bridge_events WHERE matrix_event_id = '{}'", answer.original_id())).await;
    owner.post(&room, replying(answer.original_id(), text("/say-replied"))).await;
    owner.hears(&room, &w.ghost, "said-replied.").await;
}

#[tokio::test]
async fn a_question_takes_the_askers_next_words_until_someone_else_posts_or_it_closes() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    owner.mention(&room, &w.ghost, "/ask-one").await;
    let question = owner.hears(&room, &w.ghost, "which-one?\n\nTo answer").await;
    let thumb = json!({ "m.relates_to": { "rel_type": "m.annotation", "event_id": question.id(), "key": "👍" } });
    guest.send_as_is(&room, "m.reaction", thumb).await;
    owner.mention(&room, &guest.id, "what do you think?").await;
    owner.say(&room, "blue").await;
    owner.hears(&room, &w.ghost, "said-one. blue").await;
    let late = owner.post(&room, replying(question.id(), mention(&w.ghost, "green"))).await;
    assert!(owner.hears_reply(&room, &w.ghost, &late).await.text().contains("has closed"));

    owner.mention(&room, &w.ghost, "/ask-two").await;
    owner.hears(&room, &w.ghost, "which-two?").await;
    guest.say(&room, "lunch?").await;
    owner.say(&room, "noodles").await;
    owner.post(&room, after_a_pill(&w.ghost, "red")).await;
    owner.hears(&room, &w.ghost, "said-two. red").await;
    assert_eq!(["think", "green", "noodles"].map(|word| w.calls(word).len()), [0; 3]);
}

#[tokio::test]
async fn a_mention_names_the_agent_that_a_command_is_for() {
    let mut w = World::start().await;
    let other = w.add_agent("other", "", &[]);
    let (owner, room) = w.room().await;
    let both = owner.say(&room, &format!("{} {other} /work-6-both", w.ghost)).await;
    owner.hears_reply(&room, &other, &both).await;
    owner.post(&room, after_a_pill(&other, "!cancel")).await;
    owner.hears(&room, &other, "was cancelled").await;
    owner.hears(&room, &w.ghost, "said-both.").await;
    owner.post(&room, after_a_pill(&other, "!forget")).await;
    owner.hears(&room, &other, "new conversation").await;
    owner.post(&room, after_a_pill(&other, "!agents")).await;
    let listed = owner.hears(&room, &other, "Agents that you can use").await;
    assert!(listed.text().contains(&format!("{other} – ")), "{listed:?}");
}

#[tokio::test]
async fn in_a_direct_chat_files_and_then_words_are_one_request_and_an_agents_own_types_reload() {
    let w = World::start().await;
    let owner = w.person("owner").await;
    let encryption = json!([{ "type": "m.room.encryption", "content": megolm() }]);
    let room = owner.create_room(json!({ "is_direct": true, "invite": [w.ghost], "initial_state": encryption })).await;
    assert!(!owner.hears(&room, &w.ghost, "Just write").await.text().contains("Mention"));
    let [first, second, third] = ["a.png", "b.png", "c.png"].map(|name| upload(&owner, &owner.id, name, name, PNG));
    let (first, second, third) = tokio::join!(first, second, third);
    let first = owner.post(&room, first).await;
    owner.post(&room, second).await;
    owner.say(&room, "/say-compared").await;
    owner.hears(&room, &w.ghost, "said-compared.").await;
    assert_eq!((file_names(&w, "compared"), w.calls("").len()), (vec!["a.png".into(), "b.png".into()], 1));
    assert_eq!(w.sotto.audited(DELEGATION, &first).await["terminal_reason"], "merged");

    w.sotto.append_settings("file_types = ['audio/*']");
    w.sotto.run("sotto", &["reload"]);
    owner.post(&room, third).await;
    owner.hears(&room, &w.ghost, "\"c.png\" is image/png, which is not an accepted type (those are audio/*)").await;
}
