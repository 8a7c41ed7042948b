//! Files, and which of them may pass in either direction.

use super::{
    Private,
    media_type::{self, Found},
};

/// The highest that `max_file_bytes` may be set, so that a file in base64 fits an agent's response.
pub const LARGEST_FILE_CAP: usize = 16 << 20;
const MAX_NAME_CHARS: usize = 128;

/// It stands for text of any kind, whatever its label.
const ANY_TEXT: &str = "text/*";
pub const DEFAULT_TYPES: [&str; 13] = [
    ANY_TEXT,
    "image/*",
    "audio/*",
    "application/json",
    "application/xml",
    "application/yaml",
    "application/pdf",
    "application/zip",
    "application/msword",
    "application/vnd.ms-excel",
    "application/vnd.ms-powerpoint",
    "application/vnd.openxmlformats-officedocument.*",
    "application/vnd.oasis.opendocument.*",
];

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

/// Why a file was not passed on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileProblem {
    TooLarge,
    /// With what it was found to be.
    Type(Private<String>),
    Unavailable,
    Damaged,
    /// With the files before it, it is more than one request takes.
    TooMany,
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
    /// The same bytes, under the type that they show and a name that is no path.
    pub fn admit(&self, file: File) -> Result<File, FileProblem> {
        if file.bytes.0.len() > self.max_bytes {
            return Err(FileProblem::TooLarge);
        }
        let accepts = |found: &str| self.types.iter().any(|pattern| media_type::matches(pattern, found));
        let media_type = match media_type::of(&file.bytes.0, &file.name.0, &file.media_type.0) {
            Found::Text(found) if accepts(&found) => found,
            Found::Text(_) if self.types.iter().any(|pattern| pattern.eq_ignore_ascii_case(ANY_TEXT)) => {
                "text/plain".into()
            }
            Found::Text(found) => return Err(FileProblem::Type(Private(found))),
            Found::Binary(found) if accepts(found) => found.into(),
            Found::Binary(found) => return Err(FileProblem::Type(Private(found.into()))),
        };
        Ok(File { name: Private(plain_name(&file.name.0)), media_type: Private(media_type), bytes: file.bytes })
    }
}

/// No path, and one line.
pub fn plain_name(name: &str) -> String {
    let name = name.rsplit(['/', '\\']).next().unwrap_or_default().trim_start_matches('.');
    let name: String = name.chars().filter(|c| !c.is_control()).take(MAX_NAME_CHARS).collect();
    if name.is_empty() { "file".into() } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR";
    const ZIP: &[u8] = b"PK\x03\x04\x14\0\0\0";
    const COMPOUND: &[u8] = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0\0\0";

    fn admit(types: &[&str], name: &str, label: &str, bytes: &[u8]) -> Result<File, FileProblem> {
        let file = File { name: Private(name.into()), media_type: Private(label.into()), bytes: Private(bytes.into()) };
        FilePolicy { max_bytes: 200, types: types.iter().map(ToString::to_string).collect() }.admit(file)
    }

    #[test]
    fn by_default_what_people_share_passes_unchanged_and_programs_do_not() {
        let opus = [&b"OggS\0\x02"[..], &[0; 22], b"OpusHead\x01\x01"].concat();
        let log_with_a_hole = [&[b'a'; 150][..], b"\0\n"].concat();
        for (name, label, bytes, expected) in [
            ("a.jpg", "image/jpeg", PNG, Ok("image/png")),
            ("a.heic", "", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic\0\0\0\0", Ok("image/heic")),
            ("a", "", b"%PDF-1.7\n", Ok("application/pdf")),
            ("a.pdf", "", b"\xef\xbb\xbf%PDF-1.7\n\0\x01\n%%EOF\n", Ok("application/pdf")),
            ("a.py", "text/x-python", b"assert data.startswith('%PDF-')", Ok("text/x-python")),
            ("a.CSV", "application/vnd.ms-excel", b"BMI;Z\xfcrich \x80\r\n", Ok("text/csv")),
            ("a.csv", "", b"\xff\xfea\0\t\0b\0", Ok("text/csv")),
            ("a.txt", "", b"\x93\xfa\x96\x7b\x8c\xea", Ok("text/plain")),
            ("a.log", "", b"\x1b[31mred\x1b[0m\x07", Ok("text/plain")),
            ("a.log", "", &log_with_a_hole, Ok("text/plain")),
            ("notes", "Text/Plain; charset=utf-8", b"hello", Ok("text/plain")),
            ("a.ts", "video/mp2t", b"let a = 1;", Ok("text/plain")),
            ("a.sh", "application/x-sh", b"#!/bin/sh\n", Ok("text/plain")),
            ("a.png", "image/png", b"not an image", Ok("text/plain")),
            ("a.ogg", "audio/ogg", &opus, Ok("audio/ogg")),
            ("a.m4a", "audio/mp4", b"\0\0\0\x18ftypisom\0\0\0\0", Ok("audio/mp4")),
            ("a.zip", "application/x-zip-compressed", ZIP, Ok("application/zip")),
            ("a.xlsx", "", ZIP, Ok("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet")),
            ("a.xls", "", COMPOUND, Ok("application/vnd.ms-excel")),
            ("a.mp4", "video/mp4", b"\0\0\0\x18ftypisom\0\0\0\0", Err("video/mp4")),
            ("a.txt", "text/plain", b"MZ\x90\0\x03\0", Err("application/vnd.microsoft.portable-executable")),
            ("a.jar", "", ZIP, Err("application/java-archive")),
            ("a.msi", "", COMPOUND, Err("application/x-msi")),
            ("a", "image/png", b"\0\x01\x02\x03", Err("application/octet-stream")),
        ] {
            let expected = expected.map(|found| (found.to_owned(), bytes.to_vec()));
            let found = admit(&DEFAULT_TYPES, name, label, bytes).map(|file| (file.media_type.0, file.bytes.0));
            assert_eq!(found, expected.map_err(|found| FileProblem::Type(Private(found.into()))), "{name}");
        }
    }

    #[test]
    fn an_operators_list_takes_patterns_and_other_names_and_nothing_more() {
        for (pattern, name, label, bytes, is_accepted) in [
            ("Image/*", "a", "", PNG, true),
            ("image/*", "a", "image/png", b"text", false),
            ("application/x-zip-compressed", "a", "", ZIP, true),
            ("application/x-yaml", "a.yml", "application/x-yaml", b"a: 1", true),
            ("text/plain", "a.html", "text/html", b"<html>", false),
            ("*/*", "a", "", b"\0\x01", true),
        ] {
            assert_eq!(admit(&[pattern], name, label, bytes).is_ok(), is_accepted, "{pattern}");
        }
    }

    #[test]
    fn a_name_is_never_a_path_and_the_cap_is_exact() {
        assert_eq!(admit(&[ANY_TEXT], "../../.ssh/id\n.txt", "", &[b'a'; 200]).unwrap().name.0, "id.txt");
        assert_eq!(admit(&[ANY_TEXT], "a.txt", "", &[b'a'; 201]), Err(FileProblem::TooLarge));
    }
}
