//! Renders the Prometheus metrics.
//!
//! All but the histogram are written afresh for each scrape, from the status and the relay's own counters. So the
//! data path never touches a registry, and a server that is gone leaves no series.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use metrics::{Label, counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rolecall_api::resource::RedisFailoverStatus;
use rolecall_proxy::relay::{RelayStats, SharingStats};
use rolecall_proxy::topology::Status;

use super::admin::StatusSource;
use crate::config::credentials::CredentialState;

const PROBE_BUCKETS: [f64; 9] = [0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0];
/// Prometheus has its own meaning for `instance`.
const INSTANCE: &str = "redisfailover";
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

    pub fn render(&self, source: &dyn StatusSource) -> String {
        let is_leader = source.is_leader();
        let scrape = PrometheusBuilder::new().build_recorder();
        // The metrics crate has only whole counters.
        let name = "rolecall_without_master_seconds_total";
        let mut seconds =
            format!("# HELP {name} Time during which new clients were held.\n# TYPE {name} counter\n");
        metrics::with_local_recorder(&scrape, || {
            describe_gauge!("rolecall_build_info", "Always 1.");
            gauge!("rolecall_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
            if let Some(is_leader) = is_leader {
                describe_gauge!("rolecall_leader", "1 on the pod that holds the lease.");
                gauge!("rolecall_leader").set(u8::from(is_leader));
            }
            for (name, status) in source.statuses().iter().filter(|_| is_leader == Some(true)) {
                record_conditions(status, &InstanceLabel(Some(name)));
                record_possible_loss(status.last_possible_loss(), &InstanceLabel(Some(name)));
            }
            for (name, state) in source.credentials() {
                record_credentials(&state, &InstanceLabel(is_leader.map(|_| name.as_str())));
            }
            for report in source.reports() {
                let instance = InstanceLabel(is_leader.map(|_| report.name.as_str()));
                record_topology(&report.status, &instance);
                record_writes(&report.status, &instance);
                if is_leader.is_none() {
                    let change = report.status.change_log.changes.iter().rfind(|it| !it.is_handover);
                    record_possible_loss(change.map(|it| it.to.at), &instance);
                }
                record_relay(&report.stats, &instance);
                record_sharing(&report.stats.sharing, &instance);
                let label = instance.0.map(|name| format!("{{{INSTANCE}=\"{name}\"}}")).unwrap_or_default();
                seconds += &format!("{name}{label} {:.3}\n", report.status.total_seconds_without_master);
            }
        });
        scrape.handle().render() + &self.histograms.render() + &seconds
    }
}

/// The instance's name, which a proxy has only in Kubernetes.
struct InstanceLabel<'a>(Option<&'a str>);

impl InstanceLabel<'_> {
    fn with<const N: usize>(&self, labels: [(&'static str, &str); N]) -> Vec<Label> {
        let all = self.0.map(|name| (INSTANCE, name)).into_iter().chain(labels);
        all.map(|(key, value)| Label::new(key, value.to_owned())).collect()
    }
}

fn record_topology(status: &Status, instance: &InstanceLabel<'_>) {
    describe_gauge!("rolecall_master_up", "1 while a master serves new clients.");
    describe_counter!("rolecall_master_changes_total", "Times that another process became master.");
    describe_gauge!("rolecall_node_role", "1 for the role that this proxy gives the node.");
    describe_gauge!("rolecall_node_serves_reads", "1 if the replica is fit for new readers.");
    describe_gauge!("rolecall_node_lag_bytes", "How far a linked replica is behind the master.");
    describe_gauge!("rolecall_sentinel_up", "1 if the Sentinel answers.");
    gauge!("rolecall_master_up", instance.with([])).set(u8::from(status.is_serving()));
    counter!("rolecall_master_changes_total", instance.with([])).absolute(status.master_changes);
    describe_gauge!(
        "rolecall_data_lost_timestamp_seconds",
        "When a master last started without most of the keys, or 0 if none has."
    );
    let lost_at = status.change_log.data_lost_at.and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    gauge!("rolecall_data_lost_timestamp_seconds", instance.with([])).set(lost_at.unwrap_or_default());
    for node in &status.nodes {
        let address = node.address.to_string();
        for role in ROLES {
            gauge!("rolecall_node_role", instance.with([("node", &address), ("role", role)]))
                .set(u8::from(node.role == role));
        }
        gauge!("rolecall_node_serves_reads", instance.with([("node", &address)]))
            .set(u8::from(node.serves_reads));
        if let Some(lag) = node.lag_bytes {
            gauge!("rolecall_node_lag_bytes", instance.with([("node", &address)])).set(lag as f64);
        }
    }
    for sentinel in &status.sentinels {
        gauge!("rolecall_sentinel_up", instance.with([("sentinel", &sentinel.address.to_string())]))
            .set(u8::from(sentinel.names.is_some()));
    }
}

fn record_writes(status: &Status, instance: &InstanceLabel<'_>) {
    describe_gauge!("rolecall_master_writable", "1 while a master serves and does not refuse writes.");
    describe_gauge!("rolecall_memory_used_bytes", "The master's memory that counts against maxmemory.");
    describe_gauge!("rolecall_memory_max_bytes", "The master's maxmemory, or 0 if it has none.");
    describe_gauge!("rolecall_memory_evicts", "1 if the master may evict most of its keys at maxmemory.");
    gauge!("rolecall_master_writable", instance.with([])).set(u8::from(status.is_writable()));
    let Some(memory) = status.writes.map(|writes| writes.memory) else { return };
    gauge!("rolecall_memory_used_bytes", instance.with([])).set(memory.used_bytes as f64);
    gauge!("rolecall_memory_max_bytes", instance.with([])).set(memory.max_bytes as f64);
    gauge!("rolecall_memory_evicts", instance.with([])).set(u8::from(memory.evicts));
}

fn record_possible_loss(at: Option<SystemTime>, instance: &InstanceLabel<'_>) {
    describe_gauge!(
        "rolecall_writes_may_be_lost_timestamp_seconds",
        "When a change of master last may have lost writes, or 0 if none has."
    );
    gauge!("rolecall_writes_may_be_lost_timestamp_seconds", instance.with([]))
        .set(at.and_then(|at| at.duration_since(UNIX_EPOCH).ok()).unwrap_or_default());
}

fn record_conditions(status: &RedisFailoverStatus, instance: &InstanceLabel<'_>) {
    describe_gauge!("rolecall_condition", "1 if that condition of the resource is true, and else 0.");
    for it in &status.conditions {
        gauge!("rolecall_condition", instance.with([("condition", &it.type_), ("reason", &it.reason)]))
            .set(u8::from(it.status == "True"));
    }
}

fn record_credentials(state: &CredentialState, instance: &InstanceLabel<'_>) {
    describe_gauge!("rolecall_certificate_expiry_timestamp_seconds", "When a certificate in force expires.");
    describe_gauge!(
        "rolecall_file_broken",
        "1 while a file is unusable, and what it held before is in force."
    );
    for (certificate, expires) in &state.expiries {
        gauge!(
            "rolecall_certificate_expiry_timestamp_seconds",
            instance.with([("certificate", certificate)])
        )
        .set(expires.duration_since(UNIX_EPOCH).unwrap_or_default());
    }
    for (flag, is_broken) in &state.files {
        gauge!("rolecall_file_broken", instance.with([("flag", flag.trim_start_matches('-'))]))
            .set(u8::from(*is_broken));
    }
}

fn record_relay(stats: &RelayStats, instance: &InstanceLabel<'_>) {
    describe_gauge!("rolecall_connections", "Open client connections, held ones included.");
    describe_gauge!("rolecall_connections_held", "Clients that wait for a master.");
    describe_gauge!("rolecall_hold_timeout_seconds", "How long a client may wait for a master.");
    describe_gauge!("rolecall_connections_max", "The proxy's client limit, over all instances.");
    describe_counter!("rolecall_connections_accepted_total", "Client connections accepted.");
    describe_counter!("rolecall_connections_closed_total", "Client connections closed, by reason.");
    describe_counter!(
        "rolecall_connections_moved_total",
        "Client connections moved to another node, by cause."
    );
    describe_counter!("rolecall_dial_failures_total", "Failed attempts to connect a client to a backend.");
    describe_counter!("rolecall_bytes_total", "Bytes relayed, by direction and method.");
    gauge!("rolecall_connections", instance.with([])).set(stats.open as f64);
    gauge!("rolecall_connections_held", instance.with([])).set(stats.held as f64);
    gauge!("rolecall_hold_timeout_seconds", instance.with([])).set(stats.hold_timeout_seconds);
    gauge!("rolecall_connections_max", instance.with([])).set(stats.max as f64);
    counter!("rolecall_connections_accepted_total", instance.with([])).absolute(stats.accepted);
    counter!("rolecall_dial_failures_total", instance.with([])).absolute(stats.dial_failures);
    for (reason, count) in &stats.closed {
        counter!("rolecall_connections_closed_total", instance.with([("reason", reason)])).absolute(*count);
    }
    for (cause, count) in &stats.moved {
        counter!("rolecall_connections_moved_total", instance.with([("cause", cause)])).absolute(*count);
    }
    for (direction, traffic) in [("request", stats.requests), ("reply", stats.replies)] {
        for (method, bytes) in [("copied", traffic.copied_bytes), ("spliced", traffic.spliced_bytes)] {
            counter!("rolecall_bytes_total", instance.with([("direction", direction), ("method", method)]))
                .absolute(bytes);
        }
    }
}

fn record_sharing(sharing: &SharingStats, instance: &InstanceLabel<'_>) {
    describe_gauge!("rolecall_shared_clients", "Clients that are on a shared backend connection.");
    describe_gauge!("rolecall_shared_backend_connections", "Open shared backend connections.");
    describe_counter!(
        "rolecall_shared_left_total",
        "Times that a client went back to a connection of its own."
    );
    describe_counter!("rolecall_shared_joined_total", "Times that a client gave up a connection of its own.");
    counter!("rolecall_shared_joined_total", instance.with([])).absolute(sharing.joined);
    gauge!("rolecall_shared_clients", instance.with([])).set(sharing.clients as f64);
    gauge!("rolecall_shared_backend_connections", instance.with([])).set(sharing.backend_connections as f64);
    counter!("rolecall_shared_left_total", instance.with([])).absolute(sharing.left);
}
