//! Threads, direct chats, quotes, commands, and a ghost's life in its rooms.

use matrix_sdk::ruma::events::room::member::MembershipState;
use reqwest::Method;
use serde_json::{Value, json};
use sotto_tests::{
    eventually,
    installation::DELEGATION,
    person::{Person, edit, in_thread, megolm, mention, replying},
    proxy::{Fault, Proxy},
    world::World,
};

fn text(body: &str) -> Value {
    json!({ "msgtype": "m.text", "body": body })
}

/// The text that went to the agent before the prompt.
async fn quote_for(w: &World, asker: &Person, room: &str, quoted: &str, tag: &str) -> String {
    asker.post(room, replying(quoted, mention(&w.ghost, &format!("/say-{tag}")))).await;
    asker.hears(room, &w.ghost, &format!("said-{tag}.")).await;
    let parts = w.calls(&format!("/say-{tag}"))[0]["parts"].take();
    assert_eq!(parts[1]["text"], format!("/say-{tag}"));
    parts[0]["text"].as_str().unwrap().into()
}

on_both_versions! {
    async fn a_follow_up_in_a_thread_needs_no_mention_until_someone_else_posts(agent) {
        let w = World::speaking(agent, &[]).await;
        let (owner, room) = w.room().await;
        let guest = w.guest("guest", &owner, &room).await;
        let root = owner.say(&room, "a topic").await;
        w.answered(&owner, &room, "outside").await;
        let asked = owner.post(&room, in_thread(&root, mention(&w.ghost, "/say-one"))).await;
        owner.post(&room, in_thread(&root, text("/say-two"))).await;
        owner.hears(&room, &w.ghost, "said-two.").await;
        assert_ne!(w.calls("/say-one")[0]["contextId"], w.calls("/say-outside")[0]["contextId"]);
        assert_eq!(w.calls("/say-two")[0]["contextId"], w.sotto.audited(DELEGATION, &asked).await["a2a_context_id"]);

        guest.post(&room, in_thread(&root, text("/say-never"))).await;
        let last = owner.post(&room, in_thread(&root, text("/say-never"))).await;
        w.sotto.envelope_reaches(&last, "derived").await;
        assert_eq!(w.sotto.ledger("SELECT state FROM bridge_delegations").await.len(), 3);
    }

    async fn a_reply_quotes_what_its_asker_could_read_and_nothing_else(agent) {
        let mut w = World::speaking(agent, &[]).await;
        let other_ghost = w.add_agent("b", agent, &[]);
        let (owner, room) = w.room().await;
        let secret = owner.say(&room, "the old secret").await;
        let unposted = owner.seal(&room, text("the old secret")).await;
        let late = w.guest("late", &owner, &room).await;
        assert!(quote_for(&w, &owner, &room, &secret, "own").await.ends_with("\n> the old secret"));
        assert!(quote_for(&w, &late, &room, &secret, "late").await.contains("cannot be shown"));
        let reposted = late.send_as_is(&room, "m.room.encrypted", unposted).await;
        assert!(quote_for(&w, &late, &room, &reposted, "reposted").await.contains("cannot be shown"));

        let draft = owner.say(&room, "a draft").await;
        owner.post(&room, edit(&draft, text("the edited text"))).await;
        assert!(quote_for(&w, &late, &room, &draft, "edited").await.ends_with("> the edited text"));
        owner.mention(&room, &other_ghost, "/say-second").await;
        let opinion = owner.hears(&room, &other_ghost, "said-second.").await;
        assert!(quote_for(&w, &owner, &room, opinion.original_id(), "ghost").await.ends_with("> said-second."));
    }

    async fn a_direct_chat_needs_no_mention_while_it_has_two_members(agent) {
        let w = World::speaking(agent, &[]).await;
        let owner = w.person("owner").await;
        let encryption = json!([{ "type": "m.room.encryption", "content": megolm() }]);
        let room = owner.create_room(json!({ "is_direct": true, "invite": [w.ghost], "initial_state": encryption })).await;
        owner.hears(&room, &w.ghost, "Hello").await;
        owner.say(&room, "/say-alone").await;
        owner.hears(&room, &w.ghost, "said-alone.").await;

        let unpushed = w.pushes.inject("m.room.member", Fault::swallow());
        let guest = w.guest("guest", &owner, &room).await;
        unpushed.caught().await;
        drop(unpushed);
        let asked = owner.say(&room, "/say-never").await;
        assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "not_direct");

        guest.leave(&room).await;
        eventually("a recount", async || w.sotto.ledger("SELECT state FROM bridge_memberships WHERE crowded_at IS NULL").await.len() == 1).await;
        owner.say(&room, "/say-again").await;
        owner.hears(&room, &w.ghost, "said-again.").await;
        assert!(w.calls("never").is_empty());
    }
}

#[tokio::test]
async fn one_ghost_answers_commands_and_one_welcome_comes_first() {
    let mut w = World::start().await;
    let second = w.add_agent("b", "", &[]);
    w.add_agent("private", "", &["--allow", "elsewhere.example"]);
    let owner = w.person("owner").await;
    let room = owner.room_with(&w.ghosts[..2], true).await;
    for command in ["!help", "!agents", "!ask nobody hello", "!cancel"] {
        owner.say(&room, command).await;
    }
    owner.say(&room, "!ask b /say-asked").await;
    owner.hears(&room, &second, "said-asked.").await;
    owner.say(&room, "!forget b").await;
    owner.say(&room, "!ask b /say-afresh").await;
    owner.hears(&room, &second, "said-afresh.").await;
    w.kept_its_promises(&owner).await;

    assert_eq!(w.calls("asked")[0]["parts"], json!([{ "text": "/say-asked" }]));
    assert_ne!(w.calls("afresh")[0]["contextId"], w.calls("asked")[0]["contextId"]);
    let said: Vec<_> =
        owner.timeline().into_iter().filter(|heard| heard.was_encrypted && heard.event["sender"] != owner.id).collect();
    assert!(said[0].text().contains("decrypts every message"));
    for once in [
        "decrypts every message",
        "!help: this text",
        "you can use here",
        "Name an agent",
        "nothing to cancel",
        "Your next message",
    ] {
        assert_eq!(said.iter().filter(|heard| heard.text().contains(once)).count(), 1, "{once}");
    }
    assert!(said.iter().any(|heard| heard.text().contains(&format!("\nb: {second}"))));
}

#[tokio::test]
async fn a_mention_of_an_agent_that_is_not_in_the_room_is_refused_aloud() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let absent = w.add_agent("b", "", &[]);
    let asked = owner.mention(&room, &absent, "/say-never").await;
    owner.hears(&room, &w.ghost, "not in this room").await;
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "ghost_not_in_room");
}

#[tokio::test]
async fn ghosts_follow_an_upgrade_and_leave_a_room_that_has_emptied() {
    let mut w = World::start().await;
    w.add_agent("b", "", &[]);
    let (owner, old) = w.room().await;
    let upgraded = owner.call(Method::POST, &format!("rooms/{old}/upgrade"), json!({ "new_version": "12" })).await;
    let new = upgraded["replacement_room"].as_str().unwrap();
    for ghost in &w.ghosts {
        owner.sees_member(new, ghost, MembershipState::Join).await;
    }
    assert!(w.answered(&owner, new, "upgraded").await.was_encrypted);

    owner.leave(&old).await;
    eventually("both to leave", async || w.sotto.ledger("SELECT room_id FROM bridge_memberships").await == [[new]; 2])
        .await;
    assert_eq!(w.homeserver.seen(&format!("POST {old}/leave")).len(), 2);
}

#[tokio::test]
async fn a_cards_icon_is_fetched_from_the_agents_own_origin_only() {
    let mut w = World::stopped(&[]).await;
    let elsewhere = Proxy::to(&w.agent.upstream()).await;
    let card = |icon: &str| {
        Fault::Answer(200, json!({ "name": "Drawn", "url": "http://localhost:1", "iconUrl": icon }).to_string())
    };
    let _served = [
        w.agent.inject("/own/.well-known", card("/face.gif")),
        w.agent.inject("/foreign/.well-known", card(&format!("{}/face.gif", elsewhere.url))),
        w.agent.inject("/face.gif", Fault::Answer(200, "GIF89a".into())),
    ];
    let (own, foreign) = (w.add_agent("own", "/own", &[]), w.add_agent("foreign", "/foreign", &[]));
    w.sotto.start().await;
    let owner = w.person("owner").await;
    let profile = async |ghost: &str| owner.call(Method::GET, &format!("profile/{ghost}"), Value::Null).await;
    eventually("both profiles", async || {
        profile(&own).await["avatar_url"].is_string()
            && profile(&foreign).await["displayname"] == "Drawn (AI agent, reads this room)"
    })
    .await;
    assert!(elsewhere.seen("").is_empty());
}

#[tokio::test]
async fn a_ghosts_name_comes_from_its_card_unless_the_settings_give_a_name_and_an_avatar() {
    let mut w = World::start().await;
    let (owner, path) = (w.person("owner").await, format!("profile/{}", w.ghost));
    let profile = async || owner.call(Method::GET, &path, Value::Null).await;
    eventually("the card's name", async || profile().await["displayname"] == "Scripted (AI agent, reads this room)")
        .await;
    std::fs::write(w.sotto.dir.join("app/face.png"), crate::files::PNG).unwrap();
    w.sotto.append_settings("display_name = 'Helper'\navatar_file = 'face.png'");
    w.sotto.restart().await;
    eventually("the avatar", async || profile().await["avatar_url"].is_string()).await;
    assert_eq!(profile().await["displayname"], "Helper (AI agent, reads this room)");
}
