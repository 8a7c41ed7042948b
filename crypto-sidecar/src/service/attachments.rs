//! File encryption. A file has a key of its own, so no ghost is involved.

use std::io::Read;

use matrix_sdk_crypto::{AttachmentDecryptor, AttachmentEncryptor};
use sotto_proto::{Attachment, SealedAttachment};

pub fn seal(attachment: Attachment) -> Option<SealedAttachment> {
    let (mut plain, mut data) = (&attachment.data[..], Vec::with_capacity(attachment.data.len()));
    let mut encryptor = AttachmentEncryptor::new(&mut plain);
    encryptor.read_to_end(&mut data).ok()?;
    Some(SealedAttachment { data, file: serde_json::to_string(&encryptor.finish()).ok()? })
}

/// The hash is checked at the end of the file, so nothing is returned before that.
pub fn open(sealed: SealedAttachment) -> Option<Attachment> {
    let (mut encrypted, mut data) = (&sealed.data[..], Vec::with_capacity(sealed.data.len()));
    let mut decryptor = AttachmentDecryptor::new(&mut encrypted, serde_json::from_str(&sealed.file).ok()?).ok()?;
    decryptor.read_to_end(&mut data).ok()?;
    Some(Attachment { data })
}
