//! Tests users and their permissions on the real server that is on the PATH.

use std::collections::BTreeSet;
use std::time::Duration;

use rolecall_api::digest::sha256;
use rolecall_api::stored::accounts::{Account, Accounts, words};
use rolecall_api::stored::users::{User, Users};
use rolecall_redis::reply::{Reply, items};
use rolecall_sandbox::{Client, Server, ServerOptions, text, wait_for};
use rolecall_servers::snapshot;

use super::TestPod;
use crate::boot::config;
use crate::pod::LocalPod;

/// Any connection may send these.
const OPEN: &str = "auth hello quit reset post host:";
const READER: &str = "client|setname info ping psubscribe punsubscribe role subscribe unsubscribe sentinel|ckquorum \
    sentinel|get-master-addr-by-name sentinel|master sentinel|masters sentinel|myid sentinel|replicas \
    sentinel|sentinels sentinel|slaves";

/// Returns every command and subcommand, each with as many arguments as it needs.
fn every_command(sentinel: bool) -> Vec<(String, Vec<String>)> {
    fn collect(command: &Reply, all: &mut Vec<(String, Vec<String>)>) {
        let (fields, name) = (items(command), text(&items(command)[0]));
        match fields.get(9).map(items).unwrap_or_default() {
            [] => {
                let mut words: Vec<String> = name.split('|').map(Into::into).collect();
                words.resize(
                    text(&fields[1]).trim_start_matches('-').parse::<usize>().unwrap().max(words.len()),
                    "x".into(),
                );
                all.push((name, words));
            }
            subcommands => subcommands.iter().for_each(|it| collect(it, all)),
        }
    }
    let (server, mut all) =
        (Server::start(ServerOptions { sentinel, ..Default::default() }).unwrap(), Vec::new());
    items(&server.client().unwrap().call(&["COMMAND"]).unwrap()).iter().for_each(|it| collect(it, &mut all));
    assert!(all.len() > if sentinel { 10 } else { 200 });
    all
}

/// Sends every command as that user, and gives those that are neither refused nor expected.
fn beyond(
    server: &Server,
    login: [&str; 2],
    commands: &[(String, Vec<String>)],
    expected: &str,
) -> Vec<String> {
    let expected: BTreeSet<_> = words(expected).into_iter().chain(words(OPEN)).collect();
    let mut client = Client::connect(server.address).unwrap();
    client.run(&["AUTH", login[0], login[1]]).unwrap();
    let rest = commands.iter().filter(|(name, _)| !expected.contains(name));
    rest.filter(|(_, words)| !is_refusal(&text(&client.call(words).unwrap())))
        .map(|it| it.0.clone())
        .collect()
}

/// DEBUG and MODULE are refused to everyone, before rights are looked at.
fn is_refusal(reply: &str) -> bool {
    reply.contains("NOPERM") || reply.contains("command not allowed")
}

fn sentinel_of(pod: &LocalPod) -> Server {
    let file = config::sentinel(pod, config::NOBODY, None, "");
    let config = file.lines().filter(|line| line.starts_with("user ")).collect::<Vec<_>>().join("\n");
    Server::start(ServerOptions { sentinel: true, config, ..Default::default() }).unwrap()
}

fn login(users: &Users, user: User) -> [&str; 2] {
    [user.name(), users.password(user)]
}

#[tokio::test]
async fn each_internal_user_of_redis_is_refused_everything_but_its_job() {
    let (fixture, commands) = (TestPod::new(), every_command(false));
    let (server, pod) = fixture.boot(&[], None).await;
    pod.server().grant_rights().await.unwrap();
    let reads = server.run(&["ACL", "CAT", "read"]).unwrap();
    for (user, expected) in [
        (User::Probe, "info command|info command|docs"),
        (User::Replica, "ping psync replconf sync"),
        (
            User::Sentinel,
            "client|kill client|setname config|rewrite exec failover info multi ping replicaof script|kill slaveof",
        ),
        (
            User::Admin,
            "acl|deluser acl|getuser acl|setuser bgsave client|kill client|list client|setname client|unblock config|get \
             config|set config|resetstat exec failover info multi replconf replicaof script|load",
        ),
        (
            User::Exporter,
            &format!(
                "{reads} client|list client|setname config|get eval info latency|histogram latency|latest ping select \
                 slowlog|get slowlog|len command|info commandlog|len"
            ),
        ),
    ] {
        assert_eq!(beyond(&server, login(&pod.users, user), &commands, expected), [""; 0], "{user:?}");
    }
}

#[tokio::test]
async fn only_the_admin_can_change_a_sentinel() {
    let (pod, commands) = (TestPod::new().boot(&[], None).await.1, every_command(true));
    let server = sentinel_of(&pod);
    // Redis 6.2 lists no subcommands.
    let changes =
        ["set", "remove", "reset", "failover", "config", "flushconfig", "monitor", "is-master-down-by-addr"];
    let more = changes.iter().filter(|_| commands.iter().any(|(name, _)| name == "sentinel"));
    let more = more.map(|it| (format!("sentinel|{it}"), vec!["sentinel".into(), it.to_string()]));
    let commands: Vec<_> = more.chain(commands.clone()).collect();
    let admin = format!(
        "{READER} acl|getuser acl|log client|kill publish sentinel|is-master-down-by-addr sentinel|monitor \
         sentinel|remove sentinel|reset sentinel|set"
    );
    for (login, expected) in [
        (["default", ""], READER),
        (login(&pod.users, User::Probe), READER),
        (login(&pod.users, User::SentinelAdmin), &admin),
    ] {
        assert_eq!(beyond(&server, login, &commands, expected), [""; 0], "{}", login[0]);
    }
}

#[tokio::test]
async fn another_instance_at_a_members_address_is_neither_copied_nor_believed_nor_changed() {
    let rigs = [TestPod::new(), TestPod::new()];
    let ((ours, our_pod), (theirs, their_pod)) =
        (rigs[0].boot(&[], None).await, rigs[1].boot(&[], None).await);
    ours.run(&["SET", "k", "ours"]).unwrap();
    assert!(snapshot::ask_server(ours.address, &our_pod.users).await.is_ok());
    assert!(snapshot::ask_server(theirs.address, &our_pod.users).await.is_err());
    assert!(snapshot::follow(theirs.address, ours.address, &our_pod.users).await.is_err());

    // Their clients need no password, but our replicas log in as a user of their own.
    snapshot::follow(ours.address, theirs.address, &our_pod.users).await.unwrap();
    let is_refused = || theirs.run(&["ACL", "LOG"]).unwrap().contains(User::Replica.name()).then_some(());
    wait_for("the refusal", is_refused).unwrap();
    assert_eq!([theirs.info("role").unwrap(), theirs.info("sync_full").unwrap()], ["master", "0"]);
    assert_eq!(ours.run(&["GET", "k"]).unwrap(), "ours");

    let sentinel = sentinel_of(&their_pod);
    assert!(snapshot::ask_sentinel(sentinel.address, "mymaster", &their_pod.users).await.is_ok());
    assert!(snapshot::ask_sentinel(sentinel.address, "mymaster", &our_pod.users).await.is_err());
}

fn accounts(users: &[(&str, &str, &str)], before: &Accounts) -> Accounts {
    let account = |(name, password, rules): &(&str, &str, &str)| {
        let account =
            Account::succeeding(before.named.get(*name), sha256(password), Duration::from_secs(9), 0);
        (name.to_string(), Account { rules: words(rules), ..account })
    };
    Accounts { named: users.iter().map(account).collect(), ..Accounts::default() }
}

#[tokio::test]
async fn users_are_the_same_from_a_start_as_live_and_only_ours_are_removed() {
    const ODD: &str = "a \"b\" 'c' #d $e \\f é\n";
    let first = accounts(
        &[("app", ODD, "~shop:\"*\\ +@all -@admin"), ("gone", "x", "+ping"), ("bad", "x", "+no-such")],
        &Accounts::default(),
    );
    let mut fixture = TestPod::new();
    fixture.users.accounts = first.clone();
    let (server, pod) = fixture.boot(&[], None).await;
    let mut admin = server.client().unwrap();
    let log_in = |name: &str, password: &str| {
        let mut client = Client::connect(server.address)?;
        client.run(&["AUTH", name, password]).map(|_| client)
    };
    let at_start = admin.run(&["ACL", "GETUSER", "app"]).unwrap();
    assert!(at_start.contains("shop:\"*\\") && log_in("bad", "x").is_err());
    assert_eq!(pod.server().admit(&first).await.unwrap().unwrap().0, "bad");
    assert_eq!(admin.run(&["ACL", "GETUSER", "app"]).unwrap(), at_start);
    assert!(pod.server().try_rules(&words("+no-such")).await.unwrap().is_some());
    assert_eq!(pod.server().try_rules(&words("~* +get")).await.unwrap(), None);

    admin.run(&["ACL", "SETUSER", "by-hand", "on", ">x"]).unwrap();
    let mut app = log_in("app", ODD).unwrap();
    assert!(app.run(&["GET", "k"]).is_err() && app.run(&["SUBSCRIBE", "news"]).is_err());
    let second = Accounts { is_default_off: true, ..accounts(&[("app", "new", "~* +get")], &first) };
    assert_eq!(pod.server().admit(&second).await.unwrap(), None);
    assert!(app.run(&["GET", "k"]).is_ok() && app.run(&["SET", "k", "v"]).is_err());
    let logins =
        [("app", ODD), ("app", "new"), ("by-hand", "x"), ("app", ODD.trim()), ("gone", "x"), ("default", "")];
    assert_eq!(
        logins.map(|(name, password)| log_in(name, password).is_ok()),
        [true, true, true, false, false, false]
    );
    assert!(Client::connect(server.address).unwrap().run(&["GET", "k"]).is_err());
}

#[tokio::test]
async fn a_new_pod_starts_with_the_rights_that_were_added_later_and_an_old_one_is_given_them() {
    let fixture = TestPod::new();
    let (server, pod) = fixture.boot(&[], None).await;
    let may = |user, command: &str| {
        let (mut client, [name, password]) =
            (Client::connect(server.address).unwrap(), login(&pod.users, user));
        client.run(&["AUTH", name, password]).unwrap();
        // A right to SYNC shows in the rules, since the command itself would begin a transfer.
        match command {
            "SYNC" => server.run(&["ACL", "GETUSER", name]).unwrap().contains("+sync"),
            _ => !is_refusal(&text(&client.call(&words(command)).unwrap())),
        }
    };
    let needs = [
        (User::Replica, "SYNC"),
        (User::Sentinel, "FAILOVER ABORT"),
        (User::Exporter, "COMMAND INFO get"),
        (User::Probe, "COMMAND DOCS get"),
    ];
    assert_eq!(needs.map(|(user, command)| may(user, command)), [true; 4]);
    for (user, command) in needs {
        server.run(&["ACL", "SETUSER", user.name(), &format!("-{}", words(command)[0])]).unwrap();
    }
    assert_eq!(needs.map(|(user, command)| may(user, command)), [false; 4]);
    pod.server().grant_rights().await.unwrap();
    assert_eq!(needs.map(|(user, command)| may(user, command)), [true; 4]);
    assert!(may(User::Exporter, "COMMANDLOG LEN slow"));
}
