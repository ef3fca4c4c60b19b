//! The `rolecall` command: parses the command line and assembles the parts.

mod admin;
mod adopt;
mod attach;
mod cli;
mod config;
mod convert;
mod credentials;
mod demo;
mod forward;
mod input;
mod kube_flags;
mod logging;
mod memory;
mod output;
mod pod;
mod prometheus;
mod proxy;
#[cfg(test)]
mod reference;
mod render;
mod replace;
mod restart;
mod run;
mod signals;
mod startup;
mod status;
mod steer;
mod switchover;
mod usage;

use std::path::Path;
use std::process::ExitCode;

use clap::CommandFactory;
use cli::{Cli, Command};

fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // So that the usage lines read as the user typed it.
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
        Command::Proxy(flags) => proxy::run(*flags).await,
        Command::Status(flags) => status::run(*flags).await,
        Command::Switchover(flags) => switchover::run(*flags).await,
        Command::Replace(flags) => replace::run(flags).await,
        Command::Restart(flags) => steer::restart(flags).await,
        Command::Pause(flags) => steer::set_paused(flags, true).await,
        Command::Resume(flags) => steer::set_paused(flags, false).await,
        Command::PortForward(flags) => forward::run(flags).await,
        Command::Adopt(flags) => adopt::run(flags).await,
        Command::Attach(flags) => attach::run(*flags).await,
        Command::Run(flags) => run::run(*flags).await,
        Command::MarkNotServed(flags) => status::not_served::run(flags).await,
        Command::Render(flags) => render::run(flags),
        Command::Convert(flags) => convert::run(flags),
        Command::Crd => output::print(&rolecall_api::resource::crd_yaml()?).map(|()| ExitCode::SUCCESS),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rolecall", &mut script);
            output::print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
        }
        Command::Pod(command) => pod::run(command).await,
        Command::Demo(flags) => demo::run(flags).await,
    }
}
