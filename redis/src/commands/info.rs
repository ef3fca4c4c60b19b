//! Turns the replies to COMMAND INFO and COMMAND DOCS into rows like those of the built-in table.

use itertools::Itertools;

use super::{Blocking, CommandKind, CommandName, CommandSpec, is_keyword};
use crate::reply::{Reply, field, items, text, value};

/// A server's description of one command. Its kind is `Ordinary`, `MayBlock` or `LeavesUnknownState`, and it is never
/// shared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandInfo {
    spec: CommandSpec,
    /// This lists the subcommands that are not ordinary, by their names in lower case.
    subcommands: Vec<(String, CommandSpec)>,
}

impl CommandInfo {
    pub const UNDESCRIBED: Self = Self { spec: CommandSpec::UNDESCRIBED, subcommands: Vec::new() };

    /// Takes one item of COMMAND INFO, and that command's map from COMMAND DOCS or else a null.
    /// Gives `None` if the server has no such command.
    pub fn parse(info: &Reply, docs: &Reply) -> Option<Self> {
        let name = text(items(info).first()?)?;
        let subcommands = items(info).get(9).map_or(&[][..], items);
        let describe_subcommand = |info: &Reply| {
            let name = text(items(info).first()?)?.to_ascii_lowercase();
            let (_, word) = name.split_once('|')?;
            let kind = classify(info, &Reply::Null);
            let spec = CommandSpec { kind, writes: !only_reads(info), ..CommandSpec::UNDESCRIBED };
            (kind != CommandKind::Ordinary && word != "help").then(|| (word.to_owned(), spec))
        };
        // For a renamed command this is the original name, which the table may have.
        let original = CommandSpec::of(&CommandName::of(name.as_bytes()));
        let kind = match original.kind {
            CommandKind::Wait | CommandKind::WaitAof => CommandKind::LeavesUnknownState,
            CommandKind::MayBlock(blocking) => CommandKind::MayBlock(documented(docs).unwrap_or(blocking)),
            _ if !subcommands.is_empty() => CommandKind::Ordinary,
            CommandKind::Ordinary | CommandKind::Scan(_) | CommandKind::Eval | CommandKind::Script => {
                CommandKind::Ordinary
            }
            CommandKind::Unknown => classify(info, docs),
            _ => CommandKind::LeavesUnknownState,
        };
        let subcommands = match original.kind {
            CommandKind::Ordinary | CommandKind::Script => Vec::new(),
            _ => subcommands.iter().filter_map(describe_subcommand).collect(),
        };
        let writes = original.writes && !(original.kind == CommandKind::Unknown && only_reads(info));
        let spec =
            CommandSpec { kind, writes, runs_script: original.runs_script, ..CommandSpec::UNDESCRIBED };
        Some(Self { spec, subcommands })
    }

    /// Says whether COMMAND DOCS could add anything to this item of COMMAND INFO.
    pub fn needs_docs(info: &Reply) -> bool {
        has_flag(info, "blocking")
    }

    pub fn spec(&self, first_argument: &[u8]) -> CommandSpec {
        let subcommand = self.subcommands.iter().find(|(name, _)| is_keyword(first_argument, name));
        subcommand.map_or(self.spec, |(_, spec)| *spec)
    }

    pub fn is_always_ordinary(&self) -> bool {
        self.spec.kind == CommandKind::Ordinary && self.subcommands.is_empty()
    }

    pub fn may_leave_state(&self) -> bool {
        let subcommands = self.subcommands.iter().map(|(_, spec)| spec);
        subcommands.chain([&self.spec]).any(|spec| spec.kind == CommandKind::LeavesUnknownState)
    }
}

/// The flag `readonly` is not enough. A module can replicate from any command. PFCOUNT has the flag too, and since
/// Redis 7 hides `may_replicate`, only its key specification shows that it writes.
pub(super) fn only_reads(info: &Reply) -> bool {
    let mut keys = items(info).get(8).into_iter().flat_map(items);
    has_flag(info, "readonly")
        && !["write", "may_replicate", "module"].iter().any(|flag| has_flag(info, flag))
        && keys.all(|key| list(key, "flags").iter().filter_map(text).any(|flag| flag == "RO"))
}

/// No flag says that a command leaves state. But one that has nothing to do with the data or with
/// the server's administration can hardly be about anything but its connection.
fn classify(info: &Reply, docs: &Reply) -> CommandKind {
    let has_any = |flags: &[&str]| flags.iter().any(|flag| has_flag(info, flag));
    let has_keys = matches!(items(info).get(3), Some(Reply::Integer(1..))) || has_flag(info, "movablekeys");
    if has_flag(info, "blocking") {
        // A module may block its client while a thread writes for it, so that the command has partly run.
        let fallback =
            if has_flag(info, "readonly") { Blocking::NoKnownTimeout } else { Blocking::Unrepeatable };
        CommandKind::MayBlock(documented(docs).unwrap_or(fallback))
    } else if has_any(&["no_auth", "connection"]) || !(has_keys || has_any(&["write", "readonly", "admin"])) {
        CommandKind::LeavesUnknownState
    } else {
        CommandKind::Ordinary
    }
}

/// Looks among the flags and the ACL categories, since Redis 6.2 has `blocking` only as a category.
pub(super) fn has_flag(info: &Reply, flag: &str) -> bool {
    let mut all =
        [2, 6].into_iter().filter_map(|index| items(info).get(index)).flat_map(items).filter_map(text);
    all.any(|it| it.trim_start_matches('@') == flag)
}

/// Finds the timeout by Redis's two conventions: a required argument in seconds, or the option BLOCK.
/// A command that has either waits for data, and has done nothing while it waits.
fn documented(docs: &Reply) -> Option<Blocking> {
    let arguments = list(docs, "arguments");
    let has = |argument: &Reply, name: &str, value: &str| {
        field(argument, name).is_some_and(|it| it.eq_ignore_ascii_case(value))
    };
    let is_timeout = |it: &Reply| has(it, "name", "timeout") && field(it, "token").is_none();
    let index = arguments.iter().position(|it| is_timeout(it) || has(it, "token", "block"))?;
    let (before, argument, after) = (&arguments[..index], &arguments[index], &arguments[index + 1..]);
    let position = |words_between: usize| u8::try_from(1 + words_between).ok();
    let exact = if !is_timeout(argument) {
        let from =
            position(before.iter().map_while(width).sum()).filter(|_| has(argument, "name", "milliseconds"));
        from.map(|from| Blocking::BlockOption { from })
    } else if has(argument, "type", "double") && width(argument) == Some(1) {
        let from_start = total_width(before).and_then(position).map(Blocking::SecondsAt);
        from_start.or(total_width(after).and_then(position).map(Blocking::SecondsFromEnd))
    } else {
        None
    };
    Some(exact.unwrap_or(Blocking::NoKnownTimeout))
}

/// Gives how many words an argument takes, if that is always the same.
fn width(argument: &Reply) -> Option<usize> {
    if !list(argument, "flags").is_empty() {
        return None;
    }
    let members = list(argument, "arguments");
    let words = match &*field(argument, "type")? {
        "pure-token" => 0,
        "block" => total_width(members)?,
        "oneof" => members.iter().map(width).all_equal_value().ok()??,
        _ => 1,
    };
    Some(words + usize::from(field(argument, "token").is_some()))
}

fn total_width(arguments: &[Reply]) -> Option<usize> {
    arguments.iter().map(width).sum()
}

fn list<'a>(map: &'a Reply, name: &str) -> &'a [Reply] {
    value(map, name).map_or(&[], items)
}

#[cfg(test)]
mod tests {
    use rolecall_sandbox::{Server, ServerOptions};
    use rolecall_testkit::command_replies::{docs, info};

    use super::*;

    #[test]
    fn a_real_server_describes_its_commands_as_we_know_them() {
        let mut client =
            Server::start(ServerOptions::default()).map(|it| (it.client().unwrap(), it)).unwrap();
        let mut class = |name: &str| {
            let [info, docs] = ["INFO", "DOCS"].map(|what| client.0.call(&["COMMAND", what, name]).unwrap());
            let docs = items(&docs).get(1).unwrap_or(&Reply::Null);
            (classify(&items(&info)[0], docs), *docs != Reply::Null)
        };
        for (name, blocking) in [
            ("blpop", Blocking::SecondsFromEnd(1)),
            ("blmove", Blocking::SecondsAt(5)),
            ("xread", Blocking::BlockOption { from: 1 }),
            ("xreadgroup", Blocking::BlockOption { from: 4 }),
        ] {
            // Redis 6.2 has no COMMAND DOCS.
            let (found, has_docs) = class(name);
            assert!(
                matches!(found, CommandKind::MayBlock(it) if it == blocking || !has_docs),
                "{name}: {found:?}"
            );
        }
        for name in ["get", "mset", "zunion", "eval", "dbsize", "flushall", "bgsave"] {
            assert_eq!(class(name).0, CommandKind::Ordinary, "{name}");
        }
        for name in ["select", "auth", "hello", "readonly", "multi", "subscribe"] {
            assert_eq!(class(name).0, CommandKind::LeavesUnknownState, "{name}");
        }
    }

    #[test]
    fn a_timeout_is_changed_only_where_its_place_and_unit_are_certain() {
        let (key, timeout, count) =
            ("name key type key", "name timeout type double", "name n type integer token COUNT?");
        let block = "name milliseconds type integer token BLOCK?";
        for (flags, arguments, wanted) in [
            ("write", &[key, key, timeout, count][..], Blocking::SecondsAt(3)),
            ("write", &[key, count, timeout, key], Blocking::SecondsFromEnd(2)),
            ("write", &[count, timeout, count], Blocking::NoKnownTimeout),
            ("write", &[key, "name timeout type integer"], Blocking::NoKnownTimeout),
            ("readonly", &[key, count, block], Blocking::BlockOption { from: 2 }),
            ("readonly", &[key], Blocking::NoKnownTimeout),
            ("write", &[key, "name timeout type integer token TIMEOUT?"], Blocking::Unrepeatable),
        ] {
            let parsed =
                CommandInfo::parse(&info("new", &format!("blocking {flags}"), 1, vec![]), &docs(arguments));
            assert_eq!(parsed.unwrap().spec(b"").kind, CommandKind::MayBlock(wanted), "{arguments:?}");
        }
    }

    #[test]
    fn a_learned_command_writes_unless_the_server_itself_says_that_it_only_reads() {
        for (name, flags, writes) in [
            ("new", "readonly", false),
            ("new", "write", true),
            ("new", "fast", true),
            ("new", "readonly may_replicate", true),
            ("new", "readonly module", true),
            ("pfcount", "readonly", true),
            ("get", "readonly", false),
        ] {
            let spec = CommandInfo::parse(&info(name, flags, 1, vec![]), &Reply::Null).unwrap().spec(b"");
            assert_eq!(spec.writes, writes, "{name} {flags}");
        }
    }

    #[test]
    fn subcommands_are_told_apart() {
        let subcommands = [("new|prepare", "denyoom", 0), ("new|set", "write", 2), ("new|help", "", 0)];
        let subcommands = subcommands.map(|(name, flags, key)| info(name, flags, key, vec![]));
        let parsed = CommandInfo::parse(&info("new", "", 0, subcommands.into()), &Reply::Null).unwrap();
        let classes = ["PREPARE", "set", "help"].map(|word| parsed.spec(word.as_bytes()).kind);
        assert_eq!(classes, [CommandKind::LeavesUnknownState, CommandKind::Ordinary, CommandKind::Ordinary]);
        assert_eq!(CommandInfo::parse(&Reply::Null, &Reply::Null), None);
    }
}
