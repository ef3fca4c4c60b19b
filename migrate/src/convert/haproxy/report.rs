//! Collects the TOML file and the notes.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, chain};
use serde_json::Value;

use super::address::option_length;
use super::file::{ConfigFile, ConfigLine, Section};
use super::words::is_listed;
use crate::convert::{Conversion, is_keyword, not_carried};

/// These lines ask for what the proxy does in any case.
const BUILT_IN: [&[&str]; 5] = [
    &["mode", "tcp"],
    &["option", "tcp-check"],
    &["option", "redispatch"],
    &["option", "dontlognull"],
    &["enabled"],
];
/// In these families, the second word is part of the setting's name.
const FAMILIES: &str = "timeout option no stats tcp-check tcp-request tcp-response http-request http-check";
/// Any other word that is alone on its line could be a stray password.
const WITHOUT_VALUE: &str = "daemon master-worker quiet zero-warning external-check insecure-fork-wanted";

/// Each entry has the names of some settings, and why they are not carried over.
const REASONS: [(&str, &str); 15] = [
    ("timeout connect,retries", "the proxy tries again for as long as hold-timeout"),
    ("timeout check", "the proxy holds new commands for a slow master instead of dropping it"),
    ("timeout queue", "the proxy has no queue for a busy server; hold-timeout is the wait for a master"),
    ("hard-stop-after", "a stopping proxy waits only for commands in flight; see drain-timeout"),
    (
        "timeout client,timeout server,timeout tunnel",
        "idle clients stay connected, unless Redis's timeout is set",
    ),
    ("inter,fastinter,downinter,rise,fall", "the proxy probes at its own pace, and acts on the first answer"),
    (
        "balance,hash-type,weight,backup,stick,stick-table",
        "only the master gets writes, and replicas in sync get reads",
    ),
    ("log,log-format,option tcplog,option log-health-checks", "the proxy logs to standard error"),
    ("daemon,master-worker,user,group,uid,gid,chroot,pidfile", "leave that to the service manager"),
    ("tcp-request connection,tcp-request content,acl", "the proxy admits every address; use a firewall"),
    ("accept-proxy,send-proxy,send-proxy-v2", "the proxy does not speak the PROXY protocol"),
    ("use-server,use_backend", "the master is chosen by its role and by a majority of the Sentinels"),
    (
        "stats enable,stats uri,stats socket,monitor-uri",
        "admin-listen serves /status, /metrics, /healthz and /readyz",
    ),
    ("tcp-check send,tcp-check expect", "the proxy's probe is INFO"),
    ("verify", "servers are always verified, and clients all or not at all"),
];

#[derive(Default)]
pub struct ConversionReport {
    toml: String,
    /// The lines of each note, so that an option of many servers is named once.
    skipped: BTreeMap<String, BTreeSet<usize>>,
    advice: Vec<String>,
    pub passwords: Vec<(String, Vec<u8>)>,
}

impl ConversionReport {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        // JSON's strings, numbers and lists are TOML's too, but for one control character.
        let shown = |value: &Value| value.to_string().replace('\x7f', "\\u007f");
        let value = match value.into() {
            Value::Array(items) => format!("[{}]", items.iter().map(shown).join(", ")),
            one => shown(&one),
        };
        self.toml += &format!("{key} = {value}\n");
    }

    pub fn comment(&mut self, text: &str) {
        self.toml += &format!("# {}\n", text.replace(char::is_control, " "));
    }

    /// Adds something that is left to do. It also goes into the file, which outlasts the terminal.
    pub fn advise(&mut self, text: &str) {
        self.comment(&format!("Note: {text}."));
        self.advice.push(text.into());
    }

    /// Names something on that line. It marks no word, so the line's other words can still be named.
    pub fn skip(&mut self, line: &ConfigLine, what: &str, why: &str) {
        self.skipped.entry(not_carried(what, why)).or_default().insert(line.number);
    }

    /// Names the option that begins at that word.
    pub fn option(&mut self, line: &ConfigLine, index: usize) {
        line.carry_at(index, option_length(line, index));
        let name = Some(line.word(index)).filter(|name| is_keyword(name));
        self.skip(line, name.unwrap_or("an option"), reason(name.unwrap_or_default()));
    }

    /// Names each line and option of the `used` sections that has not been carried over, and each other section whole.
    pub fn skip_rest(&mut self, file: &ConfigFile, used: &[&Section]) {
        let used: Vec<_> = used.iter().flat_map(|section| file.lineage(section)).collect();
        for section in &file.sections {
            if section.kind() == "global" || section.is_among(&used) {
                chain([&section.header], &section.lines).for_each(|line| self.skip_words(line));
            } else {
                let why = match section.kind() {
                    "resolvers" => "the system's resolver is asked every second",
                    _ if section.mentions("monitor-uri") => reason("monitor-uri"),
                    _ => "",
                };
                let title = format!("the section {} {}", section.kind(), section.name());
                self.skip(&section.header, title.trim_end(), why);
            }
        }
    }

    pub fn finish(self) -> Conversion {
        let skipped = self.skipped.into_iter().map(|(note, lines)| (lines, note)).sorted();
        let located = skipped.map(|(lines, note)| {
            format!("line{} {}: {note}", if lines.len() > 1 { "s" } else { "" }, lines.iter().join(", "))
        });
        Conversion { text: self.toml, notes: located.chain(self.advice).collect(), passwords: self.passwords }
    }

    fn skip_words(&mut self, line: &ConfigLine) {
        if let Some(words) = BUILT_IN.iter().find(|words| line.starts_with(words)) {
            line.carry(words.len());
        }
        if !line.is_carried(0) {
            return self.skip_line(line);
        }
        (1..line.words.len()).filter(|at| !line.is_carried(*at)).for_each(|at| self.option(line, at));
    }

    fn skip_line(&mut self, line: &ConfigLine) {
        let has_family = is_listed(FAMILIES, line.word(0));
        let length = if line.starts_with(&["no", "option"]) { 3 } else { 1 + usize::from(has_family) };
        let name = (0..length).map(|index| line.word(index)).take_while(|word| is_keyword(word)).join(" ");
        let is_safe = !name.is_empty() && (line.words.len() > 1 || is_listed(WITHOUT_VALUE, line.word(0)));
        self.skip(line, if is_safe { &name } else { "a setting" }, reason(&name));
    }
}

fn reason(name: &str) -> &'static str {
    REASONS.iter().find(|(names, _)| names.split(',').any(|it| it == name)).map_or("", |(_, why)| why)
}
