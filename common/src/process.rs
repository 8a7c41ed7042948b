//! How a Sotto process starts, logs and stops.

use std::{
    io::{self, Read},
    process::ExitCode,
};

use anyhow::Result;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use secrecy::zeroize::Zeroizing;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// The media type of both processes' metrics.
pub const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const MAX_SECRET_BYTES: usize = 4_096;
/// For the disk, name lookups and standard output. Each thread keeps memory of its own.
const MAX_BLOCKING_THREADS: usize = 8;

/// What a command was asked about does not exist. Its exit code is 3, where other failures have 1 and misuse has 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotFound(pub String);

/// Runs a command to its end, and reports its failure on standard error.
pub fn run(command: impl Future<Output = Result<()>>) -> ExitCode {
    // A panic's message may quote the text that caused it.
    std::panic::set_hook(Box::new(|panic| match panic.location() {
        Some(place) => eprintln!("panic at {place}"),
        None => eprintln!("panic"),
    }));
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    give_large_buffers_back();
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .enable_all()
            .build()?;
        let result = runtime.block_on(command);
        // A write to a standard output that nobody reads would never return.
        runtime.shutdown_background();
        result
    };
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(if error.is::<NotFound>() { 3 } else { 1 })
        }
    }
}

/// Once glibc has freed one large buffer, it keeps later ones of that size in each thread's heap, and a burst of files
/// leaves the process twice as large for good. A fixed threshold turns that off.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
fn give_large_buffers_back() {
    // SAFETY: `mallopt` takes two integers and changes only the allocator's settings. No other thread has started.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10) };
}

/// Logs to standard error. Libraries stay silent at every level, because they log bodies and keys.
pub fn start_logging(level: LevelFilter) {
    let output = fmt::layer().with_writer(io::stderr).with_ansi(false);
    tracing_subscriber::registry().with(output).with(Targets::new().with_target("sotto", level)).init();
}

/// Reads a secret from standard input, where no list of processes shows it. A terminal does not echo it.
pub fn read_secret(prompt: &str) -> Result<Zeroizing<String>> {
    let (input, mut secret) = (io::stdin(), Zeroizing::new(String::with_capacity(MAX_SECRET_BYTES)));
    let Ok(echoing) = tcgetattr(&input) else {
        return Ok(input.take(MAX_SECRET_BYTES as u64).read_to_string(&mut secret).map(|_| secret)?);
    };
    let mut silent = echoing.clone();
    silent.local_modes = (silent.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
    tcsetattr(&input, OptionalActions::Now, &silent)?;
    eprint!("{prompt}: ");
    let read = input.read_line(&mut secret);
    tcsetattr(&input, OptionalActions::Now, &echoing)?;
    Ok(read.map(|_| secret)?)
}

/// Resolves on SIGTERM or SIGINT, or, when `supervised`, once the supervisor closes standard input.
pub fn stop_requested(supervised: bool) -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (closed, on_closed) = tokio::sync::oneshot::channel();
    if supervised {
        // Not tokio's standard input: its read would hold up the runtime's shutdown.
        std::thread::spawn(move || closed.send(io::copy(&mut io::stdin(), &mut io::sink())));
    }
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            Ok(_) = on_closed => {}
        }
    })
}
