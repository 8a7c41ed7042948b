//! The key under which the ledger's content is encrypted. It never enters the database.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use secrecy::ExposeSecret;
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use sotto_common::key_file::Key;

/// A column that holds message content.
#[derive(Clone, Copy)]
pub struct Column {
    pub table: &'static str,
    pub name: &'static str,
    /// The two columns that identify a row. The first has an index.
    pub row: [&'static str; 2],
}

impl Column {
    pub const PROMPT: Self =
        Self { table: "bridge_delegations", name: "prompt", row: ["matrix_event_id", "ghost_mxid"] };
    pub const PLACEHOLDER: Self = Self { name: "placeholder", ..Self::PROMPT };
    pub const ANSWER: Self =
        Self { table: "bridge_delegation_controls", name: "prompt", row: ["matrix_event_id", "job_id"] };
    pub const MESSAGE: Self = Self { table: "bridge_outbox", name: "content", row: ["marker", "ghost_mxid"] };
    pub const FILE_CHUNK: Self = Self { table: "bridge_file_chunks", name: "content", row: ["marker", "place"] };
    pub const ALL: [Self; 5] = [Self::PROMPT, Self::PLACEHOLDER, Self::ANSWER, Self::MESSAGE, Self::FILE_CHUNK];

    /// This column of the row that has these two values in [`Self::row`].
    pub fn of(self, first: &str, second: impl std::fmt::Display) -> Cell {
        Cell(format!("{}.{} {first} {second}", self.table, self.name))
    }
}

/// Where a value is stored. The value is bound to it, so one that is copied to another row does not open.
pub struct Cell(String);

#[derive(Clone)]
pub struct ContentKey {
    /// GCM-SIV, because a random nonce can repeat when a virtual machine is resumed twice.
    cipher: Arc<LessSafeKey>,
    /// Tells keys apart, and says nothing of them.
    pub name: String,
}

impl ContentKey {
    pub fn new(key: &Key) -> anyhow::Result<Self> {
        let cipher = UnboundKey::new(&AES_256_GCM_SIV, key.expose_secret())?;
        let hash = Sha256::new_with_prefix("sotto ledger key").chain_update(key.expose_secret()).finalize();
        Ok(Self { cipher: Arc::new(LessSafeKey::new(cipher)), name: hex::encode(&hash[..8]) })
    }

    /// In base64: the ciphertext, its tag, and the nonce. `None` only past the cipher's limit of 64 GiB.
    pub fn encrypt(&self, cell: &Cell, mut bytes: Vec<u8>) -> Option<String> {
        let nonce: [u8; NONCE_LEN] = rand::random();
        self.cipher.seal_in_place_append_tag(Nonce::from(&nonce), Aad::from(&cell.0), &mut bytes).ok()?;
        bytes.extend(nonce);
        Some(BASE64_STANDARD.encode(bytes))
    }

    /// `None` if it is damaged, or is from another key or another cell.
    pub fn decrypt(&self, cell: &Cell, stored: &str) -> Option<Vec<u8>> {
        let mut bytes = BASE64_STANDARD.decode(stored).ok()?;
        let (ciphertext, nonce) = bytes.split_last_chunk_mut::<NONCE_LEN>()?;
        let length = self.cipher.open_in_place(Nonce::from(&*nonce), Aad::from(&cell.0), ciphertext).ok()?.len();
        bytes.truncate(length);
        Some(bytes)
    }

    pub fn encrypt_json(&self, cell: &Cell, value: &impl Serialize) -> Option<String> {
        self.encrypt(cell, serde_json::to_vec(value).ok()?)
    }

    pub fn decrypt_json<T: DeserializeOwned>(&self, cell: &Cell, stored: Option<&str>) -> Option<T> {
        serde_json::from_slice(&self.decrypt(cell, stored?)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use sotto_common::key_file;

    use super::*;

    #[test]
    fn a_value_opens_only_under_its_key_and_in_its_cell() {
        let [key, other] = [(); 2].map(|()| ContentKey::new(&key_file::random()).unwrap());
        let cell = Column::PROMPT.of("$e", "@a:x");
        let stored = key.encrypt(&cell, b"words".into()).unwrap();
        assert_eq!(key.decrypt(&cell, &stored).unwrap(), b"words");
        assert_ne!(key.encrypt(&cell, b"words".into()).unwrap(), stored);
        assert_eq!(other.decrypt(&cell, &stored), None);
        for elsewhere in
            [Column::PROMPT.of("$f", "@a:x"), Column::PROMPT.of("$e", "@b:x"), Column::PLACEHOLDER.of("$e", "@a:x")]
        {
            assert_eq!(key.decrypt(&elsewhere, &stored), None);
        }
        assert_eq!([key.decrypt(&cell, &stored[4..]), key.decrypt(&cell, "")], [None, None]);
    }
}
