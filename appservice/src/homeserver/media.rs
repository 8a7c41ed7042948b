//! The media repository.

use reqwest::{Method, header::CONTENT_TYPE};
use serde::Deserialize;
use sotto_common::{
    body::read_capped,
    homeserver::{json, send_following_one_redirect},
};

use super::{Homeserver, Result};
use crate::model::UserId;

impl Homeserver {
    /// Returns the `mxc://` address. The file's name is left out, because it would be stored in the clear.
    pub async fn upload(&self, ghost: &UserId, media_type: &str, bytes: Vec<u8>) -> Result<String> {
        #[derive(Deserialize)]
        struct Uploaded {
            content_uri: String,
        }
        let request = self.request(ghost, Method::POST, "media/v3", &["upload"]).header(CONTENT_TYPE, media_type);
        Ok(json::<Uploaded>(request.body(bytes)).await?.content_uri)
    }

    /// Stops reading at `limit`. `None` if `url` is no `mxc://` address.
    pub async fn download(&self, ghost: &UserId, url: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        let Some((server, media)) = url.strip_prefix("mxc://").and_then(|rest| rest.split_once('/')) else {
            return Ok(None);
        };
        let request = self.request(ghost, Method::GET, "client/v1", &["media", "download", server, media]);
        let response = send_following_one_redirect(request).await?;
        Ok(Some(read_capped(response, limit).await?.into()))
    }
}
