//! Reads certificates and keys from PEM. No error quotes its input.

use std::sync::Arc;
use std::time::SystemTime;

use humantime::format_rfc3339_seconds as date;
use itertools::Itertools;
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_cert::certificate::{CertificateInner, Raw, Version};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912::RSA_ENCRYPTION as RSA;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage};

use super::{Failure, PROVIDER};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("it holds no certificate; give it in PEM, which begins with -----BEGIN CERTIFICATE-----")]
    NoCertificate,
    #[error("a certificate in it is damaged or cut short; write it again")]
    Damaged,
    #[error("there is no whole private key; give it in PEM, without a passphrase")]
    NoKey,
    #[error(
        "the key is of a kind that is not supported; use ECDSA P-256 or P-384, Ed25519, or RSA of 2048 to 4096 bits"
    )]
    UnsupportedKey,
    #[error(
        "the key is not that of the first certificate; give the pair, and put any CA after the certificate"
    )]
    WrongKey,
    #[error("the certificate is not of X.509 version 3; issue it again, with a subjectAltName")]
    OldVersion,
    #[error("a certificate in it has an RSA key of under 2048 bits; remove or replace that")]
    Weak,
    #[error("the certificate expired at {}; renew it", date(*.0))]
    Expired(SystemTime),
    #[error("the certificate is not valid until {}; wait, or check the clock", date(*.0))]
    Early(SystemTime),
    #[error("it holds no self-signed root that is valid now, and Redis trusts no other; add the root CA")]
    NoRoot,
    #[error("it is neither a DNS name nor an IP address; write a name that the certificates have")]
    BadName,
    #[error(transparent)]
    Refused(Failure),
}

/// A certificate with its intermediates and its private key.
#[derive(Clone)]
pub struct Certificate {
    pub(super) signer: Arc<CertifiedKey>,
    chain: Vec<Parsed>,
    key_pem: String,
}

/// A bundle of trusted CAs.
#[derive(Clone, Default)]
pub struct Authorities(Vec<Parsed>);

#[derive(Clone)]
struct Parsed {
    der: CertificateDer<'static>,
    begins: SystemTime,
    expires: SystemTime,
    is_self_issued: bool,
    may_sign: bool,
    is_version_3: bool,
    is_weak: bool,
}

impl Flaw {
    pub(super) fn other(error: impl ToString) -> Self {
        Self::Refused(Failure::Other(error.to_string()))
    }
}

impl Certificate {
    /// The chain and the key may be in the same text.
    pub fn parse(chain: &[u8], key: &[u8]) -> Result<Self, Flaw> {
        let chain = parse_all(chain)?;
        chain[0].is_version_3.then_some(()).ok_or(Flaw::OldVersion)?;
        // OpenSSL refuses the whole file for one, even if no chain needs it.
        chain[1..].iter().all(|it| !it.is_weak).then_some(()).ok_or(Flaw::Weak)?;
        let key = PrivateKeyDer::from_pem_slice(&without_marks(key)).map_err(|_| Flaw::NoKey)?;
        let label = match key {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        let key_pem = to_pem(label, key.secret_der());
        let key = PROVIDER.key_provider.load_private_key(key).map_err(|_| Flaw::UnsupportedKey)?;
        let signer = CertifiedKey::new(chain.iter().map(|it| it.der.clone()).collect(), key);
        match signer.keys_match() {
            Ok(()) => Ok(Self { signer: signer.into(), chain, key_pem }),
            Err(rustls::Error::InconsistentKeys(_)) => Err(Flaw::WrongKey),
            Err(error) => Err(Flaw::Refused(Failure::from(&error))),
        }
    }

    pub fn check_dates(&self, now: SystemTime) -> Result<(), Flaw> {
        self.chain[0].check_dates(now)
    }

    /// Returns the earliest expiry in its chain, ignoring any member that had expired before this was issued.
    pub fn expires(&self) -> SystemTime {
        let own = &self.chain[0];
        self.chain.iter().map(|it| it.expires).filter(|time| *time > own.begins).fold(own.expires, Ord::min)
    }

    /// Returns the certificate in DER, without its intermediates.
    pub fn own(&self) -> &[u8] {
        &self.chain[0].der
    }

    /// Returns the chain and the key, with nothing else that their files held.
    pub fn to_pem(&self) -> (String, &str) {
        (self.chain.iter().map(Parsed::to_pem).collect(), &self.key_pem)
    }

    pub(super) fn split(&self) -> (&CertificateDer<'static>, &[CertificateDer<'static>]) {
        (&self.signer.cert[0], &self.signer.cert[1..])
    }
}

impl Authorities {
    pub fn parse(bundle: &[u8]) -> Result<Self, Flaw> {
        let authorities = Self(parse_all(bundle)?);
        if authorities.roots().is_empty() { Err(Flaw::Damaged) } else { Ok(authorities) }
    }

    /// Succeeds if any CA is valid now, since a bundle may still hold old ones.
    pub fn check_dates(&self, now: SystemTime) -> Result<(), Flaw> {
        let checks = self.0.iter().map(|it| it.check_dates(now));
        checks.reduce(Result::or).unwrap_or(Err(Flaw::NoCertificate))
    }

    /// Returns when the last of the CAs expires.
    pub fn expires(&self) -> SystemTime {
        self.0.iter().map(|it| it.expires).fold(SystemTime::UNIX_EPOCH, Ord::max)
    }

    /// Returns the CAs at which OpenSSL too would end a chain. Unlike rustls, it checks their dates and constraints.
    pub fn roots_for(&self, certificate: &Certificate, now: SystemTime) -> Result<Self, Flaw> {
        let is_root = |it: &&Parsed| {
            it.is_self_issued && it.check_dates(now).is_ok() && (it.may_sign || *it.der == *certificate.own())
        };
        let roots: Vec<_> = self.0.iter().filter(is_root).cloned().collect();
        if roots.is_empty() { Err(Flaw::NoRoot) } else { Ok(Self(roots)) }
    }

    /// Returns the same text for the same certificates, in whatever order they came.
    pub fn to_pem(&self) -> String {
        self.0.iter().map(Parsed::to_pem).sorted().dedup().collect()
    }

    pub(super) fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.0.iter().map(|it| it.der.clone()));
        roots
    }
}

impl Parsed {
    fn new(der: CertificateDer<'static>) -> Option<Self> {
        let certificate = CertificateInner::<Raw>::from_der(&der).ok()?;
        let fields = certificate.tbs_certificate();
        let is_version_3 = fields.version() == Version::V3;
        let is_ca = fields.get_extension::<BasicConstraints>().ok().flatten().is_some_and(|(_, it)| it.ca);
        let usage = fields.get_extension::<KeyUsage>().ok().flatten();
        let key = fields.subject_public_key_info();
        Some(Self {
            begins: fields.validity().not_before.to_system_time(),
            expires: fields.validity().not_after.to_system_time(),
            is_self_issued: fields.issuer() == fields.subject(),
            may_sign: !is_version_3 || (is_ca && usage.is_none_or(|(_, usage)| usage.key_cert_sign())),
            is_version_3,
            is_weak: key.algorithm.oid == RSA && key.subject_public_key.raw_bytes().len() < 2048 / 8,
            der,
        })
    }

    fn check_dates(&self, now: SystemTime) -> Result<(), Flaw> {
        match now {
            _ if now < self.begins => Err(Flaw::Early(self.begins)),
            _ if now > self.expires => Err(Flaw::Expired(self.expires)),
            _ => Ok(()),
        }
    }

    fn to_pem(&self) -> String {
        to_pem("CERTIFICATE", &self.der)
    }
}

/// Fails unless there is at least one certificate.
fn parse_all(text: &[u8]) -> Result<Vec<Parsed>, Flaw> {
    let text = without_marks(text);
    let all = CertificateDer::pem_slice_iter(&text).map(|der| Parsed::new(der.ok()?));
    let all: Vec<_> = all.collect::<Option<_>>().ok_or(Flaw::Damaged)?;
    if all.is_empty() { Err(Flaw::NoCertificate) } else { Ok(all) }
}

/// A byte-order mark, an indent or a missing line end would hide the section behind it without a word.
fn without_marks(text: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(text).replace("-----BEGIN ", "\n-----BEGIN ");
    text.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]).collect::<String>().into()
}

fn to_pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(label, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}
