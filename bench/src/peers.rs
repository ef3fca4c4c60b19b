//! The proxies under test, each configured as its users would for Redis.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rolecall_sandbox::{Client, Port, Process, Server, wait_for};
use tempfile::TempDir;

const MAX_CLIENTS: usize = 5_500;
/// Every listener gets this backlog. A thousand clients connect at once, and one that is dropped waits a second.
pub const BACKLOG: usize = 4_096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Haproxy,
    HaproxySplicing,
    Nginx,
    Twemproxy,
    Rolecall,
    RolecallSharing,
    RolecallAsync,
    RolecallAsyncSharing,
}

pub struct Proxy {
    pub address: SocketAddr,
    /// Only rolecall listens on these two.
    pub read_address: SocketAddr,
    pub admin_address: SocketAddr,
    pub process: Process,
    _ports: [Port; 3],
    _folder: TempDir,
}

impl Proxy {
    /// Gives rolecall's metrics.
    pub fn scrape(&self) -> Result<String> {
        let mut stream = TcpStream::connect(self.admin_address)?;
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: bench\r\n\r\n")?;
        let metrics = io::read_to_string(stream)?;
        ensure!(metrics.contains("rolecall_bytes_total"), "the scrape gave no metrics");
        Ok(metrics)
    }
}

impl Peer {
    pub const ALL: [Self; 6] = [
        Self::Haproxy,
        Self::HaproxySplicing,
        Self::Nginx,
        Self::Twemproxy,
        Self::Rolecall,
        Self::RolecallSharing,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Haproxy => "HAProxy",
            Self::HaproxySplicing => "HAProxy, splice",
            Self::Nginx => "nginx",
            Self::Twemproxy => "twemproxy",
            Self::Rolecall => "rolecall",
            Self::RolecallSharing => "rolecall --share",
            Self::RolecallAsync => "rolecall --durability=Async",
            Self::RolecallAsyncSharing => "rolecall --durability=Async --share",
        }
    }

    /// Returns once it leads to the first node.
    pub fn start(self, nodes: &[Server], sentinels: &[Server]) -> Result<Proxy> {
        self.start_over(None, nodes, sentinels)
    }

    /// HAProxy and rolecall can have TLS on both sides, from a folder of certificates.
    pub fn start_over(self, tls: Option<&Path>, nodes: &[Server], sentinels: &[Server]) -> Result<Proxy> {
        let (ports, folder) = ([Port::reserve()?, Port::reserve()?, Port::reserve()?], tempfile::tempdir()?);
        let ([address, read_address, admin_address], file) =
            (ports.each_ref().map(Port::address), folder.path().join("config"));
        let mut command = match self {
            Self::Haproxy if tls.is_some() => {
                let command =
                    haproxy(&file, address, nodes, "default-server ssl verify required ca-file ca.crt");
                let bind = format!("bind {address}");
                fs::write(
                    &file,
                    fs::read_to_string(&file)?.replace(&bind, &format!("{bind} ssl crt both.pem")),
                )?;
                command
            }
            Self::Haproxy => haproxy(&file, address, nodes, ""),
            Self::HaproxySplicing => {
                haproxy(&file, address, nodes, "option splice-request\noption splice-response")
            }
            Self::Nginx => nginx(&file, address, nodes[0].address),
            Self::Twemproxy => twemproxy(&file, address, admin_address, nodes[0].address),
            Self::Rolecall | Self::RolecallSharing | Self::RolecallAsync | Self::RolecallAsyncSharing => {
                rolecall("proxy", nodes, sentinels).map(|mut command| {
                    command.args([format!("--listen={address}"), format!("--read-listen={read_address}")]);
                    command.arg(format!("--admin-listen={admin_address}"));
                    command.args(self.name().split(' ').skip(1));
                    let files =
                        ["--tls-cert-file=tls.crt", "--tls-key-file=tls.key", "--backend-tls-ca-file=ca.crt"];
                    command.args(tls.iter().flat_map(|_| files));
                    command
                })
            }
        }?;
        let process =
            Process::start(command.current_dir(tls.unwrap_or(folder.path())), &folder.path().join("log"))?;
        let master = nodes[0].info("run_id")?;
        // HAProxy takes turns among all nodes until their first checks fail.
        let leads_to_master = || {
            Client::connect(address).and_then(|it| it.secure(nodes[0].tls.as_ref())).is_ok_and(
                |mut client| match self {
                    // Twemproxy has no INFO, and only one server.
                    Self::Twemproxy => client.run(&["EXISTS", "k"]).is_ok(),
                    _ => client.info("run_id").is_ok_and(|id| id == master),
                },
            )
        };
        wait_for(self.name(), || (0..2 * nodes.len()).all(|_| leads_to_master()).then_some(()))
            .with_context(|| process.log())?;
        Ok(Proxy { address, read_address, admin_address, process, _ports: ports, _folder: folder })
    }
}

pub fn haproxy_config(
    address: SocketAddr,
    nodes: &[SocketAddr],
    password: Option<&str>,
    options: &str,
) -> String {
    let log_in = |password| format!("tcp-check send AUTH\\ {password}\\r\\n\ntcp-check expect string +OK");
    let log_in = password.map(log_in).unwrap_or_default();
    let check = "check inter 1s fall 1 rise 1 on-marked-down shutdown-sessions";
    let servers: String =
        nodes.iter().enumerate().map(|(index, node)| format!("server r{index} {node} {check}\n")).collect();
    format!(
        r"global
        maxconn {MAX_CLIENTS}
        listen redis
        mode tcp
        bind {address}
        timeout connect 4s
        timeout check 2s
        timeout client 330s
        timeout server 330s
        {options}
        option tcp-check
        {log_in}
        tcp-check send INFO\ replication\r\n
        tcp-check expect string role:master
        tcp-check send QUIT\r\n
        tcp-check expect string +OK
        {servers}"
    )
}

fn haproxy(file: &Path, address: SocketAddr, nodes: &[Server], options: &str) -> Result<Command> {
    let nodes: Vec<_> = nodes.iter().map(|node| node.address).collect();
    fs::write(file, haproxy_config(address, &nodes, None, options))?;
    let mut command = Command::new("haproxy");
    command.args(["-db", "-f"]).arg(file);
    Ok(command)
}

fn nginx(file: &Path, address: SocketAddr, master: SocketAddr) -> Result<Command> {
    let connections = 2 * MAX_CLIENTS;
    let config = format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
        daemon off; master_process off; pid nginx.pid;
        events {{ worker_connections {connections}; }}
        stream {{ server {{ listen {address} backlog={BACKLOG}; proxy_pass {master}; }} }}"
    );
    fs::write(file, config)?;
    let mut command = Command::new("nginx");
    command.args(["-e", "stderr", "-p", ".", "-c"]).arg(file);
    Ok(command)
}

fn twemproxy(file: &Path, address: SocketAddr, stats: SocketAddr, master: SocketAddr) -> Result<Command> {
    let settings = format!("listen: {address}\n  backlog: {BACKLOG}\n  redis: true\n  preconnect: true");
    fs::write(file, format!("redis:\n  {settings}\n  servers:\n    - {master}:1\n"))?;
    let mut command = Command::new("nutcracker");
    command.args(["-a", &stats.ip().to_string(), "-s", &stats.port().to_string(), "-c"]).arg(file);
    Ok(command)
}

pub fn rolecall(subcommand: &str, nodes: &[Server], sentinels: &[Server]) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?.with_file_name("rolecall"));
    command.arg(subcommand);
    for (flag, servers) in [("--backend", nodes), ("--sentinel", sentinels)] {
        command.args(servers.iter().map(|server| format!("{flag}={}", server.address)));
    }
    Ok(command)
}
