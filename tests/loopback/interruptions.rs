//! Whatever dies or hangs, at whichever step of a switchover: one master, and no acknowledged write lost.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use rolecall_sandbox::{GroupOptions, Writer};

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{until, wait_for_writes};

const STEPS: [&str; 7] = ["check", "prepare", "hold", "fence", "promote", "move", "release"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    DriverDies,
    DriverHangs,
    ProxyDies,
    TargetDies,
    MasterDies,
}

/// Each step has a group of its own, and they run at once, since most of the time is Sentinel's wait.
fn at_each_step(fault: Fault, sentinels: usize, steps: &[&str]) {
    std::thread::scope(|scope| {
        for step in steps {
            let thread =
                std::thread::Builder::new().name(format!("{fault:?} after {step}, {sentinels} Sentinels"));
            thread.spawn_scoped(scope, move || interrupt(fault, sentinels, step)).unwrap();
        }
    });
}

fn interrupt(fault: Fault, sentinels: usize, at: &str) {
    let options = GroupOptions { down_after: Duration::from_secs(3), ..with_sentinels(sentinels) };
    let mut stage = Stage::start(&options, 2);
    let writer = stage.proxies[0].writer(None);
    let mut has_struck = false;
    let drive = AssertUnwindSafe(|| {
        stage.drive(|stage, step| {
            if step == at && !std::mem::replace(&mut has_struck, true) {
                strike(fault, stage, &writer, step);
            }
        })
    });
    let driven = catch_unwind(drive).ok();
    assert!(has_struck && driven.is_none() == (fault == Fault::DriverDies), "{driven:?}");

    if fault == Fault::TargetDies {
        assert!(driven.as_ref().is_some_and(Result::is_err), "{driven:?}");
    }
    let master = stage.master();
    wait_for_writes(&writer);
    let ledger = writer.finish();
    let mut client = stage.group.nodes[master].client().unwrap();
    client.run(&["SET", "unfenced", "yes"]).unwrap();
    let audit = ledger.audit(&mut client).unwrap();
    assert_eq!(audit.doubled, 0);
    let master_died = match fault {
        Fault::MasterDies => ["check", "prepare", "hold"].contains(&at),
        Fault::TargetDies => at == "release",
        _ => false,
    };
    assert!(master_died || audit.lost.is_empty(), "{audit:?}");
    if matches!(fault, Fault::DriverDies | Fault::DriverHangs | Fault::ProxyDies) {
        assert_eq!(ledger.failed(), 0, "{driven:?}");
    }
}

fn strike(fault: Fault, stage: &mut Stage, writer: &Writer, step: &str) {
    match fault {
        // Unwinding closes its connections and runs none of its later steps, as SIGKILL would.
        Fault::DriverDies => resume_unwind(Box::new(())),
        Fault::DriverHangs if step == "check" => wait_for_writes(writer),
        Fault::DriverHangs => until("the proxies to give the driver up", || {
            !stage.group.nodes[0]
                .run(&["CLIENT", "LIST"])
                .is_ok_and(|all| all.contains("name=rolecall-switchover"))
        }),
        Fault::ProxyDies => stage.proxies[1].process.kill(),
        Fault::TargetDies => stage.group.nodes[1].process.kill(),
        Fault::MasterDies => stage.group.nodes[0].process.kill(),
    }
}

#[test]
fn the_driver_dies() {
    [0, 3].into_iter().for_each(|sentinels| at_each_step(Fault::DriverDies, sentinels, &STEPS));
}

#[test]
fn the_driver_hangs_and_then_goes_on() {
    at_each_step(Fault::DriverHangs, 3, &STEPS);
}

#[test]
fn a_proxy_dies() {
    at_each_step(Fault::ProxyDies, 3, &STEPS);
}

#[test]
fn the_target_dies() {
    [0, 3].into_iter().for_each(|sentinels| at_each_step(Fault::TargetDies, sentinels, &STEPS));
}

#[test]
fn the_old_master_dies() {
    at_each_step(Fault::MasterDies, 3, &STEPS);
    at_each_step(Fault::MasterDies, 0, &STEPS);
}

#[test]
fn a_target_that_hangs_costs_a_few_short_stalls_and_changes_nothing() {
    let mut stage = Stage::start(&with_sentinels(3), 1);
    let writer = stage.proxies[0].writer(None);
    let driven = stage.drive(|stage, step| {
        if step == "prepare" {
            stage.group.nodes[1].process.freeze().unwrap();
            wait_for_writes(&writer);
        }
    });
    assert!(driven.unwrap_err().to_string().contains("did not catch up"));
    wait_for_writes(&writer);
    stage.group.nodes[1].process.thaw().unwrap();
    assert_eq!((stage.master(), writer.finish().failed()), (0, 0));
}

#[test]
fn a_proxy_promotes_no_target_once_a_person_has_promoted_another() {
    let mut stage = Stage::start(&with_sentinels(0), 1);
    let drive = AssertUnwindSafe(|| {
        stage.drive(|stage, step| {
            if step == "prepare" {
                stage.group.nodes[0].process.freeze().unwrap();
                resume_unwind(Box::new(()));
            }
        })
    });
    assert!(catch_unwind(drive).is_err());
    stage.proxies[0].wait_for_log("sees it through");
    stage.group.nodes[2].run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    stage.group.nodes[0].process.kill();
    stage.proxies[0].wait_for_master(&stage.group.nodes[2]);
    stage.proxies[0].wait_for_probes(40);
    assert_eq!(stage.group.nodes[1].info("role").unwrap(), "slave");
}

#[test]
fn a_proxy_that_hangs_stops_it_and_loses_nothing_when_it_wakes() {
    let stage = Stage::start(&with_sentinels(0), 2);
    let writer = stage.proxies[1].writer(None);
    stage.proxies[1].process.freeze().unwrap();
    assert!(stage.refusal(&stage.flags()).contains("does not answer; try again"));
    stage.switch_to(1);
    stage.proxies[1].process.thaw().unwrap();
    wait_for_writes(&writer);
    let audit = writer.finish().audit(&mut stage.client()).unwrap();
    assert_eq!((audit.lost.len(), audit.doubled), (0, 0));
}
