//! SIGUSR2 hands the listening sockets to a new process, and systemd can keep them between processes.

use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use rolecall_sandbox::{Client, Port, Process, WAIT_TIMEOUT, text};

use crate::support::restart::Restarts;
use crate::support::{Proxy, after, during, read_to_close, redis, rolecall, until, without_settings};

/// A pool makes this check before it reuses a connection.
fn is_closed(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let is_open = stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    stream.set_nonblocking(false).unwrap();
    !is_open
}

#[test]
fn no_connection_on_any_port_is_refused_and_no_pooled_command_fails() {
    for flags in ["", "--share"] {
        let server = redis("");
        let proxy = Proxy::before(&server, flags);
        let (restarts, mut pooled) = (Restarts::of(&proxy), proxy.linked_client());
        let handshake_and_command = |address| {
            assert_eq!(
                after(Client::connect(address).unwrap(), &["SELECT 1"]).run(&["PING"]).unwrap(),
                "PONG"
            );
        };
        let counts = during::<&mut (dyn FnMut() + Send)>(
            vec![
                &mut || {
                    if is_closed(&pooled.stream) {
                        pooled = proxy.client();
                    }
                    pooled.run(&["INCR", "count"]).unwrap();
                },
                &mut || [proxy.address, proxy.read_address].into_iter().for_each(handshake_and_command),
                &mut || assert_eq!(proxy.get("/readyz").0, 200),
            ],
            || {
                for round in 1..=2 {
                    restarts.restart();
                    restarts.wait_for_exits(round);
                }
            },
        );
        assert_eq!(server.run(&["GET", "count"]).unwrap(), counts[0].to_string());
    }
}

#[test]
fn the_new_process_serves_while_a_subscriber_keeps_the_old_one() {
    let server = redis("");
    let proxy = Proxy::before(&server, "--drain-timeout 10m");
    let (restarts, mut idle) = (Restarts::of(&proxy), proxy.linked_client());
    let mut subscriber = after(proxy.client(), &["SUBSCRIBE news"]);
    restarts.restart();
    assert_eq!(read_to_close(&mut idle.stream), "");
    assert_eq!(proxy.client().run(&["PUBLISH", "news", "hello"]).unwrap(), "1");
    assert_eq!(text(&subscriber.receive().unwrap()), "message news hello");
    drop(subscriber);
    restarts.wait_for_exits(1);
}

#[test]
fn it_takes_up_new_settings_and_a_new_binary_only_if_they_work() {
    let (first, second, folder) = (redis(""), redis(""), tempfile::tempdir().unwrap());
    let [config, binary] = ["proxy.toml", "rolecall"].map(|name| folder.path().join(name));
    let use_server = |address| fs::write(&config, format!("backend = [\"{address}\"]")).unwrap();
    let install = || symlink(rolecall().get_program(), &binary).unwrap();
    use_server(first.address);
    install();
    let proxy =
        Proxy::start_with(without_settings(Command::new(&binary)), &format!("--config {}", config.display()));
    let (restarts, mut client) = (Restarts::of(&proxy), proxy.linked_client());
    let mut failures = 0;
    let mut fails_with = |message| {
        restarts.request();
        failures += 1;
        until(message, || proxy.process.log().matches("the restart failed").count() == failures);
        assert!(proxy.process.log().contains(message));
        assert_eq!(client.run(&["PING"]).unwrap(), "PONG");
        proxy.linked_client();
    };

    fs::write(&config, "bakend = 1").unwrap();
    fails_with("bakend");
    let nobody = Port::reserve().unwrap();
    use_server(nobody.address());
    fails_with("found no master");
    use_server(second.address);
    fs::remove_file(&binary).unwrap();
    fails_with("cannot run");

    install();
    restarts.restart();
    proxy.wait_for_master(&second);
}

#[test]
fn systemd_hears_which_process_is_ready() {
    let (server, folder) = (redis(""), tempfile::tempdir().unwrap());
    let path = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let mut command = rolecall();
    command.env("NOTIFY_SOCKET", path);
    let proxy = Proxy::start_with(command, &format!("--backend {}", server.address));
    let restarts = Restarts::of(&proxy);
    let hears_the_newest = || {
        let mut message = [0; 100];
        let length = systemd.recv(&mut message).unwrap();
        let expected = format!("MAINPID={}\nREADY=1\n", restarts.pid().as_raw_nonzero());
        assert_eq!(String::from_utf8_lossy(&message[..length]), expected);
    };
    hears_the_newest();
    restarts.restart();
    hears_the_newest();
}

#[test]
fn a_client_that_connects_to_systemds_socket_between_two_processes_is_served() {
    let (server, folder) = (redis(""), tempfile::tempdir().unwrap());
    let [port, other] = [(); 2].map(|()| Port::reserve().unwrap());
    let socket = TcpListener::bind(port.address()).unwrap();
    let activate = |listen: &Port| {
        // The shell moves the socket from its input, which is where we can pass one, to where systemd puts it.
        let mut shell = without_settings(Command::new("sh"));
        shell
            .args(["-c", r#"LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null"#, "sh"])
            .arg(rolecall().get_program());
        shell.args(format!("proxy --listen {} --backend {}", listen.address(), server.address).split(' '));
        let input = OwnedFd::from(socket.try_clone().unwrap()).into();
        Process::start_with_input(&mut shell, input, &folder.path().join("log")).unwrap()
    };
    for _ in 0..2 {
        let mut client = Client::connect(port.address()).unwrap();
        let _proxy = activate(&port);
        assert_eq!(client.run(&["PING"]).unwrap(), "PONG");
    }

    let mut mismatched = activate(&other);
    until("it to fail", || mismatched.exit_status().is_some_and(|status| !status.success()));
    assert!(
        mismatched.log().contains(&format!("systemd listens on {}, but none of --listen", port.address()))
    );
}
