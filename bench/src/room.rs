//! How long the choice of pods to evict takes, at the most candidates that are searched exactly.

use std::time::{Duration, Instant};

use rolecall_controller::plan::preemption::{Candidate, MAX_EXACT, choose};

use crate::figures::Target;

const CASES: u64 = 600;
const LIMIT: Duration = Duration::from_millis(50);

type Loads = fn(&mut fastrand::Rng) -> [u64; 2];

pub fn run() -> Vec<Target> {
    let kinds: [(&str, Loads); 3] = [
        ("Any sizes", |rng| [rng.u64(100..4000), rng.u64(1 << 26..1 << 33)]),
        // These two leave the bounds little to rule out.
        ("Nearly equal", |rng| [rng.u64(1000..1050), rng.u64(1 << 30..(1 << 30) + (1 << 26))]),
        ("More CPU, less memory", |rng| {
            let share = rng.u64(1..1000);
            [share, (1000 - share) << 20]
        }),
    ];
    println!("| Candidates | Median | Slowest |\n|---|---|---|");
    let mut slowest = Duration::ZERO;
    for (name, loads) in kinds {
        let mut times: Vec<_> = (0..CASES).map(|seed| time(seed, loads)).collect();
        times.sort();
        println!("| {name} | {:.2?} | {:.1?} |", times[times.len() / 2], times[times.len() - 1]);
        slowest = slowest.max(times[times.len() - 1]);
    }
    vec![Target {
        met: slowest < LIMIT,
        text: format!("{MAX_EXACT} candidates in under {LIMIT:?}: {slowest:.1?}"),
    }]
}

/// Times a node that is short of CPU, of memory or of both, by 5 to 95% of all that could be freed.
fn time(seed: u64, loads: Loads) -> Duration {
    let mut rng = fastrand::Rng::with_seed(seed);
    let candidates: Vec<_> =
        (0..MAX_EXACT).map(|_| Candidate { load: loads(&mut rng), allowance: None }).collect();
    let percent = rng.u64(5..=95);
    let [cpu, memory] = [0, 1].map(|at| candidates.iter().map(|it| it.load[at]).sum::<u64>() * percent / 100);
    let short = [[cpu, 0], [0, memory], [cpu, memory]][seed as usize % 3];
    let started = Instant::now();
    std::hint::black_box(choose(short, &candidates, &[]));
    started.elapsed()
}
