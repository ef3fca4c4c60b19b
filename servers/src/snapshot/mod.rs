//! What one look at every member of an instance showed. A member that fails is an observation.

mod query;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

pub use query::{ask_node, ask_sentinel, ask_tls, command, follow};
use rolecall_api::names::Component;
use rolecall_redis::client::{Reply, field, has_flag, items, text};
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::Problem;
use rolecall_redis::info;
use rolecall_redis::info::{Identity, Link, Role, ServerInfo, records};
use rolecall_redis::run_id::RunId;

/// A master pings its replicas every 10 s, and a dead one's link reads "up" for a minute.
const LONGEST_QUIET_LINK: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct TopologySnapshot {
    /// By ordinal.
    pub nodes: Vec<Seen<Node>>,
    pub sentinels: Vec<Seen<Sentinel>>,
}

pub type Seen<T> = Result<T, Absence>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Absence {
    Refused,
    Silent,
    Unusable(String),
}

#[derive(Clone, Debug)]
pub struct Node {
    pub info: ServerInfo,
    pub keys: u64,
    /// Of a replica: 0 until its first sync, and again once it is stopping.
    pub priority: u64,
    /// How long a replica has heard nothing from its master; `None` if it never has.
    pub quiet_for: Option<Duration>,
    /// False after a start from an append-only file, whose offset means nothing.
    pub has_true_offset: bool,
    /// Its pod has found its data incomplete, perhaps before a restart. See `pod::repair`.
    pub is_marked_incomplete: bool,
    /// Those that are connected to it.
    pub replicas: Vec<SocketAddr>,
    pub usage: Usage,
}

#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// What counts against `maxmemory`.
    pub memory: u64,
    pub maxmemory: u64,
    pub writes_log: bool,
    /// After a sync, and after it is turned on, the log on disk is old or missing until that is done.
    pub rewrites_log: bool,
    pub saves_fail: bool,
    /// These are the replicas that count for `min-replicas-to-write`. It is `None` unless that is in force.
    pub good_replicas: Option<u64>,
    /// This is the server's own `min-replicas-to-write`, which a person may have set by hand.
    pub min_replicas: Option<u64>,
    /// While it loads data of a known size.
    pub loaded_percent: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Sentinel {
    pub watch: Option<Watch>,
    /// Masters that it monitors under other names.
    pub other_names: Vec<String>,
}

/// What a Sentinel knows of our master.
#[derive(Clone, Debug)]
pub struct Watch {
    pub master: SocketAddr,
    /// Of the process that it last heard from there.
    pub run_id: Option<RunId>,
    pub epoch: u64,
    pub down_for: Option<Duration>,
    pub failing_over: bool,
    /// Every number that it reports, its settings among them.
    pub numbers: BTreeMap<String, u64>,
    pub replicas: Vec<Member>,
    pub peers: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub address: SocketAddr,
    pub down: bool,
    pub promotable: bool,
}

impl TopologySnapshot {
    pub fn answering(&self) -> impl Iterator<Item = (usize, &Node)> + Clone {
        self.nodes.iter().enumerate().filter_map(|(ordinal, node)| Some((ordinal, node.as_ref().ok()?)))
    }

    pub fn node(&self, ordinal: usize) -> Option<&Node> {
        self.nodes.get(ordinal)?.as_ref().ok()
    }

    pub fn answers(&self, component: Component, ordinal: usize) -> bool {
        match component {
            Component::Redis => self.node(ordinal).is_some(),
            Component::Sentinel => matches!(self.sentinels.get(ordinal), Some(Ok(_))),
        }
    }

    pub fn watches(&self) -> impl Iterator<Item = (usize, &Watch)> + Clone {
        let sentinels = self.sentinels.iter().enumerate();
        sentinels.filter_map(|(ordinal, sentinel)| Some((ordinal, sentinel.as_ref().ok()?.watch.as_ref()?)))
    }

    /// The address that a majority of all the Sentinels names.
    pub fn named(&self) -> Option<SocketAddr> {
        let votes = |address| self.watches().filter(|(_, watch)| watch.master == address).count();
        self.watches()
            .map(|(_, watch)| watch.master)
            .find(|address| 2 * votes(*address) > self.sentinels.len())
    }
}

impl Node {
    pub fn claims_master(&self) -> bool {
        self.info.role == Role::Master
    }

    pub fn is_told_to_follow(&self, master: SocketAddr) -> bool {
        matches!(&self.info.role, Role::Replica { of: Some(Endpoint::Address(of)), .. } if *of == master)
    }

    pub fn hears_a_master(&self) -> bool {
        self.info.link() == Some(Link::Up) && self.quiet_for.is_some_and(|quiet| quiet < LONGEST_QUIET_LINK)
    }

    /// Whether it has skipped commands of its master, so that its offset claims more than it holds.
    pub fn may_lack_keys(&self) -> bool {
        self.info.has_replication_errors || self.is_marked_incomplete
    }

    /// A master, or a replica that has all of its master's data and is linked to it.
    pub fn is_in_sync(&self) -> bool {
        !self.info.loading && !self.may_lack_keys() && self.info.link().is_none_or(|link| link == Link::Up)
    }

    pub fn parse(text: &str) -> Result<Self, Problem> {
        let info = Identity::parse(text)?.describe(text).ok_or(Problem::NotRedis)?;
        let seconds = |name| info::number(text, name).map(Duration::from_secs);
        Ok(Self {
            keys: records(text, "db").filter_map(|db| db.get("keys")?.parse::<u64>().ok()).sum(),
            priority: info::number(text, "slave_priority").unwrap_or_default(),
            quiet_for: match info.link() {
                Some(Link::Up) => seconds("master_last_io_seconds_ago"),
                Some(Link::Lost) => seconds("master_link_down_since_seconds"),
                Some(Link::NeverUp) | None => None,
            },
            has_true_offset: info::number(text, "slave_repl_offset")
                .is_none_or(|offset| offset == info.history.offset),
            is_marked_incomplete: info::number(text, "replica_announced") == Some(0),
            replicas: records(text, "slave")
                .filter_map(|replica| address(replica.get("ip")?, replica.get("port")?))
                .collect(),
            usage: Usage::parse(text),
            info,
        })
    }
}

impl Usage {
    /// A cache that is full stays a little above its own limit, so only a lower one counts.
    pub fn fits(&self, maxmemory: u64) -> bool {
        maxmemory == 0 || self.memory <= maxmemory || (1..=maxmemory).contains(&self.maxmemory)
    }

    pub fn lacks_replicas(&self) -> bool {
        self.good_replicas.zip(self.min_replicas).is_some_and(|(good, needed)| good < needed)
    }

    fn parse(text: &str) -> Self {
        let (number, failed) = (
            |name| info::number(text, name).unwrap_or_default(),
            |name| info::field(text, name) == Some("err"),
        );
        let writes_log = number("aof_enabled") != 0;
        Self {
            memory: number("used_memory").saturating_sub(number("mem_not_counted_for_evict")),
            maxmemory: number("maxmemory"),
            writes_log,
            rewrites_log: writes_log
                && (number("aof_rewrite_in_progress") + number("aof_rewrite_scheduled") > 0
                    || failed("aof_last_bgrewrite_status")),
            loaded_percent: info::number(text, "loading_loaded_bytes")
                .zip(info::number(text, "loading_total_bytes"))
                .and_then(|(loaded, total)| loaded.saturating_mul(100).checked_div(total)),
            good_replicas: info::number(text, "min_slaves_good_slaves"),
            min_replicas: None,
            saves_fail: failed("rdb_last_bgsave_status")
                || (writes_log && (failed("aof_last_write_status") || failed("aof_last_bgrewrite_status"))),
        }
    }
}

impl Watch {
    /// It hears that master, and knows of nothing later than that epoch.
    pub fn rests_on(&self, master: SocketAddr, epoch: u64) -> bool {
        self.master == master && self.epoch <= epoch && self.down_for.is_none() && !self.failing_over
    }

    pub fn sees(&self, peer: SocketAddr) -> bool {
        self.peers.iter().any(|it| it.address == peer && !it.down)
    }

    pub fn could_promote(&self, replica: SocketAddr) -> bool {
        self.replicas.iter().any(|it| it.address == replica && it.promotable)
    }

    fn parse(master: &Reply, named: &Reply, replicas: &Reply, peers: &Reply) -> Option<Self> {
        let [ip, port] = items(named) else { return None };
        let pairs = items(master).chunks_exact(2);
        let numbers: BTreeMap<String, u64> =
            pairs.filter_map(|pair| Some((text(&pair[0])?.into(), text(&pair[1])?.parse().ok()?))).collect();
        let members = |list| items(list).iter().filter_map(Member::parse).collect();
        Some(Self {
            master: address(&text(ip)?, &text(port)?)?,
            run_id: field(master, "runid").filter(|it| !it.is_empty()).map(|it| RunId::from(&*it)),
            epoch: *numbers.get("config-epoch")?,
            down_for: numbers.get("s-down-time").copied().map(Duration::from_millis),
            failing_over: has_flag(master, "failover_in_progress"),
            replicas: members(replicas),
            peers: members(peers),
            numbers,
        })
    }
}

impl Member {
    fn parse(record: &Reply) -> Option<Self> {
        let (down, is) =
            (has_flag(record, "s_down"), |name, value| field(record, name).is_some_and(|it| it == value));
        Some(Self {
            address: address(&field(record, "ip")?, &field(record, "port")?)?,
            down,
            promotable: !down && is("master-link-status", "ok") && !is("slave-priority", "0"),
        })
    }
}

impl std::fmt::Display for Absence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Refused => "it is not listening",
            Self::Silent => "it does not answer",
            Self::Unusable(cause) => cause,
        })
    }
}

impl std::error::Error for Absence {}

fn address(ip: &str, port: &str) -> Option<SocketAddr> {
    Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?))
}
