//! Agent cards. A card says how to talk to an agent, but never where: the operator says that.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use reqwest::Client;
use serde::Deserialize;
use sotto_common::body::{self, BodyError};
use tokio::time::Instant;
use url::Url;

use crate::model::{UserId, agent::Agent};

const MAX_CARD_BYTES: usize = 1 << 20;
const MAX_VERSION_CHARS: usize = 128;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const FRESH_FOR: Duration = Duration::from_mins(5);

#[derive(Debug, thiserror::Error)]
pub enum CardError {
    #[error("cannot fetch the agent's card: {0}")]
    Unreachable(String),
    #[error("the agent's card is unusable: {0}")]
    Unusable(&'static str),
}

#[derive(Debug)]
pub struct Card {
    pub version: String,
    pub endpoint: Url,
    pub tenant: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Wire {
    version: String,
    supported_interfaces: Vec<Interface>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Interface {
    url: String,
    protocol_binding: String,
    protocol_version: String,
    tenant: Option<String>,
}

impl Card {
    fn read(json: &[u8], configured: &Url) -> Result<Self, CardError> {
        let wire: Wire = serde_json::from_slice(json).map_err(|_| CardError::Unusable("it is not a card in JSON"))?;
        let is_spoken = |i: &Interface| i.protocol_binding == "JSONRPC" && i.protocol_version.starts_with('1');
        let interface = wire.supported_interfaces.into_iter().find(is_spoken);
        let interface = interface.ok_or(CardError::Unusable("it offers no A2A 1.0 interface over JSON-RPC"))?;
        // Only a bare origin is completed by the card, and only with a path at that same origin.
        let is_bare = configured.path() == "/" && configured.query().is_none();
        let mut endpoint = configured.clone();
        if let Some(own) = Url::parse(&interface.url).ok().filter(|url| is_bare && url.origin() == configured.origin())
        {
            endpoint.set_path(own.path());
        }
        let version = wire.version.chars().filter(|c| !c.is_control()).take(MAX_VERSION_CHARS).collect();
        Ok(Self { version, endpoint, tenant: interface.tenant.filter(|tenant| !tenant.is_empty()) })
    }
}

struct Cached {
    target: String,
    fetched_at: Instant,
    card: Arc<Card>,
}

/// One card for each configured agent.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<UserId, Cached>>);

impl Cache {
    pub async fn get(&self, http: &Client, agent: &Agent) -> Result<Arc<Card>, CardError> {
        let (cards, target) = (|| self.0.lock().unwrap_or_else(PoisonError::into_inner), agent.fingerprint());
        if let Some(cached) = cards().get(&agent.ghost)
            && cached.target == target
            && cached.fetched_at.elapsed() < FRESH_FOR
        {
            return Ok(cached.card.clone());
        }
        let card = Arc::new(fetch(http, agent).await?);
        cards().insert(agent.ghost.clone(), Cached { target, fetched_at: Instant::now(), card: card.clone() });
        Ok(card)
    }
}

async fn fetch(http: &Client, agent: &Agent) -> Result<Card, CardError> {
    let mut unusable = CardError::Unusable("none was found; give its address with `card` (`--card`)");
    for url in places(agent) {
        let response = http.get(url).timeout(FETCH_TIMEOUT).send().await;
        let response = response.map_err(|error| CardError::Unreachable(body::describe(error)))?;
        match response.status().as_u16() {
            200..300 => {}
            401 | 403 => return Err(CardError::Unusable("the agent refused to show it")),
            status @ (429 | 500..) => return Err(CardError::Unreachable(format!("HTTP {status}"))),
            _ => continue,
        }
        unusable = match body::read_capped(response, MAX_CARD_BYTES).await.map(|json| Card::read(&json, &agent.url)) {
            Ok(Ok(card)) => return Ok(card),
            Ok(Err(error)) => error,
            Err(BodyError::TooLarge(_)) => CardError::Unusable("it is over 1 MiB"),
            Err(error @ BodyError::CutOff) => return Err(CardError::Unreachable(error.to_string())),
        };
    }
    Err(unusable)
}

/// Agents keep the card under their path or at their origin, by its present name or its former one.
fn places(agent: &Agent) -> Vec<Url> {
    if let Some(configured) = &agent.card_url {
        return vec![configured.clone()];
    }
    let mut folders = vec![agent.url.path().trim_end_matches('/'), ""];
    folders.dedup();
    let paths = folders
        .into_iter()
        .flat_map(|at| ["agent-card.json", "agent.json"].map(|name| format!("{at}/.well-known/{name}")));
    let at_path = |path: String| {
        let mut url = agent.url.clone();
        url.set_path(&path);
        url
    };
    paths.map(at_path).collect()
}
