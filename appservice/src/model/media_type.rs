//! What kind of file some bytes are, by the names that Matrix clients use. Nothing is decoded.

const PLAIN_TEXT: &str = "text/plain";
const PDF: &str = "application/pdf";
const ZIP: &str = "application/zip";
/// The container of Office's older formats, and of Windows installers.
const COMPOUND: &str = "application/msword";
/// A PDF's header and its trailer lie this close to its ends.
const PDF_MARGIN: usize = 1_024;
const MAX_LABEL_BYTES: usize = 127;
/// Of UTF-16 and UTF-32, whose text is full of zeros.
const BYTE_ORDER_MARKS: [&[u8]; 3] = [b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"];

/// Clients label these by what their system thinks of the extension, which is often wrong.
const TEXT_EXTENSIONS: [(&str, &str); 4] =
    [("csv", "text/csv"), ("md", "text/markdown"), ("json", "application/json"), ("txt", PLAIN_TEXT)];

/// Formats that share a container, and that only their extension tells apart for certain.
const CONTAINED: [(&str, &str, &str); 13] = [
    (ZIP, "docx", "application/vnd.openxmlformats-officedocument.wordprocessingml.document"),
    (ZIP, "xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"),
    (ZIP, "pptx", "application/vnd.openxmlformats-officedocument.presentationml.presentation"),
    (ZIP, "odt", "application/vnd.oasis.opendocument.text"),
    (ZIP, "ods", "application/vnd.oasis.opendocument.spreadsheet"),
    (ZIP, "odp", "application/vnd.oasis.opendocument.presentation"),
    (ZIP, "jar", "application/java-archive"),
    (ZIP, "apk", "application/vnd.android.package-archive"),
    (ZIP, "ipa", "application/x-ios-app"),
    (ZIP, "msix", "application/msix"),
    (COMPOUND, "xls", "application/vnd.ms-excel"),
    (COMPOUND, "ppt", "application/vnd.ms-powerpoint"),
    (COMPOUND, "msi", "application/x-msi"),
];

/// Other names for a type, and the usual one.
const ALIASES: [(&str, &str); 12] = [
    ("audio/opus", "audio/ogg"),
    ("audio/x-wav", "audio/wav"),
    ("audio/wave", "audio/wav"),
    ("audio/m4a", "audio/mp4"),
    ("audio/x-m4a", "audio/mp4"),
    ("audio/mp3", "audio/mpeg"),
    ("audio/x-flac", "audio/flac"),
    ("audio/x-aiff", "audio/aiff"),
    ("image/heif", "image/heic"),
    ("image/jpg", "image/jpeg"),
    ("application/x-zip-compressed", ZIP),
    ("application/x-gzip", "application/gzip"),
];

pub enum Found {
    /// In any encoding. It has no signature, so its name or its label says what kind of text it is.
    Text(String),
    Binary(&'static str),
}

pub fn of(bytes: &[u8], name: &str, label: &str) -> Found {
    let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_lowercase()).unwrap_or_default();
    let label = label.split(';').next().unwrap_or_default().trim().to_lowercase();
    let controls = bytes.iter().filter(|byte| matches!(byte, 0..=6 | 0x0e..=0x19 | 0x1c..=0x1f)).count();
    let is_surely_text = controls == 0 || BYTE_ORDER_MARKS.iter().any(|mark| bytes.starts_with(mark));
    // A short signature, such as a bitmap's `BM`, is also how some texts start.
    let signed = infer::get(bytes).filter(|kind| !is_surely_text && kind.matcher_type() != infer::MatcherType::Text);
    match signed.map(|kind| usual_name(kind.mime_type())) {
        None if is_pdf(bytes) => Found::Binary(PDF),
        // A log may hold a few stray bytes.
        None if is_surely_text || controls * 100 <= bytes.len() => Found::Text(kind_of_text(&extension, label)),
        None => Found::Binary("application/octet-stream"),
        Some("video/mp4") if label.starts_with("audio/") => Found::Binary("audio/mp4"),
        Some("video/webm") if label.starts_with("audio/") => Found::Binary("audio/webm"),
        Some(found) => {
            let contained = CONTAINED.iter().find(|(container, known, _)| *container == found && *known == extension);
            Found::Binary(contained.map_or(found, |(.., media_type)| media_type))
        }
    }
}

/// A pattern is a type, or the start of one and a `*`.
pub fn matches(pattern: &str, media_type: &str) -> bool {
    let pattern = pattern.to_lowercase();
    match pattern.strip_suffix('*') {
        Some(start) => start == "*/" || media_type.starts_with(start),
        None => usual_name(&pattern) == media_type,
    }
}

fn usual_name(media_type: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| *alias == media_type).map_or(media_type, |(_, usual)| usual)
}

fn is_pdf(bytes: &[u8]) -> bool {
    let has = |bytes: &[u8], mark: &[u8]| bytes.windows(mark.len()).any(|window| window == mark);
    let (head, tail) = (&bytes[..bytes.len().min(PDF_MARGIN)], &bytes[bytes.len().saturating_sub(PDF_MARGIN)..]);
    bytes.starts_with(b"%PDF-") || has(head, b"%PDF-") && has(tail, b"\n%%EOF")
}

fn kind_of_text(extension: &str, label: String) -> String {
    let is_token =
        |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-._".contains(&b));
    let could_be_text = label.split_once('/').is_some_and(|(kind, subtype)| {
        let is_binary = label == "application/octet-stream" || infer::is_mime_supported(&label);
        is_token(subtype) && (kind == "text" || kind == "application" && !is_binary || label == "image/svg+xml")
    });
    match TEXT_EXTENSIONS.iter().find(|(known, _)| *known == extension) {
        Some((_, media_type)) => (*media_type).into(),
        None if could_be_text && label.len() <= MAX_LABEL_BYTES => label,
        None => PLAIN_TEXT.into(),
    }
}
