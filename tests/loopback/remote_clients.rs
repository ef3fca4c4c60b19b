//! Redis takes a client of a proxy on its machine for local only if it would have done so directly.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::process::Command;

use rolecall_sandbox::{Client, GroupOptions, Server, ServerOptions, WAIT_TIMEOUT};
use rustix::net::{self, AddressFamily, SocketType};

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{Proxy, after, major_version, rolecall, say, until};

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

fn connect_from(source: &str, address: SocketAddr) -> Client {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddr::new(source.parse().unwrap(), 0)).unwrap();
    net::connect(&socket, &address).unwrap();
    let mut client = Client::connect(address).unwrap();
    client.stream = TcpStream::from(socket);
    client.stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    client
}

/// Returns true in a network namespace that has only loopback. Outside, it runs the calling test in one.
fn enter_network_namespace() -> bool {
    if std::env::var_os("IN_TEST_NAMESPACE").is_some() {
        ip("link set lo up");
        return true;
    }
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net"])
        .arg(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", std::thread::current().name().unwrap()])
        .env("IN_TEST_NAMESPACE", "1")
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    false
}

fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
}

/// The proxy's user may run only INFO.
fn start_proxy(server: &Server, flags: &str) -> Proxy {
    let mut command = rolecall();
    command.env("ROLECALL_PASSWORD", "pw");
    let flags = format!("--backend {} --username probe {flags}", server.address);
    let proxy = Proxy::start_on(Ipv6Addr::UNSPECIFIED.into(), command, &flags);
    proxy.wait_for_master(server);
    proxy
}

#[test]
#[ignore = "it needs a network namespace, so only the gate runs it"]
fn protected_mode_and_local_commands_refuse_remote_clients_of_either_family() {
    if !enter_network_namespace() {
        return;
    }
    let has_local_commands = major_version() >= 7;
    let start = |ip| {
        let mut config = "user probe on >pw +info\nprotected-mode yes\n".to_owned();
        if has_local_commands {
            config +=
                "enable-debug-command local\nenable-module-command local\nenable-protected-configs local";
        }
        Server::start(ServerOptions { ip: Some(ip), config, ..Default::default() }).unwrap()
    };
    let call = |proxy: &Proxy, ip: &str, command: &str| {
        say(
            &mut Client::connect((ip.parse::<IpAddr>().unwrap(), proxy.address.port()).into()).unwrap(),
            command,
        )
    };
    let servers = LOOPBACKS.map(start);
    let proxies = servers.each_ref().map(|server| start_proxy(server, ""));

    // With only an IPv6 address, no connection to 127.0.0.1 can look remote.
    ip("address add 2001:db8::1/128 dev lo nodad");
    assert!(call(&proxies[0], "2001:db8::1", "PING").contains("--treat-clients-as-local"));
    ip("address add 192.0.2.1/32 dev lo");

    for (server, proxy) in servers.iter().zip(&proxies) {
        let trusting = start_proxy(server, "--treat-clients-as-local");
        for remote in ["192.0.2.1", "2001:db8::1"] {
            // Redis 6.2 has no protected mode once it is given addresses to bind.
            if has_local_commands {
                assert!(call(proxy, remote, "PING").contains("in protected mode"), "{remote}");
            }
            assert_eq!(call(&trusting, remote, "PING"), "PONG");

            server.run(&["CONFIG", "SET", "protected-mode", "no"]).unwrap();
            let seen_as = call(proxy, remote, "CLIENT INFO");
            assert!(
                seen_as.contains(" addr=192.0.2.1:") || seen_as.contains(" addr=[2001:db8::1]:"),
                "{seen_as}"
            );
            for command in ["DEBUG SLEEP 0", "MODULE UNLOAD none", "CONFIG SET dbfilename other.rdb"] {
                let is_refused =
                    |reply: String| reply.contains("not allowed") || reply.contains("protected config");
                assert_eq!(is_refused(call(proxy, remote, command)), has_local_commands, "{command}");
                assert!(
                    !is_refused(call(proxy, "127.0.0.1", command))
                        && !is_refused(call(proxy, "::1", command))
                );
            }
            server.run(&["CONFIG", "SET", "protected-mode", "yes"]).unwrap();
        }
    }
}

/// Redis before 7.2 takes 127.0.0.2 for remote, so the proxy treats it apart from 127.0.0.1 too.
#[test]
fn a_client_stays_remote_on_a_shared_connection_and_through_a_switchover() {
    let node_config = "protected-mode no".into();
    let options = GroupOptions { nodes: 2, ip: Some(LOOPBACKS[0]), node_config, ..with_sentinels(0) };
    let mut stage = Stage::start(&options, 0);
    let flags = format!("{} --share --threads 1", stage.flags());
    stage.proxies.push(Proxy::start_on(Ipv6Addr::UNSPECIFIED.into(), rolecall(), &flags));
    let proxy = &stage.proxies[0];
    proxy.wait_for_master(&stage.group.nodes[0]);
    let remote = || connect_from("127.0.0.2", (LOOPBACKS[0], proxy.address.port()).into());
    let remote_connections = |node: usize, mark: &str| {
        let list = stage.group.nodes[node].run(&["CLIENT", "LIST"]).unwrap();
        list.lines().filter(|line| line.contains(" addr=127.0.0.2:") && line.contains(mark)).count()
    };

    let (_local, mut sharing) = (proxy.sharing_client(&[]), proxy.share(remote));
    assert_eq!(remote_connections(0, "name=rolecall-shared"), 1);
    assert!(say(&mut sharing, "CLIENT INFO").contains(" addr=127.0.0.2:"));

    let _subscriber = after(remote(), &["SUBSCRIBE news"]);
    until("the proxy to take part", || {
        stage.group.nodes[0].run(&["CLIENT", "LIST"]).unwrap().contains("name=rolecall-proxy")
    });
    stage.switch_to(1);
    assert_eq!(remote_connections(1, " sub=1 "), 1);
    assert!(say(&mut sharing, "CLIENT INFO").contains(" addr=127.0.0.2:"));
}
