//! A ghost's one device, and its store.

use std::fs;

use matrix_sdk::ruma::events::room::member::MembershipState;
use reqwest::Method;
use serde_json::json;
use sotto_tests::{eventually, installation::files_holding, pause, proxy::Fault, world::World};

#[tokio::test]
async fn a_device_is_published_before_the_join_and_outlives_a_crash_at_any_step() {
    let mut w = World::stopped(&[]).await;
    w.add_agent("a", "", &[]);
    let lost = w.homeserver.inject("PUT /devices/", Fault::LoseResponse);
    w.sotto.appservice.start();
    w.sotto.sidecar.start();
    let first_device = lost.caught().await[0].uri.clone();
    let owner = w.person("owner").await;
    let room = owner.room_with(&[], true).await;
    owner.invite(&room, &w.ghost).await;
    w.sotto.appservice.logs("waiting for the ghost's keys").await;
    let mut step = lost;
    for next in ["m.secret_storage.default_key", "/device_signing/upload", "/keys/upload", "/signatures/upload"] {
        w.sotto.sidecar.kill();
        step = w.homeserver.inject(next, Fault::LoseResponse);
        w.sotto.sidecar.start();
        step.caught().await;
    }
    w.sotto.kill();
    assert!(w.homeserver.seen("/join/").is_empty());
    drop(step);

    w.sotto.start().await;
    owner.sees_member(&room, &w.ghost, MembershipState::Join).await;
    w.answered(&owner, &room, "first").await;
    let devices = owner.devices_of(&w.ghost).await;
    let ids: Vec<_> = devices.as_object().unwrap().keys().collect();
    assert!(ids.len() == 1 && first_device.contains(ids[0]));
    w.sotto.restart().await;
    w.answered(&owner, &room, "second").await;
    assert_eq!(owner.devices_of(&w.ghost).await, devices);
    let master = owner.master_key_of(&w.ghost).await;
    let uploads = |pattern: &str| w.homeserver.seen(&format!("/device_signing/upload {pattern}")).len();
    assert_eq!((uploads("master_key"), uploads(&master)), (1, 1));
    assert!(w.homeserver.seen("/login").is_empty() && w.homeserver.seen("SOTTO_INVITES").is_empty());
}

#[tokio::test]
async fn a_second_process_or_a_wrong_store_key_is_refused_and_loses_nothing() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    assert!(w.sotto.refused("sotto-crypto", &["serve"]).contains("another sotto-crypto is already using"));
    assert!(w.sotto.refused("sotto", &["serve"]).contains("another sotto is already using"));

    let shared = std::process::Command::new("find")
        .arg(w.sotto.dir.join("crypto"))
        .args(["-type", "f", "!", "-perm", "600"])
        .output();
    assert_eq!(String::from_utf8(shared.unwrap().stdout).unwrap(), "");

    w.sotto.sidecar.kill();
    let key_file = w.sotto.dir.join("crypto/store.key");
    let key = fs::read_to_string(&key_file).unwrap();
    for (wrong, message) in [("0".repeat(64), "does not open this key store"), ("short".into(), "is damaged")] {
        fs::write(&key_file, wrong).unwrap();
        assert!(w.sotto.refused("sotto-crypto", &["serve"]).contains(message));
    }
    fs::remove_file(&key_file).unwrap();
    assert!(w.sotto.refused("sotto-crypto", &["serve"]).contains("is missing"));
    fs::write(&key_file, format!("{key}\r\n")).unwrap();
    w.sotto.start().await;
    w.answered(&owner, &room, "after").await;

    for stored in [&room, &owner.id, &owner.device] {
        assert!(files_holding(&w.sotto.dir.join("crypto"), stored).is_empty(), "{stored} is stored in the clear");
    }
}

#[tokio::test]
async fn an_idle_ghost_and_small_talk_ask_nothing_of_the_homeserver_and_an_answer_three_things() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "warm").await;
    w.homeserver.sees("PUT /room_keys/keys").await;
    pause(3).await;
    w.homeserver.forget();
    let small_talk = owner.say(&room, "nice weather").await;
    w.sotto.envelope_reaches(&small_talk, "derived").await;
    pause(2).await;
    let made = || Vec::from_iter(w.homeserver.seen("user_id=").into_iter().map(|request| request.uri));
    assert_eq!(made(), [""; 0]);

    // An answer that is slow for any reason adds a placeholder, so it is enough that one in a few is this cheap.
    let mut costs = Vec::new();
    while costs.last().is_none_or(|made: &Vec<String>| made.len() != 3) {
        assert!(costs.len() < 5, "{costs:?}");
        w.homeserver.forget();
        w.answered(&owner, &room, &format!("cheap{}", costs.len())).await;
        costs.push(made());
    }
    let made = costs.pop().unwrap();
    assert!(made[0].contains("timeout=0") && made[1].contains("/members"), "{made:?}");
}

#[tokio::test]
async fn one_time_keys_are_refilled_and_a_fallback_key_covers_the_gap() {
    let mut w = World::start().await;
    let owner = w.person("owner").await;
    let device = owner.devices_of(&w.ghost).await.as_object().unwrap().keys().next().unwrap().clone();
    let wanted = json!({ "one_time_keys": { &w.ghost: { &device: "signed_curve25519" } } });
    let ghost = w.ghost.clone();
    let claims_fallback = async || {
        let claimed = owner.call(Method::POST, "keys/claim", wanted.clone()).await;
        claimed["one_time_keys"][&ghost][&device].as_object().unwrap().values().all(|key| key["fallback"] == true)
    };
    for _ in 0..50 {
        assert!(!claims_fallback().await);
    }
    assert!(claims_fallback().await);
    w.sotto.set("idle_sync_interval", "1s");
    w.sotto.restart().await;
    eventually("a refill", async || !claims_fallback().await).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_appservice_cannot_read_the_sidecars_folder_and_neither_process_dumps_core() {
    let mut w = World::stopped(&[]).await;
    std::os::unix::fs::symlink(w.sotto.dir.join("crypto"), w.sotto.dir.join("shortcut")).unwrap();
    w.add_agent("a", "", &["--bearer-token-file", w.sotto.dir.join("shortcut/sotto-crypto.toml").to_str().unwrap()]);
    w.sotto.start().await;
    for process in [&w.sotto.appservice, &w.sotto.sidecar] {
        let limits = fs::read_to_string(format!("/proc/{}/limits", process.id())).unwrap();
        assert!(
            limits.lines().any(|line| line.split_whitespace().eq(["Max", "core", "file", "size", "0", "0", "bytes"]))
        );
        assert!(process.log().contains("Landlock is in force"), "this test needs a kernel with Landlock");
    }
    w.sotto.appservice.logs("sotto-crypto.toml: Permission denied").await;
}
