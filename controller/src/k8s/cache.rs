//! Watches the API server, and groups the objects by the instance that they belong to.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{Api, DynamicObject};
use kube::runtime::watcher::Event;
use kube::{Client, Resource, ResourceExt};
use parking_lot::Mutex;
use rolecall_api::names::{INSTANCE_LABEL, Key};
use tokio::sync::watch;

use super::requests::{ApiObject, resources};
use super::trim;
use super::watcher::for_each_event;
use crate::plan::objects::{Named, Objects};

const KINDS: usize = 9;

/// The objects of one namespace, or of all namespaces.
#[derive(Default)]
pub struct Cache {
    instances: Mutex<BTreeMap<Key, watch::Sender<Objects>>>,
    /// This counts the kinds that have been listed. It is also notified when a resource changes.
    pub listed: watch::Sender<usize>,
}

impl Cache {
    pub async fn fill(&self, client: &Client, namespace: Option<&str>, selector: &str) {
        let own_name = |resource: &DynamicObject| resource.metadata.name.clone();
        let resources = resources(client, namespace);
        tokio::join!(
            self.follow(resources, selector, own_name, trim::nothing, |all| &mut all.resources),
            self.follow_ours(client, namespace, trim::nothing, |all| &mut all.config_maps),
            self.follow_ours(client, namespace, trim::nothing, |all| &mut all.secrets),
            self.follow_ours(client, namespace, trim::nothing, |all| &mut all.services),
            self.follow_ours(client, namespace, trim::stateful_set, |all| &mut all.stateful_sets),
            self.follow_ours(client, namespace, trim::nothing, |all| &mut all.budgets),
            self.follow_ours(client, namespace, trim::nothing, |all| &mut all.slices),
            self.follow_ours(client, namespace, trim::pod, |all| &mut all.pods),
            self.follow_ours(client, namespace, trim::nothing, |all| &mut all.claims),
        );
    }

    pub fn is_synced(&self) -> bool {
        *self.listed.borrow() == KINDS
    }

    /// Returns the instances whose resource exists.
    pub fn resources(&self) -> Vec<(Key, Arc<DynamicObject>, watch::Receiver<Objects>)> {
        let instances = self.instances.lock();
        let with_resource = |(key, objects): (&Key, &watch::Sender<Objects>)| {
            Some((key.clone(), objects.borrow().resource()?.clone(), objects.subscribe()))
        };
        instances.iter().filter_map(with_resource).collect()
    }

    async fn follow_ours<K: ApiObject + Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
        client: &Client,
        namespace: Option<&str>,
        trim: fn(&mut K),
        collection: fn(&mut Objects) -> &mut Named<K>,
    ) {
        let api =
            namespace.map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name));
        let instance = |object: &K| object.labels().get(INSTANCE_LABEL).cloned();
        self.follow(api, INSTANCE_LABEL, instance, trim, collection).await;
    }

    async fn follow<K: ApiObject>(
        &self,
        api: Api<K>,
        selector: &str,
        instance: impl Fn(&K) -> Option<String>,
        trim: fn(&mut K),
        collection: fn(&mut Objects) -> &mut Named<K>,
    ) {
        let key = |object: &K| Some(Key { namespace: object.namespace()?, name: instance(object)? });
        let (mut relisted, mut has_listed) = (BTreeMap::<Key, Named<K>>::new(), false);
        for_each_event(api, selector, |mut event| {
            if let Event::Apply(object) | Event::InitApply(object) = &mut event {
                trim(object);
            }
            let mut instances = self.instances.lock();
            let mut is_change = selector != INSTANCE_LABEL;
            match event {
                Event::Init => relisted.clear(),
                Event::InitApply(object) => {
                    key(&object)
                        .map(|key| relisted.entry(key).or_default().insert(object.name_any(), object.into()));
                    is_change = false;
                }
                Event::InitDone => {
                    relisted.keys().for_each(|key| _ = instances.entry(key.clone()).or_default());
                    for (key, objects) in instances.iter() {
                        objects.send_modify(|objects| {
                            *collection(objects) = relisted.remove(key).unwrap_or_default()
                        });
                    }
                    let is_first = !std::mem::replace(&mut has_listed, true);
                    self.listed.send_modify(|count| *count += usize::from(is_first));
                }
                Event::Apply(object) => {
                    let Some(key) = key(&object) else { return };
                    let file = |objects: &mut Objects| {
                        _ = collection(objects).insert(object.name_any(), object.into())
                    };
                    instances.entry(key).or_default().send_modify(file);
                }
                Event::Delete(object) => {
                    let Some(objects) = key(&object).and_then(|key| instances.get(&key)) else { return };
                    objects.send_modify(|objects| _ = collection(objects).remove(&object.name_any()));
                    instances
                        .retain(|_, objects| !objects.borrow().is_empty() || objects.receiver_count() > 0);
                }
            }
            self.listed.send_if_modified(|_| is_change);
        })
        .await;
    }
}
