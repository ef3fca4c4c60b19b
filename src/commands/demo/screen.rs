//! Prints what the demo's two writers see: a line for each half second, and then an audit of their ledgers.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use rolecall_proxy::topology::Status;
use rolecall_sandbox::{Client, Writer};
use tokio::sync::watch;
use tokio::time::sleep;

const WRITE_PAUSE: Duration = Duration::from_millis(10);
const FRAME: Duration = Duration::from_millis(500);
const BAR_WIDTH: usize = 13;

/// Unlike `println!`, it returns an error when the terminal is gone, so that we still clean up.
macro_rules! say {
    ($($text:tt)*) => { writeln!(io::stdout(), $($text)*)? };
}
pub(super) use say;

/// Each array has the default durability first, and then `Async`.
pub struct Screen {
    started: Instant,
    writers: [Writer; 2],
    /// Earlier lines have shown this many acknowledged writes.
    shown: [usize; 2],
    pub status: watch::Receiver<Status>,
}

impl Screen {
    pub fn start(proxies: [SocketAddr; 2], status: watch::Receiver<Status>) -> Result<Self> {
        say!(
            "  time  {:BAR_WIDTH$}  acked  failed    {:BAR_WIDTH$}  acked  failed    master",
            "default",
            "Async"
        );
        let writers = [("ledger", proxies[0]), ("async-ledger", proxies[1])]
            .map(|(key, proxy)| Writer::start(key, WRITE_PAUSE, move || Client::connect(proxy)));
        Ok(Self { started: Instant::now(), writers, shown: [0; 2], status })
    }

    pub async fn frames(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            sleep(FRAME).await;
            let [default, eager] = [0, 1].map(|side| {
                let ledger = self.writers[side].so_far();
                let acknowledged = ledger.acknowledged().count();
                let fresh = acknowledged - std::mem::replace(&mut self.shown[side], acknowledged);
                let bar = "#".repeat(fresh.div_ceil(4).min(BAR_WIDTH));
                format!("{bar:BAR_WIDTH$}  {acknowledged:5}  {:6}", ledger.failed())
            });
            let master = self.status.borrow().master.as_ref().map(|master| master.address.to_string());
            let master = master.as_deref().unwrap_or("none; the clients are held");
            say!("{:5.1}s  {default}    {eager}    {master}", self.started.elapsed().as_secs_f64());
        }
        Ok(())
    }

    /// Gives the time from the fault until the default's writer could write again, once it can.
    pub fn outage_after(&self, fault: Instant) -> Option<Duration> {
        Some(self.writers[0].so_far().resumed_after(fault)? - fault)
    }

    /// Stops the writers and audits their ledgers. It blocks.
    pub fn summarise(self, proxy: SocketAddr) -> Result<()> {
        let [default, eager] = self.writers.map(Writer::finish).map(|ledger| -> Result<_> {
            let audit = ledger.audit(&mut Client::connect(proxy)?)?;
            Ok([ledger.acknowledged().count(), ledger.failed(), audit.lost.len(), audit.doubled])
        });
        let rows = [
            ("acknowledged", ""),
            ("failed", "  (the client saw an error or a closed connection)"),
            ("lost", "  (acknowledged, but not on the master)"),
            ("doubled", ""),
        ];
        say!("\n                default  Async");
        for ((name, meaning), (default, eager)) in rows.into_iter().zip(default?.into_iter().zip(eager?)) {
            say!("  {name:12}  {default:7}  {eager:5}{meaning}");
        }
        Ok(())
    }
}
