//! The incident that rolecall exists for: the master's node loses power, with a Sentinel and the
//! proxy that holds the lease on it, while clients write.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rolecall_sandbox::{Audit, Client, ClientTls, Ledger, Write, Writer, wait_for};
use rolecall_testkit::ask_sentinel;
use serde_json::json;

use crate::{Fault, Instance, eventually};

pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(3);
const SENTINEL_TIMEOUT: Duration = Duration::from_millis(300);
pub const NEW_CONNECTION_EVERY: Duration = Duration::from_millis(100);
pub const LONG_LIVED_PAUSE: Duration = Duration::from_millis(200);

/// An instance with two Redis pods, and writers that are added before the cut.
pub struct PowerCut<'a> {
    instance: &'a Instance<'a>,
    pub master: usize,
    pub node: String,
    writers: Vec<Writer>,
}

pub struct Outage<'a> {
    cut: PowerCut<'a>,
    pub at: Instant,
    /// The time from the promotion until only the new master has the role label.
    pub labels_after: Duration,
    power: Fault,
}

/// What one writer saw.
pub struct Outcome {
    pub ledger: Ledger,
    pub audit: Audit,
    pub cut_at: Instant,
    /// The first acknowledgement after the cut.
    pub resumed_at: Instant,
}

impl<'a> PowerCut<'a> {
    /// Moves the lease to the master's node.
    pub fn prepare(instance: &'a Instance<'a>) -> Result<Self> {
        let (namespace, master) = (instance.namespace, instance.master()?);
        let node = instance.node_of(&instance.pod(master))?;
        // After an earlier cut the controller moves a proxy back, which must not fall into this one.
        eventually("the proxies to be on different nodes", || {
            let proxies = namespace.list("pods -l app.kubernetes.io/component=proxy")?;
            proxies.iter().try_for_each(crate::expect_ready)?;
            let nodes: BTreeSet<_> = proxies.iter().map(|pod| pod["spec"]["nodeName"].as_str()).collect();
            ensure!(nodes.len() == proxies.len(), "two share a node");
            Ok(())
        })?;
        let on_node = |component: &str| {
            let pods = namespace.list(&format!(
                "pods -l app.kubernetes.io/component={component} --field-selector spec.nodeName={node}"
            ))?;
            let name = pods.first().and_then(|pod| pod["metadata"]["name"].as_str());
            name.map(str::to_owned).with_context(|| format!("{node} has no {component}"))
        };
        on_node("sentinel")?;
        let (proxy, lease) = (on_node("proxy")?, format!("lease/{}-rolecall", instance.name));
        namespace.patch(&lease, &json!({"spec": {"holderIdentity": proxy}}))?;
        let before = namespace.field(&lease, "/spec/renewTime")?;
        eventually("that proxy to renew the lease", || {
            let spec = namespace.get(&lease)?["spec"].take();
            ensure!(spec["holderIdentity"] == proxy && spec["renewTime"] != before, "{spec}");
            Ok(())
        })?;
        Ok(Self { instance, master, node, writers: Vec::new() })
    }

    /// Adds one writer on new connections and one on a long-lived connection, in that order.
    pub fn add_clients(
        &mut self,
        name: &str,
        connect: impl Fn() -> io::Result<Client> + Clone + Send + Sync + 'static,
    ) {
        self.add_new_connections(name, connect.clone());
        self.writers.push(Writer::start(&self.key(name), LONG_LIVED_PAUSE, connect));
    }

    pub fn add_new_connections(
        &mut self,
        name: &str,
        connect: impl Fn() -> io::Result<Client> + Send + Sync + 'static,
    ) {
        self.writers.push(Writer::start_on_new_connections(&self.key(name), NEW_CONNECTION_EVERY, connect));
    }

    pub fn add_sentinel_aware_clients(&mut self) -> Result<()> {
        let sentinels = (0..3).map(|ordinal| self.instance.address(&format!("rfs{ordinal}")));
        let connect = sentinel_aware(
            sentinels.collect::<Result<_>>()?,
            self.instance.password()?,
            self.instance.tls()?,
        );
        self.add_clients("sentinel", connect);
        Ok(())
    }

    /// Returns once the role labels have followed the promotion.
    pub fn cut(self) -> Result<Outage<'a>> {
        let successor = 1 - self.master;
        let replica = self
            .instance
            .connector(&format!("rfr{successor}"), CLIENT_TIMEOUT)
            .map(|connect| move || connect()?.info("role"))?;
        let all_write = || self.writers.iter().all(|writer| writer.so_far().acknowledged().count() >= 15);
        wait_for("every writer to write", || all_write().then_some(()))?;
        let mut at = Instant::now();
        let (power, promoted_at) = std::thread::scope(|scope| {
            let promotion = scope.spawn(|| {
                wait_for("the promotion", || {
                    replica().ok().filter(|role| role == "master").map(|_| Instant::now())
                })
            });
            let power = Fault::power_off(&self.node, || at = Instant::now())?;
            anyhow::Ok((power, promotion.join().ok().context("the thread panicked")??))
        })?;
        let are_right =
            || self.instance.labelled_masters().is_ok_and(|pods| pods == self.instance.pod(successor));
        wait_for("the role labels", || are_right().then_some(()))?;
        Ok(Outage { at, labels_after: promoted_at.elapsed(), power, cut: self })
    }

    fn key(&self, name: &str) -> String {
        format!("{name}-{}-{}", self.master, self.writers.len())
    }
}

impl Outage<'_> {
    pub fn wait_until_pod_is_terminating(&self) -> Result<()> {
        let pod = format!("pod/{}", self.cut.instance.pod(self.cut.master));
        eventually("the pod to be Terminating", || {
            self.cut.instance.namespace.field(&pod, "/metadata/deletionTimestamp")
        })
        .map(drop)
    }

    /// Stops the writers, powers the node on, and returns their outcomes in the order that they were added.
    pub fn end(self) -> Result<Vec<Outcome>> {
        let Self { cut, at, power, .. } = self;
        let now = Instant::now();
        let all_write = || cut.writers.iter().all(|writer| writer.so_far().resumed_after(now).is_some());
        wait_for("every writer to resume", || all_write().then_some(()))?;
        let ledgers: Vec<_> = cut.writers.into_iter().map(Writer::finish).collect();
        let mut master = cut.instance.member(1 - cut.master)?;
        drop(power);
        ledgers.into_iter().map(|ledger| Outcome::of(ledger, at, &mut master)).collect()
    }
}

impl Outcome {
    pub fn of(ledger: Ledger, cut_at: Instant, master: &mut Client) -> Result<Self> {
        // A reply that was on its way at the cut is no sign of recovery.
        let in_flight = cut_at + Duration::from_millis(500);
        let resumed_at =
            ledger.acknowledged().map(|write| write.ended).filter(|ended| *ended > in_flight).min();
        Ok(Self {
            audit: ledger.audit(master)?,
            cut_at,
            resumed_at: resumed_at.context("it never resumed")?,
            ledger,
        })
    }

    pub fn outage(&self) -> Duration {
        self.resumed_at - self.cut_at
    }

    /// Returns the writes that began after the first success, and failed.
    pub fn late_failures(&self) -> impl Iterator<Item = &Write> {
        self.ledger.writes.iter().filter(|write| !write.acknowledged && write.started > self.resumed_at)
    }
}

/// Connects as a Sentinel-aware client at its best would: it asks the Sentinels in turn, and skips one that has
/// been silent.
pub fn sentinel_aware(
    sentinels: Vec<SocketAddr>,
    password: Option<String>,
    tls: Option<ClientTls>,
) -> impl Fn() -> io::Result<Client> + Clone + Send + Sync {
    let sentinels = std::sync::Arc::new(Mutex::new(sentinels));
    move || {
        let client = Client::connect_within(find_master(&sentinels, tls.as_ref())?, CLIENT_TIMEOUT)?;
        client.secure(tls.as_ref())?.log_in(password.as_deref().map(str::as_bytes))
    }
}

fn find_master(sentinels: &Mutex<Vec<SocketAddr>>, tls: Option<&ClientTls>) -> io::Result<SocketAddr> {
    let lock = || sentinels.lock().unwrap_or_else(PoisonError::into_inner);
    lock().rotate_left(1);
    let turn = lock().clone();
    for sentinel in turn {
        match Client::connect_within(sentinel, SENTINEL_TIMEOUT)
            .and_then(|client| ask_sentinel(&mut client.secure(tls)?))
        {
            Ok(master) => return Ok(master),
            Err(_) if lock().len() > 2 => lock().retain(|other| *other != sentinel),
            Err(_) => {}
        }
    }
    Err(io::Error::other("no Sentinel answers"))
}
