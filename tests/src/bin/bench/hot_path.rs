//! What every message and every answer goes through.

use std::{sync::Arc, time::Duration};

use axum::Router;
use bytes::Bytes;
use matrix_sdk::ruma::serde::Raw;
use serde_json::Value;
use sqlx::{Connection, PgConnection};
use tokio::{
    net::UnixStream,
    sync::Mutex,
    time::{Instant, sleep},
};

use crate::{
    Database,
    sender::{Sender, renewed},
    site::{Site, room, serve},
    usage::{millis, percentile},
};

const ROOMS: usize = 50;
const INTAKE_EVENTS: usize = 20_000;

/// A handler that durably commits one row, and does nothing else.
async fn one_row_handler(site: &Site) -> Router {
    const TABLE: &str = "CREATE TABLE floor (size BIGINT)";
    if site.sotto.ledger_url.starts_with("postgres") {
        site.sotto.ledger(TABLE).await;
        let connection = Arc::new(Mutex::new(PgConnection::connect(&site.sotto.ledger_url).await.unwrap()));
        return Router::new().fallback(async move |body: Bytes| {
            sqlx::query("INSERT INTO floor VALUES ($1)")
                .bind(body.len() as i64)
                .execute(&mut *connection.lock().await)
                .await
                .unwrap();
        });
    }
    let connection = rusqlite::Connection::open(site.sotto.dir.join("floor.sqlite")).unwrap();
    connection.execute_batch(&format!("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {TABLE}")).unwrap();
    let connection = Arc::new(Mutex::new(connection));
    Router::new().fallback(async move |body: Bytes| {
        _ = connection.lock().await.execute("INSERT INTO floor VALUES (?1)", [body.len()]).unwrap()
    })
}

pub async fn acknowledgement(database: Database) {
    let mut site = Site::new(database, 1, ROOMS, &[]).await;
    let (floor, _serving) = serve(one_row_handler(&site).await).await;
    let mut events = Vec::new();
    for number in 0..ROOMS {
        site.share(number).await;
        events.push(site.small_talk(number).await);
    }
    let measure = async |site: &Site, condition: &str| {
        for (size, pushes, pause) in [(1, 500, 3), (100, 150, 25)] {
            let [mut own, mut floors] = [(); 2].map(|()| Vec::new());
            for event in events.iter().cycle().take(pushes) {
                let batch = vec![event; size].into_iter().map(renewed).collect::<Vec<_>>();
                for (url, times) in [(&floor, &mut floors), (&site.sotto.url, &mut own)] {
                    times.push(site.push_to(url, &batch).await);
                    sleep(Duration::from_millis(pause)).await;
                }
            }
            let [own, floor] = [&mut own, &mut floors].map(|times| [50, 99].map(|percent| percentile(times, percent)));
            println!(
                "{condition:22}{size:4} events: p50 {:.2} ms, p99 {:.2} ms; one row: {:.2} ms, {:.2} ms; p99 is {:.1} x",
                own[0],
                own[1],
                floor[0],
                floor[1],
                own[1] / floor[1]
            );
        }
    };
    measure(&site, "running").await;
    site.settled().await;
    site.fill_ledger(1_000_000).await;
    measure(&site, "a million tombstones").await;
    site.settled().await;
    site.check().await;

    let mut site = Site::new(database, 1, ROOMS, &[]).await;
    site.sotto.sidecar.kill();
    measure(&site, "sidecar stopped").await;
}

pub async fn intake(database: Database) {
    let site = Site::new(database, 1, ROOMS, &[]).await;
    let (bare, mut events) = (Sender::new(&site.server, "bare").await, Vec::<Value>::new());
    for number in 0..ROOMS {
        site.sender.deliver(site.sender.new_session(&room(number), &[&site.ghost_in(number), &bare.id]).await);
    }
    // Twenty in a row from each room.
    for place in 0..INTAKE_EVENTS {
        events.push(site.small_talk(place / 20 % ROOMS).await);
    }
    bare.meet(&site.sender.id).await;
    bare.take_keys().await;
    let raw: Vec<_> =
        events.iter().map(|event| (event["room_id"].as_str().unwrap(), Raw::new(event).unwrap())).collect();
    let began = Instant::now();
    for (room, event) in &raw {
        bare.open(room, event).await;
    }
    let (bare_rate, began) = (INTAKE_EVENTS as f64 / began.elapsed().as_secs_f64(), Instant::now());
    for batch in events.chunks(100) {
        site.push(batch).await;
    }
    site.settled().await;
    let rate = INTAKE_EVENTS as f64 / began.elapsed().as_secs_f64();
    site.check().await;
    println!(
        "Sotto records and opens {rate:.0} events a second, and a bare OlmMachine opens {bare_rate:.0}: {:.0}%",
        100.0 * rate / bare_rate
    );
}

pub async fn latency(database: Database) {
    let mut site = Site::new(database, 1, 1, &[]).await;
    site.share(0).await;
    site.answer(site.mention(0, "say 0").await).await;
    site.quiet().await;
    let requests = |site: &Site| std::mem::take(&mut site.server.data().requests) as f64;
    let (_, mut ordinary, mut late, mut restarts, mut starts) =
        (requests(&site), Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for _ in 0..80 {
        ordinary.push(site.answer(site.mention(0, "say 0").await).await);
        sleep(Duration::from_millis(20)).await;
    }
    let for_an_answer = requests(&site) / 80.0;
    for _ in 0..80 {
        site.push(&[site.small_talk(0).await]).await;
    }
    site.settled().await;
    println!(
        "requests to the homeserver: {for_an_answer} for an answer, {} for an unaddressed message",
        requests(&site) / 80.0
    );

    for _ in 0..15 {
        let key = site.sender.new_session(&room(0), &[&site.ghost_in(0)]).await;
        let mention = site.mention(0, "say 0").await;
        site.server.data().events.insert(mention["event_id"].as_str().unwrap().into(), mention.clone());
        site.push(&[mention]).await;
        sleep(Duration::from_millis(100)).await;
        let (mut called, began) = (site.agent.called_at.subscribe(), Instant::now());
        site.sender.deliver(key);
        called.changed().await.unwrap();
        late.push(millis(began));
        site.settled().await;
    }
    for _ in 0..9 {
        site.sotto.kill();
        let (mention, began) = (site.mention(0, "say 0").await, Instant::now());
        site.sotto.sidecar.start();
        site.sotto.appservice.start();
        site.until(async || UnixStream::connect(site.sotto.dir.join("run/crypto.sock")).await.is_ok()).await;
        site.until(async || sotto_tests::answers(&format!("{}/healthz", site.sotto.url)).await).await;
        starts.push(millis(began));
        site.answer(mention).await;
        restarts.push(millis(began));
        site.settled().await;
    }
    site.check().await;
    let [ordinary, late, restart, start] =
        [ordinary, late, restarts, starts].map(|mut times| percentile(&mut times, 50));
    println!("an ordinary answer: {ordinary:.1} ms; a late key to the call: {late:.1} ms");
    println!("a restart to the first answer: {restart:.1} ms, of which {start:.1} ms until both listen");
}
