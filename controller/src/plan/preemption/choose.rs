//! Chooses the pods to evict: the fewest that free enough, and of those the least wasteful.

use std::cmp::Reverse;

use itertools::Itertools;

/// Above this, an exact search could hold up the controller.
pub const MAX_EXACT: usize = 24;

/// A load is CPU in millicores and memory in bytes.
pub type Load = [u64; 2];

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub load: Load,
    /// Evicting the pod uses up the allowance with this index.
    pub allowance: Option<usize>,
}

/// Returns indices in order, or `None` if no set is enough. A dimension that is not `short` is 0.
pub fn choose(short: Load, candidates: &[Candidate], allowances: &[usize]) -> Option<Vec<usize>> {
    let mut useful: Vec<_> =
        (0..candidates.len()).filter(|it| weight(short, candidates[*it].load) > 0).collect();
    useful.sort_by_key(|it| weight(short, candidates[*it].load));
    let sorted: Vec<_> = useful.iter().map(|it| candidates[*it]).collect();
    let picks = match sorted.len() <= MAX_EXACT {
        true => Search::new(short, &sorted, allowances).run(),
        false => greedy(short, &sorted, allowances.to_vec()),
    };
    Some(picks?.into_iter().map(|it| useful[it]).sorted().collect())
}

/// Returns what a pod frees, as shares of each shortfall over a common denominator. A set's waste is the sum, less a
/// constant.
fn weight(short: Load, load: Load) -> u128 {
    let share = |it: usize| u128::from(short[it].min(1) * load[it]) * u128::from(short[1 - it].max(1));
    share(0).saturating_add(share(1))
}

/// Returns what is still short once that load is freed.
pub fn less(short: Load, load: Load) -> Load {
    [0, 1].map(|it| short[it].saturating_sub(load[it]))
}

/// Searches by branch and bound, over candidates in order of rising weight.
struct Search<'a> {
    short: Load,
    candidates: &'a [Candidate],
    allowances: Vec<usize>,
    /// Each entry is the total weight of the candidates before that index.
    weights: Vec<u128>,
    /// By first index and count, this is the most that so many of the rest could free, in each dimension by itself.
    most: Vec<Vec<Load>>,
    picks: Vec<usize>,
    best: Option<(u128, Vec<usize>)>,
}

impl<'a> Search<'a> {
    fn new(short: Load, candidates: &'a [Candidate], allowances: &[usize]) -> Self {
        let mut weights = vec![0_u128];
        for (at, candidate) in candidates.iter().enumerate() {
            weights.push(weights[at].saturating_add(weight(short, candidate.load)));
        }
        let most_of = |rest: &[Candidate]| {
            let [cpu, memory] =
                [0, 1].map(|dimension| rest.iter().map(|it| it.load[dimension]).sorted().rev().collect_vec());
            let sum = |loads: &[u64]| loads.iter().copied().fold(0, u64::saturating_add);
            (0..=rest.len()).map(|count| [sum(&cpu[..count]), sum(&memory[..count])]).collect()
        };
        let most = (0..candidates.len()).map(|first| most_of(&candidates[first..])).collect();
        Self {
            short,
            candidates,
            allowances: allowances.into(),
            weights,
            most,
            picks: Vec::new(),
            best: None,
        }
    }

    fn run(mut self) -> Option<Vec<usize>> {
        (0..=self.candidates.len()).find_map(|count| {
            self.extend(0, count, self.short, 0);
            Some(self.best.take()?.1)
        })
    }

    /// Tries each way to add `count` more, from `first` on.
    fn extend(&mut self, first: usize, count: usize, missing: Load, weight: u128) {
        if count == 0 {
            if missing == [0, 0] {
                self.best = Some((weight, self.picks.clone()));
            }
            return;
        }
        for next in first..=self.candidates.len() - count {
            // Both bounds only get worse further on.
            let least = weight.saturating_add(self.weights[next + count] - self.weights[next]);
            if less(missing, self.most[next][count]) != [0, 0]
                || self.best.as_ref().is_some_and(|(best, _)| least >= *best)
            {
                return;
            }
            let Candidate { load, allowance } = self.candidates[next];
            if allowance.is_some_and(|it| self.allowances[it] == 0) {
                continue;
            }
            allowance.into_iter().for_each(|it| self.allowances[it] -= 1);
            self.picks.push(next);
            let weight = weight.saturating_add(self.weights[next + 1] - self.weights[next]);
            self.extend(next + 1, count - 1, less(missing, load), weight);
            self.picks.pop();
            allowance.into_iter().for_each(|it| self.allowances[it] += 1);
        }
    }
}

/// Takes whichever covers most of what is missing, and then drops those that later ones made needless.
fn greedy(short: Load, candidates: &[Candidate], mut allowances: Vec<usize>) -> Option<Vec<usize>> {
    let missing_with =
        |picks: &[usize]| picks.iter().fold(short, |missing, it| less(missing, candidates[*it].load));
    let mut picks = Vec::new();
    while missing_with(&picks) != [0, 0] {
        let missing = missing_with(&picks);
        let is_free =
            |it: &usize| !picks.contains(it) && candidates[*it].allowance.is_none_or(|at| allowances[at] > 0);
        let covers = |it: usize| weight(short, [0, 1].map(|at| candidates[it].load[at].min(missing[at])));
        let best = (0..candidates.len()).filter(is_free).max_by_key(|it| (covers(*it), Reverse(*it)))?;
        candidates[best].allowance.into_iter().for_each(|at| allowances[at] -= 1);
        picks.push(best);
    }
    for at in (0..picks.len()).rev() {
        let dropped = picks.remove(at);
        if missing_with(&picks) != [0, 0] {
            picks.insert(at, dropped);
        }
    }
    Some(picks)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Case {
        short: Load,
        candidates: Vec<Candidate>,
        allowances: Vec<usize>,
    }

    impl Case {
        fn random(seed: u64, counts: std::ops::Range<usize>) -> Self {
            let mut rng = fastrand::Rng::with_seed(seed);
            let candidate = |rng: &mut fastrand::Rng| Candidate {
                load: [rng.u64(..8) * 125, rng.u64(..2000) << 20],
                allowance: rng.bool().then(|| rng.usize(..3)),
            };
            let candidates: Vec<_> = (0..rng.usize(counts)).map(|_| candidate(&mut rng)).collect();
            let (cpu, memory) = (rng.u64(1..3000), rng.u64(1..6 << 30));
            let short = [[cpu, 0], [0, memory], [cpu, memory]][seed as usize % 3];
            Self { short, candidates, allowances: (0..3).map(|_| rng.usize(..3)).collect() }
        }

        /// Returns the count, and the waste as the sum of each short dimension's excess over its shortfall.
        fn score(&self, picks: &[usize]) -> Option<(usize, f64)> {
            let chosen = || picks.iter().map(|it| self.candidates[*it]);
            let is_allowed = (0..3)
                .all(|at| chosen().filter(|it| it.allowance == Some(at)).count() <= self.allowances[at]);
            let excess = |at: usize| {
                let freed: u64 = chosen().map(|it| it.load[at]).sum();
                Some(if self.short[at] == 0 {
                    0.0
                } else {
                    freed.checked_sub(self.short[at])? as f64 / self.short[at] as f64
                })
            };
            is_allowed.then_some((picks.len(), excess(0)? + excess(1)?))
        }

        fn chosen(&self) -> Option<Vec<usize>> {
            choose(self.short, &self.candidates, &self.allowances)
        }
    }

    #[test]
    fn it_agrees_with_brute_force_when_short_of_cpu_memory_or_both() {
        let mut solved = 0;
        for seed in 0..900 {
            let case = Case::random(seed, 0..11);
            let all = 0..case.candidates.len();
            let sets = (0..1_u32 << all.end)
                .map(|set| all.clone().filter(|it| set >> it & 1 == 1).collect::<Vec<_>>());
            let best = sets.filter_map(|set| case.score(&set)).min_by(|a, b| a.partial_cmp(b).unwrap());
            match (case.chosen().map(|picks| case.score(&picks).unwrap()), best) {
                (Some(ours), Some(best)) => {
                    assert!(ours.0 == best.0 && ours.1 - best.1 < 1e-9, "seed {seed}")
                }
                (ours, best) => assert_eq!(ours, best, "seed {seed}"),
            }
            solved += usize::from(best.is_some_and(|(count, _)| count > 1));
        }
        assert!(solved > 200, "{solved}");
    }

    #[test]
    fn above_the_limit_it_frees_enough_with_none_to_spare() {
        for seed in 0..300 {
            let case = Case::random(seed, 40..200);
            let picks = case.chosen().unwrap();
            assert!(case.score(&picks).is_some(), "seed {seed}");
            assert!(
                (0..picks.len()).all(|at| case.score(&[&picks[..at], &picks[at + 1..]].concat()).is_none()),
                "seed {seed}"
            );
        }
        assert_eq!(choose([26, 0], &[Candidate { load: [1, 9], allowance: None }; 25], &[]), None);
    }
}
