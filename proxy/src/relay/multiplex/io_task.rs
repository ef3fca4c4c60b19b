//! A trunk's task: opens it, writes what its riders have offered, and reads their replies.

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

use super::call::ask;
use super::coalesce::Gathering;
use super::connection::{Halt, Stage, Trunk};
use super::{Handle, Key, barrier, lock, sweep};
use crate::relay::Shared;
use crate::relay::dial::DIAL_TIMEOUT;
use crate::resp::encode;
use crate::routing::{Order, Place};

const NAME: &str = "rolecall-shared";
const BARRED_AFTER_FAILURE: Duration = Duration::from_secs(1);
const BARRED_WITHOUT_RIGHT: Duration = Duration::from_secs(60);
/// How long others wait behind a client that has no more room: while it takes nothing, and in all.
const IDLE_STALL: Duration = Duration::from_millis(250);
const LONGEST_STALL: Duration = Duration::from_secs(2);
/// How long one that keeps nobody waiting may take nothing, since it pins memory that is for all.
const LONE_STALL: Duration = Duration::from_secs(15);

struct Pump {
    server: Stream,
    gathering: Gathering,
    stall: Option<Stall>,
}

/// A trunk that has stalled is retired, so this lasts no longer than the replies that it owes.
struct Stall {
    undelivered: Vec<u8>,
    timer: Pin<Box<Sleep>>,
    began: Instant,
    progressed: Instant,
}

/// Closes the trunk however its task ends, so that no rider waits for ever.
struct Closer(Handle);

pub(super) async fn run(trunk: Handle, key: Key, place: Place, worker: usize, shared: Arc<Shared>) {
    let closer = Closer(trunk);
    let bar = |time| lock(&closer.0).announce(Stage::Barred { until: (Instant::now() + time).into_std() });
    let backend = place.node.address;
    match timeout(DIAL_TIMEOUT, open(&key, &place, &shared)).await.unwrap_or_else(|it| Err(it.into())) {
        Ok(Some(server)) => carry(server, &closer.0, &key, &place, &shared).await,
        Ok(None) => {
            warn!(%backend, "a user's clients do not share, since WAIT could not cover their writes; grant it {}", barrier::GRANT);
            bar(BARRED_WITHOUT_RIGHT);
        }
        Err(error) => {
            debug!(%backend, %error, "cannot open a shared connection");
            bar(BARRED_AFTER_FAILURE);
        }
    }
    drop(closer);
    sweep(&mut lock(&shared.pools[worker].0), Instant::now().into_std());
}

/// `None` if its riders could not take their writes along when they leave.
async fn open(key: &Key, place: &Place, shared: &Shared) -> io::Result<Option<Stream>> {
    let check = || match shared.routing.snapshot().course.welcomes(key.port, place) {
        true => Ok(()),
        false => Err(io::Error::other("the routes have changed")),
    };
    check()?;
    let mut server = shared.routing.transport.dial(place.node.address, key.locality).await?;
    check()?;
    for command in &key.identity {
        let [reply] = ask(&mut server, [command]).await?;
        if reply.starts_with(b"-") {
            return Err(io::Error::other("Redis refuses the clients' login or settings"));
        }
    }
    // Unlike CLIENT SETNAME, this needs no permission. The name is only for CLIENT LIST.
    let version = if key.identity.iter().any(|it| **it == encode(&["hello", "3"])) { "3" } else { "2" };
    ask(&mut server, [&encode(&["HELLO", version, "SETNAME", NAME])]).await?;
    Ok(barrier::catch_up(&mut server).await?.then_some(server))
}

async fn carry(server: Stream, trunk: &Handle, key: &Key, place: &Place, shared: &Shared) {
    lock(trunk).local_address = server.tcp.local_addr().ok();
    let _open = shared.counters.trunks.enter();
    let mut pump = Pump { server, gathering: Gathering::default(), stall: None };
    lock(trunk).announce(Stage::Open);
    loop {
        let snapshot = shared.routing.snapshot();
        match snapshot.course.order(key.port, place) {
            Order::Leave => return socket::reset_on_close(&pump.server.tcp),
            Order::HandOver => lock(trunk).retire(),
            Order::Flow | Order::Hold | Order::Stop | Order::Busy | Order::Pause { .. } | Order::Retire => {}
        }
        if snapshot.while_current(|cx| pump.poll(cx, &mut lock(trunk))).await.is_some() {
            return;
        }
    }
}

impl Pump {
    /// Ready when the connection is broken, or has no more use.
    fn poll(&mut self, cx: &mut Context<'_>, trunk: &mut Trunk) -> Poll<()> {
        if self.poll_replies(cx, trunk).is_ready() || trunk.seats() == 0 {
            return Poll::Ready(());
        }
        if trunk.offers > 0 && !self.gathering.is_due(trunk.offers, trunk.seats(), Instant::now().into_std())
        {
            trunk.pump = None;
            return until_next_turn(cx);
        }
        trunk.offers = 0;
        let mut unsent = &trunk.outgoing[..];
        if let Poll::Ready(Err(_)) = self.server.poll_write_all(cx, &mut unsent) {
            // The replies that came before the failure are still to be read.
            unsent = &[];
            trunk.retire();
        }
        let sent = trunk.outgoing.len() - unsent.len();
        trunk.outgoing.drain(..sent);
        trunk.pump.get_or_insert_with(|| cx.waker().clone());
        Poll::Pending
    }

    fn poll_replies(&mut self, cx: &mut Context<'_>, trunk: &mut Trunk) -> Poll<()> {
        if let Some(stall) = &mut self.stall
            && ready!(stall.poll_over(cx, trunk)).is_err()
        {
            return Poll::Ready(());
        }
        with_scratch(|scratch| {
            loop {
                let Ok(count @ 1..) = ready!(self.server.poll_chunk(cx, scratch)) else {
                    return Poll::Ready(());
                };
                let mut rest = &scratch[..count];
                match trunk.deliver(&mut rest) {
                    Ok(()) if count < CHUNK => continue,
                    Ok(()) => {}
                    Err(Halt::Garbled) => return Poll::Ready(()),
                    Err(Halt::Stalled) => {
                        trunk.retire();
                        self.stall.get_or_insert_with(Stall::new).begin(rest);
                    }
                }
                // The riders take this chunk before the next is read.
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
        let (timer, now) = (Box::pin(sleep(IDLE_STALL)), Instant::now());
        Self { undelivered: Vec::new(), timer, began: now, progressed: now }
    }

    fn begin(&mut self, undelivered: &[u8]) {
        (self.undelivered, self.progressed) = (undelivered.into(), Instant::now());
    }

    fn poll_over(&mut self, cx: &mut Context<'_>, trunk: &mut Trunk) -> Poll<Result<(), Halt>> {
        while !self.undelivered.is_empty() {
            let mut rest = &self.undelivered[..];
            if trunk.deliver(&mut rest) == Err(Halt::Garbled) {
                return Poll::Ready(Err(Halt::Garbled));
            } else if rest.len() < self.undelivered.len() {
                self.begin(&Vec::from(rest));
            } else {
                self.timer.as_mut().reset(match trunk.keeps_others_waiting() {
                    true => (self.progressed + IDLE_STALL).min(self.began + LONGEST_STALL),
                    false => self.progressed + LONE_STALL,
                });
                if Instant::now() < self.timer.deadline() {
                    ready!(self.timer.as_mut().poll(cx));
                }
                trunk.cut_off_first();
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let mut trunk = lock(&self.0);
        if !matches!(trunk.stage, Stage::Barred { .. }) {
            trunk.announce(Stage::Closed);
        }
    }
}
