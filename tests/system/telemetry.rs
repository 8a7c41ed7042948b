//! Metrics, traces and logs say what happened, and nothing of what was said.

use std::{collections::BTreeSet, fs};

use serde_json::{Value, json};
use sotto_tests::{
    CHECKOUT, eventually,
    installation::{DELEGATION, INTAKE},
    process::free_port,
    proxy::{Fault, Proxy},
    world::World,
};

use crate::scrape;

#[tokio::test]
async fn one_trace_runs_through_the_push_the_sidecar_the_agent_and_the_reply() {
    let collector = Proxy::to("http://127.0.0.1:1").await;
    let _taking = collector.inject("POST /v1/traces", Fault::Answer(200, "{}".into()));
    let w = World::with(&[("otlp_endpoint", &collector.url)]).await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "warm").await;
    w.agent.forget();
    let asked = owner.mention(&room, &w.ghost, "/say-secretword").await;
    w.sotto.audited(DELEGATION, &asked).await;
    let trace = w.sotto.json(&["explain", &asked])["trace_id"].take();
    let spans = || {
        let list = |value: &Value, key: &str| value[key].as_array().unwrap().clone();
        let exports = collector.seen("").into_iter().flat_map(|export| list(&export.json(), "resourceSpans"));
        let spans = exports.flat_map(|resource| list(&resource, "scopeSpans")).flat_map(|scope| list(&scope, "spans"));
        Vec::from_iter(spans.filter(|span| span["traceId"] == trace))
    };
    let names = || BTreeSet::from_iter(spans().iter().map(|span| span["name"].as_str().unwrap().to_owned()));
    eventually("every span", async || {
        names().iter().eq(["agent", "derive", "open", "peek", "prepare", "push", "reply", "seal"])
    })
    .await;
    let spans = spans();
    let parent_of = |child: &Value| spans.iter().find(|span| span["spanId"] == child["parentSpanId"]);
    let name = |span: &Value| span["name"].as_str().unwrap().to_owned();
    let lineage = spans.iter().map(|span| format!("{}/{}", parent_of(span).map(name).unwrap_or_default(), name(span)));
    assert_eq!(
        Vec::from_iter(BTreeSet::from_iter(lineage)).join(" "),
        "/push agent/prepare derive/open peek/open push/agent push/derive push/peek push/reply reply/seal"
    );
    assert!(w.agent.seen("messageId")[0].headers["traceparent"].to_str().unwrap().contains(trace.as_str().unwrap()));
    assert!(collector.seen("secretword").is_empty());
}

#[tokio::test]
async fn both_processes_serve_metrics_with_no_identifier_and_every_alert_names_a_real_one() {
    let sidecar_metrics = format!("127.0.0.1:{}", free_port());
    let w = World::with(&[("crypto_metrics_listen", &sidecar_metrics)]).await;
    let (owner, room) = w.room().await;
    w.sotto.audited(DELEGATION, &owner.mention(&room, &w.ghost, "/say-secretword").await).await;
    w.sotto.audited(INTAKE, &owner.send_as_is(&room, "m.room.encrypted", json!({ "algorithm": "other" })).await).await;
    w.sotto.job_reaches(&owner.mention(&room, &w.ghost, "/work-600-x").await, "awaiting_task").await;

    let metrics =
        scrape(&w.sotto.metrics_url).await + scrape(&format!("http://{sidecar_metrics}/metrics")).await.as_str();
    for line in [
        r#"sotto_jobs_ended_total{outcome="ok",reason="answered"} 1"#,
        r#"sotto_waiting{state="awaiting_task"} 1"#,
        r#"sotto_neighbour_up{neighbour="sidecar"} 1"#,
        r#"sotto_crypto_ghosts{condition="published"} 1"#,
        r#"sotto_crypto_calls_total{call="seal",code="Ok"}"#,
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }
    assert!(!metrics.contains(['@', '!', '$']) && !metrics.contains("secretword"));
    let alerts = fs::read_to_string(format!("{CHECKOUT}/deploy/alerts.yml")).unwrap();
    // A finding has no series until there is one, and the tests of drift see those.
    let named = alerts
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("sotto_") && !word.contains("findings"));
    assert_eq!(Vec::from_iter(named.filter(|name| !metrics.contains(&format!("\n{name}")))), [""; 0]);
}
