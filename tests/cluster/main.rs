//! The chart, the image and the controller, on the lab's real Kubernetes. One test runs at a time.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod chart;
mod control_plane;
mod fields;
mod power_cut;
mod restarts;
mod switchover;

use std::time::Duration;

use anyhow::{Result, ensure};
use rolecall_lab::{Instance, eventually};
use rolecall_sandbox::{PATIENCE, Writer};
use serde_json::{Value, json};

fn two_nodes() -> Value {
    json!({"redis": {"replicas": 2}})
}

#[track_caller]
fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) {
    eventually(what, || {
        ensure!(holds()?, "it does not hold yet");
        Ok(())
    })
    .unwrap();
}

/// Writes 1,000 keys, and waits until that many replicas have them.
fn fill(instance: &Instance<'_>, replicas: usize) {
    let mut client = instance.client().unwrap();
    client.run(&["EVAL", "for i = 1, 1000 do redis.call('SET', 'key' .. i, i) end", "0"]).unwrap();
    assert_eq!(client.run(&["WAIT", &replicas.to_string(), "30000"]).unwrap(), replicas.to_string());
}

#[track_caller]
fn expect_filled(instance: &Instance<'_>) {
    let count = "local n = 0 for i = 1, 1000 do n = n + redis.call('EXISTS', 'key' .. i) end return n";
    assert_eq!(
        eventually("a master", || Ok(instance.client()?.run(&["EVAL", count, "0"])?)).unwrap(),
        "1000"
    );
}

/// On one long-lived connection through the Service, and already under way.
fn writer(instance: &Instance<'_>, pause: Duration) -> Writer {
    let writer = Writer::start("ledger", pause, instance.connector("rfrm", PATIENCE).unwrap());
    wait_for_writes(&writer);
    writer
}

#[track_caller]
fn wait_for_writes(writer: &Writer) {
    let now = std::time::Instant::now();
    until("writes", || Ok(writer.so_far().acknowledged().filter(|write| write.started > now).count() >= 5));
}

#[track_caller]
fn expect_nothing_lost(writer: Writer, instance: &Instance<'_>) {
    wait_for_writes(&writer);
    let audit = writer.finish().audit(&mut instance.client().unwrap()).unwrap();
    assert_eq!((audit.lost.len(), audit.doubled), (0, 0), "{audit:?}");
}
