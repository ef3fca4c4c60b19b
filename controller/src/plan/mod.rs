//! The controller's decisions, as pure functions. Nothing here sends a request, or imports another part of the
//! controller.
//!
//! Each module reads an instance's [`objects`] and what its servers said, and returns the next steps. The loops in
//! `reconcile` carry those steps out.
//!
//! | For the loop | Modules |
//! |---|---|
//! | `apply` | [`render`] makes the objects. [`stored`] and [`field_conflict`] say when to leave them alone |
//! | `operate` | [`pass`] orders the stages: [`bootstrap`], [`recovery`], [`settings`], [`resize`] with [`preemption`], [`replacement`] and [`rollout`] |
//! | `report` | [`status`] computes the conditions and the [`event`]s, from the other loops' [`outcomes`] |
//!
//! A new status condition goes in [`status`]. A new way for the controller to choose a master goes in [`recovery`], and
//! a new kind of work on the servers is a stage of [`pass`].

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
