//! The built binary against real Redis and Sentinel on loopback.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod bad_input;
mod clients;
mod commands;
mod convert;
mod crowds;
mod demo;
mod differential;
mod discovery;
mod durability;
mod exhaustion;
mod failover;
mod hold;
mod impostors;
mod incomplete;
mod interruptions;
mod limits;
mod logins;
mod moves;
mod partitions;
mod reads;
mod refused_writes;
mod rejections;
mod relay;
mod remote_clients;
mod render;
mod restart;
mod retries;
mod sharing;
mod sharing_faults;
mod shutdown;
mod switchover;
mod targets;
mod tls;
mod tls_terminator;
mod unfamiliar;
