//! Explains why a TLS handshake fails. Each message names the cause and the fix, and stays the same while the cause
//! does.

use rustls::{AlertDescription, CertificateError, Error};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Failure {
    #[error("it does not answer with TLS; check that this is its tls-port")]
    NotTls,
    #[error("its certificate is from no CA that we trust; add that CA, or the missing intermediates")]
    UnknownIssuer,
    #[error("its certificate lacks the name {0}; add that as a subjectAltName")]
    WrongName(String),
    #[error("its certificate has expired or is not valid yet; renew it, or check the clocks")]
    OutOfDate,
    #[error("its certificate is not for this use; give it the usages server auth and client auth")]
    WrongUsage,
    #[error("its certificate is that of a CA; give it one that the CA has issued")]
    IsAuthority,
    #[error(
        "it wants a client certificate; give one with --backend-tls-cert-file and --backend-tls-key-file"
    )]
    WantsCertificate,
    #[error("it refuses our client certificate; give one that is current, and from a CA that it trusts")]
    RefusesCertificate,
    #[error("TLS fails ({0}); check its certificate, and that it speaks TLS 1.2 or 1.3")]
    Other(String),
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        use AlertDescription::{
            BadCertificate, CertificateExpired, CertificateRequired, CertificateUnknown, DecryptError,
            UnknownCA, UnsupportedCertificate,
        };
        match error {
            Error::InvalidMessage(_) => Self::NotTls,
            Error::InvalidCertificate(error) => error.into(),
            Error::AlertReceived(CertificateRequired) => Self::WantsCertificate,
            Error::AlertReceived(
                BadCertificate
                | CertificateExpired
                | CertificateUnknown
                | DecryptError
                | UnknownCA
                | UnsupportedCertificate,
            ) => Self::RefusesCertificate,
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<&CertificateError> for Failure {
    fn from(error: &CertificateError) -> Self {
        use CertificateError::{
            BadSignature, ExpiredContext, InvalidPurpose, InvalidPurposeContext, NotValidForNameContext,
            NotValidYetContext, UnknownIssuer,
        };
        match error {
            // A CA of the same name with another key gives the second.
            UnknownIssuer | BadSignature => Self::UnknownIssuer,
            NotValidForNameContext { expected, .. } => Self::WrongName(expected.to_str().into()),
            ExpiredContext { .. } | NotValidYetContext { .. } => Self::OutOfDate,
            InvalidPurpose | InvalidPurposeContext { .. } => Self::WrongUsage,
            other if other.to_string().contains("CaUsedAsEndEntity") => Self::IsAuthority,
            other => Self::Other(other.to_string()),
        }
    }
}
