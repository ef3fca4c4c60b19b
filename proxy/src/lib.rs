//! Finds the Redis master and relays clients to it. It knows nothing of Kubernetes.
//!
//! Each module imports only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | [`proxy`] | Puts one proxy together |
//! | [`failover`] | Changes which server is the master, and holds the relay meanwhile |
//! | [`relay`] | Accepts clients, and moves their bytes to the server that the routes name |
//! | [`topology`] | Probes Redis and Sentinel, selects the master, and publishes the routes |
//! | [`routing`] | Holds the current routes, and tells each connection what to do about them |
//! | [`session`] | Follows the state that a client's commands leave on its connection |
//! | [`resp`] | Finds where each command and reply ends |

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
