//! The driver's end of the coordination channel: it wakes the proxies, sends them requests and sums up their
//! replies.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{RedisError, RedisResult};
use tokio::time::sleep;

use super::channel;
use super::channel::{ChannelEntry, ChannelMessage, ClientStats, HoldPhase, PhaseRequest, ProxyReply};
use super::plan::SwitchoverPlan;
use super::steps::MOVE_TIMEOUT;
use crate::failover::{POLL_INTERVAL, SWITCHOVER_ACL_RULES};

const JOIN_TIMEOUT: Duration = Duration::from_secs(2);
const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const REPEAT_INTERVAL: Duration = Duration::from_millis(100);
/// The time for moving is extended by up to this much while connections still arrive. Together with
/// [`MOVE_TIMEOUT`] it stays well under the 8 s after which Sentinel may undo a promotion that it has not been told
/// of.
const MAX_MOVE_TIME: Duration = Duration::from_secs(4);

pub struct ProxyGroup {
    /// This is the driver's own connection. A proxy that gives up on the driver closes it, so FAILOVER must go
    /// through it too, or it could come too late.
    pub client: AdminClient,
    id: u64,
    user: String,
    number: u32,
    /// These identify the connections of the proxies that take part.
    client_ids: Vec<String>,
}

/// Says which proxies have not replied to the last request, and what the others report.
#[derive(Default)]
pub struct ReplySummary {
    pub silent: Vec<ChannelEntry>,
    pub connections: u64,
    pub reports: Vec<ClientStats>,
}

impl ProxyGroup {
    /// Claims the channel for one switchover. Also returns whether a Sentinel is connected to the master.
    pub async fn open(id: u64, mut client: AdminClient) -> Result<(Self, bool), String> {
        let master = client.address;
        let unusable = |error| explain(master, &error);
        channel::post(&mut client, &ChannelMessage::Driver { id, request: None }).await.map_err(unusable)?;
        client.is_pinned = true;
        let entries = channel::read_all(&mut client).await.map_err(unusable)?;
        let is_driver = |entry: &&ChannelEntry, ours| matches!(entry.message, ChannelMessage::Driver { id: it, .. } if (it == id) == ours);
        let user = entries.iter().find(|entry| is_driver(entry, true)).map(|entry| entry.user.clone());
        let user = user
            .ok_or(format!("{master} does not list our connection; give its own address, not a proxy's"))?;
        if let Some(other) = entries.iter().find(|entry| is_driver(entry, false) && entry.user == user) {
            return Err(format!("another switchover is under way, from {}; wait for it", other.address));
        }
        let has_sentinel = entries.iter().any(|entry| entry.message == ChannelMessage::Sentinel);
        Ok((Self { client, id, user, number: 0, client_ids: Vec::new() }, has_sentinel))
    }

    pub fn count(&self) -> usize {
        self.client_ids.len()
    }

    pub fn stop_waiting_for(&mut self, silent: &[ChannelEntry]) {
        self.client_ids.retain(|id| silent.iter().all(|entry| entry.client_id != *id));
    }

    pub async fn request(&mut self, phase: HoldPhase, plan: &SwitchoverPlan) -> RedisResult<()> {
        self.number += 1;
        let request = Some(PhaseRequest { number: self.number, phase, plan: plan.clone() }.into());
        channel::post(&mut self.client, &ChannelMessage::Driver { id: self.id, request }).await
    }

    /// Wakes every proxy and waits until each is ready. Returns what keeps any from taking part.
    pub async fn wake_all(&mut self, plan: &SwitchoverPlan) -> RedisResult<Vec<String>> {
        self.request(HoldPhase::Prepare, plan).await?;
        let (deadline, mut woken) = (Instant::now() + JOIN_TIMEOUT, BTreeMap::<u64, String>::new());
        loop {
            let (mut ready, mut blockers) = (Vec::new(), Vec::new());
            let mut awaited = woken.clone();
            let asked_at = Instant::now();
            for entry in channel::read_all(&mut self.client).await? {
                let ChannelEntry { client_id, address, user, message: ChannelMessage::Proxy { id, answer } } =
                    entry
                else {
                    continue;
                };
                let mut block = |why: String| blockers.push(format!("the proxy at {address} {why}"));
                match answer {
                    _ if user != self.user => block(format!("logs in as {user:?}; log in as the proxies do")),
                    _ if woken.insert(id, address.clone()).is_none() => {
                        channel::close(&mut self.client, &client_id).await?;
                        awaited.insert(id, address);
                        continue;
                    }
                    ProxyReply::Denied => block(format!("lacks a right; grant it {SWITCHOVER_ACL_RULES}")),
                    ProxyReply::TargetUnknown => block("does not reach the target; list it there".into()),
                    answer if self.reply_to_last_request(&answer).is_some() => ready.push(client_id),
                    _ => continue,
                }
                awaited.remove(&id);
            }
            if awaited.is_empty() || Instant::now() > deadline {
                self.client_ids = ready;
                let silent = |address| format!("the proxy at {address} does not answer; try again");
                blockers.extend(awaited.values().map(silent));
                return Ok(blockers);
            }
            // Listing thousands of clients stalls them all, so it must not take most of the master's time.
            sleep(JOIN_POLL_INTERVAL.max(asked_at.elapsed())).await;
        }
    }

    /// Waits until every proxy has carried out the last request, or for `limit`. A proxy that has died has no
    /// clients to wait for.
    pub async fn wait(&mut self, limit: Duration) -> RedisResult<ReplySummary> {
        let deadline = Instant::now() + limit;
        loop {
            let mut summary = ReplySummary::default();
            let client_ids: Vec<_> = self.client_ids.iter().map(String::as_str).collect();
            for entry in channel::read(&mut self.client, &client_ids).await? {
                let ChannelMessage::Proxy { answer, .. } = &entry.message else { continue };
                match self.reply_to_last_request(answer) {
                    Some((connections, report)) => {
                        summary.connections += connections;
                        summary.reports.push(report.clone());
                    }
                    None => summary.silent.push(entry),
                }
            }
            if summary.is_done() || Instant::now() > deadline {
                return Ok(summary);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Makes a request, and repeats it for up to [`MAX_MOVE_TIME`] while the proxies make progress. Unless they finish, it
    /// returns no sooner than [`MOVE_TIMEOUT`] after the last request, which they count on.
    pub async fn request_until_done(
        &mut self,
        phase: HoldPhase,
        plan: &SwitchoverPlan,
    ) -> RedisResult<ReplySummary> {
        let (started, mut left) = (Instant::now(), 0);
        self.request(phase, plan).await?;
        let mut called_at = Instant::now();
        loop {
            let summary = self.wait(REPEAT_INTERVAL).await?;
            let has_progressed = std::mem::replace(&mut left, summary.connections) != summary.connections;
            if summary.is_done() {
                return Ok(summary);
            } else if has_progressed && left > 0 && started.elapsed() < MAX_MOVE_TIME {
                self.request(phase, plan).await?;
                called_at = Instant::now();
            } else if called_at.elapsed() > MOVE_TIMEOUT {
                return Ok(summary);
            }
        }
    }

    /// Returns how many connections the proxy still waits for and its statistics, unless it replied to an earlier
    /// request.
    fn reply_to_last_request<'a>(&self, answer: &'a ProxyReply) -> Option<(u64, &'a ClientStats)> {
        let ProxyReply::InPhase { plan, number, waiting, report } = answer else { return None };
        ((*plan, *number) == (self.id, self.number)).then_some((*waiting, report))
    }
}

impl ReplySummary {
    pub fn is_done(&self) -> bool {
        self.silent.is_empty() && self.connections == 0
    }
}

pub fn explain(server: SocketAddr, error: &RedisError) -> String {
    match error {
        RedisError::Denied(_) => format!("on {server}, {error}; grant it {SWITCHOVER_ACL_RULES}"),
        RedisError::Unknown(_) => format!("cannot use {server}: {error}; do not rename or disable it"),
        _ => format!("cannot use {server}: {error}"),
    }
}
