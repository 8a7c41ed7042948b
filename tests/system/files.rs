//! Files, both ways.

use serde_json::{Value, json};
use sotto_tests::{
    installation::{DELEGATION, files_holding},
    pause,
    person::{Person, mention, replying},
    proxy::Fault,
    world::World,
};

pub const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\xff\xfe";

/// An encrypted upload whose caption mentions `ghost`.
pub async fn upload(person: &Person, ghost: &str, caption: &str, name: &str, mut bytes: &[u8]) -> Value {
    let file = person.client.upload_encrypted_file(&mut bytes).await.unwrap();
    json!({ "msgtype": "m.file", "body": caption, "filename": name, "file": file, "m.mentions": { "user_ids": [ghost] } })
}

on_both_versions! {
    async fn a_captioned_upload_or_a_reply_to_one_reaches_the_agent_and_comes_back_encrypted(agent) {
        let w = World::speaking(agent, &[]).await;
        let (owner, room) = w.room().await;
        owner.post(&room, upload(&owner, &w.ghost, "/mirror", "table.csv", b"filemarker,1").await).await;
        let table = owner.hears(&room, &w.ghost, "table.csv").await;
        assert_eq!((owner.download(&table).await, &table.content()["info"]["mimetype"]), (b"filemarker,1".to_vec(), &json!("text/csv")));

        let bare = owner.post(&room, upload(&owner, &owner.id, "picture.png", "picture.png", PNG).await).await;
        let asked = owner.post(&room, replying(&bare, mention(&w.ghost, "/mirror"))).await;
        let picture = owner.hears(&room, &w.ghost, "picture.png").await;
        assert_eq!((owner.download(&picture).await, &picture.content()["msgtype"]), (PNG.to_vec(), &json!("m.image")));
        w.sotto.audited(DELEGATION, &asked).await;
        pause(2).await;
        for spelling in ["filemarker", "ZmlsZW1hcmtl", "table.csv"] {
            assert!(w.homeserver.seen(spelling).is_empty() && files_holding(&w.folder, spelling).is_empty(), "{spelling}");
        }
    }

    async fn data_links_and_files_from_the_agent_arrive_once_through_a_crash(agent) {
        let mut w = World::speaking(agent, &[]).await;
        let (owner, room) = w.room().await;
        let uploading = w.homeserver.inject("/upload", Fault::Hold);
        let asked = owner.mention(&room, &w.ghost, "/parts-x").await;
        let answer = owner.hears(&room, &w.ghost, "said-x.").await;
        let html = answer.shown()["formatted_body"].as_str().unwrap();
        assert!(html.contains("<code class=\"language-json\">") && html.contains("<a href=\"https://agent.example/report\">The report</a>"));
        uploading.caught().await;
        let unrecorded = w.homeserver.inject("PUT /send/", Fault::LoseResponse);
        drop(uploading);
        let file = owner.hears(&room, &w.ghost, "notes.txt").await;
        w.sotto.kill();
        drop(unrecorded);
        w.sotto.start().await;
        w.sotto.audited(DELEGATION, &asked).await;
        w.kept_its_promises(&owner).await;
        assert_eq!(owner.download(&file).await, b"in-file-x");
        assert_eq!(["notes.txt", "harmless.txt", "was withheld"].map(|text| owner.times_heard(&room, &w.ghost, text)), [1, 0, 1]);
    }
}

#[tokio::test]
async fn a_refused_file_gets_a_notice_and_no_call() {
    let w = World::with(&[("max_file_bytes", "1000")]).await;
    let (owner, room) = w.room().await;
    let file = async |bytes: &[u8]| upload(&owner, &w.ghost, "/say-never", "a.txt", bytes).await;
    let (mut swapped, mut missing) = (file(b"genuine").await, file(b"gone").await);
    swapped["file"]["url"] = missing["file"]["url"].take();
    missing["file"]["url"] = "mxc://localhost/missing".into();
    let mut gallery = mention(&w.ghost, "/say-never");
    gallery["itemtypes"] = json!(vec![file(b"one of many").await; 21]);
    for (message, notice) in [
        (file(&[b'a'; 1_001]).await, "too large"),
        (
            file(b"MZ\x90\0\x03\0").await,
            "is application/vnd.microsoft.portable-executable, which is not an accepted type (those are text/*",
        ),
        (swapped, "does not match its checksum"),
        (missing, "cannot be fetched"),
        (gallery, "takes 20 files"),
    ] {
        owner.post(&room, message).await;
        owner.hears(&room, &w.ghost, notice).await;
    }
    assert!(w.calls("").is_empty());
}

#[tokio::test]
async fn in_a_clear_room_files_are_clear_and_one_that_the_homeserver_refuses_is_told_of() {
    let w = World::start().await;
    let (owner, room) = w.clear_room().await;
    owner.mention(&room, &w.ghost, "/parts-clear").await;
    let file = owner.hears(&room, &w.ghost, "notes.txt").await;
    assert!(file.content()["url"].is_string() && owner.download(&file).await == b"in-file-clear");
    let _full = w.homeserver.inject("/upload", Fault::Answer(413, "<html>".into()));
    owner.mention(&room, &w.ghost, "/parts-refused").await;
    owner.hears(&room, &w.ghost, "refused a file").await;
}
