//! Whole-system tests: the real binaries, between a real Synapse and an agent on the official A2A SDK.
#![recursion_limit = "256"]

/// Makes each function two tests, which are given the path of an agent that speaks A2A 1.0 or 0.3.
macro_rules! on_both_versions {
    ($(async fn $name:ident($agent:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn story($agent: &str) $body

            #[tokio::test]
            async fn a2a_1_0() {
                story("/1.0-rpc").await;
            }

            #[tokio::test]
            async fn a2a_0_3() {
                story("/0.3-rpc").await;
            }
        }
    )*};
}

mod agent_setup;
mod answers;
mod catch_up;
mod commands;
mod content;
mod controls;
mod conversations;
mod crash_recovery;
mod delegation;
mod derivation;
mod devices;
mod doctor;
mod drift;
mod faults;
mod federation;
mod files;
mod frameworks;
mod history;
mod intake;
mod isolation;
mod limits;
mod long_tasks;
mod meaning;
mod missing_keys;
mod moderation;
mod moving;
mod operating;
mod other_homeservers;
mod policy;
mod pooling;
mod reading;
mod readme;
mod recovery;
mod replicas;
mod replies;
mod requests;
mod rollbacks;
mod rooms;
mod sealing;
mod settings;
mod sidecars;
mod telemetry;
mod trust;
mod verification;

async fn scrape(url: &str) -> String {
    sotto_tests::http().get(url).send().await.unwrap().text().await.unwrap()
}
