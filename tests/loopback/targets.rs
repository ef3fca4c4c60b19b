//! A switchover's target that would refuse the clients, or that announces an address which the proxy cannot reach.

use std::io::{Write, copy};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rolecall_sandbox::{GroupOptions, MASTER_NAME, loopback};

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{after, flags, say, until};

#[test]
fn one_that_would_refuse_a_login_or_a_setting_is_refused_before_anyone_is_held() {
    let stage = Stage::start(&with_sentinels(0), 1);
    let (nodes, to) =
        (&stage.group.nodes, format!("{} --to {}", stage.flags(), stage.group.nodes[1].address));
    let set_user = |node: usize, rules: &str| {
        assert_eq!(say(&mut nodes[node].client().unwrap(), &format!("ACL SETUSER app {rules}")), "OK");
    };
    set_user(0, "on >secret ~* &* +@all");
    let mut client = after(stage.client(), &["AUTH app secret", "SELECT 3"]);
    let _subscriber = after(stage.client(), &["AUTH app secret", "SUBSCRIBE news"]);
    for rules in ["off", "on >other ~* &* +@all", ">secret -select", "+select resetchannels"] {
        set_user(1, rules);
        let reason = stage.refusal(&to);
        assert!(
            reason.contains("would refuse clients of the user \"app\"") && !reason.contains("secret"),
            "{reason}"
        );
    }
    assert!(!stage.proxies[0].process.log().contains("held clients"));

    set_user(1, "&*");
    assert_eq!(stage.switch_to(1)["closedClients"], 0);
    // The client has not spoken since, so it has no connection to any server.
    let reason = stage.refusal_on(1, &format!("{} --to {}", stage.flags(), nodes[2].address));
    assert!(reason.contains("\"app\""), "{reason}");
    assert_eq!(say(&mut client, "ACL WHOAMI"), "app");
}

#[test]
fn one_that_wants_a_login_is_refused_for_clients_that_have_none() {
    let node_config = "user operator on >secret ~* &* +@all".into();
    let mut stage = Stage::start(&GroupOptions { node_config, ..with_sentinels(0) }, 0);
    let password = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&password, "secret").unwrap();
    let flags =
        format!("{} --username operator --password-file {}", stage.flags(), password.path().display());
    stage.add_proxy(&flags);
    let _client = stage.proxies[0].linked_client();
    stage.group.nodes[1].run(&["CONFIG", "SET", "requirepass", "other"]).unwrap();
    let reason = stage.refusal(&format!("{flags} --to {}", stage.group.nodes[1].address));
    assert!(reason.contains("would refuse clients of the user \"default\""), "{reason}");
}

#[test]
fn a_login_that_the_master_too_has_retired_stops_nothing() {
    let stage = Stage::start(&with_sentinels(0), 1);
    let _client = after(stage.client(), &["AUTH load load-password"]);
    for node in &stage.group.nodes {
        node.run(&["ACL", "SETUSER", "load", "resetpass", ">newer"]).unwrap();
    }
    stage.switch_to(1);
}

#[test]
fn one_with_too_low_a_maxclients_is_passed_over_or_refused() {
    let stage = Stage::start(&with_sentinels(0), 1);
    let nodes = &stage.group.nodes;
    nodes[1].run(&["CONFIG", "SET", "maxclients", "60"]).unwrap();
    nodes[1].run(&["CONFIG", "SET", "replica-priority", "1"]).unwrap();
    let mut clients: Vec<_> = (0..100).map(|_| stage.proxies[0].linked_client()).collect();
    let reason = stage.refusal(&format!("{} --to {}", stage.flags(), nodes[1].address));
    assert!(reason.contains("maxclients is 60"), "{reason}");
    assert_eq!(stage.switch("")["to"], nodes[2].address.to_string());
    clients.iter_mut().for_each(|client| assert_eq!(say(client, "PING"), "PONG"));

    let forced = stage.switch(&format!("--to {} --force", nodes[1].address));
    assert!(forced["warnings"][0].as_str().unwrap().contains("maxclients is 60"), "{forced:#}");
    assert_eq!(nodes[1].info("rejected_connections").unwrap(), "0");
}

#[test]
fn clients_that_share_count_towards_maxclients() {
    let options = GroupOptions { node_config: "maxclients 40".into(), ..with_sentinels(0) };
    let stage = Stage::start_with(&options, 1, "--share");
    let _clients: Vec<_> = (0..50).map(|_| stage.proxies[0].sharing_client(&[])).collect();
    let reason = stage.refusal(&stage.flags());
    assert!(reason.contains("maxclients is 40") && reason.contains("50 clients"), "{reason}");
}

/// Forwards to a server. A connection that logs in as the user `outsider`, or that comes while `is_shut`, gets no answer.
fn private_address(server: SocketAddr, is_shut: Arc<AtomicBool>) -> SocketAddr {
    let listener = TcpListener::bind((loopback(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let forward = move |mut client: TcpStream, is_shut: bool| {
        let mut first = [0; 64];
        let length = client.peek(&mut first)?;
        let is_sentinel = String::from_utf8_lossy(&first[..length]).contains("sentinel-");
        if (is_shut && is_sentinel) || String::from_utf8_lossy(&first[..length]).contains("outsider") {
            return copy(&mut client, &mut std::io::sink());
        }
        let mut server = TcpStream::connect(server)?;
        [&client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
        let (mut from_server, mut to_client) = (server.try_clone()?, client.try_clone()?);
        thread::spawn(move || {
            let _ = copy(&mut from_server, &mut to_client).and_then(|_| to_client.flush());
            to_client.shutdown(std::net::Shutdown::Both)
        });
        let _ = copy(&mut client, &mut server);
        server.shutdown(std::net::Shutdown::Both).map(|()| 0)
    };
    thread::spawn(move || {
        for client in listener.incoming().take(2000).flatten() {
            let is_shut = is_shut.load(Relaxed);
            thread::spawn(move || forward(client, is_shut));
        }
    });
    address
}

/// A Sentinel forgets every run id when it hears of a new master. Here it never learns them again.
#[test]
fn behind_port_forwards_clients_do_not_wait_for_sentinel_to_look_at_the_new_master() {
    let node_config = "user outsider on >secret ~* &* +@all".into();
    let stage = Stage::start(&GroupOptions { nodes: 2, node_config, ..with_sentinels(1) }, 0);
    let (nodes, sentinel, is_shut) =
        (&stage.group.nodes, &stage.group.sentinels[0], Arc::<AtomicBool>::default());
    let private = [0, 1].map(|node| private_address(nodes[node].address, is_shut.clone()));
    let (ip, ports) = (loopback().to_string(), private.map(|address| address.port().to_string()));
    for (node, port) in nodes.iter().zip(&ports) {
        node.run(&["CONFIG", "SET", "replica-announce-port", port]).unwrap();
    }
    nodes[1].run(&["REPLICAOF", &ip, &ports[0]]).unwrap();
    until("the replica", || {
        nodes[0].info("slave0").is_ok_and(|it| it.contains(&format!("{},state=online", ports[1])))
    });
    sentinel.run(&["SENTINEL", "REMOVE", MASTER_NAME]).unwrap();
    sentinel.run(&["SENTINEL", "MONITOR", MASTER_NAME, &ip, &ports[0], "1"]).unwrap();
    let replica = nodes[1].info("run_id").unwrap();
    until("Sentinel", || sentinel.run(&["SENTINEL", "REPLICAS", MASTER_NAME]).unwrap().contains(&replica));

    let password = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&password, "secret").unwrap();
    let (backends, password) = (flags("--backend", nodes), password.path().display());
    let flags = format!("{} {backends} --username outsider --password-file {password}", stage.flags());
    let proxy = crate::support::Proxy::start(&flags);
    proxy.wait_for_master(&nodes[0]);
    until("the proxy's seat", || nodes[0].run(&["CLIENT", "LIST"]).unwrap().contains("name=rolecall-proxy"));
    let mut client = proxy.linked_client();
    is_shut.store(true, Relaxed);
    let output = stage.ask(&flags);
    assert!(output.status.success(), "{output:?}");
    assert_eq!(say(&mut client, "INCR n"), "1");
    assert!(!sentinel.run(&["SENTINEL", "MASTER", MASTER_NAME]).unwrap().contains(&replica));
}

#[test]
fn a_client_that_cannot_move_anyway_stops_nothing() {
    let stage = Stage::start(&with_sentinels(0), 1);
    // The target then has no client with the listener's id.
    (0..100).for_each(|_| _ = stage.group.nodes[0].run(&["PING"]).unwrap());
    let mut listener = stage.client();
    let _tracking =
        after(stage.client(), &[&format!("CLIENT TRACKING on REDIRECT {}", say(&mut listener, "CLIENT ID"))]);
    stage.switch_closing(1, "");
}
