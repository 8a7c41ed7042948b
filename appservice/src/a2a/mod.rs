//! The A2A client. It is small on purpose: it must tell a call that never left from one whose answer was lost.

mod card;
mod dialect;
mod wire;

use std::time::Duration;

pub use card::{Card, CardError};
pub use dialect::Ask;
use dialect::Call;
use reqwest::{Client, StatusCode};
use sotto_common::{
    body::{self, BodyError},
    homeserver::http_client,
};

use crate::model::{agent::Agent, answer::Task};

/// Above a 10 MiB file in base64, said twice.
const MAX_RESPONSE_BYTES: usize = 32 << 20;
/// Under the five seconds after which common servers close an idle connection. A call that met such
/// a close could not be told from one that was received.
const KEEP_IDLE_CONNECTIONS: Duration = Duration::from_secs(2);

/// None of these quotes the agent.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to the agent: {0}")]
    NeverLeft(String),
    #[error("the agent's response was lost: {0}")]
    Lost(String),
    #[error("the agent answered with error {0}")]
    Refused(i64),
    #[error("the agent does not know the task")]
    TaskNotFound,
    #[error("the agent's response is not A2A")]
    Unreadable,
    #[error("the agent's response is over the limit")]
    TooLarge,
}

pub struct A2a {
    http: Client,
    request_timeout: Duration,
    cards: card::Cache,
}

impl A2a {
    pub fn new(request_timeout: Duration) -> anyhow::Result<Self> {
        let http = http_client().pool_idle_timeout(KEEP_IDLE_CONNECTIONS).build()?;
        Ok(Self { http, request_timeout, cards: Default::default() })
    }

    /// Asks the agent to return as soon as it has a task, so that its ID is learnt early.
    pub async fn send(&self, card: &Card, ask: &Ask<'_>) -> Result<Task, Error> {
        self.call(card, Call::Send(ask)).await
    }

    pub async fn task(&self, card: &Card, task_id: &str) -> Result<Task, Error> {
        self.call(card, Call::Get(task_id)).await
    }

    pub async fn card(&self, agent: &Agent) -> Result<std::sync::Arc<Card>, CardError> {
        self.cards.get(&self.http, agent).await
    }

    async fn call(&self, card: &Card, call: Call<'_>) -> Result<Task, Error> {
        let response = call.request(&self.http, card).timeout(self.request_timeout).send().await.map_err(|error| {
            if error.is_connect() {
                Error::NeverLeft(body::describe(error))
            } else {
                Error::Lost(body::describe(error))
            }
        })?;
        let status = response.status();
        let body = body::read_capped(response, MAX_RESPONSE_BYTES).await.map_err(|error| match error {
            BodyError::TooLarge(_) => Error::TooLarge,
            BodyError::CutOff => Error::Lost(error.to_string()),
        })?;
        match wire::read(&body) {
            Err(Error::Unreadable) | Ok(_) if !status.is_success() => Err(failure(status)),
            read => read,
        }
    }
}

fn failure(status: StatusCode) -> Error {
    // A proxy says this whether or not the agent behind it got the request.
    if status.is_server_error() {
        Error::Lost(format!("HTTP {status}"))
    } else {
        Error::Refused(status.as_u16().into())
    }
}
