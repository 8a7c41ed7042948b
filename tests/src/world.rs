//! One test's installation, on a Synapse and an agent that all tests share.

use std::{
    collections::{HashMap, HashSet},
    env, fs,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use matrix_sdk::ruma::events::room::member::MembershipState;
use serde_json::{Value, json};
use sotto_common::sql::scratch_database;
use tokio::sync::OnceCell;

use crate::{
    http,
    installation::Installation,
    person::{Heard, Person},
    process::{Process, free_port},
    proxy::{Fault, Proxy, Rule},
    python::Python,
    synapse::{SERVER_NAME, Synapse},
};

/// Synapse reads registrations only at start, so each test takes one that was made beforehand.
const SLOTS: usize = 400;

struct Servers {
    folder: PathBuf,
    python: Python,
    synapse_url: String,
    agent_url: String,
    push_ports: Vec<u16>,
    next_slot: AtomicUsize,
    _running: Mutex<(Synapse, Process)>,
}

async fn servers() -> &'static Servers {
    static SERVERS: OnceCell<Servers> = OnceCell::const_new();
    let start = async || {
        // Kept, for the logs of a failed test. tests/run removes it after a pass.
        let folder = tempfile::Builder::new().prefix("sotto-").tempdir().unwrap().keep();
        let python = Python::install().unwrap();
        let push_ports: Vec<_> = (0..SLOTS).map(|_| free_port()).collect();
        let registrations: Vec<_> =
            push_ports.iter().enumerate().map(|(slot, port)| register(&folder, slot, *port)).collect();
        let (synapse, (agent, agent_url)) = tokio::join!(
            Synapse::start(&python, &folder, free_port(), &registrations),
            python.agent("scripted_agent", &[], &folder)
        );
        let (synapse_url, next_slot) = (synapse.url.clone(), AtomicUsize::new(0));
        Servers {
            folder,
            python,
            synapse_url,
            agent_url,
            push_ports,
            next_slot,
            _running: Mutex::new((synapse, agent)),
        }
    };
    SERVERS.get_or_init(start).await
}

fn register(folder: &Path, slot: usize, port: u16) -> PathBuf {
    let registration = json!({
        "id": format!("sotto.t{slot}-"), "url": format!("http://127.0.0.1:{port}"), "sender_localpart": format!("_t{slot}"),
        "as_token": format!("as-token-{slot}"), "hs_token": format!("hs-token-{slot}"), "rate_limited": false,
        "namespaces": { "users": [{ "regex": format!("@t{slot}-.*"), "exclusive": true }] },
    });
    let path = folder.join(format!("registration-{slot}.yaml"));
    fs::write(&path, registration.to_string()).unwrap();
    path
}

pub struct World {
    pub folder: PathBuf,
    pub sotto: Installation,
    /// The first of `ghosts`.
    pub ghost: String,
    pub ghosts: Vec<String>,
    /// Between Sotto and the homeserver.
    pub homeserver: Proxy,
    /// Between the homeserver's pushes and Sotto.
    pub pushes: Proxy,
    /// Between Sotto and the agent.
    pub agent: Proxy,
    pub synapse_url: String,
    slot: usize,
    _no_login: Rule,
}

impl World {
    /// One ghost, running.
    pub async fn start() -> Self {
        Self::with(&[]).await
    }

    /// One ghost, running under these settings.
    pub async fn with(settings: &[(&str, &str)]) -> Self {
        Self::speaking("", settings).await
    }

    /// The same, for the scripted agent that is served at `path`.
    pub async fn speaking(path: &str, settings: &[(&str, &str)]) -> Self {
        let mut world = Self::stopped(settings).await;
        world.add_agent("a", path, &[]);
        world.sotto.start().await;
        world
    }

    /// No agent yet, and nothing running.
    pub async fn stopped(settings: &[(&str, &str)]) -> Self {
        Self::stopped_on(wants_postgres(), settings).await
    }

    /// One ghost, running on PostgreSQL whatever `TEST_DATABASE` says.
    pub async fn on_postgres(settings: &[(&str, &str)]) -> Self {
        let mut world = Self::stopped_on(true, settings).await;
        world.add_agent("a", "", &[]);
        world.sotto.start().await;
        world
    }

    pub async fn stopped_on(postgres: bool, settings: &[(&str, &str)]) -> Self {
        let mut world = Self::on(&servers().await.synapse_url, postgres).await;
        world.sotto.set("as_token", &world.as_token());
        world.sotto.set("hs_token", &format!("hs-token-{}", world.slot));
        settings.iter().for_each(|(key, value)| world.sotto.set(key, value));
        world
    }

    /// One ghost, running on a Synapse of its own that was given the registration which `init` wrote.
    pub async fn with_own_synapse() -> (Self, Synapse) {
        Self::with_synapse_that_has(Value::Null).await
    }

    /// The same, with these settings of Synapse's.
    pub async fn with_synapse_that_has(settings: Value) -> (Self, Synapse) {
        let port = free_port();
        let mut world = Self::on(&format!("http://127.0.0.1:{port}"), wants_postgres()).await;
        world.add_agent("a", "", &[]);
        // Before the homeserver, which is allowed.
        world.sotto.appservice.start();
        let registration = world.sotto.dir.join("registration.yaml");
        let synapse =
            Synapse::start_with(&servers().await.python, &world.folder, port, &[registration], None, settings).await;
        world.sotto.start().await;
        (world, synapse)
    }

    async fn on(synapse_url: &str, postgres: bool) -> Self {
        let servers = servers().await;
        let slot = servers.next_slot.fetch_add(1, Ordering::Relaxed);
        let push_port = *servers.push_ports.get(slot).expect("there are more tests than slots; raise SLOTS");
        let folder = servers.folder.join(slot.to_string());
        fs::create_dir(&folder).unwrap();
        println!("logs: {}", folder.display());

        let (homeserver, agent) = (Proxy::to(synapse_url).await, Proxy::to(&servers.agent_url).await);
        let more = ["--ghost-prefix", &format!("t{slot}-"), "--url", &format!("http://127.0.0.1:{push_port}")];
        let mut more = more.to_vec();
        let databases = if postgres { Some([scratch_database().await, scratch_database().await]) } else { None };
        more.extend(databases.iter().flat_map(|[ledger, keys]| ["--database-url", ledger, "--key-store-url", keys]));
        let mut sotto = Installation::init(&folder, &homeserver.url, &more);
        sotto.set("log_level", "trace");
        // As under the Matrix Authentication Service.
        let _no_login = homeserver.inject("/v3/login", Fault::Answer(404, String::new()));
        let pushes = Proxy::on_port(push_port, &sotto.url).await;
        let (ghost, ghosts) = Default::default();
        Self {
            folder,
            sotto,
            ghost,
            ghosts,
            homeserver,
            pushes,
            agent,
            synapse_url: synapse_url.into(),
            slot,
            _no_login,
        }
    }

    /// Adds the scripted agent that is served at `path`, and returns its ghost.
    pub fn add_agent(&mut self, name: &str, path: &str, more: &[&str]) -> String {
        self.add_agent_at(name, &format!("{}{path}", self.agent.url), more)
    }

    pub fn add_agent_at(&mut self, name: &str, url: &str, more: &[&str]) -> String {
        self.sotto.run("sotto", &[&["agent", "add", name, url], more].concat());
        let ghost = format!("@t{}-{name}:{SERVER_NAME}", self.slot);
        self.ghosts.extend(Some(ghost.clone()).filter(|ghost| !self.ghosts.contains(ghost)));
        self.ghost.clone_from(&self.ghosts[0]);
        ghost
    }

    /// Calls the homeserver as the ghost, the way that a holder of the appservice's token could.
    pub async fn as_ghost(&self, method: reqwest::Method, path: &str, body: Value) -> Value {
        let request = http()
            .request(method, format!("{}/_matrix/client/v3/{path}", self.synapse_url))
            .query(&[("user_id", &self.ghost)]);
        request
            .bearer_auth(self.as_token())
            .json(&body)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
            .json()
            .await
            .unwrap()
    }

    /// Waits until the appservice has probed the homeserver twice more, so that it knows if that is down.
    pub async fn sees_an_outage(&self) {
        let probes = || self.homeserver.seen("GET /client/versions").len();
        let before = probes();
        crate::eventually("two more probes", async || probes() >= before + 2).await;
    }

    pub fn as_token(&self) -> String {
        format!("as-token-{}", self.slot)
    }

    /// A user name that no other test has.
    pub fn name(&self, name: &str) -> String {
        format!("{name}{}", self.slot)
    }

    pub async fn person(&self, name: &str) -> Person {
        Person::register(&self.synapse_url, &self.name(name)).await
    }

    /// A person, and their new encrypted room with every ghost in it.
    pub async fn room(&self) -> (Person, String) {
        let owner = self.person("owner").await;
        let room = owner.room_with(&self.ghosts, true).await;
        (owner, room)
    }

    pub async fn clear_room(&self) -> (Person, String) {
        let owner = self.person("owner").await;
        let room = owner.room_with(&self.ghosts, false).await;
        (owner, room)
    }

    /// A new person, whom `host` has seen join.
    pub async fn guest(&self, name: &str, host: &Person, room: &str) -> Person {
        let guest = self.person(name).await;
        guest.join(room).await;
        host.sees_member(room, &guest.id, MembershipState::Join).await;
        guest
    }

    /// Mentions the ghost, and waits for its answer.
    pub async fn answered(&self, person: &Person, room: &str, tag: &str) -> Heard {
        person.mention(room, &self.ghost, &format!("/say-{tag}")).await;
        person.hears(room, &self.ghost, &format!("said-{tag}.")).await
    }

    /// The A2A messages that were sent to the agent and contain `text`, in order.
    pub fn calls(&self, text: &str) -> Vec<Value> {
        let message = |call: Value| call.get("params").unwrap_or(&call)["message"].clone();
        self.agent.seen(&format!("POST messageId {text}")).iter().map(|call| message(call.json())).collect()
    }

    /// The Megolm indexes at which two different events were sent.
    pub fn reused_indexes(&self) -> Vec<(String, u32)> {
        crate::reused_indexes(self.homeserver.seen("PUT /send/m.room.encrypted").iter().map(|seen| seen.json()))
    }

    /// Pushes a transaction as the homeserver would, and returns the status.
    pub async fn push(&self, id: &str, body: impl Into<reqwest::Body>) -> u16 {
        let request = http().put(format!("{}/_matrix/app/v1/transactions/{id}", self.sotto.url));
        request.bearer_auth(format!("hs-token-{}", self.slot)).body(body).send().await.unwrap().status().as_u16()
    }

    /// Checks what `person` has seen: no answer in two events, and nothing clear after encryption began.
    pub async fn kept_its_promises(&self, person: &Person) {
        crate::pause(1).await;
        let (mut encrypted_rooms, mut answers) = (HashSet::new(), HashMap::new());
        for heard in person.timeline() {
            if heard.event["type"] == "m.room.encryption" {
                encrypted_rooms.insert(heard.room.clone());
            } else if heard.event["type"] == "m.room.message"
                && self.ghosts.iter().any(|ghost| heard.event["sender"] == **ghost)
            {
                assert!(heard.was_encrypted || !encrypted_rooms.contains(&heard.room), "in the clear: {heard:?}");
                if heard.text().starts_with("said-") {
                    let first = answers
                        .entry((heard.event["sender"].to_string(), heard.text().to_owned()))
                        .or_insert(heard.original_id().to_owned());
                    assert_eq!(first, heard.original_id(), "said twice: {}", heard.text());
                }
            }
        }
    }
}

fn wants_postgres() -> bool {
    env::var("TEST_DATABASE").is_ok_and(|ledger| ledger == "postgres")
}
