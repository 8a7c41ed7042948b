//! Each feature at one size and at ten times it, on a fresh installation.

use std::io::Read;

use futures_util::future::join_all;
use matrix_sdk_crypto::AttachmentEncryptor;
use serde_json::{Map, Value, json};
use sotto_tests::person::{in_thread, mention};
use tokio::{task::spawn_blocking, time::Instant};

use crate::{
    Database,
    sender::{Sender, renewed},
    site::{Site, room},
    usage::{mebibytes, millis},
};

const ROOMS: usize = 100;

pub async fn run(database: Database, only: &str) {
    let row = async |name: &str,
                     large: usize,
                     work: fn(&mut Site, usize) -> futures_util::future::LocalBoxFuture<'_, f64>| {
        if !name.contains(only) {
            return;
        }
        let mut figures = Vec::new();
        let mut site = Site::new(database, 2, ROOMS, &[]).await;
        for size in [large / 10, large] {
            let time = work(&mut site, size).await;
            site.check().await;
            figures.push(format!("{size:>9}: {time:7.0} ms, peak {:3.0} MiB", mebibytes(&site.processes(), "VmHWM")));
        }
        println!("{name:36}{}", figures.join("  "));
    };
    row("first answer, by devices", 500, |site, size| Box::pin(first_answer(site, size))).await;
    row("a file each way, by bytes", 10 << 20, |site, size| Box::pin(file_each_way(site, size))).await;
    row("an answer, by bytes", 1_000_000, |site, size| Box::pin(asks(site, 0, format!("bytes {size}")))).await;
    row("a stream, by chunks", 10_000, |site, size| Box::pin(asks(site, 1, format!("chunks {size}")))).await;
    row("5 s tasks at once, by tasks", 1_000, |site, size| Box::pin(long_tasks(site, size))).await;
    row("a backlog, by events", 50_000, |site, size| Box::pin(backlog(site, size))).await;
    row("catch-up, by events", 50_000, |site, size| Box::pin(catch_up(site, size))).await;
    row("recovery, by keys", 100_000, |site, size| Box::pin(recovery(site, size))).await;
    for events in [100_000, 1_000_000].into_iter().filter(|_| "commands".contains(only)) {
        commands(Site::new(database, 2, ROOMS, &[]).await, events).await;
    }
}

async fn until_settled(site: &Site, events: &[Value]) -> f64 {
    let began = Instant::now();
    for batch in events.chunks(100) {
        site.push(batch).await;
    }
    site.settled().await;
    millis(began)
}

async fn asks(site: &Site, number: usize, prompt: String) -> f64 {
    site.share(number).await;
    until_settled(site, &[site.mention(number, &prompt).await]).await
}

async fn first_answer(site: &Site, devices: usize) -> f64 {
    let number = if devices < 100 { 0 } else { 2 };
    let members =
        join_all((0..devices).map(async |n| Sender::new(&site.server, &format!("member{number}-{n}")).await.id)).await;
    site.server.data().members.get_mut(&room(number)).unwrap().extend(members);
    asks(site, number, "say 0".into()).await
}

async fn file_each_way(site: &Site, bytes: usize) -> f64 {
    let (plain, mut sealed) = (vec![b'a'; bytes], Vec::new());
    let mut plain = &plain[..];
    let mut encryptor = AttachmentEncryptor::new(&mut plain);
    encryptor.read_to_end(&mut sealed).unwrap();
    let mut content = mention(&site.ghost_in(0), "mirror 0");
    (content["msgtype"], content["filename"], content["file"]) =
        ("m.file".into(), "a.txt".into(), json!(encryptor.finish()));
    let place = site.server.data().media.len();
    content["file"]["url"] = format!("mxc://localhost/{place}").into();
    site.server.data().media.push(sealed.into());
    site.share(0).await;
    let time = until_settled(site, &[site.sender.seal(&room(0), content).await]).await;
    assert_eq!(site.server.data().media[place + 1].len(), bytes);
    time
}

async fn long_tasks(site: &Site, tasks: usize) -> f64 {
    let mut events = Vec::new();
    for (task, number) in (0..tasks).zip((0..20).step_by(2).cycle()) {
        if task < 10 {
            site.share(number).await;
        }
        events.push(
            site.sender
                .seal(
                    &room(number),
                    in_thread(&format!("$thread{tasks}-{task}"), mention(&site.ghost_in(number), "seconds 5")),
                )
                .await,
        );
    }
    until_settled(site, &events).await
}

async fn small_talk(site: &Site, events: usize) -> Vec<Value> {
    let mut samples = Vec::new();
    for number in 0..ROOMS {
        site.share(number).await;
        samples.push(site.small_talk(number).await);
    }
    samples.iter().cycle().take(events).map(renewed).collect()
}

/// They arrive while the sidecar is away.
async fn backlog(site: &mut Site, events: usize) -> f64 {
    let events = small_talk(site, events).await;
    site.server
        .data()
        .events
        .extend(events.iter().map(|event| (event["event_id"].as_str().unwrap().into(), event.clone())));
    site.sotto.sidecar.kill();
    let began = Instant::now();
    for batch in events.chunks(100) {
        site.push(batch).await;
    }
    site.start().await;
    site.settled().await;
    millis(began)
}

async fn catch_up(site: &mut Site, events: usize) -> f64 {
    let count = async |site: &Site| {
        site.sotto.ledger("SELECT CAST(COUNT(*) AS TEXT) FROM bridge_events").await[0][0].parse::<usize>().unwrap()
    };
    let wanted = count(site).await + events;
    site.sotto.appservice.kill();
    for event in small_talk(site, events).await {
        site.server.data().timelines.entry(event["room_id"].as_str().unwrap().into()).or_default().push(event);
    }
    let began = Instant::now();
    site.start().await;
    site.until(async || count(site).await == wanted).await;
    site.settled().await;
    millis(began)
}

/// One backed-up key stands under many rooms, and each copy is opened and stored.
async fn recovery(site: &mut Site, keys: usize) -> f64 {
    asks(site, 0, "say 0".into()).await;
    let ghost = site.ghost_in(0);
    site.until(async || site.server.data().backups.get(&ghost).is_some_and(|(_, rooms)| rooms.get(room(0)).is_some()))
        .await;
    site.quiet().await;
    let key = site.sotto.run("sotto-crypto", &["recovery-key"]);
    site.sotto.lose_keys().await;
    {
        let mut data = site.server.data();
        let rooms = &mut data.backups.get_mut(&ghost).unwrap().1;
        let (session, stored) = rooms[room(0)]["sessions"].as_object().unwrap().iter().next().unwrap();
        *rooms =
            Map::from_iter((0..keys).map(|n| (format!("!old{n}"), json!({ "sessions": { session: stored } })))).into();
        data.forget_devices(&ghost);
        data.forget_devices(&site.ghost_in(1));
    }
    let (mut command, began) = (site.sotto.command("sotto-crypto", &["recover"]), Instant::now());
    let output = spawn_blocking(move || sotto_tests::process::run_to_end(&mut command, &key)).await.unwrap();
    let time = millis(began);
    assert!(String::from_utf8(output.stdout).unwrap().contains(&format!("with {keys} room keys")));
    site.start().await;
    time
}

async fn commands(mut site: Site, events: usize) {
    site.fill_ledger(events).await;
    // It has another token than the one that this benchmark pushes with.
    std::fs::remove_file(site.sotto.dir.join("registration.yaml")).unwrap();
    let event = site.sotto.json(&["jobs", "--limit", "1"])[0]["matrix_event_id"].as_str().unwrap().to_owned();
    let backup = site.sotto.dir.join("backup").display().to_string();
    let mut commands =
        vec![vec!["status"], vec!["jobs"], vec!["jobs", "--state", "dead"], vec!["explain", &event], vec!["doctor"]];
    commands.extend(site.sotto.ledger_url.starts_with("sqlite").then(|| vec!["backup", &backup]));
    let mut times = Vec::new();
    for arguments in commands {
        let (mut command, began) = (site.sotto.command("sotto", &arguments), Instant::now());
        let output = spawn_blocking(move || command.output().unwrap()).await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        times.push(format!(
            "{} {:.0} ms",
            if arguments.len() == 3 { "jobs --state" } else { arguments[0] },
            millis(began)
        ));
    }
    println!("commands with {events} events: {}", times.join(", "));
}
