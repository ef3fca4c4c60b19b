//! The controller's decisions, as pure functions. Nothing here sends a request or reads a clock.
//!
//! Each plan reads an instance's [`objects`] and what its servers said, and returns the next steps. The stages in
//! `reconcile` carry those steps out.

pub mod bootstrap;
pub mod event;
pub mod field_conflict;
pub mod objects;
pub mod outcomes;
pub mod ownership;
pub mod pass;
pub mod placement;
pub mod pod_memory;
pub mod pod_state;
pub mod preemption;
pub mod recovery;
pub mod render;
pub mod replacement;
pub mod resize;
pub mod rollout;
pub mod settings;
pub mod spread;
pub mod status;
pub mod stored;
