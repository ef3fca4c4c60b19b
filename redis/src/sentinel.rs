//! The one model of what a Sentinel knows about a master, and the one way to tell it of a new master.
//!
//! Callers ask two different questions about trouble. [`SentinelView::doubts_master`] is for those who are about to
//! change something, and must not race a failover. [`SentinelView::assess_master`] is for routing, which needs to
//! know whether the master that the Sentinel names may yet be replaced.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use itertools::Itertools;

use crate::endpoint::Endpoint;
use crate::error::{Problem, RedisError, RedisResult};
use crate::reply::{Reply, field, items, text};
use crate::run_id::RunId;

pub const HELLO_CHANNEL: &str = "__sentinel__:hello";
/// A ping that has waited this long is not merely on its way.
const PING_OVERDUE_MS: u64 = 200;

/// `A` is the type of an address. In a managed instance it is [`SocketAddr`], since no member goes by a DNS name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SentinelView<A = Endpoint> {
    pub id: RunId,
    /// This is the master that it names to clients. A failover's leader changes it before anything else.
    pub master: A,
    /// This is the master that it has on record, which stays the old one until a failover has ended.
    pub recorded: SentinelEntry<A>,
    pub epoch: u64,
    pub down_after: Duration,
    pub is_ping_overdue: bool,
    /// This is how long it has held the recorded master to be down (`s_down`).
    pub down_for: Option<Duration>,
    pub failing_over: bool,
    /// These are all the numbers that it reports about the master, including its settings.
    pub numbers: BTreeMap<String, u64>,
    pub replicas: Vec<SentinelEntry<A>>,
    /// These are the other Sentinels. It never forgets a dead one by itself.
    pub peers: Vec<SentinelEntry<A>>,
}

/// A Redis server or another Sentinel, as a Sentinel describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SentinelEntry<A = Endpoint> {
    pub address: A,
    /// This comes from the Sentinel's last INFO, which may be ten seconds old.
    pub run_id: Option<RunId>,
    pub down: bool,
    /// Whether this is a replica that is up and linked, and whose priority is not 0.
    pub promotable: bool,
    /// Whether this Sentinel has chosen it in a failover that is still under way.
    pub promoted: bool,
}

/// How the master that a Sentinel names looks to that Sentinel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MasterAssessment {
    Responsive,
    /// The Sentinel is counting towards down-after.
    PingOverdue,
    /// The Sentinel has begun a failover, or is past down-after and so may begin one on its peers' earlier votes.
    MayFailOver,
}

/// Returns the commands whose replies [`SentinelView::from_replies`] reads.
pub fn queries(master_name: &str) -> [Vec<&str>; 5] {
    let about = |subcommand| vec!["SENTINEL", subcommand, master_name];
    [
        vec!["SENTINEL", "MYID"],
        about("GET-MASTER-ADDR-BY-NAME"),
        about("MASTER"),
        about("REPLICAS"),
        about("SENTINELS"),
    ]
}

impl<A: TryFrom<Endpoint>> SentinelView<A> {
    pub fn from_replies(master_name: &str, replies: &[Reply]) -> RedisResult<Self> {
        for (index, reply) in replies.iter().enumerate() {
            match reply {
                Reply::Null if index == 1 => {
                    return Err(Problem::UnknownMasterName(master_name.into()).into());
                }
                Reply::Error(text) => return Err(RedisError::from_reply(text, b"SENTINEL")),
                _ => {}
            }
        }
        Ok(Self::parse(replies).ok_or(Problem::NotSentinel)?)
    }

    /// Like [`Self::from_replies`], without the reason for a failure.
    pub fn parse(replies: &[Reply]) -> Option<Self> {
        let [id, named, master, replicas, peers] = replies else { return None };
        let [host, port] = items(named) else { return None };
        let pairs = items(master).iter().tuples();
        let numbers: BTreeMap<String, u64> = pairs
            .filter_map(|(name, value)| Some((text(name)?.into(), text(value)?.parse().ok()?)))
            .collect();
        let duration = |name| numbers.get(name).copied().map(Duration::from_millis);
        let entries = |list| items(list).iter().filter_map(SentinelEntry::parse).collect();
        Some(Self {
            id: text(id).filter(|id| id.len() <= 64)?.as_ref().into(),
            master: address(&text(host)?, &text(port)?)?,
            recorded: SentinelEntry::parse(master)?,
            epoch: *numbers.get("config-epoch")?,
            down_after: duration("down-after-milliseconds")?,
            is_ping_overdue: numbers.get("last-ping-sent").is_some_and(|ms| *ms >= PING_OVERDUE_MS),
            down_for: has_flag(master, "s_down").then(|| duration("s-down-time").unwrap_or_default()),
            failing_over: has_flag(master, "failover_in_progress"),
            replicas: entries(replicas),
            peers: entries(peers),
            numbers,
        })
    }
}

impl<A: PartialEq> SentinelView<A> {
    /// Whether it holds its recorded master to be down, or is at any stage of a failover.
    pub fn doubts_master(&self) -> bool {
        self.failing_over || self.down_for.is_some()
    }

    pub fn assess_master(&self) -> MasterAssessment {
        match self.recorded.address == self.master {
            true if self.doubts_master() => MasterAssessment::MayFailOver,
            true if self.is_ping_overdue => MasterAssessment::PingOverdue,
            // A failover's leader names the new master while its doubts are still about the old one.
            _ => MasterAssessment::Responsive,
        }
    }

    /// Whether it names that master without any doubt, and knows of nothing later than that epoch.
    pub fn is_settled_on(&self, master: A, epoch: u64) -> bool {
        self.master == master && self.epoch <= epoch && !self.doubts_master()
    }

    /// Whether it has recorded another master than this one, in this epoch or a later one.
    pub fn has_failed_over_past(&self, master: &A, epoch: u64) -> bool {
        self.epoch >= epoch && self.recorded.address != *master
    }

    /// Returns the recorded master, and then the replicas.
    pub fn servers(&self) -> impl Iterator<Item = &SentinelEntry<A>> {
        std::iter::once(&self.recorded).chain(&self.replicas)
    }

    pub fn named_server(&self) -> Option<&SentinelEntry<A>> {
        self.servers().find(|server| server.address == self.master)
    }

    /// Returns a peer in whose name this Sentinel can be sent a hello.
    pub fn known_peer(&self) -> Option<(&A, &RunId)> {
        self.peers.iter().find_map(|peer| Some((&peer.address, peer.run_id.as_ref()?)))
    }

    pub fn sees(&self, peer: A) -> bool {
        self.peers.iter().any(|it| it.address == peer && !it.down)
    }

    pub fn could_promote(&self, replica: A) -> bool {
        self.replicas.iter().any(|it| it.address == replica && it.promotable)
    }
}

impl<A: TryFrom<Endpoint>> SentinelEntry<A> {
    fn parse(record: &Reply) -> Option<Self> {
        let down = has_flag(record, "s_down");
        let is = |name, value| field(record, name).is_some_and(|it| it == value);
        Some(Self {
            address: address(&field(record, "ip")?, &field(record, "port")?)?,
            run_id: field(record, "runid").filter(|id| !id.is_empty()).map(|id| id.as_ref().into()),
            down,
            promotable: !down && is("master-link-status", "ok") && !is("slave-priority", "0"),
            promoted: has_flag(record, "promoted"),
        })
    }
}

fn address<A: TryFrom<Endpoint>>(host: &str, port: &str) -> Option<A> {
    Endpoint::new(host, port).ok()?.try_into().ok()
}

fn has_flag(record: &Reply, flag: &str) -> bool {
    field(record, "flags").is_some_and(|flags| flags.split(',').any(|it| it == flag))
}

/// Tells a Sentinel that `master` has the role as of `epoch`, by the hello that one of its peers would publish.
///
/// No command does this without resetting the epoch, and Sentinel's own failover closes every replica's clients.
#[derive(Clone, Copy, Debug)]
pub struct MasterAnnouncement<'a> {
    pub name: &'a str,
    pub master: &'a Endpoint,
    pub epoch: u64,
}

impl MasterAnnouncement<'_> {
    /// Returns the commands for the Sentinel at `recipient`, to be sent in one write. The hello is in the name of
    /// `sender`, which is one of its peers or, if it has none, itself.
    pub fn commands(&self, recipient: SocketAddr, sender: &Endpoint, sender_id: &RunId) -> Vec<Vec<String>> {
        let Self { name, master, epoch } = *self;
        let [sender_at, master_at] = [sender, master].map(|it| format!("{},{}", it.host(), it.port()));
        let hello = format!("{sender_at},{sender_id},{epoch},{name},{master_at},{epoch}");
        let mut commands = vec![["PUBLISH", HELLO_CHANNEL, &hello]];
        if *sender == Endpoint::Address(recipient) {
            // A lone Sentinel has just taken itself for a peer, and must forget that.
            commands.push(["SENTINEL", "RESET", name]);
        }
        commands.into_iter().map(|words| words.map(String::from).into()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(named: &str, flags: &str, waited: &str) -> SentinelView {
        let array =
            |text: &str| Reply::Array(text.split(' ').map(|it| Reply::BulkString(it.into())).collect());
        let master = format!(
            "ip 10.0.0.1 port 6379 flags {flags} last-ping-sent {waited} config-epoch 1 down-after-milliseconds 5000"
        );
        let replies = [Reply::BulkString("id".into()), array(named), array(&master), array(""), array("")];
        SentinelView::from_replies("mymaster", &replies).unwrap()
    }

    #[test]
    fn a_sentinel_that_is_past_down_after_may_replace_the_master() {
        for (flags, waited, health) in [
            ("master", "0", MasterAssessment::Responsive),
            ("master", "900", MasterAssessment::PingOverdue),
            ("s_down,master", "5100", MasterAssessment::MayFailOver),
            ("master,failover_in_progress", "0", MasterAssessment::MayFailOver),
        ] {
            let view = view("10.0.0.1 6379", flags, waited);
            assert_eq!(view.assess_master(), health, "{flags}");
            assert_eq!(view.doubts_master(), health == MasterAssessment::MayFailOver, "{flags}");
        }
    }

    #[test]
    fn the_doubts_of_a_failovers_leader_are_not_about_the_new_master() {
        let view = view("10.0.0.2 6379", "s_down,master,failover_in_progress", "5100");
        assert!(view.doubts_master());
        assert_eq!(view.assess_master(), MasterAssessment::Responsive);
    }

    #[test]
    fn only_a_sentinel_that_hears_from_itself_is_reset() {
        let (recipient, master) = ("10.0.1.1:26379".parse().unwrap(), "[::1]:6379".parse().unwrap());
        let announcement = MasterAnnouncement { name: "m", master: &master, epoch: 7 };
        let from = |sender: &str| announcement.commands(recipient, &sender.parse().unwrap(), &"id".into());
        assert_eq!(from("10.0.1.2:26379"), [["PUBLISH", HELLO_CHANNEL, "10.0.1.2,26379,id,7,m,::1,6379,7"]]);
        assert_eq!(from("10.0.1.1:26379")[1], ["SENTINEL", "RESET", "m"]);
    }
}
