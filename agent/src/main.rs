//! The `rolecall-agent` program. An init container copies it into each Redis and Sentinel pod.
//!
//! A pod's template calls it as `/rolecall/bin/rolecall pod VERB`, and so may users' own probes. Templates are
//! stored, so a verb may be added but never changed.

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use anyhow::{Result, bail};
use rolecall_api::redact::printable;
use tracing_appender::non_blocking::NonBlockingBuilder;

/// The log drops lines while this many are unwritten, so that a stalled reader cannot stall the agent.
const MAX_QUEUED_LINES: usize = 1024;

fn main() -> ExitCode {
    let (log, _flushed_on_drop) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES).finish(io::stderr());
    tracing_subscriber::fmt().with_writer(log).with_target(false).with_ansi(false).init();
    block_on(run(&std::env::args_os().skip(1).collect::<Vec<_>>())).unwrap_or_else(|error| {
        eprintln!("error: {}", printable(&error));
        ExitCode::FAILURE
    })
}

fn block_on(command: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // Dropping the runtime would wait for the copier of the server's log. That ends only with the server, which in
    // turn may end only with the agent.
    runtime.shutdown_background();
    outcome
}

async fn run(arguments: &[OsString]) -> Result<ExitCode> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    match words[..] {
        ["pod", "launch", "--", _, ..] => return Ok(rolecall_agent::launch(&arguments[3..]).await?.into()),
        ["pod", "alive"] => rolecall_agent::alive().await?,
        ["pod", "ready"] => rolecall_agent::ready().await?,
        ["pod", "stop"] => rolecall_agent::stop().await?,
        _ => bail!(
            "this is the agent of a Redis or Sentinel pod; give it pod alive, pod ready, pod stop or pod launch -- COMMAND"
        ),
    }
    Ok(ExitCode::SUCCESS)
}
