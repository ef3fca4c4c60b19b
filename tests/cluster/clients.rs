//! Ledger writers and readers that keep one connection each, and so notice whatever goes wrong.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rolecall_lab::Instance;
use rolecall_sandbox::{Client, Writer};
use serde_json::Value;

use crate::{door, expect_nothing_lost, wait_for_writes};

const PAUSE: Duration = Duration::from_millis(10);
const MAX_READS: usize = 200_000;

pub struct Clients {
    writers: Vec<Writer>,
    readers: Vec<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
}

impl Clients {
    /// A writer and a reader on each proxy that `stays_up`. The second reader has a client-side cache.
    pub fn start(instance: &Instance<'_>, stays_up: impl Fn(&Value) -> bool) -> Self {
        let mut clients = Self { writers: Vec::new(), readers: Vec::new(), stop: Arc::default() };
        for proxy in instance.namespace.proxies("cache").unwrap().iter().filter(|proxy| stays_up(proxy)) {
            let (door, password) = (door(instance, proxy), instance.password().unwrap());
            let connect =
                move |address| Client::connect(address)?.log_in(password.as_deref().map(str::as_bytes));
            let (mut reader, stop) = (connect(door.reads).unwrap(), clients.stop.clone());
            if clients.readers.len() == 1 {
                reader = reader.speak_resp3().unwrap();
                reader.run(&["CLIENT", "TRACKING", "on"]).unwrap();
            }
            // Each read takes a while, so that one is nearly always in flight when a replica stops.
            clients.readers.push(thread::spawn(move || {
                for _ in (0..MAX_READS).take_while(|_| !stop.load(Relaxed)) {
                    reader.send(&["XREAD", "BLOCK", "50", "STREAMS", "nothing", "0"]).unwrap();
                    while reader.next_text().unwrap().starts_with("invalidate") {}
                }
            }));
            let key = format!("ledger-{}", fastrand::u32(..));
            clients.writers.push(Writer::start(&key, PAUSE, move || connect(door.master)));
        }
        assert!(!clients.writers.is_empty());
        clients.expect_unharmed("the start");
        clients
    }

    #[track_caller]
    pub fn expect_unharmed(&self, by: &str) {
        for writer in &self.writers {
            wait_for_writes(writer);
            assert_eq!(writer.so_far().first_failure, None, "writes failed through {by}");
        }
        assert!(!self.readers.iter().any(JoinHandle::is_finished), "a read failed through {by}");
    }

    #[track_caller]
    pub fn finish(mut self, instance: &Instance<'_>) {
        self.expect_unharmed("the last change");
        let writes: Vec<_> = self.writers.iter().flat_map(|writer| writer.so_far().writes).collect();
        let longest = writes.iter().map(|write| write.ended - write.started).max().unwrap();
        eprintln!(
            "{}: {} writes, none failed; the longest took {longest:.0?}",
            instance.namespace.name,
            writes.len()
        );
        self.writers.drain(..).for_each(|writer| expect_nothing_lost(writer, instance));
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}
