//! The Matrix appservice API. An error here stalls every room, so very little is one.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    extract::{Path, Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json, value::RawValue};
use sha2::{Digest, Sha256};
use sotto_common::{fail_point, trace};
use subtle::ConstantTimeEq;
use tokio::time::{Instant, timeout};

use super::{Push, Recorder};
use crate::{
    clock,
    homeserver::Homeserver,
    ledger::Durable,
    memory::off_thread_if_large,
    model::{
        digest,
        event::{self, Event},
    },
    readiness::Readiness,
    telemetry::Metrics,
};

const MAX_TRANSACTION_BYTES: usize = 32 << 20;
const MAX_TRANSACTION_ID_BYTES: usize = 255;
/// As long as the homeserver waits for the response.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Api {
    pub recorder: Recorder,
    pub homeserver: Homeserver,
    pub hs_token: SecretString,
    pub readiness: Arc<Readiness>,
    pub metrics: Arc<Metrics>,
}

/// It can be made only once the push is on the disk.
struct Acknowledgement(Durable);

impl IntoResponse for Acknowledgement {
    fn into_response(self) -> Response {
        Json(json!({})).into_response()
    }
}

pub fn router(api: Api) -> Router {
    let api = Arc::new(api);
    Router::new()
        .route("/_matrix/app/v1/transactions/{id}", put(transaction))
        .route("/_matrix/app/v1/ping", post(async || Json(json!({}))))
        .route("/_matrix/app/v1/users/{user}", get(user))
        .route_layer(middleware::from_fn_with_state(api.clone(), authenticate))
        .fallback(async || Refusal::UnknownEndpoint)
        .with_state(api)
}

enum Refusal {
    NoToken,
    WrongToken,
    TooLarge,
    NotATransaction,
    NoSuchUser,
    UnknownEndpoint,
    Unavailable,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, errcode, error) = match self {
            Self::NoToken => (StatusCode::UNAUTHORIZED, "M_MISSING_TOKEN", "send hs_token as a bearer token"),
            Self::WrongToken => (StatusCode::FORBIDDEN, "M_FORBIDDEN", "that is not this appservice's hs_token"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "M_TOO_LARGE", "the body was cut off or is over 32 MiB"),
            Self::NotATransaction => (StatusCode::BAD_REQUEST, "M_BAD_JSON", "the body is not a transaction"),
            Self::NoSuchUser => (StatusCode::NOT_FOUND, "M_NOT_FOUND", "no agent has that name"),
            Self::UnknownEndpoint => (StatusCode::NOT_FOUND, "M_UNRECOGNIZED", "no such endpoint"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "M_UNKNOWN", "nothing was recorded; try again"),
        };
        (status, Json(json!({ "errcode": errcode, "error": error }))).into_response()
    }
}

async fn authenticate(State(api): State<Arc<Api>>, request: Request, next: Next) -> Result<Response, Refusal> {
    let header = request.headers().get(AUTHORIZATION).ok_or(Refusal::NoToken)?;
    let token = header.as_bytes().strip_prefix(b"Bearer ").ok_or(Refusal::NoToken)?;
    // Hashed first, so that not even the length shows in the timing.
    if Sha256::digest(token).ct_eq(&Sha256::digest(api.hs_token.expose_secret())).into() {
        return Ok(next.run(request).await);
    }
    tracing::warn!("refused a wrong hs_token; if it was the homeserver's, give it the current registration.yaml");
    Err(Refusal::WrongToken)
}

/// `None` if it is malformed. Boxed, so that millions of those take little memory.
struct Pushed(Option<Box<Event>>);

impl<'de> Deserialize<'de> for Pushed {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        <&RawValue>::deserialize(json).map(|json| Self(Event::parse(json.get()).map(Box::new)))
    }
}

/// Also returns how many of its events are malformed.
fn read(id: String, body: &[u8]) -> Result<(Push, usize), Refusal> {
    #[derive(Deserialize)]
    struct Wire {
        events: Vec<Pushed>,
    }

    let wire: Wire = serde_json::from_slice(body).map_err(|_| Refusal::NotATransaction)?;
    let malformed = wire.events.iter().filter(|Pushed(event)| event.is_none()).count();
    let events = wire.events.into_iter().filter_map(|Pushed(event)| Some(*event?)).collect();
    let is_storable = id.len() <= MAX_TRANSACTION_ID_BYTES && !id.contains(char::is_control);
    let id = if is_storable { id } else { digest(&[&id]) };
    Ok((Push { id, body_sha256: hex::encode(Sha256::digest(body)), events }, malformed))
}

async fn transaction(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    body: Body,
) -> Result<Acknowledgement, Refusal> {
    let began = clock::now();
    let body = timeout(BODY_TIMEOUT, to_bytes(body, MAX_TRANSACTION_BYTES)).await;
    let body = body.ok().and_then(Result::ok).ok_or(Refusal::TooLarge)?;
    let (push, malformed) = off_thread_if_large(body.len(), move || read(id, &body)).await?;
    let well_formed = push.events.len();

    // In its own task: a homeserver that hangs up must not part a commit from its wakes.
    let record = tokio::spawn(async move {
        let recorded = api.recorder.record_push(&push, clock::now()).await;
        let durable =
            recorded.inspect_err(|error| tracing::error!("a transaction was not acknowledged: {error}")).ok()?;
        fail_point("ledger_committed_pre_ack").await;
        if malformed > 0 {
            tracing::warn!(malformed, "skipped malformed events");
        }
        api.metrics.count_pushed(well_formed, malformed);
        api.readiness.pushed.send_replace(Some(Instant::now()));
        let messages = push
            .events
            .iter()
            .filter(|event| matches!(event.body, event::Body::Message(_) | event::Body::Encrypted(_)));
        let by_people = messages.filter(|event| !api.recorder.rules.namespace.contains(&event.sender));
        trace::roots("push", began.into(), by_people.map(|event| &*event.id));
        Some(Acknowledgement(durable))
    });
    record.await.ok().flatten().ok_or(Refusal::Unavailable)
}

async fn user(State(api): State<Arc<Api>>, Path(user): Path<String>) -> Result<Json<Value>, Refusal> {
    let agent = user.parse().ok().and_then(|user| api.recorder.rules.agent(&user)).ok_or(Refusal::NoSuchUser)?;
    api.homeserver.register(&agent.ghost).await.map_err(|_| Refusal::Unavailable)?;
    Ok(Json(json!({})))
}
