//! A protocol under which no failover loses an acknowledged write, checked in every interleaving of a small instance.
//! The product does not run it yet.
//!
//! It is the in-sync set of Kafka, with the set kept in a CASPaxos register. Each half has a model of its own.
//!
//! | Module | Shows that |
//! |---|---|
//! | `replication` | Whichever server the record lets a driver promote has every acknowledged write |
//! | `witnesses` | The record behaves as one atomic register, although witnesses lose their disks |
//!
//! Neither model has a clock, so any process may freeze for any time between two steps, and no timeout matters for
//! safety. They say nothing about how soon a failover ends, about stale reads, or about the recovery from disks once
//! every holder's process is gone.
//!
//! Each module lists its rules. Each rule can be left out, and a test shows that the model then fails.

#![cfg(test)]

mod replication;
mod witnesses;

use std::fmt::Debug;
use std::hash::Hash;

use stateright::{Checker, HasDiscoveries, Model};

/// This is the name of the one property that each model must always have.
const SAFETY: &str = "safety";

/// Visits every state. It also fails unless the model reaches each of its `sometimes` properties.
fn assert_is_safe<M>(model: M)
where
    M: Model + Send + Sync + 'static,
    M::State: Clone + Debug + Hash + PartialEq + Send + Sync,
    M::Action: Clone + Debug + PartialEq + Send + Sync,
{
    let checker = model.checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

/// Prints one of the shortest sequences of steps that breaks the model.
fn assert_is_unsafe<M>(model: M)
where
    M: Model + Debug + Send + Sync + 'static,
    M::State: Clone + Debug + Hash + PartialEq + Send + Sync,
    M::Action: Clone + Debug + PartialEq + Send + Sync,
{
    let checker = model.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    let Some(path) = checker.discovery(SAFETY) else { panic!("{:?} is safe", checker.model()) };
    println!("{:?}\n    {:?}", checker.model(), path.into_actions());
}
