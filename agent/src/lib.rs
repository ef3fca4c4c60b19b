//! The agent, which is process 1 of every Redis and Sentinel container. An init container copies it there.
//!
//! It needs neither the controller, the API server, a shell nor anything else in the image.
//!
//! A container's life goes through three modules: `boot` writes the configuration, `supervise` runs the server, and
//! `handover` is the pre-stop hook. `probe` answers the kubelet meanwhile. All of them learn about the instance
//! from `pod`, and keep their files through `volume`. `repair` replaces a replica's incomplete data, and
//! `certificates` and `tls_terminator` renew TLS without disconnecting clients.

mod boot;
mod certificates;
mod handover;
mod pod;
mod probe;
#[cfg(test)]
mod real_server_tests;
mod repair;
mod supervise;
pub mod tls_terminator;
mod volume;

pub use boot::awaits_successor;
pub use boot::config::NOBODY;
pub use handover::steps::{HandoverResult, HandoverStep, HandoverSteps, ReplicaFitness, stray_masters};
pub use handover::stop;
pub use probe::{alive, ready};
pub use supervise::launch;
pub use supervise::replica::{ReplicaStep, master_to_follow};
