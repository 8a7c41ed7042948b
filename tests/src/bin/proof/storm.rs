//! People talk and ask while the weather does its worst. The checker then has the last word.

use std::{cell::Cell, collections::HashMap, time::Duration};

use futures_util::future::join_all;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sotto_tests::{
    checker::{Asked, Evidence},
    installation::files_holding,
    pause,
    person::Person,
    proxy::Fault,
    python::Python,
    world::World,
};
use tokio::time::{Instant, sleep};

use crate::{rollbacks, weather};

const PEOPLE: usize = 4;
const ROOMS: usize = 3;
/// In every prompt, answer and remark.
const MARK: &str = "stormword";
const KEYS_HELD_FOR: Duration = Duration::from_secs(6);
/// By when every ghost has had a key that was held back, whatever else befell it.
const KEYS_LATE_FOR: Duration = Duration::from_secs(20);
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Options {
    /// It decides what is said and which faults come. Their timing still varies from run to run
    #[arg(long)]
    seed: u64,
    #[arg(long, default_value_t = 1_000)]
    mentions: usize,
    /// Take away the homeserver's deduplication of sends, and succeed only if the checker notices
    #[arg(long)]
    without_deduplication: bool,
    /// Also put each database back to a snapshot, unannounced
    #[arg(long)]
    rollbacks: bool,
}

pub async fn run(Options { seed, mentions, without_deduplication, rollbacks }: Options) {
    let mut dice = StdRng::seed_from_u64(seed);
    let (mut w, mut synapse) = World::with_own_synapse().await;
    let (agent, agent_url) = Python::install().unwrap().agent("scripted_agent", &["--log-calls"], &w.folder).await;
    w.agent.switch_to(&agent_url);
    w.add_agent("streaming", "/1.0-rpc-stream", &[]);
    for (setting, value) in
        [("sender_rate_burst", "100000"), ("room_rate_burst", "100000"), ("catch_up_interval", "5s")]
    {
        w.sotto.set(setting, value);
    }
    if rollbacks {
        // So that the run can outwait a key that a rollback has lost.
        w.sotto.set("encrypted_intake_key_wait", "40s");
    }
    w.sotto.restart().await;
    let people = join_all((0..PEOPLE).map(async |n| w.person(&format!("person{n}-")).await)).await;
    let mut rooms = Vec::new();
    for _ in 0..ROOMS {
        let room = people[0].room_with(&w.ghosts, true).await;
        for person in &people[1..] {
            person.join(&room).await;
        }
        rooms.push(room);
    }
    for (person, room) in people.iter().flat_map(|person| rooms.iter().map(move |room| (person, room))) {
        person.say(room, "so that the first keys are shared in fair weather").await;
    }

    let wires = weather::on_the_wires(&w, &mut dice, without_deduplication);
    let (has_database, ghosts) = (w.sotto.ledger_url.starts_with("postgres"), w.ghosts.clone());
    let (is_over, blows, lost_pasts) = (Cell::new(false), Cell::new(0), Cell::new(0));
    let talkers = people
        .iter()
        .enumerate()
        .map(|(n, person)| talk(person, n, &rooms, &ghosts, mentions.div_ceil(PEOPLE), StdRng::from_rng(&mut dice)));
    let talkers = join_all(Vec::from_iter(talkers));
    let talking = async { (talkers.await.concat(), is_over.set(true)).0 };
    let striking = async {
        while !is_over.get() {
            if rollbacks && rollbacks::of_the_ledger(&mut w.sotto, &w.homeserver, &rooms, &is_over).await {
                rollbacks::of_the_key_store(&mut w.sotto).await;
                lost_pasts.set(lost_pasts.get() + 1);
            }
            for blow in weather::round_of_blows(&mut dice, has_database) {
                sleep(Duration::from_millis(dice.random_range(1_000..3_000))).await;
                weather::strike(&mut w.sotto, &mut synapse, blow).await;
                blows.set(blows.get() + 1);
                // As a supervisor would, for one that started while its database was down.
                w.sotto.appservice.start();
                w.sotto.sidecar.start();
            }
        }
    };
    let (asked, ()) = tokio::join!(talking, striking);
    drop(wires);
    w.sotto.start().await;

    let late: Vec<_> = asked.iter().filter(|(_, is_late)| *is_late).map(|(asked, _)| asked.event.clone()).collect();
    let asked = asked.into_iter().map(|(asked, _)| asked).collect();
    let mut evidence = Evidence { asked, had_rollbacks: rollbacks, ..Default::default() };
    let mut progress = (usize::MAX, Instant::now());
    while progress.0 > 0 && progress.1.elapsed() < GIVE_UP_AFTER {
        pause(1).await;
        evidence.audit = w.sotto.appservice.output();
        progress = if evidence.open() < progress.0 { (evidence.open(), Instant::now()) } else { progress };
    }
    // The files are promised to be clean within two seconds.
    pause(3).await;
    evidence.said = ghosts_said(&w, &people[0], &rooms).await;

    (evidence.agent_log, evidence.leaks) = (agent.output(), leaks(&w).await);

    let (mut offered, mut acknowledged) = (HashMap::new(), HashMap::new());
    for (place, push) in w.pushes.seen("/transactions/").iter().enumerate() {
        for event in
            push.json()["events"].as_array().unwrap().iter().map(|event| event["event_id"].as_str().unwrap().to_owned())
        {
            if push.status.get().is_some_and(|status| status.is_success()) {
                acknowledged.entry(event.clone()).or_insert(place);
            }
            offered.entry(event).or_insert(place);
        }
    }
    let verdict = evidence.judge(|first, second| {
        let is_ahead = |place: &usize| offered.get(&second.event).is_none_or(|offered| place <= offered);
        !late.contains(&first.event) && acknowledged.get(&first.event).is_some_and(is_ahead)
    });
    println!(
        "seed {seed}: {} mentions through {} kills and freezes: {} answered, {} told that the outcome is unknown, {} pairs in order",
        evidence.asked.len(),
        blows.get(),
        verdict.answered,
        verdict.unknown,
        verdict.ordered_pairs,
    );
    if rollbacks {
        println!("{} rollbacks of each database touched {} mentions", lost_pasts.get(), verdict.rolled_back);
        assert!(verdict.rolled_back > 0, "no rollback touched a mention");
    }
    verdict.broken.iter().take(20).for_each(|problem| println!("broken: {problem}"));
    if without_deduplication {
        assert!(verdict.broken.concat().contains("it was answered"), "the checker missed the repeats");
        println!("The checker noticed the missing safeguard, as it should.");
    } else {
        assert!(verdict.broken.is_empty(), "{} promises were broken", verdict.broken.len());
        assert!(verdict.answered > verdict.unknown && verdict.ordered_pairs > 0, "this run shows too little");
    }
}

/// Returns each mention, with whether its key may have come late.
async fn talk(
    person: &Person,
    number: usize,
    rooms: &[String],
    ghosts: &[String],
    mentions: usize,
    mut dice: StdRng,
) -> Vec<(Asked, bool)> {
    let (mut asked, mut late_until) = (Vec::new(), HashMap::new());
    while asked.len() < mentions {
        sleep(Duration::from_millis(dice.random_range(0..1_500))).await;
        let (room, ghost) = (rooms.choose(&mut dice).unwrap(), ghosts.choose(&mut dice).unwrap());
        let mut held = None;
        if dice.random_ratio(1, 25) {
            person.room(room).discard_room_key().await.unwrap();
            held = Some(person.wire.inject("/sendToDevice/m.room.encrypted", Fault::Late(KEYS_HELD_FOR)));
            late_until.insert(room, Instant::now() + KEYS_LATE_FOR);
        }
        if dice.random_ratio(1, 3) {
            person.say(room, &format!("{MARK} and other small talk")).await;
            continue;
        }
        let (tag, script) =
            (format!("{MARK}{number}x{}", asked.len()), ["say", "say", "work-1"].choose(&mut dice).unwrap());
        let is_late = late_until.get(room).is_some_and(|until| Instant::now() < *until);
        let event = person.mention(room, ghost, &format!("/{script}-{tag}")).await;
        asked
            .push((Asked { event, tag, room: room.clone(), sender: person.id.clone(), ghost: ghost.clone() }, is_late));
        drop(held);
    }
    asked
}

async fn ghosts_said(
    w: &World,
    reader: &Person,
    rooms: &[String],
) -> Vec<(serde_json::Value, sotto_tests::person::Heard)> {
    let mut said = join_all(rooms.iter().map(|room| reader.history(room))).await.concat();
    said.retain(|(stored, _)| w.ghosts.iter().any(|ghost| stored["sender"] == **ghost));
    said
}

/// The folder holds both programs' files and logs, and Synapse's. Only the agent may know what was said.
async fn leaks(w: &World) -> Vec<String> {
    let files = files_holding(&w.folder, MARK).into_iter().filter(|file| !file.ends_with("agent.out"));
    let mut leaks: Vec<_> = files.map(|file| file.display().to_string()).collect();
    if w.sotto.ledger_url.starts_with("postgres") {
        for table in w.sotto.ledger("SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'").await.concat()
        {
            let holding = format!("SELECT '{table}' FROM {table} t WHERE t::text LIKE '%{MARK}%' LIMIT 1");
            leaks.extend(w.sotto.ledger(&holding).await.concat());
        }
    }
    leaks
}
