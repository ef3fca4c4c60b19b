//! Converts timeouts and counts.
//!
//! Only those that mean the same here are carried over. The others have a lookalike that does not: `timeout check`
//! is no `suspect-after`, `timeout queue` is no `hold-timeout`, and `hard-stop-after` is no `drain-timeout`.

use std::time::Duration;

use anyhow::{Context, Result};
use itertools::{Itertools, chain};

use super::file::{ConfigFile, ConfigLine};
use super::layout::Layout;
use super::report::ConversionReport;

/// The longest time that the proxy accepts.
const MAX_TIME: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_THREADS: u32 = 1024;

pub fn write(file: &ConfigFile, layout: &Layout, report: &mut ConversionReport) -> Result<()> {
    if let Some(line) =
        layout.frontends.first().and_then(|frontend| file.setting(frontend, &["timeout", "client-hs"]))
    {
        match time(file, line, 2)? {
            Duration::ZERO => report.skip(line, "timeout client-hs", "a handshake always has a time limit"),
            time => set_time("handshake-timeout", line, time, report),
        }
    }
    if let Some(line) = file.global("grace") {
        set_time("drain-delay", line, time(file, line, 1)?, report);
    }
    if let Some(most) = max_clients(file, layout)? {
        report.advise("clients beyond max-clients get an error, whereas HAProxy let them wait");
        report.set("max-clients", most);
    }
    if let Some(threads) = limit(file, file.global("nbthread"))? {
        report.set("threads", threads.min(MAX_THREADS));
    }
    Ok(())
}

/// Our one limit covers both ports.
fn max_clients(file: &ConfigFile, layout: &Layout) -> Result<Option<u32>> {
    let frontends = chain(layout.frontends.first(), layout.read_frontends.first());
    let each: Vec<_> = frontends.map(|it| limit(file, file.setting(it, &["maxconn"]))).try_collect()?;
    let sum = each.into_iter().fold_options(0, u32::saturating_add);
    Ok(chain(sum.filter(|sum| *sum > 0), limit(file, file.global("maxconn"))?).min())
}

fn set_time(key: &str, line: &ConfigLine, time: Duration, report: &mut ConversionReport) {
    let within = time.min(MAX_TIME);
    let shown = humantime::format_duration(within).to_string();
    if within != time {
        report.skip(line, "its value", &format!("{key} is {shown}, the nearest that the proxy takes"));
    }
    report.set(key, shown);
}

/// Zero means no limit.
fn limit(file: &ConfigFile, line: Option<&ConfigLine>) -> Result<Option<u32>> {
    let Some(line) = line else { return Ok(None) };
    let count = file.value(line.carry(2), 1)?.parse().ok();
    let count =
        count.with_context(|| format!("{}: write {} and a whole number", line.place(), line.word(0)))?;
    Ok((count > 0).then_some(count))
}

/// Parses a time, which is in milliseconds unless it has a unit.
fn time(file: &ConfigFile, line: &ConfigLine, index: usize) -> Result<Duration> {
    let text = file.value(line.carry(index + 1), index)?;
    let unit = text.trim_start_matches(|it: char| it.is_ascii_digit());
    let time = match unit {
        "" => humantime::parse_duration(&format!("{text}ms")).ok(),
        "us" | "ms" | "s" | "m" | "h" | "d" => humantime::parse_duration(&text).ok(),
        _ => None,
    };
    time.with_context(|| format!("{}: write a whole number and one of us, ms, s, m, h and d", line.place()))
}
