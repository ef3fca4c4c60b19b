//! Finds the addresses to listen on: for the master, for reads, and for metrics and health.

use anyhow::{Context, Result, anyhow};
use rolecall_api::text::or_default;
use rolecall_redis::endpoint::Endpoint;

use super::address::{Address, LineOptions};
use super::file::{ConfigFile, ConfigLine, Section};
use super::layout;
use super::report::ConversionReport;
use super::tls::FrontendTls;

const EXPORTER: &str = "prometheus-exporter";

pub struct Listener<'a> {
    pub line: &'a ConfigLine,
    pub endpoint: Endpoint,
    pub tls: Option<FrontendTls>,
}

/// Returns the first TCP address of these frontends, and names the others in a note.
pub fn first<'a>(
    file: &ConfigFile,
    frontends: &[&'a Section],
    report: &mut ConversionReport,
) -> Result<Option<Listener<'a>>> {
    let mut chosen = None;
    for line in frontends.iter().flat_map(|frontend| frontend.all("bind")) {
        for text in file.expand(line.carry(2).word(1)).with_context(|| line.place())?.split(',') {
            if chosen.is_some() {
                report.skip(line.carry_all(), "a further bind address", "the proxy has one for each purpose");
                continue;
            }
            let Some(endpoint) = endpoint(text).with_context(|| line.place())? else {
                report.skip(line.carry_all(), "a bind address that is not TCP", "");
                continue;
            };
            let mut options = LineOptions::new(file).with(line, 2);
            let tls = FrontendTls::read(line, &mut options)?;
            options.switch("v4v6");
            options.name_rest(report);
            chosen = Some(Listener { line, endpoint, tls });
        }
    }
    Ok(chosen)
}

/// Sets `admin-listen` from the frontend for metrics, or else from that for health, and returns it.
pub fn admin<'a>(
    file: &'a ConfigFile,
    taken: &[&Section],
    report: &mut ConversionReport,
) -> Result<Option<&'a Section>> {
    // A frontend that also relays belongs to some other service.
    let is_free = |section: &&Section| {
        let relays = ["server", "use_backend", "default_backend"].iter().any(|it| section.has(it));
        section.has("bind") && !section.is_among(taken) && !relays
    };
    let with = |text| layout::enabled(file).filter(is_free).find(|section| section.mentions(text));
    let Some(section) = with(EXPORTER).or_else(|| with("monitor-uri")) else { return Ok(None) };
    let Some(listener) = first(file, &[section], report)? else { return Ok(None) };
    if listener.tls.is_some() {
        report.skip(listener.line, "ssl", "the admin endpoint is plain HTTP");
    }
    report.set("admin-listen", listener.endpoint.to_string());
    for line in &section.lines {
        if line.mentions(EXPORTER) {
            report.skip(
                line.carry_all(),
                EXPORTER,
                "/metrics has the proxy's own metrics, under other names",
            );
        } else if line.starts_with(&["monitor-uri", "/healthz"]) || line.word(0) == "mode" {
            line.carry(2);
        }
    }
    Ok(Some(section))
}

fn endpoint(text: &str) -> Result<Option<Endpoint>> {
    let Some(Address { host, port }) = Address::parse(text)? else { return Ok(None) };
    let port = port.context("bind has no port; write ADDRESS:PORT")?;
    let host = or_default(&host, "0.0.0.0");
    Ok(Some(Endpoint::new(host, &port.to_string()).map_err(|error| anyhow!("{error}; correct the address"))?))
}
