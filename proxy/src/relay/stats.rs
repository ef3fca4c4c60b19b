//! The relay counts its clients and bytes in [`Counters`], and reports them as [`RelayStats`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use serde::Serialize;
use strum::VariantArray;

use super::{CloseReason, DurabilityStats};
use crate::routing::RelayActivity;
use crate::session::MigrationCause;

#[derive(Clone, Debug, Serialize)]
pub struct RelayStats {
    pub open: u64,
    pub held: u64,
    pub hold_timeout_seconds: f64,
    pub max: usize,
    pub accepted: u64,
    pub dial_failures: u64,
    /// The keys are from [`CloseReason::name`].
    pub closed: BTreeMap<&'static str, u64>,
    /// The keys are the causes: `switchover` and `failover`.
    pub moved: BTreeMap<&'static str, u64>,
    pub requests: TrafficStats,
    pub replies: TrafficStats,
    pub sharing: SharingStats,
    pub durability: DurabilityStats,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct SharingStats {
    pub clients: u64,
    pub backend_connections: u64,
    /// These count how often a client gave up its dedicated connection, and how often one needed it again.
    pub joined: u64,
    pub left: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct TrafficStats {
    pub copied_bytes: u64,
    pub spliced_bytes: u64,
}

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub(super) fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub(super) struct Gauge(Arc<AtomicU64>);

/// A guard counts as one in its [`Gauge`] until it is dropped.
pub(super) struct GaugeGuard(Arc<AtomicU64>);

impl Gauge {
    pub(super) fn enter(&self) -> GaugeGuard {
        self.0.fetch_add(1, SeqCst);
        GaugeGuard(self.0.clone())
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

#[derive(Default)]
pub(super) struct DirectionCounters {
    pub(super) copied: Counter,
    pub(super) spliced: Counter,
}

/// These are written for every chunk, so each worker has its own, on its own cache line.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct ByteCounters {
    pub(super) requests: DirectionCounters,
    pub(super) replies: DirectionCounters,
}

#[derive(Default)]
pub(super) struct Counters {
    /// This counts the clients from the moment that they are accepted.
    pub(super) admitted: Gauge,
    pub(super) open: Gauge,
    pub(super) held: Gauge,
    /// A switchover waits for these three to reach zero: before it holds, changes the master and releases, in that
    /// order.
    pub(super) preparing: Gauge,
    pub(super) busy: Gauge,
    pub(super) arriving: Gauge,
    pub(super) sharing_clients: Gauge,
    pub(super) shared_connections: Gauge,
    pub(super) shared_joins: Counter,
    pub(super) shared_leaves: Counter,
    pub(super) accepted: Counter,
    pub(super) dial_failures: Counter,
    pub(super) bytes: Vec<ByteCounters>,
    closed: [Counter; CloseReason::VARIANTS.len()],
    moved: [Counter; 2],
}

impl Counters {
    pub(super) fn new(workers: usize) -> Self {
        Self { bytes: (0..workers).map(|_| ByteCounters::default()).collect(), ..Self::default() }
    }

    pub(super) fn count_close(&self, reason: CloseReason) {
        self.closed[reason as usize].add(1);
    }

    pub(super) fn count_move(&self, cause: MigrationCause) {
        self.moved[cause as usize].add(1);
    }

    pub(super) fn activity(&self, relays: u32) -> RelayActivity {
        let directions = self.bytes.iter().flat_map(|worker| [&worker.requests, &worker.replies]);
        let counts =
            directions.flat_map(|direction| [&direction.copied, &direction.spliced]).chain([&self.accepted]);
        RelayActivity {
            traffic: counts.map(Counter::get).fold(0, u64::wrapping_add),
            has_clients: self.open.get() > 0,
            relays,
        }
    }

    pub(super) fn snapshot(
        &self,
        max: usize,
        hold_timeout: Duration,
        durability: DurabilityStats,
    ) -> RelayStats {
        let traffic = |direction: fn(&ByteCounters) -> &DirectionCounters| TrafficStats {
            copied_bytes: self.bytes.iter().map(|worker| direction(worker).copied.get()).sum(),
            spliced_bytes: self.bytes.iter().map(|worker| direction(worker).spliced.get()).sum(),
        };
        RelayStats {
            open: self.open.get(),
            held: self.held.get(),
            hold_timeout_seconds: hold_timeout.as_secs_f64(),
            max,
            accepted: self.accepted.get(),
            dial_failures: self.dial_failures.get(),
            closed: CloseReason::VARIANTS
                .iter()
                .map(|it| (it.name(), self.closed[*it as usize].get()))
                .collect(),
            moved: [("switchover", MigrationCause::Switchover), ("failover", MigrationCause::Failover)]
                .map(|(name, cause)| (name, self.moved[cause as usize].get()))
                .into(),
            requests: traffic(|worker| &worker.requests),
            replies: traffic(|worker| &worker.replies),
            sharing: SharingStats {
                clients: self.sharing_clients.get(),
                backend_connections: self.shared_connections.get(),
                joined: self.shared_joins.get(),
                left: self.shared_leaves.get(),
            },
            durability,
        }
    }
}
