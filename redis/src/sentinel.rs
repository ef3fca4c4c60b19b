//! What a Sentinel says about the master it monitors.

use std::time::Duration;

use crate::client::{Reply, endpoint, field, has_flag, items, text};
use crate::endpoint::Endpoint;
use crate::run_id::RunId;

/// A ping that has waited this long is not merely on its way.
const OVERDUE_MS: u64 = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SentinelInfo {
    pub id: RunId,
    /// From `get-master-addr-by-name`, which a failover's leader updates before anything else.
    pub names: Endpoint,
    /// The master it has on record, then the replicas.
    pub members: Vec<Member>,
    pub peers: Vec<Endpoint>,
    pub down_after: Duration,
    pub opinion: Opinion,
}

/// Of the master that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opinion {
    Hears,
    /// It is counting towards down-after.
    Misses,
    /// It has begun a failover, or is past down-after and so may begin one on its peers' earlier word.
    Replaces,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub endpoint: Endpoint,
    /// As of the Sentinel's last INFO, which may be ten seconds old.
    pub run_id: Option<RunId>,
    pub promoted: bool,
}

impl SentinelInfo {
    /// From the replies to MYID, GET-MASTER-ADDR-BY-NAME, MASTER, REPLICAS and SENTINELS.
    pub fn parse([id, address, master, replicas, peers]: &[Reply; 5]) -> Option<Self> {
        let [host, port] = items(address) else { return None };
        let members = std::iter::once(master).chain(items(replicas)).filter_map(Member::parse).collect();
        let names = Endpoint::new(&text(host)?, &text(port)?).ok()?;
        Some(Self {
            opinion: Opinion::of(&names, master),
            id: text(id).filter(|id| id.len() <= 64)?.as_ref().into(),
            names,
            members,
            peers: items(peers).iter().filter_map(endpoint).collect(),
            down_after: Duration::from_millis(field(master, "down-after-milliseconds")?.parse().ok()?),
        })
    }

    pub fn named_member(&self) -> Option<&Member> {
        self.members.iter().find(|member| member.endpoint == self.names)
    }
}

impl Opinion {
    fn of(named: &Endpoint, record: &Reply) -> Self {
        let waited = field(record, "last-ping-sent").and_then(|ms| ms.parse().ok());
        match waited {
            // A failover's leader names the new master, and keeps the old one on record until the end.
            _ if endpoint(record).as_ref() != Some(named) => Self::Hears,
            _ if has_flag(record, "failover_in_progress") || has_flag(record, "s_down") => Self::Replaces,
            Some(OVERDUE_MS..) => Self::Misses,
            _ => Self::Hears,
        }
    }
}

impl Member {
    fn parse(record: &Reply) -> Option<Self> {
        Some(Self {
            endpoint: endpoint(record)?,
            run_id: field(record, "runid").filter(|id| !id.is_empty()).map(|id| id.as_ref().into()),
            promoted: has_flag(record, "promoted"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentinel_that_is_past_down_after_may_replace_the_master() {
        for (flags, waited, opinion) in [
            ("master", "0", Opinion::Hears),
            ("master", "900", Opinion::Misses),
            ("s_down,master", "5100", Opinion::Replaces),
            ("master,failover_in_progress", "0", Opinion::Replaces),
        ] {
            let words = ["ip", "10.0.0.1", "port", "6379", "flags", flags, "last-ping-sent", waited];
            let record = Reply::Array(words.map(|word| Reply::BulkString(word.into())).into());
            assert_eq!(Opinion::of(&"10.0.0.1:6379".parse().unwrap(), &record), opinion, "{flags}");
        }
    }
}
