//! The `rolecall` program, which is also the kubectl plugin.
//!
//! [`cli`] parses the command line, and [`commands`] has one module for each command. The commands that serve clients
//! are built from [`daemon`] and [`config`], and those that reach a cluster from [`plugin`].

mod cli;
mod commands;
mod config;
mod daemon;
mod flags;
mod input;
mod logging;
mod output;
mod plugin;
mod signals;

use std::path::Path;
use std::process::ExitCode;

use clap::CommandFactory;
use cli::{Cli, Command};

use crate::cli::usage;
use crate::commands::{
    adopt, attach, convert, demo, mark_not_served, pause_restart, pod, port_forward, render, replace, run,
    status, switchover,
};
use crate::daemon::standalone;

fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // This makes the usage lines read as the user typed the command.
    if let Some(program) = arguments.first_mut().filter(|it| Path::new(it).ends_with("kubectl-rolecall")) {
        *program = "kubectl rolecall".into();
    }
    let parsed = usage::parse(&arguments);
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else {
        eprintln!("error: cannot start the runtime; raise the limit on open files (ulimit -n)");
        return ExitCode::FAILURE;
    };
    let outcome = parsed.and_then(|Cli { command }| runtime.block_on(run(command)));
    let code = outcome.inspect_err(logging::report).unwrap_or(ExitCode::FAILURE);
    runtime.block_on(logging::flush());
    // A DNS lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    code
}

async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Proxy(flags) => standalone::serve(config::for_proxy(*flags)?, None).await,
        Command::Status(flags) => return status::run(*flags).await,
        Command::Switchover(flags) => return switchover::run(*flags).await,
        Command::Replace(flags) => replace::run(flags).await,
        Command::Restart(flags) => pause_restart::restart(flags).await,
        Command::Pause(flags) => pause_restart::set_paused(flags, true).await,
        Command::Resume(flags) => pause_restart::set_paused(flags, false).await,
        Command::PortForward(flags) => port_forward::run(flags).await,
        Command::Adopt(flags) => adopt::run(flags).await,
        Command::Attach(flags) => attach::run(*flags).await,
        Command::Run(flags) => run::run(*flags).await,
        Command::MarkNotServed(flags) => mark_not_served::run(flags).await,
        Command::Render(flags) => render::run(flags),
        Command::Convert(flags) => convert::run(flags),
        Command::Crd => output::print(&rolecall_api::resource::crd_yaml()?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rolecall", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
        Command::Pod(command) => pod::run(command).await,
        Command::Demo(flags) => demo::run(flags).await,
    }?;
    Ok(ExitCode::SUCCESS)
}
