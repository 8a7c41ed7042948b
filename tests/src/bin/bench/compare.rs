//! The same team of agents as a floor, as matrix-sdk bots and as Sotto, each on a fresh Synapse.

use std::{env, fs, process::Command, time::Duration};

use futures_util::future::join_all;
use serde_json::json;
use sotto_tests::{
    eventually,
    installation::Installation,
    person::Person,
    process::{Process, free_port},
    python::Python,
    synapse::Synapse,
};
use tokio::time::{Instant, sleep};

use crate::{
    peers::{FLOOR_TOKEN, Peer},
    usage::{cpu_millis, mebibytes, millis, percentile, quiet},
};

const SUBJECTS: [&str; 3] = ["floor", "matrix-sdk", "Sotto"];
const FIGURES: [&str; 6] = [
    "answer, median ms",
    "answers a second",
    "own CPU ms for an answer",
    "own CPU ms for an unaddressed message",
    "Synapse CPU ms for an unaddressed message",
    "resident MiB",
];

pub async fn run() {
    let mut columns = Vec::new();
    for subject in SUBJECTS {
        columns.push(measure(subject).await);
    }
    println!(
        "\n{:44}{}",
        "== Twenty agents, ten in each of ten rooms",
        SUBJECTS.map(|subject| format!("{subject:>12}")).concat()
    );
    for (row, figure) in FIGURES.iter().enumerate() {
        println!("{figure:44}{}", String::from_iter(columns.iter().map(|column| format!("{:12.1}", column[row]))));
    }
}

async fn measure(subject: &str) -> [f64; 6] {
    let (python, folder, port) = (Python::install().unwrap(), tempfile::tempdir().unwrap(), free_port());
    let (folder, homeserver) = (folder.path(), format!("http://127.0.0.1:{port}"));
    let (_agent, agent) = python.agent("scripted_agent", &[], folder).await;
    let ghosts: Vec<_> = (0..20).map(|n| format!("@agent-g{n}:localhost")).collect();
    let (mut sotto, floor_port) = (Installation::init(folder, &homeserver, &[]), (subject == "floor").then(free_port));
    let registration = sotto.dir.join("registration.yaml");
    if let Some(port) = floor_port {
        let users = json!([{ "regex": "@agent-.*", "exclusive": true }]);
        let floor = json!({
            "id": "floor", "url": format!("http://127.0.0.1:{port}"), "as_token": FLOOR_TOKEN, "hs_token": "unchecked",
            "sender_localpart": "_floor", "rate_limited": false, "namespaces": { "users": users },
        });
        fs::write(&registration, floor.to_string()).unwrap();
    }
    let synapse =
        Synapse::start(&python, folder, port, &Vec::from_iter((subject != "matrix-sdk").then_some(registration))).await;

    let (peer, mut command) = (
        Peer { homeserver, agent, ghosts: ghosts.clone(), folder: folder.into(), port: floor_port },
        Command::new(env::current_exe().unwrap()),
    );
    command.arg("--peer").arg(json!(peer).to_string());
    let mut process = Process::new(command, &folder.join("peer.log"));
    let own = if subject == "Sotto" {
        sotto.append_settings(&String::from_iter((0..20).map(|n| format!("[agents.g{n}]\nurl = '{}'\n", peer.agent))));
        sotto.set("sender_rate_burst", "1000");
        sotto.start().await;
        vec![sotto.appservice.id(), sotto.sidecar.id()]
    } else {
        process.start();
        eventually("the bots", async || floor_port.is_some() || process.log().matches("is ready").count() == 20).await;
        vec![process.id()]
    };

    let (person, mut rooms) = (Person::register(&synapse.url, "person").await, Vec::new());
    let all = [&own[..], &[synapse.process.id()]].concat();
    for team in ghosts.windows(10).take(10) {
        rooms.push((person.room_with(team, floor_port.is_none()).await, &team[0]));
    }
    let ask = async |(room, ghost): &(String, &String)| {
        let (tag, began) = (rand::random::<u64>(), Instant::now());
        person.mention(room, ghost, &format!("/say-{tag}")).await;
        person.hears_at_once(&format!("said-{tag}.")).await;
        millis(began)
    };
    quiet(&all).await;
    join_all(rooms.iter().map(ask)).await;
    quiet(&all).await;

    let before = [cpu_millis(&own), cpu_millis(&[synapse.process.id()])];
    for (room, _) in rooms.iter().cycle().take(100) {
        person.say(room, "small talk").await;
        sleep(Duration::from_millis(100)).await;
    }
    quiet(&all).await;
    let small_talk =
        [cpu_millis(&own) - before[0], cpu_millis(&[synapse.process.id()]) - before[1]].map(|cpu| cpu / 100.0);
    let mut times = Vec::new();
    for room in rooms.iter().cycle().take(30) {
        times.push(ask(room).await);
        sleep(Duration::from_millis(300)).await;
    }
    let (before, began) = (cpu_millis(&own), Instant::now());
    join_all(rooms.iter().map(async |room| {
        for _ in 0..10 {
            ask(room).await;
        }
    }))
    .await;
    let rate = 100.0 / began.elapsed().as_secs_f64();
    quiet(&all).await;
    [
        percentile(&mut times, 50),
        rate,
        (cpu_millis(&own) - before) / 100.0,
        small_talk[0],
        small_talk[1],
        mebibytes(&own, "VmRSS"),
    ]
}
