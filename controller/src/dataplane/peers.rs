//! Exchanges heartbeats between proxies, because Kubernetes takes most of a minute to notice a dead node.
//!
//! Each proxy repeats its pod's uid and its release to whoever connects. That tells it apart from a pod that has
//! since been given its address, and from the proxy of a release that an instance has left.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::api::Api;
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::slice_members::{Liveness, PodIdentity};
use crate::k8s::watcher::for_each_event;
use crate::plan::objects::is_ready;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(150);
/// A peer is late after two missed heartbeats.
const LATE_AFTER: Duration = Duration::from_millis(300);
/// A peer is silent after five missed heartbeats. A proxy that is withdrawn by mistake adds itself back.
pub const SILENT_AFTER: Duration = Duration::from_millis(750);
/// No proxy reads this, but Linkerd holds a connection back for 10 s unless its client speaks first.
const OPENING: &[u8] = b"\0rolecall peer\r\n";
const MAX_LISTENERS: usize = 256;
const FORGET_AFTER: Duration = Duration::from_secs(60);

pub struct Peers {
    port: u16,
    release: String,
    watchers: Mutex<BTreeMap<PodIdentity, PeerWatcher>>,
    /// The slices that Kubernetes keeps for the release's own Service.
    listed: watch::Sender<Option<Store<EndpointSlice>>>,
    /// This is notified when a peer changes, and when this pod begins to stop.
    pub changes: watch::Sender<()>,
    /// This is notified as soon as a peer is late, which may be the first sign of a dead node.
    pub late_peers: watch::Sender<()>,
}

struct PeerWatcher {
    liveness: watch::Receiver<Liveness>,
    asked_at: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Peers {
    pub fn new(port: u16, release: String) -> Self {
        let (watchers, listed, changes, late_peers) = Default::default();
        Self { port, release, watchers, listed, changes, late_peers }
    }

    pub fn heartbeat(&self, uid: &str) -> String {
        format!("{uid} {}\n", self.release)
    }

    /// Returns what is known of that peer. The first call for a peer starts watching it.
    pub fn liveness(&self, peer: &PodIdentity) -> Liveness {
        let Ok(ip) = peer.address.parse() else { return Liveness::Silent };
        let mut watchers = self.watchers.lock();
        watchers.retain(|_, watcher| watcher.asked_at.elapsed() < FORGET_AFTER);
        let watcher = watchers.entry(peer.clone()).or_insert_with(|| {
            let (sender, liveness) = watch::channel(Liveness::Unknown);
            let changes = self.changes.clone();
            let report = move |now| _ = changes.send_if_modified(|()| sender.send_replace(now) != now);
            let (address, heartbeat) = (SocketAddr::new(ip, self.port), self.heartbeat(&peer.uid));
            let task = tokio::spawn(watch_peer(address, heartbeat, report, self.late_peers.clone()));
            PeerWatcher { liveness, asked_at: Instant::now(), _task: AbortOnDropHandle::new(task) }
        });
        watcher.asked_at = Instant::now();
        *watcher.liveness.borrow()
    }

    /// Returns that proxy as Kubernetes lists it. A proxy learns its zone this way, without the right to read
    /// nodes.
    pub fn as_listed(&self, uid: &str) -> Option<Endpoint> {
        let slices = self.listed.borrow().as_ref()?.state();
        let mut endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        endpoints.find(|endpoint| PodIdentity::of(endpoint).uid == uid).cloned()
    }

    /// Returns every proxy of this release, as Kubernetes lists them.
    pub fn all_listed(&self) -> Vec<Endpoint> {
        let slices = self.listed.borrow().as_ref().map(Store::state).unwrap_or_default();
        slices.iter().flat_map(|slice| slice.endpoints.clone()).collect()
    }

    pub fn is_ready_for_kubernetes(&self, peer: &PodIdentity) -> bool {
        self.as_listed(&peer.uid).as_ref().is_some_and(is_ready)
    }

    pub async fn follow_kubernetes(&self, api: Api<EndpointSlice>, service: &str) {
        let mut writer = Writer::default();
        self.listed.send_replace(Some(writer.as_reader()));
        let selector = format!("kubernetes.io/service-name={service}");
        for_each_event(api, &selector, |event| {
            writer.apply_watcher_event(&event);
            self.changes.send_replace(());
        })
        .await;
    }
}

pub async fn send_heartbeats(listener: TcpListener, heartbeat: String) {
    let (heartbeat, mut listeners) = (Arc::<str>::from(heartbeat), JoinSet::new());
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(HEARTBEAT_INTERVAL).await;
            continue;
        };
        while listeners.try_join_next().is_some() {}
        if listeners.len() < MAX_LISTENERS {
            let heartbeat = heartbeat.clone();
            listeners.spawn(async move {
                while let Ok(Ok(())) = timeout(SILENT_AFTER, stream.write_all(heartbeat.as_bytes())).await {
                    sleep(HEARTBEAT_INTERVAL).await;
                }
            });
        }
    }
}

async fn watch_peer(
    address: SocketAddr,
    heartbeat: String,
    report: impl Fn(Liveness),
    late_peers: watch::Sender<()>,
) {
    let read_heartbeats = async || {
        let (mut stream, mut heard) =
            (timeout(SILENT_AFTER, TcpStream::connect(address)).await??, vec![0; heartbeat.len()]);
        timeout(SILENT_AFTER, stream.write_all(OPENING)).await??;
        loop {
            {
                let mut beat = pin!(timeout(SILENT_AFTER, stream.read_exact(&mut heard)));
                match timeout(LATE_AFTER, &mut beat).await {
                    Ok(read) => read??,
                    Err(_) => {
                        late_peers.send_replace(());
                        beat.await??
                    }
                };
            }
            if heard != heartbeat.as_bytes() {
                return anyhow::Ok(());
            }
            report(Liveness::Alive);
        }
    };
    loop {
        // Every way in which the connection can end means that the peer is silent.
        let _ = read_heartbeats().await;
        report(Liveness::Silent);
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_peer_is_heard_by_its_uid_until_it_stops() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peers = Peers::new(listener.local_addr().unwrap().port(), "shop/one".into());
        let beating =
            AbortOnDropHandle::new(tokio::spawn(send_heartbeats(listener, peers.heartbeat("uid-1"))));
        let until = async |uid: &str, wanted| {
            let peer = PodIdentity { uid: uid.into(), address: "127.0.0.1".into() };
            let heard = async {
                while peers.liveness(&peer) != wanted {
                    sleep(Duration::from_millis(5)).await;
                }
            };
            timeout(Duration::from_secs(45), heard).await.unwrap();
        };
        until("uid-1", Liveness::Alive).await;
        until("uid-2", Liveness::Silent).await;
        drop(beating);
        until("uid-1", Liveness::Silent).await;
    }

    #[tokio::test]
    async fn a_late_peer_is_told_of_before_it_counts_as_silent() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peers = Peers::new(listener.local_addr().unwrap().port(), "shop/one".into());
        let (peer, mut late_peers) =
            (PodIdentity { uid: "uid-1".into(), address: "127.0.0.1".into() }, peers.late_peers.subscribe());
        let mut changes = peers.changes.subscribe();
        peers.liveness(&peer);
        let (mut stream, _) = listener.accept().await.unwrap();
        let spoken = timeout(Duration::from_secs(45), stream.read_u8()).await;
        spoken.expect("a mesh would wait for the client to speak first").unwrap();
        stream.write_all(peers.heartbeat("uid-1").as_bytes()).await.unwrap();
        changes.changed().await.unwrap();
        // From here on, the clock jumps from one timer to the next.
        tokio::time::pause();
        timeout(Duration::from_secs(45), late_peers.changed()).await.unwrap().unwrap();
        assert_eq!(peers.liveness(&peer), Liveness::Alive);
    }
}
