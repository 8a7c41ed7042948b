//! The kinds of value that a setting can have.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use reqwest::header::HeaderName;
use secrecy::SecretString;
use tracing::level_filters::LevelFilter;
use url::Url;

use crate::namespace::check_name;

const LONGEST_DURATION: Duration = Duration::from_secs(3650 * 24 * 3600);

/// A value read from text in a file, a variable or a command line.
pub trait Setting: Sized {
    /// The error says what was expected, and never repeats the text, which may be a secret.
    fn parse(text: &str) -> Result<Self, String>;
}

fn expected(what: &str) -> String {
    format!("expected {what}")
}

impl Setting for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

impl Setting for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

impl Setting for SecretString {
    fn parse(text: &str) -> Result<Self, String> {
        let printable = text.bytes().all(|byte| byte.is_ascii_graphic());
        printable.then(|| text.into()).ok_or_else(|| expected("printable ASCII with no spaces"))
    }
}

impl Setting for bool {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| expected("true or false"))
    }
}

impl Setting for u32 {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().ok().filter(|count| *count > 0).ok_or_else(|| expected("a whole number from 1 to 4294967295"))
    }
}

impl Setting for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let duration = humantime::parse_duration(text).ok().filter(|d| !d.is_zero() && *d <= LONGEST_DURATION);
        duration
            .ok_or_else(|| expected(r#"a duration with its unit, like "3s" or "10m", above zero and under ten years"#))
    }
}

impl Setting for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| expected("an IP address and a port, like 127.0.0.1:9000"))
    }
}

impl Setting for LevelFilter {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| expected("error, warn, info, debug or trace"))
    }
}

impl Setting for HeaderName {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| expected("the name of an HTTP header"))
    }
}

impl Setting for Url {
    fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.ok_or_else(|| expected("a URL that starts with http:// or https://"))
    }
}

/// An agent's name, or the ghost prefix.
#[derive(Clone, Debug)]
pub struct Name(pub String);

impl Setting for Name {
    fn parse(text: &str) -> Result<Self, String> {
        check_name(text)?;
        Ok(Self(text.into()))
    }
}

/// The part of a user ID after its first colon.
#[derive(Clone, Debug)]
pub struct ServerName(pub String);

impl Setting for ServerName {
    fn parse(text: &str) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte);
        let valid = text.bytes().all(allowed) && Url::parse(&format!("https://{text}")).is_ok();
        valid.then(|| Self(text.into())).ok_or_else(|| expected("a Matrix server name, like example.org"))
    }
}
