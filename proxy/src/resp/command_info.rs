//! Reads from the replies to COMMAND INFO and COMMAND DOCS what a command means for a connection that moves.

use rolecall_redis::client::{Reply, field, items, text};

use super::blocking::Blocking;
use super::command::{CommandKind, CommandName};
use super::words::is;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Ordinary,
    Blocking(Blocking),
    /// It may leave state on its connection, and we do not know how to make that again.
    Stateful,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CommandInfo {
    class: Class,
    /// This lists the subcommands that are not ordinary, by their names in lower case.
    subcommands: Vec<(String, Class)>,
}

impl CommandInfo {
    pub(crate) const ORDINARY: Self = Self { class: Class::Ordinary, subcommands: Vec::new() };

    /// Takes one item of COMMAND INFO, and that command's map from COMMAND DOCS or else a null.
    /// Gives `None` if the server has no such command.
    pub(crate) fn parse(info: &Reply, docs: &Reply) -> Option<Self> {
        let name = text(items(info).first()?)?;
        let subcommands = items(info).get(9).map_or(&[][..], items);
        let classify_subcommand = |info: &Reply| {
            let name = text(items(info).first()?)?.to_ascii_lowercase();
            let (_, word) = name.split_once('|')?;
            let class = classify(info, &Reply::Null);
            (class != Class::Ordinary && word != "help").then(|| (word.to_owned(), class))
        };
        // For a renamed command this is the original name, which we may know.
        let original = CommandName::of(name.as_bytes());
        let class = match original.command() {
            CommandKind::Wait | CommandKind::WaitAof => Class::Stateful,
            CommandKind::MayBlock => {
                Class::Blocking(documented(docs).unwrap_or(Blocking::of_builtin(original.text())))
            }
            _ if !subcommands.is_empty() => Class::Ordinary,
            CommandKind::Ordinary | CommandKind::Scan(_) | CommandKind::Eval | CommandKind::Script => {
                Class::Ordinary
            }
            CommandKind::Unknown => classify(info, docs),
            _ => Class::Stateful,
        };
        let subcommands = match original.command() {
            CommandKind::Ordinary | CommandKind::Script => Vec::new(),
            _ => subcommands.iter().filter_map(classify_subcommand).collect(),
        };
        Some(Self { class, subcommands })
    }

    /// Says whether COMMAND DOCS could add anything to this item of COMMAND INFO.
    pub(crate) fn needs_docs(info: &Reply) -> bool {
        has_flag(info, "blocking")
    }

    pub(crate) fn class(&self, first_argument: &[u8]) -> Class {
        let subcommand = self.subcommands.iter().find(|(name, _)| is(first_argument, name));
        subcommand.map_or(self.class, |(_, class)| *class)
    }

    pub(crate) fn is_always_ordinary(&self) -> bool {
        self.class == Class::Ordinary && self.subcommands.is_empty()
    }

    pub(crate) fn may_leave_state(&self) -> bool {
        self.class == Class::Stateful || self.subcommands.iter().any(|(_, class)| *class == Class::Stateful)
    }
}

/// No flag says that a command leaves state. But one that has nothing to do with the data or with
/// the server's administration can hardly be about anything but its connection.
fn classify(info: &Reply, docs: &Reply) -> Class {
    let has_any = |flags: &[&str]| flags.iter().any(|flag| has_flag(info, flag));
    let has_keys = matches!(items(info).get(3), Some(Reply::Integer(1..))) || has_flag(info, "movablekeys");
    if has_flag(info, "blocking") {
        // A module may block its client while a thread writes for it, so that the command has partly run.
        let fallback =
            if has_flag(info, "readonly") { Blocking::NoKnownTimeout } else { Blocking::Unrepeatable };
        Class::Blocking(documented(docs).unwrap_or(fallback))
    } else if has_any(&["no_auth", "connection"]) || !(has_keys || has_any(&["write", "readonly", "admin"])) {
        Class::Stateful
    } else {
        Class::Ordinary
    }
}

/// Looks among the flags and the ACL categories, since Redis 6.2 has `blocking` only as a category.
fn has_flag(info: &Reply, flag: &str) -> bool {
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
    let exact = if !is_timeout(argument) {
        let from = 1 + before.iter().map_while(width).sum::<usize>();
        has(argument, "name", "milliseconds").then_some(Blocking::BlockOption { from })
    } else if has(argument, "type", "double") && width(argument) == Some(1) {
        let from_start = total_width(before).map(|count| Blocking::SecondsAt(1 + count));
        from_start.or(total_width(after).map(|count| Blocking::SecondsFromEnd(1 + count)))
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
        "oneof" => {
            width(members.first()?).filter(|first| members.iter().all(|it| width(it) == Some(*first)))?
        }
        _ => 1,
    };
    Some(words + usize::from(field(argument, "token").is_some()))
}

fn total_width(arguments: &[Reply]) -> Option<usize> {
    arguments.iter().map(width).sum()
}

fn list<'a>(map: &'a Reply, name: &str) -> &'a [Reply] {
    let pair = items(map).chunks_exact(2).find(|pair| text(&pair[0]).is_some_and(|key| key == name));
    pair.map_or(&[], |pair| items(&pair[1]))
}

#[cfg(test)]
pub(crate) mod tests {
    use rolecall_sandbox::{Server, ServerOptions};

    use super::*;

    fn strings(text: &str) -> Reply {
        Reply::Array(text.split_whitespace().map(|word| Reply::BulkString(word.into())).collect())
    }

    /// Makes an item of COMMAND INFO.
    pub(crate) fn info(name: &str, flags: &str, first_key: i64, subcommands: Vec<Reply>) -> Reply {
        let mut all = vec![
            Reply::BulkString(name.into()),
            Reply::Integer(-1),
            strings(flags),
            Reply::Integer(first_key),
        ];
        all.resize(9, Reply::Null);
        all.push(Reply::Array(subcommands));
        Reply::Array(all)
    }

    /// Makes a map of COMMAND DOCS. An argument that ends in `?` is optional.
    pub(crate) fn docs(arguments: &[&str]) -> Reply {
        let argument = |text: &&str| {
            let mut map = items(&strings(text.trim_end_matches('?'))).to_vec();
            if text.ends_with('?') {
                map.extend([Reply::BulkString("flags".into()), strings("optional")]);
            }
            Reply::Array(map)
        };
        Reply::Array(vec![
            Reply::BulkString("arguments".into()),
            Reply::Array(arguments.iter().map(argument).collect()),
        ])
    }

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
            assert!(matches!(found, Class::Blocking(it) if it == blocking || !has_docs), "{name}: {found:?}");
        }
        for name in ["get", "mset", "zunion", "eval", "dbsize", "flushall", "bgsave"] {
            assert_eq!(class(name).0, Class::Ordinary, "{name}");
        }
        for name in ["select", "auth", "hello", "readonly", "multi", "subscribe"] {
            assert_eq!(class(name).0, Class::Stateful, "{name}");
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
            assert_eq!(parsed.unwrap().class(b""), Class::Blocking(wanted), "{arguments:?}");
        }
    }

    #[test]
    fn subcommands_are_told_apart() {
        let subcommands = [("new|prepare", "denyoom", 0), ("new|set", "write", 2), ("new|help", "", 0)];
        let subcommands = subcommands.map(|(name, flags, key)| info(name, flags, key, vec![]));
        let parsed = CommandInfo::parse(&info("new", "", 0, subcommands.into()), &Reply::Null).unwrap();
        let classes = ["PREPARE", "set", "help"].map(|word| parsed.class(word.as_bytes()));
        assert_eq!(classes, [Class::Stateful, Class::Ordinary, Class::Ordinary]);
        assert_eq!(CommandInfo::parse(&Reply::Null, &Reply::Null), None);
    }
}
