//! Runs the real decisions against a model of Redis, Sentinel and Kubernetes, under seeded faults.
//!
//! `docs/contributing/simulation.md` says what is real, and what is checked. `SEED=7` replays one seed with its
//! trace, and `SEEDS=50000` runs more.

#![cfg(test)]

mod api;
mod checks;
mod faults;
mod held_replies;
mod leader;
mod pods;
mod proxy;
mod redis;
mod sentinel;
mod switchover;
mod tally;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use checks::Breach;
use rolecall_redis::durability::Durability;
use tally::Tally;
use world::World;

const SEEDS: u64 = 2000;

#[derive(Default)]
struct Outcome {
    failures: Vec<(u64, Breach)>,
    tally: Tally,
}

#[test]
fn every_seed_is_safe_at_each_step_and_then_converges_and_falls_silent() {
    check_seeds(Durability::Async, "every_seed");
}

#[test]
fn held_replies_lose_no_acknowledged_write_to_planned_work_or_a_single_fault() {
    check_seeds(Durability::Preferred, "held_replies");
}

fn check_seeds(durability: Durability, test: &str) {
    if let Some(seed) = setting("SEED") {
        let mut world = World::new(seed, durability).traced();
        let outcome = run(&mut world);
        println!("{}\n{:?}", world.trace().join("\n"), world.scenario);
        return assert_eq!(outcome, Ok(()));
    }
    let seeds = setting("SEEDS").unwrap_or(SEEDS);
    let Outcome { mut failures, tally } = run_all(seeds, durability);
    println!("{tally:?}");
    failures.sort_by_key(|(seed, _)| *seed);
    let replay = |(seed, breach)| format!("{breach:?}: SEED={seed} cargo test --workspace --lib {test}\n");
    assert!(failures.is_empty(), "\n{}", failures.into_iter().map(replay).collect::<String>());
    if seeds >= SEEDS {
        assert_eq!(tally.out_of_bounds(seeds, durability), [], "these have become too rare, or too common");
    }
}

#[test]
fn a_seed_replays_step_for_step() {
    for (seed, durability) in
        (0..10).flat_map(|seed| [(seed, Durability::Async), (seed, Durability::Preferred)])
    {
        let [first, second] = [(); 2].map(|()| {
            let mut world = World::new(seed, durability).traced();
            (run(&mut world), world.trace().to_vec())
        });
        assert!(first == second && first.1.len() > 10, "seed {seed}");
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

fn run(world: &mut World) -> Result<(), Breach> {
    catch_unwind(AssertUnwindSafe(|| world.run())).unwrap_or(Err(Breach::Panicked))
}

/// Runs the seeds on every core, until one fails.
fn run_all(seeds: u64, durability: Durability) -> Outcome {
    let (next, outcome) = (AtomicU64::new(0), Mutex::new(Outcome::default()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| *seed < seeds) {
            let mut world = World::new(seed, durability);
            let (breach, mut outcome) = (run(&mut world).err(), outcome.lock().unwrap());
            outcome.tally.add(&world.tally);
            outcome.failures.extend(breach.map(|breach| (seed, breach)));
            if !outcome.failures.is_empty() {
                return;
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    outcome.into_inner().unwrap()
}
