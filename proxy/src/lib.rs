//! Finds the Redis master and relays clients to it. Knows nothing of Kubernetes.
//!
//! [`topology`] watches Redis and Sentinel and publishes [`routes`]; [`relay`] follows them.
//! A [`switchover`] changes the master on purpose, and holds the relay meanwhile.

mod budget;
pub mod failover;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod proxy;
pub mod relay;
pub mod resp;
pub mod routing;
pub mod session;
pub mod topology;
