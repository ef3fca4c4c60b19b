//! Volumes that lose what was not synced, as real disks do in a power cut. The lab's usual ones are plain folders.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;

use crate::{Namespace, lab, run};

const NODES: [&str; 3] = ["n1", "n2", "n3"];

/// An ext4 file system in a file for each node, which ends with its owner.
pub struct Disks<'a> {
    namespace: &'a Namespace,
    folder: TempDir,
}

impl<'a> Disks<'a> {
    /// Reserves a disk for the claim of each of that instance's three pods, which must not exist yet.
    pub fn for_claims(namespace: &'a Namespace, instance: &str) -> Result<Self> {
        let disks = Self { namespace, folder: tempfile::tempdir_in("/var/tmp")? };
        for (ordinal, node) in NODES.into_iter().enumerate() {
            let (file, path) = (disks.file(node), disks.folder.path().join(node));
            std::fs::create_dir(&path)?;
            run(Command::new("mkfs.ext4").arg("-q").arg(&file).arg("2G"), "")?;
            let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
            let spec = json!({
                "storageClassName": "local",
                "capacity": {"storage": "2Gi"},
                "accessModes": ["ReadWriteOnce"],
                "local": {"path": path},
                "claimRef": {"namespace": namespace.name, "name": format!("redis-data-rfr-{instance}-{ordinal}")},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
            });
            let metadata = json!({"name": format!("{}-{node}", namespace.name)});
            namespace.apply(
                json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}),
            )?;
            lab(&format!("attach {node} {} {}", file.display(), path.display()))?;
        }
        Ok(disks)
    }

    /// From now on nothing reaches the disks, not even what the kernel has yet to write.
    pub fn drop_unsynced_writes(&self) -> Result<()> {
        let fail = |node| lab(&format!("fail-disk {node} {}", self.folder.path().join(node).display()));
        NODES.into_iter().try_for_each(|node| fail(node).map(drop))
    }

    fn file(&self, node: &str) -> PathBuf {
        self.folder.path().join(format!("{node}.img"))
    }
}

impl Drop for Disks<'_> {
    fn drop(&mut self) {
        for node in NODES {
            let _ = lab(&format!("detach {node}"));
            let _ = self.namespace.kubectl(&format!("delete pv {}-{node} --wait=false", self.namespace.name));
        }
    }
}
