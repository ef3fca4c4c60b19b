//! Client libraries and job queues, through switchovers and then a crash. With `--nocapture` it prints
//! what each saw.
//!
//! Each program prints `ok` for a step that went as it should, and another line for anything else.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod retries;
mod workers;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rolecall_sandbox::{GroupOptions, Process};
use support::stage::{Stage, with_sentinels};
use support::{successor, until};

const SWITCHOVERS: usize = 12;
const ASKS_SENTINEL: &str = "redis-py, asking Sentinel";
const WORKER: &str = "Celery's worker";
const PROGRAMS: [(&str, &str); 6] = [
    ("redis-py, RESP2", "python counter.py 2"),
    ("redis-py, RESP3", "python counter.py 3"),
    (ASKS_SENTINEL, "python counter.py sentinel"),
    (WORKER, "python -m celery --app jobs --quiet worker --concurrency 1 --loglevel warning"),
    ("Celery's producer", "python jobs.py"),
    ("BullMQ", "node queue.js"),
];

struct Program {
    name: &'static str,
    process: Process,
    lines_seen: usize,
}

impl Program {
    fn successes(&self) -> usize {
        self.process.log().lines().filter(|line| *line == "ok").count()
    }

    /// How often it has printed each other line since this was last called.
    fn errors(&mut self) -> BTreeMap<String, usize> {
        let (log, mut counts) = (self.process.log(), BTreeMap::new());
        for line in log.lines().skip(self.lines_seen).filter(|line| *line != "ok") {
            *counts.entry(line.to_owned()).or_default() += 1;
        }
        self.lines_seen = log.lines().count();
        counts
    }
}

/// Splits the line at spaces. It runs in this folder, and `python` is the one that has our libraries.
fn command(line: &str) -> Command {
    let (root, (program, arguments)) = (Path::new(env!("CARGO_MANIFEST_DIR")), line.split_once(' ').unwrap());
    let mut command = Command::new(if program == "python" {
        root.join(".tools/python/bin/python")
    } else {
        program.into()
    });
    command.args(arguments.split(' ')).current_dir(root.join("tests/clients"));
    command
}

fn wait_for_progress(programs: &[Program]) {
    for program in programs.iter().filter(|program| program.name != WORKER) {
        let wanted = program.successes() + 5;
        until(&format!("{}: {}", program.name, program.process.log().replace("ok\n", "")), || {
            program.successes() >= wanted
        });
    }
}

#[test]
fn they_notice_no_switchover_and_recover_from_a_crash() {
    let mut stage =
        Stage::start(&GroupOptions { down_after: Duration::from_secs(5), ..with_sentinels(3) }, 1);
    let logs = tempfile::tempdir().unwrap();
    let sentinels: Vec<_> = stage.group.sentinels.iter().map(|it| it.address.port().to_string()).collect();
    let proxy = stage.proxies[0].address;
    let mut programs = PROGRAMS.map(|(name, line)| {
        let mut command = command(line);
        command
            .env("LOOPBACK", proxy.ip().to_string())
            .env("PROXY_PORT", proxy.port().to_string())
            .env("PROXY_ADDRESS", proxy.to_string())
            .env("SENTINEL_PORTS", sentinels.join(" "));
        Program {
            name,
            process: Process::start(&mut command, &logs.path().join(name)).unwrap(),
            lines_seen: 0,
        }
    });
    wait_for_progress(&programs);
    programs.iter_mut().for_each(|program| _ = program.errors());

    for round in 1..=SWITCHOVERS {
        stage.switch_to(round % 3);
        wait_for_progress(&programs);
    }
    for program in &mut programs {
        let errors = program.errors();
        println!("{} in {SWITCHOVERS} switchovers: {errors:#?}", program.name);
        assert!(errors.keys().all(|line| program.name == ASKS_SENTINEL && line.starts_with("error")));
    }

    // A pool replaces a closed connection without a word.
    let closed = stage.proxies[0].status()["clients"]["closed"].take();
    assert!(
        closed.as_object().unwrap().iter().all(|(why, count)| why == "client_closed" || count == 0),
        "{closed}"
    );

    let master = stage.master();
    stage.group.nodes[master].process.kill();
    successor(&stage.proxies[0], &stage.group, master);
    wait_for_progress(&programs);
    for program in &mut programs {
        let errors = program.errors();
        println!("{} in a crash: {errors:#?}", program.name);
    }
}
