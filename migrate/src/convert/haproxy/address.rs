//! Parses the address and the options of a `server` or `bind` line.

use anyhow::{Context, Result, bail};

use super::file::{ConfigFile, ConfigLine};
use super::report::ConversionReport;
use super::words::is_listed;

/// The options that take no value, besides those that begin with `no-` or `force-`.
const SWITCHES: &str = "accept-proxy agent-check allow-0rtt backup check check-send-proxy check-ssl \
    check-via-socks4 default defer-accept disabled enabled linger non-stick prefer-client-ciphers send-proxy \
    send-proxy-v2 send-proxy-v2-ssl send-proxy-v2-ssl-cn ssl ssl-reuse stick strict-sni tfo tls-tickets \
    transparent v4v6 v6only via-socks4 generate-certificates strict-maxconn check-reuse-pool";
/// The usual options that take one value. It may be any word, also the name of another option.
const WITH_VALUE: &str = "addr alpn ca-file check-sni ciphers comment cookie crt downinter fall fastinter id init-addr \
    inter maxconn maxqueue name on-marked-down on-marked-up port resolve-opts resolve-prefer resolvers rise slowstart \
    sni source track verify verifyhost weight";

pub struct Address {
    /// The host is empty for every interface, and an IPv6 address has no brackets.
    pub host: String,
    pub port: Option<u16>,
}

impl Address {
    /// Returns `None` for an address that is not TCP, such as a Unix socket.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let (family, rest) = text.split_once('@').unwrap_or(("tcp", text));
        if rest.starts_with('/') || !["tcp", "tcp4", "tcp6", "ipv4", "ipv6"].contains(&family) {
            return Ok(None);
        }
        let (host, port) = rest.rsplit_once(':').filter(|_| !rest.ends_with(']')).unwrap_or((rest, ""));
        let host = match host.trim_start_matches('[').trim_end_matches(']') {
            "" | "*" if family.ends_with('6') => "::",
            "*" => "",
            host => host,
        };
        Ok(Some(Self { host: host.into(), port: (!port.is_empty()).then(|| parse_port(port)).transpose()? }))
    }
}

pub fn parse_port(text: &str) -> Result<u16> {
    match text.parse() {
        Ok(port @ 1..) if !text.starts_with('+') => Ok(port),
        _ => bail!("write one port from 1 to 65535, with no range or offset"),
    }
}

/// The options of a line. Later ones override earlier ones, and those that are never taken are named in a note.
#[derive(Clone)]
pub struct LineOptions<'a> {
    pub file: &'a ConfigFile,
    /// Each option's line, and the index of its name there.
    left: Vec<(&'a ConfigLine, usize)>,
}

impl<'a> LineOptions<'a> {
    pub fn new(file: &'a ConfigFile) -> Self {
        Self { file, left: Vec::new() }
    }

    /// Adds the words of `line` from `start` on.
    pub fn with(mut self, line: &'a ConfigLine, start: usize) -> Self {
        let mut index = start;
        while index < line.words.len() {
            let name = line.word(index);
            // An option also overrides the one that it negates, as no-ssl does ssl.
            let plain =
                |name: &'a str| if name == "enabled" { "disabled" } else { name.trim_start_matches("no-") };
            self.left.extract_if(.., |(line, index)| plain(line.word(*index)) == plain(name)).for_each(carry);
            self.left.push((line, index));
            index += option_length(line, index);
        }
        self
    }

    pub fn count(&self) -> usize {
        self.left.len()
    }

    pub fn switch(&mut self, name: &str) -> bool {
        self.take(name).is_some()
    }

    pub fn value(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name).map(|(line, index)| self.file.value(line, index + 1)).transpose()
    }

    pub fn port(&mut self) -> Result<Option<u16>> {
        let Some((line, index)) = self.take("port") else { return Ok(None) };
        parse_port(&self.file.value(line, index + 1)?).map(Some).with_context(|| line.place())
    }

    /// Takes the option only if it has this value.
    pub fn has(&mut self, name: &str, value: &str) -> bool {
        self.peek(name) == Some(value) && self.switch(name)
    }

    pub fn name_rest(self, report: &mut ConversionReport) {
        self.left.into_iter().for_each(|(line, index)| report.option(line, index));
    }

    /// Returns the option's value as it is written, without taking the option.
    pub fn peek(&self, name: &str) -> Option<&'a str> {
        let (line, index) = *self.left.iter().find(|(line, index)| line.word(*index) == name)?;
        Some(line.word(index + 1))
    }

    fn take(&mut self, name: &str) -> Option<(&'a ConfigLine, usize)> {
        let found = self.left.iter().position(|(line, index)| line.word(*index) == name)?;
        Some(self.left.remove(found)).inspect(|option| carry(*option))
    }
}

/// Returns how many words the option at `index` has. An unknown option never takes a known one for its value.
pub fn option_length(line: &ConfigLine, index: usize) -> usize {
    let is_switch =
        |word: &str| word.starts_with("no-") || word.starts_with("force-") || is_listed(SWITCHES, word);
    let (name, next) = (line.word(index), line.word(index + 1));
    let is_next_an_option = is_switch(next) || is_listed(WITH_VALUE, next);
    if is_switch(name) || (is_next_an_option && !is_listed(WITH_VALUE, name)) { 1 } else { 2 }
}

fn carry((line, index): (&ConfigLine, usize)) {
    line.carry_at(index, option_length(line, index));
}
