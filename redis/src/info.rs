//! The one model of a Redis server: what it says about itself in INFO.
//!
//! [`ServerIdentity`] holds what cannot change while a connection lasts, and builds a [`ServerInfo`] from each later
//! INFO. Whatever decides who is master is required, and never guessed. Any other field has its default value
//! unless the caller asked for its section.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use crate::endpoint::Endpoint;
use crate::error::Problem;
use crate::run_id::RunId;
use crate::write_state::WriteState;

/// A master pings its replicas every 10 s, and the link to a dead one reads "up" for a minute.
const MAX_LINK_IDLE: Duration = Duration::from_secs(20);
/// Redis 6.2 reports a link that was never up as down since 1970.
const SINCE_THE_EPOCH: u64 = 1_000_000_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerInfo {
    pub run_id: RunId,
    pub version: String,
    pub role: Role,
    pub loading: bool,
    pub history: History,
    /// This is the point at which its history branched off another.
    pub fork: Option<History>,
    /// This tells a promoted replica from a server that booted as master. Since Redis 7, both have a fork.
    pub was_replica: bool,
    /// A FAILOVER command is under way, and can still be undone.
    pub is_handing_over: bool,
    /// This is a replica's `replica-priority`, and 0 for a master. A managed replica has 0 until its first sync,
    /// and again once it is stopping.
    pub priority: u64,
    /// This is how long a replica has heard nothing from its master. It is `None` if it never has.
    pub quiet_for: Option<Duration>,
    /// This is false after a start from an AOF, since the offset then means nothing.
    pub has_true_offset: bool,
    /// This replica has failed to run a command from its master, so it may lack keys whatever its offset says.
    pub has_replication_errors: bool,
    /// Its agent has found its data incomplete, perhaps before a restart, and has turned `replica-announced` off.
    pub is_marked_incomplete: bool,
    /// This counts the keys of all its databases.
    pub keys: u64,
    pub replicas: Vec<ConnectedReplica>,
    pub usage: Box<ServerUsage>,
}

/// A replica as its master lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectedReplica {
    /// This is the address that the replica announces.
    pub endpoint: Endpoint,
    /// This is false during a full sync.
    pub is_online: bool,
}

/// A server's memory, connections and persistence. None of it bears on who is master.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerUsage {
    /// This is on this machine's clock.
    pub started_at: Option<SystemTime>,
    /// This is the memory that counts against `maxmemory`.
    pub memory: u64,
    pub maxmemory: u64,
    /// This counts every connection that `max_clients` limits.
    pub connections: u64,
    pub max_clients: Option<u64>,
    pub has_aof: bool,
    /// After a sync, and after it is turned on, the AOF on disk is old or missing until its rewrite is done.
    pub is_rewriting_aof: bool,
    pub saves_fail: bool,
    /// The last snapshot has every write up to this Unix time, on the server's clock.
    pub saved_at: Option<u64>,
    /// This is known while the server loads data of a known size.
    pub loaded_percent: Option<u64>,
    /// This counts the replicas that satisfy `min-replicas-to-write`. It is `None` unless that is in force.
    pub good_replicas: Option<u64>,
    /// This is the server's own `min-replicas-to-write`. INFO lacks it, so a caller that needs it fills it in.
    pub min_replicas: Option<u64>,
    /// The proxy's probe fills this in for a master, from shortly after its first answer.
    pub writes: Option<WriteState>,
}

/// A point in a replication stream.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub id: String,
    pub offset: u64,
}

/// A server's place in the replication stream, which the section `replication` alone gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub is_master: bool,
    pub history: History,
    pub fork: Option<History>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Master,
    Replica {
        of: Option<Endpoint>,
        link: MasterLink,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MasterLink {
    Up,
    /// The link was up earlier in this run of the server.
    Lost,
    NeverUp,
}

/// The facts about a server that hold for as long as one connection to it does.
#[derive(Clone, Debug)]
pub struct ServerIdentity {
    run_id: RunId,
    version: String,
    /// This is `None` before Redis 7, which does not count what it replicated.
    has_replicated: Option<bool>,
    started_at: Option<SystemTime>,
}

/// The lines of INFO, split once, since a probe looks up dozens of them ten times a second.
struct InfoFields<'a>(Vec<(&'a str, &'a str)>);

impl<'a> InfoFields<'a> {
    fn new(info: &'a str) -> Self {
        Self(info.lines().filter_map(|line| line.split_once(':')).collect())
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|(key, _)| *key == name).map(|(_, value)| *value)
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.parse().ok()
    }

    /// Returns a value only if it is safe to print.
    fn word(&self, name: &str) -> Option<&'a str> {
        let is_printable =
            |it: &&str| (1..=64).contains(&it.len()) && it.bytes().all(|b| b.is_ascii_graphic());
        self.text(name).filter(is_printable)
    }
}

impl Position {
    pub fn parse(info: &str) -> Option<Self> {
        Self::read(&InfoFields::new(info))
    }

    fn read(fields: &InfoFields) -> Option<Self> {
        let point =
            |id, offset| Some(History { offset: fields.number(offset)?, id: fields.word(id)?.into() });
        // Redis gives the first byte that is new since the fork, or -1 if there is no fork.
        let fork = point("master_replid2", "second_repl_offset");
        Some(Self {
            is_master: fields.text("role")? == "master",
            history: point("master_replid", "master_repl_offset")?,
            fork: fork.map(|fork| History { offset: fork.offset.saturating_sub(1), ..fork }),
        })
    }

    /// A replica takes its master's replication id before it has caught up, so the id alone proves nothing.
    pub fn includes(&self, point: &History) -> bool {
        let mut histories = self.fork.iter().chain([&self.history]);
        histories.any(|history| history.id == point.id && history.offset >= point.offset)
    }
}

impl ServerIdentity {
    /// Reads the sections `server` and `stats`.
    pub fn parse(info: &str) -> Result<Self, Problem> {
        let fields = InfoFields::new(info);
        match fields.text("redis_mode").or_else(|| fields.text("server_mode")) {
            Some("cluster") => return Err(Problem::ClusterMode),
            Some("sentinel") => return Err(Problem::IsSentinel),
            _ => {}
        }
        let version = match fields.word("valkey_version") {
            Some(version) => format!("valkey {version}"),
            None => format!("redis {}", fields.word("redis_version").ok_or(Problem::NotRedis)?),
        };
        let has_replicated = fields.number("total_net_repl_input_bytes").map(|bytes| bytes > 0);
        let run_id = fields.word("run_id").ok_or(Problem::NotRedis)?.into();
        Ok(Self { run_id, version, has_replicated, started_at: None })
    }

    /// Like [`Self::parse`], and works out when the server started.
    pub fn parse_at(info: &str, now: SystemTime) -> Result<Self, Problem> {
        let uptime = number(info, "uptime_in_seconds").map(Duration::from_secs);
        Ok(Self { started_at: uptime.and_then(|uptime| now.checked_sub(uptime)), ..Self::parse(info)? })
    }

    /// Reads a later INFO of the same process. It must include `commandstats` if [`needs_command_stats`] says so.
    pub fn describe(&self, info: &str) -> Option<ServerInfo> {
        let fields = InfoFields::new(info);
        let role = match fields.text("role")? {
            "master" => Role::Master,
            "slave" | "replica" => parse_replica(&fields)?,
            _ => return None,
        };
        let Position { history, fork, .. } = Position::read(&fields)?;
        let quiet_seconds = match role {
            Role::Replica { link: MasterLink::Up, .. } => fields.number("master_last_io_seconds_ago"),
            Role::Replica { link: MasterLink::Lost, .. } => fields.number("master_link_down_since_seconds"),
            _ => None,
        };
        let replicas = records(info, "slave").filter_map(|replica| {
            let endpoint = Endpoint::new(replica.get("ip")?, replica.get("port")?).ok()?;
            Some(ConnectedReplica { endpoint, is_online: replica.get("state") == Some(&"online") })
        });
        Some(ServerInfo {
            run_id: self.run_id.clone(),
            version: self.version.clone(),
            loading: fields.text("loading")? != "0",
            was_replica: role != Role::Master || self.has_replicated.unwrap_or(fork.is_some()),
            is_handing_over: fields.text("master_failover_state").is_some_and(|state| state != "no-failover"),
            priority: fields.number("slave_priority").unwrap_or_default(),
            quiet_for: quiet_seconds.map(Duration::from_secs),
            has_true_offset: fields.number("slave_repl_offset").is_none_or(|offset| offset == history.offset),
            // Before its link is first up, the errors are from replaying its own AOF.
            has_replication_errors: matches!(
                role,
                Role::Replica { link: MasterLink::Up | MasterLink::Lost, .. }
            ) && needs_command_stats(info)
                && !has_failed_module_command(info),
            is_marked_incomplete: fields.number("replica_announced") == Some(0),
            keys: records(info, "db")
                .filter_map(|db| db.get("keys")?.parse().ok())
                .fold(0, u64::saturating_add),
            replicas: replicas.collect(),
            usage: Box::new(ServerUsage::parse(&fields, self.started_at)),
            role,
            history,
            fork,
        })
    }
}

impl ServerUsage {
    /// Whether the data fits that limit. A full cache stays a little above its own limit, so only a lower one counts.
    pub fn fits(&self, maxmemory: u64) -> bool {
        maxmemory == 0 || self.memory <= maxmemory || (1..=maxmemory).contains(&self.maxmemory)
    }

    pub fn lacks_replicas(&self) -> bool {
        self.good_replicas.zip(self.min_replicas).is_some_and(|(good, needed)| good < needed)
    }

    fn parse(fields: &InfoFields<'_>, started_at: Option<SystemTime>) -> Self {
        let count = |name| fields.number(name).unwrap_or_default();
        let failed = |name| fields.text(name) == Some("err");
        let has_aof = count("aof_enabled") != 0;
        Self {
            started_at,
            memory: count("used_memory").saturating_sub(count("mem_not_counted_for_evict")),
            maxmemory: count("maxmemory"),
            connections: count("connected_clients").saturating_add(count("connected_slaves")),
            max_clients: fields.number("maxclients"),
            has_aof,
            is_rewriting_aof: has_aof
                && (count("aof_rewrite_in_progress") > 0
                    || count("aof_rewrite_scheduled") > 0
                    || failed("aof_last_bgrewrite_status")),
            saves_fail: failed("rdb_last_bgsave_status")
                || (has_aof && (failed("aof_last_write_status") || failed("aof_last_bgrewrite_status"))),
            // A snapshot holds the data as it was when the save began.
            saved_at: (fields.number("rdb_last_save_time"))
                .map(|ended| ended.saturating_sub(count("rdb_last_bgsave_time_sec"))),
            loaded_percent: (fields.number("loading_loaded_bytes").zip(fields.number("loading_total_bytes")))
                .and_then(|(loaded, total)| loaded.saturating_mul(100).checked_div(total)),
            good_replicas: fields.number("min_slaves_good_slaves"),
            min_replicas: None,
            writes: None,
        }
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

fn parse_replica(fields: &InfoFields<'_>) -> Option<Role> {
    let link = match (fields.text("master_link_status")?, fields.number("master_link_down_since_seconds")) {
        ("up", _) => MasterLink::Up,
        (_, Some(..SINCE_THE_EPOCH)) => MasterLink::Lost,
        _ => MasterLink::NeverUp,
    };
    Some(Role::Replica {
        of: Endpoint::new(fields.text("master_host")?, fields.text("master_port")?).ok(),
        link,
    })
}

pub fn field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

pub fn number(info: &str, name: &str) -> Option<u64> {
    field(info, name)?.parse().ok()
}

/// Reads the numbered lines with that prefix, such as `db0:keys=1,expires=0`.
pub fn records<'a>(info: &'a str, prefix: &'a str) -> impl Iterator<Item = BTreeMap<&'a str, &'a str>> {
    info.lines().filter_map(move |line| {
        let (number, fields) = line.strip_prefix(prefix)?.split_once(':')?;
        number.parse::<u32>().ok()?;
        Some(fields.split(',').filter_map(|pair| pair.split_once('=')).collect())
    })
}

impl ServerInfo {
    /// Reads the reply to a plain INFO.
    pub fn parse(info: &str) -> Result<Self, Problem> {
        ServerIdentity::parse(info)?.describe(info).ok_or(Problem::NotRedis)
    }

    pub fn claims_master(&self) -> bool {
        self.role == Role::Master
    }

    pub fn is_unpromotable(&self) -> bool {
        !self.claims_master() && self.priority == 0
    }

    pub fn is_told_to_follow(&self, master: SocketAddr) -> bool {
        matches!(&self.role, Role::Replica { of: Some(Endpoint::Address(of)), .. } if *of == master)
    }

    pub fn hears_a_master(&self) -> bool {
        self.link() == Some(MasterLink::Up) && self.quiet_for.is_some_and(|quiet| quiet < MAX_LINK_IDLE)
    }

    /// Whether it has skipped commands of its master, so that its offset claims more than it holds.
    pub fn may_lack_keys(&self) -> bool {
        self.has_replication_errors || self.is_marked_incomplete
    }

    /// Whether it is a master, or a replica that has all of its master's data and is linked to it.
    pub fn is_in_sync(&self) -> bool {
        !self.loading && !self.may_lack_keys() && self.link().is_none_or(|link| link == MasterLink::Up)
    }

    /// Returns every connected replica that announces an IP address, including those in a full sync.
    pub fn replica_addresses(&self) -> Vec<SocketAddr> {
        self.replicas.iter().filter_map(|replica| replica.endpoint.clone().try_into().ok()).collect()
    }

    pub fn online_replicas(&self) -> impl Iterator<Item = &Endpoint> {
        self.replicas.iter().filter(|replica| replica.is_online).map(|replica| &replica.endpoint)
    }

    pub fn link(&self) -> Option<MasterLink> {
        match self.role {
            Role::Master => None,
            Role::Replica { link, .. } => Some(link),
        }
    }

    pub fn follows(&self, master: &Self) -> bool {
        self.link() == Some(MasterLink::Up) && self.history.id == master.history.id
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
            let server =
                ServerIdentity::parse(&format!("{SERVER}{stats}")).unwrap().describe(FORKED).unwrap();
            assert_eq!(server.fork, Some(History { id: "a".into(), offset: 5 }));
            assert_eq!((server.was_replica, server.loading), (promoted, false), "{stats}");
        }
    }

    #[test]
    fn a_link_that_was_never_up_is_not_lost() {
        for (since, link) in
            [("3", MasterLink::Lost), ("-1", MasterLink::NeverUp), ("1798182000", MasterLink::NeverUp)]
        {
            let info = format!(
                "role:slave\r\nmaster_host:::1\r\nmaster_port:6379\r\nmaster_link_status:down\r\nmaster_link_down_since_seconds:{since}\r\n{FORKED}"
            );
            let role = ServerIdentity::parse(SERVER).unwrap().describe(&info).unwrap().role;
            assert_eq!(role, Role::Replica { of: "[::1]:6379".parse().ok(), link });
        }
    }

    #[test]
    fn a_missing_field_is_never_guessed() {
        let identity = ServerIdentity::parse(SERVER).unwrap();
        for needed in ["role:", "master_replid:", "master_repl_offset:", "\nloading:"] {
            assert_eq!(identity.describe(&FORKED.replace(needed, "x:")), None, "{needed}");
        }
        assert_eq!(ServerIdentity::parse("redis_version:7\r\nrun_id:\x1b[2J").err(), Some(Problem::NotRedis));
    }
}
