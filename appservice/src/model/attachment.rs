//! The files that a message points to.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use super::Private;

/// In one request, those of a quoted message included.
pub const MAX_ATTACHMENTS: usize = 20;
pub const MAX_ATTACHED_BYTES: usize = 32 << 20;

/// A file that a message points to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub url: Private<String>,
    /// The key and the hash from the message's `file` object, if the file is encrypted.
    pub encryption: Option<Private<Value>>,
    pub name: Private<String>,
    pub media_type: Private<String>,
}

impl Attachment {
    /// Whatever looks like one counts, so that one which cannot be fetched is refused and not dropped.
    pub fn all_in(content: &Value) -> Vec<Self> {
        if let Some(gallery) = content["itemtypes"].as_array() {
            // One too many is enough for the refusal.
            return gallery.iter().take(MAX_ATTACHMENTS + 1).map(Self::read).collect();
        }
        let is_file = matches!(content["msgtype"].as_str(), Some("m.file" | "m.image" | "m.audio" | "m.video"))
            || content["file"]["url"].is_string()
            || content["url"].as_str().is_some_and(|url| url.starts_with("mxc://"));
        Vec::from_iter(is_file.then(|| Self::read(content)))
    }

    fn read(content: &Value) -> Self {
        let text = |value: &Value| Private(value.as_str().unwrap_or_default().to_owned());
        let encryption = content.get("file").filter(|file| file.is_object());
        Self {
            url: text(&encryption.unwrap_or(content)["url"]),
            encryption: encryption.map(key_and_hash).map(Private),
            name: text(content.get("filename").filter(|name| name.is_string()).unwrap_or(&content["body"])),
            media_type: text(&content["info"]["mimetype"]),
        }
    }
}

pub(super) fn one_or_many<'de, D: Deserializer<'de>>(stored: D) -> Result<Vec<Attachment>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        Many(Vec<Attachment>),
        One(Option<Attachment>),
    }
    Ok(match Stored::deserialize(stored)? {
        Stored::Many(all) => all,
        Stored::One(one) => Vec::from_iter(one),
    })
}

/// Only the known fields, and only as text: JSON of any other shape might not be readable once it has been stored.
fn key_and_hash(file: &Value) -> Value {
    let key = &file["key"];
    let operations = Vec::from_iter(key["key_ops"].as_array().into_iter().flatten().filter_map(Value::as_str));
    json!({
        "v": file["v"].as_str(),
        "iv": file["iv"].as_str(),
        "hashes": { "sha256": file["hashes"]["sha256"].as_str() },
        "key": {
            "kty": key["kty"].as_str(), "alg": key["alg"].as_str(), "k": key["k"].as_str(),
            "ext": key["ext"].as_bool(), "key_ops": operations,
        },
    })
}
