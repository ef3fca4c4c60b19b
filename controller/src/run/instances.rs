//! Runs the loops of each instance that belongs to this release. No instance waits for another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use rolecall_api::names::{Key, RELEASE_ANNOTATION};
use rolecall_api::stored::users::User;
use rolecall_servers::switchover;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, error_span};

use crate::dataplane::fleet::InstanceRoute;
use crate::dataplane::{InstanceContext, endpoints, role_labels};
use crate::k8s::cache::Cache;
use crate::k8s::requests::call;
use crate::k8s::supervise::{ErrorLog, supervise};
use crate::plan::objects::Objects;
use crate::plan::ownership;
use crate::plan::ownership::SERVED_BY_ANNOTATION;
use crate::reconcile;
use crate::reconcile::Context;

const RETRY: Duration = Duration::from_secs(1);

pub async fn serve(context: &Arc<Context>, namespace: Option<&str>) {
    let cache = Cache::default();
    let selector = context.options.selector.as_deref().unwrap_or_default();
    tokio::join!(cache.fill(&context.client, namespace, selector), keep_running(context, &cache, namespace));
}

async fn keep_running(context: &Arc<Context>, cache: &Cache, namespace: Option<&str>) {
    let (mut changes, release) = (cache.listed.subscribe(), context.options.release_id());
    while !cache.is_synced() && changes.changed().await.is_ok() {}
    // The resource's uid is part of the key, so that a resource that is deleted and created again starts afresh.
    let mut tasks = BTreeMap::<(Key, Option<String>), AbortOnDropHandle<()>>::new();
    for round in 0_u64.. {
        let (mut earlier, mut served) = (std::mem::take(&mut tasks), BTreeMap::new());
        for (key, resource, objects) in cache.resources() {
            let id = (key.clone(), resource.uid());
            let is_serving = earlier.contains_key(&id) && context.fleet.changes(&key).is_some();
            if ownership::concerns(&resource, &release, is_serving) {
                let span = error_span!("instance", name = %key);
                served.insert(key.clone(), objects.clone());
                let start = || {
                    AbortOnDropHandle::new(tokio::spawn(run(context.clone(), key, objects).instrument(span)))
                };
                let task = earlier.remove(&id).unwrap_or_else(start);
                tasks.insert(id, task);
            }
        }
        drop(earlier);
        let is_elsewhere = |key: &Key| namespace.is_some_and(|namespace| key.namespace != namespace);
        {
            let mut all = context.served.lock();
            all.retain(|key, _| is_elsewhere(key));
            all.append(&mut served);
        }
        let keys: BTreeSet<_> = tasks.keys().map(|(key, _)| key).collect();
        context.fleet.retain(|key| is_elsewhere(key) || keys.contains(key));
        if round == 0 {
            // Yield, so that the new tasks have their routes by the time that this pod reports itself ready.
            tokio::task::yield_now().await;
            context.synced_namespaces.fetch_add(1, Ordering::Relaxed);
        }
        let _ = changes.changed().await;
    }
}

async fn run(context: Arc<Context>, key: Key, objects: watch::Receiver<Objects>) {
    let (context, key) = (&*context, &key);
    let is_ours = watch::Sender::new(false);
    let serve_while_ours = async {
        let mut is_ours = is_ours.subscribe();
        while is_ours.wait_for(|is_ours| *is_ours).await.is_ok() {
            tokio::select! {
                biased;
                _ = is_ours.wait_for(|is_ours| !is_ours) => {}
                () = Box::pin(serve_instance(context, key, &objects)) => return,
            }
        }
    };
    // The claim must be polled first. A release that takes over withdraws our endpoints only once, so a proxy that
    // listed itself again before it noticed the takeover would stay listed after it had stopped serving.
    tokio::join!(biased; supervise("claim", || claim(context, key, objects.clone(), &is_ours)), serve_while_ours);
}

async fn serve_instance(context: &Context, key: &Key, objects: &watch::Receiver<Objects>) {
    let changes = &watch::Sender::new(());
    let cx = InstanceContext { fleet: &context.fleet, publisher: &context.publisher, key, objects, changes };
    tokio::join!(
        supervise("route", || route(context, key, objects.clone(), changes)),
        supervise("endpoints", || endpoints::keep(cx)),
        supervise("labels", || role_labels::keep(cx, &context.labelling)),
        supervise("lead", || reconcile::when_leading(context, key, objects.clone(), changes.subscribe())),
    );
}

/// Keeps the annotations true, and `is_ours` true for as long as this release may serve. If another release wins or
/// takes over, the annotations change and this task is ended.
async fn claim(
    context: &Context,
    key: &Key,
    mut objects: watch::Receiver<Objects>,
    is_ours: &watch::Sender<bool>,
) {
    let (release, mut errors, mut has_served) = (context.options.release_id(), ErrorLog::default(), false);
    loop {
        let (resource, slices) = {
            let objects = objects.borrow_and_update();
            let slices =
                [key.master_service(), key.replica_service()].map(|name| objects.slices.get(&name).cloned());
            (objects.resource().cloned(), slices)
        };
        let resource = resource.filter(|it| ownership::concerns(it, &release, has_served));
        let annotation = |name| Some(resource.as_ref()?.annotations().get(name)?.as_str());
        let named = annotation(RELEASE_ANNOTATION);
        let rightful =
            ownership::rightful(named, &release, slices.iter().flatten().flat_map(|it| &it.endpoints));
        // A resource whose annotation was removed is served on while it is claimed again.
        let may_serve = resource.is_some() && rightful == release && (named.is_some() || has_served);
        is_ours.send_if_modified(|was| std::mem::replace(was, may_serve) != may_serve);
        has_served |= may_serve;
        let is_recorded = named.is_some() && annotation(SERVED_BY_ANNOTATION) == Some(rightful);
        let unrecorded = resource.as_ref().filter(|_| !is_recorded);
        if let Some(resource) = unrecorded {
            let annotations =
                json!({RELEASE_ANNOTATION: named.unwrap_or(&release), SERVED_BY_ANNOTATION: rightful});
            let patch = json!({"metadata": {"resourceVersion": resource.resource_version(), "annotations": annotations}});
            let api = context.resources(key);
            let claimed = call(api.patch(&key.name, &PatchParams::default(), &Patch::Merge(patch))).await;
            errors.about("claim the resource", claimed).await;
        }
        tokio::select! {
            Ok(()) = objects.changed() => {}
            () = sleep(RETRY), if unrecorded.is_some() => {}
            else => return,
        }
    }
}

/// Keeps the fleet's route for this instance current. If the membership or the Secret goes missing, the last route
/// stays.
async fn route(
    context: &Context,
    key: &Key,
    mut objects: watch::Receiver<Objects>,
    changes: &watch::Sender<()>,
) {
    let mut errors = ErrorLog::default();
    loop {
        let mut has_failed = false;
        let (membership, users) = {
            let objects = objects.borrow_and_update();
            (objects.membership(key), objects.users(key))
        };
        if let Some((membership, users)) = membership.zip(users) {
            let (probe_password, access) =
                (users.password(User::Probe).into(), switchover::access(&membership, &users));
            let route = InstanceRoute {
                key: key.clone(),
                membership,
                probe_password,
                needs_login: users.accounts.need_login(),
                tls: users.tls,
                access: Some(access),
            };
            has_failed = errors.about("serve clients", context.fleet.serve(route)).await.is_none();
        }
        tokio::select! {
            Ok(()) = objects.changed() => {}
            () = sleep(RETRY), if has_failed => {}
            () = pass_on_changes(context, key, changes) => sleep(RETRY).await,
        }
    }
}

/// Forwards the changes of the topology and of the peers, until the instance's monitor ends.
async fn pass_on_changes(context: &Context, key: &Key, changes: &watch::Sender<()>) {
    let (topology, mut peers) = (context.fleet.changes(key), context.publisher.peers.changes.subscribe());
    changes.send_replace(());
    let Some(mut topology) = topology else { return std::future::pending().await };
    loop {
        tokio::select! {
            changed = topology.changed() => if changed.is_err() {
                return;
            },
            Ok(()) = peers.changed() => {}
        }
        changes.send_replace(());
    }
}
