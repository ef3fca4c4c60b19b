//! What only the holder of the lease does for an instance.
//!
//! Three loops, none of which waits for another: `apply` makes the objects, `tend` heals Redis and
//! Sentinel and runs switchovers and rollouts, and `report` writes what both found into the status.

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

/// An instance, as one pass of `tend` knows it.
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
