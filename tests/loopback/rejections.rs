//! A server rejects commands before the probes have noticed why. Its clients must not see that.

use rolecall_sandbox::{Client, Group, GroupOptions, Server, encode};

use crate::support::{Proxy, after, during, flags, major_version, redis, say, until};

const MODES: [&str; 2] = ["", "--share"];

/// A server answers once for each 2 MB that it loads, which here takes about 50 ms.
fn slow_to_load() -> String {
    let debug = if major_version() >= 7 { "enable-debug-command yes" } else { "" };
    format!("rdbcompression no\nkey-load-delay 500\n{debug}\n")
}

fn fill(server: &Server) {
    server.run(&["EVAL", "for i = 1, 400 do redis.call('SET', i, string.rep('x', 20000)) end", "0"]).unwrap();
}

fn pair(node_config: String, more: &str) -> (Group, Proxy) {
    let group =
        Group::start(&GroupOptions { nodes: 2, sentinels: 0, node_config, ..Default::default() }).unwrap();
    let proxy = Proxy::start(&format!("{} {more}", flags("--backend", &group.nodes)));
    proxy.wait_for_status("a reader", |status| status.to_string().contains("\"serves_reads\":true"));
    (group, proxy)
}

fn reader(proxy: &Proxy) -> Client {
    let mut client = Client::connect(proxy.read_address).unwrap();
    assert_eq!(client.info("role").unwrap(), "slave");
    client
}

fn has_rejected(server: &Server, code: &str) -> bool {
    server.run(&["INFO", "errorstats"]).unwrap().contains(&format!("errorstat_{code}:"))
}

/// Checks every reply across a full sync, and returns whether the replica rejected a read meanwhile.
fn read_through_a_full_sync(mode: &str) -> bool {
    let (group, proxy) = pair(slow_to_load(), mode);
    let [master, replica] = [&group.nodes[0], &group.nodes[1]];
    let clients = [1, 1, 7, 300].map(|depth| (reader(&proxy), depth));
    fill(master);
    until("the copy", || replica.run(&["DBSIZE"]).unwrap() == "400");
    let readers = clients.map(|(mut client, depth)| {
        let commands = (1..=depth).flat_map(|n| encode(&["GETRANGE", "1", "1", &n.to_string()]));
        let commands: Vec<_> = commands.collect();
        move || {
            client.write_all(&commands).unwrap();
            (1..=depth).for_each(|n| assert_eq!(client.next_text().unwrap().len(), n));
        }
    });
    during(readers.into(), || {
        let history = master.info("master_replid").unwrap();
        after(master.client().unwrap(), &["DEBUG CHANGE-REPL-ID", "CLIENT KILL TYPE replica"]);
        until("the full sync", || {
            replica.info("master_replid").unwrap() != history && replica.info("loading").unwrap() == "0"
        });
    });
    has_rejected(replica, "LOADING")
}

#[test]
fn readers_see_nothing_of_their_replicas_full_sync() {
    for mode in MODES {
        // A probe can see the load before any reader does. The readers then leave in time, and none is rejected.
        assert!((0..5).any(|_| read_through_a_full_sync(mode)), "the replica never rejected a read");
    }
}

#[test]
fn readers_leave_a_replica_that_refuses_stale_reads() {
    for mode in MODES {
        let (group, proxy) = pair("replica-serve-stale-data no".into(), mode);
        let [master, replica] = [&group.nodes[0], &group.nodes[1]];
        let mut client = after(reader(&proxy), &["SELECT 2", "GET k", "GET k", "GET k"]);
        let cut = ["SELECT 2", "ACL SETUSER default -psync -sync", "CLIENT KILL TYPE replica", "SET k new"];
        after(master.client().unwrap(), &cut);
        until("the link to go", || replica.info("master_link_status").unwrap() == "down");
        client
            .write_all(&[encode(&["GET", "k"]), encode(&["SCAN", "0"]), b"STRLEN k\r\n".into()].concat())
            .unwrap();
        assert_eq!([(); 3].map(|()| client.next_text().unwrap()), ["new", "0 k", "3"]);
        assert!(has_rejected(replica, "MASTERDOWN"));
    }
}

#[test]
fn a_master_that_reloads_its_data_keeps_every_client() {
    for mode in MODES {
        let master = redis(&slow_to_load());
        let proxy = Proxy::before(&master, mode);
        fill(&master);
        let mut subscriber = after(proxy.client(), &["SUBSCRIBE news"]);
        let mut in_transaction = after(proxy.client(), &["MULTI"]);
        let mut blocked = proxy.client();
        blocked.send(&["BLPOP", "queue", "0"]).unwrap();
        until("the blocked client", || master.info("blocked_clients").unwrap() == "1");
        let writers = ["a", "b"].map(|key| {
            let (mut client, mut count) = (proxy.linked_client(), 0);
            move || {
                count += 1;
                assert_eq!(client.run(&["INCR", key]).unwrap(), count.to_string());
            }
        });
        during(writers.into(), || _ = master.run(&["DEBUG", "RELOAD"]).unwrap());
        assert!(has_rejected(&master, "LOADING"));
        after(proxy.client(), &["PUBLISH news hello", "RPUSH queue job"]);
        assert_eq!(subscriber.next_text().unwrap(), "message news hello");
        assert_eq!(blocked.next_text().unwrap(), "queue job");
        assert_eq!(["INCR c", "EXEC"].map(|it| say(&mut in_transaction, it)), ["QUEUED", "1"]);
    }
}

#[test]
fn a_write_that_a_demoted_master_rejects_goes_to_the_new_one_once() {
    let (group, proxy) = pair(String::new(), "");
    let [old, new] = [&group.nodes[0], &group.nodes[1]];
    let mut client = proxy.linked_client();
    // This keeps the probe from noticing first.
    old.run(&["ACL", "SETUSER", "default", "-info"]).unwrap();
    old.follow(&redis("")).unwrap();
    client.write_all(&[encode(&["INCR", "n"]), encode(&["INCRBY", "n", "10"])].concat()).unwrap();
    proxy.wait_for_held(1);
    old.run(&["ACL", "SETUSER", "default", "+info"]).unwrap();
    assert!(has_rejected(old, "READONLY"));
    proxy.wait_for_no_master("");
    new.run(&["REPLICAOF", "NO", "ONE"]).unwrap();
    assert_eq!([(); 2].map(|()| client.next_text().unwrap()), ["1", "11"]);
    assert_eq!(new.run(&["GET", "n"]).unwrap(), "11");
}

#[test]
fn an_error_that_cannot_be_hidden_safely_reaches_the_client() {
    let (_group, proxy) = pair(String::new(), "");
    let mut client = proxy.linked_client();
    let errors = [
        "LOADING Redis is loading the dataset in memory",
        "READONLY You can't write against a read only replica.",
    ];
    for (runs, error) in (1..).zip(errors) {
        let script = "redis.call('INCR', 'n') return {err = ARGV[1]}";
        assert_eq!(client.run(&["EVAL", script, "0", error]).unwrap_err().to_string(), error);
        assert_eq!(say(&mut client, "GET n"), runs.to_string());
    }
    assert_eq!(say(&mut reader(&proxy), "SET k v"), errors[1]);
}
