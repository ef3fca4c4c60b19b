//! Every way to name the servers and to log in to them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::Ipv6Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use rolecall_sandbox::{Group, GroupOptions, Port, Server, ServerOptions};
use tempfile::TempDir;

use crate::support::{Proxy, flags, redis, rolecall, successor, until, wait_for_writes};

/// A hosts file that only the proxy sees, and that it reads again when it changes.
struct Hosts {
    folder: TempDir,
    edits: u64,
}

impl Hosts {
    fn new(lines: &str) -> Self {
        let mut hosts = Self { folder: tempfile::tempdir().unwrap(), edits: 0 };
        hosts.write(lines);
        hosts
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("hosts")
    }

    fn write(&mut self, lines: &str) {
        self.edits += 1;
        let draft = self.folder.path().join("draft");
        fs::write(&draft, lines).unwrap();
        // A change is noticed by the time of the file, in whole seconds.
        File::open(&draft)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(self.edits))
            .unwrap();
        fs::rename(draft, self.path()).unwrap();
    }

    fn rolecall(&self) -> Command {
        let mut command = rolecall();
        command.env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", self.path());
        command
    }
}

#[test]
fn a_name_gives_many_addresses_and_is_resolved_again() {
    let port = Port::reserve().unwrap();
    let start = |ip: &str, config: String| {
        Server::start_on(port.number(), ServerOptions { ip: ip.parse().ok(), config, ..Default::default() })
            .unwrap()
    };
    let mut first = start("127.0.0.2", String::new());
    let (second, third) = (start("127.0.0.3", first.replicaof()), start("127.0.0.4", first.replicaof()));
    until("the replicas to link", || {
        [&second, &third].iter().all(|node| node.info("master_link_status").unwrap() == "up")
    });
    let mut hosts = Hosts::new("127.0.0.2 redis.test\n127.0.0.3 redis.test\n");
    let proxy = Proxy::start_with(hosts.rolecall(), &format!("--backend redis.test:{}", port.number()));
    proxy.wait_for_master(&first);
    let watches =
        |server: &Server| proxy.get("/status").1.contains(&format!("\"address\": \"{}\"", server.address));
    assert!(watches(&second) && !watches(&third));

    // The master is kept although its name no longer lists it.
    let mut client = proxy.linked_client();
    hosts.write("127.0.0.4 redis.test\n");
    until("the new answer", || watches(&third) && !watches(&second));
    client.run(&["SET", "k", "v"]).unwrap();

    first.process.kill();
    third.run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    proxy.wait_for_master(&third);
}

#[test]
fn a_name_with_both_families_finds_a_server_that_has_one() {
    let server = redis("");
    let hosts = Hosts::new("::1 redis.test\n127.0.0.1 redis.test\n");
    Proxy::start_with(hosts.rolecall(), &format!("--backend redis.test:{}", server.address.port()))
        .linked_client();
}

#[test]
fn one_sentinel_is_enough_to_learn_an_ipv6_group_and_to_outlive_that_sentinel() {
    let mut group =
        Group::start(&GroupOptions { ip: Some(Ipv6Addr::LOCALHOST.into()), ..Default::default() }).unwrap();
    let proxy = Proxy::start(&flags("--sentinel", &group.sentinels[..1]));
    proxy.wait_for_status("all three", |status| status["reason"] == "3 of 3 Sentinels name it");
    group.sentinels[0].process.kill();
    group.nodes[0].process.kill();
    successor(&proxy, &group, 0);
    assert_eq!(proxy.client().run(&["SET", "k", "v"]).unwrap(), "OK");
}

#[test]
fn sentinels_may_announce_host_names() {
    // Not every machine gives localhost an IPv6 address.
    let master = Server::start(ServerOptions { ip: "127.0.0.1".parse().ok(), ..Default::default() }).unwrap();
    let config = format!(
        "sentinel resolve-hostnames yes\nsentinel announce-hostnames yes\nsentinel monitor cache localhost {} 1",
        master.address.port()
    );
    let sentinel = Server::start(ServerOptions { sentinel: true, config, ..Default::default() }).unwrap();
    let proxy = Proxy::start(&format!("--sentinel {} --master-name cache", sentinel.address));
    proxy.wait_for_master(&master);
    assert!(proxy.status()["sentinels"][0]["names"].as_str().unwrap().starts_with("localhost:"));
}

#[test]
fn users_with_least_rights_follow_a_failover_and_lend_nothing_to_clients() {
    let mut group = Group::start(&GroupOptions {
        password: Some("for-clients".into()),
        sentinel_password: Some("for-sentinels".into()),
        node_config: "user probe on >for-probes -@all +info".into(),
        ..Default::default()
    })
    .unwrap();
    let grants = "+sentinel|myid +sentinel|master +sentinel|replicas +sentinel|sentinels +sentinel|get-master-addr-by-name";
    for sentinel in &group.sentinels {
        sentinel
            .run(&format!("ACL SETUSER watcher on >for-watching {grants}").split(' ').collect::<Vec<_>>())
            .unwrap();
    }
    let mut command = rolecall();
    command.env("ROLECALL_PASSWORD", "for-probes").env("ROLECALL_SENTINEL_PASSWORD", "for-watching");
    let own =
        format!("{} --username probe --sentinel-username watcher", flags("--sentinel", &group.sentinels));
    let proxy = Proxy::start_with(command, &own);
    assert!(proxy.client().run(&["INFO"]).unwrap_err().to_string().starts_with("NOAUTH"));

    let writer = proxy.writer(Some("for-clients"));
    group.nodes[0].process.kill();
    wait_for_writes(&writer);
    for server in group.nodes[1..].iter().chain(&group.sentinels) {
        assert_eq!(server.run(&["ACL", "LOG"]).unwrap(), "");
    }
}

#[test]
fn a_password_may_hold_any_bytes() {
    let password = b" \"\\\xff\r\n$1 *\xc3 ".to_vec();
    let server =
        Server::start(ServerOptions { password: Some(password.clone()), ..Default::default() }).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("password");
    for ending in ["", "\n", "\r\n"] {
        fs::write(&file, [&password, ending.as_bytes()].concat()).unwrap();
        Proxy::before(&server, &format!("--password-file {}", file.display()));
    }
    let mut command = rolecall();
    command.env("ROLECALL_PASSWORD", OsStr::from_bytes(&password));
    Proxy::start_with(command, &flags("--backend", [&server])).wait_for_master(&server);

    server.run(&["CONFIG", "SET", "requirepass", "a"]).unwrap();
    rolecall_sandbox::Client::connect(server.address)
        .unwrap()
        .log_in(Some(b"a"))
        .unwrap()
        .run(&["ACL", "SETUSER", "nul", "on", ">a\0b", "+info"])
        .unwrap();
    fs::write(&file, "a\0b\n").unwrap();
    let proxy = Proxy::start(&format!(
        "--backend {} --username nul --password-file {}",
        server.address,
        file.display()
    ));
    proxy.wait_for_status("a master", |status| status["master"]["health"] == "serving");
}

#[test]
fn a_config_file_from_windows_works_and_the_environment_wins_over_it() {
    let server =
        Server::start(ServerOptions { password: Some(b"right".into()), ..Default::default() }).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("rolecall.toml");
    let text = format!(
        "\u{feff}# Cache\r\nbackend = [\"{}\"]\r\npassword-file = 'pw'\r\nmax-clients = 7\r\n",
        server.address
    );
    fs::write(&file, text).unwrap();
    fs::write(folder.path().join("pw"), "right\r\n").unwrap();
    let proxy = Proxy::start(&format!("--config {}", file.display()));
    proxy.wait_for_master(&server);
    assert_eq!(proxy.status()["clients"]["max"], 7);

    fs::write(folder.path().join("pw"), "wrong").unwrap();
    let mut command = rolecall();
    command.env("ROLECALL_PASSWORD", "right").env("ROLECALL_MAX_CLIENTS", "8");
    let proxy = Proxy::start_with(command, &format!("--config {}", file.display()));
    proxy.wait_for_master(&server);
    assert_eq!(proxy.status()["clients"]["max"], 8);
}
