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
mod report;
pub mod spread;

pub(crate) use context::Context;
use rolecall_api::names::Key;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::users::Users;
use tokio::sync::watch;

use crate::k8s::supervise::supervise;
use crate::k8s::ticker::Changes;
use crate::plan::objects::Objects;
use crate::plan::pass::PassInput;

/// The stages of one `operate` pass act on the instance through this.
#[derive(Clone, Copy)]
struct PassContext<'a> {
    context: &'a Context,
    key: &'a Key,
    objects: &'a Objects,
    membership: &'a Membership,
    users: &'a Users,
}

impl<'a> PassContext<'a> {
    fn new(context: &'a Context, input: &'a PassInput, users: &'a Users) -> Self {
        Self { context, key: &input.key, objects: &input.objects, membership: &input.membership, users }
    }
}

pub async fn when_leading(context: &Context, key: &Key, objects: watch::Receiver<Objects>, changes: Changes) {
    let mut leading = context.leading.subscribe();
    loop {
        let _ = leading.wait_for(|leading| *leading).await;
        let (applied, assessed) = (watch::Sender::new(None), watch::Sender::new(None));
        let lead = async {
            tokio::join!(
                supervise("apply", || apply::run(
                    context,
                    key,
                    objects.clone(),
                    assessed.subscribe(),
                    &applied
                )),
                supervise("operate", || operate::run(
                    context,
                    key,
                    objects.clone(),
                    changes.clone(),
                    applied.subscribe(),
                    &assessed
                )),
                supervise("report", || report::run(
                    context,
                    key,
                    objects.clone(),
                    changes.clone(),
                    applied.subscribe(),
                    assessed.subscribe()
                )),
            )
        };
        tokio::select! {
            biased;
            _ = leading.wait_for(|leading| !leading) => {}
            _ = lead => {}
        }
    }
}
