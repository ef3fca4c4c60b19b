//! Checks that the parsers of INFO and of Sentinel's replies give only sound results for damaged answers.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::info;
use rolecall_redis::info::{Role, ServerIdentity};
use rolecall_redis::reply::Reply;
use rolecall_redis::sentinel::SentinelView;
use rolecall_testkit::property::{check, damaged, damaged_text};

const SERVERS: [&str; 2] = [
    "# Server\nredis_version:6.2.6\nredis_mode:standalone\nrun_id:5f1c0a\n",
    "# Server\nredis_version:7.2.4\nvalkey_version:9.1.0\nserver_mode:standalone\nrun_id:5f1c0a\n\n\
     # Stats\ntotal_net_repl_input_bytes:88\n",
];
const ROLES: [&str; 3] = [
    "role:master\nconnected_slaves:1\nslave0:ip=127.0.0.2,port=6379,state=online,offset=9,lag=0\n",
    "role:slave\nmaster_host:redis-0.internal\nmaster_port:6379\nmaster_link_status:up\nslave_priority:100\n",
    "role:slave\nmaster_host:::1\nmaster_port:6379\nmaster_link_status:down\nmaster_link_down_since_seconds:3\n",
];
const HISTORY: &str = "master_failover_state:no-failover\nmaster_replid:b7e2\nmaster_replid2:a41d\n\
    master_repl_offset:9\nsecond_repl_offset:6\n\n# Persistence\nloading:0\nasync_loading:0\n";
/// It has a line for each of the five replies. `;` separates the records of a list.
const SENTINEL: &str = "0123abcd\n127.0.0.1 6379\n\
    name mymaster ip 127.0.0.1 port 6379 runid 5f1c0a flags master config-epoch 1 down-after-milliseconds 5000\n\
    ip ::1 port 6380 runid 77aa flags slave,promoted;ip redis-2.internal port 6381 runid  flags s_down,slave\n\
    ip 127.0.0.2 port 26379 runid 99bb flags sentinel;ip 127.0.0.3 port 26379 runid 88cc flags sentinel";
#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "\r\n", "\n", " ", ":", ",", "=", ";", "\0", "\x1b[2J", "é", "[::1]", "promoted", "role:master\r\n", "loading:1\r\n",
    "redis_mode:cluster\r\n", "slave1:\r\n",
];

#[test]
fn info_gives_only_what_it_says_and_what_is_safe_to_print() {
    let whole = (select(&SERVERS), select(&ROLES))
        .prop_map(|(server, role)| [server, role, HISTORY].concat().replace('\n', "\r\n"));
    check(10_000, damaged_text(whole, TOKENS), |text| {
        assert!(info::records(&text, "slave").count() <= text.matches("slave").count());
        let Some(server) = ServerIdentity::parse(&text).ok().and_then(|identity| identity.describe(&text))
        else {
            return;
        };
        let says = |line: &str| text.lines().any(|said| said == line);
        assert!(
            says(&format!("run_id:{}", server.run_id))
                && says(&format!("master_replid:{}", server.history.id))
        );
        assert!(server.loading || says("loading:0"));
        match &server.role {
            Role::Master => assert!(says("role:master")),
            Role::Replica { of, .. } => of.iter().for_each(assert_reads_back),
        }
        let version = server.version.split_once(' ').unwrap().1;
        [&server.run_id.to_string(), version, &server.history.id].into_iter().for_each(assert_printable);
        server.fork.iter().for_each(|fork| assert_printable(&fork.id));
    });
}

#[test]
fn a_sentinels_replies_give_only_well_formed_addresses() {
    assert_eq!(<SentinelView>::parse(&replies(SENTINEL.as_bytes())).unwrap().servers().count(), 3);
    let type_change = option::weighted(0.25, (0..5usize, vec(any::<Index>(), 0..3), any::<Index>()));
    check(5000, (damaged(Just(SENTINEL), TOKENS), type_change), |(text, type_change)| {
        let mut replies = replies(&text);
        if let Some((index, path, choice)) = type_change {
            change_a_type(&mut replies[index], &path, choice);
        }
        let Some(sentinel) = <SentinelView>::parse(&replies) else { return };
        assert!(sentinel.id.to_string().len() <= 64);
        let members = sentinel.servers().chain(&sentinel.peers).map(|member| &member.address);
        members.chain([&sentinel.master]).for_each(assert_reads_back);
    });
}

fn replies(text: &[u8]) -> [Reply; 5] {
    let words = |text: &[u8]| {
        Reply::Array(text.split(|byte| *byte == b' ').map(|word| Reply::BulkString(word.into())).collect())
    };
    let mut lines = text.split(|byte| *byte == b'\n');
    std::array::from_fn(|index| match (index, lines.next()) {
        (_, None) => Reply::Null,
        (0, Some(line)) => Reply::BulkString(line.into()),
        (1 | 2, Some(line)) => words(line),
        (_, Some(line)) => Reply::Array(line.split(|byte| *byte == b';').map(words).collect()),
    })
}

/// Replaces the value that `path` leads to.
fn change_a_type(reply: &mut Reply, path: &[Index], choice: Index) {
    match (reply, path) {
        (Reply::Array(items), [index, rest @ ..]) if !items.is_empty() => {
            change_a_type(index.get_mut(items), rest, choice)
        }
        (reply, _) => {
            let wrapped = Reply::Array(vec![reply.clone()]);
            let others =
                [Reply::Null, Reply::Integer(-1), Reply::Error("ERR".into()), Reply::Array(vec![]), wrapped];
            *reply = choice.get(&others).clone();
        }
    }
}

fn assert_printable(word: &str) {
    assert!((1..=64).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_graphic()), "{word:?}");
}

fn assert_reads_back(endpoint: &Endpoint) {
    assert_eq!(endpoint.to_string().parse().as_ref(), Ok(endpoint));
}
