//! Past each limit the refusal is clear, within a cap on memory, and the service goes on.
#![cfg(target_os = "linux")]

use std::convert::Infallible;

use axum::{Router, body::Body, http::header::CONTENT_TYPE, routing::any};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::json;
use sotto_proto::{Attachment, MAX_MESSAGE_BYTES, PeekRequest, crypto_client::CryptoClient};
use sotto_tests::{installation::DELEGATION, proxy::Fault, world::World};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, transport::Endpoint};

/// A process that buffered any of the endless bodies below would die of it.
const MEMORY_CAP: [&str; 2] = ["prlimit", "--data=400000000"];

async fn capped(path: &str) -> World {
    let mut w = World::stopped(&[]).await;
    w.add_agent("a", path, &[]);
    w.sotto.appservice.wrap(&MEMORY_CAP);
    w.sotto.sidecar.wrap(&MEMORY_CAP);
    w.sotto.start().await;
    w
}

fn endless(start: &'static str) -> impl futures_util::Stream<Item = Result<Bytes, Infallible>> {
    stream::iter([Bytes::from(start)]).chain(stream::repeat(Bytes::from(vec![b' '; 1 << 16]))).map(Ok)
}

/// Answers every request with a body that never ends.
async fn babbler(media_type: &'static str, start: &'static str) -> (String, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let babble =
        Router::new().fallback(any(async move || ([(CONTENT_TYPE, media_type)], Body::from_stream(endless(start)))));
    (url, AbortOnDropHandle::new(tokio::spawn(async { axum::serve(listener, babble).await.unwrap() })))
}

#[tokio::test]
async fn a_transaction_is_bounded_in_size_and_in_nesting() {
    let w = capped("").await;
    assert_eq!(w.push("large", format!(r#"{{"events": []{}}}"#, " ".repeat((32 << 20) - 14))).await, 200);
    assert_eq!(w.push("too large", format!(r#"{{"events": []{}}}"#, " ".repeat((32 << 20) - 13))).await, 413);
    assert_eq!(w.push("tiny events", format!(r#"{{"events": [{}0]}}"#, "0,".repeat(1 << 20))).await, 200);
    let nested = format!("{}{}", "[".repeat(30_000), "]".repeat(30_000));
    let event = json!({ "event_id": "$deep", "room_id": "!r", "sender": "@s:x", "origin_server_ts": 1, "type": "m.room.message", "content": { "x": "NESTED" } });
    assert_eq!(w.push("deep", json!({ "events": [event] }).to_string().replace(r#""NESTED""#, &nested)).await, 200);
    w.sotto.appservice.logs("malformed=1\n").await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "still").await;
}

#[tokio::test]
async fn an_endless_response_stream_or_card_ends_its_job() {
    for (path, media_type, start) in
        [("", "application/json", "{"), ("/1.0-rpc-stream", "text/event-stream", "data: {")]
    {
        let mut w = capped(path).await;
        let (owner, room) = w.room().await;
        w.answered(&owner, &room, "warm").await;
        let (agent, (url, _babbler)) = (w.agent.upstream(), babbler(media_type, start).await);
        w.agent.switch_to(&url);
        let ends_as = async |w: &World, ghost: &str, reason: &str| {
            let asked = owner.mention(&room, ghost, "/say-never").await;
            assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], reason);
        };
        ends_as(&w, &w.ghost, "response_too_large").await;
        // The reload forgets the card.
        w.add_agent("b", "", &[]);
        ends_as(&w, &w.ghost, "card_unusable").await;
        w.agent.switch_to(&agent);
        let deep = w.agent.inject(
            "messageId",
            Fault::Answer(200, format!(r#"{{"result": {{"message": {{"parts": {}"#, "[".repeat(100_000))),
        );
        ends_as(&w, &w.ghost, "response_unreadable").await;
        drop(deep);
        w.answered(&owner, &room, "still").await;
    }
}

#[tokio::test]
async fn the_sidecar_bounds_a_message_and_a_batch() {
    let w = capped("").await;
    let socket = Endpoint::from_shared(format!("unix:{}", w.sotto.dir.join("run/crypto.sock").display())).unwrap();
    let mut sidecar = CryptoClient::new(socket.connect_lazy());
    let too_large = sidecar.seal_attachment(Attachment { data: vec![0; MAX_MESSAGE_BYTES + 1] }).await;
    assert_eq!(too_large.unwrap_err().code(), Code::OutOfRange);
    let too_many = PeekRequest { events: vec![String::new(); 129], ..Default::default() };
    let too_many = sidecar.peek(too_many).await;
    assert!(too_many.unwrap_err().message().contains("128 events at most"));
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "still").await;
}
