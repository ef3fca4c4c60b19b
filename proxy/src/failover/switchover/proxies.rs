//! The proxies, as a driver sees them on the board.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{RedisError, RedisResult};
use tokio::time::sleep;

use super::channel;
use super::channel::{ChannelEntry, ChannelMessage, ClientStats, HoldPhase, PhaseRequest, ProxyReply};
use super::finish::{ARRIVE, POLL};
use super::plan::SwitchoverPlan;
use crate::failover::SWITCHOVER_ACL_RULES;

const GATHER: Duration = Duration::from_secs(2);
const GATHER_POLL: Duration = Duration::from_millis(10);
const RENEW_CALL_EVERY: Duration = Duration::from_millis(100);

pub struct ProxyGroup {
    /// The driver's own connection. A proxy that gives up on the driver closes it, so a late
    /// FAILOVER must go through it too.
    pub line: AdminClient,
    id: u64,
    user: String,
    number: u32,
    /// The connections of those that take part.
    client_ids: Vec<String>,
}

/// Who has not yet done what was asked, and what the others report.
#[derive(Default)]
pub struct ReplySummary {
    pub silent: Vec<ChannelEntry>,
    pub connections: u64,
    /// Of those that have answered.
    pub reports: Vec<ClientStats>,
}

impl ProxyGroup {
    /// Takes the board for one switchover. Also says whether a Sentinel is connected to the master.
    pub async fn open(id: u64, mut line: AdminClient) -> Result<(Self, bool), String> {
        let master = line.address;
        let unusable = |fault| explain(master, &fault);
        channel::post(&mut line, &ChannelMessage::Driver { id, call: None }).await.map_err(unusable)?;
        line.is_pinned = true;
        let entries = channel::read_all(&mut line).await.map_err(unusable)?;
        let is_driver = |entry: &&ChannelEntry, ours| matches!(entry.notice, ChannelMessage::Driver { id: it, .. } if (it == id) == ours);
        let user = entries.iter().find(|entry| is_driver(entry, true)).map(|entry| entry.user.clone());
        let user = user
            .ok_or(format!("{master} does not list our connection; give its own address, not a proxy's"))?;
        if let Some(rival) = entries.iter().find(|entry| is_driver(entry, false) && entry.user == user) {
            return Err(format!("another switchover is under way, from {}; wait for it", rival.address));
        }
        let has_sentinel = entries.iter().any(|entry| entry.notice == ChannelMessage::Sentinel);
        Ok((Self { line, id, user, number: 0, client_ids: Vec::new() }, has_sentinel))
    }

    pub fn count(&self) -> usize {
        self.client_ids.len()
    }

    /// With the driver's name gone, the proxies see the rest through by themselves.
    pub fn leave(&mut self) {
        self.line.close();
    }

    /// They are not waited for again.
    pub fn pass_over(&mut self, silent: &[ChannelEntry]) {
        self.client_ids.retain(|id| silent.iter().all(|entry| entry.client_id != *id));
    }

    pub async fn call(&mut self, phase: HoldPhase, plan: &SwitchoverPlan) -> RedisResult<()> {
        self.number += 1;
        let call = PhaseRequest { number: self.number, phase, plan: plan.clone() };
        channel::post(&mut self.line, &ChannelMessage::Driver { id: self.id, call: Some(call.into()) }).await
    }

    /// Wakes every proxy and waits until each is ready. Returns what keeps any from taking part.
    pub async fn gather(&mut self, plan: &SwitchoverPlan) -> RedisResult<Vec<String>> {
        self.call(HoldPhase::Prepare, plan).await?;
        let (deadline, mut woken) = (Instant::now() + GATHER, BTreeMap::<u64, String>::new());
        loop {
            let (mut ready, mut hindrances) = (Vec::new(), Vec::new());
            let mut awaited = woken.clone();
            let asked_at = Instant::now();
            for entry in channel::read_all(&mut self.line).await? {
                let ChannelEntry { client_id, address, user, notice: ChannelMessage::Proxy { id, answer } } =
                    entry
                else {
                    continue;
                };
                match answer {
                    _ if user != self.user => {
                        hindrances.push(format!(
                            "the proxy at {address} logs in as {user:?}; log in as the proxies do"
                        ));
                    }
                    _ if woken.insert(id, address.clone()).is_none() => {
                        channel::close(&mut self.line, &client_id).await?;
                        awaited.insert(id, address);
                        continue;
                    }
                    ProxyReply::Denied => hindrances.push(format!(
                        "the proxy at {address} lacks a right; grant it {SWITCHOVER_ACL_RULES}"
                    )),
                    ProxyReply::TargetUnknown => hindrances
                        .push(format!("the proxy at {address} does not reach the target; list it there")),
                    answer if self.to_last_call(&answer).is_some() => ready.push(client_id),
                    _ => continue,
                }
                awaited.remove(&id);
            }
            if awaited.is_empty() || Instant::now() > deadline {
                self.client_ids = ready;
                hindrances.extend(
                    awaited
                        .values()
                        .map(|address| format!("the proxy at {address} does not answer; try again")),
                );
                return Ok(hindrances);
            }
            // Listing thousands of clients stalls them all, so it must not take most of the master's time.
            sleep(GATHER_POLL.max(asked_at.elapsed())).await;
        }
    }

    /// Waits until every proxy has done all of the last call, or for `limit`. One that has died has no clients to wait for.
    pub async fn wait(&mut self, limit: Duration) -> RedisResult<ReplySummary> {
        let deadline = Instant::now() + limit;
        loop {
            let mut tally = ReplySummary::default();
            let client_ids: Vec<_> = self.client_ids.iter().map(String::as_str).collect();
            for entry in channel::read(&mut self.line, &client_ids).await? {
                let ChannelMessage::Proxy { answer, .. } = &entry.notice else { continue };
                match self.to_last_call(answer) {
                    Some((connections, report)) => {
                        tally.connections += connections;
                        tally.reports.push(report.clone());
                    }
                    None => tally.silent.push(entry),
                }
            }
            if tally.is_done() || Instant::now() > deadline {
                return Ok(tally);
            }
            sleep(POLL).await;
        }
    }

    /// Makes a call, and repeats it for up to `limit` while the proxies get on with it. Unless they finish, it
    /// returns no sooner than [`ARRIVE`] after the last call, which they count on.
    pub async fn call_until_done(
        &mut self,
        phase: HoldPhase,
        plan: &SwitchoverPlan,
        limit: Duration,
    ) -> RedisResult<ReplySummary> {
        let (started, mut left) = (Instant::now(), 0);
        self.call(phase, plan).await?;
        let mut called_at = Instant::now();
        loop {
            let tally = self.wait(RENEW_CALL_EVERY).await?;
            let has_progressed = std::mem::replace(&mut left, tally.connections) != tally.connections;
            if tally.is_done() {
                return Ok(tally);
            } else if has_progressed && left > 0 && started.elapsed() < limit {
                self.call(phase, plan).await?;
                called_at = Instant::now();
            } else if called_at.elapsed() > ARRIVE {
                return Ok(tally);
            }
        }
    }

    /// How many connections the answer still waits for, unless it is to an earlier call.
    fn to_last_call<'a>(&self, answer: &'a ProxyReply) -> Option<(u64, &'a ClientStats)> {
        let ProxyReply::Followed { plan, number, waiting, report } = answer else { return None };
        ((*plan, *number) == (self.id, self.number)).then_some((*waiting, report))
    }
}

impl ReplySummary {
    pub fn is_done(&self) -> bool {
        self.silent.is_empty() && self.connections == 0
    }
}

pub fn explain(node: SocketAddr, fault: &RedisError) -> String {
    match fault {
        RedisError::Denied(_) => format!("on {node}, {fault}; grant it {SWITCHOVER_ACL_RULES}"),
        RedisError::Unknown(_) => format!("cannot use {node}: {fault}; do not rename or disable it"),
        _ => format!("cannot use {node}: {fault}"),
    }
}
