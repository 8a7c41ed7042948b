//! An HTTP proxy that records every request, and shows the faults that a real server cannot be made to.

use std::{
    future::pending,
    sync::{Arc, LazyLock, Mutex, OnceLock},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Request, State},
    http::{HeaderMap, Method, StatusCode, header},
    response::{IntoResponse, Redirect, Response},
    serve::ListenerExt,
};
use bytes::Bytes;
use serde_json::Value;
use tokio::{net::TcpListener, runtime::Runtime, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{http, process::free_port, until};

#[derive(Clone)]
pub enum Fault {
    /// Answer this, and do not pass the request on.
    Answer(u16, String),
    Redirect(String),
    /// Answer `{}` as this server.
    Software(&'static str),
    /// Pass the request on only once the rule is lifted.
    Hold,
    /// Pass the request on, and answer 502 whatever came back.
    LoseResponse,
    /// Neither pass the request on nor answer it.
    Stall,
    /// Pass the request on, and never answer it.
    Mute,
    Delay(Duration),
    /// Pass the request on now, and again after this long.
    Repeat(Duration),
    /// Acknowledge the request now, and pass it on after this long.
    Late(Duration),
    /// Pass the request on, and change its JSON response.
    Rewrite(fn(&mut Value)),
    /// Whichever fault the function picks, if any. It may change the request too.
    Pick(Arc<Picker>),
}

pub type Picker = dyn Fn(&mut Seen) -> Option<Fault> + Send + Sync;

impl Fault {
    /// Acknowledge the request, and drop it.
    pub fn swallow() -> Self {
        Self::Answer(200, r#"{"event_id": "$swallowed"}"#.into())
    }

    pub fn slow_down(wait: Duration) -> Self {
        Self::Answer(429, format!(r#"{{"errcode": "M_LIMIT_EXCEEDED", "retry_after_ms": {}}}"#, wait.as_millis()))
    }

    pub fn outage() -> Self {
        Self::Answer(503, "down".into())
    }
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: Method,
    pub uri: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// Of the response from upstream, if the request was passed on in its turn.
    pub status: Arc<OnceLock<StatusCode>>,
}

impl Seen {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Whether each word of `pattern` is in the method, the address or the body.
    fn matches(&self, pattern: &str) -> bool {
        let whole = format!("{} {} {}", self.method, self.uri, String::from_utf8_lossy(&self.body));
        pattern.split_whitespace().all(|word| whole.contains(word))
    }
}

struct Active {
    pattern: String,
    fault: Fault,
    lifted: CancellationToken,
    caught: Mutex<Vec<Seen>>,
}

/// A fault, which lasts until this is dropped.
#[must_use]
pub struct Rule(Arc<Active>);

impl Rule {
    /// Waits for the rule to catch a request, and returns all that it has caught.
    pub async fn caught(&self) -> Vec<Seen> {
        let caught = async || Some(self.0.caught.lock().unwrap().clone()).filter(|caught| !caught.is_empty());
        until(&format!("a request like {:?}", self.0.pattern), caught).await
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        self.0.lifted.cancel();
    }
}

struct Shared {
    upstream: Mutex<String>,
    http: reqwest::Client,
    rules: Mutex<Vec<Arc<Active>>>,
    seen: Mutex<Vec<Seen>>,
}

pub struct Proxy {
    pub url: String,
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(upstream: &str) -> Self {
        Self::on_port(free_port(), upstream).await
    }

    pub async fn on_port(port: u16, upstream: &str) -> Self {
        // Its own, so that a test may block on a command that talks through the proxy.
        static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        let listener = RUNTIME.spawn(TcpListener::bind(("127.0.0.1", port))).await.unwrap().unwrap();
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let (rules, seen) = Default::default();
        let shared = Arc::new(Shared { upstream: Mutex::new(upstream.into()), http: http(), rules, seen });
        let router = Router::new().fallback(relay).with_state(shared.clone());
        let server = RUNTIME.spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url: format!("http://127.0.0.1:{port}"), shared, _server: AbortOnDropHandle::new(server) }
    }

    pub fn upstream(&self) -> String {
        self.shared.upstream.lock().unwrap().clone()
    }

    /// Sends later requests elsewhere, as a load balancer would.
    pub fn switch_to(&self, upstream: &str) {
        *self.shared.upstream.lock().unwrap() = upstream.into();
    }

    pub fn inject(&self, pattern: &str, fault: Fault) -> Rule {
        let (lifted, caught) = Default::default();
        let active = Arc::new(Active { pattern: pattern.into(), fault, lifted, caught });
        self.shared.rules.lock().unwrap().push(active.clone());
        Rule(active)
    }

    /// The requests so far that match `pattern`.
    pub fn seen(&self, pattern: &str) -> Vec<Seen> {
        self.shared.seen.lock().unwrap().iter().filter(|seen| seen.matches(pattern)).cloned().collect()
    }

    pub async fn sees(&self, pattern: &str) -> Seen {
        until(&format!("a request like {pattern:?}"), async || self.seen(pattern).pop()).await
    }

    pub fn forget(&self) {
        self.shared.seen.lock().unwrap().clear();
    }

    /// Passes on requests that a rule kept back.
    pub async fn deliver(&self, requests: &[Seen]) {
        for request in requests {
            assert!(self.shared.forward(request).await.status().is_success());
        }
    }
}

impl Shared {
    async fn forward(&self, seen: &Seen) -> Response {
        let request = self.http.request(seen.method.clone(), format!("{}{}", self.upstream.lock().unwrap(), seen.uri));
        match request.headers(seen.headers.clone()).body(seen.body.clone()).send().await {
            Ok(response) => {
                let _ = seen.status.set(response.status());
                axum::http::Response::from(response).map(Body::new)
            }
            Err(_) => StatusCode::BAD_GATEWAY.into_response(),
        }
    }
}

async fn relay(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.remove(header::TRANSFER_ENCODING);
    let Ok(body) = to_bytes(body, usize::MAX).await else { return StatusCode::BAD_REQUEST.into_response() };
    let mut seen =
        Seen { method: head.method, uri: head.uri.to_string(), headers: head.headers, body, status: Arc::default() };
    shared.seen.lock().unwrap().push(seen.clone());
    let applies = |rule: &&Arc<Active>| !rule.lifted.is_cancelled() && seen.matches(&rule.pattern);
    let Some(rule) = shared.rules.lock().unwrap().iter().find(applies).cloned() else {
        return shared.forward(&seen).await;
    };
    let fault = match &rule.fault {
        Fault::Pick(pick) => pick(&mut seen),
        fault => Some(fault.clone()),
    };
    if let Some(Fault::LoseResponse | Fault::Mute) = fault {
        shared.forward(&seen).await;
    }
    rule.caught.lock().unwrap().push(seen.clone());
    if let Some(Fault::Repeat(after) | Fault::Late(after)) = fault {
        let is_late = matches!(fault, Some(Fault::Late(_)));
        let (shared, seen) = (shared.clone(), Seen { status: Arc::default(), ..seen.clone() });
        tokio::spawn(async move {
            sleep(after).await;
            while shared.forward(&seen).await.status().is_server_error() && is_late {
                sleep(Duration::from_millis(500)).await;
            }
        });
    }
    match fault {
        Some(Fault::Answer(status, body)) => return (StatusCode::from_u16(status).unwrap(), body).into_response(),
        Some(Fault::Software(name)) => return ([(header::SERVER, name)], "{}").into_response(),
        Some(Fault::Late(_)) => return "{}".into_response(),
        Some(Fault::Redirect(url)) => return Redirect::temporary(&url).into_response(),
        Some(Fault::Rewrite(change)) => {
            let (head, body) = shared.forward(&seen).await.into_parts();
            let mut json = serde_json::from_slice(&to_bytes(body, usize::MAX).await.unwrap()).unwrap_or_default();
            change(&mut json);
            return (head.status, json.to_string()).into_response();
        }
        Some(Fault::LoseResponse) => return StatusCode::BAD_GATEWAY.into_response(),
        Some(Fault::Stall | Fault::Mute) => pending().await,
        Some(Fault::Hold) => rule.lifted.cancelled().await,
        Some(Fault::Delay(delay)) => sleep(delay).await,
        Some(Fault::Repeat(_) | Fault::Pick(_)) | None => {}
    }
    shared.forward(&seen).await
}
