//! The storm's rollbacks: each database goes back to a snapshot, and nobody tells Sotto.

use std::{
    cell::Cell,
    time::{Duration, UNIX_EPOCH},
};

use sotto_tests::{installation::Installation, proxy::Proxy, snapshot::Snapshot};
use tokio::time::sleep;

const LOST_TIME: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_millis(200);

/// Returns whether it was put back, which it is not if the talk ends first.
pub async fn of_the_ledger(
    sotto: &mut Installation,
    homeserver: &Proxy,
    rooms: &[String],
    is_over: &Cell<bool>,
) -> bool {
    sotto.appservice.kill();
    let snapshot = Snapshot::take(&sotto.ledger_url).await;
    let taken_at = UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    sotto.appservice.start();
    sleep(LOST_TIME).await;
    // The promise holds for a room in which a ghost has posted during the lost time.
    while !rooms.iter().all(|room| stamps(homeserver, room).any(|at| at > taken_at)) {
        if is_over.get() {
            return false;
        }
        sleep(POLL).await;
    }
    sotto.appservice.kill();
    snapshot.put_back().await;
    sotto.appservice.start();
    true
}

pub async fn of_the_key_store(sotto: &mut Installation) {
    sotto.sidecar.kill();
    let snapshot = Snapshot::take(&sotto.key_store_url).await;
    sotto.sidecar.start();
    sleep(LOST_TIME).await;
    sotto.sidecar.kill();
    snapshot.put_back().await;
    sotto.sidecar.start();
}

/// The times in the stamps of what ghosts have posted in a room.
fn stamps(homeserver: &Proxy, room: &str) -> impl Iterator<Item = u64> {
    let sends = homeserver.seen(&format!("PUT /send/ {room}"));
    let accepted = sends.into_iter().filter(|send| send.status.get().is_some_and(|status| status.is_success()));
    accepted.filter_map(|send| send.json()["sotto.claimed_at"].as_u64())
}
