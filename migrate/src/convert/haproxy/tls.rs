//! Converts the TLS settings, for clients and for the servers.
//!
//! Where HAProxy needed no file and we do, the output names one: a proxy that does not start is better than one
//! that speaks plain TCP.

use anyhow::{Context, Result};

use super::address::LineOptions;
use super::file::ConfigLine;
use super::report::ConversionReport;
use super::servers::ServerPools;

const SYSTEM_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

#[derive(PartialEq)]
pub struct FrontendTls {
    certificate: String,
    clients: Option<String>,
}

#[derive(PartialEq)]
pub struct ServerTls {
    authorities: Option<String>,
    name: Option<String>,
    certificate: Option<String>,
    /// Whether HAProxy's checks spoke TLS while it passed the clients' TLS through.
    is_passed_through: bool,
}

impl FrontendTls {
    pub fn read(bind: &ConfigLine, options: &mut LineOptions) -> Result<Option<Self>> {
        if !options.switch("ssl") {
            return Ok(None);
        }
        let missing = |what: &str| format!("{}: the proxy needs one file for {what}; add it", bind.place());
        let certificate = path(options, "crt")?.with_context(|| missing("crt"))?;
        options.has("verify", "none");
        let clients = match options.has("verify", "required") {
            true => Some(path(options, "ca-file")?.with_context(|| missing("ca-file"))?),
            false => None,
        };
        Ok(Some(Self { certificate, clients }))
    }
}

impl ServerTls {
    pub fn read(options: &mut LineOptions, connects_with_tls: bool) -> Result<Option<Self>> {
        let (relays, checks) = (options.switch("ssl"), options.switch("check-ssl"));
        if !relays && !checks && !connects_with_tls {
            return Ok(None);
        }
        options.has("verify", "required");
        let (verified, sent) = (options.value("verifyhost")?, options.value("check-sni")?);
        let is_fixed = options.peek("sni").is_some_and(|it| it.starts_with("str(") && it.ends_with(')'));
        let sni = if is_fixed { options.value("sni")? } else { None };
        let fixed = sni.and_then(|it| Some(it.strip_prefix("str(")?.strip_suffix(')')?.into()));
        Ok(Some(Self {
            authorities: path(options, "ca-file")?,
            name: verified.or(fixed).or(sent),
            certificate: path(options, "crt")?,
            is_passed_through: !relays,
        }))
    }

    /// Servers with different names are each verified by their own.
    pub fn shared_with(mut self, other: Option<&Self>) -> Self {
        self.name.take_if(|name| other.is_some_and(|other| other.name.as_ref() != Some(name)));
        self
    }
}

pub fn write(listener: Option<&FrontendTls>, servers: &ServerPools, report: &mut ConversionReport) {
    if let Some(FrontendTls { certificate, clients }) = listener {
        set_pair("tls", certificate, report);
        clients.iter().for_each(|path| set_path("tls-client-ca-file", path, report));
    }
    let Some(tls) = &servers.redis.tls else {
        if servers.sentinels.tls.is_some() {
            report.advise(
                "TLS to the Sentinels is not carried over: the proxy has it only together with TLS to Redis",
            );
        }
        return;
    };
    if tls.is_passed_through && listener.is_none() {
        report.advise(
            "HAProxy passed the clients' TLS through, and the proxy ends it: put the certificate that they \
             expect in tls.crt and tls.key, beside the TOML file",
        );
        report.set("tls-cert-file", "tls.crt");
        report.set("tls-key-file", "tls.key");
        if tls.certificate.is_some() {
            // Otherwise the proxy's certificate would let in the clients that Redis turned away.
            report.advise("clients need a certificate; if Redis asks for none, remove tls-client-ca-file");
            report.set("tls-client-ca-file", tls.authorities.as_deref().unwrap_or("ca.crt"));
        }
    }
    match &tls.authorities {
        Some(path) => set_path("backend-tls-ca-file", path, report),
        None => {
            report.advise(
                "the servers' certificates are always verified: put their CA in ca.crt, beside the TOML file",
            );
            report.set("backend-tls-ca-file", "ca.crt");
        }
    }
    tls.name.iter().for_each(|name| report.set("backend-tls-name", name.as_str()));
    tls.certificate.iter().for_each(|path| set_pair("backend-tls", path, report));
    if !servers.sentinels.endpoints.is_empty() && servers.sentinels.tls.is_none() {
        report.set("sentinel-tls", false);
    }
}

fn set_pair(prefix: &str, path: &str, report: &mut ConversionReport) {
    report.advise(&format!("if {path} does not hold its key too, correct {prefix}-key-file"));
    set_path(&format!("{prefix}-cert-file"), path, report);
    report.set(&format!("{prefix}-key-file"), path);
}

fn set_path(key: &str, path: &str, report: &mut ConversionReport) {
    if !path.starts_with('/') {
        report.advise(&format!("{path} is now looked for beside the TOML file"));
    }
    report.set(key, path);
}

fn path(options: &mut LineOptions, option: &str) -> Result<Option<String>> {
    let Some(path) = options.value(option)? else { return Ok(None) };
    let base = options.file.global(if option == "crt" { "crt-base" } else { "ca-base" });
    Ok(Some(match base.map(|it| it.carry(2)) {
        _ if path == "@system-ca" => SYSTEM_BUNDLE.into(),
        Some(base) if !path.starts_with('/') => {
            format!("{}/{path}", options.file.value(base, 1)?.trim_end_matches('/'))
        }
        _ => path,
    }))
}
