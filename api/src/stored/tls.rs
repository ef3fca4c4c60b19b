//! The certificates that an instance's proxies and servers use, and the steps that lead to new ones.
//!
//! They are stored in the internal Secret, and a pod reads them with the agent that it was created with. So a field
//! may be added, with a default, but none may be removed or change its meaning.

use std::time::SystemTime;

use anyhow::{Result, anyhow};
use rolecall_redis::tls::{Acceptor, Authorities, Certificate, Connector, Flaw};
use serde::{Deserialize, Serialize};

use crate::digest::sha256;

pub const KEY: &str = "tls.json";
/// This ACL user is switched off. Its key pattern records which certificates the running server has loaded.
pub const NOTE_USER: &str = "rolecall-trust";
/// Three entries of this size must fit in a Secret, beside an earlier bundle.
const MAX_ENTRY_BYTES: usize = 256 << 10;

/// An instance's certificates, in PEM that we have written, so that rustls and OpenSSL read the same.
#[derive(Clone, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tls {
    /// The name that every server is verified against, whichever address it is called at.
    pub name: String,
    pub chain: String,
    pub key: String,
    pub roots: String,
    pub checks_clients: bool,
}

impl Tls {
    /// Reads a Secret in cert-manager's layout. An error names the key that is at fault.
    pub fn check<'a>(
        entry: impl Fn(&str) -> Option<&'a [u8]>,
        name: String,
        checks_clients: bool,
        now: SystemTime,
    ) -> Result<Self> {
        let entry = |key: &str| match entry(key).filter(|bytes| !bytes.is_empty()) {
            Some(bytes) if bytes.len() <= MAX_ENTRY_BYTES => Ok(bytes),
            Some(_) => Err(anyhow!("{key} is over 256 KiB; leave out what is not needed")),
            None => Err(anyhow!("{key} is missing; give tls.crt, tls.key and ca.crt, as cert-manager does")),
        };
        let blame = |flaw: Flaw| match flaw {
            Flaw::NoKey | Flaw::UnsupportedKey | Flaw::WrongKey => anyhow!("tls.key: {flaw}"),
            _ => anyhow!("tls.crt: {flaw}"),
        };
        let certificate = Certificate::parse(entry("tls.crt")?, entry("tls.key")?).map_err(blame)?;
        certificate.check_dates(now).map_err(blame)?;
        let roots = Authorities::parse(entry("ca.crt")?).and_then(|all| all.roots_for(&certificate, now));
        let roots = roots.map_err(|flaw| anyhow!("ca.crt: {flaw}"))?;
        roots.verify_server(&certificate, &name, now).map_err(blame)?;
        if checks_clients {
            roots.verify_client(&certificate, now).map_err(blame)?;
        }
        let (chain, key) = certificate.to_pem();
        Ok(Self { name, chain, key: key.into(), roots: roots.to_pem(), checks_clients })
    }

    /// Returns the next step of a renewal. Servers at two neighbouring steps accept each other: first all trust
    /// both authorities, then all show the new certificate, and only then is trust withdrawn. So each step waits
    /// until every server has taken the one before.
    pub fn step_towards(&self, wanted: &Self) -> Self {
        let both = Authorities::parse([&*self.roots, &wanted.roots].concat().as_bytes());
        let roots = both.map_or_else(|_| wanted.roots.clone(), |both| both.to_pem());
        let checks_clients = self.checks_clients && wanted.checks_clients;
        let lenient = Self { roots, checks_clients, ..self.clone() };
        match () {
            () if lenient != *self => lenient,
            () if self.chain != wanted.chain => {
                Self { roots: lenient.roots, checks_clients, ..wanted.clone() }
            }
            () => wanted.clone(),
        }
    }

    /// Whether these certificates accept every peer that the others do.
    pub fn takes_all_of(&self, other: &Self) -> bool {
        other.roots.split_inclusive("-----END CERTIFICATE-----\n").all(|root| self.roots.contains(root))
            && (other.checks_clients || !self.checks_clients)
    }

    /// Returns a digest that identifies whom a server trusts.
    pub fn trust_note(&self) -> String {
        sha256(format!("{} {}", self.checks_clients, self.roots))[..32].into()
    }

    /// Returns a digest that identifies the certificate that a server shows when it calls others.
    pub fn chain_note(&self) -> String {
        sha256(&self.chain)[..32].into()
    }

    /// Returns the ACL rule of [`NOTE_USER`].
    pub fn note(&self) -> String {
        format!("~{}:{}", self.trust_note(), self.chain_note())
    }

    pub fn certificate(&self) -> Result<Certificate, Flaw> {
        Certificate::parse(self.chain.as_bytes(), self.key.as_bytes())
    }

    pub fn authorities(&self) -> Result<Authorities, Flaw> {
        Authorities::parse(self.roots.as_bytes())
    }

    pub fn acceptor(&self) -> Result<Acceptor, Flaw> {
        Acceptor::new(&self.certificate()?, Some(&self.authorities()?).filter(|_| self.checks_clients))
    }

    pub fn connector(&self) -> Result<Connector, Flaw> {
        self.connector_for(&self.name)
    }

    pub fn connector_for(&self, name: &str) -> Result<Connector, Flaw> {
        Connector::new(&self.authorities()?, Some(&self.certificate()?), Some(name))
            .map(Connector::never_logging_in)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rolecall_sandbox::Issued;
    use rolecall_testkit::Authority;

    use super::*;

    const NAME: &str = "rfrm-cache.shop.svc";

    fn check(chain: &str, key: &str, roots: &str, checks_clients: bool) -> Result<Tls> {
        let entries = [("tls.crt", chain), ("tls.key", key), ("ca.crt", roots)];
        let entry = |key: &str| entries.iter().find(|it| it.0 == key).map(|it| it.1.as_bytes());
        Tls::check(entry, NAME.into(), checks_clients, SystemTime::now())
    }

    fn from(authority: &Authority, checks_clients: bool) -> Tls {
        let Issued { chain, key, .. } = authority.issue(&[NAME]).unwrap();
        check(&chain, &key, &authority.pem, checks_clients).unwrap()
    }

    #[test]
    fn each_broken_secret_is_refused_with_its_key_and_its_cause() {
        let (root, other) = (Authority::new().unwrap(), Authority::new().unwrap());
        let middle = root.intermediate().unwrap();
        let [good, misnamed, deep] =
            [root.issue(&[NAME]), root.issue(&["rfrm-cache"]), middle.issue(&[NAME])].map(Result::unwrap);
        let expired = root.issue_until(&[NAME], SystemTime::now() - Duration::from_secs(5)).unwrap();
        for (chain, key, roots, error) in [
            (&good.chain, &good.key, &String::new(), "ca.crt is missing"),
            (&good.chain[..300].into(), &good.key, &root.pem, "tls.crt: a certificate in it is damaged"),
            (&good.chain, &misnamed.key, &root.pem, "tls.key: the key is not that of"),
            (&good.chain, &good.chain, &root.pem, "tls.key: there is no whole private key"),
            (&good.chain, &good.key, &other.pem, "tls.crt: its certificate is from no CA"),
            (&misnamed.chain, &misnamed.key, &root.pem, "lacks the name rfrm-cache.shop.svc"),
            (&expired.chain, &expired.key, &root.pem, "tls.crt: the certificate expired at"),
            (&deep.chain, &deep.key, &middle.pem, "ca.crt: it holds no self-signed root"),
        ] {
            let refusal = check(chain, key, roots, true).err().unwrap().to_string();
            assert!(refusal.contains(error), "{refusal}");
        }
        let untidy = format!("\u{feff}{}", deep.chain.replace('\n', "\r\n"));
        assert!(check(&untidy, &deep.key, &root.pem, true).unwrap().chain == deep.chain);
    }

    #[test]
    fn members_at_neighbouring_steps_always_take_each_other() {
        let authorities = [(); 2].map(|()| Authority::new().unwrap());
        let all = [(0, false), (0, false), (0, true), (1, false), (1, true)]
            .map(|(at, it)| from(&authorities[at], it));
        let takes = |one: &Tls, other: &Tls| {
            let (roots, shown) = (one.authorities().unwrap(), other.certificate().unwrap());
            roots.verify_server(&shown, NAME, SystemTime::now()).is_ok()
        };
        for (first, wanted) in all.iter().flat_map(|first| all.iter().map(move |wanted| (first, wanted))) {
            let mut current = first.clone();
            for _ in 0..3 {
                let next = current.step_towards(wanted);
                assert!(takes(&current, &next) && takes(&next, &current));
                // Only a step that takes trust away, or shows another certificate, waits for the members.
                assert!(next.takes_all_of(&current) || next == *wanted);
                assert!(!current.takes_all_of(&next) || next.roots.len() <= current.roots.len());
                current = next;
            }
            assert!(current == *wanted);
        }
        assert!(all[0].step_towards(&all[1]) == all[1], "a renewal takes one step");
    }
}
