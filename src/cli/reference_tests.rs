//! Tests that keep the reference pages what the code says. `make docs` rewrites the generated ones.

use std::collections::BTreeSet;
use std::{env, fs};

use clap::{Arg, Command, CommandFactory};
use rolecall_api::resource::schema;
use serde_json::Value;

use crate::cli::Cli;

const VARIABLES: &str = "Each flag of `rolecall proxy` can also be a variable, such as `ROLECALL_HOLD_TIMEOUT` for `--hold-timeout`.\n\n";

fn expect_page(name: &str, title: &str, body: &str) {
    let path = format!("{}/docs/reference/{name}.md", env!("CARGO_MANIFEST_DIR"));
    let page = format!("# {title}\n\nGenerated from the code by `make docs`.\n\n{}\n", body.trim_end());
    if env::var_os("WRITE_DOCS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == page, "docs/reference/{name}.md has drifted; run make docs");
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
    // The page says once how a variable is named after its flag, and names only the exceptions.
    let usual = format!("ROLECALL_{}", flag.get_long().unwrap_or_default().to_uppercase().replace('-', "_"));
    let variable =
        flag.get_env().filter(|it| **it != *usual).map(|it| format!(" [variable: {}]", it.display()));
    let variable = variable.unwrap_or_default();
    format!("| `{}` | {}{variable} |\n", join(names), join(meaning))
}

#[test]
fn the_page_of_commands_is_current() {
    let (cli, mut body, mut seen) = (Cli::command(), String::from(VARIABLES), Vec::<(&str, String)>::new());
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
            body += &format!("| Argument | Meaning |\n|---|---|\n{rows}\n");
        }
        let groups: Vec<_> =
            borrowed.iter().map(|(owner, heading)| format!("\"{heading}\" of `{owner}`")).collect();
        if !groups.is_empty() {
            body += &format!("Also the flags that `--help` lists under {}.\n\n", groups.join(", "));
        }
    }
    expect_page("commands", "Commands and flags", &body);
}

fn fields_page() -> String {
    let (spec, status) = (&schema()["properties"]["spec"], &schema()["properties"]["status"]);
    let [redis, sentinel] = ["redis", "sentinel"].map(|name| field_rows(&spec["properties"][name], ""));
    let (both, only_redis): (Vec<_>, _) = redis.into_iter().partition(|row| sentinel.contains(row));
    let only_sentinel = sentinel.into_iter().filter(|row| !both.contains(row)).collect();
    // The fields of the replicas' Service are those of the master's.
    let is_elsewhere =
        |row: &String| ["redis.", "sentinel.", "replicaService."].iter().any(|it| row[3..].starts_with(it));
    let sections = [
        ("`spec`", field_rows(spec, "").into_iter().filter(|row| !is_elsewhere(row)).collect()),
        ("`spec.redis` and `spec.sentinel`", both),
        ("`spec.redis` only", only_redis),
        ("`spec.sentinel` only", only_sentinel),
        ("`status`", field_rows(status, "")),
    ];
    sections
        .map(|(title, rows)| {
            format!("## {title}\n\n| Field | Type | Meaning |\n|---|---|---|\n{}\n", rows.concat())
        })
        .concat()
}

/// The fields of Kubernetes' own types have no description, and so no row.
fn field_rows(parent: &Value, prefix: &str) -> Vec<String> {
    let mut all = Vec::new();
    for (name, field) in parent["properties"].as_object().into_iter().flatten() {
        let Some(meaning) = field["description"].as_str() else { continue };
        let choices: Vec<_> =
            field["enum"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let kind =
            if choices.is_empty() { field["type"].as_str().unwrap_or_default() } else { &choices.join(", ") };
        all.push(format!("| `{prefix}{name}` | {kind} | {} |\n", meaning.replace('\n', " ")));
        // Kubernetes' conditions have descriptions of their own.
        if name != "conditions" {
            all.extend(field_rows(field, &format!("{prefix}{name}.")));
            all.extend(field_rows(&field["items"], &format!("{prefix}{name}[].")));
        }
    }
    all
}

#[test]
fn the_page_of_fields_is_current() {
    expect_page("fields", "The fields of a RedisFailover", &fields_page());
}

#[test]
fn the_page_of_metrics_lists_exactly_the_metrics() {
    let names = |text: &'static str, quote| -> BTreeSet<_> {
        let is_name = |word: &&str| {
            word.starts_with("rolecall_") && word.bytes().all(|it| it.is_ascii_lowercase() || it == b'_')
        };
        text.split(quote).filter(is_name).collect()
    };
    assert_eq!(
        names(include_str!("../../docs/reference/metrics.md"), '`'),
        names(include_str!("../daemon/prometheus.rs"), '"')
    );
}
