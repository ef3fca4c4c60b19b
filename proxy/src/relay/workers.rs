//! The workers are the threads that relay data. They also hold the limits that all their clients share.
//!
//! Each thread has a runtime of its own and a client never changes thread, so a request causes no cross-thread wake-up
//! and buffers need no lock.

use std::io;
use std::sync::Arc;

use futures::future::join_all;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::link::pipe;
use super::stats::{Gauge, GaugeGuard};
use super::{Capacity, capacity, hold, multiplex};
use crate::budget::MemoryBudget;

/// The runtime looks for new events when it runs out of tasks, or after this many. Its default is 61.
const TASKS_PER_TURN: u32 = 2048;
const MAX_REFUSALS: usize = 16;

pub struct Workers {
    workers: Vec<WorkerThread>,
    pub(super) max_clients: usize,
    slots: Arc<Semaphore>,
    /// The open-file limit leaves this many files when every client slot is taken.
    spare_files: usize,
    /// This counts the files that clients have borrowed for a second backend.
    extra_files: Gauge,
    /// These files are set aside for a second backend, for when none can be borrowed.
    pub(super) move_files: Semaphore,
    pub(super) relays: Gauge,
    pub(super) hold_budget: MemoryBudget,
    pub(super) unauthenticated_budget: MemoryBudget,
    /// This limits the handshakes whose only purpose is to say that there is no room.
    pub(super) refusals: Arc<Semaphore>,
    pub(super) reply_budget: MemoryBudget,
    _stop_threads: DropGuard,
}

struct WorkerThread {
    runtime: Handle,
    clients: Gauge,
}

/// A slot counts one client against the client limit, and against its worker.
pub(super) struct ClientSlot {
    pub(super) worker: usize,
    _on_its_worker: GaugeGuard,
    _permit: OwnedSemaphorePermit,
    _in_its_relay: GaugeGuard,
}

impl Workers {
    pub fn start(capacity: Capacity) -> io::Result<Self> {
        let stop = CancellationToken::new();
        let stop_threads = stop.clone().drop_guard();
        let workers = (0..capacity.threads.max(1))
            .map(|index| WorkerThread::start(index, capacity.pipes_per_thread, stop.clone()))
            .collect::<io::Result<_>>()?;
        Ok(Self {
            workers,
            max_clients: capacity.max_clients,
            slots: Arc::new(Semaphore::new(capacity.max_clients.min(Semaphore::MAX_PERMITS))),
            spare_files: capacity::file_limit()
                .saturating_sub(Capacity::files_needed(capacity.threads, capacity.max_clients)),
            extra_files: Gauge::default(),
            move_files: Semaphore::new(capacity.moves),
            relays: Gauge::default(),
            hold_budget: MemoryBudget::new(hold::TOTAL_BYTES),
            unauthenticated_budget: MemoryBudget::new(hold::UNAUTHENTICATED_BYTES),
            refusals: Semaphore::new(MAX_REFUSALS).into(),
            reply_budget: MemoryBudget::new(multiplex::TOTAL_BYTES),
            _stop_threads: stop_threads,
        })
    }

    pub(super) fn count(&self) -> usize {
        self.workers.len()
    }

    pub(super) fn runtime(&self, worker: usize) -> &Handle {
        &self.workers[worker].runtime
    }

    /// Borrows a file that no client needs now.
    pub(super) fn extra_file(&self) -> Option<GaugeGuard> {
        let file = self.extra_files.enter();
        (self.extra_files.get() as usize <= self.extra_file_limit()).then_some(file)
    }

    pub(super) fn has_extra_file_for_everyone(&self) -> bool {
        self.max_clients.saturating_sub(self.slots.available_permits()) <= self.extra_file_limit()
    }

    fn extra_file_limit(&self) -> usize {
        capacity::extra_files(self.slots.available_permits(), self.relays.get() as usize, self.spare_files)
    }

    /// Returns when each thread has run the tasks that were woken before this call.
    pub(super) async fn run_woken_tasks(&self) {
        // A task that another thread woke waits in the same queue as these.
        join_all(self.workers.iter().map(|worker| worker.runtime.spawn(async {}))).await;
    }

    /// Gives a slot on the worker with the fewest clients, or `None` at the client limit. `admitted` counts one relay's
    /// slots.
    pub(super) fn slot(&self, admitted: &Gauge) -> Option<ClientSlot> {
        let (free, relays) = (self.slots.available_permits(), self.relays.get() as usize);
        if !capacity::leaves_room(admitted.get() as usize, free, relays, self.spare_files) {
            return None;
        }
        let permit = self.slots.clone().try_acquire_owned().ok()?;
        let (index, worker) =
            self.workers.iter().enumerate().min_by_key(|(_, worker)| worker.clients.get())?;
        Some(ClientSlot {
            worker: index,
            _on_its_worker: worker.clients.enter(),
            _permit: permit,
            _in_its_relay: admitted.enter(),
        })
    }
}

impl WorkerThread {
    fn start(index: usize, pipes: usize, stop: CancellationToken) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().event_interval(TASKS_PER_TURN).enable_all().build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new().name(format!("relay-{index}")).spawn(move || {
            pipe::allow(pipes);
            runtime.block_on(stop.cancelled());
        })?;
        Ok(Self { runtime: handle, clients: Gauge::default() })
    }
}
