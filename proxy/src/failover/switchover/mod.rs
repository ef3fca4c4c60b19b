//! A planned change of master, in which no write is lost and no client is disconnected.
//!
//! Safety rests on Redis's own FAILOVER command: it stops writes, waits for the target to have them all, and
//! demotes the master before the target is promoted. Everything else hides that from clients.
//!
//! One process, the `driver`, runs the `preflight` check and then directs the `proxies` over the coordination
//! `channel`. In each proxy a `participant` holds and moves the clients, and takes over if the driver dies. Both
//! use `finish` for the steps that need only the servers.
//!
//! Three files make the decisions, and do no I/O: `plan` says whether to begin and with which target, `steps` gives
//! the order of the steps, and `outcome` says how a switchover has ended or what would end it.
//!
//! A pause followed by SENTINEL FAILOVER would not do. It takes 130 to 280 ms, needs a `min-replicas-to-write` fence
//! that someone must later remove, cannot be called off, and closes the clients of every replica. A switchover
//! changes no setting, so an interrupted one leaves none to restore.
//!
//! Clients that bypass the proxies lose no write either: theirs wait and then get READONLY. But a PUBLISH that was
//! waiting succeeds on the old master only.

pub mod channel;
pub mod driver;
pub mod finish;
pub mod outcome;
pub mod participant;
pub mod plan;
pub mod preflight;
pub mod proxies;
pub mod steps;
