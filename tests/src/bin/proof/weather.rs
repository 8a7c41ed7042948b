//! The storm's faults: on the wires, and to the processes.

use std::{
    env, fs,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sotto_tests::{
    installation::Installation,
    process::{Process, signal},
    proxy::{Fault, Proxy, Rule, Seen},
    synapse::Synapse,
    world::World,
};
use tokio::time::sleep;

fn up_to(dice: &mut StdRng, seconds: u64) -> Duration {
    Duration::from_millis(dice.random_range(50..seconds * 1_000))
}

/// `pick` is given a number below 100, and a time of up to three seconds.
fn disturb(
    wire: &Proxy,
    dice: &mut StdRng,
    pick: impl Fn(u32, Duration, &mut Seen) -> Option<Fault> + Send + Sync + 'static,
) -> Rule {
    let dice = Mutex::new(StdRng::from_rng(dice));
    let roll = move |request: &mut Seen| {
        let dice = &mut *dice.lock().unwrap();
        pick(dice.random_range(0..100), up_to(dice, 3), request)
    };
    wire.inject("", Fault::Pick(Arc::new(roll)))
}

/// The faults last for as long as the rules are kept.
pub fn on_the_wires(w: &World, dice: &mut StdRng, defeats_deduplication: bool) -> [Rule; 3] {
    let to_the_homeserver = move |roll, time, request: &mut Seen| {
        if defeats_deduplication && request.uri.contains("/send/") {
            request.uri = request.uri.replacen('?', &format!("{}?", rand::random::<u32>()), 1);
            return (roll < 30).then_some(Fault::LoseResponse);
        }
        match roll {
            0..2 => Some(Fault::Delay(time)),
            2..4 => Some(Fault::outage()),
            4..7 => Some(Fault::LoseResponse),
            7..9 => Some(Fault::slow_down(time / 4)),
            9..11 => Some(Fault::Repeat(time)),
            _ => None,
        }
    };
    let pushes = |roll, time, _: &mut Seen| match roll {
        0..2 => Some(Fault::Delay(time)),
        2 => Some(Fault::outage()),
        3 => Some(Fault::LoseResponse),
        4..9 => Some(Fault::Repeat(time)),
        9..11 => Some(Fault::Late(time)),
        11..13 => Some(Fault::swallow()),
        _ => None,
    };
    // Never a repeat, which would be the wire running the agent twice.
    let to_the_agent = |roll, time, _: &mut Seen| match roll {
        0..4 => Some(Fault::Delay(time)),
        4 => Some(Fault::outage()),
        5 => Some(Fault::LoseResponse),
        _ => None,
    };
    [
        disturb(&w.homeserver, dice, to_the_homeserver),
        disturb(&w.pushes, dice, pushes),
        disturb(&w.agent, dice, to_the_agent),
    ]
}

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    Appservice,
    Sidecar,
    Synapse,
    Database,
}

/// Every victim is killed and frozen once, in a random order, before any is again.
pub fn round_of_blows(dice: &mut StdRng, has_database: bool) -> Vec<(Victim, bool, Duration)> {
    let victims = [Victim::Appservice, Victim::Sidecar, Victim::Synapse]
        .into_iter()
        .chain(has_database.then_some(Victim::Database));
    let blows: Vec<_> = victims.flat_map(|victim| [(victim, true), (victim, false)]).collect();
    let blows: Vec<_> = blows.choose_multiple(dice, blows.len()).copied().collect();
    blows.into_iter().map(|(victim, kills)| (victim, kills, up_to(dice, if kills { 1 } else { 5 }))).collect()
}

/// Kills or freezes the victim, and brings it back after `down_for`.
pub async fn strike(
    sotto: &mut Installation,
    synapse: &mut Synapse,
    (victim, kills, down_for): (Victim, bool, Duration),
) {
    let process: &mut Process = match victim {
        Victim::Appservice => &mut sotto.appservice,
        Victim::Sidecar => &mut sotto.sidecar,
        Victim::Synapse => &mut synapse.process,
        Victim::Database => return strike_the_database(kills, down_for).await,
    };
    if kills {
        process.kill();
        sleep(down_for).await;
        process.start();
    } else {
        freeze(&[process.id()], down_for).await;
    }
    if let Victim::Synapse = victim {
        process.serving(&format!("{}/_matrix/client/versions", synapse.url)).await;
    }
}

async fn strike_the_database(kills: bool, down_for: Duration) {
    let setting = |name| env::var(name).expect("run this through tests/storm");
    let control = |arguments: &[&str]| {
        assert!(Command::new(setting("TEST_POSTGRES_CTL")).args(arguments).status().unwrap().success())
    };
    if kills {
        control(&["stop", "--mode", "immediate"]);
        sleep(down_for).await;
        return control(&["start"]);
    }
    let server = fs::read_to_string(format!("{}/postmaster.pid", setting("TEST_POSTGRES_DATA"))).unwrap();
    let server = server.lines().next().unwrap();
    // First, so that it neither starts nor reaps a child while they are listed.
    signal(server.parse().unwrap(), "STOP");
    let children = String::from_utf8(Command::new("pgrep").args(["-P", server]).output().unwrap().stdout).unwrap();
    freeze(&Vec::from_iter(children.lines().chain([server]).map(|id| id.parse().unwrap())), down_for).await;
}

async fn freeze(processes: &[u32], time: Duration) {
    processes.iter().for_each(|process| signal(*process, "STOP"));
    sleep(time).await;
    processes.iter().for_each(|process| signal(*process, "CONT"));
}
