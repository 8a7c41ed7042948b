//! Agent cards. A card says how to talk to an agent, but never where: the operator says that.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use reqwest::{Client, Method};
use serde::Deserialize;
use sotto_common::body::{self, BodyError};
use tokio::time::Instant;
use url::Url;

use super::{dialect::Dialect, link::Link, signature};
use crate::model::{UserId, agent::Agent};

const MAX_CARD_BYTES: usize = 1 << 20;
const MAX_ICON_BYTES: usize = 1 << 20;
const MAX_LABEL_CHARS: usize = 128;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const FRESH_FOR: Duration = Duration::from_mins(5);
/// How long an agent whose card has stopped verifying can still be called.
const PINNED_FRESH_FOR: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum CardError {
    #[error("cannot fetch the agent's card: {0}")]
    Unreachable(String),
    #[error("the agent's card is unusable: {0}")]
    Unusable(&'static str),
    #[error("the agent is quarantined, because its card does not verify: {0}")]
    Unverified(&'static str),
    #[error("the agent's credentials are unusable: {0:#}")]
    Credentials(anyhow::Error),
}

pub struct Card {
    pub name: String,
    pub version: String,
    pub(super) dialect: Dialect,
    pub(super) streams: bool,
    pub(super) endpoint: Url,
    pub(super) tenant: Option<String>,
    pub(super) link: Arc<Link>,
    icon: Option<Url>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Wire {
    name: String,
    version: String,
    icon_url: Option<String>,
    capabilities: Option<Capabilities>,
    supported_interfaces: Option<Vec<Interface>>,
    // Version 0.3 names its main interface at the top.
    url: Option<String>,
    preferred_transport: Option<String>,
    additional_interfaces: Option<Vec<Interface>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Capabilities {
    streaming: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Interface {
    url: String,
    #[serde(alias = "transport")]
    protocol_binding: String,
    protocol_version: Option<String>,
    tenant: Option<String>,
}

impl Interface {
    fn dialect(&self, unstated_version: &str) -> Option<Dialect> {
        let is_rest = match self.protocol_binding.to_uppercase().as_str() {
            "JSONRPC" => false,
            "HTTP+JSON" => true,
            _ => return None,
        };
        match self.protocol_version.as_deref().unwrap_or(unstated_version).split('.').next()? {
            major @ ("0" | "1") => Some(Dialect { is_legacy: major == "0", is_rest }),
            _ => None,
        }
    }
}

impl Card {
    fn read(json: &[u8], configured: &Url, link: &Arc<Link>) -> Result<Self, CardError> {
        let wire: Wire = serde_json::from_slice(json).map_err(|_| CardError::Unusable("it is not a card in JSON"))?;
        let protocol_binding = wire.preferred_transport.unwrap_or("JSONRPC".into());
        let main = wire.url.map(|url| Interface { url, protocol_binding, ..Default::default() });
        let current =
            wire.supported_interfaces.into_iter().flatten().map(|interface| (interface.dialect("1.0"), interface));
        let legacy = main.into_iter().chain(wire.additional_interfaces.into_iter().flatten());
        let offered = current.chain(legacy.map(|interface| (interface.dialect("0.3"), interface)));
        let spoken = offered
            .filter_map(|(dialect, interface)| Some((dialect?, Url::parse(&interface.url).ok(), interface.tenant)));
        // The one at the configured path if there is one, and otherwise the agent's first choice.
        let is_elsewhere = |url: &Url| url.path().trim_end_matches('/') != configured.path().trim_end_matches('/');
        let chosen = spoken.min_by_key(|(_, url, _)| url.as_ref().is_none_or(is_elsewhere));
        let (dialect, advertised, tenant) =
            chosen.ok_or(CardError::Unusable("it offers neither A2A 1.0 nor 0.3, over JSON-RPC or HTTP+JSON"))?;

        // Only a bare origin is completed by the card, and only with a path at that same origin.
        let mut endpoint = configured.clone();
        if let Some(own) = advertised.filter(|url| configured.path() == "/" && link.is_own(url)) {
            endpoint.set_path(own.path());
        }
        let label = |text: &str| text.chars().filter(|c| !c.is_control()).take(MAX_LABEL_CHARS).collect();
        Ok(Self {
            name: label(wire.name.trim()),
            version: label(&wire.version),
            streams: wire.capabilities.and_then(|capabilities| capabilities.streaming).unwrap_or_default(),
            tenant: tenant.filter(|tenant| !tenant.is_empty()),
            // A card must not be able to point Sotto at other hosts.
            icon: wire.icon_url.and_then(|icon| configured.join(&icon).ok()).filter(|icon| link.is_own(icon)),
            link: link.clone(),
            dialect,
            endpoint,
        })
    }

    pub async fn icon(&self) -> Option<Vec<u8>> {
        let response = self.link.request(Method::GET, self.icon.clone()?).timeout(FETCH_TIMEOUT).send().await.ok()?;
        body::read_capped(response.error_for_status().ok()?, MAX_ICON_BYTES).await.ok().map(Into::into)
    }
}

struct Cached {
    /// A reload makes a new one, which may have other credentials.
    agent: Arc<Agent>,
    fetched_at: Instant,
    card: Arc<Card>,
}

/// One card for each configured agent.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<UserId, Cached>>);

impl Cache {
    pub async fn get(&self, http: &Client, agent: &Arc<Agent>) -> Result<Arc<Card>, CardError> {
        let cards = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cached) = cards().get(&agent.ghost)
            && Arc::ptr_eq(&cached.agent, agent)
            && cached.fetched_at.elapsed() < if agent.card_keys.is_some() { PINNED_FRESH_FOR } else { FRESH_FOR }
        {
            return Ok(cached.card.clone());
        }
        let card = Arc::new(fetch(http, agent).await?);
        // Those of agents that have been removed or reloaded.
        cards().retain(|_, cached| Arc::strong_count(&cached.agent) > 1);
        cards().insert(
            agent.ghost.clone(),
            Cached { agent: agent.clone(), fetched_at: Instant::now(), card: card.clone() },
        );
        Ok(card)
    }
}

async fn fetch(http: &Client, agent: &Agent) -> Result<Card, CardError> {
    let link = Arc::new(Link::new(http, &agent.url, &agent.credentials).map_err(CardError::Credentials)?);
    let read = |json: Bytes| match &agent.card_keys {
        Some(keys) => {
            let signed = signature::verify(&json, keys)?;
            Card::read(signed.to_string().as_bytes(), &agent.url, &link)
        }
        None => Card::read(&json, &agent.url, &link),
    };
    let mut unusable = CardError::Unusable("none was found; give its address with `card` (`--card`)");
    for url in places(agent) {
        let response = link.request(Method::GET, url).timeout(FETCH_TIMEOUT).send().await;
        let response = response.map_err(|error| CardError::Unreachable(body::describe(error)))?;
        match response.status().as_u16() {
            200..300 => {}
            401 | 403 => return Err(CardError::Unusable("the agent refused to show it")),
            status @ (429 | 500..) => return Err(CardError::Unreachable(format!("HTTP {status}"))),
            _ => continue,
        }
        unusable = match body::read_capped(response, MAX_CARD_BYTES).await.map(read) {
            Ok(Ok(card)) => return Ok(card),
            Ok(Err(error @ (CardError::Unverified(_) | CardError::Credentials(_)))) => return Err(error),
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

/// Whatever a card says, every address that comes of it is at the configured origin.
#[cfg(any(test, feature = "fuzzing"))]
pub fn read_card(json: &[u8]) {
    static CONFIGURED: std::sync::LazyLock<Option<(Url, Arc<Link>)>> = std::sync::LazyLock::new(|| {
        let (url, client) = (Url::parse("http://y").ok()?, super::link::client().tls_certs_only([]).build().ok()?);
        Some((url.clone(), Arc::new(Link::new(&client, &url, &Default::default()).ok()?)))
    });
    assert!(CONFIGURED.is_some());
    if let Some((url, link)) = &*CONFIGURED
        && let Ok(card) = Card::read(json, url, link)
    {
        assert!(card.icon.iter().chain([&card.endpoint]).all(|address| address.origin() == url.origin()));
    }
}
