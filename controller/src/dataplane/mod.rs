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
