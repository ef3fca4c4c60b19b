//! Checks the spec's users, and the names of the Secrets and ConfigMaps that the spec makes the controller read.

use super::{Faults, Instance, is_dns_label};
use crate::resource::UserSpec;
use crate::stored::accounts::{DEFAULT_USER, words};
use crate::text::is_alphanumeric_or;

const MAX_USERS: usize = 64;
const MAX_RULES_BYTES: usize = 8 << 10;

pub fn check(instance: &Instance, faults: &mut Faults) {
    let auth = &instance.spec.auth;
    let path = "spec.auth.secretPath";
    match instance.password_secret() {
        Some(name) => check_secret(instance, name, path, faults),
        None if auth.generate => faults.add(path, "auth.generate needs it; name the Secret to create"),
        None if auth.secret_key.is_empty() => {}
        None => faults.add(path, "auth.secretKey needs it; name the Secret that has that key"),
    }
    if !is_secret_key(instance.password_key()) {
        faults.add(
            "spec.auth.secretKey",
            "write a key of the Secret, which has only letters, digits and - _ .",
        );
    }
    if let Some(tls) = &instance.spec.tls {
        check_secret(instance, &tls.secret_name, "spec.tls.secretName", faults);
    }
    if let Some(node) = instance.spec.bootstrap_node.as_ref().filter(|node| !node.secret_name.is_empty()) {
        check_secret(instance, &node.secret_name, "spec.bootstrapNode.secretName", faults);
    }
    if !auth.overlap.is_empty() && humantime::parse_duration(&auth.overlap).is_err() {
        faults.add("spec.auth.overlap", "write a time with its unit, such as 10m, or 0s for none");
    }
    if auth.disable_default_user && auth.users.is_empty() {
        faults.add("spec.auth.disableDefaultUser", "no client could log in; add one to spec.auth.users");
    }
    if auth.users.len() > MAX_USERS {
        faults.add("spec.auth.users", format!("list at most {MAX_USERS}"));
    }
    for (index, user) in auth.users.iter().enumerate() {
        let path = format!("spec.auth.users[{index}]");
        if auth.users[..index].iter().any(|earlier| earlier.name == user.name) {
            faults.add(format!("{path}.name"), "that user is listed twice; remove one");
        }
        check_secret(instance, &user.secret_name, &format!("{path}.secretName"), faults);
        check_user(user, &path, faults);
    }
    for (path, name, _) in instance.scripts() {
        if !is_object_name(name) {
            faults.add(path, "write the name of a ConfigMap in this namespace");
        }
    }
}

fn check_secret(instance: &Instance, name: &str, path: &str, faults: &mut Faults) {
    if !is_object_name(name) || name == instance.key.internal_secret() {
        faults.add(path, "write the name of a Secret of yours in this namespace");
    }
}

/// No error quotes a rule, because a rule may be a password.
fn check_user(UserSpec { name, rules, .. }: &UserSpec, path: &str, faults: &mut Faults) {
    if name == DEFAULT_USER {
        faults.add(format!("{path}.name"), "the default user has spec.auth.secretPath; choose another name");
    } else if name.starts_with("rolecall-") {
        faults.add(format!("{path}.name"), "names that begin with rolecall- are internal; choose another");
    } else if !(1..=64).contains(&name.len()) || !is_alphanumeric_or(name, "-_.@:") {
        faults.add(format!("{path}.name"), "use 1 to 64 letters, digits and - _ . @ :");
    }
    let is_about_login = |word: &String| {
        word.trim_start_matches('(').starts_with(['>', '<', '#', '!'])
            || ["on", "off", "nopass", "resetpass", "reset"].iter().any(|it| word.eq_ignore_ascii_case(it))
    };
    let fault = match words(rules) {
        all if all.is_empty() => {
            "the user could do nothing; write rules such as \"~shop:* &shop:* +@all -@admin\""
        }
        all if all.iter().any(is_about_login) => {
            "the password comes from the Secret; remove on, off, reset, nopass and any password"
        }
        all if all.concat().contains(char::is_control) => "a rule holds a control character; remove it",
        _ if rules.len() > MAX_RULES_BYTES => "write at most 8 KiB of rules",
        _ => return,
    };
    faults.add(format!("{path}.rules"), fault);
}

/// This is the API server's rule for the keys of a Secret.
fn is_secret_key(text: &str) -> bool {
    text.len() <= 253 && is_alphanumeric_or(text, "-_.") && text != "." && !text.starts_with("..")
}

/// The name becomes part of a URL, where a slash would lead to another namespace.
fn is_object_name(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}
