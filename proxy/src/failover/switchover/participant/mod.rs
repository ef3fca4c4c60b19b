//! A proxy's side of a switchover.
//!
//! The [`Participant`] keeps a `registration` on the master and waits there for a driver. When one comes, a
//! `session` holds and moves the clients, and `unblock` helps it to withdraw those that are blocked.

mod registration;
mod session;
mod unblock;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use registration::Registration;
use rolecall_redis::error::{RedisError, RedisResult};
use session::{ParticipantSession, ProxyHandles};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug};

use super::channel;
use super::channel::{ChannelEntry, ChannelMessage, HoldPhase, ProxyReply, RENEW_INTERVAL};
use super::plan::SwitchoverPlan;
use crate::failover::AdminAccess;
use crate::relay::Relay;
use crate::routing::ServerRef;
use crate::topology::{Monitor, ServerStatus};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A proxy that cannot take part says so for this long, so that the driver can read why.
const DECLINE_DURATION: Duration = Duration::from_secs(3);

pub struct Participant {
    id: u64,
    proxy: ProxyHandles,
    access: watch::Receiver<Option<AdminAccess>>,
    activity: SwitchoverActivity,
    cleanup: Option<AbortOnDropHandle<()>>,
}

/// Tells other code that changes the servers whether a switchover overlapped its observation of them.
#[derive(Clone, Default)]
pub struct SwitchoverActivity(Arc<AtomicU64>);

/// This is the client id of a driver's connection, and the driver's plan.
type DriverRequest = (String, SwitchoverPlan);

impl SwitchoverActivity {
    /// Returns `None` during a switchover, and otherwise a number that only a switchover changes.
    pub fn idle_generation(&self) -> Option<u64> {
        Some(self.0.load(Ordering::SeqCst)).filter(|count| count % 2 == 0)
    }

    fn toggle(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Participant {
    /// The proxy takes no part while `access` is `None`.
    pub fn new(monitor: &Monitor, relay: &Relay, access: watch::Receiver<Option<AdminAccess>>) -> Self {
        let proxy = ProxyHandles {
            clients: relay.clients(),
            status: monitor.status(),
            request_probe: Box::new(monitor.prompter()),
        };
        Self { id: fastrand::u64(..), proxy, access, activity: SwitchoverActivity::default(), cleanup: None }
    }

    pub fn activity(&self) -> SwitchoverActivity {
        self.activity.clone()
    }

    pub async fn run(mut self) -> Infallible {
        let mut last: Option<Registration> = None;
        let mut has_seen_master = false;
        loop {
            let routing = self.proxy.clients.routing();
            let master = routing.wait_for(|state| state.routes.serving_master().cloned()).await;
            let is_first_master = !std::mem::replace(&mut has_seen_master, true);
            let Some(access) = self.access.borrow().clone() else {
                sleep(RETRY_INTERVAL).await;
                continue;
            };
            let kept = last
                .take()
                .filter(|registration| registration.server == master && registration.login == access.login);
            let mut registration = kept.unwrap_or_else(|| {
                Registration::new(self.proxy.transport(), self.id, master, access.login.clone())
            });
            // Any script that the proxy knows by now was given to this very server by a client.
            if is_first_master {
                registration.assume_scripts();
            }
            last = Some(match self.wait_for_driver(&mut registration).await {
                Ok(Some(request)) => self.take_part(registration, request, access).await,
                Ok(None) => registration,
                Err(error) => {
                    debug!(%error, "cannot tell the master of this proxy");
                    let is_transient =
                        matches!(error, RedisError::Closed | RedisError::Refused | RedisError::Silent);
                    sleep(if is_transient { RETRY_INTERVAL } else { RENEW_INTERVAL }).await;
                    registration.reopen();
                    registration
                }
            });
        }
    }

    /// Returns `None` when it is time to renew the registration, or to register with another master.
    async fn wait_for_driver(&self, registration: &mut Registration) -> RedisResult<Option<DriverRequest>> {
        let (clients, server) = (&self.proxy.clients, registration.server.clone());
        let idle = async {
            registration.answer(ProxyReply::Idle).await?;
            // A master that Sentinel has promoted lacks the scripts. A proxy that may not load them tries once for
            // each master.
            if !registration.has_had_scripts() {
                let _ = registration.load_scripts(clients).await;
            }
            let lost = timeout(RENEW_INTERVAL, registration.client.lost()).await;
            lost.map_or(Ok(()), |()| Err(RedisError::Closed))
        };
        let is_replaced = |master: &&ServerRef| **master != server;
        let replaced =
            clients.routing().wait_for(|it| it.routes.serving_master().filter(is_replaced).map(drop));
        tokio::select! {
            result = idle => if result != Err(RedisError::Closed) {
                return result.map(|()| None);
            },
            () = replaced => return Ok(None),
        }
        registration.reopen();
        registration.answer(ProxyReply::Idle).await?;
        match channel::read_all(&mut registration.client).await {
            Ok(entries) => Ok(self.driver_among(entries, &server)),
            Err(RedisError::Denied(_)) => decline(registration, ProxyReply::Denied).await.map(|()| None),
            Err(error) => Err(error),
        }
    }

    /// Any client can take any name, so only our own user is obeyed.
    fn driver_among(&self, entries: Vec<ChannelEntry>, master: &ServerRef) -> Option<DriverRequest> {
        let is_ours = |entry: &&ChannelEntry| matches!(entry.message, ChannelMessage::Proxy { id, .. } if id == self.id);
        let user = entries.iter().find(is_ours)?.user.clone();
        entries.into_iter().filter(|entry| entry.user == user).find_map(|entry| match entry.message {
            ChannelMessage::Driver { request: Some(request), .. }
                if request.plan.from == master.run_id && request.phase != HoldPhase::Release =>
            {
                Some((entry.client_id, request.plan))
            }
            _ => None,
        })
    }

    /// Returns the registration on whichever server is master afterwards.
    async fn take_part(
        &mut self,
        mut old: Registration,
        (driver, plan): DriverRequest,
        access: AdminAccess,
    ) -> Registration {
        let new = match self.prepare(&plan, &access).await {
            Ok(new) => new,
            Err(error) => {
                let is_denied = matches!(error, RedisError::Denied(_));
                let answer = if is_denied { ProxyReply::Denied } else { ProxyReply::TargetUnknown };
                let _ = decline(&mut old, answer).await;
                return old;
            }
        };
        self.cleanup = None;
        self.activity.toggle();
        let (registration, cleanup) =
            ParticipantSession::new(&self.proxy, plan, old, new).run(&driver, access).await;
        self.cleanup = cleanup.map(|task| AbortOnDropHandle::new(tokio::spawn(task.in_current_span())));
        self.activity.toggle();
        registration
    }

    /// Registers with the target in advance, so that a switchover that follows at once finds this proxy there.
    async fn prepare(&self, plan: &SwitchoverPlan, access: &AdminAccess) -> RedisResult<Registration> {
        let is_target = |server: &&ServerStatus| server.run_id.as_ref() == Some(&plan.to);
        let address = self.proxy.status.borrow().nodes.iter().find(is_target).map(|server| server.address);
        let target = ServerRef { address: address.ok_or(RedisError::Silent)?, run_id: plan.to.clone() };
        let mut registration =
            Registration::new(self.proxy.transport(), self.id, target, access.login.clone());
        registration.answer(ProxyReply::Idle).await?;
        registration.load_scripts(&self.proxy.clients).await?;
        Ok(registration)
    }
}

async fn decline(registration: &mut Registration, answer: ProxyReply) -> RedisResult<()> {
    registration.answer(answer).await?;
    let _ = timeout(DECLINE_DURATION, registration.client.lost()).await;
    Ok(())
}
