//! `rolecall demo` shows a failover and leaves nothing behind.

use std::fs;

use rolecall_sandbox::{Client, Process, wait_for};
use tempfile::TempDir;

use crate::support::{rolecall, until};

/// The demo, its folder for temporary files, and ours for its output.
fn start(arguments: &[&str]) -> (Process, TempDir, TempDir) {
    let (scratch, logs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut command = rolecall();
    command.arg("demo").args(arguments).env("TMPDIR", scratch.path());
    (Process::start(&mut command, &logs.path().join("log")).unwrap(), scratch, logs)
}

fn servers_in(scratch: &TempDir) -> usize {
    let folders = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read_link(entry.path().join("cwd")).ok());
    folders.filter(|folder| folder.starts_with(scratch.path())).count()
}

fn expect_clean_exit(demo: &mut Process, scratch: &TempDir) {
    assert!(wait_for("the demo to exit", || demo.exit_status()).unwrap().success(), "{}", demo.log());
    assert_eq!((servers_in(scratch), fs::read_dir(scratch.path()).unwrap().count()), (0, 0));
}

#[test]
fn once_it_reports_that_only_async_lost_writes_and_exits() {
    let (mut demo, scratch, _logs) = start(&["--once"]);
    expect_clean_exit(&mut demo, &scratch);
    let output = demo.log();
    let figures = |name| -> [u32; 2] {
        let mut words =
            output.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap().split_whitespace();
        [(); 2].map(|()| words.next().unwrap().parse().unwrap())
    };
    let ([acknowledged, _], [failed, _], [lost, lost_by_async]) =
        (figures("acknowledged"), figures("failed"), figures("lost"));
    // Each of the two failovers may fail two writes.
    assert!(acknowledged > 20 && failed <= 4 && lost == 0 && lost_by_async > 0, "{output}");
    assert_eq!(figures("doubled"), [0, 0]);
}

#[test]
fn otherwise_it_stays_up_for_clients_until_interrupted() {
    let (mut demo, scratch, _logs) = start(&[]);
    let port = wait_for("the hint", || {
        demo.log().split_once("redis-cli -p ")?.1.split_once(' ')?.0.parse::<u16>().ok()
    })
    .unwrap();
    assert_eq!(
        Client::connect(([127, 0, 0, 1], port).into()).unwrap().run(&["SET", "k", "v"]).unwrap(),
        "OK"
    );
    assert!(servers_in(&scratch) >= 6);
    demo.interrupt().unwrap();
    expect_clean_exit(&mut demo, &scratch);
}

#[test]
fn its_servers_end_even_if_it_is_killed() {
    let (mut demo, scratch, _logs) = start(&[]);
    until("the servers", || demo.log().contains("The proxy listens"));
    demo.kill();
    until("the servers to end", || servers_in(&scratch) == 0);
}
