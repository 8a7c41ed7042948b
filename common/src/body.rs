//! HTTP response bodies, read under a cap.

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};

/// Why a body was not read whole.
#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    /// Reading stopped at the cap.
    #[error("the response is over the limit of {0} bytes")]
    TooLarge(usize),
    /// The connection broke or timed out.
    #[error("the response was cut off")]
    CutOff,
}

/// Reads `response`, giving up as soon as it passes `limit` bytes.
pub async fn read_capped(response: reqwest::Response, limit: usize) -> Result<Bytes, BodyError> {
    match Limited::new(reqwest::Body::from(response), limit).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(BodyError::TooLarge(limit)),
        Err(_) => Err(BodyError::CutOff),
    }
}

/// Describes a failed request with its causes, but not its URL, which may hold a credential.
pub fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::new(error.without_url()))
}
