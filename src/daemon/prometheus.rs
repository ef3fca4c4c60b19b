//! Renders the Prometheus metrics.
//!
//! All but the histogram are written afresh for each scrape, from the status and the relay's own counters. So the
//! data path never touches a registry, and a server that is gone leaves no series.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use metrics::{Counter, Gauge, Label, counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rolecall_api::resource::RedisFailoverStatus;
use rolecall_controller::dataplane::fleet::ProxyReport;
use rolecall_proxy::relay::{RelayStats, SharingStats};
use rolecall_proxy::topology::Status;

use super::admin::StatusSource;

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
            Labelled::default()
                .with("version", env!("CARGO_PKG_VERSION"))
                .gauge("rolecall_build_info", "Always 1.")
                .set(1);
            if let Some(is_leader) = is_leader {
                Labelled::default()
                    .gauge("rolecall_leader", "1 on the pod that holds the lease.")
                    .set(u8::from(is_leader));
            }
            for (name, status) in source.statuses().iter().filter(|_| is_leader == Some(true)) {
                record_conditions(status, &Labelled::for_instance(Some(name)));
                record_possible_loss(status.last_possible_loss(), &Labelled::for_instance(Some(name)));
            }
            for (flag, is_broken) in source.watched_files() {
                let help = "1 while a file is unusable, and what it held before is in force.";
                Labelled::default()
                    .with("flag", flag.trim_start_matches('-'))
                    .gauge("rolecall_file_broken", help)
                    .set(u8::from(is_broken));
            }
            for report in source.reports() {
                let instance_name = is_leader.map(|_| &report.name);
                let instance = Labelled::for_instance(instance_name);
                record_topology(&report.status, &instance);
                record_writes(&report.status, &instance);
                if is_leader.is_none() {
                    let change = report.status.change_log.changes.iter().rfind(|it| !it.is_handover);
                    record_possible_loss(change.map(|it| it.to.at), &instance);
                }
                record_expiries(&report, &instance);
                let stats = report.relay.stats();
                record_relay(&stats, &instance);
                record_sharing(&stats.sharing, &instance);
                let label =
                    instance_name.map(|name| format!("{{{INSTANCE}=\"{name}\"}}")).unwrap_or_default();
                seconds += &format!("{name}{label} {:.3}\n", report.status.total_seconds_without_master);
            }
        });
        scrape.handle().render() + &self.histograms.render() + &seconds
    }
}

/// Creates series that have these labels.
#[derive(Default)]
struct Labelled(Vec<Label>);

impl Labelled {
    /// An instance has a name only in Kubernetes.
    fn for_instance(name: Option<&String>) -> Self {
        Self(Vec::from_iter(name.map(|name| Label::new(INSTANCE, name.clone()))))
    }

    fn with(&self, key: &'static str, value: &str) -> Self {
        Self([&self.0[..], &[Label::new(key, value.to_owned())]].concat())
    }

    fn gauge(&self, name: &'static str, help: &'static str) -> Gauge {
        describe_gauge!(name, help);
        gauge!(name, self.0.clone())
    }

    fn counter(&self, name: &'static str, help: &'static str) -> Counter {
        describe_counter!(name, help);
        counter!(name, self.0.clone())
    }
}

fn record_topology(status: &Status, instance: &Labelled) {
    instance
        .gauge("rolecall_master_up", "1 while a master serves new clients.")
        .set(u8::from(status.is_serving()));
    instance
        .counter("rolecall_master_changes_total", "Times that another process became master.")
        .absolute(status.master_changes);
    let lost_at = status.change_log.data_lost_at.and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    instance
        .gauge(
            "rolecall_data_lost_timestamp_seconds",
            "When a master last started without most of the keys, or 0 if none has.",
        )
        .set(lost_at.unwrap_or_default());
    for node in &status.nodes {
        let address = node.address.to_string();
        for role in ROLES {
            instance
                .with("node", &address)
                .with("role", role)
                .gauge("rolecall_node_role", "1 for the role that this proxy gives the node.")
                .set(u8::from(node.role == role));
        }
        instance
            .with("node", &address)
            .gauge("rolecall_node_serves_reads", "1 if the replica is fit for new readers.")
            .set(u8::from(node.serves_reads));
        if let Some(lag) = node.lag_bytes {
            instance
                .with("node", &address)
                .gauge("rolecall_node_lag_bytes", "How far a linked replica is behind the master.")
                .set(lag as f64);
        }
    }
    for sentinel in &status.sentinels {
        instance
            .with("sentinel", &sentinel.address.to_string())
            .gauge("rolecall_sentinel_up", "1 if the Sentinel answers.")
            .set(u8::from(sentinel.names.is_some()));
    }
}

fn record_writes(status: &Status, instance: &Labelled) {
    instance
        .gauge("rolecall_master_writable", "1 while a master serves and does not refuse writes.")
        .set(u8::from(status.is_writable()));
    let Some(memory) = status.writes.map(|writes| writes.memory) else { return };
    instance
        .gauge("rolecall_memory_used_bytes", "The master's memory that counts against maxmemory.")
        .set(memory.used_bytes as f64);
    instance
        .gauge("rolecall_memory_max_bytes", "The master's maxmemory, or 0 if it has none.")
        .set(memory.max_bytes as f64);
    instance
        .gauge("rolecall_memory_evicts", "1 if the master may evict most of its keys at maxmemory.")
        .set(u8::from(memory.evicts));
}

fn record_possible_loss(at: Option<SystemTime>, instance: &Labelled) {
    instance
        .gauge(
            "rolecall_writes_may_be_lost_timestamp_seconds",
            "When a change of master last may have lost writes, or 0 if none has.",
        )
        .set(at.and_then(|at| at.duration_since(UNIX_EPOCH).ok()).unwrap_or_default());
}

fn record_conditions(status: &RedisFailoverStatus, instance: &Labelled) {
    for it in &status.conditions {
        instance
            .with("condition", &it.type_)
            .with("reason", &it.reason)
            .gauge("rolecall_condition", "1 if that condition of the resource is true, and else 0.")
            .set(u8::from(it.status == "True"));
    }
}

fn record_expiries(report: &ProxyReport, instance: &Labelled) {
    for (certificate, expires) in &report.expiries {
        instance
            .with("certificate", certificate)
            .gauge("rolecall_certificate_expiry_timestamp_seconds", "When a certificate in force expires.")
            .set(expires.duration_since(UNIX_EPOCH).unwrap_or_default());
    }
}

fn record_relay(stats: &RelayStats, instance: &Labelled) {
    instance
        .gauge("rolecall_connections", "Open client connections, held ones included.")
        .set(stats.open as f64);
    instance.gauge("rolecall_connections_held", "Clients that wait for a master.").set(stats.held as f64);
    instance
        .gauge("rolecall_hold_timeout_seconds", "How long a client may wait for a master.")
        .set(stats.hold_timeout_seconds);
    instance
        .gauge("rolecall_connections_max", "The proxy's client limit, over all instances.")
        .set(stats.max as f64);
    instance
        .counter("rolecall_connections_accepted_total", "Client connections accepted.")
        .absolute(stats.accepted);
    instance
        .counter("rolecall_dial_failures_total", "Failed attempts to connect a client to a backend.")
        .absolute(stats.dial_failures);
    for (reason, count) in &stats.closed {
        instance
            .with("reason", reason)
            .counter("rolecall_connections_closed_total", "Client connections closed, by reason.")
            .absolute(*count);
    }
    for (cause, count) in &stats.moved {
        instance
            .with("cause", cause)
            .counter(
                "rolecall_connections_moved_total",
                "Client connections moved to another node, by cause.",
            )
            .absolute(*count);
    }
    for (direction, traffic) in [("request", stats.requests), ("reply", stats.replies)] {
        for (method, bytes) in [("copied", traffic.copied_bytes), ("spliced", traffic.spliced_bytes)] {
            instance
                .with("direction", direction)
                .with("method", method)
                .counter("rolecall_bytes_total", "Bytes relayed, by direction and method.")
                .absolute(bytes);
        }
    }
}

fn record_sharing(sharing: &SharingStats, instance: &Labelled) {
    instance
        .counter("rolecall_shared_joined_total", "Times that a client gave up a connection of its own.")
        .absolute(sharing.joined);
    instance
        .gauge("rolecall_shared_clients", "Clients that are on a shared backend connection.")
        .set(sharing.clients as f64);
    instance
        .gauge("rolecall_shared_backend_connections", "Open shared backend connections.")
        .set(sharing.backend_connections as f64);
    instance
        .counter("rolecall_shared_left_total", "Times that a client went back to a connection of its own.")
        .absolute(sharing.left);
}
