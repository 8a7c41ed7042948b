//! The way to each sidecar, and to the one that owns a ghost.

use std::{
    error::Error as _,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use lru::LruCache;
use sotto_common::{
    link,
    settings::{Form, Setting},
    trace,
};
use sotto_proto::{MAX_MESSAGE_BYTES, crypto_client::CryptoClient};
use tokio::time::Instant;
use tonic::{
    Code, Request, Response, Status,
    metadata::MetadataMap,
    transport::{Channel, Endpoint},
};
use url::Url;

use super::Result;
use crate::model::digest;

/// Above the sidecar's own wait for the homeserver.
const CALL_TIMEOUT: Duration = Duration::from_secs(90);
/// Shorter than a sidecar keeps an idle ghost, so that a ghost which has moved goes back in time.
const OWNER_REMEMBERED: Duration = Duration::from_mins(1);
const MAX_REMEMBERED_OWNERS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

pub(super) type Client = CryptoClient<Channel>;
pub type Reply<T> = std::result::Result<Response<T>, Status>;

#[derive(Clone)]
pub enum Address {
    Socket(PathBuf),
    Tls(Url),
}

impl Setting for Address {
    const FORM: Form = Form::Text("path or URL");

    fn parse(text: &str) -> std::result::Result<Self, String> {
        match Url::parse(text) {
            Ok(url) if url.scheme() == "https" => Ok(Self::Tls(url)),
            Err(_) if !text.contains(':') => Ok(Self::Socket(text.into())),
            _ => Err("expected a socket's path or https://HOST:PORT; over TCP the link is never clear".into()),
        }
    }
}

pub struct Link {
    pub address: String,
    client: Client,
    is_up: AtomicBool,
}

impl Link {
    /// Connects on first use, and again after any break.
    fn new(address: &Address, folder: &Path) -> anyhow::Result<Self> {
        let (address, endpoint) = match address {
            Address::Socket(path) => {
                let address = format!("unix:{}", folder.join(path).display());
                (address.clone(), Endpoint::from_shared(address)?)
            }
            Address::Tls(url) => {
                let address = url.origin().ascii_serialization();
                let endpoint = Endpoint::from_shared(address.clone())?.tls_config(link::client(folder)?)?;
                let endpoint = endpoint.connect_timeout(link::PATIENCE).keep_alive_timeout(link::PATIENCE);
                (address, endpoint.http2_keep_alive_interval(link::PING_INTERVAL))
            }
        };
        let client =
            Client::new(endpoint.timeout(CALL_TIMEOUT).connect_lazy()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { address, client, is_up: true.into() })
    }

    /// Calls pass over a link that is down, while another is up.
    pub fn set_up(&self, is_up: bool) {
        self.is_up.store(is_up, Ordering::Relaxed);
    }

    pub(super) fn client(&self) -> Client {
        self.client.clone()
    }

    pub(super) fn is_up(&self) -> bool {
        self.is_up.load(Ordering::Relaxed)
    }
}

pub struct Links {
    pub all: Vec<Link>,
    /// The address that last served each ghost.
    owners: Mutex<LruCache<String, (String, Instant)>>,
}

impl Links {
    pub fn new(addresses: &[Address], folder: &Path) -> anyhow::Result<Self> {
        let all = addresses.iter().map(|address| Link::new(address, folder)).collect::<anyhow::Result<_>>()?;
        Ok(Self { all, owners: Mutex::new(LruCache::sparse(MAX_REMEMBERED_OWNERS)) })
    }

    pub fn usable(&self) -> Vec<&Link> {
        let up: Vec<_> = self.all.iter().filter(|link| link.is_up()).collect();
        if up.is_empty() { self.all.iter().collect() } else { up }
    }

    /// Asks one sidecar after another. Every replica asks in the same order, which differs from ghost to
    /// ghost, and a sidecar takes a ghost that has no live owner: so the sidecars share the ghosts.
    pub async fn call<R: Clone, T, F: Future<Output = Reply<T>>>(
        &self,
        ghost: &str,
        request: R,
        call: impl Fn(Client, Request<R>) -> F,
    ) -> Result<T> {
        let call = |link: &Link, message| {
            call(
                link.client(),
                Request::from_parts(MetadataMap::from_headers(trace::headers()), Default::default(), message),
            )
        };
        if let [only] = &self.all[..] {
            return Ok(call(only, request).await?.into_inner());
        }
        let owners = || self.owners.lock().unwrap_or_else(PoisonError::into_inner);
        let owner =
            owners().get(ghost).filter(|(_, at)| at.elapsed() < OWNER_REMEMBERED).map(|(owner, _)| owner.clone());
        let (mut links, mut refusal) = (self.usable(), Status::unavailable("none is configured"));
        links.sort_by_cached_key(|link| (Some(&link.address) != owner.as_ref(), digest(&[ghost, &link.address])));
        for link in links {
            match call(link, request.clone()).await {
                // Only a failure of the connection has a source.
                Err(status) if status.code() == Code::Aborted || status.source().is_some() => refusal = status,
                answer => {
                    owners().put(ghost.into(), (link.address.clone(), Instant::now()));
                    return Ok(answer?.into_inner());
                }
            }
        }
        Err(refusal.into())
    }
}
