//! What a Redis server says about itself in INFO.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use crate::endpoint::Endpoint;
use crate::error::Problem;
use crate::run_id::RunId;
use crate::write_state::WriteState;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerInfo {
    pub run_id: RunId,
    pub version: String,
    pub role: Role,
    pub loading: bool,
    pub history: History,
    /// Where its history branched off another.
    pub fork: Option<History>,
    /// Tells a promoted replica from a server that booted as master. Since Redis 7, both have a fork.
    pub was_replica: bool,
    /// A FAILOVER command is under way, and can still be undone.
    pub is_handing_over: bool,
    /// A replica whose priority is 0.
    pub is_unpromotable: bool,
    /// This replica has failed to run a command from its master, so it may lack keys whatever its offset says.
    pub has_replication_errors: bool,
    pub details: Box<Details>,
}

/// What is known of a server only in order to report it. Its times are on this machine's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Details {
    pub started_at: Option<SystemTime>,
    pub has_aof: bool,
    /// This counts the keys of all its databases.
    pub keys: u64,
    /// The last snapshot has every write up to this Unix time, on the server's clock.
    pub saved_at: Option<u64>,
    /// Only a master has it, from shortly after its first probe.
    pub writes: Option<WriteState>,
}

/// A point in a replication stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    pub id: String,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Master,
    Replica { of: Option<Endpoint>, link: Link },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Up,
    /// It was up earlier in this run.
    Lost,
    NeverUp,
}

/// What holds for as long as one connection does.
#[derive(Clone, Debug)]
pub struct Identity {
    run_id: RunId,
    version: String,
    /// `None` before Redis 7, which does not count what it replicated.
    has_replicated: Option<bool>,
    started_at: Option<SystemTime>,
}

/// Redis 6.2 reports a link that was never up as down since 1970.
const SINCE_THE_EPOCH: u64 = 1_000_000_000;

impl Identity {
    /// From the server and stats sections.
    pub fn parse(info: &str) -> Result<Self, Problem> {
        match field(info, "redis_mode").or_else(|| field(info, "server_mode")) {
            Some("cluster") => return Err(Problem::ClusterMode),
            Some("sentinel") => return Err(Problem::IsSentinel),
            _ => {}
        }
        let version = match word(info, "valkey_version") {
            Some(version) => format!("valkey {version}"),
            None => format!("redis {}", word(info, "redis_version").ok_or(Problem::NotRedis)?),
        };
        let has_replicated = number(info, "total_net_repl_input_bytes").map(|bytes| bytes > 0);
        let run_id = word(info, "run_id").ok_or(Problem::NotRedis)?.into();
        Ok(Self { run_id, version, has_replicated, started_at: None })
    }

    /// Like [`Self::parse`], and works out when the server started.
    pub fn parse_at(info: &str, now: SystemTime) -> Result<Self, Problem> {
        let uptime = number(info, "uptime_in_seconds").map(Duration::from_secs);
        Ok(Self { started_at: uptime.and_then(|uptime| now.checked_sub(uptime)), ..Self::parse(info)? })
    }

    /// Adds the replication, persistence, stats and keyspace sections, and commandstats where [`needs_command_stats`].
    pub fn describe(&self, info: &str) -> Option<ServerInfo> {
        let role = match field(info, "role")? {
            "master" => Role::Master,
            "slave" | "replica" => parse_replica(info)?,
            _ => return None,
        };
        let history =
            History { id: word(info, "master_replid")?.into(), offset: number(info, "master_repl_offset")? };
        let fork = word(info, "master_replid2")
            .zip(number(info, "second_repl_offset"))
            .map(|(id, first_new_byte)| History { id: id.into(), offset: first_new_byte.saturating_sub(1) });
        Some(ServerInfo {
            run_id: self.run_id.clone(),
            version: self.version.clone(),
            loading: field(info, "loading")? != "0",
            was_replica: role != Role::Master || self.has_replicated.unwrap_or(fork.is_some()),
            is_handing_over: field(info, "master_failover_state").is_some_and(|state| state != "no-failover"),
            is_unpromotable: number(info, "slave_priority") == Some(0),
            // Before its link is first up, the errors are from replaying its own append-only file.
            has_replication_errors: matches!(role, Role::Replica { link: Link::Up | Link::Lost, .. })
                && needs_command_stats(info)
                && !has_failed_module_command(info),
            details: Box::new(Details {
                started_at: self.started_at,
                has_aof: number(info, "aof_enabled").is_some_and(|it| it != 0),
                keys: records(info, "db")
                    .filter_map(|db| db.get("keys")?.parse().ok())
                    .fold(0, u64::saturating_add),
                // A snapshot holds the data as it was when the save began.
                saved_at: number(info, "rdb_last_save_time").map(|ended| {
                    ended.saturating_sub(number(info, "rdb_last_bgsave_time_sec").unwrap_or_default())
                }),
                writes: None,
            }),
            role,
            history,
            fork,
        })
    }
}

/// Whether a command from the master has given an error, so that the section commandstats must say more.
pub fn needs_command_stats(info: &str) -> bool {
    number(info, "unexpected_error_replies").is_some_and(|count| count > 0)
}

/// Modules replicate some commands that failed on the master too, such as `BF.ADD` to a full filter. The replica
/// then has an error although it has skipped nothing. A command that it does not know has no statistics at all.
fn has_failed_module_command(info: &str) -> bool {
    let mut commands = info.lines().filter_map(|line| line.strip_prefix("cmdstat_")?.split_once(':'));
    commands.any(|(name, counts)| {
        name.contains('.')
            && counts.split(',').any(|it| it.strip_prefix("failed_calls=").is_some_and(|n| n != "0"))
    })
}

fn parse_replica(info: &str) -> Option<Role> {
    let link = match (field(info, "master_link_status")?, number(info, "master_link_down_since_seconds")) {
        ("up", _) => Link::Up,
        (_, Some(..SINCE_THE_EPOCH)) => Link::Lost,
        _ => Link::NeverUp,
    };
    Some(Role::Replica {
        of: Endpoint::new(field(info, "master_host")?, field(info, "master_port")?).ok(),
        link,
    })
}

pub fn field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

pub fn number(info: &str, name: &str) -> Option<u64> {
    field(info, name)?.parse().ok()
}

/// Lines such as `db0:keys=1,expires=0`.
pub fn records<'a>(info: &'a str, prefix: &'a str) -> impl Iterator<Item = BTreeMap<&'a str, &'a str>> {
    info.lines().filter_map(move |line| {
        let (number, fields) = line.strip_prefix(prefix)?.split_once(':')?;
        number.parse::<u32>().ok()?;
        Some(fields.split(',').filter_map(|pair| pair.split_once('=')).collect())
    })
}

/// A value that is safe to print.
fn word<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    field(info, name)
        .filter(|value| (1..=64).contains(&value.len()) && value.bytes().all(|byte| byte.is_ascii_graphic()))
}

impl ServerInfo {
    pub fn link(&self) -> Option<Link> {
        match self.role {
            Role::Master => None,
            Role::Replica { link, .. } => Some(link),
        }
    }

    pub fn follows(&self, master: &Self) -> bool {
        self.link() == Some(Link::Up) && self.history.id == master.history.id
    }

    pub fn forked_from(&self, history: &History) -> bool {
        self.fork.as_ref().is_some_and(|fork| fork.id == history.id)
    }

    /// Whether it was promoted out of that history.
    pub fn descends_from(&self, history: &History) -> bool {
        self.was_replica && self.forked_from(history)
    }

    /// Whether it has every write up to that point.
    pub fn continues(&self, history: &History) -> bool {
        self.history.id == history.id
            || self.fork.as_ref().is_some_and(|fork| fork.id == history.id && fork.offset >= history.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: &str = "# Server\r\nredis_version:7.0.12\r\nredis_mode:standalone\r\nrun_id:abc\r\n";
    const FORKED: &str = "role:master\r\nmaster_replid:b\r\nmaster_replid2:a\r\nmaster_repl_offset:9\r\nsecond_repl_offset:6\r\nasync_loading:1\r\nloading:0\r\n";

    #[test]
    fn a_fork_means_promotion_only_if_the_server_has_replicated() {
        for (stats, promoted) in
            [("total_net_repl_input_bytes:0", false), ("total_net_repl_input_bytes:88", true), ("", true)]
        {
            let node = Identity::parse(&format!("{SERVER}{stats}")).unwrap().describe(FORKED).unwrap();
            assert_eq!(node.fork, Some(History { id: "a".into(), offset: 5 }));
            assert_eq!((node.was_replica, node.loading), (promoted, false), "{stats}");
        }
    }

    #[test]
    fn a_link_that_was_never_up_is_not_lost() {
        for (since, link) in [("3", Link::Lost), ("-1", Link::NeverUp), ("1798182000", Link::NeverUp)] {
            let info = format!(
                "role:slave\r\nmaster_host:::1\r\nmaster_port:6379\r\nmaster_link_status:down\r\nmaster_link_down_since_seconds:{since}\r\n{FORKED}"
            );
            let role = Identity::parse(SERVER).unwrap().describe(&info).unwrap().role;
            assert_eq!(role, Role::Replica { of: "[::1]:6379".parse().ok(), link });
        }
    }

    #[test]
    fn a_missing_field_is_never_guessed() {
        let identity = Identity::parse(SERVER).unwrap();
        for needed in ["role:", "master_replid:", "master_repl_offset:", "\nloading:"] {
            assert_eq!(identity.describe(&FORKED.replace(needed, "x:")), None, "{needed}");
        }
        assert_eq!(Identity::parse("redis_version:7\r\nrun_id:\x1b[2J").err(), Some(Problem::NotRedis));
    }
}
