//! Starts the controller in a proxy pod, and is the only module that knows all of its loops.
//!
//! This file starts the loops that run once for each pod, and `instances` those that run for each instance.
//! Everything that talks to the API server runs on threads of its own, so it cannot stall a client.

mod instances;

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures::future::{OptionFuture, join_all};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::api::Api;
use parking_lot::Mutex;
use rolecall_api::names::Key;
use rolecall_api::resource::RedisFailoverStatus;
use tokio::sync::watch;

use crate::dataplane::fleet::Fleet;
use crate::dataplane::publisher::Publisher;
use crate::k8s::requests::{API_DEADLINE, call, client_with_runtime};
use crate::k8s::supervise::{ErrorLog, supervise};
use crate::k8s::throttle::Throttle;
use crate::options::ControllerOptions;
use crate::plan::objects::Objects;
use crate::plan::rollout::RolloutSlots;
use crate::reconcile::{Context, crd_check, lease, not_served, spread};

/// An unoptimised build copies an instance's large futures on the stack, and overflows the default 2 MiB.
const CONTROLLER_STACK_BYTES: usize = 16 << 20;

/// The pause between forced probes is this long for each instance.
const PROBE_PAUSE: Duration = Duration::from_millis(10);

pub struct Controller(Arc<Context>);

impl Controller {
    /// Call it on the runtime of the fleet's probes, so that the heartbeats stop when that runtime stalls.
    pub async fn start(
        options: ControllerOptions,
        fleet: Arc<Fleet>,
        peer_listener: TcpListener,
        max_rollouts: NonZeroUsize,
    ) -> Result<Self> {
        let (publisher, runtime) =
            Publisher::start(options.pod.clone(), options.release.clone(), peer_listener).await?;
        let context = Arc::new(Context {
            client: publisher.client.clone(),
            publisher,
            options,
            fleet,
            leading: watch::Sender::new(false),
            alive_at: watch::Sender::new(Instant::now()),
            started_at: Timestamp::now(),
            earlier_renewal: OnceLock::new(),
            crd_problem: watch::Sender::new(None),
            preempting: tokio::sync::Mutex::default(),
            applying: Throttle::default(),
            labelling: Throttle::default(),
            slots: Mutex::new(RolloutSlots::new(max_rollouts.get())),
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
            let api = Api::namespaced(client, &shared.options.pod.namespace);
            runtime.block_on(note_earlier_renewal(&shared, &api));
            runtime.block_on(supervise("lease", || lease::hold(&shared, api.clone())));
        })?;
        Ok(Self(context))
    }

    /// Whether this pod knows its instances and has had a look at each.
    pub fn is_ready(&self) -> bool {
        let knows = self.0.synced_namespaces.load(Ordering::Relaxed) > 0 || self.0.fleet.was_restored;
        knows && self.0.fleet.has_settled_once()
    }

    pub fn is_leader(&self) -> bool {
        *self.0.leading.borrow()
    }

    /// Returns the status that is stored in each resource, by `namespace/name`.
    pub fn statuses(&self) -> Vec<(String, RedisFailoverStatus)> {
        let served = self.0.served.lock();
        let status = |(key, objects): (&Key, &watch::Receiver<Objects>)| {
            Some((key.to_string(), RedisFailoverStatus::of(objects.borrow().resource()?)))
        };
        served.iter().filter_map(status).collect()
    }

    /// Gives up the lease, and waits until no Service sends new clients here. It returns false if the deadline passes
    /// first. Clients are served until the fleet is drained.
    pub async fn leave_services(&self) -> bool {
        self.0.publisher.leave_services().await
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
        supervise("peers", || context.publisher.follow_peers()),
        probe_when_a_peer_is_late(context),
        record_liveness(context),
        OptionFuture::from(context.options.spreads.then(|| supervise("spread", || spread::keep(context)))),
        supervise("CRD check", || crd_check::watch(context)),
    );
}

/// It retries for as long as the API server is away, since the lease cannot be taken then either.
async fn note_earlier_renewal(context: &Context, api: &Api<Lease>) {
    let mut errors = ErrorLog::default();
    while !*context.publisher.stopping.borrow() {
        let read = call(api.get_opt(&context.options.release)).await;
        if let Some(lease) = errors.about("read the lease", read).await {
            if let Some(renewed) = lease.and_then(|lease| lease.spec?.renew_time) {
                context.earlier_renewal.get_or_init(|| renewed.0);
            }
            return;
        }
    }
}

async fn record_liveness(context: &Context) {
    loop {
        context.alive_at.send_replace(Instant::now());
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

/// A proxy that has quorum withdraws a silent peer. Idle probes would go on reporting that quorum after this pod
/// was cut off.
async fn probe_when_a_peer_is_late(context: &Context) {
    let mut late_peers = context.publisher.peers.late_peers.subscribe();
    while late_peers.changed().await.is_ok() {
        context.fleet.prompt();
        // Many probes at once make this pod's own heartbeats late, and without a pause the pods would trigger each
        // other for ever.
        tokio::time::sleep(PROBE_PAUSE * context.fleet.size() as u32).await;
        late_peers.mark_unchanged();
    }
}
