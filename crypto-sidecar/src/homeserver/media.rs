//! The media repository.

use http::Method;
use ruma::MxcUri;
use sotto_common::{
    body::{BodyError, read_capped},
    homeserver::{Error, send_following_one_redirect},
};

use super::Homeserver;

/// A bundle of over 100,000 room keys.
const MAX_DOWNLOAD_BYTES: usize = 64 << 20;

impl Homeserver {
    /// `None` if it can never be had.
    pub async fn download(&self, url: &MxcUri) -> Result<Option<Vec<u8>>, Error> {
        let Ok((server, media)) = url.parts() else { return Ok(None) };
        let request = self.user_request(Method::GET, "client/v1", &["media", "download", server.as_str(), media]);
        let response = match send_following_one_redirect(request).await {
            Err(error) if error.is_final() => return Ok(None),
            response => response?,
        };
        match read_capped(response, MAX_DOWNLOAD_BYTES).await {
            Err(BodyError::TooLarge(_)) => Ok(None),
            read => Ok(Some(read?.into())),
        }
    }
}
