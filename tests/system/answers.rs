//! What an agent's answer becomes, and the agents that Sotto can talk to.

use std::fs;

use serde_json::json;
use sotto_tests::{
    installation::DELEGATION,
    process::{Process, free_port},
    proxy::{Fault, Proxy},
    python::Python,
    world::World,
};

on_both_versions! {
    async fn markdown_is_rendered_markup_stays_text_and_nobody_is_mentioned(agent) {
        let w = World::speaking(agent, &[]).await;
        let (owner, room) = w.room().await;
        let markdown = format!("**bold** <b>raw</b> [x](javascript:x) ![i](https://a.example/i.png) @room {}", owner.id);
        let hex: String = markdown.bytes().map(|byte| format!("{byte:02x}")).collect();
        owner.mention(&room, &w.ghost, &format!("/hex-{hex}")).await;
        let answer = owner.hears(&room, &w.ghost, "bold").await;
        assert_eq!(answer.shown()["formatted_body"], format!("<p><strong>bold</strong> &lt;b&gt;raw&lt;/b&gt; x <a href=\"https://a.example/i.png\">i</a> @room {}</p>", owner.id));
        assert_eq!(answer.shown()["m.mentions"], json!({}));
    }

    async fn an_answer_appears_once_without_echo_or_thoughts_and_an_empty_one_says_so(agent) {
        let w = World::speaking(agent, &[]).await;
        let (owner, room) = w.room().await;
        owner.mention(&room, &w.ghost, "/quirks-once").await;
        assert_eq!(owner.hears(&room, &w.ghost, "said-once.").await.text(), "said-once.");
        owner.mention(&room, &w.ghost, "/empty").await;
        owner.hears(&room, &w.ghost, "answer was empty").await;
    }

    async fn a_long_answer_is_split_in_order_and_past_ten_events_becomes_a_file(agent) {
        let w = World::speaking(agent, &[]).await;
        let (owner, room) = w.room().await;
        let lines = |count: usize| Vec::from_iter((0..count).map(|n| format!("line {n} {}", "é".repeat(20)))).join("\n");
        owner.mention(&room, &w.ghost, "/lines-3000").await;
        owner.hears(&room, &w.ghost, "line 2999 ").await;
        let parts: Vec<_> = owner.heard(&room, &w.ghost).iter().map(|heard| heard.text().to_owned()).filter(|text| text.starts_with("line ")).collect();
        assert!(parts.len() > 1 && parts.join("\n") == lines(3_000));
        assert_eq!(owner.heard(&room, &w.ghost).iter().filter(|heard| heard.replies_to().is_some()).count(), 1);

        owner.mention(&room, &w.ghost, "/lines-20000").await;
        let file = owner.download(&owner.hears(&room, &w.ghost, "answer.md").await).await;
        assert!(file == (lines(20_000) + "\n").as_bytes());
    }
}

#[tokio::test]
async fn every_version_and_binding_answers_asks_sends_files_and_cancels() {
    let mut w = World::with(&[("sender_rate_burst", "100"), ("room_rate_burst", "100")]).await;
    for dialect in ["1.0-rest", "0.3-rest", "1.0-rest-stream", "0.3-rest-stream", "1.0-rpc-stream", "0.3-rpc-stream"] {
        w.add_agent(&dialect.replace('.', "_"), &format!("/{dialect}"), &[]);
    }
    let (owner, room) = w.room().await;
    for ghost in &w.ghosts[1..] {
        println!("{ghost}");
        owner.mention(&room, ghost, "/say-plain").await;
        owner.hears(&room, ghost, "said-plain.").await;
        owner.mention(&room, ghost, "/ask-it").await;
        owner.hears(&room, ghost, "which-it?").await;
        owner.mention(&room, ghost, "this").await;
        owner.hears(&room, ghost, "said-it. this").await;
        owner.post(&room, crate::files::upload(&owner, ghost, "/mirror", "a.png", crate::files::PNG).await).await;
        assert_eq!(owner.download(&owner.hears(&room, ghost, "a.png").await).await, crate::files::PNG);
        let asked = owner.mention(&room, ghost, "/work-600-never").await;
        w.sotto.job_reaches(&asked, "awaiting_task").await;
        owner.say(&room, "!cancel").await;
        assert_eq!(w.sotto.audited(DELEGATION, &asked).await["outcome"], "cancelled");
    }
}

#[tokio::test]
async fn a_card_is_found_at_the_origin_or_under_its_former_name() {
    let mut w = World::stopped(&[]).await;
    let card = json!({ "name": "Old", "version": "1", "url": "http://localhost:1/", "protocolVersion": "0.3.0" });
    let _moved = w.agent.inject("/.well-known/agent-card.json", Fault::Answer(404, String::new()));
    let _former = w.agent.inject("GET /0.3-rpc/.well-known", Fault::Answer(404, String::new()));
    let _served = w.agent.inject("/.well-known/agent.json", Fault::Answer(200, card.to_string()));
    w.add_agent("a", "/0.3-rpc", &[]);
    w.sotto.start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "found").await;
}

#[tokio::test]
async fn credentials_go_to_the_configured_origin_only() {
    let mut w = World::stopped(&[]).await;
    let elsewhere = Proxy::to(&w.agent.upstream()).await;
    let token = w.folder.join("token");
    fs::write(&token, "\u{feff}tokenmarker\r\n").unwrap();
    let card = format!("{}/.well-known/agent-card.json", elsewhere.url);
    w.add_agent("a", "", &["--card", &card, "--bearer-token-file", token.to_str().unwrap()]);
    w.sotto.append_settings("headers.X-Api-Key = { env = 'AGENT_KEY' }");
    w.sotto.appservice.command.env("AGENT_KEY", "keymarker");
    w.sotto.start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "in").await;
    let sent = w.agent.sees("messageId").await.headers;
    assert_eq!([&sent["authorization"], &sent["x-api-key"]], ["Bearer tokenmarker", "keymarker"]);

    let _redirect = w.agent.inject("messageId", Fault::Redirect(elsewhere.url.clone()));
    owner.mention(&room, &w.ghost, "/say-never").await;
    owner.hears(&room, &w.ghost, "redirects elsewhere").await;
    let strays = elsewhere.seen("");
    assert!(
        !strays.is_empty()
            && strays.iter().all(|seen| seen.method == "GET" && !format!("{:?}", seen.headers).contains("marker"))
    );
    assert!(!w.sotto.appservice.log().contains("marker"));
}

#[tokio::test]
async fn an_agent_behind_a_private_ca_is_reached_with_a_client_certificate() {
    let (mut w, port) = (World::stopped(&[]).await, free_port());
    let mut command = Python::install().unwrap().module("mutual_tls_agent");
    command.arg(port.to_string()).current_dir(w.sotto.dir.join("app"));
    let mut agent = Process::new(command, &w.folder.join("agent.log"));
    agent.start();
    agent.logs("running on").await;
    let untrusting = w.add_agent_at("untrusting", &format!("https://127.0.0.1:{port}"), &[]);
    let ghost = w.add_agent_at("a", &format!("https://127.0.0.1:{port}"), &[]);
    w.sotto.append_settings("ca_file = 'ca.pem'\nclient_cert_file = 'client.pem'\nclient_key_file = 'client.key'");
    w.sotto.start().await;
    let (owner, room) = w.room().await;
    owner.mention(&room, &ghost, "/say-mutual").await;
    owner.hears(&room, &ghost, "said-mutual.").await;
    let refused = owner.mention(&room, &untrusting, "/say-never").await;
    w.sotto.job_is_postponed(&refused).await;
}

#[tokio::test]
async fn answers_notify_in_a_direct_chat_and_elsewhere_only_if_the_agent_is_set_to() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    assert_eq!(w.answered(&owner, &room, "quiet").await.shown()["msgtype"], "m.notice");
    let direct = owner.create_room(json!({ "is_direct": true, "invite": [w.ghost] })).await;
    owner.hears(&direct, &w.ghost, "decrypts").await;
    owner.say(&direct, "/work-3-direct").await;
    let answer = owner.hears(&direct, &w.ghost, "said-direct.").await;
    let original = owner.read(&direct, answer.original_id()).await;
    assert_eq!([&answer.shown()["msgtype"], &original.content()["msgtype"]], ["m.text"; 2]);

    w.sotto.append_settings("notify_answers = true");
    w.sotto.run("sotto", &["reload"]);
    assert_eq!(w.answered(&owner, &room, "loud").await.shown()["msgtype"], "m.text");
}
