//! Brings a switchover to its end, whether its driver does so or a proxy that has outlived it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::fate::{self, Fate, Sight, Verdict};
use super::plan::Plan;
use super::servers::{Fault, Line, Member, Node, Servers};
use crate::endpoint::Endpoint;
use crate::topology::info::{Link, Role};

/// Every wait during which clients are held polls this often.
pub const POLL: Duration = Duration::from_millis(1);
/// For the two servers to agree on the change, once the target has caught up.
pub const HANDSHAKE: Duration = Duration::from_millis(500);
const SLOW_POLL: Duration = Duration::from_millis(50);
/// A look that is older was taken by a process that has since been frozen, and nothing is done on it.
const STALE: Duration = Duration::from_secs(3);

pub struct Finisher {
    pub plan: Plan,
    pub servers: Servers,
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Finisher {
    /// Waits for the outcome, and forces one where that is safe. The caller sets the deadline.
    pub async fn conclude(&mut self, patience: Duration) -> Fate {
        let started = Instant::now();
        loop {
            let looked_at = Instant::now();
            let verdict = self.judge(started.elapsed() > patience).await;
            let (node, command) = match verdict {
                _ if looked_at.elapsed() > STALE => continue,
                Verdict::Over(fate) => return fate,
                Verdict::Wait => {
                    sleep(if started.elapsed() > patience { SLOW_POLL } else { POLL }).await;
                    continue;
                }
                Verdict::Abort => {
                    (self.from, vec![self.servers.access.failover_command.clone(), "ABORT".into()])
                }
                Verdict::DemoteTarget => (self.to, replicaof(&self.plan.from_endpoint)),
                Verdict::PromoteTarget => (self.to, ["REPLICAOF", "NO", "ONE"].map(String::from).into()),
                Verdict::PromoteOld => (self.from, ["REPLICAOF", "NO", "ONE"].map(String::from).into()),
            };
            // Someone else may have been first. The next look shows.
            if self.servers.node(node).ask(&command).await.is_err() {
                sleep(SLOW_POLL).await;
            }
        }
    }

    /// Points the other replicas at whichever of the two has the role, and waits for their links.
    /// Returns those that are not there yet. Only with `insist` is one moved that is still catching up.
    pub async fn regroup(&mut self, fate: Fate, limit: Duration, insist: bool) -> Vec<SocketAddr> {
        let (old, new) = ((self.from, &self.plan.from_endpoint), (self.to, &self.plan.to_endpoint));
        let (loser, winner) = match fate {
            Fate::Switched | Fate::Inherited => (old, new),
            Fate::TakenBack { .. } => (new, old),
            Fate::Unchanged | Fate::OutOfOurHands => return Vec::new(),
        };
        let (has_role, deadline) = (self.servers.node(winner.0), Instant::now() + limit);
        let Ok(Ok(Node { info: master, .. })) = timeout(limit, has_role.node()).await else {
            return Vec::new();
        };
        let Some(fork) =
            master.fork.as_ref().filter(|fork| master.role == Role::Master && fork.id == self.plan.history)
        else {
            return Vec::new();
        };
        let follow = async |line: &mut Line| loop {
            let looked_at = Instant::now();
            let info = line.node().await.ok()?.info;
            let Role::Replica { of: Some(of), link } = &info.role else { return None };
            // WAIT would count it as soon as it is attached, before it has the last writes.
            let is_catching_up = *link == Link::Up && info.history.offset < fork.offset;
            if of == winner.1 && *link == Link::Up {
                return Some(());
            } else if of == loser.1 || *of == Endpoint::Address(loser.0) {
                let is_due = !is_catching_up || (insist && Instant::now() + limit / 2 > deadline);
                if is_due && looked_at.elapsed() < STALE {
                    line.ask(&replicaof(winner.1)).await.ok()?;
                }
            } else if of != winner.1 {
                return None;
            }
            sleep(POLL).await;
        };
        let others =
            self.servers.nodes.iter_mut().filter(|line| line.address != self.from && line.address != self.to);
        let late = others.map(async |line| {
            let address = line.address;
            timeout(limit, follow(line)).await.err().map(|_| address)
        });
        join_all(late).await.into_iter().flatten().collect()
    }

    /// Tells each Sentinel of the new master, as a peer would. Returns how many then name it.
    ///
    /// No command does this without resetting their epochs, and Sentinel's own failover closes the
    /// clients of every replica.
    pub async fn announce(&mut self) -> usize {
        let (plan, name) = (&self.plan, self.servers.access.master_name.as_str());
        let Some(epoch) = plan.epoch else { return 0 };
        let tell = async |line: &mut Line| {
            let watch = line.watch(name).await.ok()?;
            // One that has begun a failover of its own is left to finish it.
            if watch.epoch < epoch && !watch.is_troubled {
                let itself =
                    Member { endpoint: Endpoint::Address(line.address), run_id: watch.id.as_str().into() };
                let Member { endpoint: peer, run_id } = watch.peer.as_ref().unwrap_or(&itself);
                let (host, port) = (plan.to_for_sentinels.host(), plan.to_for_sentinels.port());
                let hello =
                    format!("{},{},{run_id},{epoch},{name},{host},{port},{epoch}", peer.host(), peer.port());
                let commands: [&[&str]; 2] =
                    [&["PUBLISH", "__sentinel__:hello", &hello], &["SENTINEL", "RESET", name]];
                // A lone Sentinel has just taken itself for a peer, and must forget that.
                line.ask_all(&commands[..1 + usize::from(watch.peer.is_none())]).await.ok()?;
            }
            (line.watch(name).await.ok()?.master.endpoint == plan.to_for_sentinels).then_some(())
        };
        join_all(self.servers.sentinels.iter_mut().map(tell)).await.into_iter().flatten().count()
    }

    /// Clients that ask Sentinel count on being closed when the master changes.
    pub async fn evict(&mut self) -> Result<(), Fault> {
        let old = self.servers.node(self.from);
        if old.node().await?.info.role != Role::Master {
            old.ask(&["CLIENT", "KILL", "TYPE", "normal"]).await?;
        }
        Ok(())
    }

    /// Makes the new roles outlast a restart. Returns the servers that could not.
    pub async fn persist(&mut self) -> Vec<(SocketAddr, Fault)> {
        let rewrite = async |line: &mut Line| {
            line.node().await.ok()?;
            line.ask(&["CONFIG", "REWRITE"]).await.err().map(|fault| (line.address, fault))
        };
        let nodes = self.servers.nodes.iter_mut().filter(|_| self.servers.access.rewrites_config);
        join_all(nodes.map(rewrite)).await.into_iter().flatten().collect()
    }

    async fn judge(&mut self, is_overdue: bool) -> Verdict {
        let old = Sight::of(self.servers.node(self.from).node().await, &self.plan.from);
        let target = self.servers.node(self.to);
        match fate::by_old_master(&self.plan, &old, is_overdue) {
            Some(Verdict::Wait) => {
                // The master waits for an acknowledgement, which a replica sends only once a second.
                let _ = timeout(SLOW_POLL, target.tell(&["REPLCONF", "GETACK", "*"])).await;
                Verdict::Wait
            }
            Some(verdict) => verdict,
            None => {
                fate::by_both(&self.plan, &old, &Sight::of(target.node().await, &self.plan.to), is_overdue)
            }
        }
    }
}

fn replicaof(master: &Endpoint) -> Vec<String> {
    vec!["REPLICAOF".into(), master.host(), master.port().to_string()]
}
