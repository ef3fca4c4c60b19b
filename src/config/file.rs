//! The TOML configuration file. Its keys are the flags' names.
//!
//! No error quotes a value or a line of it, in case someone has put a password there.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use itertools::Itertools;
use toml::de::{DeTable, DeValue};

use crate::flags::{self, ProxyFlags, is_url_with_password};
use crate::input::read_text;

const MAX_MEBIBYTES: u64 = 1;

/// Fills in the flags that are not set.
pub fn fill(flags: &mut ProxyFlags, path: &Path) -> Result<()> {
    let name = path.display();
    let text = read_text(
        File::open(path),
        &format!("--config {name}"),
        MAX_MEBIBYTES,
        "give the path of a TOML file",
    )?;
    apply(flags, &text, path.parent().unwrap_or(Path::new("")))
        .map_err(|(line, error)| anyhow!("{name}, line {line}: {error}"))
}

pub(super) fn apply(flags: &mut ProxyFlags, text: &str, folder: &Path) -> Result<(), (usize, String)> {
    let line = |offset: usize| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
    let table = DeTable::parse(text).map_err(|error| {
        let message =
            format!("not valid TOML ({}); write each key once, as key = \"value\"", error.message().trim());
        (line(error.span().map_or(0, |span| span.start)), message)
    })?;
    for (key, value) in table.get_ref() {
        set(flags, key.get_ref(), value.get_ref(), folder)
            .map_err(|error| (line(key.span().start), error))?;
    }
    Ok(())
}

fn set(flags: &mut ProxyFlags, key: &str, value: &DeValue<'_>, folder: &Path) -> Result<(), String> {
    let ProxyFlags { serving, backends } = flags;
    if is_url_with_password("", key) || value.as_str().is_some_and(|text| is_url_with_password(key, text)) {
        return Err("it has a URL with a password; write a server as HOST:PORT, and use password-file".into());
    }
    let text = |text: &str| Ok(text.to_owned());
    let path = |text: &str| Ok::<PathBuf, _>(folder.join(text));
    match key {
        "backend" => fill_list(&mut backends.backend, value),
        "sentinel" => fill_list(&mut backends.sentinel, value),
        "master-name" => fill_one(&mut backends.master_name, value, text),
        "username" => fill_one(&mut backends.username, value, text),
        "password-file" => fill_one(&mut backends.password_file, value, path),
        "sentinel-username" => fill_one(&mut backends.sentinel_username, value, text),
        "sentinel-password-file" => fill_one(&mut backends.sentinel_password_file, value, path),
        "suspect-after" => fill_one(&mut backends.suspect_after, value, flags::duration),
        "max-replica-lag" => fill_one(&mut backends.max_replica_lag, value, flags::duration),
        "listen" => fill_one(&mut serving.listen, value, text),
        "read-listen" => fill_one(&mut serving.read_listen, value, text),
        "admin-listen" => fill_one(&mut serving.admin_listen, value, text),
        "hold-timeout" => fill_one(&mut serving.hold_timeout, value, flags::duration),
        "max-clients" => fill_one(&mut serving.max_clients, value, flags::count),
        "threads" => fill_one(&mut serving.threads, value, flags::count),
        "durability" => fill_one(&mut serving.durability, value, flags::durability),
        "share" => fill_switch(&mut serving.share, value),
        "treat-clients-as-local" => fill_switch(&mut serving.treat_clients_as_local, value),
        "login-timeout" => fill_one(&mut serving.login_timeout, value, flags::duration),
        "tls-cert-file" => fill_one(&mut serving.tls.tls_cert_file, value, path),
        "tls-key-file" => fill_one(&mut serving.tls.tls_key_file, value, path),
        "tls-client-ca-file" => fill_one(&mut serving.tls.tls_client_ca_file, value, path),
        "handshake-timeout" => fill_one(&mut serving.tls.handshake_timeout, value, flags::duration),
        "backend-tls-ca-file" => fill_one(&mut backends.tls.backend_tls_ca_file, value, path),
        "backend-tls-name" => fill_one(&mut backends.tls.backend_tls_name, value, text),
        "backend-tls-cert-file" => fill_one(&mut backends.tls.backend_tls_cert_file, value, path),
        "backend-tls-key-file" => fill_one(&mut backends.tls.backend_tls_key_file, value, path),
        "sentinel-tls" => fill_switch(&mut backends.tls.sentinel_tls, value),
        "drain-delay" => fill_one(&mut serving.drain_delay, value, flags::duration),
        "drain-timeout" => fill_one(&mut serving.drain_timeout, value, flags::duration),
        "log-format" => fill_one(&mut serving.log_format, value, choice),
        "log-level" => fill_one(&mut serving.log_level, value, choice),
        _ => return Err(unknown_key(key, value)),
    }
    .map_err(|error| format!("bad {key}: {error}"))
}

/// The value is checked even when a flag overrides it.
fn fill_one<T>(
    slot: &mut Option<T>,
    value: &DeValue<'_>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<(), String> {
    let parsed = match value {
        DeValue::String(text) => parse(text),
        DeValue::Integer(number) if number.radix() == 10 => parse(number.as_str()),
        _ => Err("write one value, in quotes unless it is a whole number".into()),
    }?;
    slot.get_or_insert(parsed);
    Ok(())
}

fn fill_switch(slot: &mut Option<bool>, value: &DeValue<'_>) -> Result<(), String> {
    slot.get_or_insert(value.as_bool().ok_or("write true or false, without quotes")?);
    Ok(())
}

fn fill_list(slot: &mut Vec<String>, value: &DeValue<'_>) -> Result<(), String> {
    let texts: Option<Vec<_>> = match value {
        DeValue::Array(items) => items.iter().map(|item| item.get_ref().as_str()).collect(),
        one => one.as_str().map(|text| text.split(',').collect()),
    };
    let texts = texts.ok_or("write a list, such as [\"10.0.0.1:6379\", \"10.0.0.2:6379\"]")?;
    if slot.is_empty() {
        slot.extend(texts.into_iter().map(str::to_owned));
    }
    Ok(())
}

fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text, true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        format!("write one of {}", values.map(|value| value.get_name().to_owned()).join(", "))
    })
}

fn unknown_key(key: &str, value: &DeValue<'_>) -> String {
    let likeness = |known: &String| strsim::jaro_winkler(&key.to_lowercase(), known);
    let closest = keys()
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .filter(|known| likeness(known) > 0.8);
    match closest {
        _ if value.is_table() => format!("unknown section {key:?}; put every key at the top level"),
        _ if key.ends_with("password") => format!(
            "unknown key {key:?}; keep the password in a file, and name that in {}-file",
            key.replace('_', "-")
        ),
        Some(known) => format!("unknown key {key:?}; did you mean {known:?}?"),
        None => format!("unknown key {key:?}; the keys are {}", keys().join(", ")),
    }
}

fn keys() -> Vec<String> {
    let command = ProxyFlags::augment_args(clap::Command::new(""));
    let flags = command.get_arguments().filter_map(clap::Arg::get_long);
    flags.filter(|key| *key != "config").map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unset() -> ProxyFlags {
        ProxyFlags { serving: Default::default(), backends: Default::default() }
    }

    fn error(text: &str) -> (usize, String) {
        apply(&mut unset(), text, Path::new("")).unwrap_err()
    }

    #[test]
    fn every_flag_is_a_key() {
        for key in keys() {
            let misfit = if ["share", "sentinel-tls", "treat-clients-as-local"].contains(&&*key) {
                "1"
            } else {
                "true"
            };
            assert!(error(&format!("{key} = {misfit}")).1.starts_with(&format!("bad {key}: write")), "{key}");
        }
    }

    #[test]
    fn flags_win_and_paths_are_relative_to_the_file() {
        let mut flags = unset();
        flags.backends.backend = vec!["flag:1".into()];
        flags.serving.listen = Some("flag:2".into());
        let text = "backend = ['file:1']\nlisten = 'file:2'\npassword-file = 'pw'\nmax-clients = 1_000";
        apply(&mut flags, text, Path::new("/etc")).unwrap();
        assert_eq!(flags.backends.backend, ["flag:1"]);
        assert_eq!(flags.serving.listen.as_deref(), Some("flag:2"));
        assert_eq!(flags.backends.password_file, Some("/etc/pw".into()));
        assert_eq!(flags.serving.max_clients.map(usize::from), Some(1000));
    }

    #[test]
    fn errors_give_the_line_and_the_fix_but_no_value() {
        for (line, fix) in [
            ("hold_timeout = 'hunter2'", "did you mean \"hold-timeout\""),
            ("hold-timeout = 15", "such as 15s"),
            ("log-level = 'hunter2'", "error, warn, info, debug"),
            ("password = 'hunter2'", "password-file"),
            ("password = hunter2", "key = \"value\""),
            ("[proxy]", "top level"),
            ("zzz = 1", "the keys are listen,"),
        ] {
            let (number, message) = error(&format!("\u{feff}# comment\r\n{line}\r\n"));
            assert!(
                number == 2 && message.contains(fix) && !message.contains("hunter2"),
                "{number} {message}"
            );
        }
    }
}
