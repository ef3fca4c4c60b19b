//! These tests check which clients share a connection with `--share`, and what state a client keeps when it leaves one.

use std::io::Write;

use rolecall_sandbox::{Client, Group, GroupOptions, Server, encode};

use crate::support::{Proxy, after, flags, read_to_close, redis, say, until};

fn sharing(config: &str) -> (Server, Proxy) {
    let server = redis(config);
    let proxy = Proxy::before(&server, "--share --threads 1");
    (server, proxy)
}

fn has_wait_aof(server: &Server) -> bool {
    !server.run(&["COMMAND", "INFO", "waitaof"]).unwrap().is_empty()
}

#[test]
fn clients_with_the_same_user_database_and_protocol_share_one_connection() {
    let (server, proxy) = sharing("user ann on >her ~ann* &* +@all\n");
    let mut admin = server.client().unwrap();
    admin.run(&["CONFIG", "SET", "requirepass", "pw"]).unwrap();
    let kinds: [(&[&str], &str); 4] = [
        (&["AUTH pw", "SELECT 0", "CLIENT SETNAME mine", "SET k plain"], "plain"),
        (&["AUTH default pw", "SELECT 1", "SET k one"], "one"),
        (&["AUTH pw", "HELLO 3"], "plain"),
        (&["HELLO 2 AUTH ann her"], "NOPERM"),
    ];
    let mut clients: Vec<_> = (0..20).map(|index| proxy.sharing_client(kinds[index % 4].0)).collect();
    clients.iter_mut().for_each(|client| client.send(&["GET", "k"]).unwrap());
    for (index, client) in clients.iter_mut().enumerate() {
        assert!(rolecall_sandbox::text(&client.receive().unwrap()).starts_with(kinds[index % 4].1));
    }
    assert_eq!(proxy.metric("rolecall_shared_clients"), 20.0);
    assert_eq!(proxy.metric("rolecall_shared_backend_connections"), 4.0);
    let mut listed = |text| admin.run(&["CLIENT", "LIST"]).unwrap().matches(text).count();
    assert_eq!(listed("name=rolecall-shared "), 4);
    until("their own connections to close", || listed("name=mine") == 0 && listed("user=ann") == 1);
    let _subscriber = after(proxy.client(), &["AUTH pw", "SELECT 5", "PING", "PING", "SUBSCRIBE news"]);
    drop(clients);
    until("the shared ones to close", || listed("name=rolecall-shared ") == 0);
}

#[test]
fn sharing_is_off_by_default() {
    let server = redis("");
    for more in ["", "--share=false"] {
        let proxy = Proxy::before(&server, more);
        let _clients = [(); 2].map(|()| after(proxy.client(), &["PING"; 20]));
        assert_eq!(proxy.metric("rolecall_shared_backend_connections"), 0.0);
    }
}

#[test]
fn any_other_command_runs_in_order_on_a_connection_with_the_clients_state() {
    let (_server, proxy) = sharing("user ann on >her ~* &* +@all\n");
    let large = format!("SET large {}", "x".repeat(300_000));
    let cases = [
        ("BLPOP list 0.01", ""),
        ("WATCH k", "OK"),
        ("EVAL return(7) 0", "7"),
        ("MULTI", "OK"),
        ("SUBSCRIBE news", "subscribe news 1"),
        ("WAIT 0 0", "0"),
        ("CLIENT TRACKING on", "OK"),
        ("JSON.NOPE k", "ERR unknown command"),
        (&large, "OK"),
    ];
    let state = ["AUTH ann her", "SELECT 3", "CLIENT SETNAME mine"];
    let mut other = proxy.sharing_client(&state);
    for (index, (command, reply)) in cases.into_iter().enumerate() {
        let mut client = proxy.sharing_client(&state);
        let pipeline = ["INCR n", command, "CLIENT INFO"].map(|it| encode(&Vec::from_iter(it.split(' '))));
        client.stream.write_all(&pipeline.concat()).unwrap();
        let [count, answer, info] = [(); 3].map(|()| rolecall_sandbox::text(&client.receive().unwrap()));
        assert_eq!(count, (index + 1).to_string());
        assert!(answer.starts_with(reply), "{answer}");
        let has_state = ["user=ann", "db=3", "name=mine"].iter().all(|it| info.contains(it));
        assert!(has_state || info == "QUEUED" || command.starts_with("SUBSCRIBE"), "{info}");
        assert_eq!(say(&mut other, "GET n"), count);
        assert_eq!(proxy.metric("rolecall_shared_left_total"), (index + 1) as f64);
    }
    let spliced = |direction| {
        proxy.metric(&format!("rolecall_bytes_total{{direction=\"{direction}\",method=\"spliced\"}}"))
    };
    assert!(spliced("request") > 200_000.0);
    (0..2).for_each(|_| assert_eq!(say(&mut other, "GET large").len(), 300_000));
    assert!(spliced("reply") > 200_000.0, "a client that gets large replies goes on sharing");
}

#[test]
fn wait_covers_the_writes_that_were_shared_whatever_the_user_may_do() {
    let users = ["&* +@all", "resetchannels +@all", "resetchannels +@all -@dangerous &rolecall:wait"];
    let users = users.iter().chain(&["resetchannels +@all -@dangerous"]).enumerate();
    let node_config = users.map(|(index, rights)| format!("user u{index} on >pw ~* {rights}\n")).collect();
    let options = GroupOptions { nodes: 2, sentinels: 0, node_config, ..GroupOptions::default() };
    let group = Group::start(&options).unwrap();
    let proxy = Proxy::before(&group.nodes[0], "--share");
    let mut listener = after(group.nodes[0].client().unwrap(), &["PSUBSCRIBE *"]);
    let mut clients: Vec<_> =
        (0..3).map(|index| proxy.sharing_client(&[&format!("AUTH u{index} pw")])).collect();
    clients.push(match has_wait_aof(&group.nodes[0]) {
        true => after(proxy.client(), &["AUTH u3 pw", "PING", "PING"]),
        false => proxy.sharing_client(&["AUTH u3 pw"]),
    });
    if has_wait_aof(&group.nodes[0]) {
        proxy.wait_for_log(
            "clients do not share, since WAIT could not cover their writes; grant it +spublish",
        );
    }

    group.nodes[1].process.freeze().unwrap();
    for client in &mut clients {
        assert_eq!(say(client, "SET k v"), "OK");
        assert_eq!(say(client, "WAIT 1 30"), "0");
    }
    group.nodes[1].process.thaw().unwrap();
    clients.iter_mut().for_each(|client| assert_eq!(say(client, "WAIT 1 0"), "1"));
    assert_eq!(say(&mut listener, "PING"), "pong ", "it has heard of the proxy's doings");
}

#[test]
fn waitaof_covers_shared_writes_on_a_master_without_replicas_or_else_refuses() {
    let (server, proxy) = sharing("appendonly yes\nappendfsync no\nuser ann on >her ~* &* +@all\n");
    let mut clients = [(); 2].map(|()| proxy.sharing_client(&["AUTH ann her"]));
    let ask = |client: &mut Client| say(client, "SET k v") + &say(client, "WAITAOF 1 0 30");
    let direct = ask(&mut server.client().unwrap());
    assert_eq!(ask(&mut clients[0]), direct);

    server.run(&["ACL", "SETUSER", "ann", "-swapdb"]).unwrap();
    let expected = if has_wait_aof(&server) { "OKUNBLOCKED" } else { &direct };
    assert!(ask(&mut clients[1]).starts_with(expected));
}

#[test]
fn redis_checks_every_login_although_a_shared_connection_is_logged_in() {
    let (server, proxy) = sharing("user ann on >her ~* &* +@all\n");
    let mut admin = server.client().unwrap();
    let (mut old, mut ann) = (proxy.sharing_client(&[]), proxy.sharing_client(&["AUTH ann her"]));
    admin.run(&["CONFIG", "SET", "requirepass", "new"]).unwrap();
    admin.run(&["ACL", "SETUSER", "ann", "resetpass", ">changed"]).unwrap();
    for login in ["PING", "AUTH ann her", "AUTH ann wrong", "RESET"] {
        let mut unauthenticated = after(proxy.client(), &[login]);
        (0..20).for_each(|_| assert!(say(&mut unauthenticated, "GET k").starts_with("NOAUTH"), "{login}"));
    }
    // The clients stay logged in, as they would on dedicated connections, until they need one.
    assert_eq!([say(&mut old, "PING"), say(&mut ann, "PING")], ["PONG"; 2]);
    ann.send(&["MULTI"]).unwrap();
    assert!(read_to_close(&mut ann.stream).starts_with("-LOADING Redis now refuses this connection's login"));
    assert_eq!(proxy.metric("rolecall_connections_closed_total{reason=\"login_refused\"}"), 1.0);
}

#[test]
fn a_login_that_only_seems_accepted_opens_no_shared_connection() {
    let (server, proxy) = sharing("user ann on >old ~* &* +@all\nuser guest on >pw ~* +@all -@write\n");
    let _ann = proxy.sharing_client(&["AUTH ann old"]);
    server.run(&["ACL", "SETUSER", "ann", "resetpass", ">new"]).unwrap();
    let mut guest = after(proxy.client(), &["AUTH guest pw", "MULTI", "AUTH ann old"]);
    // Redis 8 leaves the refusal out of EXEC's reply, which so takes in the next one.
    guest.send(&["EXEC"]).unwrap();
    guest.send(&["ECHO", "next"]).unwrap();
    while guest.next_text().unwrap() != "next" {}
    (0..20).for_each(|_| _ = say(&mut guest, "PING"));
    assert!(say(&mut guest, "SET k v").starts_with("NOPERM"));
}

#[test]
fn a_client_can_log_in_again_after_its_password_has_changed() {
    let (server, proxy) = sharing("user ann on >old ~* &* +@all\n");
    let cases =
        [("AUTH ann old", "AUTH ann new"), ("AUTH ann old", "HELLO 2 AUTH ann new"), ("PING", "AUTH new")];
    let mut clients = cases.map(|(login, _)| proxy.sharing_client(&[login, "SELECT 1", "SET k v"]));
    let changes = ["ACL SETUSER ann resetpass >new", "CONFIG SET requirepass new"];
    after(server.client().unwrap(), &changes);
    for (client, (_, login)) in clients.iter_mut().zip(cases) {
        client.run(&Vec::from_iter(login.split(' '))).unwrap();
        assert_eq!(say(client, "GET k"), "v");
    }
}

#[test]
fn a_revoked_user_loses_access_and_nobody_else_does() {
    let (server, proxy) = sharing("user ann on >her ~* &* +@all\n");
    let (mut other, mut anns) =
        (proxy.sharing_client(&[]), [(); 2].map(|()| proxy.sharing_client(&["AUTH ann her"])));
    server.run(&["ACL", "SETUSER", "ann", "-get"]).unwrap();
    assert!(say(&mut anns[0], "GET k").starts_with("NOPERM"));
    server.run(&["ACL", "DELUSER", "ann"]).unwrap();
    until("Redis to close theirs", || proxy.metric("rolecall_shared_clients") == 1.0);
    for ann in &mut anns {
        ann.send(&["PING"]).unwrap();
        assert!(read_to_close(&mut ann.stream).starts_with("-LOADING Redis now refuses"));
    }
    assert_eq!(say(&mut other, "PING"), "PONG");
}

#[test]
fn a_reader_that_stops_sharing_keeps_its_replica() {
    let group = Group::start(&GroupOptions { sentinels: 0, ..GroupOptions::default() }).unwrap();
    let proxy = Proxy::start(&format!("--share {}", flags("--backend", &group.nodes)));
    proxy.wait_for_status("two replicas", |status| {
        status["nodes"].as_array().unwrap().iter().filter(|node| node["serves_reads"] == true).count() == 2
    });
    for _ in 0..3 {
        let mut reader = proxy.share(|| Client::connect(proxy.read_address).unwrap());
        let replica = reader.info("run_id").unwrap();
        assert_eq!(say(&mut reader, "CLIENT GETNAME"), "");
        assert_eq!(reader.info("run_id").unwrap(), replica);
    }
    assert_eq!(proxy.metric("rolecall_connections_moved_total{cause=\"switchover\"}"), 0.0);
}
