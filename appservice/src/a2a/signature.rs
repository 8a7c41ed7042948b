//! The pin on a signed agent card: a detached JWS in ES256, over the card's canonical JSON without empty values.

use std::{fs, path::Path};

use anyhow::anyhow;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use serde::Deserialize;
use serde_json::Value;

use super::CardError;

const MAX_SIGNATURES: usize = 16;
/// The official SDK adds these for clients of version 0.3, after it has signed.
const LEGACY_FIELDS: [&str; 6] = [
    "url",
    "preferredTransport",
    "protocolVersion",
    "additionalInterfaces",
    "supportsAuthenticatedExtendedCard",
    "security",
];

#[derive(Deserialize)]
struct Signature {
    protected: String,
    signature: String,
}

/// Returns as much of the card as one of the keys in `keys_file` has signed. A key that the card names is never used.
pub fn verify(card: &[u8], keys_file: &Path) -> Result<Value, CardError> {
    let keys = read_keys(keys_file)
        .map_err(|problem| CardError::Credentials(anyhow!("{}: {problem}", keys_file.display())))?;
    signed_part(card, &keys).map_err(CardError::Unverified)
}

fn signed_part(card: &[u8], keys: &[Vec<u8>]) -> Result<Value, &'static str> {
    let mut card: Value = serde_json::from_slice(card).map_err(|_| "it is not JSON")?;
    let signatures = card.as_object_mut().and_then(|card| card.remove("signatures"));
    let signatures: Vec<Signature> =
        signatures.and_then(|list| serde_json::from_value(list).ok()).ok_or("it is not signed")?;
    drop_empty(&mut card);
    let is_signed = |card: &Value| {
        let payload = BASE64.encode(serde_json_canonicalizer::to_vec(card).unwrap_or_default());
        signatures.iter().take(MAX_SIGNATURES).any(|signature| signature.is_by(keys, &payload).is_some())
    };
    let candidates = [card.clone(), without_legacy_fields(card)];
    candidates.into_iter().find(is_signed).ok_or("no pinned key has signed it as it is now")
}

impl Signature {
    fn is_by(&self, keys: &[Vec<u8>], payload: &str) -> Option<()> {
        let header: Value = serde_json::from_slice(&BASE64.decode(&self.protected).ok()?).ok()?;
        let (message, signature) = (format!("{}.{payload}", self.protected), BASE64.decode(&self.signature).ok()?);
        let verifies =
            |key| UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key).verify(message.as_bytes(), &signature).is_ok();
        (header["alg"] == "ES256" && header.get("crit").is_none() && keys.iter().any(verifies)).then_some(())
    }
}

/// Each as an uncompressed point.
fn read_keys(path: &Path) -> Result<Vec<Vec<u8>>, String> {
    let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
    let set: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let point = |key: &Value| {
        let coordinate = |name| BASE64.decode(key[name].as_str()?).ok();
        Some([vec![4], coordinate("x")?, coordinate("y")?].concat()).filter(|_| key["crv"] == "P-256")
    };
    let keys: Vec<_> = set["keys"].as_array().into_iter().flatten().filter_map(point).collect();
    if keys.is_empty() { Err(r#"expected a JWK Set, {"keys": [...]}, with a P-256 key"#.into()) } else { Ok(keys) }
}

/// Returns whether anything is left.
fn drop_empty(value: &mut Value) -> bool {
    match value {
        Value::Object(fields) => fields.retain(|_, field| drop_empty(field)),
        Value::Array(items) => items.retain_mut(drop_empty),
        _ => {}
    }
    !(value.is_null()
        || *value == ""
        || value.as_object().is_some_and(|fields| fields.is_empty())
        || value.as_array().is_some_and(Vec::is_empty))
}

fn without_legacy_fields(mut card: Value) -> Value {
    let keep = |object: &mut Value, is_kept: fn(&str) -> bool| {
        object.as_object_mut().map(|fields| fields.retain(|name, _| is_kept(name)))
    };
    keep(&mut card, |name| !LEGACY_FIELDS.contains(&name));
    for skill in card.get_mut("skills").and_then(Value::as_array_mut).into_iter().flatten() {
        keep(skill, |name| name != "security");
    }
    for extension in card.pointer_mut("/capabilities/extensions").and_then(Value::as_array_mut).into_iter().flatten() {
        if extension.get("required") == Some(&Value::Bool(false)) {
            keep(extension, |name| name != "required");
        }
    }
    for (_, scheme) in card.get_mut("securitySchemes").and_then(Value::as_object_mut).into_iter().flatten() {
        keep(scheme, |name| name.ends_with("SecurityScheme"));
    }
    drop_empty(&mut card);
    card
}
