//! Sotto on the stand-in, with ghosts that are already in their rooms.

use std::{fs, sync::Arc, time::Duration};

use axum::{Router, serve::ListenerExt};
use serde_json::{Value, json};
use sotto_common::sql::scratch_database;
use sotto_tests::{answers, http, installation::Installation, person::mention};
use tokio::{
    net::TcpListener,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Database,
    agent::{self, Agent},
    sender::Sender,
    stand_in::{self, StandIn},
    usage::{self, millis},
};

const PATIENCE: Duration = Duration::from_secs(600);
const UNLIMITED: [&str; 4] = ["sender_rate_burst", "room_rate_burst", "sender_rate_per_minute", "room_rate_per_minute"];

pub async fn serve(router: Router) -> (String, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    (url, AbortOnDropHandle::new(tokio::spawn(async { axum::serve(listener, router).await.unwrap() })))
}

pub struct Site {
    pub sotto: Installation,
    pub server: Arc<StandIn>,
    pub agent: Arc<Agent>,
    pub sender: Sender,
    ghosts: usize,
    http: reqwest::Client,
    _kept: (tempfile::TempDir, [AbortOnDropHandle<()>; 2]),
}

pub fn room(number: usize) -> String {
    format!("!room{number}")
}

impl Site {
    /// Each room has one ghost, and of two ghosts the second streams.
    pub async fn new(database: Database, ghosts: usize, rooms: usize, settings: &[(&str, &str)]) -> Self {
        let (server, agent, folder) =
            (Arc::<StandIn>::default(), Arc::<Agent>::default(), tempfile::tempdir().unwrap());
        let ((url, homeserver), (agent_url, agents)) =
            (serve(stand_in::router(server.clone())).await, serve(agent::router(agent.clone())).await);
        let mut sotto = match database {
            Database::Sqlite => Installation::init(folder.path(), &url, &[]),
            Database::Postgres => Installation::init(
                folder.path(),
                &url,
                &["--database-url", &scratch_database().await, "--key-store-url", &scratch_database().await],
            ),
        };
        let agent_at =
            |n| format!("[agents.g{n}]\nurl = '{agent_url}/{}'\n", if n == 1 && ghosts == 2 { "stream" } else { "" });
        sotto.append_settings(&String::from_iter((0..ghosts).map(agent_at)));
        for (setting, value) in UNLIMITED
            .iter()
            .map(|rate| (*rate, "1000000"))
            .chain([("hs_token", "bench")])
            .chain(settings.iter().copied())
        {
            sotto.set(setting, value);
        }
        for process in [&mut sotto.appservice, &mut sotto.sidecar] {
            process.wrap(&["prlimit", "--nofile=1024"]);
        }
        let sender = Sender::new(&server, "sender").await;
        let mut site =
            Self { sotto, server, agent, sender, ghosts, http: http(), _kept: (folder, [homeserver, agents]) };
        site.seat(rooms).await;
        site.start().await;
        site.quiet().await;
        site
    }

    /// Written into the ledger, because 10,000 real joins and welcomes are not what is measured.
    async fn seat(&self, rooms: usize) {
        self.sotto.run("sotto", &["restored"]);
        let (mut known, mut joined) = (Vec::new(), Vec::new());
        for (room, ghost) in (0..rooms).map(|number| (room(number), self.ghost_in(number))) {
            known.push(format!("('{room}', 1, '0', 1)"));
            joined.push(format!("('{room}', '{ghost}', 'joined', 1, 1)"));
            let mut data = self.server.data();
            data.rooms_of.entry(ghost.clone()).or_default().push(room.clone());
            data.members.insert(room, vec![ghost, self.sender.id.clone()]);
        }
        let (known, joined) = (known.join(","), joined.join(","));
        self.sotto
            .ledger(&format!(
                "INSERT INTO bridge_rooms (room_id, encrypted_since, catch_up_cursor, welcomed_at) VALUES {known}"
            ))
            .await;
        self.sotto
            .ledger(&format!(
                "INSERT INTO bridge_memberships (room_id, ghost_mxid, state, changed_at, settled_at) VALUES {joined}"
            ))
            .await;
    }

    pub async fn start(&mut self) {
        self.sotto.sidecar.start();
        self.sotto.appservice.start();
        self.until(async || answers(&format!("{}/readyz", self.sotto.url)).await).await;
    }

    pub fn ghost_in(&self, room: usize) -> String {
        format!("@agent-g{}:localhost", room % self.ghosts)
    }

    pub fn processes(&self) -> [u32; 2] {
        [self.sotto.appservice.id(), self.sotto.sidecar.id()]
    }

    pub async fn quiet(&self) {
        usage::quiet(&self.processes()).await;
    }

    /// Gives the room's ghost a new key.
    pub async fn share(&self, number: usize) {
        self.sender.deliver(self.sender.new_session(&room(number), &[&self.ghost_in(number)]).await);
    }

    pub async fn small_talk(&self, number: usize) -> Value {
        self.sender
            .seal(
                &room(number),
                json!({ "msgtype": "m.text", "body": "An ordinary remark, of an ordinary length, for nobody." }),
            )
            .await
    }

    pub async fn mention(&self, number: usize, prompt: &str) -> Value {
        self.sender.seal(&room(number), mention(&self.ghost_in(number), prompt)).await
    }

    /// Returns the milliseconds to the acknowledgement.
    pub async fn push(&self, events: &[Value]) -> f64 {
        self.push_to(&self.sotto.url, events).await
    }

    pub async fn push_to(&self, url: &str, events: &[Value]) -> f64 {
        let request = self.http.put(format!("{url}/_matrix/app/v1/transactions/{}", rand::random::<u64>()));
        let (request, began) = (request.bearer_auth("bench").json(&json!({ "events": events })), Instant::now());
        request.send().await.unwrap().error_for_status().unwrap();
        millis(began)
    }

    /// Returns the milliseconds from the push to the next event that a ghost sends.
    pub async fn answer(&self, mention: Value) -> f64 {
        let (mut sent, began) = (self.server.sent.subscribe(), Instant::now());
        self.push(&[mention]).await;
        timeout(PATIENCE, sent.changed()).await.unwrap().unwrap();
        millis(began)
    }

    /// Waits until every envelope and job has ended.
    pub async fn settled(&self) {
        let live = "SELECT state FROM bridge_encrypted_intake WHERE terminal_reason IS NULL
            UNION ALL SELECT state FROM bridge_delegations WHERE ended_at IS NULL LIMIT 1";
        self.until(async || self.sotto.ledger(live).await.is_empty()).await;
    }

    /// A figure means nothing if the work behind it was refused.
    pub async fn check(&self) {
        let failed = "SELECT terminal_reason FROM bridge_encrypted_intake WHERE state <> 'derived' OR terminal_reason <> 'opened'
            UNION SELECT terminal_reason FROM bridge_delegations WHERE terminal_reason <> 'answered'";
        assert_eq!(self.sotto.ledger(failed).await.concat(), [""; 0]);
    }

    pub async fn ledger_mebibytes(&self) -> f64 {
        let bytes = match self.sotto.ledger_url.strip_prefix("sqlite:") {
            Some(file) => fs::metadata(file).unwrap().len() as f64,
            None => self.sotto.ledger("SELECT pg_database_size(current_database())::text").await[0][0].parse().unwrap(),
        };
        bytes / f64::from(1 << 20)
    }

    pub async fn until(&self, holds: impl AsyncFn() -> bool) {
        let began = Instant::now();
        while !holds().await {
            assert!(began.elapsed() < PATIENCE, "{}{}", self.sotto.appservice.log(), self.sotto.sidecar.log());
            sleep((began.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(50))).await;
        }
    }

    /// Adds the tombstones of `events`, and an ended job for every tenth.
    pub async fn fill_ledger(&mut self, events: usize) {
        self.sotto.kill();
        let now = matrix_sdk::ruma::MilliSecondsSinceUnixEpoch::now().get();
        let fill = format!(
            "WITH RECURSIVE n (i) AS (SELECT CAST(1 AS BIGINT) UNION ALL SELECT i + 1 FROM n WHERE i < {events})
            INSERT INTO bridge_events (matrix_event_id, room_id, sender_mxid, fingerprint, retained_from)
            SELECT '$' || (i * 2654435761 % 4294967311) || '-and-as-long-as-a-real-event-id', '!room0', '@old:localhost', '', {now} FROM n;
            INSERT INTO bridge_delegations (matrix_event_id, ghost_mxid, room_id, sender_mxid, conversation, arrived_as, target_fingerprint,
                state, terminal_reason, origin_server_ts, received_at, turn_began_at, follow_ups, ended_at)
            SELECT matrix_event_id, '@agent-g0:localhost', room_id, sender_mxid, 'old', 'encrypted', '', 'delivered', 'answered', 1, 1, 1, 0, 1
            FROM bridge_events WHERE sender_mxid = '@old:localhost' AND id % 10 = 0"
        );
        self.sotto.ledger(&fill).await;
        if self.sotto.ledger_url.starts_with("postgres") {
            self.sotto.ledger("ANALYZE; CHECKPOINT").await;
        }
        self.start().await;
    }
}
