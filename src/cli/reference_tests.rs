//! Tests that keep the reference pages what the code says. `make docs` rewrites the generated ones.

use std::collections::BTreeSet;
use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

use crate::cli::Cli;

fn expect_page(name: &str, title: &str, body: &str) {
    let path = format!("{}/docs/{name}.md", env!("CARGO_MANIFEST_DIR"));
    let page = format!("# {title}\n\nGenerated from the code by `make docs`.\n\n{}\n", body.trim_end());
    if env::var_os("WRITE_DOCS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == page, "docs/{name}.md has drifted; run make docs");
}

fn row(flag: &Arg) -> String {
    let values =
        flag.get_value_names().filter(|_| flag.get_action().takes_values()).map(|names| names.join(" "));
    let names =
        [flag.get_short().map(|it| format!("-{it},")), flag.get_long().map(|it| format!("--{it}")), values];
    let choices: Vec<_> = flag.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
    let defaults = flag.get_default_values().first().filter(|_| flag.get_action().takes_values());
    let meaning = [
        flag.get_help().map(ToString::to_string),
        (!choices.is_empty() && flag.get_action().takes_values())
            .then(|| format!("[one of: {}]", choices.join(", "))),
        defaults.map(|it| format!("[default: {}]", it.display())),
    ];
    let join = |parts: [Option<String>; 3]| parts.into_iter().flatten().collect::<Vec<_>>().join(" ");
    let variable = flag.get_env().map(|it| format!("`{}`", it.display())).unwrap_or_default();
    format!("| `{}` | {} | {variable} |\n", join(names), join(meaning))
}

#[test]
fn the_page_of_commands_is_current() {
    let (cli, mut body, mut seen) = (Cli::command(), String::new(), Vec::<(&str, String)>::new());
    for command in cli.get_subcommands().filter(|it| !it.is_hide_set()) {
        let (name, about) = (command.get_name(), Command::get_about(command).unwrap());
        body += &format!("## `rolecall {name}`\n\n{about}.\n\n");
        let (mut rows, mut borrowed) = (String::new(), BTreeSet::new());
        for flag in command.get_arguments() {
            match seen.iter().find(|(_, earlier)| flag.get_help_heading().is_some() && *earlier == row(flag))
            {
                Some((owner, _)) if flag.get_env().is_some() => {
                    _ = borrowed.insert((*owner, flag.get_help_heading().unwrap()))
                }
                _ => rows += &row(flag),
            }
            seen.push((name, row(flag)));
        }
        if !rows.is_empty() {
            body += &format!("| Argument | Meaning | Variable |\n|---|---|---|\n{rows}\n");
        }
        let groups: Vec<_> =
            borrowed.iter().map(|(owner, heading)| format!("\"{heading}\" of `{owner}`")).collect();
        if !groups.is_empty() {
            body += &format!("Also the flags that `--help` lists under {}.\n\n", groups.join(", "));
        }
    }
    expect_page("commands", "Commands and flags", &body);
}

#[test]
fn the_page_of_fields_is_current() {
    expect_page("fields", "The fields of a RedisFailover", &rolecall_api::resource::reference());
}

#[test]
fn the_page_of_operations_lists_exactly_the_metrics() {
    let names = |text: &'static str, quote| -> BTreeSet<_> {
        let is_name = |word: &&str| {
            word.starts_with("rolecall_") && word.bytes().all(|it| it.is_ascii_lowercase() || it == b'_')
        };
        text.split(quote).filter(is_name).collect()
    };
    assert_eq!(
        names(include_str!("../../docs/operations.md"), '`'),
        names(include_str!("../daemon/prometheus.rs"), '"')
    );
}
