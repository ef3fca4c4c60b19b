//! A certificate with its key and its CA, and a client's TLS settings.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::Result;
use rustls::client::Resumption;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

/// A certificate, its key and its CA, in PEM.
#[derive(Clone)]
pub struct Issued {
    pub chain: String,
    pub key: String,
    pub roots: String,
}

#[derive(Clone)]
pub struct ClientTls(Arc<ClientConfig>, ServerName<'static>);

impl Issued {
    /// Writes the files tls.crt, tls.key and ca.crt.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let files = [("tls.crt", &self.chain), ("tls.key", &self.key), ("ca.crt", &self.roots)];
        files.into_iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))
    }

    /// Returns the first certificate of the chain, in DER.
    pub fn own(&self) -> Result<Vec<u8>> {
        Ok(CertificateDer::from_pem_slice(self.chain.as_bytes())?.to_vec())
    }

    /// Returns the settings of a client that trusts these roots, expects that name and shows this certificate if
    /// asked.
    pub fn client(&self, name: &str) -> Result<ClientTls> {
        ClientTls::new(&self.roots, name, Some(self))
    }
}

impl ClientTls {
    pub fn new(roots: &str, name: &str, own: Option<&Issued>) -> Result<Self> {
        let certificates =
            |text: &str| CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates(roots)?);
        #[allow(deprecated, reason = "the proxy has the same provider")]
        let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(store);
        let mut config = match own {
            None => builder.with_no_client_auth(),
            Some(own) => builder.with_client_auth_cert(
                certificates(&own.chain)?,
                PrivateKeyDer::from_pem_slice(own.key.as_bytes())?,
            )?,
        };
        config.resumption = Resumption::disabled();
        Ok(Self(config.into(), name.to_owned().try_into()?))
    }

    pub(crate) fn begin(&self) -> io::Result<ClientConnection> {
        ClientConnection::new(self.0.clone(), self.1.clone()).map_err(io::Error::other)
    }
}
