//! The built binary, and what the tests ask of it.
#![allow(dead_code, reason = "each test program uses its own part")]

pub mod restart;
pub mod stage;
pub mod tls;

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::process::{Command, ExitStatus};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rolecall_sandbox::{Client, Group, Port, Process, Server, ServerOptions, WAIT_TIMEOUT, Writer, wait_for};
use serde_json::Value;
use tempfile::TempDir;

pub fn rolecall() -> Command {
    without_settings(Command::new(env!("CARGO_BIN_EXE_rolecall")))
}

pub fn with_file_limit(limit: u32) -> Command {
    let mut command = without_settings(Command::new("sh"));
    command.args(["-c", &format!("ulimit -n {limit} && exec \"$0\" \"$@\""), env!("CARGO_BIN_EXE_rolecall")]);
    command
}

pub fn without_settings(mut command: Command) -> Command {
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("ROLECALL_")) {
        command.env_remove(name);
    }
    // No test may find the cluster of whoever runs it.
    command.env("KUBECONFIG", "/dev/null").env_remove("KUBERNETES_SERVICE_HOST");
    command
}

pub fn redis(config: &str) -> Server {
    Server::start(ServerOptions { config: config.into(), ..Default::default() }).unwrap()
}

/// Returns the test server's major version. Valkey's INFO says 7 here.
pub fn major_version() -> u32 {
    redis("").info("redis_version").unwrap().split('.').next().unwrap().parse().unwrap()
}

pub fn flags<'a>(flag: &str, servers: impl IntoIterator<Item = &'a Server>) -> String {
    servers.into_iter().map(|server| format!(" {flag} {}", server.address)).collect()
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(())).unwrap();
}

/// Reads everything until the connection closes.
pub fn read_to_close(stream: &mut TcpStream) -> String {
    let mut bytes = Vec::new();
    match stream.read_to_end(&mut bytes) {
        Err(error) if error.kind() != ErrorKind::ConnectionReset => {
            panic!("the connection stayed open: {error}")
        }
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    }
}

/// Runs these commands, which are split at spaces, and returns the client.
pub fn after(mut client: Client, commands: &[&str]) -> Client {
    for command in commands {
        if *command == "HELLO 3" {
            client = client.speak_resp3().unwrap();
        } else {
            say(&mut client, command);
        }
    }
    client
}

/// Returns the reply's text, also if it is an error.
pub fn say(client: &mut Client, command: &str) -> String {
    rolecall_sandbox::text(&client.call(&command.split(' ').collect::<Vec<_>>()).unwrap())
}

/// Whether the server has run this command since it started, or refused it.
pub fn has_seen(server: &Server, command: &str) -> bool {
    server.run(&["INFO", "commandstats"]).unwrap().contains(&format!("cmdstat_{command}:"))
}

pub struct Proxy {
    pub address: SocketAddr,
    pub read_address: SocketAddr,
    pub admin: SocketAddr,
    pub process: Process,
    _ports: [Port; 3],
    _folder: TempDir,
}

impl Proxy {
    /// Returns once it listens. `flags` are split at spaces.
    pub fn start(flags: &str) -> Self {
        Self::start_with(rolecall(), flags)
    }

    pub fn start_with(command: Command, flags: &str) -> Self {
        Self::start_on(rolecall_sandbox::loopback(), command, flags)
    }

    /// It takes the master's clients on `ip`, which must cover loopback.
    pub fn start_on(ip: IpAddr, mut command: Command, flags: &str) -> Self {
        let ports = [(); 3].map(|()| Port::reserve().unwrap());
        let [address, read_address, admin] = ports.each_ref().map(Port::address);
        let listen = SocketAddr::new(ip, address.port());
        let own = format!("proxy --listen {listen} --read-listen {read_address} --admin-listen {admin}");
        command.args(own.split(' ')).args(flags.split_whitespace());
        let folder = tempfile::tempdir().unwrap();
        let process = Process::start(&mut command, &folder.path().join("log")).unwrap();
        let proxy = Self { address, read_address, admin, process, _ports: ports, _folder: folder };
        until("the proxy to listen", || TcpStream::connect(admin).is_ok());
        proxy
    }

    /// Returns once it serves that server.
    pub fn before(server: &Server, flags: &str) -> Self {
        let proxy = Self::start(&format!("--backend {} {flags}", server.address));
        proxy.wait_for_master(server);
        proxy
    }

    /// Starts a proxy that is given only the Sentinels, and returns once it serves the first server.
    pub fn before_group(group: &Group, more: &str) -> Self {
        let proxy = Self::start(&format!("{} {more}", flags("--sentinel", &group.sentinels)));
        proxy.wait_for_master(&group.nodes[0]);
        proxy
    }

    pub fn client(&self) -> Client {
        Client::connect(self.address).unwrap()
    }

    /// Returns a client that is known to have reached the backend.
    pub fn linked_client(&self) -> Client {
        let mut client = self.client();
        assert_eq!(client.run(&["PING"]).unwrap(), "PONG");
        client
    }

    /// Returns a client that has run these commands, and is now on a shared connection.
    #[track_caller]
    pub fn sharing_client(&self, commands: &[&str]) -> Client {
        self.share(|| after(self.client(), commands))
    }

    /// No other client may join a shared connection meanwhile.
    #[track_caller]
    pub fn share(&self, connect: impl FnOnce() -> Client) -> Client {
        let joined = || self.metric("rolecall_shared_joined_total");
        let (before, mut client) = (joined(), connect());
        until("the client to share", || client.run(&["PING"]).unwrap() == "PONG" && joined() > before);
        client
    }

    pub fn writer(&self, password: Option<&'static str>) -> Writer {
        let address = self.address;
        let connect = move || Client::connect(address)?.log_in(password.map(str::as_bytes));
        let writer = Writer::start("ledger", Duration::from_millis(2), connect);
        wait_for_writes(&writer);
        writer
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(self.admin).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).unwrap();
        let response = read_to_close(&mut stream);
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.get("/status").1).unwrap()
    }

    /// `series` is the name with its labels, as exposed.
    pub fn metric(&self, series: &str) -> f64 {
        let metrics = self.get("/metrics").1;
        let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in\n{metrics}")).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for_status(&self, what: &str, holds: impl Fn(&Value) -> bool) {
        until(what, || holds(&self.status()));
    }

    #[track_caller]
    pub fn wait_for_master(&self, server: &Server) {
        let run_id = server.info("run_id").unwrap();
        self.wait_for_status("that master", |status| {
            status["master"]["run_id"] == run_id && status["master"]["health"] == "serving"
        });
    }

    #[track_caller]
    pub fn wait_for_no_master(&self, reason: &str) {
        self.wait_for_status(reason, |status| {
            status["master"].is_null() && status["reason"].as_str().unwrap().contains(reason)
        });
    }

    #[track_caller]
    pub fn wait_for_held(&self, count: usize) {
        self.wait_for_status("held clients", |status| status["clients"]["held"] == count);
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        until(text, || self.process.log().contains(text));
    }

    /// Waits until the proxy has had that many more answers from Redis servers.
    pub fn wait_for_probes(&self, count: u32) {
        let probes = || self.metric("rolecall_probe_duration_seconds_count{server=\"redis\"}");
        let wanted = probes() + f64::from(count);
        until("more probes", || probes() >= wanted);
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for("the proxy to exit", || self.process.exit_status()).unwrap()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the proxy's log:\n{}", self.process.log());
        }
    }
}

/// Waits until twenty writes that start from now on are acknowledged.
#[track_caller]
pub fn wait_for_writes(writer: &Writer) {
    let now = Instant::now();
    until("writes", || writer.so_far().acknowledged().filter(|write| write.started > now).count() >= 20);
}

/// Returns the server that the proxy serves, once that is not `old`.
#[track_caller]
pub fn successor(proxy: &Proxy, group: &Group, old: usize) -> usize {
    let found = || {
        let master = proxy.status()["master"]["address"].as_str()?.parse().ok()?;
        group.position(master).filter(|position| *position != old)
    };
    wait_for("a new master", found).unwrap()
}

/// Repeats each step on a thread of its own while `action` runs, and returns how often each ran.
pub fn during<F: FnMut() + Send>(steps: Vec<F>, action: impl FnOnce()) -> Vec<usize> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let repeat = |mut step: F| {
            scope
                .spawn(move || (0..10_000_000).take_while(|_| !stopped.load(Relaxed)).map(|_| step()).count())
        };
        let threads: Vec<_> = steps.into_iter().map(repeat).collect();
        let stop = Stop(stopped);
        action();
        drop(stop);
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
