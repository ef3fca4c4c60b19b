//! Reaches into a pod of the lab, with no need of its node's network or of the API server.

use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rolecall_sandbox::{Client, loopback};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;

use crate::{expect_lab, run};

/// Finds the process of that pod whose command line has these words.
fn process(pod_uid: &str, words: &str) -> Result<Pid> {
    expect_lab()?;
    let has = |id: &i32, file: &str, text: &str| {
        std::fs::read_to_string(format!("/proc/{id}/{file}"))
            .is_ok_and(|it| it.replace('\0', " ").contains(text))
    };
    let mut ids =
        std::fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let id = ids.find(|id| has(id, "cmdline", words) && has(id, "cgroup", pod_uid));
    id.and_then(Pid::from_raw).context("the pod has no such process")
}

/// Finds the process of a proxy pod.
pub fn proxy_process(pod: &Value) -> Result<Pid> {
    process(pod["metadata"]["uid"].as_str().context("no uid")?, "rolecall run")
}

/// Returns a function that kills, within microseconds, the process of that pod whose command line has these words.
pub fn aim_at(pod_uid: &str, words: &str) -> Result<impl FnOnce() + use<>> {
    let process = pidfd_open(process(pod_uid, words)?, PidfdFlags::empty())?;
    // It may have ended by itself.
    Ok(move || _ = pidfd_send_signal(process, Signal::KILL))
}

/// A pod's network namespace.
#[derive(Clone)]
pub struct PodNetwork(Arc<File>);

impl PodNetwork {
    pub fn of_proxy(pod: &Value) -> Result<Self> {
        Self::of(proxy_process(pod)?)
    }

    pub fn of_redis(pod: &Value) -> Result<Self> {
        Self::of(process(pod["metadata"]["uid"].as_str().context("no uid")?, "redis-server")?)
    }

    pub fn of_sentinel(pod: &Value) -> Result<Self> {
        Self::of(process(pod["metadata"]["uid"].as_str().context("no uid")?, "[sentinel]")?)
    }

    fn of(process: Pid) -> Result<Self> {
        Ok(Self(File::open(format!("/proc/{}/ns/net", process.as_raw_nonzero()))?.into()))
    }

    /// Connects as a client in that pod would. The calling thread stays in the pod's network.
    pub fn connect(&self, address: SocketAddr, timeout: Duration) -> io::Result<Client> {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?;
        Client::connect_within(address, timeout)
    }

    /// Drops all that comes from these addresses, in place of any that were given before.
    pub fn ignore(&self, addresses: &[&str]) -> Result<()> {
        let rules: String = addresses
            .iter()
            .map(|it| format!("{} saddr {it} drop;", if it.contains(':') { "ip6" } else { "ip" }))
            .collect();
        self.set_input("filter", &rules)
    }

    pub fn hear_nothing(&self) -> Result<()> {
        self.set_input("filter", "iifname != lo drop;")
    }

    /// Each new connection to that address fails at once with "No route to host", and open ones go silent.
    pub fn fail_connects_to(&self, address: IpAddr) -> Result<()> {
        run(self.command().args(["ip", "route", "add", "unreachable", &address.to_string()]), "").map(drop)
    }

    /// Open connections to the API server are reset, and new ones refused.
    pub fn be_refused_by_the_api(&self) -> Result<()> {
        self.set("output", "filter", "tcp dport 443 reject with tcp reset;")
    }

    /// Holds up the watches that have lately brought news, and no other request. Returns their number.
    pub fn stall_watches(&self) -> Result<usize> {
        let sockets = run(self.command().args("ss -HOnti state established dport = :443".split(' ')), "")?;
        let watch_port = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            let since =
                |name| words.iter().find_map(|it| it.strip_prefix(name)?.parse().ok()).unwrap_or(0u64);
            let port = words.get(2)?.rsplit(':').next()?;
            (since("lastsnd:") > since("lastrcv:") + 500).then(|| format!("tcp dport {port} drop;"))
        };
        let rules: Vec<_> = sockets.lines().filter_map(watch_port).collect();
        self.set_input("filter", &rules.concat()).map(|()| rules.len())
    }

    /// Every lookup then waits until its resolver gives up.
    pub fn lose_lookups(&self) -> Result<()> {
        self.set_input("filter", "udp dport 53 drop; udp sport 53 drop;")
    }

    /// Makes new connections seem to come from the address that it returns, as a mesh's sidecar does.
    pub fn hide_sources(&self) -> Result<IpAddr> {
        let (family, sidecar) = if loopback().is_ipv6() { ("ip6", "::6") } else { ("ip", "127.0.0.6") };
        self.set_input("nat", &format!("iifname != lo snat {family} to {sidecar};"))?;
        Ok(sidecar.parse()?)
    }

    fn set_input(&self, kind: &str, rules: &str) -> Result<()> {
        self.set("input", kind, rules)
    }

    fn set(&self, hook: &str, kind: &str, rules: &str) -> Result<()> {
        let table =
            format!("table inet lab {{ chain lab {{ type {kind} hook {hook} priority 0; {rules} }}; }}");
        run(self.command().args(["nft", "-f", "-"]), &format!("flush ruleset\n{table}\n")).map(drop)
    }

    fn command(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()));
        command
    }
}
