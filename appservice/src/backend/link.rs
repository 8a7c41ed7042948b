//! The connection to one agent. Its credentials go to its configured origin and nowhere else.

use std::{env, fs, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use reqwest::{
    Certificate, Client, ClientBuilder, Identity, Method, RequestBuilder, Response,
    header::{HeaderMap, HeaderValue},
};
use sotto_common::{body, files, homeserver::http_client, trace};
use url::{Origin, Url};

use crate::model::{
    agent::{Credentials, Header, SecretSource},
    failure::Failure,
    job::JobEnd,
};

/// Under the five seconds after which common servers close an idle connection. A call that met such
/// a close could not be told from one that was received.
const KEEP_IDLE_CONNECTIONS: Duration = Duration::from_secs(2);

/// It follows no redirect.
pub fn client() -> ClientBuilder {
    http_client().pool_idle_timeout(KEEP_IDLE_CONNECTIONS)
}

/// Is shown each request and response, without their headers.
pub type Wiretap = fn(&str);

pub struct Link {
    origin: Origin,
    headers: HeaderMap,
    own: Client,
    anonymous: Client,
    wiretap: Option<Wiretap>,
}

impl Link {
    /// No error here quotes a secret.
    pub fn new(shared: &Client, url: &Url, credentials: &Credentials, wiretap: Option<Wiretap>) -> Result<Self> {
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
        Ok(Self { origin: url.origin(), headers, own, anonymous, wiretap })
    }

    pub fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.anonymous.request(method, url)
    }

    /// Adds the credentials, which replace any header of the same name.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let never_left = |error| {
            Failure::new(
                JobEnd::AgentUnreachable,
                format_args!("cannot connect to the agent: {}", body::describe(error)),
            )
        };
        let mut request = request.headers(trace::headers()).build().map_err(never_left)?;
        let is_own = request.url().origin() == self.origin;
        if is_own {
            request.headers_mut().extend(self.headers.clone());
        }
        if let Some(wiretap) = self.wiretap {
            let body = request.body().and_then(|body| body.as_bytes()).unwrap_or_default();
            wiretap(
                format!("> {} {} {}", request.method(), request.url().path(), String::from_utf8_lossy(body)).trim_end(),
            );
        }
        let response = if is_own { &self.own } else { &self.anonymous }.execute(request).await;
        let response = response.map_err(|error| {
            if error.is_connect() { never_left(error) } else { Failure::lost(body::describe(error)) }
        })?;
        self.overhear(&format!("HTTP {}", response.status()));
        Ok(response)
    }

    /// Shows something that the agent sent to the wiretap.
    pub fn overhear<'a>(&self, text: &'a str) -> &'a str {
        self.wiretap.inspect(|wiretap| wiretap(&format!("< {text}")));
        text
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
