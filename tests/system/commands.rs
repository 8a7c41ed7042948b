//! The operator's command line.

use std::{fs, io::Write, os::unix::fs::PermissionsExt, process::Command};

use sotto_tests::{
    answers, eventually,
    installation::{DELEGATION, Installation},
    process::{Process, signal},
    proxy::Fault,
    world::World,
};

/// An installation whose homeserver does not exist.
fn offline() -> (Installation, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Installation::init(folder.path(), "http://127.0.0.1:1", &[]), folder)
}

#[test]
fn init_needs_no_homeserver_keeps_secrets_private_and_overwrites_nothing() {
    let (sotto, _folder) = offline();
    for secret in ["registration.yaml", "app/sotto.toml", "app/ledger.sqlite", "crypto/sotto-crypto.toml"] {
        assert_eq!(fs::metadata(sotto.dir.join(secret)).unwrap().permissions().mode() & 0o777, 0o600, "{secret}");
    }
    let registration = fs::read(sotto.dir.join("registration.yaml")).unwrap();
    let again = sotto.refused("sotto", &["init", "--homeserver", "http://127.0.0.1:1", "--server-name", "x"]);
    assert!(again.contains("overwrites nothing"));
    assert_eq!(fs::read(sotto.dir.join("registration.yaml")).unwrap(), registration);
}

#[test]
fn agents_are_added_listed_and_removed_and_the_files_comments_stay() {
    let (sotto, _folder) = offline();
    let settings = sotto.dir.join("app/sotto.toml");
    fs::write(&settings, format!("\u{feff}# mine\n{}", fs::read_to_string(&settings).unwrap()).replace('\n', "\r\n"))
        .unwrap();
    let added = sotto.run("sotto", &["agent", "add", "helper", "https://agent.example/a2a?key=hunter2"]);
    assert!(added.contains("@agent-helper:localhost") && added.contains("who may invoke:  any user of localhost"));
    sotto.append_settings("# of the helper");
    sotto.run("sotto", &["agent", "add", "ops", "http://[::1]:9", "--allow", "@ops:a.example", "--allow", "b.example"]);
    assert!(sotto.refused("sotto", &["agent", "add", "ops", "http://localhost:9"]).contains("already"));
    assert!(fs::read_to_string(&settings).unwrap().contains("# of the helper\n\n[agents.ops]"));
    let listed = sotto.run("sotto", &["agent", "list"]);
    assert!(listed.contains("@ops:a.example, any user of b.example") && !listed.contains("hunter2"));
    sotto.run("sotto", &["agent", "remove", "ops"]);
    assert!(!sotto.run("sotto", &["agent", "list"]).contains("ops"));
    assert!(fs::read_to_string(&settings).unwrap().contains("# mine"));
}

#[test]
fn a_restriction_that_would_match_nobody_is_a_mistake() {
    let (sotto, _folder) = offline();
    sotto.run("sotto", &["agent", "add", "a", "https://agent.example"]);
    for line in [
        "allow = ''",
        "card_keys_file = ' '",
        "deny_senders = ['bob']",
        "allow = ['@a*b']",
        "rooms.'!r '.encryption = 'require'",
    ] {
        let good = sotto.edit("app/sotto.toml", |settings| format!("{settings}{line}\n"));
        assert!(
            sotto.refused("sotto", &["agent", "list"]).contains(&format!("sotto.toml:{}: ", good.lines().count() + 1)),
            "{line}"
        );
        sotto.edit("app/sotto.toml", |_| good);
    }
}

#[test]
fn what_root_writes_into_a_services_folder_belongs_to_that_service() {
    let (sotto, folder) = offline();
    let backup = folder.path().join("backup").display().to_string();

    if !Command::new("chown").args(["-R", "4242"]).arg(&sotto.dir).output().unwrap().status.success() {
        // Not `eprintln!`, which the harness would hide.
        return writeln!(std::io::stderr(), "NOT TESTED, BECAUSE IT NEEDS ROOT: the ownership of new files").unwrap();
    }
    for command in [&["certificates"][..], &["rotate-tokens"], &["backup", &backup], &["restore", &backup]] {
        sotto.run("sotto", command);
    }
    sotto.run("sotto-crypto", &["rotate-store-key"]);
    let strays = Command::new("find").arg(&sotto.dir).args(["!", "-user", "4242"]).output().unwrap();
    assert_eq!(String::from_utf8(strays.stdout).unwrap(), "");
}

#[test]
fn plain_http_beyond_loopback_needs_an_opt_in() {
    let (sotto, _folder) = offline();
    let add = ["agent", "add", "far", "http://agent.example"];
    assert!(sotto.refused("sotto", &add).contains("--allow-plain-http"));
    sotto.run("sotto", &[&add[..], &["--allow-plain-http"]].concat());
}

#[test]
fn a_typo_names_the_file_the_key_and_the_nearest_one() {
    let (mut sotto, _folder) = offline();
    for (name, file, typo, nearest) in [
        ("sotto", "app/sotto.toml", "task_timout", "task_timeout"),
        ("sotto-crypto", "crypto/sotto-crypto.toml", "log_levle", "log_level"),
    ] {
        let path = sotto.dir.join(file);
        fs::write(&path, format!("{typo} = \"1m\"\n{}", fs::read_to_string(&path).unwrap())).unwrap();
        let error = sotto.refused(name, &["serve"]);
        assert!(error.contains(&format!("{file}:1: `{typo}`")) && error.contains(&format!("`{nearest}`")), "{error}");
    }
    sotto.set("concurrency", "many");
    assert!(sotto.refused("sotto", &["serve"]).contains("SOTTO_CONCURRENCY: expected a whole number"));
}

#[tokio::test]
async fn up_restarts_a_dead_child_and_leaves_none_behind() {
    let mut w = World::stopped(&[]).await;
    w.add_agent("a", "", &[]);
    let command = w.sotto.command("sotto", &["up"]);
    let (mut up, ready) = (Process::new(command, &w.folder.join("up.log")), format!("{}/readyz", w.sotto.url));
    up.start();
    up.serving(&ready).await;
    let (owner, room) = w.room().await;

    let children = Command::new("pgrep").args(["-P", &up.id().to_string()]).output().unwrap().stdout;
    let children: Vec<u32> = String::from_utf8(children).unwrap().lines().map(|id| id.parse().unwrap()).collect();
    assert_eq!(children.len(), 2);
    children.into_iter().for_each(|child| signal(child, "KILL"));
    w.answered(&owner, &room, "restarted").await;

    up.signal("TERM");
    assert!(up.exited().await.success());
    assert!(!answers(&ready).await);
    up.start();
    up.serving(&ready).await;
    up.kill();
    let is_free = |lock: &str| fs::File::open(w.sotto.dir.join(lock)).unwrap().try_lock().is_ok();
    eventually("the orphans to stop", async || !answers(&ready).await && is_free("crypto/lock")).await;
}

#[tokio::test]
async fn a_restored_ledger_starts_nothing_from_before() {
    let mut w = World::start().await;
    let (owner, room) = w.room().await;
    let _busy = w.agent.inject("/say-ahead", Fault::Hold);
    owner.mention(&room, &w.ghost, "/say-ahead").await;
    let queued = owner.mention(&room, &w.ghost, "/say-never").await;
    w.sotto.job_reaches(&queued, "pending").await;
    w.sotto.kill();
    let unrecorded = owner.mention(&room, &w.ghost, "/say-never").await;
    w.sotto.run("sotto", &["restored"]);
    w.sotto.start().await;
    assert_eq!(w.sotto.audited(DELEGATION, &queued).await["outcome"], "ambiguous");
    assert_eq!(w.sotto.audited(DELEGATION, &unrecorded).await["terminal_reason"], "before_restore");
    w.answered(&owner, &room, "after").await;
    assert!(w.calls("never").is_empty());
}
