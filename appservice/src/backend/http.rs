//! HTTP responses as any back end reads them: what their status means, and their JSON under a cap.

use std::{
    borrow::Cow,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future::ready};
use http_body_util::Full;
use regex::bytes::{Captures, Regex, RegexBuilder};
use reqwest::{Body, RequestBuilder, Response, StatusCode, header::CONTENT_TYPE};
use serde_json::Value;
use sotto_common::body::BodyError;
use sse_stream::SseStream;
use tokio::time::timeout;

use super::Result;
use crate::{
    memory::{Allowance, Reservation, SMALL_BYTES, off_thread_if_large},
    model::{failure::Failure, job::JobEnd},
};

/// For a response, or one event of a stream. Above the largest file in base64.
pub const MAX_RESPONSE_BYTES: usize = 32 << 20;

/// What a status other than success means, whatever the body says.
pub fn failure_of(status: StatusCode) -> Option<Failure> {
    let (end, meaning) = match status.as_u16() {
        200..300 => return None,
        300..400 => (JobEnd::AgentRedirected, "the agent's address redirects"),
        401 | 403 | 407 => (JobEnd::CredentialsRefused, "the agent refused Sotto's credentials"),
        404 | 405 | 410 => (JobEnd::WrongAddress, "no agent is at that address"),
        429 => (JobEnd::AgentRateLimited, "the agent's rate limit is spent"),
        400..500 => (JobEnd::AgentRefused, "the agent answered with an error"),
        // A gateway says this whether or not the agent behind it got the request.
        _ => return Some(Failure::lost(format_args!("HTTP {status}"))),
    };
    Some(Failure::new(end, format_args!("{meaning} (HTTP {status})")))
}

pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let late = || Failure::lost(format_args!("none came in {}", humantime::format_duration(limit)));
    timeout(limit, call).await.unwrap_or_else(|_| Err(late()))
}

/// A large body is left in the network's buffers until the `allowance` covers it. It may fall silent for `patience`.
pub async fn read_json(
    mut response: Response,
    limit: usize,
    allowance: Option<&Allowance>,
    patience: Duration,
) -> Result<String> {
    let announced = response.content_length().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    if announced > Some(limit) {
        return Err(Failure::too_large());
    }
    let mut body = Vec::new();
    while let Some(chunk) =
        within(patience, async { response.chunk().await.map_err(|_| Failure::lost(BodyError::CutOff)) }).await?
    {
        let length = body.len() + chunk.len();
        if length > limit {
            return Err(Failure::too_large());
        }
        if let Some(allowance) = allowance.filter(|_| announced.unwrap_or(length) > SMALL_BYTES) {
            allowance.cover(announced).await;
        }
        body.reserve_exact(announced.unwrap_or_default().saturating_sub(body.len()));
        body.extend_from_slice(&chunk);
    }
    Ok(off_thread_if_large(body.len(), || without_lone_surrogates(body)).await)
}

/// Sends `json`. A `reservation` is given back as soon as the body has been written, not when the response comes.
pub fn with_json(request: RequestBuilder, json: &Value, reservation: Option<Reservation>) -> RequestBuilder {
    struct Reserved(Vec<u8>, #[expect(dead_code, reason = "it is only held")] Reservation);

    impl AsRef<[u8]> for Reserved {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    let Some(reservation) = reservation else { return request.json(json) };
    // Wrapped, or reqwest would keep a copy in case of a redirect.
    let body = Body::wrap(Full::new(Bytes::from_owner(Reserved(json.to_string().into_bytes(), reservation))));
    request.header(CONTENT_TYPE, "application/json").body(body)
}

pub fn is_event_stream(response: &Response) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    response.status().is_success()
        && media_type.is_some_and(|kind| kind.to_lowercase().starts_with("text/event-stream"))
}

/// The JSON of each event. The cap is on one event, since a stream may send its whole text again with each token.
pub fn json_events(response: Response, allowance: Allowance) -> impl Stream<Item = Result<String>> {
    let pending_bytes = Arc::new(AtomicUsize::new(0));
    let counted = pending_bytes.clone();
    let chunks = response.bytes_stream().then(move |chunk| {
        let (counted, allowance) = (counted.clone(), allowance.clone());
        Box::pin(async move {
            let chunk = chunk.map_err(|_| BodyError::CutOff)?;
            let pending = counted.fetch_add(chunk.len(), Ordering::Relaxed);
            if pending > SMALL_BYTES {
                allowance.cover(None).await;
            }
            if pending <= MAX_RESPONSE_BYTES { Ok(chunk) } else { Err(BodyError::TooLarge(MAX_RESPONSE_BYTES)) }
        })
    });
    SseStream::from_bytes_stream(chunks).filter_map(move |event| {
        ready(match (event, pending_bytes.swap(0, Ordering::Relaxed)) {
            (Ok(event), _) => event
                .data
                .filter(|data| !matches!(data.trim(), "" | "[DONE]"))
                .map(|data| Ok(without_lone_surrogates(data.into_bytes()))),
            (Err(_), pending) if pending > MAX_RESPONSE_BYTES => Some(Err(Failure::too_large())),
            (Err(sse_stream::Error::Body(_)), _) => Some(Err(Failure::lost("the stream broke"))),
            (Err(_), _) => Some(Err(Failure::unreadable())),
        })
    })
}

/// JavaScript writes half of a surrogate pair where a string was cut, and serde_json refuses the whole text for it.
fn without_lone_surrogates(mut json: Vec<u8>) -> String {
    static ESCAPES: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let pattern = r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\ud[89a-f][0-9a-f]{2}";
        RegexBuilder::new(pattern).unicode(false).case_insensitive(true).build().ok()
    });
    const REPLACEMENT: &[u8] = br"\ufffd";
    let repair =
        |escape: &Captures| if escape[0].len() == REPLACEMENT.len() { REPLACEMENT } else { &escape[0] }.to_vec();
    if let Some(Cow::Owned(repaired)) = ESCAPES.as_ref().map(|escapes| escapes.replace_all(&json, repair)) {
        json = repaired;
    }
    String::from_utf8(json).unwrap_or_else(|invalid| String::from_utf8_lossy(invalid.as_bytes()).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn events(chunks: Vec<String>) -> Vec<std::result::Result<usize, JobEnd>> {
        let body = reqwest::Body::wrap_stream(futures_util::stream::iter(chunks.into_iter().map(std::io::Result::Ok)));
        json_events(::http::Response::new(body).into(), Allowance::unshared("@a:x".parse().unwrap()))
            .map(|event| event.map(|json| json.len()).map_err(|failure| failure.end))
            .collect()
            .await
    }

    #[test]
    fn a_lone_surrogate_costs_one_character() {
        let read = |json: &str| serde_json::from_str::<String>(&without_lone_surrogates(json.into())).unwrap();
        assert_eq!(read(r#""a\ud83d b\uDE00 \ud83d\ud83d\ude00 \\ud83d""#), "a\u{fffd} b\u{fffd} \u{fffd}😀 \\ud83d");
    }

    #[tokio::test]
    async fn lines_that_are_not_data_are_ignored() {
        let stream = ": ping\n\nhello\nx-trace: 1\nevent: a\nevent: b\nretry: soon\ndata: {}\n\ndata: [DONE]\n\n";
        assert_eq!(events(vec![stream.into()]).await, [Ok(2)]);
    }

    #[tokio::test]
    async fn the_cap_is_on_an_event_and_not_on_the_stream() {
        let megabyte = "a".repeat(1 << 20);
        assert_eq!(events(vec![format!("data: {megabyte}\n\n"); 40]).await, [Ok(1 << 20); 40]);
        assert_eq!(events(vec![format!("data: {megabyte}\n"); 40]).await, [Err(JobEnd::ResponseTooLarge)]);
    }
}
