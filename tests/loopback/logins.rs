//! Passwords that change, and what a client gets that has not logged in.

use std::fs;
use std::io::Write;
use std::time::Duration;

use rolecall_sandbox::{Client, GroupOptions, Server, ServerOptions, Writer, encode};
use rolecall_testkit::usage::resident_bytes;

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{Proxy, after, read_to_close, rolecall, say, until, wait_for_writes};

fn guarded(flags: &str) -> (Server, Proxy) {
    let server =
        Server::start(ServerOptions { password: Some("secret".into()), ..Default::default() }).unwrap();
    let mut command = rolecall();
    command.env("ROLECALL_PASSWORD", "secret");
    let proxy = Proxy::start_with(command, &format!("--backend {} {flags}", server.address));
    proxy.wait_for_master(&server);
    (server, proxy)
}

#[test]
fn the_password_file_is_followed_whether_it_changes_before_the_servers_or_after() {
    const NEW: &str = "marker \"a\" #b $c \\d é";
    let options = GroupOptions { password: Some("old".into()), ..with_sentinels(0) };
    let (mut stage, file) = (Stage::start(&options, 0), tempfile::NamedTempFile::new().unwrap());
    let flags = format!("{} --password-file {}", stage.flags(), file.path().display());
    fs::write(&file, "old\n").unwrap();
    stage.add_proxy(&flags);
    let proxy = &stage.proxies[0];
    let on_all = |words: &[&str]| stage.group.nodes.iter().for_each(|node| _ = node.run(words).unwrap());
    let switch = |to: usize| {
        let output = stage.ask(&format!("{flags} --to {}", stage.group.nodes[to].address));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let [mut early, mut late, mut renewing] = [(); 3].map(|()| stage.client());

    fs::write(&file, format!("{NEW}\n")).unwrap();
    proxy.wait_for_log("--password-file has changed");
    let seat = stage.group.nodes[0].run(&["CLIENT", "LIST"]).unwrap();
    let seat =
        seat.lines().find(|line| line.contains("rolecall-proxy")).unwrap().split(['=', ' ']).nth(1).unwrap();
    stage.group.nodes[0].run(&["CLIENT", "KILL", "ID", seat]).unwrap();
    proxy.wait_for_log("takes only an earlier password");

    on_all(&["ACL", "SETUSER", "default", &format!(">{NEW}")]);
    on_all(&["CONFIG", "SET", "masterauth", NEW]);
    let address = proxy.address;
    let connect = move || Client::connect(address)?.log_in(Some(NEW.as_bytes()));
    let writer = Writer::start("ledger", Duration::from_millis(2), connect);
    switch(1);
    assert_eq!(say(&mut early, "PING"), "PONG", "the old password still works");

    on_all(&["ACL", "SETUSER", "default", "<old"]);
    switch(2);
    assert!(say(&mut late, "INCR late").ends_with("login or settings; the command was not sent"));
    assert_eq!(read_to_close(&mut late.stream), "");
    renewing.run(&["AUTH", NEW]).unwrap();
    assert_eq!(say(&mut renewing, "EXISTS late"), "0");

    fs::write(&file, "").unwrap();
    proxy.wait_for_log("is empty; put the password in it, or leave the flag out. What it held before stays");
    until("the metric", || proxy.metric("rolecall_file_broken{flag=\"password-file\"}") == 1.0);
    wait_for_writes(&writer);
    let ledger = writer.finish();
    assert_eq!((ledger.failed(), ledger.audit(&mut renewing).unwrap().lost.len()), (0, 0));
    assert!(
        ![proxy.process.log(), proxy.get("/metrics").1, proxy.get("/status").1].concat().contains("marker")
    );
}

#[test]
fn no_client_gets_the_proxys_login_by_moving_resetting_or_beside_one_that_shares() {
    let options = GroupOptions { password: Some("secret".into()), ..with_sentinels(0) };
    let stage = Stage::start_with(&options, 1, "--share");
    let proxy = &stage.proxies[0];
    let _sharing_client = proxy.sharing_client(&["AUTH secret"]);
    let mut strangers = [
        proxy.client(),
        after(proxy.client(), &["AUTH wrong"]),
        after(proxy.sharing_client(&["AUTH secret"]), &["RESET"]),
    ];
    // Redis counts the arguments before it looks at the login.
    strangers[0].call(&["EVAL", "return 42"]).unwrap();
    for node in [1, 2] {
        for stranger in &mut strangers {
            (0..5).for_each(|_| assert!(say(stranger, "GET k").starts_with("NOAUTH")));
        }
        stage.switch_to(node);
        assert_eq!(stage.group.nodes[node].info("number_of_cached_scripts").unwrap(), "0");
    }
}

#[test]
fn a_client_that_does_not_log_in_loses_its_seat_but_not_while_it_is_held() {
    let (server, proxy) = guarded("--login-timeout 2s");
    let [silent, mut talking, mut member] = [(); 3].map(|()| proxy.client());
    say(&mut talking, "RESET");
    member.stream.write_all(b"PING\r\nAUTH secret\r\n").unwrap();
    assert!(member.next_text().is_err() && member.next_text().is_ok());
    for mut stranger in [silent, talking] {
        assert!(read_to_close(&mut stranger.stream).starts_with("-NOAUTH this connection did not log in"));
    }
    assert_eq!(say(&mut member, "PING"), "PONG");

    let (mut held, mut clock) = (after(proxy.client(), &["PING"]), after(proxy.client(), &["PING"]));
    server.process.freeze().unwrap();
    proxy.wait_for_status("silence", |status| status["master"]["health"] == "suspect");
    held.send(&["AUTH", "secret"]).unwrap();
    read_to_close(&mut clock.stream);
    server.process.thaw().unwrap();
    assert_eq!(held.next_text().unwrap(), "OK");
}

#[test]
fn strangers_fill_neither_the_proxy_nor_the_room_in_which_others_are_held() {
    let (mut server, proxy) = guarded("--hold-timeout 10m");
    let mut member = after(proxy.client(), &["AUTH secret"]);
    let value = "x".repeat(15 << 20);
    server.process.kill();
    proxy.wait_for_no_master("");
    let strangers = [(); 5].map(|()| {
        let mut stranger = proxy.client();
        // Those that find no room are closed.
        let _ = stranger.send(&["SET", "k", &value]);
        stranger
    });
    until("the refusals", || {
        proxy.metric("rolecall_connections_closed_total{reason=\"hold_overflow\"}") >= 4.0
    });
    member.send(&["SET", "k", &value]).unwrap();
    drop(strangers);
    server.restart("").unwrap();
    assert_eq!(member.next_text().unwrap(), "OK");

    let (mut unending, words) = (proxy.client(), [&["AUTH"][..], &[&value[..16_000]; 9]].concat());
    let _ = unending.write_all(&encode(&words)[..100_000]);
    until("its refusal", || {
        proxy.metric("rolecall_connections_closed_total{reason=\"login_overflow\"}") == 1.0
    });

    // Each guess is kept until its answer, and these get none.
    let (server, proxy) = guarded("--suspect-after 10m");
    let mut strangers = Vec::from_iter((0..20).map(|_| after(proxy.client(), &["PING"]).stream));
    let (before, guesses) =
        (resident_bytes(proxy.process.id()).unwrap(), encode(&["AUTH", &"x".repeat(999)]).repeat(1000));
    server.process.freeze().unwrap();
    for stranger in &mut strangers {
        stranger.set_nonblocking(true).unwrap();
        assert!(stranger.write(&guesses).unwrap() > 300_000);
    }
    let read = || proxy.status()["clients"]["requests"]["copied_bytes"].as_u64().unwrap();
    until("the proxy to read", || read() > 20 * 16_000 && read() == read());
    assert!(
        read() < 20 * 51_000 && resident_bytes(proxy.process.id()).unwrap() < before + 20 * 150_000,
        "{}",
        read()
    );
}
