//! The kinds of value that a setting can have.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use reqwest::header::HeaderName;
use secrecy::SecretString;
use serde_json::Value;
use tracing::level_filters::LevelFilter;
use url::Url;

use crate::namespace::check_name;

const LONGEST_DURATION: Duration = Duration::from_secs(3650 * 24 * 3600);

/// How a kind of value is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// A string, with a word for what is in it.
    Text(&'static str),
    /// A string that may also come from a file.
    Secret,
    /// True or false.
    Flag,
    /// A whole number above zero.
    Count,
    /// One of these strings.
    OneOf(&'static [&'static str]),
}

/// A value read from text in a file, a variable or a command line.
pub trait Setting: Sized {
    /// What the reference and the schema say of it.
    const FORM: Form;
    /// A valid text, if it can name a table.
    const EXAMPLE: &str = "";

    /// How it is written, if it is a default that can be.
    fn shown(&self) -> Option<Value> {
        None
    }

    /// The error says what was expected, and never repeats the text, which may be a secret.
    fn parse(text: &str) -> Result<Self, String>;
}

fn expected(what: &str) -> String {
    format!("expected {what}")
}

impl Setting for String {
    const FORM: Form = Form::Text("text");

    fn shown(&self) -> Option<Value> {
        Some(self.clone().into())
    }

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

impl Setting for PathBuf {
    const FORM: Form = Form::Text("path");

    fn shown(&self) -> Option<Value> {
        Some(self.to_str()?.into())
    }

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

impl Setting for SecretString {
    const FORM: Form = Form::Secret;

    fn parse(text: &str) -> Result<Self, String> {
        let printable = text.bytes().all(|byte| byte.is_ascii_graphic());
        printable.then(|| text.into()).ok_or_else(|| expected("printable ASCII with no spaces"))
    }
}

impl Setting for bool {
    const FORM: Form = Form::Flag;

    fn shown(&self) -> Option<Value> {
        Some((*self).into())
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| expected("true or false"))
    }
}

impl Setting for u32 {
    const FORM: Form = Form::Count;

    fn shown(&self) -> Option<Value> {
        Some((*self).into())
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().ok().filter(|count| *count > 0).ok_or_else(|| expected("a whole number from 1 to 4294967295"))
    }
}

impl Setting for Duration {
    const FORM: Form = Form::Text("duration");

    fn shown(&self) -> Option<Value> {
        Some(humantime::format_duration(*self).to_string().into())
    }

    fn parse(text: &str) -> Result<Self, String> {
        let duration = humantime::parse_duration(text).ok().filter(|d| !d.is_zero() && *d <= LONGEST_DURATION);
        duration
            .ok_or_else(|| expected(r#"a duration with its unit, like "3s" or "10m", above zero and under ten years"#))
    }
}

impl Setting for SocketAddr {
    const FORM: Form = Form::Text("IP address and port");

    fn shown(&self) -> Option<Value> {
        Some(self.to_string().into())
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| expected("an IP address and a port, like 127.0.0.1:9000"))
    }
}

impl Setting for LevelFilter {
    const FORM: Form = Form::OneOf(&["error", "warn", "info", "debug", "trace"]);

    fn shown(&self) -> Option<Value> {
        Some(self.to_string().to_lowercase().into())
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| expected("error, warn, info, debug or trace"))
    }
}

impl Setting for HeaderName {
    const FORM: Form = Form::Text("header");
    const EXAMPLE: &str = "x-key";

    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| expected("the name of an HTTP header"))
    }
}

impl Setting for Url {
    const FORM: Form = Form::Text("URL");

    fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.ok_or_else(|| expected("a URL that starts with http:// or https://"))
    }
}

/// An agent's name, or the ghost prefix.
#[derive(Clone, Debug)]
pub struct Name(pub String);

impl Setting for Name {
    const FORM: Form = Form::Text("name");
    const EXAMPLE: &str = "name";

    fn shown(&self) -> Option<Value> {
        Some(self.0.clone().into())
    }

    fn parse(text: &str) -> Result<Self, String> {
        check_name(text)?;
        Ok(Self(text.into()))
    }
}

/// The part of a user ID after its first colon.
#[derive(Clone, Debug)]
pub struct ServerName(pub String);

impl Setting for ServerName {
    const FORM: Form = Form::Text("server name");

    fn parse(text: &str) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte);
        let valid = text.bytes().all(allowed) && Url::parse(&format!("https://{text}")).is_ok();
        valid.then(|| Self(text.into())).ok_or_else(|| expected("a Matrix server name, like example.org"))
    }
}

/// Makes an enum a setting, through its `strum` derives `EnumString`, `IntoStaticStr` and `VariantNames`.
#[macro_export]
macro_rules! choice_setting {
    ($($choice:ty),*) => {$(
        impl $crate::settings::Setting for $choice {
            const FORM: $crate::settings::Form = $crate::settings::Form::OneOf(<Self as strum::VariantNames>::VARIANTS);

            fn shown(&self) -> Option<serde_json::Value> {
                Some(<&str>::from(self).into())
            }

            fn parse(text: &str) -> Result<Self, String> {
                text.parse().map_err(|_| format!("expected one of {}", <Self as strum::VariantNames>::VARIANTS.join(", ")))
            }
        }
    )*};
}
