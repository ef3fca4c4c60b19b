//! A CA for tests.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256,
    PKCS_ECDSA_P384_SHA384, SignatureAlgorithm,
};

use rolecall_sandbox::Issued;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Authority {
    pub pem: String,
    root_pem: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Every authority has the same name, as a CA has when only its key is replaced.
    pub fn new() -> Result<Self> {
        Self::with_keys(&PKCS_ECDSA_P256_SHA256)
    }

    /// Returns an authority whose keys make a handshake take milliseconds, so that a few clients load a proxy.
    pub fn costly() -> Result<Self> {
        Self::with_keys(&PKCS_ECDSA_P384_SHA384)
    }

    fn with_keys(algorithm: &'static SignatureAlgorithm) -> Result<Self> {
        let (params, key) = (authority("root")?, KeyPair::generate_for(algorithm)?);
        let pem = params.self_signed(&key)?.pem();
        Ok(Self { root_pem: pem.clone(), pem, issuer: Issuer::new(params, key) })
    }

    pub fn intermediate(&self) -> Result<Self> {
        let (params, key) = (authority("intermediate")?, self.new_key()?);
        let pem = params.signed_by(&key, &self.issuer)?.pem();
        Ok(Self { root_pem: self.root_pem.clone(), pem, issuer: Issuer::new(params, key) })
    }

    /// Issues a certificate, whose first name is also its common name.
    pub fn issue(&self, names: &[&str]) -> Result<Issued> {
        self.issue_until(names, SystemTime::now() + DAY)
    }

    pub fn issue_until(&self, names: &[&str], expires: SystemTime) -> Result<Issued> {
        let (params, key) = (params(names[0], names, expires)?, self.new_key()?);
        let intermediate = if self.pem == self.root_pem { "" } else { &self.pem };
        let chain = params.signed_by(&key, &self.issuer)?.pem() + intermediate;
        Ok(Issued { chain, key: key.serialize_pem(), roots: self.root_pem.clone() })
    }

    fn new_key(&self) -> Result<KeyPair> {
        Ok(KeyPair::generate_for(self.issuer.key().algorithm())?)
    }
}

fn authority(name: &str) -> Result<CertificateParams> {
    let mut params = params(name, &[], SystemTime::now() + 30 * DAY)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    Ok(params)
}

fn params(common_name: &str, names: &[&str], expires: SystemTime) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>())?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = ((SystemTime::now() - DAY).into(), expires.into());
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}
