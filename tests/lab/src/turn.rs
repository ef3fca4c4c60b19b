//! Tests share the lab, a few at a time. Those that break it, or time it, have it alone afterwards.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// Starting pods takes most of two cores.
const MOST_SHARING: usize = 3;

static ROOM: Mutex<Room> = Mutex::new(Room { taken: 0, waiting_to_share: 0, long_ones_waiting: 0 });
static CHANGED: Condvar = Condvar::new();

struct Room {
    taken: usize,
    waiting_to_share: usize,
    long_ones_waiting: usize,
}

/// Holds that many places, since then.
pub(crate) struct Turn(usize, Instant);

impl Turn {
    /// Long tests go first, so that none is left to finish with the lab to itself.
    pub fn shared(is_long: bool) -> Self {
        room().waiting_to_share += 1;
        room().long_ones_waiting += usize::from(is_long);
        let turn =
            Self::take(1, |room| room.taken < MOST_SHARING && (is_long || room.long_ones_waiting == 0));
        room().waiting_to_share -= 1;
        room().long_ones_waiting -= usize::from(is_long);
        CHANGED.notify_all();
        turn
    }

    pub fn alone() -> Self {
        Self::take(MOST_SHARING, |room| room.taken == 0 && room.waiting_to_share == 0)
    }

    fn take(places: usize, is_free: impl Fn(&Room) -> bool) -> Self {
        CHANGED.wait_while(room(), |room| !is_free(room)).unwrap_or_else(PoisonError::into_inner).taken +=
            places;
        Self(places, Instant::now())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Past the test harness, which would show it only after a failure.
        let _ = writeln!(
            io::stderr(),
            "{}: {:.0?}",
            std::thread::current().name().unwrap_or_default(),
            self.1.elapsed()
        );
        room().taken -= self.0;
        CHANGED.notify_all();
    }
}

fn room() -> MutexGuard<'static, Room> {
    ROOM.lock().unwrap_or_else(PoisonError::into_inner)
}
