//! What every proxy pod does in Kubernetes, lease or no lease.
//!
//! `cache` follows the API server. For each instance of this release, `fleet` relays its clients,
//! `endpoints` keeps its Services pointed at live proxies and `labels` keeps its role labels true.
//! All that talks to the API server runs on threads of its own, and none of it can stall a client.

pub(crate) mod cache;
mod endpoints;
pub(crate) mod events;
mod fleet;
mod instances;
mod labels;
pub(crate) mod membership;
pub(crate) mod not_served;
pub(crate) mod ownership;
mod peers;
mod ports;
pub(crate) mod presence;
pub(crate) mod pulse;
mod respread;
mod saved;
pub(crate) mod supervise;
mod throttle;
mod trim;

use std::collections::BTreeMap;
use std::net::{IpAddr, TcpListener};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
pub use fleet::{Fleet, Report};
use futures::future::{OptionFuture, join_all};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ApiResource, DynamicObject};
use kube::{Client, Config};
use presence::Presence;
use supervise::{Complaints, supervise};
use throttle::Throttle;
use tokio::runtime::Runtime;
use tokio::sync::watch;

use crate::Platform;
use crate::api::{RedisFailover, RedisFailoverStatus};
use crate::lead::{crd_check, lease};
use crate::names::Key;
use crate::rollout::Turns;

/// For every request but a watch. The client itself would wait for ever.
const API_DEADLINE: Duration = Duration::from_secs(5);

/// For endpoints and labels. The node that died may have run the API server that we were talking to.
pub(crate) const URGENT_DEADLINE: Duration = Duration::from_secs(1);

/// An unoptimised build copies an instance's large futures on the stack, and overflows the default 2 MiB.
const CONTROLLER_STACK_BYTES: usize = 16 << 20;

/// For each instance.
const PROMPT_PAUSE: Duration = Duration::from_millis(10);

pub struct Options {
    /// The name of this release's Deployment, Lease and Service.
    pub release: String,
    pub pod: OwnPod,
    /// `None` stands for all.
    pub namespaces: Vec<Option<String>>,
    /// Narrows the resources by their labels.
    pub selector: Option<String>,
    pub platform: Platform,
    /// Whether other instances' replicas may be evicted to make room for a master's resize.
    pub evicts_neighbours: bool,
    /// Whether Sentinels and proxies that share a node are moved once another node is free.
    pub spreads: bool,
    /// Where proxies listen for each other.
    pub peer_port: u16,
    /// Outlasts the container, and keeps the routes for a restart during an API outage.
    pub state_folder: Option<PathBuf>,
}

#[derive(Clone)]
pub struct OwnPod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub ip: IpAddr,
    pub node: String,
}

pub struct Controller(Arc<Context>);

/// What the tasks share.
pub(crate) struct Context {
    pub options: Options,
    pub client: Client,
    pub fleet: Arc<Fleet>,
    pub leading: watch::Sender<bool>,
    /// When the controller's thread last ran.
    pub alive_at: watch::Sender<Instant>,
    pub started_at: Timestamp,
    /// When the lease had last been renewed as this process started. After every proxy has died, nothing else says
    /// until when the stored statuses were kept true.
    pub earlier_renewal: OnceLock<Timestamp>,
    pub presence: Presence,
    /// What to tell users while the installed CRD lacks fields of ours.
    pub crd_problem: watch::Sender<Option<String>>,
    /// Held while evicting for a resize, or two could each take one of an instance's last two replicas.
    pub making_room: tokio::sync::Mutex<()>,
    pub applying: Throttle,
    labelling: Throttle,
    turns: Mutex<Turns>,
    /// Each instance's objects, for as long as it is served.
    served: Mutex<BTreeMap<Key, watch::Receiver<cache::Objects>>>,
    synced_namespaces: AtomicUsize,
}

impl Controller {
    /// [`Self::start_with`] no limit on rollouts.
    pub async fn start(options: Options, fleet: Arc<Fleet>, peer_listener: TcpListener) -> Result<Self> {
        Self::start_with(options, fleet, peer_listener, NonZeroUsize::MAX).await
    }

    /// Call it on the runtime of the fleet's probes, so that peers hear when that one stalls.
    pub async fn start_with(
        options: Options,
        fleet: Arc<Fleet>,
        peer_listener: TcpListener,
        most_rollouts: NonZeroUsize,
    ) -> Result<Self> {
        let (presence, runtime) =
            Presence::start(options.pod.clone(), options.release.clone(), peer_listener).await?;
        let context = Arc::new(Context {
            client: presence.client.clone(),
            presence,
            options,
            fleet,
            leading: watch::Sender::new(false),
            alive_at: watch::Sender::new(Instant::now()),
            started_at: Timestamp::now(),
            earlier_renewal: OnceLock::new(),
            crd_problem: watch::Sender::new(None),
            making_room: tokio::sync::Mutex::default(),
            applying: Throttle::default(),
            labelling: Throttle::default(),
            turns: Mutex::new(Turns::new(most_rollouts.get())),
            served: Mutex::default(),
            synced_namespaces: AtomicUsize::new(0),
        });
        let shared = context.clone();
        std::thread::Builder::new()
            .name("controller".into())
            .stack_size(CONTROLLER_STACK_BYTES)
            .spawn(move || runtime.block_on(run(&shared)))?;
        // When every instance of a fleet has work at once, a renewal would wait behind it for too long.
        let ((client, runtime), shared) = (client_with_runtime().await?, context.clone());
        std::thread::Builder::new().name("lease".into()).spawn(move || {
            runtime.block_on(note_earlier_renewal(&shared, client.clone()));
            runtime.block_on(supervise("lease", || lease::hold(&shared, client.clone())));
        })?;
        Ok(Self(context))
    }

    /// Whether this pod knows its instances and has had a look at each.
    pub fn is_ready(&self) -> bool {
        let knows = self.0.synced_namespaces.load(Ordering::Relaxed) > 0 || self.0.fleet.was_restored();
        knows && self.0.fleet.has_settled_once()
    }

    pub fn is_leader(&self) -> bool {
        *self.0.leading.borrow()
    }

    /// As the resources have it, by `namespace/name`.
    pub fn statuses(&self) -> Vec<(String, RedisFailoverStatus)> {
        let served = self.0.served.lock().unwrap_or_else(PoisonError::into_inner);
        let status = |(key, objects): (&Key, &watch::Receiver<cache::Objects>)| {
            Some((key.to_string(), RedisFailoverStatus::of(objects.borrow().resource()?)))
        };
        served.iter().filter_map(status).collect()
    }

    /// Leaves the Services and gives up the lease. Clients are served until the fleet is drained.
    pub fn stop(&self) {
        self.0.presence.stop();
    }

    /// Waits, after [`Self::stop`], until no Service sends new clients here or the API server has had its time.
    pub async fn has_left_services(&self) -> bool {
        self.0.presence.has_left_services().await
    }

    /// Call it once the clients are drained. If no other proxy is left, it says so in each instance's status.
    pub async fn report_if_last(&self) {
        let marked = tokio::time::timeout(API_DEADLINE, not_served::mark_if_last(&self.0)).await;
        if let Err(error) = marked.context("the API server is too slow").flatten() {
            // This is usual after `helm uninstall`, whose hook has done it, and which has removed our rights.
            tracing::info!("no other proxy is left, and the statuses may not say so: {error:#}");
        }
    }
}

async fn run(context: &Arc<Context>) {
    let namespaces = context.options.namespaces.iter();
    tokio::join!(
        join_all(
            namespaces
                .map(|namespace| supervise("watches", || instances::serve(context, namespace.as_deref())))
        ),
        supervise("peers", || context.presence.follow_peers()),
        prompt_when_a_peer_is_late(context),
        show_life(context),
        OptionFuture::from(context.options.spreads.then(|| supervise("spread", || respread::keep(context)))),
        supervise("CRD check", || crd_check::watch(context)),
    );
}

/// It retries for as long as the API server is away, since the lease cannot be taken then either.
async fn note_earlier_renewal(context: &Context, client: Client) {
    let api = Api::<Lease>::namespaced(client, &context.options.pod.namespace);
    let mut complaints = Complaints::default();
    while !*context.presence.stopping.borrow() {
        if let Some(lease) =
            complaints.about("read the lease", call(api.get_opt(&context.options.release)).await).await
        {
            if let Some(renewed) = lease.and_then(|lease| lease.spec?.renew_time) {
                context.earlier_renewal.get_or_init(|| renewed.0);
            }
            return;
        }
    }
}

async fn show_life(context: &Context) {
    loop {
        context.alive_at.send_replace(Instant::now());
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

/// The client works only on that runtime.
async fn client_with_runtime() -> Result<(Client, Runtime)> {
    let mut config =
        Config::infer().await.context("cannot find the API server; run this in a pod, as the chart does")?;
    // Its retries would carry a stale decision on for minutes.
    config.default_retry = false;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let client = {
        let _on_its_runtime = runtime.enter();
        Client::try_from(config)?
    };
    Ok((client, runtime))
}

/// A proxy that has footing withdraws a silent peer. Resting probes would go on vouching for that footing
/// after this pod was cut off.
async fn prompt_when_a_peer_is_late(context: &Context) {
    let mut misses = context.presence.misses();
    while misses.changed().await.is_ok() {
        context.fleet.prompt();
        // So many probes make this pod's own beats late, and its peers would prompt it back for ever.
        tokio::time::sleep(PROMPT_PAUSE * context.fleet.size() as u32).await;
        misses.mark_unchanged();
    }
}

impl Options {
    /// As resources name it.
    pub(crate) fn release_id(&self) -> String {
        format!("{}/{}", self.pod.namespace, self.release)
    }
}

impl Context {
    pub fn api<K>(&self, key: &Key) -> Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &key.namespace)
    }

    pub fn turns(&self) -> MutexGuard<'_, Turns> {
        self.turns.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn resources(&self, namespace: Option<&str>) -> Api<DynamicObject> {
        resources(&self.client, namespace)
    }
}

/// They are untyped, so that one resource that does not parse cannot break the list of all.
fn resources(client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
    let (client, kind) = (client.clone(), ApiResource::erase::<RedisFailover>(&()));
    match namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &kind),
        None => Api::all_with(client, &kind),
    }
}

/// A request with a deadline. A refusal reads as the API server put it.
pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    call_within(API_DEADLINE, request).await
}

pub(crate) async fn call_within<T>(
    deadline: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(deadline, request).await {
        Err(_) => Err(anyhow!("the API server did not answer in {deadline:?}")),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => Err(Stale.into()),
        Ok(Err(kube::Error::Api(status))) => Err(Refused(status.code, status.message).into()),
        Ok(result) => Ok(result?),
    }
}

/// The API server's code and its words.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub(crate) struct Refused(u16, String);

impl Refused {
    pub fn code(error: &anyhow::Error) -> Option<u16> {
        error.downcast_ref::<Self>().map(|refused| refused.0)
    }
}

/// Someone else wrote first. It is routine: the cache will show what they wrote.
#[derive(Debug, thiserror::Error)]
#[error("the object changed meanwhile")]
pub(crate) struct Stale;
