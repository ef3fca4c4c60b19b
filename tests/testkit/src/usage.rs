//! Measures a process's memory and CPU time, on Linux.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

pub fn resident_bytes(process: u32) -> Result<u64> {
    let rollup = fs::read_to_string(format!("/proc/{process}/smaps_rollup"))?;
    let kibibytes = rollup.lines().find_map(|line| line.strip_prefix("Rss:")?.trim().strip_suffix(" kB"));
    Ok(kibibytes.context("no Rss in smaps_rollup")?.parse::<u64>()? << 10)
}

/// Returns the user and system time of all its threads.
pub fn cpu_time(process: u32) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for task in fs::read_dir(format!("/proc/{process}/task"))? {
        let stats = fs::read_to_string(task?.path().join("schedstat"))?;
        total += Duration::from_nanos(stats.split(' ').next().unwrap_or_default().parse()?);
    }
    Ok(total)
}
