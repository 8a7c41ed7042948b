//! `sotto.toml`.

mod agent;
pub mod edit;
pub mod registration;

use std::{
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use secrecy::SecretString;
use sotto_common::{
    key_file::KeyFile,
    layout::Layout,
    settings::{Format, Section, SettingsFile, SharedSettings, Snapshot},
    sql::Location,
};
use tokio::sync::watch;

use crate::{
    homeserver::Homeserver,
    ledger,
    model::{
        agent::{Agent, Agents, Timeouts},
        file::{DEFAULT_TYPES, FilePolicy, LARGEST_FILE_CAP},
        limits::{Conduct, Limits, Rate},
    },
    policy::Rules,
    sidecar::Address,
};

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 29330));
pub const DEFAULT_METRICS_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 29331));

/// The top-level settings that reach the agents, and so are reloaded with them.
const RELOADED: [&str; 6] =
    ["staging_rooms", "file_types", "max_file_bytes", "request_timeout", "task_timeout", "input_wait_timeout"];

pub struct Config {
    pub shared: SharedSettings,
    pub appservice_id: String,
    pub hs_token: SecretString,
    pub listen: SocketAddr,
    pub metrics_listen: SocketAddr,
    pub ledger: Location,
    pub ledger_key: KeyFile,
    /// None, one on a Unix socket, or any number over mutual TLS.
    pub sidecars: Vec<Address>,
    /// What paths are relative to.
    pub folder: PathBuf,
    pub limits: Limits,
    pub conduct: Conduct,
    pub concurrency: usize,
    /// Of an agent that has none of its own.
    pub timeouts: Timeouts,
    pub catch_up_interval: Duration,
    pub drain_timeout: Duration,
    /// As read at start. The running service takes its agents from a channel that a reload updates.
    pub agents: Arc<Agents>,
    snapshot: Snapshot,
}

impl Config {
    pub fn load(layout: &Layout) -> Result<Self> {
        SettingsFile::open(&layout.app_settings())?.read(|top| Self::read(layout, top))
    }

    pub fn describe(format: Format) -> Result<String> {
        SettingsFile::describe("sotto.toml", format, |top| Self::read(&Layout(PathBuf::new()), top))
    }

    pub fn homeserver(&self) -> Result<Homeserver> {
        Ok(Homeserver::new(self.shared.transport()?, self.appservice_id.clone()))
    }

    /// The settings that differ in `saved`, and that a reload does not take up.
    pub fn needing_restart(&self, saved: &Self) -> Vec<String> {
        let mut keys = self.snapshot.differences(&saved.snapshot);
        keys.retain(|key| !RELOADED.contains(&&**key));
        keys
    }

    /// What is valid, but probably not what was meant.
    pub fn doubts(&self) -> Vec<String> {
        let own = &self.shared.namespace.server;
        let of_agent = |agent: &Agent| {
            let question =
                |name| format!("`allow` of {} names the server {name}. For a person, write @{name}:{own}", agent.name);
            Vec::from_iter(agent.policy.allow.iter().filter_map(|senders| senders.unlikely_server(own)).map(question))
        };
        self.agents.values().flat_map(|agent| of_agent(agent)).collect()
    }

    /// The rules for decisions, and the way to change their agents.
    pub fn rules(&self) -> (watch::Sender<Arc<Agents>>, Rules) {
        let (reload, agents) = watch::channel(self.agents.clone());
        let (limits, conduct, namespace) = (self.limits.clone(), self.conduct.clone(), self.shared.namespace.clone());
        (reload, Rules { limits, conduct, namespace, agents, has_sidecar: !self.sidecars.is_empty() })
    }

    fn read(layout: &Layout, top: &mut Section) -> Option<Self> {
        let shared = SharedSettings::read(top);
        let hs_token = top.required("hs_token", "What the homeserver shows to Sotto.");
        let staging_rooms = top.list_or(
            "staging_rooms",
            &[],
            "The only rooms in which an agent whose `stage` is `dev` works. Reloaded with the agents.",
        );
        let namespace = shared.as_ref().map(|shared| &shared.namespace);
        let timeouts = read_timeouts(top);
        let files = read_file_policy(top);
        let agents = top
            .tables("agents", |name, section| agent::read(name, section, namespace, &staging_rooms, timeouts, &files));
        Some(Self {
            appservice_id: top.or("appservice_id", "sotto".into(), "The registration's `id`."),
            listen: top.or("listen", DEFAULT_LISTEN, "Where the appservice API and the health endpoints are served."),
            metrics_listen: top.or("metrics_listen", DEFAULT_METRICS_LISTEN, "Where the metrics are served."),
            ledger: top.or("database_url", ledger::embedded(layout), "A `postgres://` URL for the ledger. Without it the ledger is in SQLite."),
            sidecars: top.list_or("sidecar", &[], "The sidecar's socket, as `init` writes it, or `https://HOST:PORT` of each sidecar. With none, only clear rooms are served."),
            ledger_key: layout.ledger_key(),
            folder: layout.app(),
            concurrency: top.or("concurrency", 64u32, "How many agent calls run at once, and how many sends. One agent gets three quarters at most. Up to half of the calls stream; the rest are polled.") as usize,
            limits: read_limits(top),
            timeouts,
            conduct: read_conduct(top),
            catch_up_interval: top.or("catch_up_interval", Duration::from_mins(5), "The pause between sweeps for events that were never pushed."),
            drain_timeout: top.or("drain_timeout", Duration::from_secs(25), "The longest drain. The next start takes up what is left."),
            agents: Arc::new(agents.into_iter().map(|agent| (agent.ghost.clone(), Arc::new(agent))).collect()),
            // Last, so that every other key has been read and checked.
            snapshot: top.snapshot(),
            shared: shared?,
            hs_token: hs_token?,
        })
    }
}

fn read_timeouts(top: &mut Section) -> Timeouts {
    let default = Timeouts::default();
    Timeouts {
        request: top.or("request_timeout", default.request, "The wait for an agent's response, or for the first event of its stream."),
        task: top.or("task_timeout", default.task, "How long a task may run, not counting its waits for input."),
        input_wait: top.or("input_wait_timeout", default.input_wait, "How long an agent's question waits for its answer, once posted. Time during which Sotto is down does not count."),
    }
}

fn read_limits(top: &mut Section) -> Limits {
    let default = Limits::default();
    let limits = Limits {
        room_capacity: top.or("room_queue_capacity", default.room_capacity, "Live envelopes and jobs in one room."),
        global_capacity: top.or(
            "global_queue_capacity",
            default.global_capacity,
            "Live envelopes and jobs in all rooms.",
        ),
        sender_rate: Rate {
            per_minute: top.or(
                "sender_rate_per_minute",
                default.sender_rate.per_minute,
                "Jobs that one person may start, over all rooms.",
            ),
            burst: top.or("sender_rate_burst", default.sender_rate.burst, "The burst of a person's rate."),
        },
        room_rate: Rate {
            per_minute: top.or("room_rate_per_minute", default.room_rate.per_minute, "Jobs that one room may start."),
            burst: top.or("room_rate_burst", default.room_rate.burst, "The burst of a room's rate."),
        },
        key_wait: top.or("encrypted_intake_key_wait", default.key_wait, "How long an envelope waits for its key."),
        max_prompt_age: top.or(
            "max_prompt_age",
            default.max_prompt_age,
            "The greatest age at which a prompt is still sent. Time in the queue counts.",
        ),
        retention: top.or(
            "retention",
            default.retention,
            "How long finished rows are kept. At least `max_prompt_age`.",
        ),
    };
    if limits.retention < limits.max_prompt_age {
        top.reject("retention", "it must be at least `max_prompt_age`");
    }
    limits
}

fn read_conduct(top: &mut Section) -> Conduct {
    let default = Conduct::default();
    Conduct {
        notify_after: top.or("notify_after", default.notify_after, "A turn longer than this ends with a message that mentions the asker."),
        pin_placeholders: top.or("pin_placeholders", default.pin_placeholders, "Pin a job's placeholder while it runs, if the ghost has the power to."),
        outage_notice_after: top.optional(
            "outage_notice_after",
            "If Sotto is away this long during a task, the homeserver says so. Synapse needs `max_event_delay_duration`.",
        ),
    }
}

fn read_file_policy(top: &mut Section) -> FilePolicy {
    let max_bytes = FilePolicy::default().max_bytes as u32;
    let max_bytes =
        top.or("max_file_bytes", max_bytes, "The largest file in either direction. At most 16777216.") as usize;
    if max_bytes > LARGEST_FILE_CAP {
        top.reject("max_file_bytes", &format!("it can be at most {LARGEST_FILE_CAP}"));
    }
    FilePolicy {
        max_bytes,
        types: top.list_or(
            "file_types",
            &DEFAULT_TYPES,
            "The media types allowed in either direction. One may end with `*`, and `text/*` is any text.",
        ),
    }
}
