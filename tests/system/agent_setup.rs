//! Connecting an agent: what it is sent, its own settings, and how its failures are told apart.

use std::collections::HashSet;

use serde_json::{Value, json};
use sotto_tests::{installation::DELEGATION, process::free_port, proxy::Fault, world::World};

fn rpc_error(code: i64) -> String {
    json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": code, "message": "leakmarker" } }).to_string()
}

fn card(path: &str, capabilities: Value) -> Fault {
    let interface =
        json!({ "url": format!("http://localhost:1{path}"), "protocolBinding": "JSONRPC", "protocolVersion": "1.0" });
    Fault::Answer(
        200,
        json!({ "name": "A", "supportedInterfaces": [interface], "capabilities": capabilities }).to_string(),
    )
}

#[tokio::test]
async fn each_cause_of_failure_has_its_own_sentence_and_no_agents_words_enter_a_room_or_a_log() {
    let w = World::with(&[("sender_rate_burst", "100")]).await;
    let (owner, room) = w.room().await;
    let causes = [
        (200, "<html>leakmarker".into(), "response_unreadable"),
        (200, "leakmarker".repeat(4 << 20), "response_too_large"),
        (200, rpc_error(-32603), "agent_refused"),
        (200, rpc_error(-32005), "content_refused"),
        (400, rpc_error(-32008), "extension_required"),
        (401, rpc_error(-32603), "credentials_refused"),
        (404, r#"{"detail": "leakmarker"}"#.into(), "wrong_address"),
        (429, "leakmarker".into(), "agent_rate_limited"),
        (307, "leakmarker".into(), "agent_redirected"),
        (504, rpc_error(-32603), "acknowledgement_lost"),
    ];
    let mut sentences = HashSet::new();
    for (status, body, reason) in causes.clone() {
        let _failing = w.agent.inject("messageId", Fault::Answer(status, body));
        let asked = owner.mention(&room, &w.ghost, "/say-never").await;
        assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], reason);
        assert!(
            w.sotto.run("sotto", &["explain", &asked]).contains(reason)
                && w.sotto.run("sotto", &["jobs"]).contains(reason)
        );
        owner.catches_up(&room).await;
        assert!(sentences.insert(owner.heard(&room, &w.ghost).pop().unwrap().text().to_owned()), "{reason}");
    }
    let asked = owner.mention(&room, &w.ghost, "/fail-leakmarker").await;
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["outcome"], "failed");
    owner.hears(&room, &w.ghost, "could not complete").await;
    assert_eq!((w.calls("").len(), owner.times_heard(&room, &w.ghost, "leakmarker")), (causes.len() + 1, 0));

    w.sotto.append_settings("show_errors = true");
    w.sotto.run("sotto", &["reload"]);
    owner.mention(&room, &w.ghost, "/fail-leakmarker").await;
    owner.hears(&room, &w.ghost, "The agent said: Traceback: leakmarker").await;
    assert!(!w.sotto.appservice.log().contains("leakmarker"));
}

#[tokio::test]
async fn a_poll_that_stays_unreadable_ends_the_job_and_its_task() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let _babble = w.agent.inject("GetTask", Fault::Answer(200, "<html>".into()));
    let asked = owner.mention(&room, &w.ghost, "/work-600-never").await;
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "response_unreadable");
    w.agent.sees("CancelTask").await;
}

#[tokio::test]
async fn the_agent_learns_who_asks_and_gets_what_its_settings_say() {
    let mut w = World::stopped(&[]).await;
    w.add_agent("a", "/0.3-rpc/.well-known/agent-card.json", &[]);
    w.sotto.append_settings(
        "protocol_version = '1.0'\nextensions = ['urn:one', 'urn:two']\noffer_context_id = false\ntask_timeout = '2s'",
    );
    w.sotto.start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "first").await;
    let call = w.agent.sees("POST /0.3-rpc SendMessage").await;
    assert_eq!([&call.headers["x-user-id"], &call.headers["a2a-extensions"]], [&owner.id, "urn:one,urn:two"]);
    let params = call.json()["params"].take();
    assert_eq!(params["metadata"], json!({ "matrix_sender": owner.id, "matrix_sender_name": w.name("owner") }));
    assert!(params["message"]["contextId"].is_null() && params["configuration"]["acceptedOutputModes"].is_array());
    assert_eq!(w.agent.sees("GET agent-card").await.headers["a2a-version"], "1.0");

    owner.client.account().set_display_name(Some("Née Autre")).await.unwrap();
    w.pushes.sees("displayname Autre").await;
    let asked = owner.mention(&room, &w.ghost, "/work-600-never").await;
    assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "task_timeout");
    let second = w.calls("/work").remove(0);
    assert!(second["contextId"].is_string() && second["metadata"]["matrix_sender_name"] == "Née Autre");
    assert_eq!(w.agent.sees("CancelTask").await.headers["x-user-id"], owner.id);
}

#[tokio::test]
async fn add_and_doctor_name_what_is_wrong_and_run_nothing() {
    let w = World::stopped(&[]).await;
    let warning = |name: &str, url: &str| {
        let added = w.sotto.output("sotto", &["agent", "add", name, url]);
        let checks = w.sotto.json(&["doctor"]);
        let check = checks.as_array().unwrap().iter().find(|check| check["check"] == format!("agent {name}")).unwrap();
        let warning = String::from_utf8(added.stderr).unwrap();
        // The card alone does not show these.
        assert!(
            added.status.success()
                && warning.is_empty() == (check["ok"] == true || ["moved", "locked"].contains(&name))
        );
        check["remedy"].as_str().map(|remedy| format!("{} {remedy}", check["finding"])).unwrap_or_default()
    };
    for (name, path) in [("rpc", ""), ("rest", "/1.0-rest"), ("legacy", "/0.3-rpc"), ("legacy-rest", "/0.3-rest")] {
        assert_eq!(warning(name, &format!("{}{path}", w.agent.url)), "");
    }
    assert!(warning("down", &format!("http://127.0.0.1:{}", free_port())).contains("start the agent"));

    let moved = w.agent.inject("agent-card", card("/1.0-rpc", json!({})));
    assert!(warning("moved", &format!("{}/nowhere", w.agent.url)).contains("names the path /1.0-rpc, which works"));
    drop(moved);
    let demanding =
        w.agent.inject("agent-card", card("/", json!({ "extensions": [{ "uri": "urn:needed", "required": true }] })));
    assert!(warning("demanding", &w.agent.url).contains("urn:needed"));
    drop(demanding);
    let _locked = w.agent.inject("POST", Fault::Answer(401, String::new()));
    assert!(warning("locked", &w.agent.url).contains("bearer_token_file"));
    assert!(w.calls("").is_empty());
}

#[tokio::test]
async fn try_prints_the_wire_and_what_a_room_would_see() {
    let mut w = World::stopped(&[]).await;
    std::fs::write(w.folder.join("token"), "tokenmarker").unwrap();
    w.add_agent("a", "", &["--bearer-token-file", w.folder.join("token").to_str().unwrap()]);
    let printed = w.sotto.run("sotto", &["agent", "try", "a", "/work-1-tried"]);
    for expected in ["> POST / {", "GetTask", "< HTTP 200", "A room would see:\nsaid-tried.\n"] {
        assert!(printed.contains(expected) && !printed.contains("tokenmarker"), "{printed}");
    }
    assert!(w.sotto.run("sotto", &["agent", "try", "a", "/ask-it"]).contains("which-it?"));
    assert!(w.sotto.refused("sotto", &["agent", "try", "a", "/fail-it"]).contains("agent_failed"));
}
