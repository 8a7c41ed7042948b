//! Many ghosts, many rooms, and a long time.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{
    Database,
    sender::renewed,
    site::Site,
    usage::{cpu_millis, mebibytes},
};

const MESSAGES: usize = 1_000;
const SOAK_LAP: Duration = Duration::from_secs(20);

pub async fn ghosts_and_rooms(database: Database) {
    for (ghosts, rooms) in [(1, 10), (100, 1_000), (1_000, 10_000)] {
        let site = Site::new(database, ghosts, rooms, &[]).await;
        // Every ghost is used, and the first answer in a room, which shares a key, is not counted.
        let (active, idle) = (rooms.min(MESSAGES), mebibytes(&site.processes(), "VmRSS"));
        for number in 0..active {
            site.share(number).await;
            site.answer(site.mention(number, "say 0").await).await;
        }
        site.quiet().await;
        let before = cpu_millis(&site.processes());
        for number in (0..active).cycle().take(MESSAGES) {
            site.push(&[site.small_talk(number).await]).await;
            sleep(Duration::from_millis(2)).await;
        }
        site.settled().await;
        let between = cpu_millis(&site.processes());
        for number in (0..active).cycle().take(MESSAGES) {
            site.answer(site.mention(number, "say 0").await).await;
        }
        site.settled().await;
        let [message, answer] =
            [between - before, cpu_millis(&site.processes()) - between].map(|cpu| cpu / MESSAGES as f64);
        site.check().await;
        let busy = mebibytes(&site.processes(), "VmRSS");
        println!(
            "{ghosts:5} ghosts, {rooms:6} rooms: CPU {message:.2} ms a message, {answer:.2} ms an answer; {idle:.0} MiB idle, {busy:.0} MiB in use"
        );
    }
}

pub async fn soak(database: Database) {
    let site = Site::new(database, 1, 10, &[("retention", "8s"), ("max_prompt_age", "8s")]).await;
    let mut laps = Vec::new();
    for lap in 1..=6 {
        for number in 0..10 {
            site.share(number).await;
        }
        let (mut ticks, began) = (tokio::time::interval(Duration::from_millis(25)), Instant::now());
        for number in (0..10).cycle().take_while(|_| began.elapsed() < SOAK_LAP) {
            ticks.tick().await;
            site.push(&Vec::from_iter([&site.small_talk(number).await; 10].map(renewed))).await;
            site.answer(site.mention(number, "say 0").await).await;
        }
        if database == Database::Postgres {
            // As autovacuum would, once a minute.
            site.sotto.ledger("VACUUM").await;
        }
        let (memory, ledger) = (mebibytes(&site.processes(), "VmRSS"), site.ledger_mebibytes().await);
        println!(
            "after {:3} s at 400 messages and 40 answers a second: {memory:.1} MiB resident, ledger {ledger:.1} MiB",
            lap * SOAK_LAP.as_secs()
        );
        laps.push([memory, ledger]);
    }
    site.settled().await;
    site.check().await;
    assert!((0..2).all(|figure| laps[5][figure] < 1.15 * laps[2][figure]), "something grows");
}
