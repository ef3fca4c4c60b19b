//! Keeps the settings and subscriptions that Redis has accepted on one connection, as the commands that make them
//! again.

use std::collections::BTreeSet;
use std::fmt;

use rolecall_redis::commands::{CommandKind, CommandName, CommandSpec, SubscriptionKind, is_keyword};

use crate::resp::batch::first_words;
use crate::resp::length::{take_whole_string, whole_header};
use crate::resp::words::{CommandWords, WORD_COST, encode};

/// This much is kept of the subscriptions, and as much again of all other settings.
const MAX_BYTES: usize = 1 << 20;
const MAX_COMMANDS: usize = 128;
/// RESP2 clients learn of stale keys on this channel, for another connection that names this one by its id.
const INVALIDATIONS: &[u8] = b"__redis__:invalidate";

/// Settings are replayed in the order of their slots.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SettingSlot {
    Login,
    Name,
    Protocol,
    Database,
    LibraryName,
    LibraryVersion,
    Capability,
    ImportSource,
    NoEvict,
    NoTouch,
    ReadMode,
    Fieldset,
    /// This holds the bare name of an unknown command that has run. It is never replayed.
    Unknown,
    Tracking,
}

#[derive(Default)]
pub(super) struct ConnectionSettings {
    /// These commands are encoded, and sorted by slot.
    commands: Vec<(SettingSlot, Box<[u8]>)>,
    subscriptions: Option<Box<Subscriptions>>,
    pub(super) is_resp3: bool,
    redirects_tracking: bool,
    /// Redis holds state that we cannot make again.
    pub(super) is_unknown: bool,
}

#[derive(Default)]
struct Subscriptions {
    names: [BTreeSet<Vec<u8>>; 3],
    cost: usize,
}

impl ConnectionSettings {
    /// Records the effect of a command that Redis has accepted.
    pub(super) fn apply(&mut self, command: CommandKind, words: &CommandWords) {
        match (command, words.whole()) {
            (CommandKind::Reset, _) => self.reset(),
            (_, None) => self.is_unknown = true,
            (CommandKind::Auth, Some([_, password])) => self.log_in(b"default", password),
            (CommandKind::Auth, Some([_, user, password])) => self.log_in(user, password),
            (CommandKind::Auth, Some(words)) => self.set(SettingSlot::Login, words),
            (CommandKind::Select, Some(words)) => self.set(SettingSlot::Database, words),
            (CommandKind::ReadMode, Some(words)) => self.set(SettingSlot::ReadMode, words),
            (CommandKind::Hello, Some(words)) => self.hello(words),
            (CommandKind::Client, Some(words)) => self.client(words),
            (CommandKind::HashImport, Some(words)) => self.hash_import(words),
            _ => {}
        }
    }

    /// Whether that command has left state is decided at a migration, since the server may not have described it yet.
    pub(super) fn note_unknown_command(&mut self, name: &CommandName) {
        self.add_encoded(SettingSlot::Unknown, name.text().into());
    }

    pub(super) fn unknown_commands(&self) -> impl Iterator<Item = CommandName> {
        let unknown = self.commands.iter().filter(|(slot, _)| *slot == SettingSlot::Unknown);
        unknown.map(|(_, name)| CommandName::of(name))
    }

    /// Returns false if there are too many subscriptions to keep.
    pub(super) fn subscribe(&mut self, kind: SubscriptionKind, names: &[Vec<u8>]) -> bool {
        let all = self.subscriptions.get_or_insert_default();
        for name in names {
            if all.cost <= MAX_BYTES && all.names[kind as usize].insert(name.clone()) {
                all.cost += name.len() + WORD_COST;
            }
        }
        all.cost <= MAX_BYTES
    }

    /// An empty list of names ends all the subscriptions of that kind.
    pub(super) fn unsubscribe(&mut self, kind: SubscriptionKind, names: &[Vec<u8>]) {
        let Some(all) = &mut self.subscriptions else { return };
        let set = &mut all.names[kind as usize];
        let removed = match names {
            [] => std::mem::take(set),
            names => names.iter().filter_map(|name| set.take(name)).collect(),
        };
        all.cost -= removed.iter().map(|name| name.len() + WORD_COST).sum::<usize>();
        self.subscriptions.take_if(|all| all.cost == 0);
    }

    pub(super) fn subscription_count(&self, kind: SubscriptionKind) -> usize {
        self.subscriptions.as_ref().map_or(0, |all| all.names[kind as usize].len())
    }

    pub(super) fn is_subscribed(&self) -> bool {
        self.subscriptions.is_some()
    }

    /// Each server makes its own messages on channels such as `__keyevent@0__:expired`, and has its own order for
    /// the patterns that match one message.
    pub(super) fn receives_only_replicated_messages(&self) -> bool {
        let Some([channels, patterns, _]) = self.subscriptions.as_ref().map(|all| &all.names) else {
            return false;
        };
        let may_match_own = |pattern: &Vec<u8>| {
            let fixed = pattern.split(|byte| b"*?[\\".contains(byte)).next().unwrap_or_default();
            fixed.iter().take(2).all(|byte| *byte == b'_')
        };
        !self.is_tracking()
            && patterns.len() <= 1
            && !patterns.iter().any(may_match_own)
            && !channels.iter().any(|channel| channel.starts_with(b"__"))
    }

    pub(super) fn is_tracking(&self) -> bool {
        self.commands.last().is_some_and(|(slot, _)| *slot == SettingSlot::Tracking)
    }

    /// Client ids mean nothing to another server, and only RESP3 can tell a client to empty its cache.
    pub(super) fn can_be_replayed(&self) -> bool {
        let receives_for_another = self.subscriptions.iter().any(|all| all.names[0].contains(INVALIDATIONS));
        let can_be_told = self.is_resp3 && !self.redirects_tracking;
        !self.is_unknown && !receives_for_another && (can_be_told || !self.is_tracking())
    }

    pub(super) fn replay(&self) -> Vec<u8> {
        let commands = self.commands.iter().filter(|(slot, _)| *slot != SettingSlot::Unknown);
        let mut bytes: Vec<u8> = commands.flat_map(|(_, command)| command).copied().collect();
        for (kind, names) in
            self.subscriptions.iter().flat_map(|all| SubscriptionKind::ALL.iter().zip(&all.names))
        {
            bytes.extend(names.iter().flat_map(|name| encode(&[kind.subscribe_command(), name])));
        }
        bytes
    }

    /// Gives the part of the replay that changes what commands do.
    pub(super) fn identity(&self) -> Vec<Box<[u8]>> {
        use SettingSlot::{LibraryName, LibraryVersion, Name, Unknown};
        let defaults = [encode(&["hello", "2"]), encode(&["select", "0"])];
        let matters = |(slot, command): &&(SettingSlot, Box<[u8]>)| {
            !matches!(slot, Unknown | Name | LibraryName | LibraryVersion)
                && !defaults.iter().any(|default| default.eq_ignore_ascii_case(command))
        };
        self.commands.iter().filter(matters).map(|(_, command)| command.clone()).collect()
    }

    pub(super) fn user(&self) -> Option<String> {
        let (_, login) = self.commands.first().filter(|(slot, _)| *slot == SettingSlot::Login)?;
        Some(match first_words(login)[..] {
            [_, user, _] => String::from_utf8_lossy(user).into(),
            _ => "default".into(),
        })
    }

    /// Replaces the login with a whole AUTH command, which Redis has yet to accept.
    pub(super) fn replace_login(&mut self, words: &[&[u8]]) {
        self.set(SettingSlot::Login, words);
    }

    /// Stores every login in one spelling, so that equal logins compare equal.
    fn log_in(&mut self, user: &[u8], password: &[u8]) {
        self.set(SettingSlot::Login, &[b"auth", user, password]);
    }

    fn reset(&mut self) {
        self.commands.retain(|(slot, _)| {
            matches!(slot, SettingSlot::LibraryName | SettingSlot::LibraryVersion | SettingSlot::Capability)
        });
        *self = Self { commands: std::mem::take(&mut self.commands), ..Self::default() };
    }

    fn hello(&mut self, words: &[Vec<u8>]) {
        let [hello, version, options @ ..] = words else { return };
        self.is_resp3 = version == b"3";
        self.set(SettingSlot::Protocol, &[&b"hello"[..], version]);
        let mut options = options;
        loop {
            options = match options {
                [] => return,
                [option, user, password, rest @ ..] if is_keyword(option, "auth") => {
                    self.log_in(user, password);
                    rest
                }
                // Unlike CLIENT SETNAME, this form needs no permission.
                [option, name, rest @ ..] if is_keyword(option, "setname") => {
                    self.set(SettingSlot::Name, &[hello, version, option, name]);
                    rest
                }
                _ => return self.is_unknown = true,
            };
        }
    }

    fn client(&mut self, words: &[Vec<u8>]) {
        let word = |index: usize| words.get(index).map(|word| word.to_ascii_lowercase()).unwrap_or_default();
        match (word(1).as_slice(), word(2).as_slice()) {
            (b"setname", _) => self.set(SettingSlot::Name, words),
            (b"setinfo", b"lib-name") => self.set(SettingSlot::LibraryName, words),
            (b"setinfo", b"lib-ver") => self.set(SettingSlot::LibraryVersion, words),
            (b"capa", _) => self.add(SettingSlot::Capability, words),
            (b"import-source", _) => self.set(SettingSlot::ImportSource, words),
            (b"no-evict", _) => self.set(SettingSlot::NoEvict, words),
            (b"no-touch", _) => self.set(SettingSlot::NoTouch, words),
            (b"tracking", b"off") => self.clear(SettingSlot::Tracking),
            // Prefixes add up over several commands.
            (b"tracking", _) => {
                self.redirects_tracking = words.iter().any(|word| is_keyword(word, "redirect"));
                self.add(SettingSlot::Tracking, words);
            }
            (other, _) => {
                let spec = CommandSpec::of_subcommand(&CommandName::of(b"client"), other);
                self.is_unknown |= spec.kind != CommandKind::Ordinary;
            }
        }
    }

    fn hash_import(&mut self, words: &[Vec<u8>]) {
        let subcommand = words.get(1).map(|word| word.to_ascii_lowercase()).unwrap_or_default();
        match (subcommand.as_slice(), words) {
            (b"prepare", [_, _, name, ..]) => {
                self.discard_fieldset(name);
                self.add(SettingSlot::Fieldset, words);
            }
            (b"discard", [_, _, name]) => self.discard_fieldset(name),
            (b"discardall", _) => self.clear(SettingSlot::Fieldset),
            (other, _) => self.is_unknown |= other != b"help",
        }
    }

    fn discard_fieldset(&mut self, name: &[u8]) {
        let has_that_name = |command: &[u8]| {
            let (_, mut rest) = whole_header(b'*', command)?;
            std::iter::from_fn(|| take_whole_string(&mut rest)).nth(2).map(|it| it == name)
        };
        self.commands
            .retain(|(slot, command)| *slot != SettingSlot::Fieldset || has_that_name(command) != Some(true));
    }

    fn clear(&mut self, slot: SettingSlot) {
        self.commands.retain(|(taken, _)| *taken != slot);
    }

    fn set(&mut self, slot: SettingSlot, words: &[impl AsRef<[u8]>]) {
        self.clear(slot);
        self.add(slot, words);
    }

    fn add(&mut self, slot: SettingSlot, words: &[impl AsRef<[u8]>]) {
        self.add_encoded(slot, encode(words).into());
    }

    fn add_encoded(&mut self, slot: SettingSlot, command: Box<[u8]>) {
        let entry = (slot, command);
        self.commands.retain(|earlier| *earlier != entry);
        let bytes: usize = self.commands.iter().chain([&entry]).map(|(_, command)| command.len()).sum();
        if bytes > MAX_BYTES || self.commands.len() >= MAX_COMMANDS {
            return self.is_unknown = true;
        }
        self.commands.insert(self.commands.partition_point(|(earlier, _)| *earlier <= slot), entry);
    }
}

/// The commands are not shown, since they hold the client's password.
impl fmt::Debug for ConnectionSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "settings of {} commands", self.commands.len())
    }
}
