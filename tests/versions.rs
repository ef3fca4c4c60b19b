//! Failover in groups that mix server versions. `make test-versions` installs them.
#![allow(clippy::unwrap_used)]

mod support;

use std::path::Path;

use rolecall_sandbox::{Group, GroupOptions};
use support::{Proxy, successor, wait_for_writes};

/// The nodes, master first, then the Sentinels. A replica cannot be older than its master.
fn fail_over(servers: [&str; 6]) {
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools");
    let programs = servers.map(|server| tools.join(server).join("bin/redis-server")).into();
    let mut group = Group::start(&GroupOptions { programs, ..Default::default() }).unwrap();
    let proxy = Proxy::before_group(&group, "");
    proxy.wait_for_status("every version and two readers", |status| {
        let nodes = status["nodes"].as_array().unwrap();
        servers[..3].iter().all(|server| nodes.iter().any(|node| node["version"] == server.replace('-', " ")))
            && nodes.iter().filter(|node| node["serves_reads"] == true).count() == 2
            && status["reason"] == "3 of 3 Sentinels name it"
    });
    let writer = proxy.writer(None);

    group.nodes[0].process.kill();
    let master = successor(&proxy, &group, 0);
    wait_for_writes(&writer);

    let ledger = writer.finish();
    let audit = ledger.audit(&mut group.nodes[master].client().unwrap()).unwrap();
    assert_eq!(audit.doubled, 0);
    assert!(audit.lost.len() < 20, "{audit:?}");
    assert_eq!(proxy.metric("rolecall_master_changes_total"), 1.0);
}

#[test]
fn from_the_oldest_redis_to_a_newer_one_or_valkey() {
    fail_over(["redis-6.2.6", "redis-8.8.0", "valkey-9.1.0", "redis-7.0.12", "redis-8.8.0", "valkey-9.1.0"]);
}

#[test]
fn from_redis_to_valkey() {
    fail_over(["redis-7.0.12", "valkey-9.1.0", "valkey-9.1.0", "redis-6.2.6", "redis-8.8.0", "valkey-9.1.0"]);
}

#[test]
fn the_newest_redis_under_the_oldest_sentinels() {
    fail_over(["redis-8.8.0", "redis-8.8.0", "redis-8.8.0", "redis-6.2.6", "redis-6.2.6", "redis-6.2.6"]);
}
