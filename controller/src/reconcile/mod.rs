//! Does the work that is only for the holder of the lease. The decisions are in `plan`, and the I/O is here.
//!
//! Each instance has three loops, and none waits for another:
//!
//! | Loop | Job | Tells the others |
//! |---|---|---|
//! | `apply` | Makes the Kubernetes objects match the spec | `Applied` |
//! | `operate` | Acts on the servers: recovery, settings, resizes, rollouts and switchovers | `Assessment` |
//! | `report` | Writes what those two found into the status, and records events | |
//!
//! The other modules serve the whole release. `lease` elects the leader, `crd_check` notices an outdated CRD, `spread`
//! moves pods apart, and `not_served` marks the instances when the release goes away.

mod apply;
mod context;
pub mod crd_check;
pub mod events;
pub mod lease;
pub mod not_served;
mod operate;
mod patch;
mod report;
pub mod spread;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
pub(crate) use context::Context;
use patch::patch_metadata;
use rolecall_api::names::{Component, Key};
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::users::Users;
use rolecall_redis::error::RedisResult;
use rolecall_redis::reply::Reply;
use rolecall_servers::snapshot::{self, TopologySnapshot};
use serde_json::Value;
use tokio::sync::watch;

use crate::k8s::supervise::supervise;
use crate::k8s::ticker::Changes;
use crate::plan::event::InstanceEvent;
use crate::plan::objects::Objects;
use crate::plan::outcomes::{Applied, Assessment};
use crate::plan::pass::PassInput;

/// The three loops of one instance share this, for as long as this pod holds the lease.
struct Leadership<'a> {
    context: &'a Context,
    key: &'a Key,
    objects: &'a watch::Receiver<Objects>,
    changes: &'a Changes,
    applied: watch::Sender<Option<Applied>>,
    assessed: watch::Sender<Option<Arc<Assessment>>>,
}

/// The stages of one `operate` pass act on the instance through this.
#[derive(Clone, Copy)]
struct PassContext<'a> {
    context: &'a Context,
    users: &'a Users,
    input: &'a Arc<PassInput>,
    // The rest are the parts of `input` that most stages read.
    key: &'a Key,
    objects: &'a Objects,
    membership: &'a Membership,
    snapshot: &'a TopologySnapshot,
}

impl<'a> PassContext<'a> {
    fn new(context: &'a Context, input: &'a Arc<PassInput>, users: &'a Users) -> Self {
        let PassInput { key, objects, membership, snapshot, .. } = &**input;
        Self { context, users, input, key, objects, membership, snapshot }
    }

    fn address(&self, component: Component, ordinal: usize) -> SocketAddr {
        self.membership.addresses(component)[ordinal]
    }

    /// Sends the commands to one member in one write, and returns the last reply.
    async fn send(&self, component: Component, ordinal: usize, commands: &[&[&str]]) -> RedisResult<Reply> {
        snapshot::command(self.address(component, ordinal), component, self.users, commands).await
    }

    async fn patch_resource(&self, metadata: Value) -> Result<()> {
        patch_metadata(&self.context.resources(self.key), &self.key.name, metadata).await
    }

    async fn record_event(&self, event: InstanceEvent) {
        events::publish(self.context, self.key, self.objects.resource_uid(), event).await;
    }
}

pub async fn when_leading(context: &Context, key: &Key, objects: watch::Receiver<Objects>, changes: Changes) {
    let mut leading = context.leading.subscribe();
    loop {
        let _ = leading.wait_for(|leading| *leading).await;
        let (applied, assessed) = (watch::Sender::new(None), watch::Sender::new(None));
        let leadership = Leadership { context, key, objects: &objects, changes: &changes, applied, assessed };
        let lead = async {
            tokio::join!(
                supervise("apply", || apply::run(&leadership)),
                supervise("operate", || operate::run(&leadership)),
                supervise("report", || report::run(&leadership)),
            )
        };
        tokio::select! {
            biased;
            _ = leading.wait_for(|leading| !leading) => {}
            _ = lead => {}
        }
    }
}
