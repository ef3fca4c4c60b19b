//! TLS to the servers and from clients: what it carries, whom it refuses, and its renewal.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, thread};

use rolecall_sandbox::{Client, ClientTls, GroupOptions, Issued, Server, ServerOptions, Writer};
use rolecall_testkit::Authority;

use crate::support::stage::{Stage, with_sentinels};
use crate::support::tls::{Files, NAMES};
use crate::support::{
    Proxy, after, has_seen, read_to_close, redis, rolecall, say, successor, until, wait_for_writes,
};

/// These tests each need most of a core, and Redis must still answer in time.
fn take_turns() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn issued() -> Issued {
    Authority::costly().unwrap().issue(&NAMES).unwrap()
}

fn tls_redis(issued: &Issued, config: &str) -> Server {
    Server::start(ServerOptions { tls: Some(issued.clone()), config: config.into(), ..Default::default() })
        .unwrap()
}

/// Redis 6 is refused a switchover until it is kept to TLS 1.2.
fn allow_switchovers(stage: &Stage) {
    if stage.group.nodes[0].info("redis_version").unwrap().starts_with("6.") {
        assert!(stage.refusal(&stage.flags()).contains("set tls-protocols TLSv1.2"));
        for node in &stage.group.nodes {
            assert_eq!(node.run(&["CONFIG", "SET", "tls-protocols", "TLSv1.2"]).unwrap(), "OK");
        }
    }
}

fn closed(proxy: &Proxy, reason: &str) -> f64 {
    proxy.metric(&format!("rolecall_connections_closed_total{{reason=\"{reason}\"}}"))
}

#[test]
fn switchovers_go_unnoticed_and_a_failover_moves_clients_with_tls_everywhere() {
    let _turn = take_turns();
    let options = GroupOptions {
        password: Some("secret".into()),
        tls: Some(issued()),
        down_after: Duration::from_secs(3),
        ..with_sentinels(3)
    };
    let mut stage = Stage::start(&options, 1);
    stage.add_proxy(&format!("{} --share", stage.flags()));
    allow_switchovers(&stage);
    let load = stage.load();
    for round in 1..=4 {
        until("clients to share", || stage.proxies[1].metric("rolecall_shared_clients") >= 5.0);
        let report = stage.switch_to(round % 3);
        load.wait_for_progress().unwrap();
        assert_eq!(report["warnings"].as_array().unwrap().len(), 0, "{report:#}");
    }
    drop(load);
    let mut idle = after(stage.client(), &["SELECT 9", "SET k v", "WAIT 2 30000"]);
    stage.group.nodes[1].process.kill();
    until("the proxy to notice", || stage.proxies[0].status()["master"]["health"] != "serving");
    let mut held = stage.client();
    assert_eq!((say(&mut held, "PING"), say(&mut idle, "GET k")), ("PONG".into(), "v".into()));
    successor(&stage.proxies[0], &stage.group, 1);
}

#[test]
fn subscribers_and_blocked_clients_have_their_handshakes_before_a_switchover_holds_anyone() {
    const EACH: usize = 60;
    let _turn = take_turns();
    let stage = Stage::start(&GroupOptions { tls: Some(issued()), nodes: 2, ..with_sentinels(0) }, 1);
    allow_switchovers(&stage);
    let mut subscribers = [(); EACH].map(|()| after(stage.client(), &["SUBSCRIBE news"]));
    let mut workers = [(); EACH].map(|()| stage.client());
    workers.iter_mut().for_each(|it| it.send(&["BLPOP", "jobs", "0"]).unwrap());
    stage.wait_for_blocked(0, EACH);
    let mut target = stage.group.nodes[1].client().unwrap();

    let report = stage.switch_to(1);
    assert_eq!(report["warnings"].as_array().unwrap().len(), 0, "{report:#}");
    // Redis numbers its clients as they connect, and gets its former master as a replica on promotion.
    let clients = target.run(&["CLIENT", "LIST"]).unwrap();
    let ids = |flag: &str| {
        let lines = clients.lines().filter(|line| line.contains(&format!(" flags={flag} ")));
        lines.map(|line| line.split([' ', '=']).nth(1).unwrap().parse::<u64>().unwrap()).collect::<Vec<_>>()
    };
    let moved = [ids("P"), ids("b")].concat();
    assert!(moved.len() == 2 * EACH && moved.iter().all(|id| *id < ids("S")[0]), "{clients}");
    after(stage.client(), &["PUBLISH news hello", &format!("RPUSH jobs{}", " job".repeat(EACH))]);
    subscribers.iter_mut().for_each(|it| assert_eq!(it.next_text().unwrap(), "message news hello"));
    workers.iter_mut().for_each(|it| assert_eq!(it.next_text().unwrap(), "jobs job"));
}

#[test]
fn any_bytes_cross_with_tls_on_either_side_or_both() {
    let files = Files::new(&issued());
    let (plain, secure) = (redis(""), tls_redis(&files.issued, ""));
    let value: String = (0..400_000).map(|number| format!("{number:08}")).collect();
    for (server, takes_tls) in [(&plain, true), (&secure, false), (&secure, true)] {
        let backends = if server.address == secure.address { files.backend_flags() } else { String::new() };
        let listener = if takes_tls { files.listener_flags() } else { String::new() };
        let proxy = Proxy::before(server, &format!("{backends} {listener} --suspect-after 5s"));
        let mut client = proxy.client().secure(takes_tls.then(|| files.client()).as_ref()).unwrap();
        for length in [0, 1, 16_384, 16_385, 40_000, value.len()] {
            assert!(client.run(&["ECHO", &value[..length]]).unwrap() == value[..length], "{length}");
        }
        // Far more than the sockets hold, before anything is read.
        (0..4).for_each(|_| client.send(&["ECHO", &value]).unwrap());
        client.write_all(&b"PING\r\n".repeat(5000)).unwrap();
        (0..4).for_each(|_| assert!(client.next_text().unwrap() == value));
        (0..5000).for_each(|_| assert_eq!(client.next_text().unwrap(), "PONG"));
        assert_eq!(proxy.status()["clients"]["replies"]["spliced_bytes"], 0);
    }
}

#[test]
fn what_a_held_client_sent_before_it_closed_is_never_delivered() {
    let (files, mut server) = (Files::new(&issued()), redis(""));
    let proxy = Proxy::before(&server, &files.listener_flags());
    server.process.kill();
    proxy.wait_for_no_master("");
    let [mut patient, mut gone] = [(); 2].map(|()| proxy.client().secure(Some(&files.client())).unwrap());
    patient.send(&["APPEND", "patient", &"x".repeat(100_000)]).unwrap();
    gone.send(&["SET", "gone", "1"]).unwrap();
    proxy.wait_for_held(2);
    gone.hang_up();
    server.restart("").unwrap();
    assert_eq!(patient.next_text().unwrap(), "100000");
    assert!(!has_seen(&server, "set"));
}

#[test]
fn a_server_that_cannot_be_verified_is_not_used_and_the_log_says_why() {
    let (authority, other) = (Authority::new().unwrap(), Files::new(&issued()));
    let files = Files::new(&authority.issue(&["localhost"]).unwrap());
    // Not every machine gives localhost an IPv6 address.
    let (ip, tls) = ("127.0.0.1".parse().ok(), Some(files.issued.clone()));
    let server = Server::start(ServerOptions { ip, tls, ..Default::default() }).unwrap();
    let (by_address, by_name) = (server.address.to_string(), format!("localhost:{}", server.address.port()));
    let only_ca = format!("--backend-tls-ca-file {}", files.path("ca.crt"));
    let strangers = other.backend_flags().replace(&other.path("ca.crt"), &files.path("ca.crt"));
    for (backend, flags, problem) in [
        (&by_address, files.backend_flags(), "lacks the name 127.0.0.1"),
        (&by_name, files.backend_flags() + " --backend-tls-name elsewhere", "lacks the name elsewhere"),
        (&by_name, other.backend_flags(), "from no CA that we trust"),
        (&by_name, only_ca, "wants a client certificate"),
        (&by_name, strangers, "refuses our client certificate"),
        (&by_name, String::new(), "give --backend-tls-ca-file"),
    ] {
        let proxy = Proxy::start(&format!("--backend {backend} {flags}"));
        proxy.wait_for_log(problem);
        assert!(proxy.status()["master"].is_null());
    }
    for flags in
        [format!("--backend {by_name}"), format!("--backend {by_address} --backend-tls-name localhost")]
    {
        Proxy::start(&format!("{flags} {}", files.backend_flags())).linked_client();
    }
}

#[test]
fn the_proxys_certificate_logs_no_client_in() {
    let files = Files::new(&issued());
    let server = tls_redis(&files.issued, "user localhost on +@all\n");
    let proxy = Proxy::before(&server, &files.backend_flags());
    if server.run(&["CONFIG", "SET", "tls-auth-clients-user", "CN"]).is_ok() {
        assert_eq!(server.run(&["ACL", "WHOAMI"]).unwrap(), "localhost");
    }
    assert_eq!(say(&mut proxy.client(), "ACL WHOAMI"), "default");
}

#[test]
fn a_client_certificate_that_redis_refuses_is_not_taken() {
    let files = Files::new(&issued());
    let server = tls_redis(&files.issued, "");
    let proxy = Proxy::before(&server, &files.backend_flags());
    Issued { roots: files.issued.roots.clone(), ..issued() }.write(files.folder.path()).unwrap();
    proxy.wait_for_log("refuses our client certificate");
    proxy.linked_client();
    until("the metric", || proxy.metric("rolecall_file_broken{flag=\"backend-tls-cert-file\"}") == 1.0);
}

#[test]
fn clients_that_do_not_belong_are_refused_quickly_and_told_why() {
    let (files, server) = (Files::new(&issued()), redis(""));
    let limits =
        format!("--tls-client-ca-file {} --handshake-timeout 1s --max-clients 3", files.path("ca.crt"));
    let proxy = Proxy::before(&server, &format!("{} {limits}", files.listener_flags()));
    let ping =
        |tls: &ClientTls| proxy.client().secure(Some(tls)).and_then(|mut it| it.run(&["PING"]).map(|_| it));
    let is_empty = || until("every seat to be free", || proxy.metric("rolecall_connections") == 0.0);

    assert!(say(&mut proxy.client(), "PING").starts_with("ERR this port takes only TLS"));
    for (own, alert) in [(None, "CertificateRequired"), (Some(&issued()), "DecryptError")] {
        let refusal = ping(&ClientTls::new(&files.issued.roots, NAMES[0], own).unwrap()).err().unwrap();
        assert!(refusal.to_string().contains(alert), "{refusal}");
    }
    is_empty();
    let [mut silent, mut slow, mut endless] = [(); 3].map(|()| proxy.client().stream);
    slow.write_all(&[22, 3, 1]).unwrap();
    // A hello that says it has 60,000 bytes.
    endless.write_all(&[22, 3, 1, 0, 4, 1, 0, 0xea, 0x60]).unwrap();
    endless.write_all(&[&[22, 3, 1, 0x40, 0][..], &[0; 1 << 14]].concat().repeat(3)).unwrap();
    for client in [&mut silent, &mut slow, &mut endless] {
        read_to_close(client);
    }
    assert_eq!(
        ["not_tls", "handshake_failed", "handshake_timeout"].map(|it| closed(&proxy, it)),
        [1.0, 3.0, 2.0]
    );

    drop((silent, slow, endless));
    is_empty();
    let _seated = [(); 3].map(|()| ping(&files.client()).unwrap());
    assert_eq!(ping(&files.client()).err().unwrap().to_string(), "ERR max number of clients reached");
}

#[test]
fn certificates_and_their_ca_change_under_a_writer_and_a_broken_one_is_not_taken() {
    let (old, new) = (Authority::new().unwrap(), Authority::new().unwrap());
    let files = Files::new(&old.issue(&NAMES).unwrap());
    let theirs = Files::new(&files.issued);
    let server = tls_redis(&files.issued, &theirs.server_config());
    let flags = format!(
        "{} {} --tls-client-ca-file {}",
        files.backend_flags(),
        files.listener_flags(),
        files.path("ca.crt")
    );
    let proxy = Proxy::before(&server, &flags);
    let (address, both) = (proxy.address, [&*old.pem, &new.pem].concat());
    let connect =
        move |issued: &Issued| Client::connect(address)?.secure(issued.client(NAMES[0]).ok().as_ref());
    let first = Issued { roots: both.clone(), ..files.issued.clone() };
    let writer = Writer::start("ledger", Duration::from_millis(2), {
        let first = first.clone();
        move || connect(&first)
    });
    let (mut admin, trusting_both) =
        (server.client().unwrap(), Issued { roots: both, ..new.issue(&NAMES).unwrap() });
    let expiry = |name| {
        proxy.metric(&format!("rolecall_certificate_expiry_timestamp_seconds{{certificate=\"{name}\"}}"))
    };
    let changes = || proxy.process.log().matches("has changed, and is in force").count();
    wait_for_writes(&writer);

    let expires = SystemTime::now() + Duration::from_secs(5000);
    let last = new.issue_until(&NAMES, expires).unwrap();
    let renewed = Issued { roots: trusting_both.roots.clone(), ..last.clone() };
    for (step, issued) in [&first, &renewed, &last].into_iter().enumerate() {
        issued.write(theirs.folder.path()).unwrap();
        admin.run(&["CONFIG", "SET", "tls-cert-file", &theirs.path("tls.crt")]).unwrap();
        issued.write(files.folder.path()).unwrap();
        until("the proxy to take them", || changes() == 2 * (step + 1));
        until("a new client to see them", || {
            let mut client = connect(&trusting_both).unwrap();
            client.run(&["PING"]).is_ok() && client.peer_certificate() == issued.own().ok()
        });
    }
    until("the old CA to be refused", || connect(&first).and_then(|mut it| it.run(&["PING"])).is_err());
    let seconds = expires.duration_since(UNIX_EPOCH).unwrap().as_secs() as f64;
    assert_eq!([expiry("server"), expiry("backend_client")], [seconds; 2]);
    assert!(expiry("ca") > seconds && expiry("client_ca") > seconds);

    let expired = new.issue_until(&NAMES, SystemTime::now() - Duration::from_secs(5)).unwrap();
    for (broken, why) in
        [(&Issued { key: first.key.clone(), ..last.clone() }, "is not that of"), (&expired, "expired at")]
    {
        broken.write(files.folder.path()).unwrap();
        proxy.wait_for_log(why);
        until("the metric", || proxy.metric("rolecall_file_broken{flag=\"tls-cert-file\"}") == 1.0);
        assert_eq!(after(connect(&last).unwrap(), &["PING"]).peer_certificate(), last.own().ok());
    }
    last.write(files.folder.path()).unwrap();
    until("the metric", || proxy.metric("rolecall_file_broken{flag=\"tls-cert-file\"}") == 0.0);
    wait_for_writes(&writer);
    let ledger = writer.finish();
    assert_eq!((ledger.failed(), ledger.audit(&mut admin).unwrap().lost.len()), (0, 0));
}

#[test]
fn a_crowd_that_comes_at_once_is_served_whole() {
    let _turn = take_turns();
    let files = Files::new(&issued());
    let server = tls_redis(&files.issued, "");
    let proxy = Proxy::before(&server, &files.backend_flags());
    let ask =
        || Vec::from_iter((0..100).map(|_| proxy.client())).iter_mut().all(|it| say(it, "PING") == "PONG");
    assert!(thread::scope(|scope| [(); 2]
        .map(|()| scope.spawn(ask))
        .into_iter()
        .all(|it| it.join().unwrap())));
}

#[test]
fn a_master_too_busy_to_answer_any_probe_in_time_still_gets_new_clients() {
    // About 100 ms. Newer servers stop the clock while a script runs.
    const SPIN: &str = "for i = 1, 1.5e7 do end";
    let _turn = take_turns();
    let files = Files::new(&issued());
    let server = tls_redis(&files.issued, "");
    let proxy = Proxy::before(&server, &format!("{} --suspect-after 40ms", files.backend_flags()));
    let (hogs, is_done) = ([(); 3].map(|()| server.client().unwrap()), &AtomicBool::new(false));
    let answer = thread::scope(|scope| {
        for mut hog in hogs {
            let turns = (0..200).take_while(|_| !is_done.load(Relaxed));
            scope.spawn(move || turns.for_each(|_| drop(hog.run(&["EVAL", SPIN, "0"]).unwrap())));
        }
        until("the master to seem silent", || proxy.process.log().matches("master is silent").count() >= 3);
        let answer = proxy.client().run(&["PING"]);
        is_done.store(true, Relaxed);
        answer
    });
    assert_eq!(answer.unwrap(), "PONG");
}

#[test]
fn each_mistake_in_the_flags_or_files_has_its_own_error() {
    let files = Files::new(&issued());
    fs::write(files.path("other.key"), issued().key).unwrap();
    fs::write(files.path("weak.crt"), files.issued.chain.clone() + include_str!("inputs/weak.crt")).unwrap();
    let marker = files.issued.key.lines().nth(1).unwrap();
    for (flags, error) in [
        ("--tls-cert-file tls.crt", "go together"),
        ("--tls-client-ca-file ca.crt", "needs TLS"),
        ("--backend-tls-name redis", "always verified; give --backend-tls-ca-file"),
        ("--backend-tls-ca-file ca.crt --backend-tls-name a/b", "bad --backend-tls-name"),
        ("--backend-tls-ca-file tls.key", "bad --backend-tls-ca-file tls.key: it holds no certificate"),
        (
            "--tls-cert-file tls.crt --tls-key-file other.key",
            "bad --tls-key-file other.key: the key is not that of",
        ),
        ("--tls-cert-file tls.crt --tls-key-file tls.crt", "without a passphrase"),
        ("--tls-cert-file weak.crt --tls-key-file tls.key", "an RSA key of under 2048 bits"),
        (&format!("--tls-cert-file tls.crt --tls-key-file=x{marker}"), "cannot read --tls-key-file"),
        ("--handshake-timeout 0s", "would refuse every client"),
    ] {
        let mut command = rolecall();
        command.current_dir(files.folder.path()).args([
            "proxy",
            "--listen=127.0.0.1:0",
            "--backend=127.0.0.1:1",
        ]);
        let output = command.args(flags.split(' ')).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && printed.contains(error) && !printed.contains(marker),
            "{printed}"
        );
    }
}
