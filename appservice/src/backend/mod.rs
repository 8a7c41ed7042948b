//! The one door to any agent. A back end speaks a protocol, and reports what happens as [`Update`]s.

pub mod a2a;
mod exchange;
mod http;
mod link;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
pub use exchange::Exchange;
use futures_util::stream::BoxStream;
use link::Link;
pub use link::Wiretap;
use reqwest::Client;
use tokio::{sync::Semaphore, time::Instant};
use uuid::Uuid;

use crate::{
    ledger::Durable,
    memory::{Allowance, Reservation},
    model::{Private, UserId, agent::Agent, failure::Failure, file::File, job::JobEnd, update::Update},
};

const FRESH_FOR: Duration = Duration::from_mins(5);
/// How long an agent whose card has stopped verifying can still be called.
const PINNED_FRESH_FOR: Duration = Duration::from_secs(10);

pub type Result<T> = std::result::Result<T, Failure>;

/// The response to a message: one update, or a stream of them. Dropping it hangs up.
pub type Updates = BoxStream<'static, Result<Update>>;

/// What a person says to an agent.
pub struct Request {
    /// The same on every attempt.
    pub message_id: Uuid,
    pub context_id: Option<String>,
    pub asker: UserId,
    pub asker_name: Option<Private<String>>,
    pub texts: Vec<Private<String>>,
    pub files: Vec<File>,
    /// For large files. It is given back once they have been written to the agent.
    pub reserved: Option<Reservation>,
    /// For the response.
    pub allowance: Allowance,
}

/// What a message or a cancel needs in order to be sent.
#[derive(Clone, Copy)]
pub enum SendPermit {
    /// The commit that forbids a second one is on the disk.
    Recorded(Durable),
    /// An operator is trying the agent, so there is no job.
    Trial,
}

/// A task that the agent has named, and for whom it runs.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub id: &'a str,
    pub asker: &'a UserId,
    /// For the response.
    pub allowance: &'a Allowance,
}

/// Who the agent says that it is, and what it can do.
pub struct Profile {
    pub name: String,
    /// One line on what it is for, which may be empty.
    pub description: String,
    pub version: String,
    pub resumes_streams: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Card,
    CardAndAddress,
}

/// Something that an operator should know about an agent.
pub enum Finding {
    Note(String),
    Problem { finding: String, remedy: String },
}

impl Finding {
    pub fn of(failure: &Failure) -> Self {
        let remedy = match failure.end {
            JobEnd::CredentialsRefused => {
                "give it a token that the agent accepts, with `bearer_token_file` or `headers`"
            }
            JobEnd::WrongAddress | JobEnd::ResponseUnreadable => {
                "check its `url`, and set `card` if the card is not in a usual place"
            }
            JobEnd::AgentRedirected => "set its `url` to where the redirect leads; Sotto follows none",
            JobEnd::AgentRateLimited => "wait, or have the agent's limit raised",
            JobEnd::Quarantined => {
                "find out why the card changed; if its key was rotated, add the new one to `card_keys_file`"
            }
            JobEnd::CardUnusable => "check its `url`, its `card` and the files or variables that hold its credentials",
            _ => "start the agent, or correct its `url`",
        };
        Self::Problem { finding: failure.to_string(), remedy: remedy.into() }
    }
}

/// Nothing here tries again by itself: a message or a cancel is sent at most once.
#[async_trait]
pub trait Backend: Send + Sync {
    fn profile(&self) -> &Profile;

    async fn icon(&self) -> Option<Vec<u8>>;

    /// Returns once the agent has responded at all.
    async fn start(&self, request: Request, permit: SendPermit) -> Result<Updates>;

    /// The same, for the answer to a task's question.
    async fn answer(&self, task_id: &str, request: Request, permit: SendPermit) -> Result<Updates>;

    /// `None` if the task has to be polled.
    async fn resume(&self, task: Task<'_>) -> Option<Updates>;

    async fn poll(&self, task: Task<'_>) -> Result<Update>;

    async fn cancel(&self, task: Task<'_>, permit: SendPermit) -> Result<Update>;

    /// What the agent's description of itself shows to be missing.
    fn shortcomings(&self) -> Vec<Finding>;

    /// Tries the address that is called, in a way that runs nothing.
    async fn probe(&self) -> Option<Finding>;
}

struct Connected {
    /// A reload makes a new one, which may have other credentials.
    agent: Arc<Agent>,
    at: Instant,
    backend: Arc<dyn Backend>,
}

/// The back end of each configured agent.
pub struct Backends {
    http: Client,
    connected: Mutex<HashMap<UserId, Connected>>,
    /// A stream holds a worker. Past this many, tasks are polled, so that long ones cannot block all others.
    stream_slots: Arc<Semaphore>,
    wiretap: Option<Wiretap>,
    /// The ghosts whose agents did not respond to the latest try.
    down: Mutex<BTreeSet<UserId>>,
}

impl Backends {
    pub fn new(most_streams: usize, wiretap: Option<Wiretap>) -> anyhow::Result<Self> {
        let stream_slots = Arc::new(Semaphore::new(most_streams));
        Ok(Self {
            http: link::client().build()?,
            connected: Mutex::default(),
            stream_slots,
            wiretap,
            down: Mutex::default(),
        })
    }

    /// Reads the agent's credentials and its card, unless that was done lately.
    pub async fn of(&self, agent: &Arc<Agent>) -> Result<Arc<dyn Backend>> {
        let fresh_for = if agent.card_keys.is_some() { PINNED_FRESH_FOR } else { FRESH_FOR };
        if let Some(known) = self.connected().get(&agent.ghost)
            && Arc::ptr_eq(&known.agent, agent)
            && known.at.elapsed() < fresh_for
        {
            return Ok(known.backend.clone());
        }
        let link = Link::new(&self.http, &agent.url, &agent.credentials, self.wiretap).map_err(|error| {
            Failure::new(JobEnd::CardUnusable, format_args!("the agent's credentials are unusable: {error:#}"))
        })?;
        let backend = a2a::A2a::connect(link, agent, self.stream_slots.clone()).await;
        let backend = Arc::new(backend.inspect_err(|failure| self.note_failure(&agent.ghost, failure))?);
        self.note_response(&agent.ghost);
        if let Some(description) = Some(&backend.profile().description).filter(|text| !text.is_empty()) {
            agent.purpose.get_or_init(|| description.clone());
        }
        let mut connected = self.connected();
        // Those of agents that have been removed or reloaded.
        connected.retain(|_, known| Arc::strong_count(&known.agent) > 1);
        let known = Connected { agent: agent.clone(), at: Instant::now(), backend: backend.clone() };
        connected.insert(agent.ghost.clone(), known);
        Ok(backend)
    }

    /// Says whose card it has, and what stands in the way of a call. It runs nothing.
    pub async fn check(&self, agent: &Arc<Agent>, depth: Check) -> Vec<Finding> {
        let backend = match self.of(agent).await {
            Ok(backend) => backend,
            Err(failure) => return vec![Finding::of(&failure)],
        };
        let Profile { name, version, .. } = backend.profile();
        let whose = Finding::Note(format!("its card is that of {name:?}, version {version:?}"));
        let probed = if depth == Check::CardAndAddress { backend.probe().await } else { None };
        [whose].into_iter().chain(probed).chain(backend.shortcomings()).collect()
    }

    /// An agent that has been away may come back with another card.
    pub fn forget(&self, ghost: &UserId) {
        self.connected().remove(ghost);
    }

    pub fn note_failure(&self, ghost: &UserId, failure: &Failure) {
        if matches!(failure.end, JobEnd::AgentUnreachable | JobEnd::AcknowledgementLost) {
            self.down().insert(ghost.clone());
        }
    }

    pub fn note_response(&self, ghost: &UserId) {
        self.down().remove(ghost);
    }

    pub fn is_down(&self, ghost: &UserId) -> bool {
        self.down().contains(ghost)
    }

    fn down(&self) -> MutexGuard<'_, BTreeSet<UserId>> {
        self.down.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn connected(&self) -> MutexGuard<'_, HashMap<UserId, Connected>> {
        self.connected.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
