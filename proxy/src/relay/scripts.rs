//! The scripts that clients have given Redis. Replicas do not get them, so a new master needs them from us.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::resp::ScriptNews;

/// Of each kind. Generated EVAL scripts must not push out those that were loaded to be called by digest.
const MOST_BYTES: usize = 4 << 20;
const MOST_SCRIPTS: usize = 1000;

#[derive(Default)]
pub(crate) struct Scripts(Mutex<Shelves>);

#[derive(Default)]
struct Shelves {
    evaluated: Shelf,
    loaded: Shelf,
    count: u64,
}

#[derive(Default)]
struct Shelf {
    known: HashSet<Arc<[u8]>>,
    /// Oldest first, each with its number.
    order: VecDeque<(u64, Arc<[u8]>)>,
    bytes: usize,
}

impl Scripts {
    pub(super) fn note(&self, news: ScriptNews) {
        let Shelves { evaluated, loaded, count } = &mut *self.shelves();
        match news {
            ScriptNews::Evaluated(body) => evaluated.add(body, count),
            ScriptNews::Loaded(body) => loaded.add(body, count),
            ScriptNews::Flushed => (*evaluated, *loaded) = Default::default(),
        }
    }

    /// Those that are new since `mark`, which starts at 0, and the next mark.
    pub(crate) fn since(&self, mark: u64) -> (Vec<Arc<[u8]>>, u64) {
        let shelves = self.shelves();
        let all = shelves.loaded.order.iter().chain(&shelves.evaluated.order);
        (all.filter(|(number, _)| *number > mark).map(|(_, body)| body.clone()).collect(), shelves.count)
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shelf {
    fn add(&mut self, body: Vec<u8>, count: &mut u64) {
        if self.known.contains(body.as_slice()) {
            return;
        }
        let body = Arc::<[u8]>::from(body);
        *count += 1;
        self.bytes += body.len();
        self.known.insert(body.clone());
        self.order.push_back((*count, body));
        while (self.bytes > MOST_BYTES || self.order.len() > MOST_SCRIPTS)
            && let Some((_, oldest)) = self.order.pop_front()
        {
            self.bytes -= oldest.len();
            self.known.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_generated_scripts_is_bounded_and_spares_the_loaded_ones() {
        let scripts = Scripts::default();
        scripts.note(ScriptNews::Loaded(b"return 1".into()));
        for number in 0..3 * MOST_SCRIPTS {
            scripts.note(ScriptNews::Evaluated(format!("return {}", number / 2).into()));
        }
        let (all, mark) = scripts.since(0);
        assert_eq!((all.len(), &*all[0]), (MOST_SCRIPTS + 1, &b"return 1"[..]));

        (0..40).for_each(|byte| scripts.note(ScriptNews::Evaluated(vec![byte; 256 << 10])));
        assert_eq!(scripts.since(mark).0.len(), 16);
        scripts.note(ScriptNews::Flushed);
        assert_eq!(scripts.since(0).0.len(), 0);
    }
}
