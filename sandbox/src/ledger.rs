//! A writer that pushes rising numbers and records the fate of each, and the audit of its list.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Client, encode};

/// A writer that is never stopped stops by itself.
const MAX_WRITES: u64 = 2_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub number: u64,
    pub started: Instant,
    pub ended: Instant,
    pub acknowledged: bool,
    pub connect_timed_out: bool,
}

#[derive(Clone)]
pub struct Ledger {
    pub key: String,
    pub writes: Vec<Write>,
    /// The error of the first write that failed.
    pub first_failure: Option<String>,
}

#[derive(Debug, Default)]
pub struct Audit {
    /// The writes that were acknowledged, but are not in the list.
    pub lost: Vec<Write>,
    pub doubled: usize,
    /// The number of writes that failed as far as the writer knew, but are in the list.
    pub unacknowledged_but_applied: usize,
}

pub struct Writer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// Keeps one connection until a write fails. It never sends a number twice.
    pub fn start(
        key: &str,
        pause: Duration,
        connect: impl FnMut() -> io::Result<Client> + Send + 'static,
    ) -> Self {
        Self::start_pipelined(key, 1, pause, connect)
    }

    /// Like [`Self::start`], but it sends `depth` writes before it reads their replies.
    pub fn start_pipelined(
        key: &str,
        depth: usize,
        pause: Duration,
        mut connect: impl FnMut() -> io::Result<Client> + Send + 'static,
    ) -> Self {
        Self::spawn(key, move |pen| {
            let mut connection = None;
            for first in pen.numbers().step_by(depth) {
                connection = pen
                    .write(first..first + depth as u64, || connection.take().map_or_else(&mut connect, Ok));
                thread::sleep(pause);
            }
        })
    }

    /// Starts a write on a new connection at each interval, whatever became of the last.
    pub fn start_on_new_connections(
        key: &str,
        interval: Duration,
        connect: impl Fn() -> io::Result<Client> + Send + Sync + 'static,
    ) -> Self {
        Self::spawn(key, move |pen| {
            thread::scope(|scope| {
                for number in pen.numbers() {
                    let connect = &connect;
                    scope.spawn(move || drop(pen.write(number..number + 1, connect)));
                    thread::sleep(interval);
                }
            });
        })
    }

    fn spawn(key: &str, work: impl FnOnce(&Shared) + Send + 'static) -> Self {
        let ledger = Ledger { key: key.into(), writes: Vec::new(), first_failure: None };
        let shared = Arc::new(Shared { key: key.into(), ledger: ledger.into(), stop: false.into() });
        Self { shared: shared.clone(), thread: Some(thread::spawn(move || work(&shared))) }
    }

    pub fn so_far(&self) -> Ledger {
        self.shared.ledger.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn finish(mut self) -> Ledger {
        self.shared.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
        self.so_far()
    }
}

/// What a [`Writer`] shares with its writing threads.
struct Shared {
    key: String,
    ledger: Mutex<Ledger>,
    stop: AtomicBool,
}

impl Shared {
    fn numbers(&self) -> impl Iterator<Item = u64> {
        (0..MAX_WRITES).take_while(|_| !self.stop.load(Ordering::Relaxed))
    }

    /// Returns the connection if every write was acknowledged.
    fn write(&self, numbers: Range<u64>, connect: impl FnOnce() -> io::Result<Client>) -> Option<Client> {
        let started = Instant::now();
        let commands: Vec<_> =
            numbers.clone().flat_map(|it| encode(&["RPUSH", &self.key, &it.to_string()])).collect();
        let mut client = connect().and_then(|mut client| client.write_all(&commands).map(|()| client));
        for number in numbers {
            client = client.and_then(|mut client| client.next_text().map(|_| client));
            let write = Write {
                number,
                started,
                ended: Instant::now(),
                acknowledged: client.is_ok(),
                // A read that times out is WouldBlock instead.
                connect_timed_out: client
                    .as_ref()
                    .is_err_and(|error| error.kind() == io::ErrorKind::TimedOut),
            };
            let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
            ledger.writes.push(write);
            if let (Err(error), None) = (&client, &ledger.first_failure) {
                ledger.first_failure =
                    Some(format!("write {number}, after {:.2?}: {error}", write.ended - started));
            }
        }
        client.ok()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
    }
}

impl Ledger {
    pub fn acknowledged(&self) -> impl Iterator<Item = &Write> {
        self.writes.iter().filter(|write| write.acknowledged)
    }

    pub fn failed(&self) -> usize {
        self.writes.len() - self.acknowledged().count()
    }

    /// Returns when the first write that started after `fault` was acknowledged.
    pub fn resumed_after(&self, fault: Instant) -> Option<Instant> {
        self.acknowledged().filter(|write| write.started > fault).map(|write| write.ended).min()
    }

    /// Returns the longest time between two acknowledged writes.
    pub fn longest_gap(&self) -> Duration {
        let mut times: Vec<_> = self.acknowledged().map(|write| write.ended).collect();
        times.sort();
        times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(Duration::MAX)
    }

    pub fn audit(&self, master: &mut Client) -> io::Result<Audit> {
        let mut copies = HashMap::<u64, usize>::new();
        for number in master.run(&["LRANGE", &self.key, "0", "-1"])?.split_whitespace() {
            *copies.entry(number.parse().map_err(io::Error::other)?).or_default() += 1;
        }
        let is_there = |write: &Write| copies.contains_key(&write.number);
        let failed = self.writes.iter().filter(|write| !write.acknowledged);
        Ok(Audit {
            lost: self.acknowledged().filter(|write| !is_there(write)).copied().collect(),
            doubled: copies.values().filter(|count| **count > 1).count(),
            unacknowledged_but_applied: failed.filter(|write| is_there(write)).count(),
        })
    }
}

impl Audit {
    /// Returns the time from the start of the first lost write to the end of the last.
    pub fn loss_window(&self) -> Duration {
        self.lost
            .first()
            .zip(self.lost.last())
            .map_or(Duration::ZERO, |(first, last)| last.ended - first.started)
    }
}
