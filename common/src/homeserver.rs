//! Requests to the homeserver under the appservice's token.

use std::time::Duration;

use bytes::Bytes;
use reqwest::{
    Client, Method, RequestBuilder, Response, StatusCode,
    header::{AUTHORIZATION, HeaderValue, LOCATION, RETRY_AFTER},
    redirect::Policy,
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

use crate::body::{self, BodyError};

/// Above the member list of a room of 50,000.
const MAX_RESPONSE_BYTES: usize = 64 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

/// A failed request. It never quotes a body.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No response came.
    #[error("cannot reach the homeserver: {0}")]
    Unreachable(String),
    /// The response was an error.
    #[error("the homeserver answered {status} {errcode}")]
    Status {
        /// The HTTP status.
        status: StatusCode,
        /// The Matrix error code, or nothing if the error came from a proxy.
        errcode: String,
        /// How long the homeserver asked to be left alone.
        retry_after: Option<Duration>,
    },
    /// The response was not read whole.
    #[error("from the homeserver, {0}")]
    Body(#[from] BodyError),
    /// The response was not what the API promises.
    #[error("the homeserver's response has an unexpected form")]
    Malformed,
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        Self::Unreachable(body::describe(error))
    }
}

impl Error {
    /// Whether the homeserver itself answered with this Matrix error code.
    pub fn is(&self, code: &str) -> bool {
        matches!(self, Self::Status { errcode, .. } if errcode == code)
    }

    /// Whether the homeserver refused this very request, so that repeating it cannot help.
    pub fn is_final(&self) -> bool {
        ["M_FORBIDDEN", "M_NOT_FOUND", "M_TOO_LARGE", "M_BAD_JSON", "M_INVALID_PARAM"].iter().any(|code| self.is(code))
            || matches!(self, Self::Status { status, errcode, .. } if *status == 413 || errcode == "M_UNKNOWN" && status.is_client_error())
    }

    /// Whether the homeserver itself turned the request down, for another reason than its load or Sotto's credentials.
    pub fn is_refusal(&self) -> bool {
        let Self::Status { status, errcode, .. } = self else { return false };
        status.is_client_error()
            && !matches!(status.as_u16(), 401 | 408 | 429)
            && !matches!(&**errcode, "" | "M_UNKNOWN_DEVICE")
    }

    /// How long the homeserver asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Status { retry_after, .. } => *retry_after,
            _ => None,
        }
    }
}

/// A connection pool to the homeserver.
#[derive(Clone)]
pub struct Transport {
    http: Client,
    base: Url,
    authorization: HeaderValue,
}

impl Transport {
    /// Nothing connects until the first request.
    pub fn new(base: Url, as_token: &SecretString) -> anyhow::Result<Self> {
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", as_token.expose_secret()))?;
        authorization.set_sensitive(true);
        Ok(Self { http: client_for(&base).build()?, base, authorization })
    }

    /// Starts a request to `/_matrix/<api>/<path>`. Each segment of `path` is escaped.
    pub fn request(&self, method: Method, api: &str, path: &[&str]) -> RequestBuilder {
        self.anonymous(method, api, path).header(AUTHORIZATION, self.authorization.clone())
    }

    /// The same, without the token.
    pub fn anonymous(&self, method: Method, api: &str, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("_matrix").extend(api.split('/')).extend(path);
        }
        self.http.request(method, url)
    }
}

fn client_for(url: &Url) -> reqwest::ClientBuilder {
    let client = http_client().timeout(REQUEST_TIMEOUT);
    // The system's certificates cost memory and need not exist.
    if url.scheme() == "http" { client.tls_certs_only([]) } else { client }
}

/// An HTTP client that talks only to the address it is given: no redirects and no ambient proxy.
pub fn http_client() -> reqwest::ClientBuilder {
    Client::builder()
        .user_agent(concat!("sotto/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .redirect(Policy::none())
        .no_proxy()
}

/// Sends a request and parses its JSON response.
pub async fn json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Error> {
    serde_json::from_slice(&bytes(request).await?).map_err(|_| Error::Malformed)
}

/// Sends a request and reads its response.
pub async fn bytes(request: RequestBuilder) -> Result<Bytes, Error> {
    Ok(body::read_capped(send(request).await?, MAX_RESPONSE_BYTES).await?)
}

/// Turns the homeserver's own `M_NOT_FOUND`, and no other 404, into `None`.
pub fn found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is("M_NOT_FOUND") => Ok(None),
        other => other.map(Some),
    }
}

/// Sends a request and returns its successful response, unread.
pub async fn send(request: RequestBuilder) -> Result<Response, Error> {
    successful(request.send().await?).await
}

/// The same, for media, which may be kept on another host. That host gets a new request, without the token.
pub async fn send_following_one_redirect(request: RequestBuilder) -> Result<Response, Error> {
    let response = request.send().await?;
    let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
    let Some(target) = location.and_then(|location| response.url().join(location.to_str().ok()?).ok()) else {
        return successful(response).await;
    };
    let client = client_for(&target).https_only(response.url().scheme() == "https").build()?;
    send(client.get(target)).await
}

async fn successful(response: Response) -> Result<Response, Error> {
    #[derive(Default, Deserialize)]
    struct Refusal {
        errcode: String,
        retry_after_ms: Option<u64>,
    }

    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let body = body::read_capped(response, 64 << 10).await?;
    let Refusal { errcode, retry_after_ms } = serde_json::from_slice(&body).unwrap_or_default();
    let asked = retry_after_ms.map(Duration::from_millis).or(seconds.map(Duration::from_secs));
    Err(Error::Status { status, errcode, retry_after: asked.map(|wait| wait.min(LONGEST_RETRY_AFTER)) })
}
