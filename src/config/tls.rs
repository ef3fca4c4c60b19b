//! Checks the TLS flags, and reads the files that they name.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail, ensure};
use rolecall_redis::error::ServerKind;
use rolecall_redis::tls::{Acceptor, Authorities, Certificate, Connector, Failure, Flaw};
use rolecall_redis::transport::Transport;

use super::watched_file::WatchedFile;
use crate::flags::{BackendTlsFlags, ListenerTlsFlags};
use crate::input::read_secret;

/// A system's whole bundle of authorities is a quarter of this size.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub struct ListenerTls {
    pub certificate: WatchedFile<Certificate>,
    pub clients: Option<WatchedFile<Authorities>>,
}

pub struct BackendTls {
    pub servers: WatchedFile<Authorities>,
    pub certificate: Option<WatchedFile<Certificate>>,
    name: Option<String>,
    covers_sentinels: bool,
}

impl ListenerTls {
    pub fn read(flags: ListenerTlsFlags) -> Result<Option<Self>> {
        let pair = pair(["--tls-cert-file", "--tls-key-file"], flags.tls_cert_file, flags.tls_key_file)?;
        let clients = authorities("--tls-client-ca-file", flags.tls_client_ca_file)?;
        ensure!(
            pair.is_some() || clients.is_none(),
            "--tls-client-ca-file needs TLS; give --tls-cert-file and --tls-key-file too"
        );
        Ok(pair.map(|certificate| Self { certificate, clients }))
    }

    pub fn acceptor(&self) -> Result<Acceptor> {
        Ok(Acceptor::new(&self.certificate.value, self.clients.as_ref().map(|it| &it.value))?)
    }
}

impl BackendTls {
    pub fn read(flags: BackendTlsFlags) -> Result<Option<Self>> {
        let names = ["--backend-tls-cert-file", "--backend-tls-key-file"];
        let certificate = pair(names, flags.backend_tls_cert_file, flags.backend_tls_key_file)?;
        let name = flags.backend_tls_name.filter(|name| !name.is_empty());
        let Some(servers) = authorities("--backend-tls-ca-file", flags.backend_tls_ca_file)? else {
            ensure!(
                certificate.is_none() && name.is_none() && flags.sentinel_tls != Some(true),
                "the servers' certificates are always verified; give --backend-tls-ca-file too"
            );
            return Ok(None);
        };
        Ok(Some(Self { servers, certificate, name, covers_sentinels: flags.sentinel_tls.unwrap_or(true) }))
    }

    /// Reads the files again, and returns whether anything has changed. A new certificate must pass its `trial`
    /// first.
    pub fn refresh(&mut self, trial: impl FnOnce(Connector) -> Option<Failure>) -> bool {
        let has_new_servers = self.servers.refresh();
        let check = |new: &Certificate| match trial(Connector::new(
            &self.servers.value,
            Some(new),
            self.name.as_deref(),
        )?) {
            Some(failure) => bail!("the master does not take the new --backend-tls-cert-file: {failure}"),
            None => Ok(()),
        };
        has_new_servers | self.certificate.as_mut().is_some_and(|it| it.refresh_if(check))
    }

    pub fn secure(&self, transport: &Transport) -> Result<()> {
        let own = self.certificate.as_ref().map(|it| &it.value);
        let connector = Connector::new(&self.servers.value, own, self.name.as_deref()).map_err(|flaw| {
            if flaw == Flaw::BadName { anyhow!("bad --backend-tls-name: {flaw}") } else { flaw.into() }
        })?;
        transport.secure(ServerKind::Sentinel, self.covers_sentinels.then(|| connector.clone()));
        transport.secure(ServerKind::Redis, Some(connector));
        Ok(())
    }
}

fn pair(
    flags: [&'static str; 2],
    chain: Option<PathBuf>,
    key: Option<PathBuf>,
) -> Result<Option<WatchedFile<Certificate>>> {
    let paths = match (chain, key) {
        (None, None) => return Ok(None),
        (Some(chain), Some(key)) => vec![chain, key],
        _ => bail!("{} and {} go together; give both. They may name the same file", flags[0], flags[1]),
    };
    let shown = [0, 1].map(|at| format!("{} {}", flags[at], paths[at].display()));
    let parse = move |contents: &Vec<Vec<u8>>| {
        let certificate = Certificate::parse(&contents[0], &contents[1]);
        certificate.and_then(|it| it.check_dates(SystemTime::now()).map(|()| it)).map_err(|flaw| {
            let is_of_key = matches!(flaw, Flaw::NoKey | Flaw::UnsupportedKey | Flaw::WrongKey);
            anyhow!("bad {}: {flaw}", shown[usize::from(is_of_key)])
        })
    };
    WatchedFile::start(flags[0], paths, move |at, path| read(flags[at], path), parse).map(Some)
}

fn authorities(flag: &'static str, path: Option<PathBuf>) -> Result<Option<WatchedFile<Authorities>>> {
    let Some(path) = path else { return Ok(None) };
    let shown = path.display().to_string();
    let parse = move |contents: &Vec<Vec<u8>>| {
        let all =
            Authorities::parse(&contents[0]).and_then(|it| it.check_dates(SystemTime::now()).map(|()| it));
        all.map_err(|flaw| anyhow!("bad {flag} {shown}: {flaw}"))
    };
    WatchedFile::start(flag, vec![path], move |_, path| read(flag, path), parse).map(Some)
}

fn read(flag: &str, path: &Path) -> Result<Vec<u8>> {
    let bytes = read_secret(flag, path, MAX_FILE_BYTES + 1, "a PEM file")?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{flag} {} is over 1 MiB; give a PEM file", path.display());
    Ok(bytes)
}
