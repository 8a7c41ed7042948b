//! What a recap adds to an answer, on Synapse.

use std::time::Duration;

use futures_util::future::join_all;
use sotto_tests::world::World;
use tokio::time::{Instant, sleep};

use crate::usage::{millis, percentile};

const PEOPLE: usize = 5;
const MESSAGES: usize = 500;
const ROUNDS: usize = 15;

pub async fn run() {
    let (mut w, _synapse) = World::with_own_synapse().await;
    w.sotto.set("sender_rate_burst", "1000");
    w.sotto.set("room_rate_burst", "1000");
    w.sotto.restart().await;
    let (owner, room) = w.room().await;
    let guests = join_all((0..PEOPLE).map(async |n| w.guest(&format!("guest{n}-"), &owner, &room).await)).await;
    for (n, guest) in (0..MESSAGES).zip(guests.iter().cycle()) {
        guest.say(&room, &format!("Remark {n}, which is about as long as one line of a chat tends to be.")).await;
    }

    let prompts = [("an ordinary answer", &*w.ghost), ("a recap of 50", "!recap 50"), ("a recap of 500", "!recap 500")];
    let mut times = prompts.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((_, prompt), times) in prompts.iter().zip(&mut times) {
            sleep(Duration::from_millis(300)).await;
            let (tag, began) = (rand::random::<u64>(), Instant::now());
            owner.say(&room, &format!("{prompt} /say-{tag}")).await;
            owner.hears_at_once(&format!("said-{tag}.")).await;
            times.push(millis(began));
        }
    }
    println!("\n== Median ms, in an encrypted room of {MESSAGES} messages by {PEOPLE} people");
    for ((name, _), times) in prompts.iter().zip(&mut times) {
        println!("{name:20}{:8.0}", percentile(times, 50));
    }
}
