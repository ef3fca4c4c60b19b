//! From a haproxy.cfg to a proxy that runs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rolecall_sandbox::{Client, Group, GroupOptions, Port, Process, Server, ServerOptions};
use rolecall_testkit::Authority;

use super::{BASELINE, MARKER, assert_has, convert, run};
use crate::support::tls::{Files, NAMES};
use crate::support::{rolecall, until};

const REDIS_HA: &str = include_str!("../inputs/redis-ha.cfg");
const SEVERAL: &str = include_str!("../inputs/several.cfg");
const MINIMAL: &str = "listen a\n bind :1\n tcp-check expect string role:master\n server a a:1\n";

fn start(toml: &str, folder: &Path, variables: &[(&str, &str)]) -> Process {
    let file = folder.join("rolecall.toml");
    fs::write(&file, toml).unwrap();
    let mut command = rolecall();
    command.args(["proxy", "--config"]).arg(file).envs(variables.iter().copied());
    let proxy = Process::start(&mut command, &folder.join("log")).unwrap();
    until("the proxy to start", || !proxy.log().is_empty());
    assert_has(&proxy.log(), &["listening"]);
    proxy
}

/// A failover closes a connection that has a command in flight.
fn run_id_behind(port: &Port) -> std::io::Result<String> {
    Client::connect(port.address())?.log_in(Some(MARKER.as_bytes()))?.info("run_id")
}

fn reaches(port: &Port, server: &Server) -> bool {
    run_id_behind(port).unwrap() == server.info("run_id").unwrap()
}

fn settings(toml: &str) -> Vec<&str> {
    toml.lines().filter(|line| !line.starts_with('#')).collect()
}

#[test]
fn the_baseline_keeps_its_servers_and_limits_and_names_the_rest() {
    let printed = convert(BASELINE, &[]).unwrap();
    assert_eq!(
        settings(&printed.output),
        [
            r#"listen = "0.0.0.0:6379""#,
            r#"backend = ["10.96.9.10:6379", "10.96.9.11:6379"]"#,
            "max-clients = 1000",
        ]
    );
    let named = [
        "line 5: timeout connect is",
        "line 6: timeout check is",
        "beyond max-clients",
        "line 7: timeout client is",
        "line 8: timeout server is",
        "19, 20: inter",
        ": fall",
        ": rise",
    ];
    assert_has(&printed.notes, &named);
    assert_eq!(printed.notes.lines().count(), named.len() + 1, "{}", printed.notes);
    [printed.output, printed.notes].iter().for_each(|text| assert_has(text, &["set ROLECALL_PASSWORD"]));
}

#[test]
fn the_baseline_runs_as_it_is_printed() {
    let options =
        GroupOptions { nodes: 2, sentinels: 0, password: Some(MARKER.into()), ..Default::default() };
    let (group, port, folder) =
        (Group::start(&options).unwrap(), Port::reserve().unwrap(), tempfile::tempdir().unwrap());
    let config = BASELINE
        .replace("10.96.9.10:6379", &group.nodes[1].address.to_string())
        .replace("10.96.9.11:6379", &group.nodes[0].address.to_string())
        .replace(" :6379", &format!(" {}", port.address()))
        .replace(r"\ pw", &format!(r"\ {MARKER}"));
    let mut with_file = rolecall();
    with_file.current_dir(&folder).args(["convert", "-", "--password-file", "redis.pw"]);
    for (printed, variables) in
        [(convert(&config, &[]), &[("ROLECALL_PASSWORD", MARKER)][..]), (run(&mut with_file, &config), &[])]
    {
        let elsewhere = tempfile::tempdir().unwrap();
        let _proxy = start(&printed.unwrap().output, elsewhere.path(), variables);
        assert!(reaches(&port, &group.nodes[0]));
    }
}

#[test]
fn the_redis_ha_form_runs_with_its_sentinels_readers_and_metrics() {
    let (password, sentinel_password) = (Some(MARKER.into()), Some("other".into()));
    let group = Group::start(&GroupOptions { password, sentinel_password, ..Default::default() }).unwrap();
    let ports @ [writes, reads, admin] = &[(); 3].map(|()| Port::reserve().unwrap());
    let mut config = REDIS_HA.to_owned();
    for (index, (theirs, port)) in ["*:6379", "*:6380", "*:9101"].iter().zip(ports).enumerate() {
        config = config
            .replace(theirs, &port.address().to_string())
            .replace(&format!("cache-announce-{index}:6379"), &group.nodes[index].address.to_string())
            .replace(&format!("cache-announce-{index}:26379"), &group.sentinels[index].address.to_string());
    }
    let printed = run(rolecall().args(["convert", "-"]).env("AUTH", MARKER), &config).unwrap();
    assert_has(
        &printed.notes,
        &["ROLECALL_PASSWORD to the value of AUTH", "_SENTINEL_PASSWORD to the value of SENTINELAUTH"],
    );
    assert!(
        !["use-server", "tcp-check", "section backend"].iter().any(|it| printed.notes.contains(it)),
        "{printed:?}"
    );

    let folder = tempfile::tempdir().unwrap();
    let variables = [("ROLECALL_PASSWORD", MARKER), ("ROLECALL_SENTINEL_PASSWORD", "other")];
    let _proxy = start(&printed.output, folder.path(), &variables);
    assert!(reaches(writes, &group.nodes[0]));
    until("a replica to get readers", || !reaches(reads, &group.nodes[0]));
    std::net::TcpStream::connect(admin.address()).unwrap();
    // For seconds both say that they are master, so only the Sentinels can tell.
    group.sentinels[0].run(&["SENTINEL", "FAILOVER", "mymaster"]).unwrap();
    until("the new master", || {
        run_id_behind(writes).is_ok_and(|it| it != group.nodes[0].info("run_id").unwrap())
    });
}

#[test]
fn tls_on_both_sides_runs_from_haproxys_files() {
    let issued = Authority::new().unwrap().issue(&NAMES).unwrap();
    let (files, port) = (Files::new(&issued), Port::reserve().unwrap());
    fs::write(files.path("both.pem"), issued.chain.clone() + &issued.key).unwrap();
    let server = Server::start(ServerOptions { tls: Some(issued), ..Default::default() }).unwrap();
    let config = format!(
        "global\n crt-base {folder}\n ca-base {folder}\nlisten redis\n bind {} ssl crt both.pem\n \
         tcp-check expect string role:master\n server a {} check ssl ca-file ca.crt crt both.pem sni str(localhost)\n",
        port.address(),
        server.address,
        folder = files.folder.path().display()
    );
    let folder = tempfile::tempdir().unwrap();
    let _proxy = start(&convert(&config, &[]).unwrap().output, folder.path(), &[]);
    let mut client = Client::connect(port.address()).unwrap().secure(Some(&files.client())).unwrap();
    assert_eq!(client.run(&["PING"]).unwrap(), "PONG");
}

#[test]
fn one_of_several_is_chosen_and_gets_what_it_inherits() {
    assert_has(&convert(SEVERAL, &[]).unwrap_err(), &["--section with one of sessions, queue"]);
    let sessions = convert(SEVERAL, &["--section", "sessions_in"]).unwrap();
    assert_eq!(
        settings(&sessions.output),
        [
            r#"listen = "0.0.0.0:6390""#,
            r#"backend = ["sessions.shop.svc.cluster.local:6379"]"#,
            r#"username = "probe""#,
            r#"tls-cert-file = "/etc/haproxy/tls/proxy.pem""#,
            r#"tls-key-file = "/etc/haproxy/tls/proxy.pem""#,
            r#"tls-client-ca-file = "/etc/haproxy/tls/ca.crt""#,
            r#"backend-tls-ca-file = "/etc/haproxy/tls/ca.crt""#,
            r#"backend-tls-name = "redis.internal""#,
            "max-clients = 500",
            "threads = 2",
        ]
    );
    assert_has(
        &sessions.notes,
        &["daemon is", "a disabled server is", "section listen queue is", "section listen site is"],
    );
    let queue = convert(SEVERAL, &["--section", "queue"]).unwrap();
    assert_has(
        &queue.output,
        &[r#"listen = "127.0.0.1:6391""#, r#"["192.0.2.1:6391", "[2001:db8::2]:6379"]"#],
    );
    assert_has(
        &queue.notes,
        &["further bind address is", "tcp-request connection is", "backup is", "timeout connect is"],
    );
}

#[test]
fn other_ways_to_write_it_are_understood() {
    let with = |from: &str, to: &str| BASELINE.replace(from, to);
    let ask_sentinel =
        "tcp-check connect port 26379\n tcp-check send SENTINEL\\ master\\ shop\\r\\n\n server r0";
    let one_backend_each = "frontend in\n bind :::7000\n use_backend a if { nbsrv(a) ge 1 }\n default_backend b\n\
        backend a\n tcp-check expect string role:master\n server a a:1\n\
        backend b\n tcp-check expect string role:master\n server b b:1\n";
    for (config, parts) in [
        (
            with("server r0", ask_sentinel),
            &[r#"sentinel = ["10.96.9.10:26379", "#, r#"master-name = "shop""#][..],
        ),
        (
            with("server r0 10.96.9.10:6379", "server-template r 999999999 _redis._tcp.a.svc"),
            &[r#"["a.svc:6379", "#],
        ),
        (with("check inter", "check ssl verify none inter"), &[r#"backend-tls-ca-file = "ca.crt""#]),
        (with("check inter", "check check-ssl inter"), &["passed the clients' TLS", "\ntls-cert-file"]),
        (with(r"send AUTH\ pw", r"send-lf AUTH\ %[env(SECRET)]"), &["the value of SECRET"]),
        (with(r"AUTH\ pw", r#""AUTH ${SECRET-hunter2}""#), &["the value of SECRET"]),
        (with(r"AUTH\ pw", r#"*2\r\n$4\r\nAUTH\r\n$32\r\n"$SECRET""#), &["the value of SECRET"]),
        (with("\n", "\r"), &["10.96.9.11:6379"]),
        (one_backend_each.into(), &[r#"listen = "[::]:7000""#, r#"backend = ["a:1", "b:1"]"#]),
    ] {
        assert_has(&convert(&config, &[]).unwrap().output, parts);
    }
}

#[test]
fn the_password_file_is_private_exact_and_never_overwritten() {
    for (sent, password) in [
        (r"AUTH\ hunter2\#\x21\r\n", "hunter2#!"),
        (r#""AUTH \"hunter2 \$\\x21\"\r\n""#, "hunter2 $!"),
        (r"*2\r\n$4\r\nAUTH\r\n$9\r\nhunter2\ !\r\n", "hunter2 !"),
        ("AUTH\\ \n tcp-check send hunter2\\r\\n", "hunter2"),
    ] {
        let (config, folder) = (BASELINE.replace(r"AUTH\ pw\r\n", sent), tempfile::tempdir().unwrap());
        let file = folder.path().join("redis.pw");
        let flags = ["--password-file", file.to_str().unwrap()];
        assert_eq!(convert(&config, &flags).unwrap(), convert(&config, &flags).unwrap());
        assert_has(&convert(BASELINE, &flags).unwrap_err(), &["exists and does not hold this password"]);
        assert_eq!(fs::read_to_string(&file).unwrap(), password);
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_mistake_gets_its_line_and_the_fix() {
    for (from, to, message) in [
        (r"AUTH\ pw", "AUTH hunter2", "line 13: tcp-check send takes one word"),
        (r"AUTH\ pw", "\"AUTH hunter2", "line 13: a quote is not closed"),
        ("role:master", "+OK", "no backend has a Redis role check"),
        ("10.96.9.10:6379", "redis://:hunter2@a:1", "line 19: the proxy needs TCP"),
        ("10.96.9.10:6379", "\"${NOT_SET_HERE}:1\"", "line 19: it needs the variable NOT_SET_HERE"),
        ("bind :6379", "bind :6379-6380", "line 10: write one port"),
        ("check 2s", "client-hs 1.5s", "line 6: write a whole number and one of"),
        ("server r0", "server-template r many", "line 19: write server-template PREFIX COUNT"),
        ("  server r0", "\u{a0} server r0", "line 19: it has a no-break space"),
        ("  mode tcp", ".if defined(A)", "line 4: only HAProxy can decide"),
        ("  maxconn 1000", &format!("setenv A a\n{}", "setenv A \"$A$A\"\n".repeat(64)), "too long"),
    ] {
        assert_has(&convert(&BASELINE.replace(from, to), &[]).unwrap_err(), &[message]);
    }
    assert_has(
        &convert(&format!("{BASELINE}{MARKER}\n"), &[]).unwrap().notes,
        &["line 21: a setting is not"],
    );
}

#[test]
fn a_timeout_that_means_something_else_here_is_named_and_not_carried_over() {
    for (global, defaults, name) in [
        ("", "timeout check 10s", "timeout check"),
        ("", "timeout queue 20s", "timeout queue"),
        ("", "timeout connect 5s\n retries 3", "timeout connect"),
        ("hard-stop-after 1h", "", "hard-stop-after"),
        ("", "timeout client-hs 0", "timeout client-hs"),
    ] {
        let config = format!("global\n {global}\ndefaults\n {defaults}\n{MINIMAL}");
        let printed = convert(&config, &[]).unwrap();
        assert_eq!(settings(&printed.output), [r#"listen = "0.0.0.0:1""#, r#"backend = ["a:1"]"#]);
        assert_has(&printed.notes, &[&format!(": {name} is not carried over: ")]);
    }
}

#[test]
fn the_part_of_a_line_that_is_not_carried_over_is_named() {
    for (from, to, note) in [
        (
            "string role:master",
            r"rstring role:master.*connected_slaves:[1-9]",
            "line 3: the rest of the pattern",
        ),
        ("expect string", "expect min-recv 9 string", "line 3: min-recv is not"),
        ("role:master", "role:master\n tcp-check expect ! string +OK", "line 4: tcp-check expect is not"),
        ("a:1", "a:1 ssl ca-file /ca sni ssl_fc_sni", "line 4: sni is not"),
        ("a:1", "a:1\n default-server agent-port 1", "line 5: agent-port is not"),
        ("bind :1", "bind :1\n maxconn 10", "max-clients get an error"),
    ] {
        assert_has(&convert(&MINIMAL.replace(from, to), &[]).unwrap().notes, &[note]);
    }
}

#[test]
fn an_address_on_the_first_line_of_a_section_is_a_bind() {
    let printed = convert(&MINIMAL.replace("\n bind", ""), &[]).unwrap();
    assert_has(&printed.output, &[r#"listen = "0.0.0.0:1""#]);
}
