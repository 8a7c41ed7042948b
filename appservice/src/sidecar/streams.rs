//! One sidecar's streams of one kind. Each serves one request at a time, and is then kept for the next.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::links::{CALL_TIMEOUT, Reply};

/// Each holds buffers as large as its largest message.
const MAX_IDLE: usize = 4;

type Idle<Q, A> = Vec<(mpsc::Sender<Q>, Streaming<A>)>;

#[derive(Default)]
pub struct Streams<Q, A>(Mutex<Idle<Q, A>>);

impl<Q, A> Streams<Q, A> {
    /// `start` makes a new stream, if none is idle.
    pub async fn ask<F: Future<Output = Reply<Streaming<A>>>>(
        &self,
        request: Request<Q>,
        start: impl FnOnce(Request<ReceiverStream<Q>>) -> F,
    ) -> Reply<A> {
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
                let (requests, queue) = mpsc::channel(1);
                let _ = requests.try_send(request);
                // Boxed, because it is rare and large.
                let started = Box::pin(start(Request::from_parts(metadata, extensions, queue.into()))).await?;
                (requests, started.into_inner())
            }
        };
        let response = timeout(CALL_TIMEOUT, responses.message()).await.unwrap_or(Ok(None))?;
        let Some(response) = response else {
            // The others would wait as long, where the next sidecar may answer.
            self.clear();
            return Err(Status::aborted("it did not answer"));
        };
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

    fn idle(&self) -> MutexGuard<'_, Idle<Q, A>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
