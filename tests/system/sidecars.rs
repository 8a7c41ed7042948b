//! Two sidecars on one PostgreSQL key store, over mutual TLS.

use std::{collections::HashSet, fs};

use sotto_tests::{eventually, person::Person, process::Process, world::World};

/// With enough ghosts that each sidecar is all but sure to be first for some.
async fn pair() -> (World, Process) {
    let mut w = World::stopped_on(true, &[("sender_rate_burst", "1000"), ("room_rate_burst", "1000")]).await;
    let mut second = w.sotto.second_sidecar();
    second.start();
    w.sotto.start().await;
    eventually("both links", async || w.sotto.appservice.log().matches("connected to the sidecar").count() == 2).await;
    let mut owners = HashSet::new();
    while owners.len() < 2 {
        let ghost = w.add_agent(&format!("g{}", w.ghosts.len()), "", &[]);
        let published = async || {
            [&w.sotto.sidecar, &second]
                .iter()
                .position(|sidecar| sidecar.log().contains(&format!("device ghost={ghost}")))
        };
        owners.insert(sotto_tests::until("the ghost to be published", published).await);
    }
    (w, second)
}

async fn all_answer(w: &World, person: &Person, room: &str, tag: &str) {
    for ghost in &w.ghosts {
        person.mention(room, ghost, &format!("/say-{tag}")).await;
    }
    for ghost in &w.ghosts {
        person.hears(room, ghost, &format!("said-{tag}.")).await;
    }
}

#[tokio::test]
async fn sidecars_share_the_ghosts_and_take_over_from_the_killed_and_the_frozen_with_the_same_devices() {
    let (mut w, second) = pair().await;
    let (owner, room) = w.room().await;
    all_answer(&w, &owner, &room, "shared").await;
    let identities = w.sotto.run("sotto-crypto", &["identities"]);

    // The key lands after the sidecar that was waiting for it has gone.
    let kept = owner.withhold_keys(&room).await;
    let late = owner.mention(&room, &w.ghost, "/say-late").await;
    w.sotto.lacks_the_key_of(&late).await;
    w.sotto.sidecar.kill();
    let keys = kept.caught().await;
    drop(kept);
    owner.wire.deliver(&keys).await;
    owner.hears(&room, &w.ghost, "said-late.").await;
    all_answer(&w, &owner, &room, "killed").await;

    w.sotto.start().await;
    second.signal("STOP");
    all_answer(&w, &owner, &room, "frozen").await;
    second.signal("CONT");
    second.logs("lost touch with its database").await;
    all_answer(&w, &owner, &room, "thawed").await;
    assert_eq!(w.sotto.run("sotto-crypto", &["identities"]), identities);
    w.sotto.sidecar.kill();
    all_answer(&w, &owner, &room, "back").await;

    w.kept_its_promises(&owner).await;
    assert_eq!(w.calls("").len(), 1 + 5 * w.ghosts.len());
    assert!(w.reused_indexes().is_empty());
    assert!(w.sotto.refused("sotto-crypto", &["reset", "g0", "--discard-keys"]).contains("stop every sidecar"));
}

#[tokio::test]
async fn the_link_takes_no_stranger_and_is_never_clear_and_new_certificates_end_the_old_ones() {
    let mut w = World::stopped_on(true, &[]).await;
    w.add_agent("a", "", &[]);
    let mut second = w.sotto.second_sidecar();
    let (identity, authority) = (w.sotto.dir.join("app/link.pem"), w.sotto.dir.join("app/link-ca.pem"));
    let old = [&identity, &authority].map(|file| fs::read(file).unwrap());
    w.sotto.run("sotto", &["certificates"]);
    w.sotto.sidecar.start();
    let sidecars_own = fs::read(w.sotto.dir.join("crypto/link.pem")).unwrap();

    for (round, (file, wrong)) in
        [(&identity, &old[0]), (&identity, &sidecars_own), (&authority, &old[1])].into_iter().enumerate()
    {
        let right = fs::read(file).unwrap();
        fs::write(file, wrong).unwrap();
        w.sotto.appservice.start();
        let refusals = || w.sotto.appservice.log().matches("encrypted rooms need").count();
        eventually("both links to fail", async || refusals() == 2 * (round + 1)).await;
        w.sotto.appservice.kill();
        fs::write(file, right).unwrap();
    }
    assert!(!w.sotto.appservice.log().contains("connected to the sidecar"));
    w.sotto.start().await;
    assert!(!w.sotto.dir.join("run/crypto.sock").exists());

    fs::remove_file(w.folder.join("second-crypto/crypto/recovery.key")).unwrap();
    second.start();
    second.logs("copy recovery.key").await;
    w.sotto.set("sidecar", "http://127.0.0.1:1");
    assert!(w.sotto.refused("sotto", &["serve"]).contains("never clear"));
}
