//! Inspects and configures the running servers of one instance, as its internal users.
//!
//! The controller and the agent both use it. [`snapshot`] asks every server and Sentinel what it sees, [`settings`]
//! and [`acl`] change a running server, and [`switchover`] gives the proxy's switchover its addresses and logins.

pub mod acl;
pub mod saved_defaults;
pub mod settings;
pub mod snapshot;
pub mod switchover;
pub mod write_probes;
