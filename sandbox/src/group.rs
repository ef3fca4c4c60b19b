//! A master, its replicas and their Sentinels, ready to fail over.

use std::fmt::Write;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::{Issued, Port, Reply, Server, ServerOptions, text, wait_for};

pub const MASTER_NAME: &str = "mymaster";

#[derive(Clone)]
pub struct GroupOptions {
    pub nodes: usize,
    pub sentinels: usize,
    pub down_after: Duration,
    /// The Redis servers, and then the Sentinels, take these programs in turn. An empty list means the default
    /// program.
    pub programs: Vec<PathBuf>,
    pub ip: Option<IpAddr>,
    pub password: Option<String>,
    pub sentinel_password: Option<String>,
    pub tls: Option<Issued>,
    pub node_config: String,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self {
            nodes: 3,
            sentinels: 3,
            down_after: Duration::from_secs(2),
            programs: Vec::new(),
            ip: None,
            password: None,
            sentinel_password: None,
            tls: None,
            node_config: String::new(),
        }
    }
}

pub struct Group {
    /// The first server starts as master.
    pub nodes: Vec<Server>,
    pub sentinels: Vec<Server>,
}

impl Group {
    pub fn start(options: &GroupOptions) -> Result<Self> {
        let mut programs = options.programs.iter().cloned().cycle();
        let mut server = |sentinel: bool, config: String| {
            let password = if sentinel { &options.sentinel_password } else { &options.password };
            let password = password.clone().map(String::into_bytes);
            ServerOptions {
                program: programs.next(),
                ip: options.ip,
                password,
                sentinel,
                tls: options.tls.clone(),
                config,
            }
        };
        let mut nodes: Vec<Server> = Vec::new();
        for _ in 0..options.nodes {
            let follow = nodes.first().map(Server::replicaof).unwrap_or_default();
            nodes.push(Server::start(server(false, follow + &options.node_config))?);
        }
        let mut group = Self { nodes, sentinels: Vec::new() };
        group.wait_for_replicas(options.nodes - 1)?;

        let ports = (0..options.sentinels).map(|_| Port::reserve()).collect::<Result<Vec<_>>>()?;
        let numbers: Vec<_> = ports.iter().map(Port::number).collect();
        for port in ports {
            let config = group.sentinel_config(options, port.number(), &numbers)?;
            group.sentinels.push(Server::start_reserved(port, server(true, config))?);
        }
        for sentinel in &group.sentinels {
            wait_for("a Sentinel to reach everyone", || is_ready(sentinel).ok().filter(|ready| *ready))?;
        }
        Ok(group)
    }

    pub fn position(&self, address: SocketAddr) -> Option<usize> {
        self.nodes.iter().position(|node| node.address == address)
    }

    /// Until the first sync's acknowledgement, the master sends a replica nothing new.
    fn wait_for_replicas(&self, count: usize) -> Result<()> {
        let mut master = self.nodes.first().context("a group needs a node")?.client()?;
        wait_for("the replicas to sync", || {
            let online = master.run(&["INFO", "replication"]).ok()?.matches("state=online").count();
            master.run(&["PUBLISH", "sandbox", "sync"]).ok()?;
            (online == count && master.run(&["WAIT", &count.to_string(), "100"]).ok()? == count.to_string())
                .then_some(())
        })?;
        let offset: u64 = master.info("master_repl_offset")?.parse()?;
        wait_for("the replicas to catch up", || {
            let has_it = |node: &Server| {
                node.info("master_repl_offset").is_ok_and(|at| at.parse().is_ok_and(|at: u64| at >= offset))
            };
            self.nodes.iter().all(has_it).then_some(())
        })
    }

    /// The configuration lists the other members up front, which saves seconds of discovery.
    fn sentinel_config(&self, options: &GroupOptions, port: u16, all_ports: &[u16]) -> Result<String> {
        let master = self.nodes[0].address;
        let (ip, quorum) = (master.ip(), all_ports.len() / 2 + 1);
        let mut config = format!("sentinel myid {port:040}\n");
        writeln!(config, "sentinel monitor {MASTER_NAME} {ip} {} {quorum}", master.port())?;
        writeln!(
            config,
            "sentinel down-after-milliseconds {MASTER_NAME} {}",
            options.down_after.as_millis()
        )?;
        writeln!(config, "sentinel failover-timeout {MASTER_NAME} 4000")?;
        if let Some(password) = &options.password {
            writeln!(config, "sentinel auth-pass {MASTER_NAME} {password}")?;
        }
        for replica in &self.nodes[1..] {
            writeln!(config, "sentinel known-replica {MASTER_NAME} {ip} {}", replica.address.port())?;
        }
        for peer in all_ports.iter().filter(|peer| **peer != port) {
            writeln!(config, "sentinel known-sentinel {MASTER_NAME} {ip} {peer} {peer:040}")?;
        }
        Ok(config)
    }
}

fn is_ready(sentinel: &Server) -> io::Result<bool> {
    let mut client = sentinel.client()?;
    let mut all_have = |list: &str, marks: &[&str]| -> io::Result<bool> {
        let Reply::Array(records) = client.call(&["SENTINEL", list, MASTER_NAME])? else { return Ok(false) };
        Ok(records.iter().map(text).all(|record| marks.iter().all(|mark| record.contains(mark))))
    };
    Ok(all_have("REPLICAS", &["flags slave ", "master-link-status ok"])?
        && all_have("SENTINELS", &["flags sentinel "])?)
}
