//! Clients cannot make the proxy grow, and limits refuse at once.

use std::io::Write;

use rolecall_proxy::relay::raise_file_limit;

use rolecall_testkit::usage::resident_bytes;

use crate::support::{Proxy, read_to_close, redis, until, with_file_limit};

fn open_files(proxy: &Proxy) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", proxy.process.id())).unwrap().count()
}

#[test]
fn five_thousand_idle_connections_cost_under_4_kib_each() {
    assert!(raise_file_limit() > 11_000, "this test needs a hard open-file limit over 11,000");
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    let _warm = proxy.linked_client();
    let (memory, files) = (resident_bytes(proxy.process.id()).unwrap(), open_files(&proxy));

    let clients: Vec<_> = (0..5000).map(|_| proxy.linked_client()).collect();
    let each = (resident_bytes(proxy.process.id()).unwrap() - memory) / 5000;
    assert!(each < 4096, "{each} bytes each");

    drop(clients);
    until("the descriptors to close", || open_files(&proxy) <= files);
}

#[test]
fn a_client_that_never_reads_cannot_grow_the_proxy() {
    let server = redis("");
    server.run(&["SET", "k", &"x".repeat(1000)]).unwrap();
    let proxy = Proxy::before(&server, "--suspect-after 5s");
    let mut client = proxy.linked_client();
    proxy.status();
    let before = resident_bytes(proxy.process.id()).unwrap();

    client.stream.write_all(&b"GET k\r\n".repeat(200_000)).unwrap();
    until("Redis to answer them all", || server.info("keyspace_hits").unwrap() == "200000");
    assert!(server.info("used_memory").unwrap().parse::<u64>().unwrap() > 150_000_000);
    assert!(resident_bytes(proxy.process.id()).unwrap() < before + (1 << 20));
    proxy.linked_client();
}

#[test]
fn past_max_clients_the_refusal_is_immediate_even_with_no_master() {
    let mut server = redis("");
    let proxy = Proxy::before(&server, "--max-clients 2 --hold-timeout 10m");
    server.process.kill();
    proxy.wait_for_no_master("");
    let held = [proxy.client(), proxy.client()];
    proxy.wait_for_held(2);

    let memory = resident_bytes(proxy.process.id()).unwrap();
    for _ in 0..2000 {
        assert_eq!(read_to_close(&mut proxy.client().stream), "-ERR max number of clients reached\r\n");
    }
    assert!(resident_bytes(proxy.process.id()).unwrap() < memory + (2 << 20));
    assert_eq!(proxy.get("/healthz").0, 200);

    drop(held);
    server.restart("").unwrap();
    until("a free place", || proxy.client().run(&["PING"]).is_ok());
}

#[test]
fn the_file_limit_lowers_max_clients_and_leaves_no_pipes() {
    let server = redis("");
    let proxy = Proxy::start_with(with_file_limit(112), &format!("--threads 1 --backend {}", server.address));
    assert_eq!(proxy.metric("rolecall_connections_max"), 6.0);
    let mut clients: Vec<_> = (0..6).map(|_| proxy.linked_client()).collect();
    assert!(read_to_close(&mut proxy.client().stream).starts_with("-ERR max number"));

    let value = "0123456789".repeat(100_000);
    assert!(clients[0].run(&["ECHO", &value]).unwrap() == value);
    assert_eq!(proxy.status()["clients"]["replies"]["spliced_bytes"], 0);
}

#[test]
fn idle_memory_does_not_depend_on_the_file_limit() {
    let server = redis("");
    let [low, high] = [200, raise_file_limit() as u32].map(|limit| {
        let proxy = Proxy::start_with(with_file_limit(limit), &format!("--backend {}", server.address));
        proxy.linked_client();
        resident_bytes(proxy.process.id()).unwrap()
    });
    assert!(high < low + (2 << 20), "{low} and {high}");
}

#[test]
fn a_file_limit_too_low_for_one_client_is_an_error() {
    let output = with_file_limit(50)
        .args(["proxy", "--listen", "127.0.0.1:0", "--backend", &redis("").address.to_string()])
        .output()
        .unwrap();
    assert!(!output.status.success());
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("limit of 50 leaves no room for clients; raise it")
    );
}

#[test]
fn it_starts_a_thread_for_each_core_it_may_use() {
    let server = redis("");
    let cores = std::thread::available_parallelism().unwrap().get();
    for (flags, expected) in [("", cores), ("--threads 3", 3)] {
        let proxy = Proxy::before(&server, flags);
        let _clients: Vec<_> = (0..expected).map(|_| proxy.linked_client()).collect();
        let tasks = std::fs::read_dir(format!("/proc/{}/task", proxy.process.id())).unwrap();
        let names = tasks.map(|task| std::fs::read_to_string(task.unwrap().path().join("comm")).unwrap());
        assert_eq!(names.filter(|name| name.starts_with("relay-")).count(), expected);
    }
}
