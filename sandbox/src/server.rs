//! One Redis server or Sentinel, in a folder of its own.

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::{Client, ClientTls, Issued, Port, Process, loopback, wait_for};

#[derive(Clone, Default)]
pub struct ServerOptions {
    /// This defaults to [`default_program`].
    pub program: Option<PathBuf>,
    /// This defaults to [`loopback`].
    pub ip: Option<IpAddr>,
    pub password: Option<Vec<u8>>,
    pub sentinel: bool,
    /// With a certificate for the name localhost, the server speaks only TLS, and asks for client certificates.
    pub tls: Option<Issued>,
    /// More lines for its configuration file.
    pub config: String,
}

pub struct Server {
    pub address: SocketAddr,
    pub process: Process,
    pub tls: Option<ClientTls>,
    options: ServerOptions,
    folder: TempDir,
    _port: Option<Port>,
}

/// Returns `redis-server` on the PATH, or else `valkey-server`.
pub fn default_program() -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    (["redis-server", "valkey-server"].iter())
        .flat_map(|name| env::split_paths(&path).map(move |folder| folder.join(name)))
        .find(|program| program.is_file())
        .context(
            "neither redis-server nor valkey-server is on the PATH; install one, or use make, which does",
        )
}

impl Server {
    pub fn start(options: ServerOptions) -> Result<Self> {
        Self::start_reserved(Port::reserve()?, options)
    }

    pub fn start_reserved(port: Port, options: ServerOptions) -> Result<Self> {
        let server = Self::start_on(port.number(), options)?;
        Ok(Self { _port: Some(port), ..server })
    }

    /// Starts the server on a port that the caller has reserved.
    pub fn start_on(port: u16, options: ServerOptions) -> Result<Self> {
        let address = SocketAddr::new(options.ip.unwrap_or_else(loopback), port);
        let folder = tempfile::Builder::new().prefix("rolecall-").tempdir()?;
        let tls = options.tls.as_ref().map(|issued| issued.client("localhost")).transpose()?;
        let process = launch(address, &options, tls.as_ref(), folder.path())?;
        Ok(Self { address, process, tls, options, folder, _port: None })
    }

    /// Kills it if it runs, and starts it with its files and `config` in place of its earlier lines.
    pub fn restart(&mut self, config: &str) -> Result<()> {
        self.process.kill();
        self.options.config = config.into();
        self.process = launch(self.address, &self.options, self.tls.as_ref(), self.folder.path())?;
        Ok(())
    }

    pub fn erase_data(&self) -> Result<()> {
        match fs::remove_file(self.folder.path().join("dump.rdb")) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Returns the server's configuration file, which the server may have rewritten.
    pub fn config(&self) -> String {
        fs::read_to_string(self.folder.path().join("server.conf")).unwrap_or_default()
    }

    pub fn client(&self) -> io::Result<Client> {
        Client::connect(self.address)?.secure(self.tls.as_ref())?.log_in(self.options.password.as_deref())
    }

    pub fn run(&self, words: &[&str]) -> io::Result<String> {
        self.client()?.run(words)
    }

    pub fn info(&self, name: &str) -> io::Result<String> {
        self.client()?.info(name)
    }

    pub fn follow(&self, master: &Self) -> io::Result<String> {
        self.run(&["REPLICAOF", &master.address.ip().to_string(), &master.address.port().to_string()])
    }

    /// Returns the configuration line that makes another server its replica.
    pub fn replicaof(&self) -> String {
        format!("replicaof {} {}\n", self.address.ip(), self.address.port())
    }
}

fn launch(
    address: SocketAddr,
    options: &ServerOptions,
    tls: Option<&ClientTls>,
    folder: &Path,
) -> Result<Process> {
    let mut config = format!("bind {}\nport {}\ndir .\n", address.ip(), address.port());
    if let Some(issued) = &options.tls {
        issued.write(folder)?;
        writeln!(config, "port 0\ntls-port {}\ntls-replication yes", address.port())?;
        config += "tls-cert-file tls.crt\ntls-key-file tls.key\ntls-ca-cert-file ca.crt\n";
    }
    if !options.sentinel {
        config += "save \"\"\nrepl-diskless-sync-delay 0\n";
    }
    if let Some(password) = &options.password {
        let escaped: String = password.iter().map(|byte| format!("\\x{byte:02x}")).collect();
        writeln!(config, "requirepass \"{escaped}\"")?;
        if !options.sentinel {
            writeln!(config, "masterauth \"{escaped}\"")?;
        }
    }
    let file = folder.join("server.conf");
    fs::write(&file, config + &options.config)?;

    let mut command = Command::new(options.program.clone().map_or_else(default_program, Ok)?);
    command.arg(file).args(options.sentinel.then_some("--sentinel")).current_dir(folder);
    let mut process = Process::start(&mut command, &folder.join("server.log"))?;
    let listens = wait_for("a server to listen", || match process.exit_status() {
        Some(_) => Some(false),
        None => {
            Client::connect(address).and_then(|client| client.secure(tls)?.call(&["PING"])).ok().map(|_| true)
        }
    })?;
    if !listens {
        bail!("the server for {address} stopped:\n{}", process.log());
    }
    Ok(process)
}
