//! A proxy under limits, and the check that it ends as it began.

use std::fs;
use std::process::Command;

use rolecall_proxy::relay::raise_file_limit;
use rolecall_sandbox::{Client, Server, wait_for};

use crate::support::{Proxy, redis, say, until, without_settings};

/// Half of the chart's limit.
const CAP: u64 = 256 << 20;
/// What the allocator and the runtimes keep for the next time.
const SLACK: u64 = 1 << 20;
const THREADS: usize = 2;
/// Each thread keeps up to 16 empty pipes.
const POOLED_FILES: usize = THREADS * 16 * 2;

pub struct Rig {
    pub server: Server,
    pub proxy: Proxy,
    pub shares: bool,
    /// A well-behaved client, which is there throughout.
    pub bystander: Client,
}

#[derive(Debug)]
struct Usage {
    /// Resident, without the program's own pages.
    memory: u64,
    pipes: usize,
    other_files: usize,
}

/// One-to-one, and then with `--share`. `--nocapture` shows the figures.
pub fn in_both_modes(file_limit: u32, flags: &str, abuse: impl Fn(&mut Rig)) {
    assert!(raise_file_limit() > 11_000, "this test needs a hard open-file limit over 11,000");
    for shares in [false, true] {
        let mut rig = Rig::start(file_limit, flags, shares);
        let before = rig.usage();
        abuse(&mut rig);
        rig.serves_others();
        rig.wait_for_departures();

        let is_back = |now: &Usage| {
            now.memory <= before.memory + SLACK
                && now.other_files <= before.other_files
                && now.pipes <= before.pipes + POOLED_FILES
        };
        let after = wait_for("a return", || Some(rig.usage()).filter(is_back));
        let after = after.unwrap_or_else(|_| panic!("share={shares}: {before:?}, and now {:?}", rig.usage()));
        // Not every kernel enforces the cap.
        let peak = rig.memory("VmHWM:");
        assert!(peak < CAP && !rig.proxy.process.log().contains("panicked"), "a peak of {peak}");
        println!("share={shares}: {before:?}, a peak of {peak} with the program, then {after:?}");
    }
}

impl Rig {
    fn start(file_limit: u32, flags: &str, shares: bool) -> Self {
        let server = redis("databases 128");
        let mut command = without_settings(Command::new("prlimit"));
        command.args([format!("--data={CAP}"), format!("--nofile={file_limit}")]);
        command.arg(env!("CARGO_BIN_EXE_rolecall"));
        // Redis goes silent while it grows its buffers, which is not what these tests are about.
        let own =
            format!("--backend {} --threads {THREADS} --share={shares} --suspect-after 1m", server.address);
        let proxy = Proxy::start_with(command, &format!("{own} {flags}"));
        proxy.wait_for_master(&server);
        let bystander = if shares { proxy.sharing_client(&[]) } else { proxy.linked_client() };
        Self { server, proxy, shares, bystander }
    }

    /// Each has reached Redis, and with `--share` is on a shared connection.
    pub fn clients(&self, count: usize) -> Vec<Client> {
        let joined = || self.proxy.metric("rolecall_shared_joined_total");
        let wanted = joined() + count as f64;
        let mut clients = Vec::from_iter((0..count).map(|_| self.proxy.linked_client()));
        until("them to share", || {
            !self.shares || (clients.iter_mut().all(|it| say(it, "PING") == "PONG") && joined() >= wanted)
        });
        clients
    }

    pub fn free_seats(&self) -> usize {
        self.proxy.metric("rolecall_connections_max") as usize - 1
    }

    pub fn closed(&self, reason: &str) -> usize {
        self.proxy.metric(&format!("rolecall_connections_closed_total{{reason=\"{reason}\"}}")) as usize
    }

    /// Bytes that have gone to Redis.
    pub fn relayed(&self) -> usize {
        let requests = &self.proxy.status()["clients"]["requests"];
        ["copied_bytes", "spliced_bytes"].iter().map(|way| requests[way].as_u64().unwrap() as usize).sum()
    }

    pub fn store(&self, key: &str, size: usize) {
        self.server.run(&["SETRANGE", key, &(size - 1).to_string(), "x"]).unwrap();
    }

    #[track_caller]
    pub fn serves_others(&mut self) {
        assert_eq!(say(&mut self.bystander, "ECHO mine"), "mine");
        assert_eq!(self.proxy.get("/readyz").0, 200);
    }

    pub fn wait_for_departures(&self) {
        self.proxy.wait_for_status("the clients to go", |status| status["clients"]["open"] == 1);
    }

    /// Returns once the proxy probes on a new connection.
    pub fn close_probe(&self) {
        let probe = || {
            let clients = self.server.run(&["CLIENT", "LIST"]).unwrap();
            let line = clients.lines().find(|line| line.contains(" cmd=info "))?;
            Some(line.split(' ').next()?.strip_prefix("id=")?.to_owned())
        };
        let id = wait_for("the probe", probe).unwrap();
        assert_eq!(self.server.run(&["CLIENT", "KILL", "ID", &id]).unwrap(), "1");
        wait_for("a new probe", probe).unwrap();
    }

    /// The soft limit, behind the proxy's back.
    pub fn limit_files(&self, limit: u32) {
        let arguments = [format!("--pid={}", self.proxy.process.id()), format!("--nofile={limit}:")];
        assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
    }

    fn usage(&self) -> Usage {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.proxy.process.id())).unwrap();
        let files: Vec<_> = entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
        let pipes = files.iter().filter(|file| file.to_string_lossy().starts_with("pipe:")).count();
        Usage { memory: self.memory("RssAnon:"), pipes, other_files: files.len() - pipes }
    }

    fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.proxy.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
    }
}
