//! Each thing that `sotto doctor` checks is broken in turn.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use reqwest::Method;
use serde_json::json;
use sotto_tests::{proxy::Fault, world::World};

/// The named check is the first to fail, with that in its remedy.
#[track_caller]
fn finds(w: &World, check: &str, remedy: &str) {
    let checks = w.sotto.json(&["doctor"]);
    let first =
        checks.as_array().unwrap().iter().find(|check| check["ok"] == false).unwrap_or_else(|| panic!("{checks:#}"));
    assert!(
        first["check"].as_str().unwrap().starts_with(check) && first["remedy"].as_str().unwrap().contains(remedy),
        "{checks:#}"
    );
    assert_eq!(w.sotto.output("sotto", &["doctor"]).status.code(), Some(1));
}

#[tokio::test]
async fn each_fault_is_found_and_comes_with_its_remedy() {
    let (mut w, mut synapse) = World::with_own_synapse().await;
    assert_eq!(w.sotto.run("sotto", &["doctor"]).lines().filter(|line| line.starts_with("ok")).count(), 12);

    for (file, from, to, check, remedy) in [
        ("app/sotto.toml", "listen =", "lisen =", "settings", "sotto settings"),
        ("app/sotto.toml", "server_name = \"", "server_name = \"other.", "as_token", "server_name"),
        ("app/sotto.toml", "\nlisten =", "\nconcurrency = 9\nlisten =", "running appservice", "restart"),
        ("crypto/sotto-crypto.toml", "\nas_token =", "\nkey_backup = false\nas_token =", "running sidecar", "restart"),
        ("app/sotto.toml", "[agents.a]", "[agents.a]\nallow = ['alice']", "settings", "user ID"),
        ("registration.yaml", "hs_token: \"", "hs_token: \"x", "registration", "agree"),
        ("registration.yaml", "as_token: ", "as_token: [", "registration", "mend the file"),
    ] {
        let before = w.sotto.edit(file, |text| text.replace(from, to));
        finds(&w, check, remedy);
        assert!(
            !w.sotto
                .json(&["doctor"])
                .to_string()
                .contains(before.split("as_token").nth(1).unwrap().split('"').nth(1).unwrap())
        );
        w.sotto.edit(file, |_| before);
    }
    w.sotto.edit("registration.yaml", |text| {
        format!("\u{feff}# mine\n{text}")
            .replace('\n', "\r\n")
            .replace("token: \"", "token: '")
            .replace("\"\r\nhs_", "'\r\nhs_")
            .replace("\"\r\nsender", "'\r\nsender")
    });
    w.sotto.run("sotto", &["doctor"]);

    let key = w.sotto.dir.join("crypto/store.key");
    fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    finds(&w, "file modes", "store.key");
    fs::set_permissions(&key, Permissions::from_mode(0o600)).unwrap();

    w.sotto.ledger("UPDATE _sqlx_migrations SET version = 99 WHERE version = 2").await;
    finds(&w, "ledger", "sotto restore");
    w.sotto.ledger("UPDATE _sqlx_migrations SET version = 2 WHERE version = 99").await;

    let unknown_token = Fault::Answer(401, json!({ "errcode": "M_UNKNOWN_TOKEN" }).to_string());
    let no_device = Fault::Answer(200, json!({ "user_id": w.ghost }).to_string());
    let no_names = Fault::Rewrite(|found| found["capabilities"]["m.set_displayname"]["enabled"] = false.into());
    for (wire, request, fault, check, remedy) in [
        (&w.homeserver, "/versions", Fault::outage(), "homeserver", "start Synapse"),
        (&w.homeserver, "/versions", Fault::Software("Synapse/1.99.0"), "homeserver", "1.141"),
        (&w.homeserver, "/whoami", unknown_token, "as_token", "app_service_config_files"),
        (&w.pushes, "/ping", Fault::Answer(403, "{}".into()), "hs_token", "hs_token"),
        (&w.homeserver, "/whoami device_id", no_device, "ghost", "1.141"),
        (&w.homeserver, "/capabilities", no_names, "ghost", "enable_set_displayname"),
        (&w.agent, "agent-card", Fault::outage(), "agent a", "start the agent"),
        (&w.agent, ".json", Fault::Answer(200, "<html>".into()), "agent a", "`card`"),
    ] {
        let _broken = wire.inject(request, fault);
        finds(&w, check, remedy);
    }

    w.sotto.sidecar.kill();
    finds(&w, "sidecar", "sotto-crypto serve");
    w.sotto.appservice.kill();
    finds(&w, "appservice", "sotto up");

    // New tokens, which Synapse has yet to read.
    w.sotto.start().await;
    w.sotto.run("sotto", &["rotate-tokens"]);
    finds(&w, "as_token", "restart Synapse");
    synapse.restart().await;
    finds(&w, "hs_token", "restart both");
    w.sotto.restart().await;
    w.sotto.run("sotto", &["doctor"]);
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "rotated").await;
}

#[tokio::test]
async fn a_deleted_device_and_a_replaced_identity_are_found() {
    for replaces_the_identity in [false, true] {
        let w = World::start().await;
        fs::remove_file(w.sotto.dir.join("registration.yaml")).unwrap();
        w.sotto.run("sotto", &["doctor"]);
        if replaces_the_identity {
            let other = matrix_sdk_crypto::OlmMachine::new(w.ghost.as_str().try_into().unwrap(), "OTHER".into()).await;
            let master_key = other.bootstrap_cross_signing(true).await.unwrap().upload_signing_keys_req.master_key;
            w.as_ghost(Method::POST, "keys/device_signing/upload", json!({ "master_key": master_key })).await;
        } else {
            let device = w.sotto.json(&["status"])["ghosts"][0]["device_id"].take();
            w.as_ghost(Method::DELETE, &format!("devices/{}", device.as_str().unwrap()), json!({})).await;
        }
        finds(&w, "ghost", "sotto-crypto recover");
    }
}
