//! Agent cards. A card says how to talk to an agent, and may say at which path, but never at which host.

use std::time::Duration;

use reqwest::Method;
use serde::Deserialize;
use url::Url;

use super::{
    dialect::{Dialect, VERSION_HEADER},
    frameworks, signature,
};
use crate::{
    backend::{Profile, Result, http, link::Link},
    model::{
        agent::{Agent, ProtocolVersion},
        failure::Failure,
        job::JobEnd,
    },
    policy::presentation::one_line,
};

const MAX_CARD_BYTES: usize = 1 << 20;
const MAX_LABEL_CHARS: usize = 128;
const MAX_DESCRIPTION_CHARS: usize = 200;
const MAX_LISTED: usize = 32;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const WELL_KNOWN: &str = "/.well-known/";

pub struct Card {
    pub profile: Profile,
    pub dialect: Dialect,
    pub streams: bool,
    pub endpoint: Url,
    /// The card's path at the configured origin, if the configured path is another.
    pub other_endpoint: Option<Url>,
    pub tenant: Option<String>,
    pub icon: Option<Url>,
    pub required_extensions: Vec<String>,
    pub input_modes: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Wire {
    name: String,
    description: Option<String>,
    version: String,
    icon_url: Option<String>,
    capabilities: Option<Capabilities>,
    supported_interfaces: Option<Vec<Interface>>,
    default_input_modes: Option<Vec<String>>,
    skills: Option<Vec<Skill>>,
    // Version 0.3 names its main interface at the top.
    url: Option<String>,
    preferred_transport: Option<String>,
    additional_interfaces: Option<Vec<Interface>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Capabilities {
    streaming: Option<bool>,
    extensions: Option<Vec<Extension>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Extension {
    uri: String,
    required: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Skill {
    input_modes: Option<Vec<String>>,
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

/// An interface that Sotto can speak.
struct Spoken {
    dialect: Dialect,
    path: Option<String>,
    tenant: Option<String>,
}

impl Interface {
    fn spoken(self, unstated_version: &str, configured: &Url) -> Option<Spoken> {
        let is_rest = match self.protocol_binding.to_uppercase().as_str() {
            "JSONRPC" => false,
            "HTTP+JSON" => true,
            _ => return None,
        };
        let is_legacy = match self.protocol_version.as_deref().unwrap_or(unstated_version).split('.').next()? {
            "0" => true,
            "1" => false,
            _ => return None,
        };
        let url = configured.join(&self.url).ok().filter(|url| url.has_host() && !self.url.is_empty());
        Some(Spoken {
            dialect: Dialect { is_legacy, is_rest, encodes_files_twice: false },
            path: url.map(|url| url.path().into()),
            tenant: self.tenant.filter(|tenant| !tenant.is_empty()),
        })
    }
}

/// What the operator's `url` says about the path to call.
#[derive(Clone, Copy)]
enum Address<'a> {
    /// Without a trailing slash.
    Path(&'a str),
    /// It is a bare origin or a card's own URL, so the card may name any path under this one.
    Folder(&'a str),
}

impl<'a> Address<'a> {
    fn of(url: &'a Url) -> Self {
        let path = url.path().trim_end_matches('/');
        match path.split_once(WELL_KNOWN).or(path.rsplit_once('/').filter(|(_, name)| name.ends_with(".json"))) {
            Some((folder, _)) => Self::Folder(folder),
            None if path.is_empty() => Self::Folder(path),
            None => Self::Path(path),
        }
    }

    fn allows(self, path: &str) -> bool {
        match self {
            Self::Path(configured) => path.trim_end_matches('/') == configured,
            Self::Folder(folder) => {
                path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
            }
        }
    }
}

impl Card {
    fn read(json: &str, configured: &Url, version: Option<ProtocolVersion>) -> Result<Self> {
        let wire: Wire = serde_json::from_str(json).map_err(|_| unusable("it is not a card in JSON"))?;
        let protocol_binding = wire.preferred_transport.unwrap_or("JSONRPC".into());
        let main = wire.url.map(|url| Interface { url, protocol_binding, ..Default::default() });
        let current =
            wire.supported_interfaces.into_iter().flatten().filter_map(|offer| offer.spoken("1.0", configured));
        let legacy = main.into_iter().chain(wire.additional_interfaces.into_iter().flatten());
        let offers = current.chain(legacy.filter_map(|offer| offer.spoken("0.3", configured)));

        let address = Address::of(configured);
        let wants_legacy = version.map(|version| version == ProtocolVersion::Legacy);
        // At the configured path and in the configured version if it can be, and otherwise the agent's first choice.
        let misfit = |offer: &Spoken| {
            let is_elsewhere = !offer.path.as_deref().is_some_and(|path| address.allows(path));
            (is_elsewhere, wants_legacy.is_some_and(|legacy| legacy != offer.dialect.is_legacy))
        };
        let chosen = offers.min_by_key(misfit);
        let Spoken { mut dialect, path, tenant } =
            chosen.ok_or_else(|| unusable("it offers neither A2A 1.0 nor 0.3, over JSON-RPC or HTTP+JSON"))?;
        dialect.is_legacy = wants_legacy.unwrap_or(dialect.is_legacy);
        let (endpoint, other_endpoint) = match (path, address) {
            (Some(path), _) if address.allows(&path) => (at_path(configured, &path), None),
            (path, Address::Folder(folder)) => {
                (at_path(configured, folder), path.map(|path| at_path(configured, &path)))
            }
            (path, Address::Path(_)) => (configured.clone(), path.map(|path| at_path(configured, &path))),
        };

        let capabilities = wire.capabilities.unwrap_or_default();
        let streams = capabilities.streaming.unwrap_or_default();
        let required =
            capabilities.extensions.into_iter().flatten().filter(|extension| extension.required == Some(true));
        let of_skills = wire.skills.into_iter().flatten().filter_map(|skill| skill.input_modes);
        let input_modes = wire.default_input_modes.into_iter().chain(of_skills).flatten();
        Ok(Self {
            profile: Profile {
                name: label(wire.name.trim()),
                description: one_line(&wire.description.unwrap_or_default(), MAX_DESCRIPTION_CHARS),
                version: label(&wire.version),
                // With a second subscriber, the Python SDK for 0.3 stores each chunk twice.
                resumes_streams: streams && !dialect.is_legacy,
            },
            // A card must not be able to point Sotto at other hosts.
            icon: wire
                .icon_url
                .and_then(|icon| configured.join(&icon).ok())
                .filter(|icon| icon.origin() == configured.origin()),
            required_extensions: required.take(MAX_LISTED).map(|extension| label(&extension.uri)).collect(),
            input_modes: input_modes.take(MAX_LISTED).map(|mode| label(&mode.to_lowercase())).collect(),
            dialect,
            streams,
            endpoint,
            other_endpoint,
            tenant,
        })
    }
}

pub async fn fetch(link: &Link, agent: &Agent) -> Result<Card> {
    let version = agent.protocol.version;
    let mut failure = Failure::new(JobEnd::WrongAddress, "no agent card is at that address");
    for url in places(agent) {
        let request = link.request(Method::GET, url).timeout(FETCH_TIMEOUT);
        let request = request.header(VERSION_HEADER, <&str>::from(version.unwrap_or(ProtocolVersion::Current)));
        let response = link.send(request).await.map_err(unreachable)?;
        match http::failure_of(response.status()) {
            None => {}
            Some(refusal) if refusal.end == JobEnd::AcknowledgementLost => return Err(unreachable(refusal)),
            Some(refusal) if matches!(refusal.end, JobEnd::CredentialsRefused | JobEnd::AgentRateLimited) => {
                return Err(refusal);
            }
            Some(refusal) => {
                failure = if refusal.end == JobEnd::AgentRedirected { refusal } else { failure };
                continue;
            }
        }
        let is_python = frameworks::encodes_files_twice(response.headers());
        let json = match http::read_json(response, MAX_CARD_BYTES, None, FETCH_TIMEOUT).await {
            Ok(json) => link.overhear(&json).to_owned(),
            Err(failure) if failure.end == JobEnd::ResponseTooLarge => return Err(unusable("it is over 1 MiB")),
            Err(failure) => return Err(unreachable(failure)),
        };
        let json = agent.card_keys.as_deref().map_or(Ok(json.clone()), |keys| signature::verify(&json, keys))?;
        match Card::read(&json, &agent.url, version) {
            Ok(mut card) => {
                card.dialect.encodes_files_twice = is_python && card.dialect.is_legacy_rest();
                return Ok(card);
            }
            Err(unusable) => failure = unusable,
        }
    }
    Err(failure)
}

/// Agents keep the card under their path or at their origin, by its present name or its former one.
fn places(agent: &Agent) -> Vec<Url> {
    let path = agent.url.path().trim_end_matches('/');
    match (&agent.card_url, Address::of(&agent.url)) {
        (Some(configured), _) => return vec![configured.clone()],
        (None, Address::Folder(folder)) if folder != path => return vec![agent.url.clone()],
        _ => {}
    }
    let mut folders = vec![path, ""];
    folders.dedup();
    let in_folder = |folder| {
        ["agent-card.json", "agent.json"].map(|name| at_path(&agent.url, &format!("{folder}{WELL_KNOWN}{name}")))
    };
    folders.into_iter().flat_map(in_folder).collect()
}

fn at_path(origin: &Url, path: &str) -> Url {
    let mut url = origin.clone();
    url.set_path(path);
    url
}

fn label(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(MAX_LABEL_CHARS).collect()
}

fn unusable(why: &str) -> Failure {
    Failure::new(JobEnd::CardUnusable, format_args!("the agent's card is unusable: {why}"))
}

/// Fetching a card runs nothing, so however it failed, it can be tried again.
fn unreachable(failure: Failure) -> Failure {
    Failure::new(JobEnd::AgentUnreachable, format_args!("cannot fetch the agent's card: {failure}"))
}

/// Whatever a card says, every address that comes of it is at the configured origin.
#[cfg(any(test, feature = "fuzzing"))]
pub fn read_card(json: &[u8]) {
    let Ok(url) = Url::parse("http://y") else { return };
    if let Ok(card) = Card::read(&String::from_utf8_lossy(json), &url, None) {
        let mut addresses = card.icon.iter().chain([&card.endpoint]).chain(&card.other_endpoint);
        assert!(addresses.all(|address| address.origin() == url.origin()));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn card(configured: &str, named: &str, version: Option<ProtocolVersion>) -> Card {
        let json = json!({ "supportedInterfaces": [{ "url": named, "protocolBinding": "JSONRPC", "protocolVersion": "1.0" }] });
        Card::read(&json.to_string(), &format!("https://agent.example{configured}").parse().unwrap(), version).unwrap()
    }

    #[test]
    fn a_configured_path_wins_and_otherwise_the_card_gives_one() {
        for (configured, named, called, other) in [
            ("", "http://localhost:9999/a2a/jsonrpc", "/a2a/jsonrpc", None),
            ("/a2a", "http://0.0.0.0/a2a/", "/a2a/", None),
            ("/a2a/", "http://0.0.0.0/a2a", "/a2a", None),
            ("/gateway", "http://localhost/rpc", "/gateway", Some("/rpc")),
            ("/.well-known/agent-card.json", "http://localhost/rpc", "/rpc", None),
            ("/one/.well-known/agent.json", "http://localhost/one/rpc", "/one/rpc", None),
            ("/one/.well-known/agent-card.json", "http://localhost/", "/one", Some("/")),
            ("", "http://localhost//elsewhere.example/", "//elsewhere.example/", None),
        ] {
            let card = card(configured, named, None);
            assert_eq!(card.endpoint.as_str(), format!("https://agent.example{called}"));
            assert_eq!(card.other_endpoint.as_ref().map(Url::path), other);
        }
    }

    #[test]
    fn the_operator_can_choose_a_version_that_the_card_does_not_list() {
        assert!(
            !card("", "/", None).dialect.is_legacy && card("", "/", Some(ProtocolVersion::Legacy)).dialect.is_legacy
        );
    }
}
