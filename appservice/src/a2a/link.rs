//! The connection to one agent. Its credentials go to its configured origin and nowhere else.

use std::{env, fs, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use reqwest::{
    Certificate, Client, ClientBuilder, Identity, Method, RequestBuilder,
    header::{HeaderMap, HeaderValue},
};
use sotto_common::{files, homeserver::http_client};
use url::{Origin, Url};

use crate::model::agent::{Credentials, Header, SecretSource};

/// Under the five seconds after which common servers close an idle connection. A call that met such
/// a close could not be told from one that was received.
const KEEP_IDLE_CONNECTIONS: Duration = Duration::from_secs(2);

/// It follows no redirect.
pub fn client() -> ClientBuilder {
    http_client().pool_idle_timeout(KEEP_IDLE_CONNECTIONS)
}

pub struct Link {
    origin: Origin,
    headers: HeaderMap,
    own: Client,
    anonymous: Client,
}

impl Link {
    /// No error here quotes a secret.
    pub fn new(shared: &Client, url: &Url, credentials: &Credentials) -> Result<Self> {
        let Credentials { headers, ca, client_certificate } = credentials;
        let headers = headers.iter().map(|header| Ok((header.name.clone(), value(header)?))).collect::<Result<_>>()?;
        let trusting = || -> Result<ClientBuilder> {
            let Some(ca) = ca else { return Ok(client()) };
            let roots = Certificate::from_pem_bundle(&read(ca)?).ok().filter(|roots| !roots.is_empty());
            Ok(client().tls_certs_only(roots.with_context(|| format!("{} holds no PEM certificate", ca.display()))?))
        };
        let anonymous = if ca.is_some() { trusting()?.build()? } else { shared.clone() };
        let own = match client_certificate {
            Some((certificate, key)) => {
                let identity = Identity::from_pem(&[read(certificate)?, read(key)?].join(&b'\n'));
                let identity = identity.map_err(|_| anyhow!("{} and its key are not PEM", certificate.display()))?;
                trusting()?.identity(identity).build()?
            }
            None => anonymous.clone(),
        };
        Ok(Self { origin: url.origin(), headers, own, anonymous })
    }

    pub fn is_own(&self, url: &Url) -> bool {
        url.origin() == self.origin
    }

    pub fn request(&self, method: Method, url: Url) -> RequestBuilder {
        match self.is_own(&url) {
            true => self.own.request(method, url).headers(self.headers.clone()),
            false => self.anonymous.request(method, url),
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn value(Header { name, prefix, source }: &Header) -> Result<HeaderValue> {
    let secret = match source {
        SecretSource::File(path) => files::read_secret(path)?,
        SecretSource::Variable(variable) => {
            env::var(variable).map_err(|_| anyhow!("the variable {variable} is not set"))?
        }
    };
    let secret = Some(secret.trim()).filter(|secret| !secret.is_empty());
    let value = secret.and_then(|secret| HeaderValue::try_from(format!("{prefix}{secret}")).ok());
    let mut value = value.with_context(|| format!("the value for the header {name} is not one line of text"))?;
    value.set_sensitive(true);
    Ok(value)
}
