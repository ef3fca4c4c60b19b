//! Renders the Prometheus metrics.
//!
//! All but the histogram are written afresh for each scrape, from the status and the relay's own counters. So the
//! data path never touches a registry, and a server that is gone leaves no series.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use metrics::{IntoF64, Label, counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use rolecall_api::resource::RedisFailoverStatus;
use rolecall_controller::dataplane::fleet::ProxyReport;
use rolecall_proxy::relay::{DurabilityStats, RelayStats, SharingStats};
use rolecall_proxy::topology::Status;

use super::admin::StatusSource;

const PROBE_BUCKETS: [f64; 9] = [0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0];
/// Prometheus has its own meaning for `instance`.
const INSTANCE: &str = "redisfailover";
const ROLES: [&str; 5] = ["master", "replica", "claimant", "loading", "unknown"];

/// The metrics crate has only whole counters, so these are written out here.
const SECONDS_COUNTERS: [(&str, &str, Total); 3] = [
    ("rolecall_without_master_seconds_total", "Time during which new clients were held.", |status, _| {
        status.total_seconds_without_master
    }),
    ("rolecall_master_alone_seconds_total", "Time during which no replica was in sync.", |_, relay| {
        relay.durability.total_seconds_alone
    }),
    ("rolecall_reply_wait_seconds_total", "Time that replies waited for the replicas.", |_, relay| {
        relay.durability.total_seconds_waited
    }),
];

type Total = fn(&Status, &RelayStats) -> f64;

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
        let mut seconds =
            SECONDS_COUNTERS.map(|(name, help, _)| format!("# HELP {name} {help}\n# TYPE {name} counter\n"));
        metrics::with_local_recorder(&scrape, || {
            let process = Labelled::default();
            process.with("version", env!("CARGO_PKG_VERSION")).gauge("rolecall_build_info", "Always 1.", 1);
            if let Some(is_leader) = is_leader {
                process.flag("rolecall_leader", "1 on the pod that holds the lease.", is_leader);
            }
            for (name, status) in source.statuses().iter().filter(|_| is_leader == Some(true)) {
                record_conditions(status, &Labelled::for_instance(Some(name)));
                record_possible_loss(status.last_possible_loss(), &Labelled::for_instance(Some(name)));
            }
            for (flag, is_broken) in source.watched_files() {
                let help = "1 while a file is unusable, and what it held before is in force.";
                let series = process.with("flag", flag.trim_start_matches('-'));
                series.flag("rolecall_file_broken", help, is_broken);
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
                record_durability(&stats.durability, &instance);
                let label =
                    instance_name.map(|name| format!("{{{INSTANCE}=\"{name}\"}}")).unwrap_or_default();
                for (text, (name, _, total)) in seconds.iter_mut().zip(SECONDS_COUNTERS) {
                    *text += &format!("{name}{label} {:.6}\n", total(&report.status, &stats));
                }
            }
        });
        scrape.handle().render() + &self.histograms.render() + &seconds.concat()
    }
}

/// Records series that have these labels.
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

    fn gauge(&self, name: &'static str, help: &'static str, value: impl IntoF64) {
        describe_gauge!(name, help);
        gauge!(name, self.0.clone()).set(value);
    }

    fn flag(&self, name: &'static str, help: &'static str, is_so: bool) {
        self.gauge(name, help, u8::from(is_so));
    }

    /// The value is 0 if there is no such time.
    fn timestamp(&self, name: &'static str, help: &'static str, at: Option<SystemTime>) {
        self.gauge(name, help, at.and_then(|at| at.duration_since(UNIX_EPOCH).ok()).unwrap_or_default());
    }

    fn counter(&self, name: &'static str, help: &'static str, total: u64) {
        describe_counter!(name, help);
        counter!(name, self.0.clone()).absolute(total);
    }
}

fn record_topology(status: &Status, instance: &Labelled) {
    instance.flag("rolecall_master_up", "1 while a master serves new clients.", status.is_serving());
    let help = "Times that another process became master.";
    instance.counter("rolecall_master_changes_total", help, status.master_changes);
    let help = "When a master last started without most of the keys, or 0 if none has.";
    instance.timestamp("rolecall_data_lost_timestamp_seconds", help, status.change_log.data_lost_at);
    for node in &status.nodes {
        let series = instance.with("node", &node.address.to_string());
        for role in ROLES {
            let help = "1 for the role that this proxy gives the node.";
            series.with("role", role).flag("rolecall_node_role", help, node.role == role);
        }
        let help = "1 if the replica is fit for new readers.";
        series.flag("rolecall_node_serves_reads", help, node.serves_reads);
        if let Some(lag) = node.lag_bytes {
            let help = "How far a linked replica is behind the master.";
            series.gauge("rolecall_node_lag_bytes", help, lag as f64);
        }
    }
    for sentinel in &status.sentinels {
        let series = instance.with("sentinel", &sentinel.address.to_string());
        series.flag("rolecall_sentinel_up", "1 if the Sentinel answers.", sentinel.names.is_some());
    }
}

fn record_writes(status: &Status, instance: &Labelled) {
    let help = "1 while a master serves and does not refuse writes.";
    instance.flag("rolecall_master_writable", help, status.is_writable());
    let Some(memory) = status.writes.map(|writes| writes.memory) else { return };
    let help = "The master's memory that counts against maxmemory.";
    instance.gauge("rolecall_memory_used_bytes", help, memory.used_bytes as f64);
    let help = "The master's maxmemory, or 0 if it has none.";
    instance.gauge("rolecall_memory_max_bytes", help, memory.max_bytes as f64);
    let help = "1 if the master may evict most of its keys at maxmemory.";
    instance.flag("rolecall_memory_evicts", help, memory.evicts);
}

fn record_possible_loss(at: Option<SystemTime>, instance: &Labelled) {
    let help = "When a change of master last may have lost writes, or 0 if none has.";
    instance.timestamp("rolecall_writes_may_be_lost_timestamp_seconds", help, at);
}

fn record_conditions(status: &RedisFailoverStatus, instance: &Labelled) {
    for it in &status.conditions {
        let series = instance.with("condition", &it.type_).with("reason", &it.reason);
        let help = "1 if that condition of the resource is true, and else 0.";
        series.flag("rolecall_condition", help, it.status == "True");
    }
}

fn record_expiries(report: &ProxyReport, instance: &Labelled) {
    for (certificate, expires) in &report.expiries {
        let series = instance.with("certificate", certificate);
        let help = "When a certificate in force expires.";
        series.timestamp("rolecall_certificate_expiry_timestamp_seconds", help, Some(*expires));
    }
}

fn record_relay(stats: &RelayStats, instance: &Labelled) {
    instance.gauge("rolecall_connections", "Open client connections, held ones included.", stats.open as f64);
    instance.gauge("rolecall_connections_held", "Clients that wait for a master.", stats.held as f64);
    let help = "How long a client may wait for a master.";
    instance.gauge("rolecall_hold_timeout_seconds", help, stats.hold_timeout_seconds);
    let help = "The proxy's client limit, over all instances.";
    instance.gauge("rolecall_connections_max", help, stats.max as f64);
    instance.counter("rolecall_connections_accepted_total", "Client connections accepted.", stats.accepted);
    let help = "Failed attempts to connect a client to a backend.";
    instance.counter("rolecall_dial_failures_total", help, stats.dial_failures);
    for (reason, count) in &stats.closed {
        let help = "Client connections closed, by reason.";
        instance.with("reason", reason).counter("rolecall_connections_closed_total", help, *count);
    }
    for (cause, count) in &stats.moved {
        let help = "Client connections moved to another node, by cause.";
        instance.with("cause", cause).counter("rolecall_connections_moved_total", help, *count);
    }
    for (direction, traffic) in [("request", stats.requests), ("reply", stats.replies)] {
        for (method, bytes) in [("copied", traffic.copied_bytes), ("spliced", traffic.spliced_bytes)] {
            let series = instance.with("direction", direction).with("method", method);
            series.counter("rolecall_bytes_total", "Bytes relayed, by direction and method.", bytes);
        }
    }
}

fn record_durability(durability: &DurabilityStats, instance: &Labelled) {
    let help = "1 for the durability that is in force.";
    instance.with("mode", &durability.mode.to_string()).gauge("rolecall_durability", help, 1);
    let help = "Replicas that a write's reply waits for.";
    instance.gauge("rolecall_replicas_in_sync", help, durability.in_sync.len() as f64);
    let help = "1 while the master acknowledges writes that none of its replicas has.";
    instance.flag("rolecall_master_alone", help, durability.is_alone);
    let help = "Times that a client's replies waited for the replicas.";
    instance.counter("rolecall_reply_waits_total", help, durability.waits);
}

fn record_sharing(sharing: &SharingStats, instance: &Labelled) {
    let help = "Times that a client gave up a connection of its own.";
    instance.counter("rolecall_shared_joined_total", help, sharing.joined);
    let help = "Clients that are on a shared backend connection.";
    instance.gauge("rolecall_shared_clients", help, sharing.clients as f64);
    let help = "Open shared backend connections.";
    instance.gauge("rolecall_shared_backend_connections", help, sharing.backend_connections as f64);
    let help = "Times that a client went back to a connection of its own.";
    instance.counter("rolecall_shared_left_total", help, sharing.left);
}
