//! Tests share the lab, a few at a time. Those that need calm follow, and then those that
//! break it, or time it, have it alone.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

static ROOM: Mutex<Room> = Mutex::new(Room { inside: Vec::new(), waiting: Vec::new() });
static CHANGED: Condvar = Condvar::new();

struct Room {
    inside: Vec<Kind>,
    waiting: Vec<Kind>,
}

/// The kinds of test, in the order in which they run. Long tests go first, so that none is left to finish with the
/// lab to itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Long,
    Short,
    Calm,
    Alone,
}

impl Kind {
    /// Starting pods takes most of two cores.
    fn has_room_beside(self, others: &[Self]) -> bool {
        let is_busy = |kind: &Self| matches!(kind, Self::Long | Self::Short);
        match self {
            Self::Long | Self::Short => others.len() < 3 && others.iter().all(is_busy),
            Self::Calm => others.len() < 4 && others.iter().all(|other| *other == Self::Calm),
            Self::Alone => others.is_empty(),
        }
    }

    fn may_enter(self, room: &Room) -> bool {
        self.has_room_beside(&room.inside) && room.waiting.iter().all(|other| *other >= self)
    }
}

pub(crate) struct Turn {
    kind: Kind,
    since: Instant,
}

impl Turn {
    pub fn take(kind: Kind) -> Self {
        room().waiting.push(kind);
        let waited = CHANGED.wait_while(room(), |room| !kind.may_enter(room));
        let mut room = waited.unwrap_or_else(PoisonError::into_inner);
        remove_one(&mut room.waiting, kind);
        room.inside.push(kind);
        CHANGED.notify_all();
        Self { kind, since: Instant::now() }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // This bypasses the test harness, which would show the line only after a failure.
        let _ = writeln!(
            io::stderr(),
            "{}: {:.0?}",
            std::thread::current().name().unwrap_or_default(),
            self.since.elapsed()
        );
        remove_one(&mut room().inside, self.kind);
        CHANGED.notify_all();
    }
}

fn remove_one(kinds: &mut Vec<Kind>, kind: Kind) {
    if let Some(index) = kinds.iter().position(|other| *other == kind) {
        kinds.remove(index);
    }
}

fn room() -> MutexGuard<'static, Room> {
    ROOM.lock().unwrap_or_else(PoisonError::into_inner)
}
