//! One sidecar's `Open` streams. Each serves one request at a time, and is then kept for the next.

use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::stream::poll_fn;
use sotto_proto::{OpenRequest, OpenResponse};
use tokio::{sync::mpsc, time::timeout};
use tonic::{Request, Response, Status, Streaming};

use super::links::{CALL_TIMEOUT, Client, Reply};

/// Each holds buffers as large as its largest batch.
const MAX_IDLE: usize = 4;

type Stream = (mpsc::Sender<OpenRequest>, Streaming<OpenResponse>);

#[derive(Default)]
pub struct Streams(Mutex<Vec<Stream>>);

impl Streams {
    pub async fn open(&self, client: &Client, request: Request<OpenRequest>) -> Reply<OpenResponse> {
        let (metadata, extensions, request) = request.into_parts();
        // A span is named in a stream's headers, so a traced request needs one of its own.
        let is_shared = metadata.is_empty();
        let kept = is_shared.then(|| self.idle().pop()).flatten();
        let (requests, mut responses) = match kept {
            Some((requests, responses)) => {
                // If the stream has ended, its response says why.
                let _ = requests.try_send(request);
                (requests, responses)
            }
            None => {
                let (requests, mut queue) = mpsc::channel(1);
                let _ = requests.try_send(request);
                let stream = Request::from_parts(metadata, extensions, poll_fn(move |task| queue.poll_recv(task)));
                (requests, client.clone().open(stream).await?.into_inner())
            }
        };
        let response = timeout(CALL_TIMEOUT, responses.message()).await.unwrap_or(Ok(None))?;
        let response = response.ok_or_else(|| Status::unavailable("it did not answer"))?;
        let mut idle = self.idle();
        if is_shared && idle.len() < MAX_IDLE {
            idle.push((requests, responses));
        }
        Ok(Response::new(response))
    }

    /// For when their connection is gone.
    pub fn clear(&self) {
        self.idle().clear();
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Stream>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
