//! Where Sotto reads, and how rooms and the operator learn of it.

use matrix_sdk::ruma::events::room::member::MembershipState;
use reqwest::Method;
use serde_json::{Value, json};
use sotto_tests::{eventually, world::World};

const STOPPED: &str = "no longer reads";

#[tokio::test]
async fn a_room_without_a_working_agent_is_told_once_and_is_not_read_until_it_is_told_again() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    let working = w.sotto.edit("app/sotto.toml", str::to_owned);
    let ways = ["allow_rooms = ['!other:localhost']", "encryption = 'refuse'", "removed"];
    for (round, way) in (1..).zip(ways) {
        if way == "removed" {
            w.sotto.run("sotto", &["agent", "remove", "a"]);
        } else {
            w.sotto.append_settings(way);
            w.sotto.run("sotto", &["reload"]);
        }
        eventually("the notice", async || owner.times_heard(&room, &w.ghost, STOPPED) == round).await;
        w.sotto.restart().await;
        let unread = owner.mention(&room, &w.ghost, "/say-never").await;
        w.sotto.envelope_reaches(&unread, "no_agent_in_room").await;
        assert!(w.sotto.run("sotto", &["rooms"]).contains("(not reading)"));

        w.sotto.edit("app/sotto.toml", |_| working.clone());
        w.sotto.run("sotto", &["reload"]);
        w.answered(&owner, &room, &format!("round{round}")).await;
        let times = [STOPPED, "decrypts every message"].map(|text| owner.times_heard(&room, &w.ghost, text));
        assert_eq!(times, [round, round + 1], "{way}");
    }
    assert!(w.calls("never").is_empty());
}

#[tokio::test]
async fn rooms_are_listed_by_name_and_left_by_a_command() {
    let mut w = World::start().await;
    let second = w.add_agent("b", "", &[]);
    let (owner, used) = w.room().await;
    let idle = owner.room_with(&w.ghosts, false).await;
    owner.set_state(&used, "m.room.name", json!({ "name": "Ops\u{1b}[2J" })).await;
    owner.set_state(&idle, "m.room.name", json!({ "name": "archive" })).await;
    w.answered(&owner, &used, "used").await;
    let listed = || {
        let summary =
            |room: &Value| (room["room_id"].clone(), room["ghosts"].clone(), room["last_used_at"].is_number());
        Vec::from_iter(w.sotto.json(&["rooms"]).as_array().unwrap().iter().map(summary))
    };
    let both = json!(w.ghosts);
    eventually("both rooms", async || {
        listed() == [(json!(idle), both.clone(), false), (json!(used), both.clone(), true)]
    })
    .await;
    assert!(!w.sotto.run("sotto", &["rooms"]).contains('\u{1b}'));

    w.sotto.run("sotto", &["rooms", "leave", &used, "--agent", "a"]);
    w.sotto.run("sotto", &["rooms", "leave", &idle]);
    eventually("one ghost in one room", async || listed() == [(json!(used), json!([second]), true)]).await;
    assert_eq!(w.sotto.output("sotto", &["rooms", "leave", &idle]).status.code(), Some(3));
}

#[tokio::test]
async fn a_retired_ghost_has_no_room_device_or_key_and_comes_back_under_its_identity() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "before").await;
    w.homeserver.sees("PUT /room_keys/keys").await;
    let master = owner.master_key_of(&w.ghost).await;

    w.sotto.sidecar.kill();
    assert!(w.sotto.refused("sotto", &["agent", "remove", "a", "--retire"]).contains("run this again"));
    w.sotto.start().await;
    w.sotto.run("sotto", &["agent", "remove", "a", "--retire"]);
    owner.sees_member(&room, &w.ghost, MembershipState::Leave).await;
    w.homeserver.sees("DELETE /room_keys/version/").await;
    w.sotto.restart().await;
    assert_eq!(w.as_ghost(Method::GET, "devices", json!({})).await["devices"], json!([]));
    assert!(w.sotto.key_store("SELECT kind FROM sotto_records").await.is_empty());

    w.add_agent("a", "", &[]);
    let again = owner.room_with(&w.ghosts, true).await;
    owner.looks_up(&w.ghost).await;
    w.answered(&owner, &again, "after").await;
    assert_eq!(owner.master_key_of(&w.ghost).await, master);
}

#[tokio::test]
async fn someone_who_joins_later_sees_in_the_member_list_that_an_agent_reads_the_room() {
    let w = World::start().await;
    let (owner, room) = w.room().await;
    let latecomer = w.guest("latecomer", &owner, &room).await;
    let path = format!("rooms/{room}/state/m.room.member/{}", w.ghost);
    let name = async || latecomer.call(Method::GET, &path, Value::Null).await["displayname"].take();
    eventually("the name", async || name().await == "Scripted (AI agent, reads this room)").await;
}
