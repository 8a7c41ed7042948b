//! The A2A back end. Its client is Sotto's own, because it must tell a call that never left from one whose
//! response was lost.

mod card;
mod check;
mod dialect;
mod frameworks;
mod signature;
#[cfg(test)]
mod tests;
mod wire;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use card::Card;
#[cfg(any(test, feature = "fuzzing"))]
pub use card::read_card;
use dialect::{Call, Dialect};
use futures_util::{StreamExt, stream};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use sotto_common::body;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use url::Url;

use super::{
    Backend, Finding, Profile, Request, Result, SendPermit, Task, Updates,
    http::{self, MAX_RESPONSE_BYTES, within},
    link::Link,
};
use crate::memory::{Allowance, off_thread_if_large};
use crate::model::{
    agent::Agent,
    failure::Failure,
    job::{AgentIds, JobEnd},
    update::{Change, Status, TaskState, Update},
};

/// The longest silence in the response to a poll or a cancel. Some servers hold a cancel open until the task ends.
const PROMPT_RESPONSE: Duration = Duration::from_secs(10);
/// A message with no task should be the whole stream. One that stays open is given this long to show otherwise.
const SECOND_MESSAGE_WITHIN: Duration = Duration::from_secs(3);
const MAX_ICON_BYTES: usize = 1 << 20;
/// The most that LangGraph's server can be asked for.
const SHORT_HISTORY: u32 = 10;

pub struct A2a {
    card: Card,
    link: Arc<Link>,
    extensions: Vec<String>,
    request_timeout: Duration,
    stream_slots: Arc<Semaphore>,
}

/// What the reader of a response must know of its call.
struct Expected {
    is_about_task: bool,
    allowance: Allowance,
}

impl A2a {
    pub(super) async fn connect(link: Link, agent: &Agent, stream_slots: Arc<Semaphore>) -> Result<Self> {
        let card = card::fetch(&link, agent).await?;
        let extensions = agent.protocol.extensions.clone();
        Ok(Self { card, link: Arc::new(link), extensions, request_timeout: agent.timeouts.request, stream_slots })
    }

    async fn send(&self, mut request: Request, task_id: Option<&str>) -> Result<Updates> {
        let (slot, reserved) = (self.stream_slot(), request.reserved.take());
        let sending = self
            .prepare(Call::Send { request: &request, task_id, streams: slot.is_some(), reserved }, &self.card.endpoint);
        // The body has its own copy, and the agent may think for minutes.
        request.files.iter_mut().for_each(|file| file.bytes.0 = Vec::new());
        let updates = within(self.request_timeout, self.open(sending, slot)).await;
        let updates = updates.map_err(|failure| self.with_what_is_missing(failure, &request))?;
        Ok(completed_by_a_message(updates))
    }

    fn prepare(&self, mut call: Call, endpoint: &Url) -> (RequestBuilder, Expected) {
        let expected =
            Expected { is_about_task: !matches!(call, Call::Send { .. }), allowance: call.allowance().clone() };
        (call.request(self, endpoint), expected)
    }

    /// Waits for the first event, so that a refusal is told apart from trouble later on.
    async fn open(
        &self,
        (request, expected): (RequestBuilder, Expected),
        slot: Option<OwnedSemaphorePermit>,
    ) -> Result<Updates> {
        let response = self.link.send(request).await?;
        if !http::is_event_stream(&response) {
            return Ok(stream::iter([Ok(self.read(response, &expected).await?)]).boxed());
        }
        let (link, dialect) = (self.link.clone(), self.card.dialect);
        let read = move |json: Result<String>| {
            let _held_with_the_stream = &slot;
            let link = link.clone();
            async move { parse(json?, &link, dialect).await }
        };
        let mut updates = http::json_events(response, expected.allowance).then(read).boxed();
        match updates.next().await.ok_or_else(|| Failure::lost("the stream was empty"))? {
            Err(failure) if failure.end != JobEnd::ResponseUnreadable => Err(failure),
            first => Ok(stream::iter([first]).chain(updates).boxed()),
        }
    }

    async fn ask(&self, call: Call<'_>, endpoint: &Url) -> Result<Update> {
        let (request, expected) = self.prepare(call, endpoint);
        let response = within(PROMPT_RESPONSE, self.link.send(request)).await?;
        within(self.request_timeout, self.read(response, &expected)).await
    }

    async fn read(&self, response: Response, Expected { is_about_task, allowance }: &Expected) -> Result<Update> {
        let status = response.status();
        let patience = if *is_about_task { PROMPT_RESPONSE } else { self.request_timeout };
        let body = http::read_json(response, MAX_RESPONSE_BYTES, Some(allowance), patience).await;
        let Some(by_status) = http::failure_of(status) else {
            return parse(body?, &self.link, self.card.dialect).await;
        };
        let body = body.unwrap_or_default();
        let by_body = wire::error_in(self.link.overhear(&body));
        let is_task_missing = *is_about_task && status == StatusCode::NOT_FOUND && self.card.dialect.is_rest;
        Err(match (by_status.end, by_body) {
            (JobEnd::AgentRefused, Some(by_body)) => by_body,
            (JobEnd::WrongAddress, Some(by_body)) if by_body.end == JobEnd::TaskLost => by_body,
            _ if is_task_missing && wire::is_about_a_task(&body) => wire::unknown_task(),
            (_, by_body) => Failure { words: by_body.and_then(|failure| failure.words), ..by_status },
        })
    }

    fn stream_slot(&self) -> Option<OwnedSemaphorePermit> {
        self.card.streams.then(|| self.stream_slots.clone().try_acquire_owned().ok()).flatten()
    }
}

#[async_trait]
impl Backend for A2a {
    fn profile(&self) -> &Profile {
        &self.card.profile
    }

    async fn icon(&self) -> Option<Vec<u8>> {
        let request = self.link.request(Method::GET, self.card.icon.clone()?).timeout(PROMPT_RESPONSE);
        let response = self.link.send(request).await.ok()?.error_for_status().ok()?;
        body::read_capped(response, MAX_ICON_BYTES).await.ok().map(Into::into)
    }

    async fn start(&self, request: Request, _: SendPermit) -> Result<Updates> {
        self.send(request, None).await
    }

    async fn answer(&self, task_id: &str, request: Request, _: SendPermit) -> Result<Updates> {
        self.send(request, Some(task_id)).await
    }

    async fn resume(&self, task: Task<'_>) -> Option<Updates> {
        let slot = self.stream_slot()?;
        within(PROMPT_RESPONSE, self.open(self.prepare(Call::Subscribe(task), &self.card.endpoint), Some(slot)))
            .await
            .ok()
    }

    async fn poll(&self, task: Task<'_>) -> Result<Update> {
        let poll = |history_length| self.ask(Call::Get { task, history_length }, &self.card.endpoint);
        match poll(None).await {
            // A history can hold the whole text once for each token.
            Err(failure) if failure.end == JobEnd::ResponseTooLarge => poll(Some(SHORT_HISTORY)).await,
            polled => polled,
        }
    }

    async fn cancel(&self, task: Task<'_>, _: SendPermit) -> Result<Update> {
        self.ask(Call::Cancel(task), &self.card.endpoint).await
    }

    fn shortcomings(&self) -> Vec<Finding> {
        self.card_findings()
    }

    async fn probe(&self) -> Option<Finding> {
        self.address_finding().await
    }
}

async fn parse(json: String, link: &Link, dialect: Dialect) -> Result<Update> {
    link.overhear(&json);
    off_thread_if_large(json.len(), move || wire::read(&json, dialect)).await
}

/// A response that has messages and no task is complete when it ends, which this then says.
fn completed_by_a_message(updates: Updates) -> Updates {
    #[derive(Clone, Copy, PartialEq)]
    enum Seen {
        Nothing,
        OneMessage,
        Messages,
        /// A task says for itself how it ends, and after an error nobody knows.
        TaskOrError,
    }

    let next = async |(mut updates, seen): (Updates, Seen)| {
        let next = match seen {
            Seen::OneMessage => timeout(SECOND_MESSAGE_WITHIN, updates.next()).await.unwrap_or_default(),
            _ => updates.next().await,
        };
        let Some(mut next) = next else {
            let change = Change::Status(Status { state: TaskState::Completed, ..Status::default() });
            let completed = Ok(Update { ids: AgentIds::default(), change });
            let is_complete = matches!(seen, Seen::OneMessage | Seen::Messages);
            return is_complete.then(|| (completed, (stream::empty().boxed(), Seen::TaskOrError)));
        };
        let seen = match &mut next {
            Ok(Update { change: change @ (Change::Message(_) | Change::Echo), ids }) if seen != Seen::TaskOrError => {
                // A message may name a task that nobody can poll.
                ids.task = None;
                match (change, seen) {
                    (Change::Echo, _) => seen,
                    (_, Seen::Nothing) => Seen::OneMessage,
                    _ => Seen::Messages,
                }
            }
            _ => Seen::TaskOrError,
        };
        Some((next, (updates, seen)))
    };
    stream::unfold((updates, Seen::Nothing), next).boxed()
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn read_response(json: &str) -> Result<Update> {
    wire::read(json, Dialect::default())
}
