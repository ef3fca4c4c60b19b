//! The metrics.
//!
//! All but the histogram are written afresh for each scrape, from the status and the relay's own
//! counters. So the data path never touches a registry, and a server that is gone leaves no series.

use std::time::Duration;

use anyhow::Result;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rolecall_proxy::relay::Stats;
use rolecall_proxy::topology::Status;

const PROBE_BUCKETS: [f64; 9] = [0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0];
const ROLES: [&str; 5] = ["master", "replica", "claimant", "loading", "unknown"];

pub struct Prometheus {
    histograms: PrometheusHandle,
}

impl Prometheus {
    pub fn install() -> Result<Self> {
        let histograms = PrometheusBuilder::new().set_buckets(&PROBE_BUCKETS)?.install_recorder()?;
        describe_histogram!("rolecall_probe_duration_seconds", "How long answered probes took.");
        let upkeep = histograms.clone();
        // Samples pile up until someone folds them into the buckets.
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                upkeep.run_upkeep();
            }
        });
        Ok(Self { histograms })
    }

    pub fn render(&self, status: &Status, stats: &Stats) -> String {
        let scrape = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&scrape, || {
            describe_gauge!("rolecall_build_info", "Always 1.");
            gauge!("rolecall_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
            record_topology(status);
            record_relay(stats);
        });
        // The metrics crate has only whole counters.
        let seconds = "rolecall_without_master_seconds_total";
        let total = status.total_seconds_without_master;
        format!(
            "{}{}# HELP {seconds} Time during which new clients were held.\n# TYPE {seconds} counter\n{seconds} {total:.3}\n",
            scrape.handle().render(),
            self.histograms.render()
        )
    }
}

fn record_topology(status: &Status) {
    describe_gauge!("rolecall_master_up", "1 while a master serves new clients.");
    describe_counter!("rolecall_master_changes_total", "Times that another process became master.");
    describe_gauge!("rolecall_node_role", "1 for the role that this proxy gives the node.");
    describe_gauge!("rolecall_node_serves_reads", "1 if the replica is fit for new readers.");
    describe_gauge!("rolecall_node_lag_bytes", "How far a linked replica is behind the master.");
    describe_gauge!("rolecall_sentinel_up", "1 if the Sentinel answers.");
    gauge!("rolecall_master_up").set(u8::from(status.is_serving()));
    counter!("rolecall_master_changes_total").absolute(status.master_changes);
    for node in &status.nodes {
        let address = node.address.to_string();
        for role in ROLES {
            gauge!("rolecall_node_role", "node" => address.clone(), "role" => role)
                .set(u8::from(node.role == role));
        }
        gauge!("rolecall_node_serves_reads", "node" => address.clone()).set(u8::from(node.serves_reads));
        if let Some(lag) = node.lag_bytes {
            gauge!("rolecall_node_lag_bytes", "node" => address).set(lag as f64);
        }
    }
    for sentinel in &status.sentinels {
        gauge!("rolecall_sentinel_up", "sentinel" => sentinel.address.to_string())
            .set(u8::from(sentinel.names.is_some()));
    }
}

fn record_relay(stats: &Stats) {
    describe_gauge!("rolecall_connections", "Open client connections, held ones included.");
    describe_gauge!("rolecall_connections_held", "Clients that wait for a master.");
    describe_gauge!("rolecall_connections_max", "The client limit in force.");
    describe_counter!("rolecall_connections_accepted_total", "Client connections accepted.");
    describe_counter!("rolecall_connections_closed_total", "Client connections closed, by reason.");
    describe_counter!("rolecall_dial_failures_total", "Failed attempts to connect a client to a backend.");
    describe_counter!("rolecall_bytes_total", "Bytes relayed, by direction and method.");
    gauge!("rolecall_connections").set(stats.open as f64);
    gauge!("rolecall_connections_held").set(stats.held as f64);
    gauge!("rolecall_connections_max").set(stats.max as f64);
    counter!("rolecall_connections_accepted_total").absolute(stats.accepted);
    counter!("rolecall_dial_failures_total").absolute(stats.dial_failures);
    for (reason, count) in &stats.closed {
        counter!("rolecall_connections_closed_total", "reason" => *reason).absolute(*count);
    }
    for (direction, traffic) in [("request", stats.requests), ("reply", stats.replies)] {
        for (method, bytes) in [("copied", traffic.copied_bytes), ("spliced", traffic.spliced_bytes)] {
            counter!("rolecall_bytes_total", "direction" => direction, "method" => method).absolute(bytes);
        }
    }
}
