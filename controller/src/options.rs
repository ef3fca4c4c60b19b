//! How a release of the controller was configured, and which pod this is.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::plan::render::Platform;

pub struct ControllerOptions {
    /// The name of this release's Deployment, Lease and Service.
    pub release: String,
    pub pod: OwnPod,
    /// The namespaces to serve. An entry of `None` stands for all namespaces.
    pub namespaces: Vec<Option<String>>,
    /// This label selector narrows the resources to serve.
    pub selector: Option<String>,
    pub platform: Platform,
    /// Whether other instances' replicas may be evicted to make room for a master's resize.
    pub evicts_neighbours: bool,
    /// Whether Sentinels and proxies that share a node are moved once another node is free.
    pub spreads: bool,
    /// The port on which proxies exchange heartbeats.
    pub peer_port: u16,
    /// This folder outlasts the container, and keeps the routes for a restart during an API outage.
    pub state_folder: Option<PathBuf>,
}

#[derive(Clone)]
pub struct OwnPod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub ip: IpAddr,
    pub node: String,
}

impl ControllerOptions {
    /// Returns the name of this release as the resources' annotations have it.
    pub(crate) fn release_id(&self) -> String {
        format!("{}/{}", self.pod.namespace, self.release)
    }
}
