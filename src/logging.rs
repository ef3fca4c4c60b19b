//! Writes the log to standard error, from a thread of its own, so that a stalled reader cannot stall routing.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::Duration;

use rolecall_api::redact::printable;
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::flags::{LogFormat, LogLevel};

/// The log drops lines while this many are unwritten.
const MAX_QUEUED_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping the guard flushes the log.
static GUARD: Mutex<Option<WorkerGuard>> = Mutex::new(None);

pub fn start(format: LogFormat, level: LogLevel) -> io::Result<()> {
    let (queue, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_QUEUED_LINES)
        .thread_name("log")
        .finish(io::stderr());
    _ = GUARD.lock().map(|mut slot| *slot = Some(guard));
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let layer = tracing_subscriber::fmt::layer().with_writer(queue).with_target(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // A library's debug output could show what we send, passwords included.
    let filter = Targets::new().with_target("rolecall", level).with_default(level.min(Level::WARN));
    tracing_subscriber::registry().with(layer.with_filter(filter)).try_init().map_err(io::Error::other)
}

/// Reports an error as a log line if logging has started, and as plain text otherwise.
pub fn report(error: &anyhow::Error) {
    match tracing::dispatcher::has_been_set() {
        true => tracing::error!("{}", printable(error)),
        false => _ = writeln!(io::stderr(), "error: {}", printable(error)),
    }
}

/// Waits for the queued lines to be written. If the queue is full, the guard prints a complaint, which can block too.
pub async fn flush() {
    let drop_guard = tokio::task::spawn_blocking(|| _ = GUARD.lock().map(|mut slot| slot.take()));
    _ = tokio::time::timeout(FLUSH_TIMEOUT, drop_guard).await;
}
