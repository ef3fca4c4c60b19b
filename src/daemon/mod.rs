//! What a process that serves clients needs besides the proxy itself.
//!
//! [`standalone`] starts and stops a proxy for one Redis. [`admin`] and [`prometheus`] serve the status and the metrics,
//! and [`restart`] hands the listening sockets to a new process.

pub mod admin;
pub mod memory;
pub mod prometheus;
pub mod restart;
pub mod standalone;
pub mod startup;
