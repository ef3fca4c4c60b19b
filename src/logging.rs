//! Logs, on standard error.
//!
//! A thread of their own writes them: a reader that stalls must not stall routing.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use rolecall_api::redact::mask_urls;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::{LogFormat, LogLevel};

/// Lines beyond this many unwritten ones are dropped.
const QUEUE: usize = 4096;
const LONGEST_FLUSH: Duration = Duration::from_secs(1);

static LINES: OnceLock<SyncSender<Message>> = OnceLock::new();

enum Message {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

struct Queue;

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LINES.get().map(|lines| lines.try_send(Message::Line(line.into())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start(format: LogFormat, level: LogLevel) -> io::Result<()> {
    let (lines, queued) = sync_channel(QUEUE);
    std::thread::Builder::new().name("log".into()).spawn(move || {
        for message in queued {
            match message {
                Message::Line(line) => _ = io::stderr().write_all(&line),
                Message::Flush(done) => _ = done.send(()),
            }
        }
    })?;
    LINES.get_or_init(|| lines);
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let layer = tracing_subscriber::fmt::layer().with_writer(|| Queue).with_target(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // Libraries' debug output is not ours to vouch for: it could show what we send.
    let filter = Targets::new().with_target("rolecall", level).with_default(level.min(Level::WARN));
    tracing_subscriber::registry().with(layer.with_filter(filter)).try_init().map_err(io::Error::other)
}

/// Reports the error that ends the program, as a log line if logging has started.
pub fn fatal(error: &anyhow::Error) {
    // It may quote names from a file or a server, and a terminal would obey what they hold.
    let message = mask_urls(&format!("{error:#}")).replace(|it: char| it.is_control() && it != '\n', " ");
    match LINES.get() {
        Some(_) => tracing::error!("{message}"),
        None => _ = writeln!(io::stderr(), "error: {message}"),
    }
}

/// Waits, briefly, for queued lines to be written.
pub fn flush() {
    let Some(lines) = LINES.get() else { return };
    let (done, flushed) = sync_channel(1);
    let deadline = Instant::now() + LONGEST_FLUSH;
    while lines.try_send(Message::Flush(done.clone())).is_err() && Instant::now() < deadline {
        std::thread::yield_now();
    }
    let _ = flushed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
}
