//! Write coalescing decides when a shared connection's commands go out. It does no I/O.
//!
//! Each write costs Redis a wake-up, a read and a write, however little it holds. One turn of the runtime gathers only
//! a few commands. So after a write that served two or more clients, the next waits until [`MAX_GAP`] passes without a
//! command, every client has sent one, or [`MAX_WAIT`] is up. At any lower rate a write waits for nothing.

use std::time::{Duration, Instant};

/// The thread stays awake meanwhile, so this is about what it costs to sleep and wake again.
const MAX_GAP: Duration = Duration::from_micros(40);
/// Twice this gained only 2 to 3% of throughput.
const MAX_WAIT: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct WriteCoalescer {
    /// The last write held this many offers.
    last: usize,
    waiting: Option<CoalesceWait>,
}

struct CoalesceWait {
    since: Instant,
    offers: usize,
    grew_at: Instant,
}

impl WriteCoalescer {
    /// Says whether to write now. Call it in each turn of the runtime in which `offers` are unsent.
    pub(super) fn is_due(&mut self, offers: usize, sharing_clients: usize, now: Instant) -> bool {
        let is_calm = self.last.max(offers) < 2;
        let is_due = is_calm || offers >= sharing_clients || self.has_waited(offers, now);
        if is_due {
            (self.last, self.waiting) = (offers, None);
        }
        is_due
    }

    fn has_waited(&mut self, offers: usize, now: Instant) -> bool {
        let waiting = self.waiting.get_or_insert(CoalesceWait { since: now, offers, grew_at: now });
        if offers > waiting.offers {
            (waiting.offers, waiting.grew_at) = (offers, now);
        }
        now - waiting.grew_at >= MAX_GAP || now - waiting.since >= MAX_WAIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the microseconds that a write waits, if it begins with `first` offers and gets one more every `gap`.
    fn wait(coalescer: &mut WriteCoalescer, first: usize, gap: usize, sharing_clients: usize) -> usize {
        let start = Instant::now();
        let at = |micros: usize| start + Duration::from_micros(micros as u64);
        (0..1000).find(|micros| coalescer.is_due(first + micros / gap, sharing_clients, at(*micros))).unwrap()
    }

    #[test]
    fn a_write_waits_only_while_commands_pour_in_and_never_for_long() {
        let mut coalescer = WriteCoalescer::default();
        assert_eq!(wait(&mut coalescer, 1, 10, 100), 0, "nothing has shown a crowd");
        assert_eq!(wait(&mut coalescer, 2, 10, 100), 200);
        assert_eq!(wait(&mut coalescer, 1, 10, 3), 20, "every client has sent a command");
        assert_eq!(wait(&mut coalescer, 1, 500, 100), 40);
        assert_eq!(wait(&mut coalescer, 1, 500, 100), 0, "the crowd has gone");
    }
}
