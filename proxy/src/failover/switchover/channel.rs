//! The coordination channel between a driver and the proxies. Each puts its message in the name of its connection
//! to the master, and reads the others' messages with CLIENT LIST.
//!
//! That needs no key, no pub/sub channel and no network between them. It works while writes are paused, and a name
//! disappears when its owner dies. An idle proxy does not poll: the driver wakes it by closing its connection.

use std::fmt;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::reply::text;

use super::plan::SwitchoverPlan;
use crate::relay::DryRunReport;

/// A later release may add fields at the end of a request or a reply.
const PROXY_PREFIX: &str = "rolecall-proxy-1";
const DRIVER_PREFIX: &str = "rolecall-switchover-1";
pub const RENEW_INTERVAL: Duration = Duration::from_secs(1);
/// A connection that has been idle for longer is ignored, since Redis keeps that of a dead machine for minutes.
const DEAD_AFTER_SECONDS: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum HoldPhase {
    Prepare,
    Hold,
    Move,
    Release,
}

/// A driver asks the proxies to enter a phase. The number rises with each request, and replies quote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PhaseRequest {
    pub number: u32,
    pub phase: HoldPhase,
    pub plan: SwitchoverPlan,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProxyReply {
    Idle,
    /// The proxy may not run a command that it needs.
    Denied,
    /// The proxy could not route to the target.
    TargetUnknown,
    /// The proxy has carried out that request, except for `waiting` of its connections.
    InPhase {
        plan: u64,
        number: u32,
        waiting: u64,
        report: ClientStats,
    },
}

/// What a proxy knows of its clients in one switchover.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientStats {
    pub dry_run: DryRunReport,
    pub closed: u64,
    pub longest_wait_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChannelMessage {
    Proxy {
        id: u64,
        answer: ProxyReply,
    },
    /// A driver has no request while it is making its plan.
    Driver {
        id: u64,
        request: Option<Box<PhaseRequest>>,
    },
    Sentinel,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChannelEntry {
    pub client_id: String,
    pub address: String,
    pub user: String,
    pub message: ChannelMessage,
}

pub async fn post(client: &mut AdminClient, message: &ChannelMessage) -> RedisResult<()> {
    let name = message.to_string();
    // HELLO needs no permission, so even a proxy that may only run INFO is known to be there.
    match client.ask(&["HELLO", "2", "SETNAME", &name]).await {
        Err(RedisError::Unknown(_)) => client.ask(&["CLIENT", "SETNAME", &name]).await,
        other => other,
    }
    .map(drop)
}

/// This takes the server a time that grows with the number of its clients.
pub async fn list_clients(client: &mut AdminClient) -> RedisResult<String> {
    Ok(text(&client.ask(&["CLIENT", "LIST", "TYPE", "normal"]).await?).unwrap_or_default().into_owned())
}

/// Returns one value from a line of CLIENT LIST.
pub fn field<'a>(client: &'a str, name: &str) -> Option<&'a str> {
    client.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

pub async fn read_all(client: &mut AdminClient) -> RedisResult<Vec<ChannelEntry>> {
    Ok(parse(&list_clients(client).await?))
}

pub async fn read(client: &mut AdminClient, client_ids: &[&str]) -> RedisResult<Vec<ChannelEntry>> {
    if client_ids.is_empty() {
        return Ok(Vec::new());
    }
    let list = client.ask(&[&["CLIENT", "LIST", "ID"], client_ids].concat()).await?;
    Ok(parse(&text(&list).unwrap_or_default()))
}

/// It is no error if that connection is gone already.
pub async fn close(client: &mut AdminClient, client_id: &str) -> RedisResult<()> {
    client.ask(&["CLIENT", "KILL", "ID", client_id]).await.map(drop)
}

fn parse(list: &str) -> Vec<ChannelEntry> {
    let entry = |client: &str| {
        let field = |name| field(client, name);
        let message = ChannelMessage::parse(field("name")?)?;
        (field("idle")?.parse::<u64>().ok()? <= DEAD_AFTER_SECONDS).then_some(())?;
        Some(ChannelEntry {
            client_id: field("id")?.into(),
            address: field("addr")?.into(),
            user: field("user")?.into(),
            message,
        })
    };
    list.lines().filter_map(entry).collect()
}

impl ChannelMessage {
    fn parse(name: &str) -> Option<Self> {
        if name.starts_with("sentinel-") && name.ends_with("-cmd") {
            return Some(Self::Sentinel);
        }
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let parts: Vec<_> = name.starts_with("rolecall-").then(|| name.split(',').collect())?;
        let [kind, id, rest @ ..] = parts.as_slice() else { return None };
        let id = hex(id)?;
        let proxy = |answer| Some(Self::Proxy { id, answer });
        match (*kind, rest) {
            (PROXY_PREFIX, []) => proxy(ProxyReply::Idle),
            (PROXY_PREFIX, ["denied"]) => proxy(ProxyReply::Denied),
            (PROXY_PREFIX, ["blind"]) => proxy(ProxyReply::TargetUnknown),
            (PROXY_PREFIX, [plan, number, waiting, report @ ..]) => {
                let (number, waiting) = (number.parse().ok()?, waiting.parse().ok()?);
                let report = ClientStats::parse(report).unwrap_or_default();
                proxy(ProxyReply::InPhase { plan: hex(plan)?, number, waiting, report })
            }
            (DRIVER_PREFIX, []) => Some(Self::Driver { id, request: None }),
            (
                DRIVER_PREFIX,
                [number, phase, from, to, history, from_at, to_at, known_as, epoch, lone, more @ ..],
            ) => {
                let plan = SwitchoverPlan {
                    id,
                    from: (*from).into(),
                    to: (*to).into(),
                    history: (*history).into(),
                    from_endpoint: from_at.parse().ok()?,
                    to_endpoint: to_at.parse().ok()?,
                    to_for_sentinels: known_as.parse().ok()?,
                    epoch: epoch.parse().ok().filter(|epoch| *epoch > 0),
                    has_lone_sentinel: *lone == "1",
                    has_room: more.first() != Some(&"full"),
                };
                let request = PhaseRequest { number: number.parse().ok()?, phase: phase.parse().ok()?, plan };
                Some(Self::Driver { id, request: Some(request.into()) })
            }
            _ => None,
        }
    }
}

impl ClientStats {
    fn parse(fields: &[&str]) -> Option<Self> {
        let [closed, longest_wait_ms, unconnected, user, ..] = fields else { return None };
        let user = String::from_utf8(BASE64_STANDARD.decode(user).ok()?).ok()?;
        let refused_user = Some(user).filter(|user| !user.is_empty());
        Some(Self {
            dry_run: DryRunReport { unconnected: unconnected.parse().ok()?, refused_user },
            closed: closed.parse().ok()?,
            longest_wait_ms: longest_wait_ms.parse().ok()?,
        })
    }
}

/// Statistics that are all zero are left out.
impl fmt::Display for ClientStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dry_run: DryRunReport { unconnected, refused_user }, closed, longest_wait_ms } = self;
        let user = BASE64_STANDARD.encode(refused_user.as_deref().unwrap_or_default());
        if *self == Self::default() {
            Ok(())
        } else {
            write!(f, ",{closed},{longest_wait_ms},{unconnected},{user}")
        }
    }
}

impl fmt::Display for ChannelMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxy { id, answer } => {
                write!(f, "{PROXY_PREFIX},{id:x}")?;
                match answer {
                    ProxyReply::Idle => Ok(()),
                    ProxyReply::Denied => write!(f, ",denied"),
                    ProxyReply::TargetUnknown => write!(f, ",blind"),
                    ProxyReply::InPhase { plan, number, waiting, report } => {
                        write!(f, ",{plan:x},{number},{waiting}{report}")
                    }
                }
            }
            Self::Driver { id, request } => {
                write!(f, "{DRIVER_PREFIX},{id:x}")?;
                let Some(PhaseRequest { number, phase, plan }) = request.as_deref() else { return Ok(()) };
                write!(f, ",{number},{phase},{},{},{}", plan.from, plan.to, plan.history)?;
                write!(f, ",{},{},{}", plan.from_endpoint, plan.to_endpoint, plan.to_for_sentinels)?;
                write!(f, ",{},{}", plan.epoch.unwrap_or(0), u8::from(plan.has_lone_sentinel))?;
                f.write_str(if plan.has_room { "" } else { ",full" })
            }
            Self::Sentinel => write!(f, "sentinel--cmd"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(name: &str, idle: u32) -> Vec<ChannelMessage> {
        let client = format!("id=7 addr=[::1]:5 name={name} idle={idle} lib-name=x user=default\n");
        parse(&client).into_iter().map(|entry| entry.message).collect()
    }

    /// Proxies of two releases run side by side during an upgrade.
    #[test]
    fn names_keep_their_format() {
        for name in [
            "rolecall-proxy-1,ab",
            "rolecall-proxy-1,ab,denied",
            "rolecall-proxy-1,ab,blind",
            "rolecall-proxy-1,ab,cd,3,12",
            "rolecall-proxy-1,ab,cd,3,12,1,250,0,",
            "rolecall-proxy-1,ab,cd,3,12,0,0,9000,YXBw",
            "rolecall-switchover-1,cd",
            "rolecall-switchover-1,cd,1,prepare,a,b,h,a:1,b:1,b:1,0,0,full",
            "rolecall-switchover-1,cd,2,hold,run1,run2,history,10.0.0.1:6379,[::2]:6379,redis-2.example:6379,8,1",
            "rolecall-switchover-1,cd,4,release,a,b,h,a:1,b:1,b:1,0,0",
        ] {
            assert_eq!(listed(name, 5)[0].to_string(), name);
        }
    }

    #[test]
    fn other_clients_and_the_dead_are_passed_over() {
        for name in
            ["", "worker", "rolecall-proxy-1", "rolecall-proxy-1,zz", "rolecall-switchover-1,cd,2,hold"]
        {
            assert_eq!(listed(name, 0), [], "{name}");
        }
        assert_eq!(listed("rolecall-proxy-1,ab", 6), []);
    }
}
