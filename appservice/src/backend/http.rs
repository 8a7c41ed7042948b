//! HTTP responses as any back end reads them: what their status means, and their JSON under a cap.

use std::{
    borrow::Cow,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::{Stream, StreamExt, future::ready};
use regex::bytes::{Captures, Regex, RegexBuilder};
use reqwest::{Response, StatusCode, header::CONTENT_TYPE};
use sotto_common::body::{self, BodyError};
use sse_stream::SseStream;
use tokio::time::timeout;

use super::Result;
use crate::model::{failure::Failure, job::JobEnd};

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

pub async fn read_json(response: Response, limit: usize) -> Result<String> {
    match body::read_capped(response, limit).await {
        Ok(body) => Ok(without_lone_surrogates(&body)),
        Err(BodyError::TooLarge(_)) => Err(Failure::too_large()),
        Err(error @ BodyError::CutOff) => Err(Failure::lost(error)),
    }
}

pub fn is_event_stream(response: &Response) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    response.status().is_success()
        && media_type.is_some_and(|kind| kind.to_lowercase().starts_with("text/event-stream"))
}

/// The JSON of each event. The cap is on one event, since a stream may send its whole text again with each token.
pub fn json_events(response: Response) -> impl Stream<Item = Result<String>> {
    let pending_bytes = Arc::new(AtomicUsize::new(0));
    let counted = pending_bytes.clone();
    let chunks = response.bytes_stream().map(move |chunk| match chunk {
        Ok(chunk) if counted.fetch_add(chunk.len(), Ordering::Relaxed) <= MAX_RESPONSE_BYTES => Ok(chunk),
        Ok(_) => Err(BodyError::TooLarge(MAX_RESPONSE_BYTES)),
        Err(_) => Err(BodyError::CutOff),
    });
    SseStream::from_bytes_stream(chunks).filter_map(move |event| {
        ready(match (event, pending_bytes.swap(0, Ordering::Relaxed)) {
            (Ok(event), _) => event
                .data
                .filter(|data| !matches!(data.trim(), "" | "[DONE]"))
                .map(|data| Ok(without_lone_surrogates(data.as_bytes()))),
            (Err(_), pending) if pending > MAX_RESPONSE_BYTES => Some(Err(Failure::too_large())),
            (Err(sse_stream::Error::Body(_)), _) => Some(Err(Failure::lost("the stream broke"))),
            (Err(_), _) => Some(Err(Failure::unreadable())),
        })
    })
}

/// JavaScript writes half of a surrogate pair where a string was cut, and serde_json refuses the whole text for it.
fn without_lone_surrogates(json: &[u8]) -> String {
    static ESCAPES: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let pattern = r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\ud[89a-f][0-9a-f]{2}";
        RegexBuilder::new(pattern).unicode(false).case_insensitive(true).build().ok()
    });
    const REPLACEMENT: &[u8] = br"\ufffd";
    let repair =
        |escape: &Captures| if escape[0].len() == REPLACEMENT.len() { REPLACEMENT } else { &escape[0] }.to_vec();
    let json = ESCAPES.as_ref().map_or(Cow::Borrowed(json), |escapes| escapes.replace_all(json, repair));
    String::from_utf8_lossy(&json).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn events(chunks: Vec<String>) -> Vec<std::result::Result<usize, JobEnd>> {
        let body = reqwest::Body::wrap_stream(futures_util::stream::iter(chunks.into_iter().map(std::io::Result::Ok)));
        json_events(::http::Response::new(body).into())
            .map(|event| event.map(|json| json.len()).map_err(|failure| failure.end))
            .collect()
            .await
    }

    #[test]
    fn a_lone_surrogate_costs_one_character() {
        let read = |json: &str| serde_json::from_str::<String>(&without_lone_surrogates(json.as_bytes())).unwrap();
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
