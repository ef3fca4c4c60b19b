//! Builds TLS settings from checked certificates. A server that rolecall connects to is always verified.
//! `certificates` reads and checks the PEM files, and `failure` explains a failed handshake.
//!
//! No session is resumed, so each new connection costs a whole handshake. Nothing checks for revocation.

mod certificates;
mod failure;

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

pub use certificates::{Authorities, Certificate, Flaw};
pub use failure::Failure;
use rustls::client::danger::ServerCertVerifier;
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

#[allow(
    deprecated,
    reason = "the other provider is a large C library, and adds only post-quantum key exchange"
)]
static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| rustls::crypto::ring::default_provider().into());

/// The TLS settings for connections that rolecall accepts.
#[derive(Clone)]
pub struct Acceptor(Arc<ServerConfig>);

/// The TLS settings for connections that rolecall opens.
#[derive(Clone)]
pub struct Connector {
    config: Arc<ClientConfig>,
    name: Option<ServerName<'static>>,
    /// Whether a server could take our certificate for a user.
    pub may_log_in: bool,
}

impl Acceptor {
    /// If `clients` is given, each client must present a certificate from one of those CAs.
    pub fn new(certificate: &Certificate, clients: Option<&Authorities>) -> Result<Self, Flaw> {
        let verifier = clients.map_or_else(|| Ok(WebPkiClientVerifier::no_client_auth()), client_verifier)?;
        let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(Flaw::other)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certificate.signer.clone())));
        // A resumed session skips the check of the certificate, which may have expired since.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Self(config.into()))
    }

    pub fn begin(&self) -> Result<Connection, rustls::Error> {
        ServerConnection::new(self.0.clone()).map(Into::into)
    }
}

impl Connector {
    /// Every server's certificate must have `name`, or else the name that the server is known by.
    pub fn new(servers: &Authorities, own: Option<&Certificate>, name: Option<&str>) -> Result<Self, Flaw> {
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(Flaw::other)?
            .with_root_certificates(servers.roots());
        let mut config = match own {
            Some(own) => {
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.signer.clone())))
            }
            None => builder.with_no_client_auth(),
        };
        config.resumption = Resumption::disabled();
        Ok(Self {
            config: config.into(),
            may_log_in: own.is_some(),
            name: name.map(server_name).transpose()?,
        })
    }

    /// Declares that the servers never log a certificate in as a user, which saves each connection a round trip.
    pub fn never_logging_in(self) -> Self {
        Self { may_log_in: false, ..self }
    }

    pub fn begin(&self, known_as: Option<&str>, ip: IpAddr) -> Result<Connection, rustls::Error> {
        let name = self.name.clone().or_else(|| server_name(known_as?).ok()).unwrap_or(ip.into());
        ClientConnection::new(self.config.clone(), name).map(Into::into)
    }
}

impl Authorities {
    /// Whether a [`Connector`] would take a server that shows this certificate.
    pub fn verify_server(&self, certificate: &Certificate, name: &str, now: SystemTime) -> Result<(), Flaw> {
        let verifier = WebPkiServerVerifier::builder_with_provider(self.roots().into(), PROVIDER.clone());
        let (own, rest) = certificate.split();
        let verifier = verifier.build().map_err(Flaw::other)?;
        let verified = verifier.verify_server_cert(own, rest, &server_name(name)?, &[], unix_time(now));
        verified.map(drop).map_err(|error| Flaw::Refused(Failure::from(&error)))
    }

    /// Whether an [`Acceptor`] would take a client that shows this certificate.
    pub fn verify_client(&self, certificate: &Certificate, now: SystemTime) -> Result<(), Flaw> {
        let (own, rest) = certificate.split();
        let verified = client_verifier(self)?.verify_client_cert(own, rest, unix_time(now));
        verified.map(drop).map_err(|error| Flaw::Refused(Failure::from(&error)))
    }
}

fn client_verifier(authorities: &Authorities) -> Result<Arc<dyn ClientCertVerifier>, Flaw> {
    let builder = WebPkiClientVerifier::builder_with_provider(authorities.roots().into(), PROVIDER.clone());
    builder.build().map_err(Flaw::other)
}

fn server_name(text: &str) -> Result<ServerName<'static>, Flaw> {
    ServerName::try_from(text.trim_end_matches('.').to_owned()).map_err(|_| Flaw::BadName)
}

fn unix_time(time: SystemTime) -> UnixTime {
    UnixTime::since_unix_epoch(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}
