//! Changes the master on purpose, with no write lost and no client disconnected.
//!
//! Safety rests on Redis's own FAILOVER command: it stops writes, waits for the target to have them
//! all, and demotes the master before the target is promoted. The rest hides that from clients.
//!
//! The `driver` and each proxy's `participant` talk through the `board`. `plan` decides whether to
//! begin and `outcome` how it went; both are pure. Whoever is left when the other dies does what `finish` says.

pub mod channel;
pub mod driver;
pub mod finish;
pub mod outcome;
pub mod participant;
pub mod plan;
pub mod preflight;
pub mod proxies;
pub mod steps;
