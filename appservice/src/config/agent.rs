//! One `[agents.NAME]` table.

use std::path::{Path, PathBuf};

use reqwest::header::{AUTHORIZATION, HeaderName};
use sotto_common::{
    namespace::Namespace,
    settings::{Name, Section},
};
use url::{Host, Url};

use crate::model::agent::{Agent, Credentials, Header, SecretSource, Senders};

/// Paths are relative to `folder`.
pub fn read(Name(name): Name, section: &mut Section, namespace: Option<&Namespace>, folder: &Path) -> Option<Agent> {
    let (url, card_url) = (section.required::<Url>("url"), section.optional::<Url>("card"));
    let allow = section.list("allow");
    let allow_plain_http = section.or("allow_plain_http", false);
    for (key, url) in [("url", &url), ("card", &card_url)] {
        if url.as_ref().is_some_and(leaves_the_machine_in_the_clear) && !allow_plain_http {
            let remedy = "use https://, or opt in with `allow_plain_http = true` (`--allow-plain-http`)";
            section.reject(key, &format!("plain http:// would carry prompts off this machine unencrypted; {remedy}"));
        }
    }
    let (display_name, avatar) = (section.optional("display_name"), path(section, "avatar_file", folder));
    let credentials = read_credentials(section, folder);
    let namespace = namespace?;
    let ghost = namespace.ghost(&name).parse().map_err(|_| section.reject("url", "the ghost's user ID is too long"));
    let allow = allow.unwrap_or_else(|| vec![Senders::Server(namespace.server.clone())]);
    Some(Agent { card_url, display_name, avatar, credentials, ..Agent::new(name, ghost.ok()?, url?, allow) })
}

fn read_credentials(section: &mut Section, folder: &Path) -> Credentials {
    let mut headers = section.tables("headers", |name: HeaderName, header| {
        let source = secret(header, "file", "env", folder);
        if source.is_none() {
            header.reject("file", "set `file` or `env` to say where the header's value is");
        }
        Some(Header { name, prefix: "", source: source? })
    });
    let token = secret(section, "bearer_token_file", "bearer_token_env", folder);
    if token.is_some() && headers.iter().any(|header| header.name == AUTHORIZATION) {
        section.reject("headers", "set an Authorization header or a bearer token, not both");
    }
    headers.extend(token.map(|source| Header { name: AUTHORIZATION, prefix: "Bearer ", source }));
    let (certificate, key) = (path(section, "client_cert_file", folder), path(section, "client_key_file", folder));
    if certificate.is_some() != key.is_some() {
        section.reject("client_cert_file", "it goes together with `client_key_file`");
    }
    Credentials { headers, ca: path(section, "ca_file", folder), client_certificate: certificate.zip(key) }
}

fn secret(section: &mut Section, file_key: &'static str, env_key: &'static str, folder: &Path) -> Option<SecretSource> {
    let (file, variable) = (path(section, file_key, folder), section.optional(env_key));
    if file.is_some() && variable.is_some() {
        section.reject(env_key, &format!("set this or `{file_key}`, not both"));
    }
    file.map(SecretSource::File).or(variable.map(SecretSource::Variable))
}

fn path(section: &mut Section, key: &'static str, folder: &Path) -> Option<PathBuf> {
    section.optional::<PathBuf>(key).map(|path| folder.join(path))
}

fn leaves_the_machine_in_the_clear(url: &Url) -> bool {
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    url.scheme() == "http" && !is_loopback
}
