//! Parses the command line so that no usage error and no help text shows a password.
//!
//! Any value may be a password in the wrong place, so a usage error repeats none. A value that is plainly a URL with
//! a password is refused here, before a later message or log line can repeat it.

use std::ffi::OsString;

use anyhow::{Result, anyhow};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgMatches, Command, CommandFactory, FromArgMatches};
use itertools::Itertools;
use rolecall_api::redact::MASK;

use crate::cli::Cli;
use crate::flags::is_url_with_password;

const PASSWORD_ADVICE: &str =
    "give a server as --backend HOST:PORT, and its password in --password-file FILE or ROLECALL_PASSWORD";

/// Prints a usage error, the help or the version itself, and then exits.
pub fn parse(arguments: &[OsString]) -> Result<Cli> {
    let mut command = hide_variables(Cli::command());
    let matches = command.try_get_matches_from_mut(arguments).unwrap_or_else(|error| {
        let subcommand = arguments.get(1).and_then(|name| command.find_subcommand(name));
        without_values(error, subcommand.is_some_and(takes_servers)).exit()
    });
    refuse_passwords(&command, &matches)?;
    Ok(Cli::from_arg_matches(&matches)?)
}

/// By default, the help shows the value that each flag's variable has now, which may be a password or a key.
fn hide_variables(command: Command) -> Command {
    let hide = |argument: clap::Arg| {
        let has_variable = argument.get_env().is_some();
        argument.hide_env_values(has_variable)
    };
    command.mut_args(hide).mut_subcommands(hide_variables)
}

fn takes_servers(command: &Command) -> bool {
    command.get_arguments().any(|argument| argument.get_id() == "backend")
}

fn without_values(mut error: clap::Error, takes_servers: bool) -> clap::Error {
    let typed = match error.kind() {
        ErrorKind::UnknownArgument => ContextKind::InvalidArg,
        ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
        _ => ContextKind::InvalidValue,
    };
    // An empty value stays, since it selects the message for a missing one.
    if let Some(text) = error.get(typed).map(ToString::to_string).filter(|text| !text.is_empty()) {
        let shown = flag_name(&text).filter(|_| typed == ContextKind::InvalidArg).unwrap_or(MASK);
        error.insert(typed, ContextValue::String(shown.into()));
    }
    // These tips quote the argument.
    error.remove(ContextKind::Suggested);
    if typed == ContextKind::InvalidArg && takes_servers && error.get(ContextKind::SuggestedArg).is_none() {
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![PASSWORD_ADVICE.into()]));
    }
    error
}

/// Returns the start of a mistyped flag, if that looks like a flag's name.
fn flag_name(argument: &str) -> Option<&str> {
    let name = argument.split(['=', ':', ' ']).next()?;
    let is_name =
        name.len() == 2 || name.bytes().all(|byte| byte.is_ascii_lowercase() || b"-_".contains(&byte));
    (name.starts_with('-') && is_name).then_some(name)
}

fn refuse_passwords(command: &Command, matches: &ArgMatches) -> Result<()> {
    // What follows -- is another program's command line.
    for argument in command.get_arguments().filter(|argument| !argument.is_last_set()) {
        let id = argument.get_id().as_str();
        let values = matches.try_get_raw(id).ok().flatten().into_iter().flatten();
        // A comma in the password has split a list's value in two.
        let whole = values.map(|value| value.to_string_lossy()).join(",");
        if is_url_with_password(id, &whole) {
            let form = argument.get_value_names().and_then(<[_]>::first).map_or(id, |name| name.as_str());
            let (name, advice) = match argument.get_long() {
                Some(flag) => (format!("--{flag}"), format!("write --{flag} {form} without it")),
                None => {
                    (form.into(), format!("{form} is: {}", argument.get_help().cloned().unwrap_or_default()))
                }
            };
            let advice = if takes_servers(command) { PASSWORD_ADVICE } else { &advice };
            return Err(anyhow!("bad {name}: it is a URL with a password; {advice}"));
        }
    }
    let inner =
        matches.subcommand().and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)));
    inner.map_or(Ok(()), |(command, matches)| refuse_passwords(command, matches))
}
