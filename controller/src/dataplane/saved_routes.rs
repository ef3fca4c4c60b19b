//! Saves the routes in a folder of the proxy's pod, so that a restarted container needs no API server.

use std::fs;
use std::path::PathBuf;

use rolecall_api::names::Key;
use serde_json::json;
use tracing::warn;

use super::fleet::InstanceRoute;
use super::freed_ports::FreedPorts;

/// This cannot be the name of a route's file, which has at least two dots.
const FREED_FILE: &str = "freed.json";

/// Without a folder, nothing is kept.
pub(super) struct SavedRoutes(pub Option<PathBuf>);

impl SavedRoutes {
    pub fn routes(&self) -> Vec<InstanceRoute> {
        let files = self.0.iter().flat_map(fs::read_dir).flatten().flatten();
        files.filter_map(|file| serde_json::from_slice(&fs::read(file.path()).ok()?).ok()).collect()
    }

    pub fn keep_route(&self, route: &InstanceRoute) {
        if let Some(Err(error)) = self.file(&route.key).map(|file| fs::write(file, json!(route).to_string()))
        {
            warn!(%error, "cannot save the route; a restart will need the API server");
        }
    }

    pub fn forget_route(&self, key: &Key) {
        self.file(key).map(fs::remove_file);
    }

    pub fn freed_ports(&self) -> FreedPorts {
        let bytes = self.0.as_ref().and_then(|folder| fs::read(folder.join(FREED_FILE)).ok());
        bytes.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default()
    }

    pub fn keep_freed_ports(&self, freed: &FreedPorts) {
        let save = |folder: &PathBuf| fs::write(folder.join(FREED_FILE), json!(freed).to_string());
        if let Some(Err(error)) = self.0.as_ref().map(save) {
            warn!(%error, "cannot save which ports were freed");
        }
    }

    fn file(&self, key: &Key) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(format!("{}.{}.json", key.namespace, key.name)))
    }
}
