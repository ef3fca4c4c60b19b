//! Runs one proxy for each instance that this pod serves. Once started, a proxy needs nothing from Kubernetes.
//!
//! Each instance has two ports of its own, and all instances share the relay threads and the client limit.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use parking_lot::Mutex;
use rolecall_api::names::{Component, Key};
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::tls::Tls;
use rolecall_api::stored::users::User;
use rolecall_proxy::failover::{AdminAccess, SwitchoverActivity};
use rolecall_proxy::proxy::Proxy;
use rolecall_proxy::relay::{self, DurabilityStats, HandshakePolicy, Relay, Workers};
use rolecall_proxy::routing::ProxyPort;
use rolecall_proxy::topology::{Status, TopologyConfig};
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::transport::Transport;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, error_span, info};

use super::freed_ports::FreedPorts;
use super::saved_routes::StateFolder;
use crate::k8s::ticker::Changes;
use crate::options::ControllerOptions;
use crate::plan::render;

/// All that a proxy needs to serve an instance.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct InstanceRoute {
    pub key: Key,
    #[serde(rename = "roster")]
    pub membership: Membership,
    pub probe_password: String,
    #[serde(default)]
    pub needs_login: bool,
    #[serde(default)]
    pub tls: Option<Tls>,
    /// This is not saved, because its passwords can change the servers and routing does not need them.
    #[serde(skip)]
    pub access: Option<AdminAccess>,
}

pub struct Fleet {
    served: Mutex<BTreeMap<Key, ServedInstance>>,
    /// The leader remembers the ports that it has given out, so that two new instances do not get the same one.
    promised_ports: Mutex<BTreeMap<Key, u16>>,
    freed_ports: Mutex<FreedPorts>,
    workers: Arc<Workers>,
    handshake_policy: HandshakePolicy,
    probes: Handle,
    listen_ip: IpAddr,
    hold_timeout: Option<Duration>,
    saved: StateFolder,
    pub(crate) was_restored: bool,
    has_settled: AtomicBool,
    draining: AtomicBool,
}

struct ServedInstance {
    route: InstanceRoute,
    relay: Arc<Relay>,
    transport: Transport,
    expiries: Expiries,
    config: watch::Sender<TopologyConfig>,
    access: watch::Sender<Option<AdminAccess>>,
    follows_external_master: watch::Sender<bool>,
    status: watch::Receiver<Status>,
    changes: Changes,
    activity: SwitchoverActivity,
    prompt: Box<dyn Fn() + Send + Sync>,
    monitor: AbortOnDropHandle<std::convert::Infallible>,
}

/// The time at which each certificate expires, by the certificate's use.
pub type Expiries = Vec<(&'static str, SystemTime)>;

pub struct ProxyReport {
    /// The instance's name, as `namespace/name`.
    pub name: String,
    pub status: Status,
    pub relay: Arc<Relay>,
    pub expiries: Expiries,
}

impl Fleet {
    /// Serves at once the instances that an earlier container of this pod served. The probes run on the caller's
    /// runtime.
    pub fn start(
        options: &ControllerOptions,
        workers: Workers,
        hold_timeout: Option<Duration>,
        handshake_policy: HandshakePolicy,
    ) -> Self {
        let saved = StateFolder(options.state_folder.clone());
        let mut fleet = Self {
            served: Mutex::default(),
            promised_ports: Mutex::default(),
            freed_ports: Mutex::new(saved.freed_ports()),
            workers: Arc::new(workers),
            handshake_policy,
            probes: Handle::current(),
            listen_ip: rolecall_redis::socket::any_address(options.pod.ip),
            hold_timeout,
            saved,
            was_restored: false,
            has_settled: AtomicBool::new(false),
            draining: AtomicBool::new(false),
        };
        for route in fleet.saved.routes() {
            fleet.was_restored |= fleet.serve(route).is_ok();
        }
        fleet
    }

    pub fn reports(&self) -> Vec<ProxyReport> {
        let report = |(key, served): (&Key, &ServedInstance)| ProxyReport {
            name: key.to_string(),
            status: served.status.borrow().clone(),
            relay: served.relay.clone(),
            expiries: served.expiries.clone(),
        };
        self.served.lock().iter().map(report).collect()
    }

    /// See [`Relay::drain`].
    pub async fn drain(&self, limit: Duration) {
        self.draining.store(true, Ordering::Relaxed);
        let relays: Vec<_> = self.served.lock().values().map(|served| served.relay.clone()).collect();
        futures::future::join_all(relays.iter().map(|relay| relay.drain(limit))).await;
    }

    /// Starts serving an instance, or updates its route. Open connections survive every change except one of the
    /// port.
    pub fn serve(&self, route: InstanceRoute) -> Result<()> {
        let mut all = self.served.lock();
        let is_reusable = |served: &&mut ServedInstance| {
            served.route.membership.proxy_port == route.membership.proxy_port && !served.monitor.is_finished()
        };
        match all.get_mut(&route.key).filter(is_reusable) {
            Some(served) if served.route == route => return Ok(()),
            Some(served) => {
                served.expiries = self.set_up(&route, &served.relay, &served.transport)?;
                served.config.send_replace(route.topology());
                served.access.send_replace(route.access.clone());
                served.follows_external_master.send_replace(route.membership.follows_external_master);
                served.route = route.clone();
            }
            None => {
                ensure!(!self.draining.load(Ordering::Relaxed), "this proxy is stopping");
                all.remove(&route.key).inspect(|served| self.free_port(&served.route));
                let port = route.membership.proxy_port;
                ensure!(
                    self.freed_ports.lock().allows(port, &route.key, SystemTime::now()),
                    "port {port} was another instance's, whose clients may still come; delete this proxy's pod"
                );
                all.insert(route.key.clone(), self.open(route.clone())?);
            }
        }
        self.saved.keep_route(&route);
        Ok(())
    }

    pub fn retain(&self, keep: impl Fn(&Key) -> bool) {
        self.promised_ports.lock().retain(|key, _| keep(key));
        for (key, served) in self.served.lock().extract_if(.., |key, _| !keep(key)) {
            self.free_port(&served.route);
            info!(instance = %key, "no longer served");
            self.saved.forget_route(&key);
        }
    }

    /// Returns the membership in use, and what the probes have found out about its servers.
    pub fn view(&self, key: &Key) -> Option<(Membership, Status)> {
        self.served
            .lock()
            .get(key)
            .map(|served| (served.route.membership.clone(), served.status.borrow().clone()))
    }

    pub fn durability(&self, key: &Key) -> Option<DurabilityStats> {
        self.served.lock().get(key).map(|served| served.relay.stats().durability)
    }

    /// See [`Monitor::changes`].
    pub fn changes(&self, key: &Key) -> Option<Changes> {
        self.served.lock().get(key).map(|served| served.changes.clone())
    }

    /// Makes every probe ask at once, even if it is in its idle backoff.
    pub fn prompt(&self) {
        self.served.lock().values().for_each(|served| (served.prompt)());
    }

    pub fn size(&self) -> usize {
        self.served.lock().len()
    }

    /// See [`SwitchoverActivity::idle_generation`].
    pub fn quiet_period(&self, key: &Key) -> Option<u64> {
        self.served.lock().get(key).map_or(Some(0), |served| served.activity.idle_generation())
    }

    /// Returns the `current` port, or a free one if another instance has that port or had it lately.
    pub fn port_for(&self, key: &Key, current: Option<u16>) -> Option<u16> {
        let (served, mut promised) = (self.served.lock(), self.promised_ports.lock());
        let in_use = served.iter().map(|(key, served)| (key, served.route.membership.proxy_port));
        let others =
            in_use.chain(promised.iter().map(|(key, port)| (key, *port))).filter(|(other, _)| *other != key);
        let taken: Vec<_> = others.map(|(_, port)| port).collect();
        let (freed, now) = (self.freed_ports.lock(), SystemTime::now());
        let is_free = |port: &u16| !taken.contains(port) && freed.allows(*port, key, now);
        let port = current.into_iter().chain(render::proxy_ports(key)).find(is_free)?;
        promised.insert(key.clone(), port);
        Some(port)
    }

    /// This stays true once it has been true, so that an instance that is created later does not make the pod
    /// unready.
    pub fn has_settled_once(&self) -> bool {
        let is_settled = self.served.lock().values().all(|served| served.status.borrow().settled);
        self.has_settled.fetch_or(is_settled, Ordering::Relaxed) || is_settled
    }

    fn open(&self, route: InstanceRoute) -> Result<ServedInstance> {
        let (transport, access) = (Transport::default(), watch::Sender::new(route.access.clone()));
        let mut proxy = Proxy::new(
            transport.clone(),
            route.topology(),
            access.subscribe(),
            self.hold_timeout,
            self.workers.clone(),
        );
        let (monitor, relay) = (&mut proxy.monitor, proxy.relay.clone());
        monitor.rest_with(relay.activity());
        let expiries = self.set_up(&route, &relay, &transport)?;
        let first = route.membership.proxy_port;
        for (number, port) in [(first, ProxyPort::Master), (first + 1, ProxyPort::Read)] {
            let listener = relay::listen((self.listen_ip, number).into());
            relay.serve(listener.with_context(|| format!("cannot listen on port {number}"))?, port)?;
        }
        let span = error_span!(parent: None, "instance", name = %route.key);
        span.in_scope(|| info!(port = first, "serving"));
        let (config, status, changes) = (monitor.config(), monitor.status(), monitor.changes());
        let follows_external_master = monitor.follows_external_master();
        follows_external_master.send_replace(route.membership.follows_external_master);
        let (activity, prompt) = (proxy.participant.activity(), Box::new(monitor.prompter()));
        let monitor = AbortOnDropHandle::new(self.probes.spawn(proxy.run().instrument(span)));
        Ok(ServedInstance {
            route,
            relay,
            transport,
            expiries,
            config,
            access,
            follows_external_master,
            status,
            changes,
            activity,
            prompt,
            monitor,
        })
    }

    fn set_up(&self, route: &InstanceRoute, relay: &Relay, transport: &Transport) -> Result<Expiries> {
        let (tls, connector) = (route.tls.as_ref(), route.tls.as_ref().map(Tls::connector).transpose()?);
        relay.set_handshake_policy(HandshakePolicy {
            tls: tls.map(Tls::acceptor).transpose()?,
            login_timeout: self.handshake_policy.login_timeout.filter(|_| route.needs_login),
            ..self.handshake_policy
        });
        transport.secure_all(connector);
        relay.set_sharing(route.membership.share);
        relay.set_durability(route.membership.durability.unwrap_or_default());
        let Some(tls) = tls else { return Ok(Vec::new()) };
        Ok(vec![("server", tls.certificate()?.expires()), ("ca", tls.authorities()?.expires())])
    }

    fn free_port(&self, route: &InstanceRoute) {
        let mut freed = self.freed_ports.lock();
        freed.add(route.membership.proxy_port, route.key.clone(), SystemTime::now());
        self.saved.keep_freed_ports(&freed);
    }
}

impl InstanceRoute {
    fn topology(&self) -> TopologyConfig {
        let endpoints =
            |component| self.membership.addresses(component).into_iter().map(Endpoint::Address).collect();
        let login = Some(User::Probe.login(&self.probe_password));
        TopologyConfig {
            backends: endpoints(Component::Redis),
            sentinels: endpoints(Component::Sentinel),
            master_name: self.membership.master_name.clone(),
            sentinel_login: login.clone(),
            login,
            managed: true,
            ..TopologyConfig::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use rolecall_proxy::relay::Capacity;
    use rolecall_sandbox::{Port, wait_for};
    use serde_json::json;

    use super::*;
    use crate::options::OwnPod;
    use crate::plan::render::Platform;

    fn start(folder: &std::path::Path) -> Fleet {
        let (text, ip) = (String::new, rolecall_sandbox::loopback());
        let options = ControllerOptions {
            release: text(),
            pod: OwnPod { namespace: text(), name: text(), uid: text(), ip, node: text() },
            namespaces: Vec::new(),
            selector: None,
            platform: Platform::default(),
            evicts_neighbours: false,
            spreads: false,
            peer_port: 0,
            state_folder: Some(folder.into()),
        };
        let workers = Workers::start(Capacity::plan(1, 1, 1000).unwrap()).unwrap();
        Fleet {
            listen_ip: ip,
            ..Fleet::start(
                &options,
                workers,
                Some(rolecall_sandbox::WAIT_TIMEOUT),
                HandshakePolicy::default(),
            )
        }
    }

    fn two_ports() -> [Port; 2] {
        let ports = std::iter::repeat_with(|| [(); 2].map(|()| Port::reserve().unwrap())).take(100);
        ports.into_iter().find(|[one, two]| one.number() + 1 == two.number()).unwrap()
    }

    /// Returns a route with only the required fields.
    fn route_on(port: &Port, name: &str) -> InstanceRoute {
        let (key, membership) =
            (json!({"namespace": "n", "name": name}), json!({"proxyPort": port.number()}));
        serde_json::from_value(json!({"key": key, "roster": membership, "probe_password": ""})).unwrap()
    }

    #[tokio::test]
    async fn a_controller_loop_that_panics_while_it_changes_the_fleet_drops_no_client() {
        let (folder, [port, _next]) = (tempfile::tempdir().unwrap(), two_ports());
        let (fleet, has_panicked) = (start(folder.path()), AtomicBool::new(false));
        fleet.serve(route_on(&port, "first")).unwrap();
        let is_held = || (fleet.reports()[0].relay.stats().held == 1).then_some(());
        let _client = TcpStream::connect(port.address()).unwrap();
        wait_for("the client", is_held).unwrap();
        let keep = |_: &Key| has_panicked.swap(true, Ordering::Relaxed) || panic!("a bug");
        crate::k8s::supervise::supervise("faulty", || async { fleet.retain(keep) }).await;
        assert!(has_panicked.load(Ordering::Relaxed) && is_held().is_some());
    }

    #[tokio::test]
    async fn a_freed_port_stays_closed_to_other_instances_even_after_a_restart() {
        let (folder, [port, _next]) = (tempfile::tempdir().unwrap(), two_ports());
        let (start, route) = (|| start(folder.path()), |name| route_on(&port, name));
        let fleet = start();
        fleet.serve(route("first")).unwrap();
        TcpStream::connect(port.address()).unwrap();
        fleet.retain(|_| false);
        wait_for("the port to close", || TcpStream::connect(port.address()).err()).unwrap();
        for fleet in [fleet, start()] {
            assert_ne!(fleet.port_for(&route("second").key, Some(port.number())), Some(port.number()));
            assert!(fleet.serve(route("second")).unwrap_err().to_string().contains("was another instance's"));
            assert_eq!(fleet.port_for(&route("first").key, Some(port.number())), Some(port.number()));
        }
    }
}
