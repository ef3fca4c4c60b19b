//! Saves the routes in a folder of the proxy's pod, so that a restarted container needs no API server.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rolecall_api::names::Key;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tracing::warn;

use super::fleet::InstanceRoute;
use super::freed_ports::FreedPorts;

/// This cannot be the name of a route's file, which has at least two dots.
const FREED_FILE: &str = "freed.json";

/// Without a folder, nothing is kept.
pub(super) struct StateFolder(pub Option<PathBuf>);

impl StateFolder {
    /// Returns `None` if the file is missing or damaged.
    pub fn load<T: DeserializeOwned>(&self, file: impl AsRef<Path>) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.as_ref()?.join(file)).ok()?).ok()
    }

    pub fn save(&self, file: &str, value: &impl Serialize) -> io::Result<()> {
        self.0.iter().try_for_each(|folder| fs::write(folder.join(file), json!(value).to_string()))
    }

    pub fn routes(&self) -> Vec<InstanceRoute> {
        let files = self.0.iter().flat_map(fs::read_dir).flatten().flatten();
        files.filter_map(|file| self.load(file.file_name())).collect()
    }

    pub fn keep_route(&self, route: &InstanceRoute) {
        if let Err(error) = self.save(&route_file(&route.key), route) {
            warn!(%error, "cannot save the route; a restart will need the API server");
        }
    }

    pub fn forget_route(&self, key: &Key) {
        self.0.as_ref().map(|folder| fs::remove_file(folder.join(route_file(key))));
    }

    pub fn freed_ports(&self) -> FreedPorts {
        self.load(FREED_FILE).unwrap_or_default()
    }

    pub fn keep_freed_ports(&self, freed: &FreedPorts) {
        if let Err(error) = self.save(FREED_FILE, freed) {
            warn!(%error, "cannot save which ports were freed");
        }
    }
}

fn route_file(key: &Key) -> String {
    format!("{}.{}.json", key.namespace, key.name)
}
