//! The programs of the last release leave work in every state, and today's finish it. `tests/upgrade` runs this.
#![recursion_limit = "256"]

use std::{env, fs, os::unix::fs::symlink, path::Path};

use sotto_tests::{
    eventually,
    installation::{DELEGATION, files_holding},
    person::{in_thread, mention, replying},
    proxy::Fault,
    world::World,
};

/// Points the programs that the rig runs at those in the folder that `variable` names.
fn install(variable: &str) {
    let folder = |variable| env::var(variable).expect("run this test with tests/upgrade");
    for name in ["sotto", "sotto-crypto"] {
        let link = Path::new(&folder("TEST_PROGRAMS")).join(name);
        let _ = fs::remove_file(&link);
        symlink(Path::new(&folder(variable)).join(name), link).unwrap();
    }
}

#[tokio::test]
async fn what_the_last_release_left_unfinished_is_finished_once() {
    install("RELEASED_PROGRAMS");
    let mut w = World::with(&[("sender_rate_burst", "100")]).await;
    let (owner, room) = w.room().await;
    let guest = w.guest("guest", &owner, &room).await;
    let first_answer = w.answered(&owner, &room, "delivered").await;
    let in_new_thread = async |text: &str| {
        let root = owner.say(&room, "a thread").await;
        owner.post(&room, in_thread(&root, mention(&w.ghost, text))).await
    };
    let faults = [
        w.agent.inject("messageId dead", Fault::Answer(400, String::new())),
        w.agent.inject("messageId ambiguous", Fault::LoseResponse),
        w.agent.inject("messageId prepared", Fault::Mute),
    ];
    let uploads = w.homeserver.inject("POST /upload", Fault::outage());
    owner.send_as_is(&room, "m.room.message", mention(&w.ghost, "/say-denied")).await;
    in_new_thread("/say-dead").await;
    in_new_thread("/say-ambiguous").await;
    let prepared = in_new_thread("/say-prepared").await;
    let asking = in_new_thread("/ask-asking").await;
    let question = owner.hears(&room, &w.ghost, "which-asking?").await;
    let with_file = in_new_thread("/parts-file").await;
    uploads.caught().await;
    let late_keys = guest.withhold_keys(&room).await;
    let keyless = guest.mention(&room, &w.ghost, "/say-keyless").await;
    w.sotto.lacks_the_key_of(&keyless).await;
    let running = owner.mention(&room, &w.ghost, "/work-15-running").await;
    let queued = owner.mention(&room, &w.ghost, "/say-queued").await;
    for state in
        "pending a2a_prepared awaiting_task awaiting_input reply_pending delivered denied ambiguous dead".split(' ')
    {
        eventually(state, async || w.sotto.json(&["jobs", "--state", state]).as_array().unwrap().len() == 1).await;
    }
    let devices = owner.devices_of(&w.ghost).await;
    let in_plaintext = "SELECT state FROM bridge_delegations WHERE prompt LIKE '%say-queued%'";
    assert_eq!(w.sotto.ledger(in_plaintext).await, [["pending"]]);

    install("CURRENT_PROGRAMS");
    if w.sotto.ledger_url.starts_with("postgres") {
        assert!(w.sotto.refused("sotto", &["restored"]).contains("stop every replica"));
    }
    w.sotto.kill();
    let withheld = late_keys.caught().await;
    drop((faults, uploads, late_keys));
    w.sotto.start().await;
    assert_eq!(w.sotto.ledger(in_plaintext).await, [[""; 0]; 0]);
    assert!(!files_holding(&w.sotto.dir, "say-queued").iter().any(|file| file.ends_with("ledger.sqlite")));
    guest.wire.deliver(&withheld).await;
    owner.post(&room, replying(question.id(), mention(&w.ghost, "blue"))).await;

    for (asked, reason) in [&running, &queued, &asking, &with_file, &keyless]
        .map(|asked| (asked, "answered"))
        .into_iter()
        .chain([(&prepared, "acknowledgement_lost")])
    {
        assert_eq!(w.sotto.audited(DELEGATION, asked).await["terminal_reason"], reason);
    }
    w.kept_its_promises(&owner).await;
    for text in ["said-running.", "said-queued.", "said-asking. blue", "said-keyless.", "notes.txt"] {
        assert_eq!(owner.times_heard(&room, &w.ghost, text), 1, "{text}");
    }
    for tag in ["delivered", "prepared", "running", "queued", "asking", "file", "keyless"] {
        assert_eq!(w.calls(&format!("-{tag}")).len(), 1, "{tag}");
    }
    assert_eq!(owner.download(&owner.hears(&room, &w.ghost, "notes.txt").await).await, b"in-file-file");

    // The key store has kept the device, and the key of the first answer.
    owner.post(&room, replying(first_answer.original_id(), mention(&w.ghost, "/say-quoting"))).await;
    owner.hears(&room, &w.ghost, "said-quoting.").await;
    assert!(w.calls("quoting")[0].to_string().contains("said-delivered."));
    assert_eq!(owner.devices_of(&w.ghost).await, devices);

    // The room's welcome promised that there are no recaps.
    owner.say(&room, "!recap /say-recap").await;
    owner.hears(&room, &w.ghost, "Nothing from before this notice").await;
    owner.hears(&room, &w.ghost, "The agent was shown 0 messages").await;
}
