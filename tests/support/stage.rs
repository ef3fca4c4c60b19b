//! A group with proxies in front of it, and the ways to switch it over.

use std::process::Output;
use std::time::Duration;

use rolecall_proxy::failover;
use rolecall_proxy::failover::{
    AdminAccess, MemberAddresses, SwitchoverError, SwitchoverReport, SwitchoverRequest,
};
use rolecall_proxy::topology::TopologyConfig;
use rolecall_redis::login::{Login, Password};
use rolecall_sandbox::{Client, Group, GroupOptions, Server, wait_for};
use rolecall_testkit::{Connector, Load, ask_sentinel};
use serde_json::Value;

use super::tls::Files;
use super::{Proxy, flags, rolecall, until};

pub struct Stage {
    pub proxies: Vec<Proxy>,
    pub group: Group,
    password: Option<String>,
    /// With these files, every link has TLS.
    files: Option<Files>,
}

/// Sentinel stays out of it unless a test wants otherwise.
pub fn with_sentinels(sentinels: usize) -> GroupOptions {
    let node_config = format!("user {}\n", Load::USER.join(" "));
    GroupOptions { sentinels, node_config, down_after: Duration::from_secs(30), ..Default::default() }
}

impl Stage {
    pub fn start(options: &GroupOptions, proxies: usize) -> Self {
        Self::start_with(options, proxies, "")
    }

    /// Starts a group with more flags for the proxies.
    pub fn start_with(options: &GroupOptions, proxies: usize, more: &str) -> Self {
        let group = Group::start(options).unwrap();
        let mut stage = Self {
            proxies: Vec::new(),
            group,
            password: options.password.clone(),
            files: options.tls.as_ref().map(Files::new),
        };
        (0..proxies).for_each(|_| stage.add_proxy(&format!("{} {more}", stage.flags())));
        stage
    }

    /// Returns once the proxy has registered on the master.
    pub fn add_proxy(&mut self, flags: &str) {
        let listener = self.files.as_ref().map(Files::listener_flags).unwrap_or_default();
        let proxy = Proxy::start_with(self.command(), &format!("{flags} {listener}"));
        proxy.wait_for_master(&self.group.nodes[self.master()]);
        self.proxies.push(proxy);
        self.wait_for_seats();
    }

    /// Waits until a switchover would find every proxy on the master.
    pub fn wait_for_seats(&self) {
        let master = &self.group.nodes[self.master()];
        until("the proxy to register", || {
            master.run(&["CLIENT", "LIST"]).unwrap().matches("name=rolecall-proxy").count()
                == self.proxies.len()
        });
    }

    pub fn flags(&self) -> String {
        let tls = self.files.as_ref().map(Files::backend_flags).unwrap_or_default();
        match self.group.sentinels.is_empty() {
            true => tls + &flags("--backend", &self.group.nodes),
            false => tls + &flags("--sentinel", &self.group.sentinels),
        }
    }

    pub fn client(&self) -> Client {
        self.proxies[0]
            .client()
            .secure(self.group.nodes[0].tls.as_ref())
            .unwrap()
            .log_in(self.password.as_deref().map(str::as_bytes))
            .unwrap()
    }

    pub fn load(&self) -> Load {
        let door = |proxy: &Proxy| Connector { master: proxy.address, reads: proxy.read_address };
        Load::start_over(
            self.group.nodes[0].tls.clone(),
            &self.proxies.iter().map(door).collect::<Vec<_>>(),
            self.password.as_deref(),
        )
        .unwrap()
    }

    /// Runs the command with exactly these flags.
    pub fn ask(&self, flags: &str) -> Output {
        self.command().arg("switchover").args(flags.split_whitespace()).output().unwrap()
    }

    /// Returns the command's report, having checked that it closed no client.
    #[track_caller]
    pub fn switch(&self, more: &str) -> Value {
        self.switch_closing(0, more)
    }

    #[track_caller]
    pub fn switch_closing(&self, clients: u64, more: &str) -> Value {
        let output = self.ask(&format!("-o json {} {more}", self.flags()));
        let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
        assert_eq!(output.status.code(), Some(if clients == 0 { 0 } else { 3 }), "{text}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["closedClients"], clients, "{text}");
        report
    }

    #[track_caller]
    pub fn switch_to(&self, node: usize) -> Value {
        self.switch(&format!("--to {}", self.group.nodes[node].address))
    }

    /// Returns the reason, having checked that no server changed its role.
    #[track_caller]
    pub fn refusal(&self, flags: &str) -> String {
        self.refusal_on(0, flags)
    }

    #[track_caller]
    pub fn refusal_on(&self, master: usize, flags: &str) -> String {
        let history = || self.group.nodes[master].info("master_replid").unwrap();
        let (before, output) = (history(), self.ask(flags));
        let reason = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && reason.contains("Nothing was changed"), "{reason}");
        assert_eq!((self.group.nodes[master].info("role").unwrap(), history()), ("master".into(), before));
        reason
    }

    /// Drives a switchover from server 0 to server 1 in this thread, and calls `at_step` after each step.
    pub fn drive(
        &mut self,
        mut at_step: impl FnMut(&mut Self, &str) + Send,
    ) -> Result<SwitchoverReport, SwitchoverError> {
        let addresses = |servers: &[Server]| servers.iter().map(|server| server.address).collect();
        let members = MemberAddresses {
            servers: addresses(&self.group.nodes),
            sentinels: addresses(&self.group.sentinels),
        };
        let login = self.password.as_deref().map(|it| Login { username: None, password: Password::new(it) });
        let access = AdminAccess::from(&TopologyConfig { login, ..TopologyConfig::default() });
        let request =
            SwitchoverRequest { master: members.servers[0], to: Some(members.servers[1]), force: false };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(failover::switch_over(
            &Default::default(),
            &members,
            access,
            &request,
            &mut |step| at_step(self, &step.name),
        ))
    }

    /// Waits until the nodes that run have one master and no fence, and Sentinel agrees.
    #[track_caller]
    pub fn master(&self) -> usize {
        let settled = || {
            let infos = self.group.nodes.iter().map(|node| node.run(&["INFO", "replication"]).ok());
            let infos: Vec<_> = infos.enumerate().filter_map(|(index, info)| Some((index, info?))).collect();
            let master = infos.iter().find(|(_, info)| info.contains("role:master"))?.0;
            let address = self.group.nodes[master].address;
            let follows = format!("master_port:{}\r\nmaster_link_status:up", address.port());
            let names_it =
                |it: &Server| it.client().ok().is_none_or(|mut it| ask_sentinel(&mut it).unwrap() == address);
            let is_in_place = |(index, info): &(usize, String)| {
                (*index == master || info.contains(&follows))
                    && info.contains("master_failover_state:no-failover")
            };
            (infos.iter().all(is_in_place) && self.group.sentinels.iter().all(names_it)).then_some(master)
        };
        wait_for("one master, which all follow", settled).unwrap()
    }

    #[track_caller]
    pub fn wait_for_blocked(&self, node: usize, count: usize) {
        until("blocked clients", || {
            self.group.nodes[node].info("blocked_clients").unwrap() == count.to_string()
        });
    }

    fn command(&self) -> std::process::Command {
        let mut command = rolecall();
        command.envs(self.password.iter().map(|password| ("ROLECALL_PASSWORD", password)));
        command
    }
}
