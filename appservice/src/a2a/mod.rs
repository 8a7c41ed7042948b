//! The A2A client. It is small on purpose: it must tell a call that never left from one whose answer was lost.

mod card;
mod dialect;
mod link;
mod signature;
mod wire;

use std::{sync::Arc, time::Duration};

#[cfg(any(test, feature = "fuzzing"))]
pub use card::read_card;
pub use card::{Card, CardError};
pub use dialect::Ask;
use dialect::Call;
use futures_util::{StreamExt, stream::BoxStream};
use http_body_util::{LengthLimitError, Limited};
use reqwest::{Client, Response, header::CONTENT_TYPE};
use sotto_common::{
    body::{self, BodyError},
    trace,
};
use sse_stream::SseStream;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::model::{
    agent::Agent,
    answer::{Task, Update},
};

/// For a response or a whole stream. Above the largest file in base64.
const MAX_RESPONSE_BYTES: usize = 32 << 20;

/// None of these quotes the agent.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to the agent: {0}")]
    NeverLeft(String),
    #[error("the agent's response was lost: {0}")]
    Lost(String),
    #[error("the agent answered with error {0}")]
    Refused(i64),
    #[error(transparent)]
    Quarantined(CardError),
    #[error("the agent does not know the task")]
    TaskNotFound,
    #[error("the agent's response is not A2A")]
    Unreadable,
    #[error("the agent's response is over the limit")]
    TooLarge,
}

/// The rest of a stream. It may end, or break, before its task does.
pub struct Updates {
    events: BoxStream<'static, Result<Update, Error>>,
    _slot: OwnedSemaphorePermit,
}

impl Updates {
    pub async fn next(&mut self) -> Option<Result<Update, Error>> {
        self.events.next().await
    }
}

pub struct A2a {
    http: Client,
    request_timeout: Duration,
    cards: card::Cache,
    /// A stream holds a worker. Past this many, tasks are polled, so that long ones cannot block all others.
    stream_slots: Arc<Semaphore>,
}

impl A2a {
    pub fn new(request_timeout: Duration, most_streams: usize) -> anyhow::Result<Self> {
        let (http, stream_slots) = (link::client().build()?, Arc::new(Semaphore::new(most_streams)));
        Ok(Self { http, request_timeout, cards: Default::default(), stream_slots })
    }

    pub async fn card(&self, agent: &Arc<Agent>) -> Result<Arc<Card>, CardError> {
        self.cards.get(&self.http, agent).await
    }

    /// Returns with the agent's first word, so that the task's ID is learnt as early as can be.
    pub async fn send(&self, card: &Card, ask: &Ask<'_>) -> Result<(Task, Option<Updates>), Error> {
        let Some(slot) = self.stream_slot(card) else { return Ok((self.call(card, Call::Send(ask)).await?, None)) };
        let first_word = async {
            let mut updates = self.stream(card, Call::Stream(ask), slot).await?;
            let first = updates.next().await.ok_or_else(|| Error::Lost("the stream was empty".into()))?;
            Ok((task_from(first?), Some(updates)))
        };
        self.in_time(first_word).await
    }

    /// `None` if the task has to be polled.
    pub async fn subscribe(&self, card: &Card, task_id: &str) -> Option<Updates> {
        self.in_time(self.stream(card, Call::Subscribe(task_id), self.stream_slot(card)?)).await.ok()
    }

    pub async fn task(&self, card: &Card, task_id: &str) -> Result<Task, Error> {
        self.call(card, Call::Get(task_id)).await
    }

    pub async fn cancel(&self, card: &Card, task_id: &str) -> Result<Task, Error> {
        self.call(card, Call::Cancel(task_id)).await
    }

    fn stream_slot(&self, card: &Card) -> Option<OwnedSemaphorePermit> {
        card.streams.then(|| self.stream_slots.clone().try_acquire_owned().ok()).flatten()
    }

    async fn call(&self, card: &Card, call: Call<'_>) -> Result<Task, Error> {
        self.in_time(async { read(request(card, &call).await?, card, &call).await.map(task_from) }).await
    }

    async fn stream(&self, card: &Card, call: Call<'_>, slot: OwnedSemaphorePermit) -> Result<Updates, Error> {
        let response = request(card, &call).await?;
        let is_stream =
            response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        if !is_stream || !response.status().is_success() {
            let only = read(response, card, &call).await?;
            return Ok(Updates { events: futures_util::stream::iter([Ok(only)]).boxed(), _slot: slot });
        }
        let body = Limited::new(reqwest::Body::from(response), MAX_RESPONSE_BYTES);
        let body = http_body_util::BodyExt::map_err(body, std::io::Error::other);
        let events = SseStream::new(body).filter_map(async |event| match event {
            Ok(event) => event.data.filter(|data| !data.is_empty()).map(|data| wire::read(data.as_bytes())),
            Err(sse_stream::Error::Body(error)) if is_over_limit(&*error) => Some(Err(Error::TooLarge)),
            Err(sse_stream::Error::Body(_)) => Some(Err(Error::Lost("the stream broke".into()))),
            Err(_) => Some(Err(Error::Unreadable)),
        });
        Ok(Updates { events: events.boxed(), _slot: slot })
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        timeout(self.request_timeout, call)
            .await
            .unwrap_or_else(|_| Err(Error::Lost("`request_timeout` has passed".into())))
    }
}

fn is_over_limit(error: &(dyn std::error::Error + 'static)) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .and_then(|error| error.get_ref())
        .is_some_and(|cause| cause.is::<LengthLimitError>())
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn read_response(body: &[u8]) -> Option<Task> {
    wire::read(body).ok().map(task_from)
}

fn task_from(update: Update) -> Task {
    let mut task = Task::default();
    task.apply(update);
    task
}

async fn request(card: &Card, call: &Call<'_>) -> Result<Response, Error> {
    call.request(card).headers(trace::headers()).send().await.map_err(|error| match error.is_connect() {
        true => Error::NeverLeft(body::describe(error)),
        false => Error::Lost(body::describe(error)),
    })
}

async fn read(response: Response, card: &Card, call: &Call<'_>) -> Result<Update, Error> {
    let status = response.status();
    let body = body::read_capped(response, MAX_RESPONSE_BYTES).await.map_err(|error| match error {
        BodyError::TooLarge(_) => Error::TooLarge,
        BodyError::CutOff => Error::Lost(error.to_string()),
    })?;
    match wire::read(&body) {
        _ if status == 404 && card.dialect.is_rest && call.task().is_some() => Err(Error::TaskNotFound),
        // A proxy says this whether or not the agent behind it got the request.
        Err(Error::Unreadable) | Ok(_) if status.is_server_error() => Err(Error::Lost(format!("HTTP {status}"))),
        Err(Error::Unreadable) | Ok(_) if !status.is_success() => Err(Error::Refused(status.as_u16().into())),
        read => read,
    }
}
