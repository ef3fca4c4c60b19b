//! What every proxy pod does in Kubernetes, whether or not it holds the lease.
//!
//! [`fleet`] relays each instance's clients, and [`role_labels`] keeps its pods' role labels true. [`endpoints`]
//! decides what its EndpointSlices should list, and [`publisher`] writes them. [`peers`] tells the publisher which
//! other proxies are alive. [`attach`] uses the same parts for pods that someone else runs.

pub mod attach;
pub mod endpoints;
pub mod fleet;
pub mod freed_ports;
pub mod peers;
pub mod publisher;
pub mod role_labels;
pub mod saved_routes;
pub mod slice_members;

use rolecall_api::names::Key;
use tokio::sync::watch;

use crate::plan::objects::Objects;

/// The loops that keep one instance's endpoints and role labels share this.
#[derive(Clone, Copy)]
pub struct InstanceContext<'a> {
    pub fleet: &'a fleet::Fleet,
    pub publisher: &'a publisher::Publisher,
    pub key: &'a Key,
    pub objects: &'a watch::Receiver<Objects>,
    pub changes: &'a watch::Sender<()>,
}
