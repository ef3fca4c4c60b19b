//! A writer that pushes rising numbers and records the fate of each, and the audit of its list.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::Client;

/// A writer that is never stopped stops by itself.
const MOST_WRITES: u64 = 2_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub number: u64,
    pub started: Instant,
    pub ended: Instant,
    pub acknowledged: bool,
}

#[derive(Clone)]
pub struct Ledger {
    pub key: String,
    pub writes: Vec<Write>,
}

#[derive(Debug, Default)]
pub struct Audit {
    /// Acknowledged, but not in the list.
    pub lost: Vec<Write>,
    pub doubled: usize,
    /// Failed as far as the writer knew, but in the list.
    pub unacknowledged_but_applied: usize,
}

pub struct Writer {
    ledger: Arc<Mutex<Ledger>>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// Keeps one connection until a write fails. It never sends a number twice.
    pub fn start(
        key: &str,
        pause: Duration,
        mut connect: impl FnMut() -> io::Result<Client> + Send + 'static,
    ) -> Self {
        let ledger = Arc::new(Mutex::new(Ledger { key: key.into(), writes: Vec::new() }));
        let stop = Arc::new(AtomicBool::new(false));
        let (key, record, stopped) = (key.to_owned(), ledger.clone(), stop.clone());
        let thread = thread::spawn(move || {
            let mut connection = None;
            for number in (0..MOST_WRITES).take_while(|_| !stopped.load(Ordering::Relaxed)) {
                let started = Instant::now();
                connection = (connection.take().or_else(|| connect().ok())).and_then(|mut client: Client| {
                    client.run(&["RPUSH", &key, &number.to_string()]).ok().map(|_| client)
                });
                let write =
                    Write { number, started, ended: Instant::now(), acknowledged: connection.is_some() };
                record.lock().unwrap_or_else(PoisonError::into_inner).writes.push(write);
                thread::sleep(pause);
            }
        });
        Self { ledger, stop, thread: Some(thread) }
    }

    pub fn so_far(&self) -> Ledger {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn finish(mut self) -> Ledger {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
        self.so_far()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

impl Ledger {
    pub fn acknowledged(&self) -> impl Iterator<Item = &Write> {
        self.writes.iter().filter(|write| write.acknowledged)
    }

    pub fn failed(&self) -> usize {
        self.writes.len() - self.acknowledged().count()
    }

    /// When the first write that started after `fault` was acknowledged.
    pub fn resumed_after(&self, fault: Instant) -> Option<Instant> {
        self.acknowledged().filter(|write| write.started > fault).map(|write| write.ended).min()
    }

    pub fn audit(&self, master: &mut Client) -> io::Result<Audit> {
        let mut copies = HashMap::<u64, usize>::new();
        for number in master.run(&["LRANGE", &self.key, "0", "-1"])?.split_whitespace() {
            *copies.entry(number.parse().map_err(io::Error::other)?).or_default() += 1;
        }
        let is_there = |write: &Write| copies.contains_key(&write.number);
        Ok(Audit {
            lost: self.acknowledged().filter(|write| !is_there(write)).copied().collect(),
            doubled: copies.values().filter(|count| **count > 1).count(),
            unacknowledged_but_applied: self
                .writes
                .iter()
                .filter(|write| !write.acknowledged && is_there(write))
                .count(),
        })
    }
}

impl Audit {
    /// From the start of the first lost write to the end of the last.
    pub fn loss_window(&self) -> Duration {
        self.lost
            .first()
            .zip(self.lost.last())
            .map_or(Duration::ZERO, |(first, last)| last.ended - first.started)
    }
}
