//! The relay remembers the scripts that clients have given Redis. Replicas do not get them, so a switchover loads them
//! into the new master.
//!
//! A script that no client of this proxy has sent, or that the limits have pushed out, gives `-NOSCRIPT` there.
//! Functions need none of this, since Redis replicates them.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::session::ScriptEvent;

/// Each kind of script has its own limits, so that generated EVAL scripts cannot push out those of SCRIPT LOAD.
const MAX_BYTES: usize = 4 << 20;
const MAX_SCRIPTS: usize = 1000;

#[derive(Default)]
pub(crate) struct ScriptCache {
    caches: Mutex<Caches>,
    hasher: RandomState,
}

#[derive(Default)]
struct Caches {
    evaluated: ScriptSet,
    loaded: ScriptSet,
    count: u64,
}

#[derive(Default)]
struct ScriptSet {
    /// This has the hash of each script.
    known: HashSet<u64>,
    /// The oldest comes first.
    scripts: VecDeque<CachedScript>,
    bytes: usize,
}

struct CachedScript {
    number: u64,
    hash: u64,
    body: Arc<[u8]>,
}

impl ScriptCache {
    pub(in crate::relay) fn note(&self, event: ScriptEvent) {
        // The hash is computed outside the lock, which every EVAL of every thread takes.
        let hash = self.hasher.hash_one(&event);
        let Caches { evaluated, loaded, count } = &mut *self.caches.lock();
        match &event {
            ScriptEvent::Evaluated(body) => evaluated.add(hash, body, count),
            ScriptEvent::Loaded(body) => loaded.add(hash, body, count),
            ScriptEvent::Flushed => (*evaluated, *loaded) = Default::default(),
        }
    }

    /// Gives the scripts that are new since `mark`, which starts at 0, and the next mark.
    pub(crate) fn since(&self, mark: u64) -> (Vec<Arc<[u8]>>, u64) {
        let caches = self.caches.lock();
        let all = caches.loaded.scripts.iter().chain(&caches.evaluated.scripts);
        (all.filter(|script| script.number > mark).map(|script| script.body.clone()).collect(), caches.count)
    }
}

impl ScriptSet {
    fn add(&mut self, hash: u64, body: &[u8], count: &mut u64) {
        if !self.known.insert(hash) {
            return;
        }
        *count += 1;
        self.bytes += body.len();
        self.scripts.push_back(CachedScript { number: *count, hash, body: body.into() });
        while (self.bytes > MAX_BYTES || self.scripts.len() > MAX_SCRIPTS)
            && let Some(oldest) = self.scripts.pop_front()
        {
            self.bytes -= oldest.body.len();
            self.known.remove(&oldest.hash);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_generated_scripts_is_bounded_and_spares_the_loaded_ones() {
        let scripts = ScriptCache::default();
        scripts.note(ScriptEvent::Loaded(b"return 1".into()));
        for number in 0..3 * MAX_SCRIPTS {
            scripts.note(ScriptEvent::Evaluated(format!("return {}", number / 2).into()));
        }
        let (all, mark) = scripts.since(0);
        assert_eq!((all.len(), &*all[0]), (MAX_SCRIPTS + 1, &b"return 1"[..]));

        (0..40).for_each(|byte| scripts.note(ScriptEvent::Evaluated(vec![byte; 256 << 10])));
        assert_eq!(scripts.since(mark).0.len(), 16);
        scripts.note(ScriptEvent::Flushed);
        assert_eq!(scripts.since(0).0.len(), 0);
    }
}
