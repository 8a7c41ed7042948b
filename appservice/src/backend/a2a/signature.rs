//! The pin on a signed agent card: a detached JWS in ES256, over the card's canonical JSON.

use std::{fs, path::Path};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use serde::Deserialize;
use serde_json::Value;

use crate::model::{failure::Failure, job::JobEnd};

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

/// The specification keeps these fields of a card and of its skills even when they are empty.
const REQUIRED_FIELDS: [&str; 10] = [
    "capabilities",
    "defaultInputModes",
    "defaultOutputModes",
    "description",
    "id",
    "name",
    "skills",
    "supportedInterfaces",
    "tags",
    "version",
];

#[derive(Deserialize)]
struct Signature {
    protected: String,
    signature: String,
}

/// Returns as much of the card as one of the keys in `keys_file` has signed. A key that the card names is never used.
pub fn verify(card: &str, keys_file: &Path) -> Result<String, Failure> {
    let keys = read_keys(keys_file)
        .map_err(|problem| Failure::new(JobEnd::CardUnusable, format_args!("{}: {problem}", keys_file.display())))?;
    let quarantined = |why| {
        Failure::new(
            JobEnd::Quarantined,
            format_args!("the agent is quarantined, because its card does not verify: {why}"),
        )
    };
    signed_part(card, &keys).map(|signed| signed.to_string()).map_err(quarantined)
}

fn signed_part(card: &str, keys: &[Vec<u8>]) -> Result<Value, &'static str> {
    let mut card: Value = serde_json::from_str(card).map_err(|_| "it is not JSON")?;
    let signatures = card.as_object_mut().and_then(|card| card.remove("signatures"));
    let signatures: Vec<Signature> =
        signatures.and_then(|list| serde_json::from_value(list).ok()).ok_or("it is not signed")?;
    let is_signed = |card: &Value| {
        let payload = BASE64.encode(serde_json_canonicalizer::to_vec(card).unwrap_or_default());
        signatures.iter().take(MAX_SIGNATURES).any(|signature| signature.is_by(keys, &payload).is_some())
    };
    let without_empty = |mut card: Value, kept: &[&str]| {
        drop_empty(&mut card, kept);
        card
    };
    // As it is served, as the specification has it, and as the official Python SDK does, with no empty value at all.
    let forms = |card: Value| [card.clone(), without_empty(card.clone(), &REQUIRED_FIELDS), without_empty(card, &[])];
    [card.clone(), without_legacy_fields(card)]
        .into_iter()
        .flat_map(forms)
        .find(is_signed)
        .ok_or("no pinned key has signed it as it is now")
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
fn drop_empty(value: &mut Value, kept: &[&str]) -> bool {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, field| drop_empty(field, kept) || kept.contains(&&**name) && !field.is_null())
        }
        Value::Array(items) => items.retain_mut(|item| drop_empty(item, kept)),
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
    card
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::{
        rand::SystemRandom,
        signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
    };
    use serde_json::json;

    use super::*;

    #[test]
    fn a_card_signed_as_the_specification_says_keeps_its_empty_required_fields() {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        let protected = BASE64.encode(r#"{"alg":"ES256"}"#);
        let payload = BASE64.encode(r#"{"capabilities":{"streaming":false},"description":"","name":"A","skills":[]}"#);
        let signature = key.sign(&SystemRandom::new(), format!("{protected}.{payload}").as_bytes()).unwrap();
        let mut card = json!({
            "name": "A", "description": "", "skills": [], "capabilities": { "streaming": false, "extensions": [] },
            "signatures": [{ "protected": protected, "signature": BASE64.encode(signature) }],
        });
        let keys = [key.public_key().as_ref().to_vec()];
        assert!(signed_part(&card.to_string(), &keys).is_ok());
        card["description"] = "changed".into();
        assert!(signed_part(&card.to_string(), &keys).is_err());
    }
}
