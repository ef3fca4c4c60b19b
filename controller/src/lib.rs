//! The controller of `RedisFailover` resources, which runs inside every proxy pod.
//!
//! Each module imports only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | [`run`] | Starts the controller's threads, and the loops of each instance |
//! | [`manifest`] | Renders the objects of a manifest without a cluster |
//! | `reconcile` | What the holder of the lease does: it applies objects, acts on the servers and writes the status |
//! | [`dataplane`] | What every proxy pod does: it relays clients and publishes endpoints and role labels |
//! | [`k8s`] | Requests to the API server, and the cache of watched objects |
//! | [`plan`] | The decisions, as pure functions |

pub mod manifest;
pub mod run;

pub mod dataplane;
pub mod k8s;
pub mod options;
pub mod plan;
pub mod reconcile;
