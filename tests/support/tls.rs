//! A certificate in files, and the flags that name them.

use rolecall_sandbox::{ClientTls, Issued};
use tempfile::TempDir;

pub const NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

pub struct Files {
    pub issued: Issued,
    pub folder: TempDir,
}

impl Files {
    pub fn new(issued: &Issued) -> Self {
        let folder = tempfile::tempdir().unwrap();
        issued.write(folder.path()).unwrap();
        Self { issued: issued.clone(), folder }
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub fn client(&self) -> ClientTls {
        self.issued.client(NAMES[0]).unwrap()
    }

    pub fn listener_flags(&self) -> String {
        format!("--tls-cert-file {} --tls-key-file {}", self.path("tls.crt"), self.path("tls.key"))
    }

    pub fn backend_flags(&self) -> String {
        let pair = self.listener_flags().replace("--tls", "--backend-tls");
        format!("{pair} --backend-tls-ca-file {}", self.path("ca.crt"))
    }

    /// Makes a server use these in place of its own copies.
    pub fn server_config(&self) -> String {
        let [chain, key, roots] = ["tls.crt", "tls.key", "ca.crt"].map(|name| self.path(name));
        format!("tls-cert-file {chain}\ntls-key-file {key}\ntls-ca-cert-file {roots}\n")
    }
}
