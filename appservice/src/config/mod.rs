//! `sotto.toml`.

mod agent;
pub mod edit;

use std::{
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use secrecy::SecretString;
use sotto_common::{
    layout::Layout,
    settings::{Section, SettingsFile, SharedSettings},
    sql::Location,
};

use tokio::sync::watch;

use crate::{
    ledger::{self, Rules},
    model::{
        agent::Agents,
        file::{FilePolicy, LARGEST_FILE_CAP},
        limits::{Conduct, Limits, Rate},
    },
    sidecar::Address,
};

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 29330));
pub const DEFAULT_METRICS_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 29331));

pub struct Config {
    pub shared: SharedSettings,
    pub appservice_id: String,
    pub hs_token: SecretString,
    pub listen: SocketAddr,
    pub metrics_listen: SocketAddr,
    pub ledger: Location,
    /// None, one on a Unix socket, or any number over mutual TLS.
    pub sidecars: Vec<Address>,
    /// What paths are relative to.
    pub folder: PathBuf,
    pub limits: Limits,
    pub conduct: Conduct,
    pub files: FilePolicy,
    pub concurrency: usize,
    pub request_timeout: Duration,
    pub task_timeout: Duration,
    pub catch_up_interval: Duration,
    pub drain_timeout: Duration,
    /// As read at start. The running service takes its agents from a channel that a reload updates.
    pub agents: Arc<Agents>,
}

impl Config {
    pub fn load(layout: &Layout) -> Result<Self> {
        Self::read(layout, SettingsFile::open(&layout.app_settings())?)
    }

    /// The ledger's rules, and the way to change their agents.
    pub fn rules(&self) -> (watch::Sender<Arc<Agents>>, Rules) {
        let (reload, agents) = watch::channel(self.agents.clone());
        let (limits, conduct, namespace) = (self.limits.clone(), self.conduct.clone(), self.shared.namespace.clone());
        (reload, Rules { limits, conduct, namespace, agents, has_sidecar: !self.sidecars.is_empty() })
    }

    fn read(layout: &Layout, file: SettingsFile) -> Result<Self> {
        file.read(|top| {
            let (shared, hs_token) = (SharedSettings::read(top), top.required("hs_token"));
            let namespace = shared.as_ref().map(|shared| &shared.namespace);
            let agents = top.tables("agents", |name, section| agent::read(name, section, namespace, &layout.app()));
            Some(Self {
                appservice_id: top.or("appservice_id", "sotto".into()),
                listen: top.or("listen", DEFAULT_LISTEN),
                metrics_listen: top.or("metrics_listen", DEFAULT_METRICS_LISTEN),
                ledger: top.or("database_url", ledger::embedded(layout)),
                sidecars: top.list("sidecar").unwrap_or_default(),
                folder: layout.app(),
                limits: read_limits(top),
                conduct: read_conduct(top),
                files: read_file_policy(top),
                concurrency: top.or("concurrency", 64u32) as usize,
                request_timeout: top.or("request_timeout", Duration::from_mins(5)),
                task_timeout: top.or("task_timeout", Duration::from_mins(30)),
                catch_up_interval: top.or("catch_up_interval", Duration::from_mins(5)),
                drain_timeout: top.or("drain_timeout", Duration::from_secs(25)),
                agents: Arc::new(agents.into_iter().map(|agent| (agent.ghost.clone(), Arc::new(agent))).collect()),
                // Last, so that every other key has been read and checked.
                shared: shared?,
                hs_token: hs_token?,
            })
        })
    }
}

fn read_limits(top: &mut Section) -> Limits {
    let default = Limits::default();
    let limits = Limits {
        key_wait: top.or("encrypted_intake_key_wait", default.key_wait),
        max_prompt_age: top.or("max_prompt_age", default.max_prompt_age),
        retention: top.or("retention", default.retention),
        room_capacity: top.or("room_queue_capacity", default.room_capacity),
        global_capacity: top.or("global_queue_capacity", default.global_capacity),
        sender_rate: Rate {
            per_minute: top.or("sender_rate_per_minute", default.sender_rate.per_minute),
            burst: top.or("sender_rate_burst", default.sender_rate.burst),
        },
        room_rate: Rate {
            per_minute: top.or("room_rate_per_minute", default.room_rate.per_minute),
            burst: top.or("room_rate_burst", default.room_rate.burst),
        },
    };
    if limits.retention < limits.max_prompt_age {
        top.reject("retention", "it must be at least `max_prompt_age`");
    }
    limits
}

fn read_conduct(top: &mut Section) -> Conduct {
    let default = Conduct::default();
    Conduct {
        input_wait: top.or("input_wait_timeout", default.input_wait),
        notify_after: top.or("notify_after", default.notify_after),
        pin_placeholders: top.or("pin_placeholders", default.pin_placeholders),
        outage_notice_after: top.optional("outage_notice_after"),
    }
}

fn read_file_policy(top: &mut Section) -> FilePolicy {
    let default = FilePolicy::default();
    let max_bytes = top.optional::<u32>("max_file_bytes").map_or(default.max_bytes, |bytes| bytes as usize);
    if max_bytes > LARGEST_FILE_CAP {
        top.reject("max_file_bytes", &format!("it can be at most {LARGEST_FILE_CAP}"));
    }
    FilePolicy { max_bytes, types: top.list("file_types").unwrap_or(default.types) }
}
