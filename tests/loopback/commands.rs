//! What the commands for a cluster do without one, and the proxy's list of its clients.

use std::process::Command;

use serde_json::Value;

use crate::support::{Proxy, redis, rolecall, say};

#[test]
fn without_a_cluster_each_says_what_to_check() {
    for (arguments, error) in [
        ("status", "give --backend HOST:PORT or --sentinel HOST:PORT, or reach a cluster"),
        ("status cache", "cannot use the kubeconfig"),
        ("pause cache --kubeconfig /no/such/file", "cannot use the kubeconfig"),
        ("adopt cache --dry-run", "cannot use the kubeconfig"),
        ("port-forward cache --port 0", "cannot use the kubeconfig"),
        ("status --clients", "<INSTANCE>"),
        ("switchover -n shop", "need the name of an instance"),
    ] {
        let output = rolecall().args(arguments.split(' ')).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains(error), "{arguments}: {said}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(rolecall status --cli); COMP_CWORD=2
        _rolecall rolecall --cli status; echo "${COMPREPLY[@]}""#;
    let output = Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_rolecall")]).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "--clients\n");
}

#[test]
fn each_client_is_listed_with_the_connection_that_redis_sees() {
    let server = redis("");
    let proxy = Proxy::before(&server, "--share");
    let (sharing_client, mut blocked) = (proxy.sharing_client(&[]), proxy.client());
    let own = say(&mut blocked, "CLIENT INFO");
    blocked.send(&["BLPOP", "nothing", "0"]).unwrap();
    let (list, seen): (Vec<Value>, _) =
        (serde_json::from_str(&proxy.get("/clients").1).unwrap(), server.run(&["CLIENT", "LIST"]).unwrap());
    let shared = seen.lines().find(|line| line.contains("name=rolecall-shared")).unwrap();
    for (client, line, is_shared) in [(&sharing_client, shared, true), (&blocked, &own, false)] {
        let row =
            list.iter().find(|row| row["client"] == client.stream.local_addr().unwrap().to_string()).unwrap();
        assert!(
            line.contains(&format!(" addr={} ", row["seen_as"].as_str().unwrap()))
                && row["shared"] == is_shared,
            "{row} {line}"
        );
    }
    assert_eq!(list.len(), 2);
}
