//! Renders the server's configuration file, which is made afresh at each start of a container.
//!
//! Redis starts as a replica with priority 0, so an empty server can neither overwrite a replica nor be promoted.
//!
//! Each server announces the address of its own Service, and each Sentinel has a fixed id. That keeps DNS, reused pod
//! addresses and stale members out of failovers. Each internal user may run only the commands of its job, and its
//! password differs for each instance, so an instance that is given another's old address stays apart from it. That
//! needs a password on the default user too, since a Sentinel whose login fails goes on as that user.

use std::net::SocketAddr;

use rolecall_api::layout;
use rolecall_api::names::sentinel_id;
use rolecall_api::stored::accounts::Account;
use rolecall_api::stored::membership::Setting;
use rolecall_api::stored::tls::{NOTE_USER, Tls};
use rolecall_api::stored::users::User;
use rolecall_proxy::failover::SWITCHOVER_ACL_RULES;
use rolecall_servers::saved_defaults::SavedDefaults;
use rolecall_servers::{acl, switchover};

use crate::pod::LocalPod;

/// Nothing listens at this address, so a replica of it serves no other replica and loses no data.
pub const NOBODY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);

/// rolecall sends these commands, so where the spec disables one, it only gets a hidden name.
const NEVER_DISABLED: [&str; 2] = ["failover", "bgsave"];

const REDIS_ACL_RULES: [(User, &str); 5] = [
    (User::Probe, "+info +command|info +command|docs"),
    (User::Replica, "+ping +psync +sync +replconf"),
    (
        User::Sentinel,
        "&__sentinel__:hello +ping +info +subscribe +publish +multi +exec +slaveof +replicaof +config|rewrite \
         +client|setname +client|kill +script|kill +failover",
    ),
    (User::Admin, "+config|get +config|set +acl|getuser +acl|setuser +acl|deluser +bgsave"),
    (
        User::Exporter,
        "~* +@read +ping +select +info +eval +config|get +client|setname +client|list +slowlog|get +slowlog|len \
         +latency|latest +latency|histogram +command|info",
    ),
];

/// These rules are enough to find the master and hear of failovers. They allow nothing that changes a Sentinel.
const SENTINEL_READER: &str = "&* -@all +auth +hello +ping +info +role +client|setname +subscribe +psubscribe \
    +unsubscribe +punsubscribe +sentinel|get-master-addr-by-name +sentinel|master +sentinel|masters \
    +sentinel|replicas +sentinel|slaves +sentinel|sentinels +sentinel|ckquorum +sentinel|myid";

/// These rules add what Sentinels send each other, and what recovery and switchovers need.
const SENTINEL_ADMIN: &str = "+publish +client|kill +acl|getuser +acl|log +sentinel|is-master-down-by-addr \
    +sentinel|monitor +sentinel|remove +sentinel|reset +sentinel|set";

/// These directives are set anew at each start. A Sentinel's other lines are its saved state.
const SENTINEL_IDENTITY: [&str; 5] =
    ["myid", "announce-ip", "announce-port", "sentinel-user", "sentinel-pass"];

/// Returns the lines for rolecall's defaults, followed by those for the given settings.
pub fn settings(settings: &[Setting]) -> Vec<String> {
    let defaults = [
        Setting::new("protected-mode", &["no"]),
        Setting::new("tcp-keepalive", &["60"]),
        Setting::new("save", &["900", "1", "300", "10"]),
        Setting::new("repl-diskless-sync-delay", &["1"]),
        // This has an effect only on a server that keeps neither snapshots nor an append-only file.
        Setting::new("rdb-del-sync-files", &["yes"]),
    ];
    defaults.iter().chain(settings).flat_map(lines_of).collect()
}

/// Redis always starts as an unpromotable replica, whatever the settings say.
pub fn redis(pod: &LocalPod, address: SocketAddr, master: SocketAddr, saved: &SavedDefaults) -> String {
    let mut lines = settings(&pod.membership.redis_settings);
    let accounts = &pod.users.accounts;
    lines.extend(match &pod.users.tls {
        Some(tls) => [vec![format!("tls-port {}", pod.local.port())], tls_lines(tls)].concat(),
        None => vec![format!("port {}", pod.local.port())],
    });
    lines.extend([
        format!("dir {}", layout::DATA_FOLDER),
        format!("replicaof {} {}", master.ip(), master.port()),
        "replica-priority 0".into(),
        format!("replica-announce-ip {}", address.ip()),
        format!("replica-announce-port {}", address.port()),
        format!("masteruser {}", User::Replica.name()),
        format!("masterauth {}", quoted(pod.users.password(User::Replica))),
        format!("user default {} ~* &* +@all", accounts.default_words().join(" ")),
        format!("user {} off {}", SavedDefaults::USER, saved.rule()),
    ]);
    if !accounts.named.is_empty() {
        lines.push(format!("user {} off {}", acl::LIST_USER, quoted(&acl::list_rule(accounts.named.keys()))));
    }
    lines.extend(accounts.named.iter().flat_map(|user| lines_of(&user_setting(user))));
    for (user, rights) in REDIS_ACL_RULES {
        let more =
            if user == User::Admin { &format!("{SWITCHOVER_ACL_RULES} {}", acl::RESYNC_RIGHTS) } else { "" };
        lines.push(user_line(pod, user, format!("resetchannels -@all {rights} {more}").trim_end()));
    }
    for (from, to) in &pod.membership.renames {
        let to = if NEVER_DISABLED.contains(&from.as_str()) {
            &switchover::name_of(from, &pod.membership, &pod.users)
        } else {
            to
        };
        lines.push(format!("rename-command {} {}", quoted(from), quoted(to)));
    }
    lines.join("\n") + "\n"
}

/// Sentinel monitors the master that it did in the `earlier` file, or else none.
pub fn sentinel(pod: &LocalPod, address: SocketAddr, tls: Option<&Tls>, earlier: &str) -> String {
    let mut lines = tls.map_or_else(|| vec![format!("port {}", pod.local.port())], tls_lines);
    lines.extend([
        format!("dir {}", layout::CONFIG_FOLDER),
        "protected-mode no".into(),
        format!("user default on nopass {SENTINEL_READER}"),
        user_line(pod, User::Probe, SENTINEL_READER),
        user_line(pod, User::SentinelAdmin, &format!("{SENTINEL_READER} {SENTINEL_ADMIN}")),
        format!("sentinel myid {}", sentinel_id(&pod.name)),
        format!("sentinel announce-ip {}", address.ip()),
        format!("sentinel announce-port {}", address.port()),
        format!("sentinel sentinel-user {}", User::SentinelAdmin.name()),
        format!("sentinel sentinel-pass {}", quoted(pod.users.password(User::SentinelAdmin))),
    ]);
    let is_saved_state = |line: &&str| {
        let directive = line.strip_prefix("sentinel ").and_then(|rest| rest.split(' ').next());
        directive.is_some_and(|directive| !SENTINEL_IDENTITY.contains(&directive))
    };
    lines.extend(earlier.lines().filter(is_saved_state).map(str::to_owned));
    lines.join("\n") + "\n"
}

/// Every TCP port has TLS. The Unix socket has none, but only the pod's containers have its volume.
fn tls_lines(tls: &Tls) -> Vec<String> {
    vec![
        "port 0".into(),
        format!("unixsocket {}", layout::SOCKET),
        "unixsocketperm 777".into(),
        format!("tls-cert-file {}/tls.crt", layout::TLS_FOLDER),
        format!("tls-key-file {}/tls.key", layout::TLS_FOLDER),
        format!("tls-ca-cert-file {}/ca.crt", layout::TLS_FOLDER),
        "tls-replication yes".into(),
        format!("tls-auth-clients {}", if tls.checks_clients { "yes" } else { "no" }),
        format!("user {NOTE_USER} off {}", tls.note()),
    ]
}

pub fn user_setting((name, account): (&String, &Account)) -> Setting {
    Setting { key: "user".into(), words: [vec![name.clone()], account.words()].concat() }
}

fn user_line(pod: &LocalPod, user: User, rights: &str) -> String {
    format!("user {} on {} {rights}", user.name(), pod.users.password_rule(user))
}

/// Returns the lines that have the effect of CONFIG SET, which takes lists that a file must spell out.
fn lines_of(setting: &Setting) -> Vec<String> {
    let line =
        |words: &[&str]| words.iter().fold(setting.key.clone(), |line, word| line + " " + &quoted(word));
    let value = setting.value();
    let parts: Vec<_> = value.split_whitespace().collect();
    match setting.key.as_str() {
        "save" => [line(&[""])].into_iter().chain(parts.chunks(2).map(line)).collect(),
        "client-output-buffer-limit" => parts.chunks(4).map(line).collect(),
        _ => vec![line(&setting.words.iter().map(String::as_str).collect::<Vec<_>>())],
    }
}

fn quoted(word: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if byte != b'"' && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    format!("\"{}\"", word.bytes().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use rolecall_api::names::Component;
    use rolecall_api::stored::membership::Membership;
    use rolecall_api::stored::users::Users;

    use super::*;

    fn pod(membership: Membership) -> LocalPod {
        let (name, users) = ("rfr-cache-1".into(), Users::generate().unwrap());
        LocalPod { name, component: Component::Redis, ordinal: 1, local: NOBODY, membership, users }
    }

    #[test]
    fn the_boot_rules_come_after_the_settings_and_text_stays_text() {
        let redis_settings = vec![
            Setting::new("save", &["60 1", "5", "9"]),
            Setting::new("appendonly", &["yes"]),
            Setting::new("syslog-ident", &["a\"\nport 1"]),
        ];
        let pod = pod(Membership { redis_settings, ..Membership::example(2) });
        let file = redis(&pod, pod.address().unwrap(), NOBODY, &SavedDefaults::default());
        let expected = "save \"\"\nsave \"60\" \"1\"\nsave \"5\" \"9\"\nappendonly \"yes\"\n\
            syslog-ident \"a\\x22\\x0aport 1\"\nport 1\ndir /data\nreplicaof 127.0.0.1 1\n\
            replica-priority 0\nreplica-announce-ip 10.0.0.1\n";
        assert!(file.contains(expected), "{file}");
        assert!(!file.contains(pod.users.password(User::Admin)));
    }

    #[test]
    fn a_sentinel_keeps_its_memory_but_not_its_old_address() {
        let pod = pod(Membership::example(2));
        let first = sentinel(&pod, "10.0.0.8:26379".parse().unwrap(), None, "");
        assert!(!first.contains("sentinel monitor"));
        let memory = "sentinel monitor mymaster 10.0.0.1 6379 2\nsentinel current-epoch 7\n";
        let second = sentinel(&pod, "10.0.0.9:26379".parse().unwrap(), None, &(first.clone() + memory));
        assert_eq!(second, first.replace("10.0.0.8", "10.0.0.9") + memory);
    }
}
