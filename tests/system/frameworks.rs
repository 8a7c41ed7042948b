//! The manual's recipe for each agent framework, run on that framework's own A2A server.

use std::fs;

use sotto_tests::{
    CHECKOUT,
    installation::DELEGATION,
    person::{Heard, Person},
    python::Python,
    world::World,
};

const ANSWER: &str = "We have two red pens and two red pads.";

/// The section of the manual under `title`: its Python, which must be in the agent's file, and its agent's address.
fn recipe(title: &str, script: &str) -> String {
    let manual = fs::read_to_string(format!("{CHECKOUT}/docs/frameworks.md")).unwrap();
    let section = manual.split("\n## ").find(|section| section.starts_with(title)).unwrap();
    let source = fs::read_to_string(format!("{CHECKOUT}/tests/frameworks/{script}.py")).unwrap();
    let python = section.split("```python\n").nth(1).unwrap().split("```").next().unwrap();
    assert!(python.lines().all(|line| source.contains(line)), "the manual's code is not that of {script}.py");
    let command = section.lines().find(|line| line.starts_with("sotto agent add shop ")).unwrap();
    command.split(' ').nth(4).unwrap().into()
}

/// All that the ghost sends for one prompt, and its job's `terminal_reason`.
async fn turn(w: &World, asker: &Person, room: &str, prompt: &str) -> (Vec<Heard>, String) {
    let before = asker.heard(room, &w.ghost).len();
    let record = w.sotto.audited(DELEGATION, &asker.mention(room, &w.ghost, prompt).await).await;
    asker.catches_up(room).await;
    let said = asker.heard(room, &w.ghost).split_off(before);
    assert!(
        said.iter().all(|heard| heard.was_encrypted && record["reply_event_id"] == heard.original_id()),
        "{said:#?}"
    );
    assert!(!format!("{said:?}").contains("marker"), "{said:#?}");
    (said, record["terminal_reason"].as_str().unwrap().into())
}

async fn converses(title: &str, script: &str, streams_tokens: bool) {
    let (mut w, python) = (World::stopped(&[("sender_rate_burst", "100")]).await, Python::install().unwrap());
    let (_model, model_url) = python.model(&w.folder).await;
    let (_agent, url) = python.framework(script, &recipe(title, script), &model_url, &w.folder).await;
    w.add_agent_at("shop", &url, &[]);
    assert!(w.sotto.run("sotto", &["agent", "try", "shop", "/answer"]).contains(&format!("would see:\n{ANSWER}\n")));

    // With one worker nothing streams.
    for concurrency in ["64", "1"] {
        w.sotto.set("concurrency", concurrency);
        w.sotto.restart().await;
        let report = w.sotto.output("sotto", &["doctor"]).stdout;
        assert!(String::from_utf8_lossy(&report).contains("ok    agent shop"), "{}", String::from_utf8_lossy(&report));
        let asker = w.person(&format!("asker{concurrency}-")).await;
        let room = asker.room_with(&w.ghosts, true).await;
        asker.hears(&room, &w.ghost, "decrypts").await;
        for prompt in ["/answer", "/reason", "/tool"] {
            let (said, _) = turn(&w, &asker, &room, prompt).await;
            assert_eq!(said.last().unwrap().text().trim_start_matches("Let me check. "), ANSWER, "{prompt}");
        }
        let (said, _) = turn(&w, &asker, &room, "/count").await;
        assert!(said.last().unwrap().text().ends_with(" 39 40"));
        let is_draft = |heard: &Heard| heard.text().starts_with("1 2 3") && heard.text().ends_with("Still writing…");
        assert!(!streams_tokens || concurrency == "1" || said.iter().any(is_draft), "{said:#?}");
        assert_ne!(turn(&w, &asker, &room, "/refuse").await.1, "answered");
    }
}

#[tokio::test]
async fn google_adk() {
    converses("Google ADK", "adk_agent", false).await;
}

#[tokio::test]
async fn agno() {
    converses("Agno", "agno_agent", true).await;
}

#[tokio::test]
async fn langgraph() {
    converses("LangGraph", "langgraph_agent", true).await;
}

#[tokio::test]
async fn microsoft_agent_framework() {
    converses("Microsoft Agent Framework", "microsoft_agent", false).await;
}

#[tokio::test]
async fn strands() {
    converses("Strands", "strands_agent", true).await;
}
