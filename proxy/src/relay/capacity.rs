//! This module divides the open-file limit between clients, pipes and migrations.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub const DEFAULT_MAX_CLIENTS: usize = 10_000;

/// A pipe is in use only while its reader is behind, so few are needed.
const PIPES_PER_THREAD: usize = 16;
/// These files are for probes, listeners, the admin endpoint, DNS, logs and the minimum of migrations.
const RESERVED_FILES: usize = 96;
/// A subscriber that moves has two backends for a moment. This many can do so at once, even at the client limit.
const MIN_MOVES: usize = 4;
const MORE_MOVES: usize = 64;
/// These files are a runtime's poller and wakers.
const FILES_PER_THREAD: usize = 4;
/// These files are for the listeners, probes, snapshots and confirmations of each relay after the first.
const FILES_PER_RELAY: usize = 27;
/// Beside other relays, one gets at most this many client slots for each slot that stays free.
const TAKEN_PER_FREE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub threads: usize,
    pub max_clients: usize,
    pub pipes_per_thread: usize,
    /// This many files are set aside for migrations.
    pub moves: usize,
}

impl Capacity {
    /// Plans for as many of `wanted_clients` as `file_limit` allows, or gives `None` if it allows none.
    pub fn plan(threads: usize, wanted_clients: usize, file_limit: usize) -> Option<Self> {
        let available = file_limit.checked_sub(RESERVED_FILES + FILES_PER_THREAD * threads)?;
        // Clients come first: pipes, at two files each, get at most an eighth.
        let pipes_per_thread = PIPES_PER_THREAD.min(available / 16 / threads.max(1));
        let more_moves = MORE_MOVES.min(available / 32);
        let max_clients = wanted_clients.min((available - 2 * pipes_per_thread * threads - more_moves) / 2);
        let moves = MIN_MOVES + more_moves;
        (max_clients > 0).then_some(Self { threads, max_clients, pipes_per_thread, moves })
    }

    /// Gives a file limit under which [`Self::plan`] grants everything.
    pub fn files_needed(threads: usize, clients: usize) -> usize {
        clients
            .saturating_mul(2)
            .saturating_add(RESERVED_FILES + MORE_MOVES + (FILES_PER_THREAD + 2 * PIPES_PER_THREAD) * threads)
    }
}

/// Says whether a relay that has `taken` client slots may have another. However many are flooded, some slots stay free.
pub(super) fn leaves_room(taken: usize, free: usize, relays: usize, spare_files: usize) -> bool {
    let lacking_files = (relays.saturating_sub(1) * FILES_PER_RELAY).saturating_sub(spare_files);
    relays <= 1 || taken < free.saturating_sub(lacking_files / 2).saturating_mul(TAKEN_PER_FREE)
}

/// Gives the number of files that a switchover may borrow. A quarter of the free ones stays for new clients.
pub(super) fn extra_files(free_slots: usize, relays: usize, spare_files: usize) -> usize {
    let free = spare_files.saturating_add(2 * free_slots);
    free.saturating_sub(relays.saturating_sub(1) * FILES_PER_RELAY) / 4 * 3
}

/// Raises the soft open-file limit to the hard one, and returns the limit now in force.
pub fn raise_file_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // macOS refuses an unlimited soft limit; the second try is the most that it always takes.
    for current in [maximum, Some(10_240).max(getrlimit(Resource::Nofile).current)] {
        if setrlimit(Resource::Nofile, Rlimit { current, maximum }).is_ok() {
            break;
        }
    }
    file_limit()
}

pub(super) fn file_limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_never_needs_more_files_than_the_limit() {
        for (threads, limit) in [(1, 110), (2, 256), (8, 1024), (64, 1024), (2, 20_000)] {
            let plan = Capacity::plan(threads, DEFAULT_MAX_CLIENTS, limit).unwrap();
            let per_thread = FILES_PER_THREAD + 2 * plan.pipes_per_thread;
            assert!(
                RESERVED_FILES + plan.moves - MIN_MOVES + per_thread * threads + 2 * plan.max_clients
                    <= limit,
                "{plan:?}"
            );
        }
        assert_eq!(Capacity::plan(1, 1, 100), None);
    }

    #[test]
    fn floods_leave_seats_for_other_relays_and_files_for_their_probes() {
        let flood = |free, relays, files| {
            (0..free).take_while(|it| leaves_room(*it, free - it, relays, files)).count()
        };
        assert_eq!(
            [flood(1000, 1, 0), flood(1000, 2, FILES_PER_RELAY), flood(200, 2, FILES_PER_RELAY)],
            [1000, 800, 160]
        );
        assert_eq!(flood(1000, 51, 50 * FILES_PER_RELAY - 1000), 400);
    }

    #[test]
    fn a_huge_limit_changes_nothing() {
        let enough = Capacity::files_needed(4, DEFAULT_MAX_CLIENTS);
        let full = Capacity {
            threads: 4,
            max_clients: DEFAULT_MAX_CLIENTS,
            pipes_per_thread: PIPES_PER_THREAD,
            moves: MIN_MOVES + MORE_MOVES,
        };
        assert_eq!(Capacity::plan(4, DEFAULT_MAX_CLIENTS, enough), Some(full));
        assert_eq!(Capacity::plan(4, DEFAULT_MAX_CLIENTS, usize::MAX), Some(full));
    }
}
