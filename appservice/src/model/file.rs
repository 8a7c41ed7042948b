//! Files, and which of them may pass in either direction.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Private;

/// The highest that `max_file_bytes` may be set, so that a file in base64 fits an agent's response.
pub const LARGEST_FILE_CAP: usize = 16 << 20;
const MAX_NAME_CHARS: usize = 128;

pub const DEFAULT_TYPES: [&str; 9] = [
    "text/plain",
    "text/csv",
    "text/markdown",
    "application/json",
    "application/pdf",
    "image/png",
    "image/jpeg",
    "image/gif",
    "image/webp",
];
/// Clients label these by what their system thinks of the extension, which is often wrong.
const TEXT_EXTENSIONS: [(&str, &str); 4] =
    [("csv", "text/csv"), ("md", "text/markdown"), ("json", "application/json"), ("txt", "text/plain")];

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
    pub fn read(content: &Value) -> Option<Self> {
        if !matches!(content["msgtype"].as_str()?, "m.file" | "m.image" | "m.audio" | "m.video") {
            return None;
        }
        let text = |value: &Value| Private(value.as_str().unwrap_or_default().to_owned());
        let encryption = content.get("file").filter(|file| file.is_object());
        Some(Self {
            url: text(&encryption.unwrap_or(content)["url"]),
            encryption: encryption.map(key_and_hash).map(Private),
            name: text(content.get("filename").filter(|name| name.is_string()).unwrap_or(&content["body"])),
            media_type: text(&content["info"]["mimetype"]),
        })
    }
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub name: Private<String>,
    pub media_type: Private<String>,
    pub bytes: Private<Vec<u8>>,
}

impl File {
    /// An agent may name a picture "chart", which would then be saved as a file that nothing opens.
    pub fn with_extension(mut self) -> Self {
        if let Some(kind) = infer::get(&self.bytes.0).filter(|_| !self.name.0.contains('.')) {
            self.name.0 = format!("{}.{}", self.name.0, kind.extension());
        }
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileProblem {
    TooLarge,
    Type,
}

#[derive(Clone, Debug)]
pub struct FilePolicy {
    pub max_bytes: usize,
    pub types: Vec<String>,
}

impl Default for FilePolicy {
    fn default() -> Self {
        Self { max_bytes: 10 << 20, types: DEFAULT_TYPES.map(Into::into).into() }
    }
}

impl FilePolicy {
    /// The file under the type that its bytes show, and a name that is no path.
    pub fn admit(&self, file: File) -> Result<File, FileProblem> {
        if file.bytes.0.len() > self.max_bytes {
            return Err(FileProblem::TooLarge);
        }
        let media_type =
            true_type(&file).filter(|found| self.types.iter().any(|allowed| allowed.eq_ignore_ascii_case(found)));
        let name = file.name.0.rsplit(['/', '\\']).next().unwrap_or_default().trim_start_matches('.');
        let name: String = name.chars().filter(|c| !c.is_control()).take(MAX_NAME_CHARS).collect();
        let name = if name.is_empty() { "file".into() } else { name };
        Ok(File { name: Private(name), media_type: Private(media_type.ok_or(FileProblem::Type)?), bytes: file.bytes })
    }
}

fn true_type(File { name, media_type, bytes }: &File) -> Option<String> {
    let is_text = str::from_utf8(&bytes.0).is_ok() && !bytes.0.contains(&0) && !infer::archive::is_pdf(&bytes.0);
    if !is_text {
        return infer::get(&bytes.0).map(|kind| kind.mime_type().into());
    }
    // Text has no signature, so its name or its label says what kind of text it is.
    let extension = name.0.rsplit_once('.').map(|(_, extension)| extension.to_lowercase());
    let by_name = TEXT_EXTENSIONS.iter().find(|(known, _)| Some(*known) == extension.as_deref());
    let label = media_type.0.split(';').next().unwrap_or_default().trim().to_lowercase();
    match (by_name, label.as_str()) {
        (Some((_, media_type)), _) => Some((*media_type).into()),
        (None, "" | "application/octet-stream") => Some("text/plain".into()),
        (None, label) if infer::is_mime_supported(label) && !label.starts_with("text/") => None,
        (None, _) => Some(label),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR";

    fn admit(name: &str, label: &str, bytes: &[u8]) -> Result<File, FileProblem> {
        let file = File { name: Private(name.into()), media_type: Private(label.into()), bytes: Private(bytes.into()) };
        FilePolicy { max_bytes: 100, ..Default::default() }.admit(file)
    }

    #[test]
    fn the_bytes_decide_the_type() {
        for (name, label, bytes, expected) in [
            ("a.jpg", "image/jpeg", PNG, Some("image/png")),
            ("a", "", b"%PDF-1.7\n", Some("application/pdf")),
            ("a.CSV", "application/vnd.ms-excel", b"\xef\xbb\xbfBMI;age\r\n", Some("text/csv")),
            ("notes", "Text/Plain; charset=utf-8", b"hello", Some("text/plain")),
            ("a.png", "image/png", b"not an image", None),
            ("a.txt", "text/plain", b"MZ\x90\0\x03\0", None),
            ("a.txt", "text/plain", b"caf\xe9", None),
            ("a.svg", "image/svg+xml", b"<svg/>", None),
            ("a.html", "text/html", b"<html>", None),
        ] {
            assert_eq!(admit(name, label, bytes).ok().map(|file| file.media_type.0).as_deref(), expected, "{name}");
        }
    }

    #[test]
    fn a_name_is_never_a_path_and_the_cap_is_exact() {
        assert_eq!(admit("../../.ssh/id\n.txt", "", &[b'a'; 100]).unwrap().name.0, "id.txt");
        assert_eq!(admit("a.txt", "", &[b'a'; 101]), Err(FileProblem::TooLarge));
    }
}
