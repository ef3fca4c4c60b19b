//! Each shared connection has an I/O task, which opens it, writes the commands that its clients have offered, and reads
//! their replies. It also cuts off a client that keeps the others waiting.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rolecall_redis::socket;
use rolecall_redis::stream::{CHUNK, Stream, with_scratch};
use tokio::task::yield_now;
use tokio::time::{Instant, Sleep, sleep, timeout};
use tracing::{debug, warn};

use super::call::call;
use super::coalesce::WriteCoalescer;
use super::connection::{DeliveryError, SharedConnection, SharedStage};
use super::{PoolKey, SharedRef, barrier, prune};
use crate::relay::RelayContext;
use crate::relay::dial::DIAL_TIMEOUT;
use crate::resp::encode;
use crate::routing::{Assignment, ConnectionAction};

const NAME: &str = "rolecall-shared";
const BACKOFF_AFTER_FAILURE: Duration = Duration::from_secs(1);
const BACKOFF_WITHOUT_PERMISSION: Duration = Duration::from_secs(60);
/// Others wait behind a client that has no more room for this long while it takes nothing, and for `MAX_STALL` in all.
const IDLE_STALL_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_STALL: Duration = Duration::from_secs(2);
/// A client that keeps nobody waiting may take nothing for this long, since it pins memory that all clients share.
const LONE_STALL_TIMEOUT: Duration = Duration::from_secs(15);

struct IoTask {
    server: Stream,
    coalescer: WriteCoalescer,
    stall: Option<Stall>,
}

/// A connection that has stalled is retired, so a stall lasts no longer than the replies that it owes.
struct Stall {
    undelivered: Vec<u8>,
    timer: Pin<Box<Sleep>>,
    began: Instant,
    progressed: Instant,
}

/// This closes the connection however its task ends, so that no client waits for ever.
struct CloseGuard(SharedRef);

pub(super) async fn run(
    connection: SharedRef,
    key: PoolKey,
    assignment: Assignment,
    worker: usize,
    relay: Arc<RelayContext>,
) {
    let guard = CloseGuard(connection);
    let back_off =
        |time| guard.0.lock().set_stage(SharedStage::Backoff { until: (Instant::now() + time).into_std() });
    let backend = assignment.server.address;
    match timeout(DIAL_TIMEOUT, open(&key, &assignment, &relay)).await.unwrap_or_else(|it| Err(it.into())) {
        Ok(Some(server)) => serve(server, &guard.0, &key, &assignment, &relay).await,
        Ok(None) => {
            warn!(%backend, "a user's clients do not share, since WAIT could not cover their writes; grant it {}", barrier::GRANT);
            back_off(BACKOFF_WITHOUT_PERMISSION);
        }
        Err(error) => {
            debug!(%backend, %error, "cannot open a shared connection");
            back_off(BACKOFF_AFTER_FAILURE);
        }
    }
    drop(guard);
    prune(&mut relay.pools[worker].0.lock(), Instant::now().into_std());
}

/// Gives `None` if the clients' user may not run the replication barrier, which they need when they leave.
async fn open(key: &PoolKey, assignment: &Assignment, relay: &RelayContext) -> io::Result<Option<Stream>> {
    let check = || match relay.routing.snapshot().state.accepts_connections(key.port, assignment) {
        true => Ok(()),
        false => Err(io::Error::other("the routes have changed")),
    };
    check()?;
    let mut server = relay.routing.transport.dial(assignment.server.address, key.locality).await?;
    check()?;
    for command in &key.identity {
        let [reply] = call(&mut server, [command]).await?;
        if reply.starts_with(b"-") {
            return Err(io::Error::other("Redis refuses the clients' login or settings"));
        }
    }
    // Unlike CLIENT SETNAME, this needs no permission. The name is only for CLIENT LIST.
    let version = if key.identity.iter().any(|it| **it == encode(&["hello", "3"])) { "3" } else { "2" };
    call(&mut server, [&encode(&["HELLO", version, "SETNAME", NAME])]).await?;
    Ok(barrier::catch_up(&mut server).await?.then_some(server))
}

async fn serve(
    server: Stream,
    connection: &SharedRef,
    key: &PoolKey,
    assignment: &Assignment,
    relay: &RelayContext,
) {
    connection.lock().local_address = server.tcp.local_addr().ok();
    let _open = relay.counters.shared_connections.enter();
    let mut io_task = IoTask { server, coalescer: WriteCoalescer::default(), stall: None };
    connection.lock().set_stage(SharedStage::Open);
    loop {
        let snapshot = relay.routing.snapshot();
        match snapshot.state.action(key.port, assignment) {
            ConnectionAction::Leave => return socket::reset_on_close(&io_task.server.tcp),
            ConnectionAction::HandOver => connection.lock().retire(),
            ConnectionAction::Forward
            | ConnectionAction::Hold
            | ConnectionAction::Stop
            | ConnectionAction::Busy
            | ConnectionAction::Pause { .. }
            | ConnectionAction::Retire => {}
        }
        if snapshot.while_current(|cx| io_task.poll(cx, &mut connection.lock())).await.is_some() {
            return;
        }
    }
}

impl IoTask {
    /// Becomes ready when the connection is broken, or has no more clients.
    fn poll(&mut self, cx: &mut Context<'_>, connection: &mut SharedConnection) -> Poll<()> {
        if self.poll_replies(cx, connection).is_ready() || connection.slots() == 0 {
            return Poll::Ready(());
        }
        if connection.offers > 0
            && !self.coalescer.is_due(connection.offers, connection.slots(), Instant::now().into_std())
        {
            connection.io_waker = None;
            return until_next_turn(cx);
        }
        connection.offers = 0;
        let mut unsent = &connection.outgoing[..];
        if let Poll::Ready(Err(_)) = self.server.poll_write_all(cx, &mut unsent) {
            // The replies that came before the failure are still to be read.
            unsent = &[];
            connection.retire();
        }
        let sent = connection.outgoing.len() - unsent.len();
        connection.outgoing.drain(..sent);
        connection.io_waker.get_or_insert_with(|| cx.waker().clone());
        Poll::Pending
    }

    fn poll_replies(&mut self, cx: &mut Context<'_>, connection: &mut SharedConnection) -> Poll<()> {
        if let Some(stall) = &mut self.stall
            && ready!(stall.poll_over(cx, connection)).is_err()
        {
            return Poll::Ready(());
        }
        with_scratch(|scratch| {
            loop {
                let Ok(count @ 1..) = ready!(self.server.poll_chunk(cx, scratch)) else {
                    return Poll::Ready(());
                };
                let mut rest = &scratch[..count];
                match connection.deliver(&mut rest) {
                    Ok(()) if count < CHUNK => continue,
                    Ok(()) => {}
                    Err(DeliveryError::Unexpected) => return Poll::Ready(()),
                    Err(DeliveryError::Stalled) => {
                        connection.retire();
                        self.stall.get_or_insert_with(Stall::new).begin(rest);
                    }
                }
                // The clients take this chunk before the next is read.
                return until_next_turn(cx);
            }
        })
    }
}

/// Wakes the task after the runtime has next looked at its sockets. Its timers are too coarse for this.
fn until_next_turn(cx: &mut Context<'_>) -> Poll<()> {
    let _ = pin!(yield_now()).poll(cx);
    Poll::Pending
}

impl Stall {
    fn new() -> Self {
        warn!("a client does not read its replies, so the others leave its shared connection");
        let (timer, now) = (Box::pin(sleep(IDLE_STALL_TIMEOUT)), Instant::now());
        Self { undelivered: Vec::new(), timer, began: now, progressed: now }
    }

    fn begin(&mut self, undelivered: &[u8]) {
        (self.undelivered, self.progressed) = (undelivered.into(), Instant::now());
    }

    fn poll_over(
        &mut self,
        cx: &mut Context<'_>,
        connection: &mut SharedConnection,
    ) -> Poll<Result<(), DeliveryError>> {
        while !self.undelivered.is_empty() {
            let mut rest = &self.undelivered[..];
            if connection.deliver(&mut rest) == Err(DeliveryError::Unexpected) {
                return Poll::Ready(Err(DeliveryError::Unexpected));
            } else if rest.len() < self.undelivered.len() {
                self.begin(&Vec::from(rest));
            } else {
                self.timer.as_mut().reset(match connection.keeps_others_waiting() {
                    true => (self.progressed + IDLE_STALL_TIMEOUT).min(self.began + MAX_STALL),
                    false => self.progressed + LONE_STALL_TIMEOUT,
                });
                if Instant::now() < self.timer.deadline() {
                    ready!(self.timer.as_mut().poll(cx));
                }
                connection.cut_off_first();
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for CloseGuard {
    fn drop(&mut self) {
        let mut connection = self.0.lock();
        if !matches!(connection.stage, SharedStage::Backoff { .. }) {
            connection.set_stage(SharedStage::Closed);
        }
    }
}
