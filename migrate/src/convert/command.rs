//! Edits a server's command line, which is a list of arguments or a shell's line, one option at a time.

use itertools::Itertools;
use rolecall_api::layout;
use rolecall_api::names::Component;
use rolecall_api::redact::split_words;
use rolecall_api::text::or_default;
use serde::Deserialize;
use serde_json::{Value, json};

use super::not_carried;
use super::resource::{add_setting, push, take};

/// An option without its dashes, and its values without their quotes.
struct ServerOption {
    name: String,
    values: Vec<String>,
}

/// Returns the command's options as the lines of a configuration file would have them.
pub fn settings(pods: &Value) -> Vec<String> {
    let line = arguments(pods).iter().map(|it| or_default(it, "''")).join(" ");
    line.replace(['\n', '\t', '='], " ").split(" --").skip(1).map(str::to_owned).collect()
}

/// Removes the options that are `unwanted`, and returns whether there was one.
///
/// An option that has a field of its own moves there. A script cannot be edited, so it is removed whole.
pub fn remove_options(
    pods: &mut Value,
    component: Component,
    unwanted: &dyn Fn(&str, &[String]) -> bool,
    why: &str,
    notes: &mut Vec<String>,
) -> bool {
    let (path, mut command) = (format!("spec.{}.command", component.name()), arguments(pods));
    let mut removed = take_options(&mut command, unwanted);
    for argument in command.iter_mut().filter(|it| it.contains(char::is_whitespace)) {
        let line = argument.replace("\\\n", " ");
        let mut words: Vec<_> = split_words(&line).into_iter().map(str::to_owned).collect();
        let is_simple = is_simple_command(&line, &words);
        let found = take_options(&mut words, unwanted);
        if found.is_empty() {
            continue;
        } else if !is_simple {
            remove_whole(pods, component, &format!("it is a script with --{}", found[0].name), notes);
            return true;
        }
        *argument = words.join(" ");
        removed.extend(found);
    }
    for ServerOption { name, values } in &removed {
        match (name.replace("slave", "replica").as_str(), &values[..]) {
            ("replica-priority", [priority]) if component == Component::Redis => {
                add_setting(pods, &format!("replica-priority {priority}"));
            }
            ("rename-command", [from, to]) if component == Component::Redis => {
                push(pods, "customCommandRenames", json!({"from": from, "to": to}));
            }
            _ => notes.push(not_carried(&format!("{path}[--{name}]"), why)),
        }
    }
    if !removed.is_empty() {
        pods["command"] = command.into();
    }
    !removed.is_empty()
}

/// Removes the command, and names each of its options in a note.
pub fn remove_whole(pods: &mut Value, component: Component, why: &str, notes: &mut Vec<String>) {
    let lines = settings(pods);
    let names = lines.iter().filter_map(|line| line.split(' ').next());
    let is_name = |name: &&str| name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    let names = names.filter(is_name).map(|name| format!("--{name}")).join(", ");
    let why = format!("{why}. It had {names}; put those that you need in customConfig");
    notes.push(not_carried(&format!("spec.{}.command", component.name()), &why));
    take(pods, &["command"]);
}

/// Makes our configuration file the server's first argument, in place of any other file.
pub fn use_our_file(pods: &mut Value, component: Component, notes: &mut Vec<String>) -> bool {
    let (mut command, ours) = (arguments(pods), layout::config_file(component));
    if command.is_empty() || command.get(1).is_some_and(|file| file == ours) {
        return false;
    }
    let path = format!("spec.{}.command", component.name());
    if command.get(1).is_some_and(|argument| !argument.starts_with('-')) {
        let why = format!(
            "the server must read {ours}; put the settings in customConfig, and any password in auth"
        );
        notes.push(not_carried(&format!("the file {} in {path}", command.remove(1)), &why));
    } else {
        notes.push(format!("{path} now reads {ours} before its options"));
    }
    command.insert(1, ours.into());
    pods["command"] = command.into();
    true
}

/// Returns none if the command is not a list of strings, which the schema's check then reports.
fn arguments(pods: &Value) -> Vec<String> {
    Vec::deserialize(&pods["command"]).unwrap_or_default()
}

fn take_options(words: &mut Vec<String>, unwanted: &dyn Fn(&str, &[String]) -> bool) -> Vec<ServerOption> {
    let unquoted = |word: &str| word.trim_matches(['"', '\'']).to_owned();
    let (all, mut removed, mut at) = (std::mem::take(words), Vec::new(), 0);
    while let Some(word) = all.get(at).map(|word| unquoted(word)) {
        let (start, option) = (at, word.strip_prefix("--"));
        at += 1;
        let Some(option) = option else {
            words.push(all[start].clone());
            continue;
        };
        let (name, attached) = option.split_once(['=', ' ']).unwrap_or((option, ""));
        let name = name.to_ascii_lowercase();
        // A password may begin with dashes, so an unwanted option takes the next word whatever it is.
        let takes_next = attached.is_empty() && unwanted(&name, &[]);
        at = (at + usize::from(takes_next)).min(all.len());
        at += all[at..].iter().take_while(|word| !unquoted(word).starts_with("--")).count();
        let following = all[start + 1..at].iter().map(String::as_str);
        let values: Vec<_> = split_words(attached).into_iter().chain(following).map(unquoted).collect();
        if !unwanted(&name, &values) {
            words.extend_from_slice(&all[start..at]);
            continue;
        }
        // This option also makes the server a Sentinel.
        words.extend((name == "sentinel").then(|| "--sentinel".into()));
        removed.push(ServerOption { name, values });
    }
    removed
}

/// Whether a shell's line is one command whose words can be removed without changing the others.
fn is_simple_command(line: &str, words: &[String]) -> bool {
    let is_balanced = |word: &String| word.matches('(').count() == word.matches(')').count();
    !line.trim().contains([';', '&', '|', '<', '>', '`', '#', '\n']) && words.iter().all(is_balanced)
}
