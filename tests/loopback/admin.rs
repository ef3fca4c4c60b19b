//! The admin endpoint, the logs and `rolecall status`.

use std::io::Write;
use std::net::TcpStream;

use rolecall_sandbox::{Group, GroupOptions};
use rolecall_testkit::soak;
use serde_json::Value;

use crate::support::{Proxy, flags, redis, rolecall, until};

#[test]
fn it_is_always_alive_but_ready_only_while_clients_can_be_served_or_held() {
    let mut server = redis("");
    let (patient, hasty) =
        (Proxy::before(&server, "--hold-timeout 10m"), Proxy::before(&server, "--hold-timeout 100ms"));
    assert_eq!([patient.get("/readyz").0, hasty.get("/readyz").0, hasty.get("/other").0], [200, 200, 404]);

    server.process.kill();
    let never_served = Proxy::start(&flags("--backend", [&server]));
    patient.wait_for_no_master("");
    until("the hasty one to be unready", || hasty.get("/readyz").0 == 503);
    assert_eq!([patient.get("/readyz").0, never_served.get("/readyz").0], [200, 503]);
    for _ in 0..soak(1, 120) {
        assert!([&patient, &hasty, &never_served].iter().all(|proxy| proxy.get("/healthz").0 == 200));
        // Here the time is what is tested.
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
}

#[test]
fn it_takes_nothing_but_reads() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        let mut stream = TcpStream::connect(proxy.admin).unwrap();
        write!(stream, "{method} /status HTTP/1.0\r\n\r\n").unwrap();
        assert!(std::io::read_to_string(stream).unwrap().starts_with("HTTP/1.0 405"), "{method}");
    }
}

#[test]
fn idle_admin_connections_do_not_lock_out_a_health_check() {
    let server = redis("");
    let proxy = Proxy::before(&server, "");
    let _idle: Vec<_> = (0..200).map(|_| TcpStream::connect(proxy.admin).unwrap()).collect();
    assert_eq!(proxy.get("/healthz").0, 200);
}

#[test]
fn metrics_show_roles_and_connections_and_are_all_documented() {
    let group = Group::start(&GroupOptions::default()).unwrap();
    let proxy = Proxy::before_group(&group, "");
    let _client = proxy.linked_client();
    let role = |node: usize, role| {
        proxy.metric(&format!("rolecall_node_role{{node=\"{}\",role=\"{role}\"}}", group.nodes[node].address))
    };
    until("the roles", || {
        [role(0, "master"), role(0, "replica"), role(1, "master"), role(1, "replica")] == [1.0, 0.0, 0.0, 1.0]
    });
    assert_eq!([proxy.metric("rolecall_connections"), proxy.metric("rolecall_master_up")], [1.0, 1.0]);
    assert!(proxy.metric("rolecall_probe_duration_seconds_bucket{server=\"sentinel\",le=\"+Inf\"}") >= 3.0);

    let (metrics, manual) = (proxy.get("/metrics").1, include_str!("../../docs/reference/metrics.md"));
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "{name} is not in docs/reference/metrics.md");
        assert!(metrics.contains(&format!("# HELP {name} ")), "{name} has no help");
    }
}

#[test]
fn json_logs_give_the_reason_for_a_change_of_master() {
    let group = Group::start(&GroupOptions { nodes: 2, sentinels: 0, ..Default::default() }).unwrap();
    let proxy = Proxy::start(&format!("{} --log-format json", flags("--backend", &group.nodes)));
    proxy.wait_for_master(&group.nodes[0]);
    group.nodes[1].run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    proxy.wait_for_log("master changed");

    let lines: Vec<Value> =
        proxy.process.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let change = lines.iter().find(|line| line["message"] == "master changed").unwrap();
    assert_eq!(change["master"], group.nodes[1].address.to_string());
    assert_eq!(change["previous"], group.nodes[0].address.to_string());
    assert!(change["reason"].as_str().unwrap().contains("promoted"));
}

#[test]
fn status_prints_a_table_or_json_and_fails_without_a_master() {
    let mut group =
        Group::start(&GroupOptions { down_after: std::time::Duration::from_secs(60), ..Default::default() })
            .unwrap();
    let sentinels = flags("--sentinel", &group.sentinels);
    let status = |more: &str| {
        let output = rolecall()
            .arg("status")
            .args(sentinels.split_whitespace())
            .args(more.split_whitespace())
            .output()
            .unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    let [master, replica] = [0, 1].map(|node| group.nodes[node].address.to_string());

    let (healthy, table) = status("");
    assert!(
        healthy && table.starts_with(&format!("Master: {master} (3 of 3 Sentinels name it)\n")),
        "{table}"
    );
    let row: Vec<_> =
        table.lines().find(|line| line.starts_with(&replica)).unwrap().split_whitespace().collect();
    assert_eq!(row[1..5], ["up", "replica", &master, "up"]);
    assert_eq!(serde_json::from_str::<Value>(&status("-o json").1).unwrap()["master"]["address"], master);

    group.nodes[0].process.kill();
    let (healthy, table) = status("");
    assert!(!healthy && table.starts_with(&format!("No master: the Sentinels name {master}")), "{table}");
}
