//! A topology snapshot: what every Redis server and Sentinel of an instance said when all were asked at once.
//!
//! A member that fails to answer is part of the snapshot, and not an error. This file has the data, which the pure
//! planners read. `query` has the calls that fill it, and those that command one member.

mod query;

use std::net::SocketAddr;

pub use query::{ask_sentinel, ask_server, ask_tls, command, follow};
use rolecall_api::names::Component;
use rolecall_redis::error::RedisResult;
use rolecall_redis::info::ServerInfo;
use rolecall_redis::quorum::is_majority;
use rolecall_redis::sentinel::SentinelView;

/// The view of a Sentinel in a managed instance, where every member has an IP address.
pub type ManagedView = SentinelView<SocketAddr>;

/// Both lists are indexed by the pod's ordinal.
#[derive(Clone, Debug)]
pub struct TopologySnapshot {
    pub servers: Vec<RedisResult<ServerInfo>>,
    pub sentinels: Vec<RedisResult<SentinelState>>,
}

#[derive(Clone, Debug, Default)]
pub struct SentinelState {
    /// This is `None` until the Sentinel is told to monitor the instance's master.
    pub view: Option<ManagedView>,
    /// These are the names of any other masters that it monitors.
    pub other_names: Vec<String>,
}

impl TopologySnapshot {
    pub fn answering(&self) -> impl Iterator<Item = (usize, &ServerInfo)> + Clone {
        self.servers.iter().enumerate().filter_map(|(ordinal, server)| Some((ordinal, server.as_ref().ok()?)))
    }

    pub fn server(&self, ordinal: usize) -> Option<&ServerInfo> {
        self.servers.get(ordinal)?.as_ref().ok()
    }

    /// Returns the servers that say they are master.
    pub fn claimants(&self) -> impl Iterator<Item = (usize, &ServerInfo)> {
        self.answering().filter(|(_, server)| server.claims_master())
    }

    pub fn answers(&self, component: Component, ordinal: usize) -> bool {
        match component {
            Component::Redis => self.server(ordinal).is_some(),
            Component::Sentinel => matches!(self.sentinels.get(ordinal), Some(Ok(_))),
        }
    }

    /// Returns the views of the Sentinels that answered and monitor the instance's master.
    pub fn views(&self) -> impl Iterator<Item = &ManagedView> {
        self.views_by_ordinal().map(|(_, view)| view)
    }

    pub fn views_by_ordinal(&self) -> impl Iterator<Item = (usize, &ManagedView)> + Clone {
        let sentinels = self.sentinels.iter().enumerate();
        sentinels.filter_map(|(ordinal, sentinel)| Some((ordinal, sentinel.as_ref().ok()?.view.as_ref()?)))
    }

    /// Returns the master that a majority of all the Sentinels names.
    pub fn named(&self) -> Option<SocketAddr> {
        let mut masters = self.views().map(|view| view.master);
        let votes = |address| self.views().filter(|view| view.master == address).count();
        masters.find(|address| is_majority(votes(*address), self.sentinels.len()))
    }
}
