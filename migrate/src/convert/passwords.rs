//! Keeps the servers' passwords out of a converted resource, without leaving the instance open.

use anyhow::{Result, ensure};
use rolecall_api::json::text_of;
use rolecall_api::names::Component;
use rolecall_api::redact::{mask_passwords, mask_urls};
use serde_json::{Value, json};

use super::resource::{key_of, set, settings};
use super::{command, name, namespace_flag, not_carried};

/// Removes the passwords from settings, commands and exporters, and asks for a Secret in place of the clients'.
pub fn remove(source: &Value, spec: &mut Value, notes: &mut Vec<String>) -> Result<()> {
    let secret = text_of(&spec["auth"]["secretPath"]);
    ensure!(mask_urls(secret) == secret, "spec.auth.secretPath: write the name of a Secret, not a URL");
    if let Some(line) = settings(&spec["redis"]).iter().find(|line| requires_login(line)) {
        require_password(source, spec, &format!("the setting {}", key_of(line)), notes);
    }
    for component in Component::BOTH {
        let Some(pods) = spec.get_mut(component.name()) else { continue };
        let has_password = |option: &str, values: &[String]| {
            ["requirepass", "masterauth", "primaryauth"].contains(&option)
                || option.ends_with("-pass")
                || (option == "sentinel" && values.iter().any(|it| it.ends_with("-pass")))
        };
        command::remove_options(pods, component, &has_password, "it holds a password", notes);
        remove_from_lists(pods, &format!("spec.{}", component.name()), notes);
    }
    Ok(())
}

/// The user's own containers and probes would break without their passwords, so those stay.
pub fn note_remaining(spec: &Value, notes: &mut Vec<String>) {
    let paths = mask_passwords(&mut spec.clone(), "spec").into_iter();
    notes.extend(paths.map(|path| format!("{path} seems to hold a password, and is copied as it is")));
}

/// This is for a password that cannot be carried over. The instance then waits for its Secret, and is not left open.
pub fn require_password(source: &Value, spec: &mut Value, origin: &str, notes: &mut Vec<String>) {
    if !text_of(&spec["auth"]["secretPath"]).is_empty() {
        return;
    }
    let secret = format!("{}-auth", name(source));
    set(spec, &["auth", "secretPath"], json!(secret));
    notes.push(format!(
        "{origin} gave the password, and now a Secret must: \
         kubectl create secret generic {secret}{} --from-file=password=FILE",
        namespace_flag(source)
    ));
}

fn requires_login(line: &str) -> bool {
    let words: Vec<_> = line.split_whitespace().skip(1).collect();
    match key_of(line).as_str() {
        "requirepass" => !matches!(words[..], ["\"\"" | "''"]),
        "aclfile" => true,
        "user" => words.first() == Some(&"default") && !words.contains(&"nopass"),
        _ => false,
    }
}

/// Removes the passwords that our check would let through, and so into the output.
fn remove_from_lists(pods: &mut Value, path: &str, notes: &mut Vec<String>) {
    let mut note =
        |list: &str, item: &str, why| notes.push(not_carried(&format!("{path}.{list}[{item}]"), why));
    if let Some(Value::Array(lines)) = pods.get_mut("customConfig") {
        let key = |line: &Value| key_of(text_of(line));
        for line in lines.extract_if(.., |line| key(line).ends_with("-file-pass")) {
            note("customConfig", &key(&line), "it holds a password");
        }
    }
    let own_login = "the exporter has a login of its own";
    if let Some(Value::Array(variables)) = pods.pointer_mut("/exporter/env") {
        let has_login = |variable: &mut Value| {
            (variable["name"] == "REDIS_PASSWORD" || variable["name"] == "REDIS_ADDR")
                && !mask_passwords(&mut variable.clone(), "").is_empty()
        };
        for variable in variables.extract_if(.., has_login) {
            note("exporter.env", text_of(&variable["name"]), own_login);
        }
    }
    let Some(Value::Array(arguments)) = pods.pointer_mut("/exporter/args") else { return };
    let mut at = 0;
    while let Some(argument) = arguments.get(at).map(|it| text_of(it).to_owned()) {
        let (flag, attached) =
            argument.split_once(['=', ' ']).map_or((&*argument, None), |(a, b)| (a, Some(b)));
        let value = attached.or_else(|| arguments.get(at + 1)?.as_str()).unwrap_or_default();
        let flag = flag.trim_start_matches('-');
        if flag == "redis.password" || (flag == "redis.addr" && mask_urls(value) != value) {
            arguments.drain(at..(at + 1 + usize::from(attached.is_none())).min(arguments.len()));
            note("exporter.args", flag, own_login);
        } else {
            at += 1;
        }
    }
}
