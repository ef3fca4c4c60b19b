//! Notices changes to the Secrets that a spec names. They lack our label, so the cache does not have them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, PartialObjectMeta};
use kube::runtime::watcher::{self, Event};
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

/// Each Secret is also read now and then, so a watch that fails only delays a change.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct SecretWatch {
    watches: BTreeMap<String, AbortOnDropHandle<()>>,
    pub changed: Arc<Notify>,
}

impl SecretWatch {
    pub fn watch(&mut self, api: &Api<PartialObjectMeta<Secret>>, names: BTreeSet<&str>) {
        self.watches.retain(|name, _| names.contains(name.as_str()));
        for name in names {
            let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
            let start =
                || AbortOnDropHandle::new(tokio::spawn(follow(api.clone(), config, self.changed.clone())));
            self.watches.entry(name.into()).or_insert_with(start);
        }
    }
}

async fn follow(api: Api<PartialObjectMeta<Secret>>, config: watcher::Config, changed: Arc<Notify>) {
    let mut events = std::pin::pin!(watcher::watcher(api, config));
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init | Event::InitApply(_)) => {}
            Ok(_) => changed.notify_one(),
            Err(_) => sleep(PAUSE_AFTER_ERROR).await,
        }
    }
}
