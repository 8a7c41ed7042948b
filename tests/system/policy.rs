//! What an operator decides for each agent, changed while the service runs.

use std::fs;

use matrix_sdk::ruma::events::room::member::MembershipState;
use serde_json::{Value, json};
use sotto_tests::{
    eventually, http,
    installation::{DELEGATION, files_holding},
    person::Person,
    proxy::Fault,
    python::Python,
    world::World,
};

const UNOPENED: &str = "no_agent_in_room";

async fn ends_as(w: &World, person: &Person, room: &str) -> String {
    let asked = person.mention(room, &w.ghost, "/say-so").await;
    let end = || match w.sotto.audit(DELEGATION).into_iter().find(|record| record["matrix_event_id"] == asked) {
        Some(record) => record["terminal_reason"].as_str().map(String::from),
        None => {
            let explained = String::from_utf8(w.sotto.output("sotto", &["explain", &asked, "--json"]).stdout).unwrap();
            explained.contains(UNOPENED).then(|| UNOPENED.into())
        }
    };
    eventually("the mention to end", async || end().is_some()).await;
    end().unwrap()
}

#[tokio::test]
async fn senders_rooms_stages_and_encryption_are_each_obeyed_after_a_reload() {
    let w = World::with(&[("sender_rate_burst", "100")]).await;
    let (owner, sealed) = w.room().await;
    let clear = owner.room_with(&w.ghosts, false).await;
    let puppet = w.guest("telegram_", &owner, &clear).await;
    assert_eq!(ends_as(&w, &puppet, &clear).await, "sender_not_allowed");
    let plain = w.sotto.edit("app/sotto.toml", str::to_owned);

    for (top, agent, in_sealed, in_clear) in [
        (String::new(), format!("allow_rooms = ['{clear}']"), UNOPENED, "answered"),
        (format!("staging_rooms = ['{sealed}']"), "stage = 'dev'".into(), "answered", "room_not_allowed"),
        (String::new(), "encryption = 'require'".into(), "answered", "encryption_required"),
        (String::new(), format!("rooms.'{sealed}'.encryption = 'refuse'"), UNOPENED, "answered"),
        (String::new(), "deny_senders = ['@owner*']".into(), "sender_not_allowed", "sender_not_allowed"),
    ] {
        w.sotto.edit("app/sotto.toml", |_| format!("{top}\n{plain}{agent}\n"));
        w.sotto.run("sotto", &["reload"]);
        assert_eq!(
            [ends_as(&w, &owner, &sealed).await, ends_as(&w, &owner, &clear).await],
            [in_sealed, in_clear],
            "{agent}"
        );
    }
    assert_eq!(ends_as(&w, &puppet, &clear).await, "sender_not_allowed", "a list of one's own adds to the defaults");
    w.sotto.edit("app/sotto.toml", |_| format!("{plain}allow = ['localhost', '@telegram_*']\n"));
    w.sotto.run("sotto", &["reload"]);
    assert_eq!(ends_as(&w, &puppet, &clear).await, "answered");
    assert!(w.sotto.run("sotto", &["agent", "list"]).contains("@telegram_* of localhost"));

    w.sotto.edit("app/sotto.toml", |_| format!("{plain}stage = 'dev'\n"));
    w.sotto.run("sotto", &["reload"]);
    let elsewhere = owner.create_room(json!({ "invite": w.ghosts })).await;
    owner.sees_member(&elsewhere, &w.ghost, MembershipState::Leave).await;
}

#[tokio::test]
async fn a_saved_file_takes_effect_by_itself_and_a_bad_one_keeps_the_last_good_policy() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let other = owner.room_with(&w.ghosts, true).await;
    w.sotto.append_settings("daily_budget = 2");
    w.sotto.appservice.logs("reloaded the agents").await;
    let good = w.sotto.edit("app/sotto.toml", |text| text.replace("budget = 2", "budget = 'lots'"));
    w.sotto.appservice.logs("the last good agents stay in force").await;
    assert!(w.sotto.refused("sotto", &["reload"]).contains("`agents.a.daily_budget`: expected a whole number"));
    assert!(
        http().get(&w.sotto.metrics_url).send().await.unwrap().text().await.unwrap().contains("sotto_settings_valid 0")
    );
    for end in ["answered", "answered", "budget_spent"] {
        assert_eq!(ends_as(&w, &owner, &room).await, end);
    }

    w.sotto.edit("app/sotto.toml", |_| good);
    w.sotto.restart().await;
    assert_eq!([ends_as(&w, &owner, &room).await, ends_as(&w, &owner, &other).await], ["budget_spent", "answered"]);
    owner.say(&room, "!budget").await;
    owner.hears(&room, &w.ghost, "a: 2 of 2 used").await;
    w.sotto.appservice.kill();
    w.sotto.ledger("UPDATE bridge_budgets SET day = day - 1").await;
    w.sotto.start().await;
    assert_eq!(ends_as(&w, &owner, &room).await, "answered");
}

#[tokio::test]
async fn a_card_that_stops_verifying_quarantines_its_agent_until_its_new_key_is_pinned() {
    let w = World::with(&[("sender_rate_burst", "100")]).await;
    let (owner, room) = w.room().await;
    Python::install().unwrap().run("signed_card", &w.folder);
    let [keys, old, new] =
        ["keys", "old", "new"].map(|name| fs::read_to_string(w.folder.join(format!("{name}.json"))).unwrap());
    let keys: Value = serde_json::from_str(&keys).unwrap();
    let pin = |keys: Value| {
        fs::write(w.sotto.dir.join("app/pin.json"), format!("\u{feff}{}", json!({ "keys": keys }))).unwrap()
    };
    let serve = |card: &str| w.agent.inject("agent-card.json", Fault::Answer(200, card.into()));
    pin(json!([keys["old"]]));
    w.sotto.append_settings("card_keys_file = 'pin.json'");
    w.sotto.run("sotto", &["reload"]);
    assert_eq!(ends_as(&w, &owner, &room).await, "quarantined", "the agent's own card is not signed");

    let served = serve(&old);
    assert_eq!(ends_as(&w, &owner, &room).await, "answered");
    let running = owner.mention(&room, &w.ghost, "/work-600-never").await;
    w.sotto.job_reaches(&running, "awaiting_task").await;
    let tampered = serve(&old.replace("7.1", "7.2"));
    drop(served);
    assert_eq!(w.sotto.audited(DELEGATION, &running).await["terminal_reason"], "quarantined");
    assert_eq!(ends_as(&w, &owner, &room).await, "quarantined");
    drop(tampered);
    let (_rotated, calls) = (serve(&new), w.calls("").len());
    assert_eq!((&*ends_as(&w, &owner, &room).await, w.calls("").len()), ("quarantined", calls));
    pin(json!([keys["old"], keys["new"]]));
    assert_eq!(ends_as(&w, &owner, &room).await, "answered");
}

#[tokio::test]
async fn a_credential_is_masked_before_it_is_stored_or_streamed_and_the_room_is_told() {
    let w = World::speaking("/1.0-rpc-stream", &[]).await;
    let (owner, room) = w.room().await;
    let hex = |text: &str| String::from_iter(text.bytes().map(|byte| format!("{byte:02x}")));
    let (first, rest) = (format!("Use {}_SECRETPART", "ghp"), "0a1b2c3d4e5f6g7h8i9jklmnop now");
    owner.mention(&room, &w.ghost, &format!("/halves-{}-{}", hex(&first), hex(rest))).await;
    owner.hears(&room, &w.ghost, "Use\n\n⏳").await;
    assert!(files_holding(&w.sotto.dir, "SECRETPART").is_empty());
    owner.hears(&room, &w.ghost, "Use (credential masked) now").await;
    owner.hears(&room, &w.ghost, "has been masked").await;
    assert!(!format!("{:?}", owner.heard(&room, &w.ghost)).contains("SECRETPART"));

    w.sotto.append_settings("credential_scan = 'off'");
    w.sotto.run("sotto", &["reload"]);
    owner.mention(&room, &w.ghost, &format!("/hex-{}", hex(&format!("{first}{rest}")))).await;
    owner.hears(&room, &w.ghost, "SECRETPART").await;
}

#[tokio::test]
async fn a_ghost_gets_its_name_once_an_agent_that_was_down_is_up() {
    let mut w = World::stopped(&[]).await;
    w.add_agent("a", "", &[]);
    let down = w.agent.inject("", Fault::outage());
    w.sotto.start().await;
    w.sotto.appservice.logs("its profile is not set").await;
    drop(down);
    w.homeserver.sees("PUT /displayname Scripted").await;
}

#[tokio::test]
async fn a_persons_budget_holds_in_a_new_room() {
    let w = World::start().await;
    w.sotto.append_settings("daily_budget_per_person = 1");
    w.sotto.run("sotto", &["reload"]);
    let (owner, room) = w.room().await;
    assert_eq!(ends_as(&w, &owner, &room).await, "answered");
    let new_room = owner.room_with(&w.ghosts, true).await;
    assert_eq!(ends_as(&w, &owner, &new_room).await, "sender_budget_spent");
    assert_eq!(ends_as(&w, &w.guest("guest", &owner, &new_room).await, &new_room).await, "answered");
    owner.say(&new_room, "!budget").await;
    owner.hears(&new_room, &w.ghost, "yours, in all rooms: 1 of 1 used").await;
}

#[tokio::test]
async fn settings_that_would_mislead_are_named() {
    let w = World::start().await;
    let plain = w.sotto.edit("app/sotto.toml", |text| format!("retention = '72h'\ntask_timeout = '1h'\n{text}"));
    assert_eq!(w.sotto.run("sotto", &["reload"]), "The change of `retention` needs a restart.\n");
    w.sotto.edit("app/sotto.toml", |_| format!("{plain}retention = '72h'\n"));
    assert!(w.sotto.refused("sotto", &["reload"]).contains("`agents.a.retention`: this is a top-level setting"));
    w.sotto.edit("app/sotto.toml", |_| plain);
    let added = w.sotto.output("sotto", &["agent", "add", "b", &w.agent.url, "--allow", "alice"]);
    assert!(String::from_utf8(added.stderr).unwrap().contains("For a person, write @alice:localhost"));
}
