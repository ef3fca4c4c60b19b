//! Proxies listen to each other, since Kubernetes takes most of a minute to notice a dead node.
//!
//! Each repeats its pod's uid and its release to whoever connects. That tells it from a pod that has
//! since been given its address, and from the proxy of a release that an instance has left.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::api::Api;
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::slice_members::{Hearing, Identity, is_ready};
use crate::k8s::watcher::for_each_event;

const BEAT: Duration = Duration::from_millis(150);
/// Two beats.
const LATE: Duration = Duration::from_millis(300);
/// Five beats. A proxy that is withdrawn by mistake adds itself back.
pub const SILENCE: Duration = Duration::from_millis(750);
/// Nobody reads it. Linkerd holds a connection back for 10 s unless its client speaks first.
const OPENING: &[u8] = b"\0rolecall peer\r\n";
const MAX_LISTENERS: usize = 256;
const FORGET_AFTER: Duration = Duration::from_secs(60);

pub struct Peers {
    port: u16,
    release: String,
    ears: Mutex<BTreeMap<Identity, Ear>>,
    /// The slices that Kubernetes keeps for the release's own Service.
    listed: watch::Sender<Option<Store<EndpointSlice>>>,
    pub changes: watch::Sender<()>,
    /// Told as soon as a peer is late, which may be the first sign of a dead node.
    pub misses: watch::Sender<()>,
}

struct Ear {
    hearing: watch::Receiver<Hearing>,
    asked_at: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Peers {
    pub fn new(port: u16, release: String) -> Self {
        let (ears, listed, changes, misses) = Default::default();
        Self { port, release, ears, listed, changes, misses }
    }

    pub fn greeting(&self, uid: &str) -> String {
        format!("{uid} {}\n", self.release)
    }

    /// Starts to listen the first time that it is asked.
    pub fn hearing(&self, peer: &Identity) -> Hearing {
        let Ok(ip) = peer.address.parse() else { return Hearing::Silent };
        let mut ears = self.ears.lock().unwrap_or_else(PoisonError::into_inner);
        ears.retain(|_, ear| ear.asked_at.elapsed() < FORGET_AFTER);
        let ear = ears.entry(peer.clone()).or_insert_with(|| {
            let (sender, hearing) = watch::channel(Hearing::Unknown);
            let changes = self.changes.clone();
            let report = move |now| _ = changes.send_if_modified(|()| sender.send_replace(now) != now);
            let (address, greeting) = (SocketAddr::new(ip, self.port), self.greeting(&peer.uid));
            let task = tokio::spawn(listen(address, greeting, report, self.misses.clone()));
            Ear { hearing, asked_at: Instant::now(), _task: AbortOnDropHandle::new(task) }
        });
        ear.asked_at = Instant::now();
        *ear.hearing.borrow()
    }

    /// How Kubernetes lists that proxy. This is where our zone comes from, with no right to read nodes.
    pub fn as_listed(&self, uid: &str) -> Option<Endpoint> {
        let slices = self.listed.borrow().as_ref()?.state();
        let mut endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        endpoints.find(|endpoint| Identity::of(endpoint).uid == uid).cloned()
    }

    /// Every proxy of this release, as Kubernetes lists it.
    pub fn all_listed(&self) -> Vec<Endpoint> {
        let slices = self.listed.borrow().as_ref().map(Store::state).unwrap_or_default();
        slices.iter().flat_map(|slice| slice.endpoints.clone()).collect()
    }

    pub fn is_ready_for_kubernetes(&self, peer: &Identity) -> bool {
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

pub async fn beat(listener: TcpListener, greeting: String) {
    let (greeting, mut listeners) = (Arc::<str>::from(greeting), JoinSet::new());
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(BEAT).await;
            continue;
        };
        while listeners.try_join_next().is_some() {}
        if listeners.len() < MAX_LISTENERS {
            let greeting = greeting.clone();
            listeners.spawn(async move {
                while matches!(timeout(SILENCE, stream.write_all(greeting.as_bytes())).await, Ok(Ok(()))) {
                    sleep(BEAT).await;
                }
            });
        }
    }
}

async fn listen(address: SocketAddr, greeting: String, report: impl Fn(Hearing), misses: watch::Sender<()>) {
    let hear = async || {
        let (mut stream, mut heard) =
            (timeout(SILENCE, TcpStream::connect(address)).await??, vec![0; greeting.len()]);
        timeout(SILENCE, stream.write_all(OPENING)).await??;
        loop {
            {
                let mut beat = pin!(timeout(SILENCE, stream.read_exact(&mut heard)));
                match timeout(LATE, &mut beat).await {
                    Ok(read) => read??,
                    Err(_) => {
                        misses.send_replace(());
                        beat.await??
                    }
                };
            }
            if heard != greeting.as_bytes() {
                return anyhow::Ok(());
            }
            report(Hearing::Heard);
        }
    };
    loop {
        // However it ends, it means the same.
        let _ = hear().await;
        report(Hearing::Silent);
        sleep(BEAT).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_peer_is_heard_by_its_uid_until_it_stops() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peers = Peers::new(listener.local_addr().unwrap().port(), "shop/one".into());
        let beating = AbortOnDropHandle::new(tokio::spawn(beat(listener, peers.greeting("uid-1"))));
        let until = async |uid: &str, wanted| {
            let peer = Identity { uid: uid.into(), address: "127.0.0.1".into() };
            let heard = async {
                while peers.hearing(&peer) != wanted {
                    sleep(Duration::from_millis(5)).await;
                }
            };
            timeout(Duration::from_secs(45), heard).await.unwrap();
        };
        until("uid-1", Hearing::Heard).await;
        until("uid-2", Hearing::Silent).await;
        drop(beating);
        until("uid-1", Hearing::Silent).await;
    }

    #[tokio::test]
    async fn a_late_peer_is_told_of_before_it_counts_as_silent() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peers = Peers::new(listener.local_addr().unwrap().port(), "shop/one".into());
        let (peer, mut misses) =
            (Identity { uid: "uid-1".into(), address: "127.0.0.1".into() }, peers.misses.subscribe());
        let mut changes = peers.changes.subscribe();
        peers.hearing(&peer);
        let (mut stream, _) = listener.accept().await.unwrap();
        let spoken = timeout(Duration::from_secs(45), stream.read_u8()).await;
        spoken.expect("a mesh would wait for the client to speak first").unwrap();
        stream.write_all(peers.greeting("uid-1").as_bytes()).await.unwrap();
        changes.changed().await.unwrap();
        // From here on, the clock jumps from one timer to the next.
        tokio::time::pause();
        timeout(Duration::from_secs(45), misses.changed()).await.unwrap().unwrap();
        assert_eq!(peers.hearing(&peer), Hearing::Heard);
    }
}
