//! Synapse behind a proxy that imitates where Tuwunel and Continuwuity differ from it. Neither of those is run.

use std::fs;

use reqwest::Method;
use serde_json::{Value, json};
use sotto_tests::{
    installation::DELEGATION,
    pause,
    person::{edit, mention, replying},
    proxy::{Fault, Proxy, Seen},
    world::World,
};

use crate::rollbacks::device;

fn refusal(status: u16, code: &str) -> Fault {
    Fault::Answer(status, json!({ "errcode": code }).to_string())
}

fn remove(json: &mut Value, parent: &str, key: &str) {
    json.pointer_mut(parent).and_then(Value::as_object_mut).map(|object| object.remove(key));
}

#[tokio::test]
async fn catch_up_needs_neither_the_start_of_a_page_nor_an_end_on_the_last() {
    let w = World::with(&[("catch_up_interval", "1s")]).await;
    let _useless = w.homeserver.inject("/messages dir=b", Fault::Rewrite(|page| page["start"] = "s999999999".into()));
    let _endless = w.homeserver.inject("/messages dir=f", Fault::Rewrite(|page| remove(page, "", "end")));
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "pushed").await;
    let _lost = w.pushes.inject("/transactions/", Fault::swallow());
    w.answered(&owner, &room, "unpushed").await;
    pause(3).await;
    assert_eq!(w.calls("").len(), 2);
}

#[tokio::test]
async fn a_count_of_keys_that_is_left_out_is_not_zero() {
    let mut w = World::stopped(&[]).await;
    w.add_agent("a", "", &[]);
    let uncounted = Fault::Rewrite(|sync| remove(sync, "/extensions/e2ee", "device_one_time_keys_count"));
    let _unchanged = w.homeserver.inject("/sync to_device", uncounted);
    w.sotto.start().await;
    let (owner, room) = w.room().await;
    w.answered(&owner, &room, "first").await;
    w.answered(&owner, &room, "second").await;
    assert_eq!(w.homeserver.seen("/keys/upload signed_curve25519").len(), 1);
    assert!(fs::read_to_string(w.sotto.dir.join("registration.yaml")).unwrap().contains("io.element.msc4190: true"));
}

#[tokio::test]
async fn a_lost_invite_is_found_where_a_sync_needs_a_device_and_the_ghosts_own_is_not_used() {
    let w = World::with(&[("catch_up_interval", "1s")]).await;
    let needs_device = |sync: &mut Seen| (!sync.uri.contains("device_id")).then(|| refusal(403, "M_FORBIDDEN"));
    let _strict = w.homeserver.inject("GET /v3/sync", Fault::Pick(std::sync::Arc::new(needs_device)));
    let lost = w.pushes.inject("/transactions/", Fault::swallow());
    let (owner, room) = w.room().await;
    drop(lost);
    w.answered(&owner, &room, "found").await;
    assert!(w.homeserver.seen(&format!("/v3/sync device_id={}", device(&w))).is_empty());
}

#[tokio::test]
async fn no_outage_notice_is_armed_where_it_would_be_sent_at_once() {
    let w = World::with(&[("outage_notice_after", "4s")]).await;
    let _without = w.homeserver.inject("/client/versions", Fault::Rewrite(|all| remove(all, "", "unstable_features")));
    let (owner, room) = w.room().await;
    w.sotto.audited(DELEGATION, &owner.mention(&room, &w.ghost, "/work-5-long").await).await;
    assert!(w.homeserver.seen("msc4140.delay").is_empty());
    assert!(String::from_utf8(w.sotto.output("sotto", &["doctor"]).stdout).unwrap().contains("Synapse 1.143"));
}

#[tokio::test]
async fn an_answer_outlasts_an_unknown_device_whatever_the_code_for_it() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    w.answered(&owner, &room, "before").await;
    for (status, code) in [(400, "M_INVALID_PARAM"), (403, "M_FORBIDDEN")] {
        let unknown = w.homeserver.inject("device_id=", refusal(status, code));
        let asked = owner.mention(&room, &w.ghost, &format!("/say-under{status}")).await;
        w.sotto.job_is_postponed(&asked).await;
        drop(unknown);
        assert_eq!(w.sotto.audited(DELEGATION, &asked).await["terminal_reason"], "answered");
    }

    let sealed = owner.room_with(&w.ghosts, true).await;
    w.answered(&owner, &sealed, "sealed").await;
    w.as_ghost(Method::DELETE, &format!("devices/{}", device(&w)), json!({})).await;
    let _unknown = w.homeserver.inject("device_id=", refusal(403, "M_FORBIDDEN"));
    owner.mention(&sealed, &w.ghost, "/say-never").await;
    w.sotto.sidecar.logs("has lost its device on the homeserver").await;
}

#[tokio::test]
async fn a_quote_is_shown_as_edited_where_edits_are_not_bundled() {
    let w = World::start().await;
    let _unbundled = w.homeserver.inject("/event/", Fault::Rewrite(|event| remove(event, "", "unsigned")));
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let quoted = owner.say(&room, "firstdraft").await;
    for (author, text) in [(&owner, "seconddraft"), (&owner, "finalwords"), (&guest, "forgery")] {
        author.post(&room, edit(&quoted, json!({ "msgtype": "m.text", "body": text }))).await;
    }
    w.sotto.audited(DELEGATION, &owner.post(&room, replying(&quoted, mention(&w.ghost, "/say-so"))).await).await;
    assert_eq!(w.calls("finalwords").len(), 1);
}

#[tokio::test]
async fn one_redirect_of_a_download_is_followed_without_the_token() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    let storage = Proxy::to(&w.synapse_url).await;
    let _file = storage.inject("/stored", Fault::Answer(200, "from-storage".into()));
    let _further = storage.inject("/moved", Fault::Redirect(format!("{}/stored", storage.url)));
    for (path, reason) in [("stored", "answered"), ("moved", "file_unavailable")] {
        let _redirect = w.homeserver.inject("/media/download/", Fault::Redirect(format!("{}/{path}", storage.url)));
        let mut upload = mention(&w.ghost, "/mirror");
        upload.as_object_mut().unwrap().extend([
            ("msgtype".into(), json!("m.file")),
            ("filename".into(), json!("a.txt")),
            ("url".into(), json!("mxc://localhost/a")),
        ]);
        assert_eq!(w.sotto.audited(DELEGATION, &owner.post(&room, upload).await).await["terminal_reason"], reason);
    }
    assert_eq!(owner.download(&owner.hears(&room, &w.ghost, "a.txt").await).await, b"from-storage");
    assert!(storage.seen("").iter().all(|seen| !seen.headers.contains_key("authorization") && !seen.uri.contains('?')));
}
