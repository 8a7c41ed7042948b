//! A socket that sends a call in one write. HTTP/2 flushes three times for each, and each would wake the sidecar.

use std::{
    io::Result,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

/// It puts off a flush for as long as each round of the scheduler adds to it, and its buffer has room.
pub struct Corked<S> {
    socket: BufWriter<S>,
    has_grown: bool,
}

impl<S: AsyncWrite> Corked<S> {
    pub fn new(socket: S) -> Self {
        Self { socket: BufWriter::new(socket), has_grown: false }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Corked<S> {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context, into: &mut ReadBuf) -> Poll<Result<()>> {
        Pin::new(&mut self.socket).poll_read(task, into)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Corked<S> {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        self.has_grown = true;
        Pin::new(&mut self.socket).poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Result<()>> {
        if std::mem::take(&mut self.has_grown) {
            task.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.socket).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(task)
    }
}
