//! Thousands of clients of one kind, none of which retries or reconnects.
//!
//! One thread walks through them once a second, and starts a step for each without waiting for the reply. So steps
//! pile up during a stall, as those of separate programs would.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rolecall_sandbox::{Client, encode, wait_for};

const ROUND: Duration = Duration::from_secs(1);
/// This many clients take their steps together.
pub const BATCH: usize = 50;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    Writers,
    Subscribers,
    BlockedWorkers,
}

pub struct Crowd {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<Result<()>>>,
}

#[derive(Default)]
struct Progress {
    rounds: AtomicU64,
    stop: AtomicBool,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Writers => "writers",
            Self::Subscribers => "subscribers",
            Self::BlockedWorkers => "blocked workers",
        }
    }

    fn join(self, proxy: SocketAddr, key: &str) -> Result<Client> {
        let mut client = Client::connect(proxy)?;
        client.run(&["CLIENT", "SETNAME", key])?;
        match self {
            Self::Writers => {}
            Self::Subscribers => _ = client.run(&["SUBSCRIBE", key])?,
            Self::BlockedWorkers => client.send(&["BLPOP", key, "0"])?,
        }
        Ok(client)
    }

    /// Returns what the producer must send for it.
    fn start_step(self, client: &mut Client, key: &str, number: u64) -> Result<Option<Vec<u8>>> {
        Ok(match self {
            Self::Writers => client.send(&["INCR", key]).map(|()| None)?,
            Self::Subscribers => Some(encode(&["PUBLISH", key, &number.to_string()])),
            Self::BlockedWorkers => Some(encode(&["RPUSH", key, &number.to_string()])),
        })
    }

    fn finish_step(self, client: &mut Client, key: &str, number: u64) -> Result<()> {
        let got = client.next_text().with_context(|| format!("{key} was closed or refused"))?;
        ensure!(got.rsplit(' ').next() == Some(&number.to_string()), "{key} got {got:?} in step {number}");
        if self == Self::BlockedWorkers {
            client.send(&["BLPOP", key, "0"])?;
        }
        Ok(())
    }
}

impl Crowd {
    /// The clients are dealt out to the proxies in turn.
    pub fn start(kind: Kind, size: usize, proxies: &[SocketAddr]) -> Result<Self> {
        let keys = (0..size).map(|index| format!("crowd-{index}"));
        let clients =
            keys.zip(proxies.iter().cycle()).map(|(key, proxy)| Ok((kind.join(*proxy, &key)?, key)));
        let (clients, producer) = (clients.collect::<Result<_>>()?, Client::connect(proxies[0])?);
        let progress = Arc::<Progress>::default();
        let shared = progress.clone();
        let thread = thread::spawn(move || walk(kind, clients, producer, &shared));
        Ok(Self { progress, thread: Some(thread) })
    }

    /// Waits until every client has checked a step that began after this call.
    pub fn wait_for_progress(&mut self) -> Result<()> {
        let wanted = self.progress.rounds.load(Relaxed) + 3;
        let has_failed = || self.thread.as_ref().is_none_or(JoinHandle::is_finished);
        wait_for("the crowd", || {
            (self.progress.rounds.load(Relaxed) >= wanted || has_failed()).then_some(())
        })?;
        match self.thread.take_if(|thread| thread.is_finished()) {
            Some(thread) => thread.join().map_err(|_| anyhow!("the crowd's thread panicked"))?,
            None => Ok(()),
        }
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.progress.stop.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

fn walk(
    kind: Kind,
    mut clients: Vec<(Client, String)>,
    mut producer: Client,
    progress: &Progress,
) -> Result<()> {
    let mut batches: Vec<_> = clients.chunks_mut(BATCH).collect();
    let (interval, mut unfinished) = (ROUND / batches.len() as u32, VecDeque::<(usize, u64, usize)>::new());
    // A worker is blocked again only once its step is finished.
    let max_unfinished = if kind == Kind::BlockedWorkers { 1 } else { batches.len() };
    while !progress.stop.load(Relaxed) {
        let number = progress.rounds.load(Relaxed) + 1;
        for index in 0..batches.len() {
            let (started, is_full) = (Instant::now(), unfinished.len() >= max_unfinished);
            if let Some((earlier, number, produced)) = unfinished.pop_front_if(|_| is_full) {
                batches[earlier]
                    .iter_mut()
                    .try_for_each(|(client, key)| kind.finish_step(client, key, number))?;
                (0..produced)
                    .try_for_each(|_| producer.next_text().map(drop))
                    .context("the producer failed")?;
            }
            let steps = batches[index].iter_mut().map(|(client, key)| kind.start_step(client, key, number));
            let commands: Vec<_> = steps.filter_map(Result::transpose).collect::<Result<_>>()?;
            producer.write_all(&commands.concat())?;
            unfinished.push_back((index, number, commands.len()));
            thread::sleep(interval.saturating_sub(started.elapsed()));
        }
        progress.rounds.fetch_add(1, Relaxed);
    }
    Ok(())
}
