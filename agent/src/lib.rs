//! What rolecall does inside a Redis or Sentinel pod, where an init container copies it.
//!
//! None of it needs the controller, the API server, a shell or anything else in the image.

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
