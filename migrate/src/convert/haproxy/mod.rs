//! Converts a haproxy.cfg with a Redis role check into a file for `rolecall proxy --config`.
//!
//! `file` parses it, and `layout` finds the sections of one Redis. `servers`, `listeners`, `tls` and `limits` each
//! convert one part, and `report` collects the output and names whatever is left.

mod address;
mod check;
mod commands;
mod file;
mod layout;
mod limits;
mod listeners;
mod report;
mod servers;
mod tls;
mod words;

use anyhow::Result;
use check::Credential;
use file::ConfigFile;
pub use file::is_config;
use itertools::Itertools;
use layout::Layout;
use report::ConversionReport;
use servers::{Pool, ServerPools};

use super::{Conversion, ConvertOptions};

pub fn convert(text: &str, options: &ConvertOptions) -> Result<Conversion> {
    let file = ConfigFile::parse(text, &options.environment)?;
    let layout = Layout::find(&file, options.section.as_deref())?;
    let (mut report, mut used) = (ConversionReport::default(), layout.sections());
    report.comment("Converted from a haproxy.cfg. Run it with: rolecall proxy --config FILE");

    let listener = listeners::first(&file, &layout.frontends, &mut report)?;
    let (port, listener_tls) =
        (listener.as_ref().map(|it| it.endpoint.port()), listener.as_ref().and_then(|it| it.tls.as_ref()));
    match &listener {
        Some(listener) => report.set("listen", listener.endpoint.to_string()),
        None => report
            .advise("no TCP bind leads to the master, so the proxy listens on 127.0.0.1:6379; see listen"),
    }
    match listeners::first(&file, &layout.read_frontends, &mut report)? {
        Some(reads) if reads.tls.as_ref() != listener_tls => {
            report.skip(
                reads.line,
                "the bind for replicas",
                "read-listen cannot differ from listen in its TLS",
            );
        }
        Some(reads) => report.set("read-listen", reads.endpoint.to_string()),
        None => {}
    }
    let admin = listeners::admin(&file, &used, &mut report)?;
    used.extend(admin);

    let servers = ServerPools::read(&layout, port, &mut report)?;
    for (key, pool) in [("backend", &servers.redis), ("sentinel", &servers.sentinels)] {
        if !pool.endpoints.is_empty() {
            report.set(key, pool.endpoints.iter().map(ToString::to_string).collect_vec());
        }
    }
    servers.group.iter().for_each(|group| report.set("master-name", group.as_str()));
    write_login("", &servers.redis, options.password_file.as_deref(), &mut report);
    write_login("sentinel-", &servers.sentinels, options.sentinel_password_file.as_deref(), &mut report);
    tls::write(listener_tls, &servers, &mut report);
    limits::write(&file, &layout, &mut report)?;

    layout.carry_routes(servers.sentinels.endpoints.len());
    report.skip_rest(&file, &used);
    Ok(report.finish())
}

/// `prefix` is that of the keys, and of the flag.
fn write_login(prefix: &str, pool: &Pool, path: Option<&str>, report: &mut ConversionReport) {
    let variable = |name: &str| format!("ROLECALL_{prefix}{name}").to_ascii_uppercase().replace('-', "_");
    let source = |credential: &Credential, what: &str| match credential {
        Credential::Variable(name) => format!("the value of {name}"),
        _ => format!("the {what} that the {}check sends", prefix.replace("sentinel-", "Sentinel ")),
    };
    let login = pool.login.as_ref();
    match login.and_then(|login| login.username.as_ref()) {
        Some(Credential::Literal(name)) => {
            report.set(&format!("{prefix}username"), String::from_utf8_lossy(name))
        }
        Some(other) => report.advise(&format!("set {} to {}", variable("username"), source(other, "user"))),
        None => {}
    }
    let (flag, password) = (format!("--{prefix}password-file"), login.map(|login| &login.password));
    let set_it = |password| format!("set {} to {}", variable("password"), source(password, "password"));
    match (password, path) {
        (Some(Credential::Literal(password)), Some(path)) => {
            report.set(&format!("{prefix}password-file"), path);
            report.passwords.push((path.into(), password.clone()));
        }
        (Some(password @ Credential::Literal(_)), None) => {
            report.advise(&format!("{}, or convert with {flag} FILE", set_it(password)));
        }
        (Some(password), Some(_)) => {
            report.advise(&format!(
                "{flag} is not written, since the input lacks the password: {}",
                set_it(password)
            ));
        }
        (Some(password), None) => report.advise(&set_it(password)),
        (None, Some(_)) => report.advise(&format!("{flag} is not written, since no such check logs in")),
        (None, None) => {}
    }
}
