//! A producer and a consumer of one list. The consumer blocks for each job, and moves it to a second list.

use std::collections::BTreeSet;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rolecall_sandbox::{Audit, Client, Ledger, Reply, Writer, text};

pub struct Queue {
    producer: Writer,
    taken: String,
    /// Dropping this stops the consumer.
    running: Sender<()>,
    consumer: JoinHandle<Vec<String>>,
}

impl Queue {
    pub fn start(
        key: &str,
        pause: Duration,
        connect: impl Fn() -> io::Result<Client> + Clone + Send + 'static,
    ) -> Self {
        let (producer, taken) = (Writer::start(key, pause, connect.clone()), format!("{key}-taken"));
        let command = ["BLMOVE", key, &taken, "LEFT", "RIGHT", "1"].map(String::from);
        let (running, stopped) = mpsc::channel();
        let consumer = thread::spawn(move || {
            let (mut connection, mut jobs) = (None, Vec::new());
            let pause_after =
                |connection: &Option<_>| if connection.is_some() { Duration::ZERO } else { pause };
            while stopped.recv_timeout(pause_after(&connection)) == Err(RecvTimeoutError::Timeout) {
                let Ok(mut client) = connection.take().map_or_else(&connect, Ok) else { continue };
                match client.call(&command) {
                    Err(_) | Ok(Reply::Error(_)) => continue,
                    Ok(Reply::Null) => {}
                    Ok(job) => jobs.push(text(&job)),
                }
                connection = Some(client);
            }
            jobs
        });
        Self { producer, taken, running, consumer }
    }

    /// A job counts as lost if it is in neither list, although its push was acknowledged or the consumer got it. It counts as doubled if the consumer got it twice, or got it and
    /// it is still in the queue, since either means that a move was acknowledged and then lost.
    pub fn finish(self, master: &mut Client) -> Result<(Ledger, Audit)> {
        let ledger = self.producer.finish();
        drop(self.running);
        let mut jobs = self.consumer.join().map_err(|_| anyhow!("the consumer panicked"))?;
        for _ in 0..master.run(&["LLEN", &ledger.key])?.parse()? {
            jobs.push(master.run(&["LMOVE", &ledger.key, &self.taken, "LEFT", "RIGHT"])?);
        }
        let (ledger, distinct) = (Ledger { key: self.taken, ..ledger }, BTreeSet::from_iter(&jobs));
        let mut promised = ledger.clone();
        for write in &mut promised.writes {
            write.acknowledged |= distinct.contains(&write.number.to_string());
        }
        let mut audit = promised.audit(master)?;
        audit.doubled += jobs.len() - distinct.len();
        Ok((ledger, audit))
    }
}
