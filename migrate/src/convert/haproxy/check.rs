//! Works out what a backend's `tcp-check` rules ask, and whether they ask Redis or Sentinel.

use anyhow::{Context, Result, ensure};
use rolecall_api::text::is_alphanumeric_or;

use super::commands::{self, CheckCommand};
use super::file::{ConfigFile, ConfigLine, Section};
use super::report::ConversionReport;

const MAX_RULES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum CheckedRole {
    Master,
    Replica,
}

/// The rules from one `connect` to the next.
#[derive(Default)]
pub struct CheckExchange<'a> {
    pub connect: Option<&'a ConfigLine>,
    pub role: Option<CheckedRole>,
    /// The master's name, if it is Sentinel that is asked.
    pub group: Option<String>,
    pub login: Option<CheckLogin>,
    /// The rules that our probes replace.
    understood: Vec<&'a ConfigLine>,
    /// The replaced rules that expect more than a role.
    stricter: Vec<&'a ConfigLine>,
}

#[derive(Clone, PartialEq)]
pub struct CheckLogin {
    pub username: Option<Credential>,
    pub password: Credential,
}

#[derive(Clone, PartialEq)]
pub enum Credential {
    Literal(Vec<u8>),
    Variable(String),
    /// The value is a template's placeholder, or is put together at run time.
    Unknown,
}

pub fn exchanges<'a>(file: &'a ConfigFile, backend: &'a Section) -> Result<Vec<CheckExchange<'a>>> {
    // A section's own rules replace those of its defaults.
    let with_rules = file.lineage(backend).find(|section| section.has("tcp-check"));
    let rules: Vec<_> = with_rules.into_iter().flat_map(|section| section.all("tcp-check")).collect();
    ensure!(
        rules.len() <= MAX_RULES,
        "{}: write at most {MAX_RULES} tcp-check rules",
        backend.header.place()
    );
    rules.chunk_by(|_, next| next.word(1) != "connect").map(|rules| exchange(file, rules)).collect()
}

fn exchange<'a>(file: &ConfigFile, rules: &[&'a ConfigLine]) -> Result<CheckExchange<'a>> {
    let mut exchange = CheckExchange::default();
    let (mut sent, mut senders, mut has_variable, mut asks_role) = (Vec::new(), Vec::new(), false, false);
    for &rule in rules {
        match rule.word(1) {
            "connect" => exchange.connect = Some(rule),
            "comment" => exchange.understood.push(rule),
            "send" | "send-lf" | "send-binary" => {
                sent.extend(payload(rule).with_context(|| rule.place())?);
                has_variable |= rule.word(1) == "send-lf" || rule.words.iter().any(|word| word.has_variable);
                senders.push(rule);
                // A command may be spread over several rules.
                let Some(commands) = commands::parse(&sent).filter(|_| sent.ends_with(b"\n")) else {
                    ensure!(sent.len() < 64 << 10, "{}: the command does not end; add \\r\\n", rule.place());
                    continue;
                };
                asks_role |= commands.iter().any(|command| command[0].eq_ignore_ascii_case(b"role"));
                let known = commands.iter().filter(|it| exchange.learn(it, has_variable)).count();
                exchange.understood.extend(senders.drain(..).filter(|_| known == commands.len()));
                (sent, has_variable) = (Vec::new(), false);
            }
            "expect" => {
                let (is_negated, pattern) = expectation(rule);
                let role = role_in(&pattern, asks_role);
                exchange.role = match (role, is_negated) {
                    (Some(CheckedRole::Master), true) => Some(CheckedRole::Replica),
                    (Some(CheckedRole::Replica), true) => Some(CheckedRole::Master),
                    _ => role.or(exchange.role),
                };
                let is_routine =
                    ["OK", "PONG"].contains(&pattern.trim_matches(|it: char| !it.is_alphabetic()));
                if role.is_some() || (!is_negated && (is_routine || exchange.group.is_some())) {
                    exchange.understood.push(rule);
                }
                if role.is_some() && asks_more_than_role(&pattern) {
                    exchange.stricter.push(rule);
                }
            }
            _ => {}
        }
    }
    if let Some(group) = exchange.group.as_mut().filter(|group| group.contains("${")) {
        *group = file.expand(group).context("the master's name in the Sentinel check")?;
    }
    exchange.role.take_if(|_| exchange.group.is_some());
    Ok(exchange)
}

impl CheckExchange<'_> {
    /// Marks the rules that our probes replace as carried over. Their options stay unmarked, so that they are
    /// named.
    pub fn carry(&self, report: &mut ConversionReport) {
        for rule in &self.understood {
            match place_of_match(rule).filter(|_| rule.word(1) == "expect") {
                Some(at) => rule.carry(2).carry_at(at, 2).carry_at(at - 1, (rule.word(at - 1) == "!").into()),
                None => rule.carry(3),
            };
            if let Some(at) = (3..rule.words.len()).find(|at| rule.word(*at) == "comment") {
                rule.carry_at(at, 2);
            }
        }
        for rule in &self.stricter {
            report.skip(rule, "the rest of the pattern", "only the role is checked");
        }
    }

    /// Records a command of the check, and returns whether we know it.
    fn learn(&mut self, command: &CheckCommand, has_variable: bool) -> bool {
        let lower = |word: &[u8]| String::from_utf8_lossy(word).to_ascii_lowercase();
        let credential = |word: &Vec<u8>| credential(word, has_variable);
        let (username, password) = match (&*lower(&command[0]), &command[1..]) {
            ("auth", [password]) => (None, password),
            ("auth", [username, password]) => (Some(username), password),
            ("hello", [_, auth, username, password, ..]) if lower(auth) == "auth" => {
                (Some(username), password)
            }
            ("sentinel", [verb, group]) if ["get-master-addr-by-name", "master"].contains(&&*lower(verb)) => {
                self.group = Some(String::from_utf8_lossy(group).into());
                return true;
            }
            (name, _) => return ["ping", "info", "role", "quit", "hello"].contains(&name),
        };
        let username = username.filter(|name| *name != b"default").map(credential);
        self.login = Some(CheckLogin { username, password: credential(password) });
        true
    }
}

fn payload(rule: &ConfigLine) -> Result<Vec<u8>> {
    let data = &rule.words.get(2).context("tcp-check send has nothing to send; add it")?.bytes;
    ensure!(
        ["", "comment"].contains(&rule.word(3)),
        "tcp-check send takes one word; put a backslash before each space in it"
    );
    if rule.word(1) == "send-binary" {
        return hex::decode(data).ok().context("send-binary takes pairs of hexadecimal digits; correct them");
    }
    Ok(data.clone())
}

fn place_of_match(rule: &ConfigLine) -> Option<usize> {
    (2..rule.words.len()).find(|at| ["string", "rstring", "string-lf", "binary"].contains(&rule.word(*at)))
}

fn expectation(rule: &ConfigLine) -> (bool, String) {
    let Some(at) = place_of_match(rule) else { return (false, String::new()) };
    let pattern = rule.word(at + 1);
    let decoded = hex::decode(pattern).ok().filter(|_| rule.word(at) == "binary");
    (
        rule.word(at - 1) == "!",
        decoded.map_or_else(|| pattern.into(), |it| String::from_utf8_lossy(&it).into()),
    )
}

fn role_in(pattern: &str, asks_role: bool) -> Option<CheckedRole> {
    let named = pattern.split_once("role:").map(|(_, after)| after).or(asks_role.then_some(pattern))?;
    match (named.contains("master"), named.contains("slave")) {
        _ if named.starts_with("master") && !named.contains('|') => Some(CheckedRole::Master),
        _ if named.starts_with("slave") && !named.contains('|') => Some(CheckedRole::Replica),
        (true, false) => Some(CheckedRole::Master),
        (false, true) => Some(CheckedRole::Replica),
        _ => None,
    }
}

/// Single letters do not count, since they are escapes such as `\s`.
fn asks_more_than_role(pattern: &str) -> bool {
    let mut words = pattern.split(|it: char| !it.is_ascii_alphabetic()).filter(|word| word.len() > 1);
    words.any(|word| !["role", "master", "slave", "replica", "Replication"].contains(&word))
}

fn credential(word: &[u8], has_variable: bool) -> Credential {
    let text = String::from_utf8_lossy(word);
    let within = |start, end| text.strip_prefix(start).and_then(|rest: &str| rest.strip_suffix(end));
    let inner = within("${", "}").or(within("%[env(", ")]")).filter(|inner| !inner.contains('}'));
    let name = inner.and_then(|inner| inner.split('-').next());
    match name.filter(|name| is_alphanumeric_or(name, "_")) {
        Some(name) if has_variable => Credential::Variable(name.into()),
        // Outside double quotes HAProxy leaves a variable alone, so a template tool is meant to fill it in.
        Some(_) => Credential::Unknown,
        None if has_variable && (text.contains("${") || text.contains("%[")) => Credential::Unknown,
        // The redis-ha chart's init container replaces these.
        None if text.starts_with("REPLACE_") && text.ends_with("_SECRET") => Credential::Unknown,
        None => Credential::Literal(word.into()),
    }
}
