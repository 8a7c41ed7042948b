//! The rig: a real Synapse, a real agent, the real binaries and real clients, all on loopback.
//!
//! Its helpers panic when something is wrong, so that a test reads as a story.
#![recursion_limit = "256"]

pub mod authentication_service;
pub mod checker;
pub mod installation;
pub mod person;
pub mod process;
pub mod proxy;
pub mod python;
pub mod schemas;
pub mod snapshot;
pub mod synapse;
pub mod world;

use std::{collections::HashMap, time::Duration};

use matrix_sdk_crypto::vodozemac::megolm::MegolmMessage;
use serde_json::Value;
use tokio::time::{Instant, sleep};

pub const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// Far above what anything takes on an idle machine. No test passes or fails by being fast.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The first thing that `look` finds.
pub async fn until<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        sleep(Duration::from_millis(40)).await;
    }
}

/// Waits for `holds` to be true.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until(what, async || holds().await.then_some(())).await;
}

/// Gives something that must not happen the time to happen.
pub async fn pause(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

pub fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

pub async fn answers(url: &str) -> bool {
    http().get(url).send().await.is_ok_and(|response| response.status().is_success())
}

/// The session and the index of an encrypted event's content.
pub fn megolm_index(content: &Value) -> (String, u32) {
    let message = MegolmMessage::from_base64(content["ciphertext"].as_str().unwrap()).unwrap();
    (content["session_id"].as_str().unwrap().into(), message.message_index())
}

/// The indexes that stand for more than one ciphertext among these contents.
pub fn reused_indexes(contents: impl Iterator<Item = Value>) -> Vec<(String, u32)> {
    let mut used = HashMap::new();
    let reused = contents.filter(|content| {
        *used.entry(megolm_index(content)).or_insert(content["ciphertext"].clone()) != content["ciphertext"]
    });
    reused.map(|content| megolm_index(&content)).collect()
}
