//! `rolecall switchover`: what it does, and when it refuses.

use std::io::Write;
use std::net::Ipv6Addr;
use std::time::Duration;

use rolecall_sandbox::{Client, GroupOptions, MASTER_NAME, Writer};
use rolecall_testkit::ask_sentinel;

use crate::support::stage::{Stage, with_sentinels};
use crate::support::{flags, read_to_close, successor, until, wait_for_writes};

fn series(options: GroupOptions, count: usize, shares: bool) {
    let options = GroupOptions { password: Some("secret".into()), ..options };
    let stage = Stage::start_with(&options, 2, &format!("--share={shares}"));
    let full_syncs = || [0, 1, 2].map(|node| stage.group.nodes[node].info("sync_full").unwrap());
    let (load, full_syncs_before) = (stage.load(), full_syncs());
    for round in 1..=count {
        until("clients to share", || !shares || stage.proxies[0].metric("rolecall_shared_clients") >= 5.0);
        let report = stage.switch_to(round % 3);
        load.wait_for_progress().unwrap();
        assert_eq!(stage.master(), round % 3);
        assert_eq!(report["warnings"].as_array().unwrap().len(), 0, "{report:#}");
    }
    assert!(!stage.proxies[0].process.log().contains("no master"));
    assert_eq!(full_syncs(), full_syncs_before, "a replica had to copy everything");
    assert!(
        stage.proxies[0].metric("rolecall_connections_moved_total{cause=\"switchover\"}") >= count as f64
    );
}

#[test]
fn a_series_under_mixed_load_with_sentinels_is_noticed_by_no_client() {
    series(with_sentinels(3), 10, false);
}

#[test]
fn a_series_under_mixed_load_without_sentinels_is_noticed_by_no_client() {
    series(with_sentinels(0), 6, false);
}

#[test]
fn a_series_under_mixed_load_on_shared_connections_is_noticed_by_no_client() {
    series(with_sentinels(3), 6, true);
}

#[test]
fn a_series_under_mixed_load_on_ipv6_is_noticed_by_no_client() {
    series(GroupOptions { ip: Some(Ipv6Addr::LOCALHOST.into()), ..with_sentinels(3) }, 3, false);
}

#[test]
fn it_prints_each_step_and_sentinel_can_still_fail_over_afterwards() {
    for sentinels in [1, 3] {
        let options = GroupOptions { down_after: Duration::from_secs(2), ..with_sentinels(sentinels) };
        let mut stage = Stage::start(&options, 1);
        stage.group.nodes[2].run(&["CONFIG", "SET", "replica-priority", "5"]).unwrap();
        let output = String::from_utf8(stage.ask(&stage.flags()).stdout).unwrap();
        let steps: Vec<_> =
            output.lines().filter_map(|line| line.split_once(" ms  ")?.1.split(' ').next()).collect();
        assert!(steps.ends_with(&["hold", "fence", "promote", "move", "release", "tidy"]), "{output}");
        assert!(output.contains(&format!("The master is {}.", stage.group.nodes[2].address)), "{output}");
        assert!(stage.group.nodes[0].config().contains(stage.group.nodes[2].replicaof().trim()));
        assert!(!stage.group.nodes[2].config().contains("replicaof"));

        for sentinel in &stage.group.sentinels {
            let peers = format!("num-other-sentinels {} ", sentinels - 1);
            assert!(sentinel.run(&["SENTINEL", "MASTER", MASTER_NAME]).unwrap().contains(&peers));
            until("Sentinel to know the replicas", || {
                sentinel
                    .run(&["SENTINEL", "REPLICAS", MASTER_NAME])
                    .unwrap()
                    .matches("master-link-status ok")
                    .count()
                    == 2
            });
        }
        stage.group.nodes[2].process.kill();
        successor(&stage.proxies[0], &stage.group, 2);
    }
}

#[test]
fn writers_that_bypass_the_proxies_lose_nothing() {
    let stage = Stage::start(&with_sentinels(3), 0);
    let sentinel = stage.group.sentinels[0].address;
    let connect = move || Client::connect(ask_sentinel(&mut Client::connect(sentinel)?)?);
    let writer = Writer::start("ledger", Duration::ZERO, connect);
    for round in 1..=6 {
        let mut idle = connect().unwrap();
        idle.run(&["PING"]).unwrap();
        wait_for_writes(&writer);
        stage.switch_to(round % 3);
        assert_eq!(read_to_close(&mut idle.stream), "");
    }
    wait_for_writes(&writer);
    let audit = writer.finish().audit(&mut connect().unwrap()).unwrap();
    assert_eq!((audit.lost.len(), audit.doubled), (0, 0), "{audit:?}");
}

#[test]
fn with_no_fit_replica_it_refuses_and_says_why_of_each() {
    let stage = Stage::start(&with_sentinels(0), 1);
    let (nodes, mut client) = (&stage.group.nodes, stage.client());
    nodes[1].run(&["CONFIG", "SET", "replica-priority", "0"]).unwrap();
    // A paused replica stops applying what it is sent, but stays linked.
    nodes[2].run(&["CLIENT", "PAUSE", "600000", "WRITE"]).unwrap();
    client.run(&["SET", "k", "v"]).unwrap();
    let reason = stage.refusal(&stage.flags());
    assert!(reason.contains(&format!("{}: its replica-priority is 0", nodes[1].address)), "{reason}");
    assert!(reason.contains(&format!("{}: it stays", nodes[2].address)), "{reason}");
    for (to, reason) in
        [(nodes[0].address.to_string(), "is the master already"), ("127.0.0.1:1".into(), "none of the nodes")]
    {
        assert!(stage.refusal(&format!("{} --to {to}", stage.flags())).contains(reason));
    }
    assert_eq!(client.run(&["GET", "k"]).unwrap(), "v");
    assert!(!stage.proxies[0].process.log().contains("held clients"));
}

#[test]
fn it_refuses_what_sentinel_would_undo_or_could_not_be_told() {
    let mut stage = Stage::start(&with_sentinels(3), 0);
    assert!(stage.refusal(&flags("--backend", &stage.group.nodes)).contains("give --sentinel"));
    stage.group.sentinels[0].run(&["ACL", "SETUSER", "default", "-publish"]).unwrap();
    assert!(stage.refusal(&stage.flags()).contains("grant it +publish"));
    stage.group.sentinels[0].process.kill();
    stage.switch_to(1);
    stage.switch_to(0);
    stage.group.sentinels[1].process.kill();
    assert!(stage.refusal(&stage.flags()).contains("Sentinels"));
}

#[test]
fn a_proxy_that_cannot_take_part_stops_it_unless_forced() {
    let users = "user probe on >secret +info\nuser limited on >secret +info +client|list +client|kill +replconf +replicaof +failover";
    let options =
        GroupOptions { password: Some("secret".into()), node_config: users.into(), ..with_sentinels(0) };
    let mut stage = Stage::start(&options, 0);
    for (proxy, command, reason) in [
        (stage.flags() + " --username probe", "", "logs in as \"probe\""),
        (stage.flags() + " --username limited", " --username limited", "lacks a right; grant it"),
        (flags("--backend", &stage.group.nodes[..1]), "", "does not reach the target"),
    ] {
        stage.proxies.clear();
        stage.add_proxy(&proxy);
        assert_eq!(stage.group.nodes[0].run(&["ACL", "LOG"]).unwrap(), "");
        stage.client().run(&["SCRIPT", "LOAD", "return 1"]).unwrap();
        let refusal = stage.refusal(&(stage.flags() + command));
        assert!(refusal.contains(reason), "{refusal}");
    }
    assert!(stage.refusal(&(stage.flags() + " --username probe")).contains("may not run CLIENT"));

    stage.proxies.clear();
    stage.add_proxy(&(stage.flags() + " --username probe"));
    let writer = stage.proxies[0].writer(Some("secret"));
    assert!(stage.switch("--force")["warnings"][0].as_str().unwrap().contains("logs in as"));
    wait_for_writes(&writer);
    assert_eq!(writer.finish().audit(&mut stage.client()).unwrap().lost.len(), 0);
}

#[test]
fn the_documented_rights_are_enough() {
    let user = format!(
        "user operator on >secret {} +config|rewrite",
        rolecall_proxy::failover::SWITCHOVER_ACL_RULES
    );
    let options = GroupOptions { password: Some("secret".into()), node_config: user, ..with_sentinels(3) };
    let mut stage = Stage::start(&options, 0);
    stage.add_proxy(&(stage.flags() + " --username operator"));
    let mut client = stage.client();
    let digest = client.run(&["SCRIPT", "LOAD", "return 7"]).unwrap();
    assert_eq!(stage.switch("--username operator")["warnings"].as_array().unwrap().len(), 0);
    assert_eq!(client.run(&["EVALSHA", &digest, "0"]).unwrap(), "7");
    for node in &stage.group.nodes {
        assert_eq!(node.run(&["ACL", "LOG"]).unwrap(), "");
    }
}

#[test]
fn a_client_that_takes_a_drivers_name_holds_nobody() {
    let stage = Stage::start(&with_sentinels(0), 1);
    let nodes = &stage.group.nodes;
    let [from, to] = [0, 1].map(|node| nodes[node].info("run_id").unwrap());
    let mut impostor = stage.client();
    impostor.run(&["AUTH", "load", "load-password"]).unwrap();
    impostor
        .run(&["CLIENT", "SETNAME", &format!("rolecall-switchover-1,1,1,hold,{from},{to},h,a:1,b:1,b:1,0,0")])
        .unwrap();
    nodes[0].run(&["CLIENT", "KILL", "USER", "default"]).unwrap();
    until("the proxy to read the names", || {
        nodes[0].run(&["CLIENT", "LIST"]).unwrap().contains("name=rolecall-proxy")
    });
    stage.proxies[0].wait_for_probes(10);
    assert_eq!(impostor.run(&["PING"]).unwrap(), "PONG");
    assert!(!stage.proxies[0].process.log().contains("held clients"));
    stage.switch("");
}

#[test]
fn a_second_switchover_is_refused_while_one_runs() {
    let mut stage = Stage::start(&with_sentinels(0), 1);
    let driven = stage.drive(|stage, step| {
        if step == "check" {
            assert!(stage.refusal(&stage.flags()).contains("another switchover is under way"));
        }
    });
    assert!(driven.is_ok() && stage.master() == 1, "{driven:?}");
}

#[test]
fn clients_stuck_in_a_transaction_or_a_command_delay_it_only_a_few_times() {
    let stage = Stage::start(&with_sentinels(0), 1);
    let [mut in_multi, mut in_command, mut idle] = [(); 3].map(|()| stage.proxies[0].linked_client());
    in_multi.run(&["MULTI"]).unwrap();
    in_multi.run(&["SET", "stuck", "1"]).unwrap();
    in_command.stream.write_all(b"*3\r\n$3\r\nSET\r\n$5\r\nstuck\r\n$9\r\nhalf").unwrap();

    let report = stage.switch_closing(2, "");
    assert_eq!(report["steps"].as_array().unwrap().iter().filter(|step| step["name"] == "retry").count(), 4);
    assert!(report["warnings"][0].as_str().unwrap().ends_with("not waited for: 2"), "{report:#}");
    assert_eq!([&mut in_multi, &mut in_command].map(|client| read_to_close(&mut client.stream)), ["", ""]);
    assert_eq!(idle.run(&["EXISTS", "stuck"]).unwrap(), "0");
}

#[test]
fn a_slow_transaction_gets_time_to_finish() {
    let mut stage = Stage::start(&with_sentinels(0), 1);
    let mut client = stage.client();
    client.run(&["MULTI"]).unwrap();
    client.run(&["INCR", "n"]).unwrap();
    let mut executed = None;
    let driven = stage.drive(|_, step| {
        if step == "retry" {
            executed.get_or_insert_with(|| client.run(&["EXEC"]).unwrap());
        }
    });
    assert_eq!((driven.unwrap().warnings.len(), executed.unwrap()), (0, "1".into()));
    assert_eq!(client.run(&["INCR", "n"]).unwrap(), "2");
}

#[test]
fn a_master_that_cannot_log_in_to_the_target_keeps_the_role_and_its_clients() {
    let stage = Stage::start(&GroupOptions { password: Some("secret".into()), ..with_sentinels(0) }, 1);
    stage.group.nodes[0].run(&["CONFIG", "SET", "masterauth", "wrong"]).unwrap();
    let (writer, mut blocked) = (stage.proxies[0].writer(Some("secret")), stage.client());
    blocked.send(&["BLPOP", "queue", "0"]).unwrap();
    stage.wait_for_blocked(0, 1);

    let reason = String::from_utf8(stage.ask(&stage.flags()).stderr).unwrap();
    assert!(reason.contains("is master again") && reason.contains("masterauth"), "{reason}");
    assert_eq!(stage.master(), 0);
    stage.client().run(&["RPUSH", "queue", "one"]).unwrap();
    assert_eq!(blocked.next_text().unwrap(), "queue one");
    wait_for_writes(&writer);
    let ledger = writer.finish();
    assert_eq!((ledger.failed(), ledger.audit(&mut stage.client()).unwrap().lost.len()), (0, 0));
}

#[test]
fn min_replicas_to_write_refuses_no_write_after_it() {
    let stage = Stage::start(&GroupOptions { node_config: String::new(), ..with_sentinels(0) }, 1);
    for node in &stage.group.nodes {
        node.run(&["CONFIG", "SET", "min-replicas-to-write", "2"]).unwrap();
    }
    let writer = stage.proxies[0].writer(None);
    for round in 1..=3 {
        stage.switch_to(round % 3);
        wait_for_writes(&writer);
    }
    assert_eq!(writer.finish().first_failure, None);
}
