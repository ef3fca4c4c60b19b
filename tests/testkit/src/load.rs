//! Clients of every kind at once, none of which reconnects or retries.
//!
//! Each knows what its next reply must be. So a write that is lost or doubled, a message that is
//! missed, or a wrong database or user is an error at the very next step.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, ensure};

use rolecall_sandbox::{Client, ClientTls, encode, wait_for};

/// A client that is never stopped stops by itself.
const MAX_STEPS: u64 = 2_000_000;
const PAUSE: Duration = Duration::from_millis(4);
const PIPELINE: u64 = 20;
const COUNT_SCRIPT: &str = "return redis.call('INCR', KEYS[1])";

/// The two addresses of one proxy.
#[derive(Clone, Copy)]
pub struct Connector {
    pub master: SocketAddr,
    pub reads: SocketAddr,
}

pub struct Load {
    shared: Arc<Shared>,
    steps: Vec<(String, Arc<AtomicU64>)>,
    password: Option<String>,
    tls: Option<ClientTls>,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    longest_stall_us: AtomicU64,
    errors: Mutex<Vec<String>>,
}

impl Load {
    /// Every server must have this user.
    pub const USER: [&str; 6] = ["load", "on", ">load-password", "~*", "&*", "+@all"];

    /// Starts the clients. What is sent through one proxy is received through the next. `password` is the default
    /// user's.
    pub fn start(doors: &[Connector], password: Option<&str>) -> Result<Self> {
        Self::start_over(None, doors, password)
    }

    pub fn start_over(tls: Option<ClientTls>, doors: &[Connector], password: Option<&str>) -> Result<Self> {
        let mut load =
            Self { shared: Arc::default(), steps: Vec::new(), password: password.map(Into::into), tls };
        for (index, (door, next)) in doors.iter().zip(doors.iter().cycle().skip(1)).enumerate() {
            load.add_counters(index, *door)?;
            load.add_messengers(index, *door, *next)?;
        }
        load.wait_for_progress()?;
        load.take_longest_stall();
        Ok(load)
    }

    /// Waits until every client has done two more steps. Fails on the first error that any has met.
    pub fn wait_for_progress(&self) -> Result<()> {
        let wanted: Vec<_> = self.steps.iter().map(|(_, steps)| steps.load(Relaxed) + 2).collect();
        for ((name, steps), wanted) in self.steps.iter().zip(wanted) {
            let errors = || self.shared.errors.lock().unwrap_or_else(PoisonError::into_inner).join("\n");
            wait_for(name, || (steps.load(Relaxed) >= wanted || !errors().is_empty()).then_some(()))?;
            ensure!(errors().is_empty(), errors());
        }
        Ok(())
    }

    /// Returns the slowest step since this was last called, among the clients that wait only for Redis.
    pub fn take_longest_stall(&self) -> Duration {
        Duration::from_micros(self.shared.longest_stall_us.swap(0, Relaxed))
    }

    pub fn clients(&self) -> usize {
        self.steps.len()
    }

    pub fn steps(&self) -> u64 {
        self.steps.iter().map(|(_, steps)| steps.load(Relaxed)).sum()
    }

    fn add_counters(&mut self, index: usize, door: Connector) -> Result<()> {
        let client = |load: &Self, kind: usize| load.connect(door.master, index + kind, kind);
        self.add(format!("incr-{index}"), client(self, 0)?, PAUSE, |client, key, n| {
            expect(client.run(&["INCR", key])?, n)
        });
        self.add(format!("pipeline-{index}"), client(self, 1)?, PAUSE, |client, key, n| {
            client.write_all(&encode(&["INCR", key]).repeat(PIPELINE as usize))?;
            ((n - 1) * PIPELINE + 1..=n * PIPELINE).try_for_each(|count| expect(client.next_text()?, count))
        });
        self.add(format!("multi-{index}"), client(self, 2)?, PAUSE, |client, key, n| {
            [&["MULTI"][..], &["INCR", key], &["INCR", key]]
                .iter()
                .try_for_each(|words| client.run(words).map(drop))?;
            expect(client.run(&["EXEC"])?, format!("{} {}", 2 * n - 1, 2 * n))
        });
        self.add(format!("eval-{index}"), client(self, 3)?, PAUSE, |client, key, n| {
            expect(client.run(&["EVAL", COUNT_SCRIPT, "1", key])?, n)
        });
        let mut by_digest = client(self, 4)?;
        let digest = by_digest.run(&["SCRIPT", "LOAD", &format!("{COUNT_SCRIPT} -- {index}")])?;
        self.add(format!("evalsha-{index}"), by_digest, PAUSE, move |client, key, n| {
            expect(client.run(&["EVALSHA", &digest, "1", key])?, n)
        });
        self.add(format!("large-{index}"), client(self, 5)?, 20 * PAUSE, |client, key, n| {
            let value = |n: u64| format!("{n:016}").repeat(1 << 16);
            let before = client.run(&["SET", key, &value(n), "GET"])?;
            expect((n == 1 || before == value(n - 1)).to_string(), true)
        });
        let mut named = self.connect(door.master, 2 + index, 0)?;
        named.run(&["CLIENT", "SETNAME", "its-name"])?;
        let identity = |client: &mut Client| {
            Ok::<_, io::Error>(client.run(&["ACL", "WHOAMI"])? + &client.run(&["CLIENT", "GETNAME"])?)
        };
        let first = identity(&mut named)?;
        self.add(format!("identity-{index}"), named, PAUSE, move |client, _, _| {
            expect(identity(client)?, &first)
        });

        client(self, 6)?.run(&["SET", &format!("read-{index}"), "there"])?;
        for style in [index, index + 1] {
            let mut reader = self.connect(door.reads, style, 6)?;
            wait_for("the replica", || {
                reader.run(&["GET", &format!("read-{index}")]).ok().filter(|it| it == "there")
            })?;
            self.add(format!("read-{index}"), reader, PAUSE, |client, key, _| {
                expect(client.run(&["GET", key])?, "there")
            });
        }
        Ok(())
    }

    /// The receivers come first, so that they miss nothing.
    fn add_messengers(&mut self, index: usize, from: Connector, to: Connector) -> Result<()> {
        let [queue, stream, channel] = ["queue", "stream", "channel"].map(|kind| format!("{kind}-{index}"));
        self.add(queue.clone(), self.connect(to.master, index, 7)?, Duration::ZERO, |client, key, n| {
            expect(client.run(&["BLPOP", key, "0"])?, format!("{key} {n}"))
        });
        for (address, style) in [(to.master, index + 1), (to.reads, index)] {
            self.add(stream.clone(), self.connect(address, style, 7)?, Duration::ZERO, |client, key, n| {
                let read = ["XREAD", "COUNT", "1", "BLOCK", "40000", "STREAMS", key, &format!("{}-1", n - 1)];
                expect(client.run(&read)?, format!("{key} {n}-1 n {n}"))
            });
        }
        for (address, style) in [(to.master, index), (to.master, index + 1), (to.reads, index)] {
            let mut subscriber = self.connect(address, style, 0)?;
            subscriber.run(&["SUBSCRIBE", &channel])?;
            self.add(channel.clone(), subscriber, Duration::ZERO, |client, key, n| {
                expect(client.next_text()?, format!("message {key} {n}"))
            });
        }
        self.add(
            format!("sender-{index}"),
            self.connect(from.master, index, 7)?,
            PAUSE,
            move |client, _, n| {
                let number = n.to_string();
                client.run(&["RPUSH", &queue, &number])?;
                client.run(&["XADD", &stream, &format!("{n}-1"), "n", &number])?;
                client.run(&["PUBLISH", &channel, &number]).map(drop)
            },
        );
        Ok(())
    }

    /// The style's two low bits choose the protocol and the user.
    fn connect(&self, address: SocketAddr, style: usize, database: usize) -> io::Result<Client> {
        let mut client = Client::connect(address)?
            .secure(self.tls.as_ref())?
            .log_in(self.password.as_deref().map(str::as_bytes))?;
        if style & 2 != 0 {
            client.run(&["AUTH", Self::USER[0], &Self::USER[2][1..]])?;
        }
        client.run(&["SELECT", &database.to_string()])?;
        if style & 1 != 0 { client.speak_resp3() } else { Ok(client) }
    }

    /// A client with no pause waits for another, so its steps are not timed.
    fn add(
        &mut self,
        key: String,
        mut client: Client,
        pause: Duration,
        step: impl Fn(&mut Client, &str, u64) -> io::Result<()> + Send + 'static,
    ) {
        let (shared, steps) = (self.shared.clone(), Arc::new(AtomicU64::new(0)));
        self.steps.push((key.clone(), steps.clone()));
        thread::spawn(move || {
            for n in (1..MAX_STEPS).take_while(|_| !shared.stop.load(Relaxed)) {
                let started = Instant::now();
                if let Err(error) = step(&mut client, &key, n) {
                    let through = client.stream.peer_addr().map(|it| it.to_string()).unwrap_or_default();
                    let mut errors = shared.errors.lock().unwrap_or_else(PoisonError::into_inner);
                    return errors.push(format!("{key}, through {through}, at step {n}: {error}"));
                }
                if !pause.is_zero() {
                    shared.longest_stall_us.fetch_max(started.elapsed().as_micros() as u64, Relaxed);
                }
                steps.store(n, Relaxed);
                thread::sleep(pause);
            }
        });
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
    }
}

fn expect(reply: String, wanted: impl ToString) -> io::Result<()> {
    let wanted = wanted.to_string();
    if reply == wanted { Ok(()) } else { Err(io::Error::other(format!("got {reply:?}, not {wanted:?}"))) }
}
