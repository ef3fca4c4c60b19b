//! Parses and prints `HOST:PORT`, as users and Sentinels write it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    Address(SocketAddr),
    Name(String, u16),
}

/// No variant repeats the input, which may be a URL with a password in it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EndpointError {
    #[error("it is a URL; write HOST:PORT, and give any password in a password file")]
    Url,
    #[error("it has no port; write HOST:PORT")]
    NoPort,
    #[error("its port is not a number from 1 to 65535")]
    BadPort,
    #[error("an IPv6 address needs brackets and a port, as in [::1]:6379")]
    BareIpv6,
    #[error("its host is neither an IP address nor a DNS name")]
    BadHost,
}

impl Endpoint {
    /// `host` is an IP address without brackets, or a DNS name.
    pub fn new(host: &str, port: &str) -> Result<Self, EndpointError> {
        let port = port.parse().ok().filter(|port| *port != 0).ok_or(EndpointError::BadPort)?;
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok(Self::Address(SocketAddr::new(ip.to_canonical(), port)));
        }
        let is_name = host.len() <= 254
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
            && !host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        if !is_name {
            return Err(EndpointError::BadHost);
        }
        Ok(Self::Name(host.to_ascii_lowercase(), port))
    }

    /// Returns the host without brackets, as Redis takes it.
    pub fn host(&self) -> String {
        match self {
            Self::Address(address) => address.ip().to_string(),
            Self::Name(host, _) => host.clone(),
        }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Address(address) => address.port(),
            Self::Name(_, port) => *port,
        }
    }
}

/// Whether a bad address is only a host and perhaps a number, and so has no password in it.
pub fn is_safe_to_show(text: &str) -> bool {
    let (host, port) = text.rsplit_once(':').unwrap_or((text, ""));
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (is_name || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok())
        && port.len() <= 5
        && port.bytes().all(|byte| byte.is_ascii_digit())
}

impl TryFrom<Endpoint> for SocketAddr {
    type Error = EndpointError;

    fn try_from(endpoint: Endpoint) -> Result<Self, EndpointError> {
        let Endpoint::Address(address) = endpoint else { return Err(EndpointError::BadHost) };
        Ok(address)
    }
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let text = text.trim();
        if text.contains("://") || text.contains('@') {
            return Err(EndpointError::Url);
        }
        let (host, port) = text.rsplit_once(':').ok_or(EndpointError::NoPort)?;
        match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(ipv6) => Self::new(ipv6, port),
            None if host.contains(':') => Err(EndpointError::BareIpv6),
            None => Self::new(host, port),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_names_are_normalised() {
        for (text, shown) in [
            ("10.0.0.1:6379", "10.0.0.1:6379"),
            ("[0:0::1]:6379", "[::1]:6379"),
            ("[::ffff:10.0.0.1]:1", "10.0.0.1:1"),
            (" Redis_0.Example.:6380 ", "redis_0.example.:6380"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn each_mistake_has_its_own_error() {
        for (text, error) in [
            ("redis://:secret@host:6379", EndpointError::Url),
            ("host", EndpointError::NoPort),
            ("host:0", EndpointError::BadPort),
            ("host:65536", EndpointError::BadPort),
            ("::1:6379", EndpointError::BareIpv6),
            ("[::1]", EndpointError::BareIpv6),
            (":6379", EndpointError::BadHost),
            ("10.0.0.256:6379", EndpointError::BadHost),
            ("a b:6379", EndpointError::BadHost),
        ] {
            assert_eq!(text.parse::<Endpoint>(), Err(error), "{text}");
        }
    }
}
