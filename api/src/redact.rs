//! Finds the passwords that people write into URLs, command lines, settings and variables, and masks them.

use serde_json::Value;

use crate::json::text_of;

pub const MASK: &str = "***";

/// Masks the credentials of every `scheme://user:password@host`, `user:password@host` and `?password=...`.
pub fn mask_urls(text: &str) -> String {
    text.split_inclusive(char::is_whitespace).map(mask_url).collect()
}

/// Masks what seems to be a password anywhere in `value`, and returns the paths of the strings that it changed.
pub fn mask_passwords(value: &mut Value, path: &str) -> Vec<String> {
    match value {
        Value::String(text) => {
            let mut words: Vec<_> = split_words(text).into_iter().map(str::to_owned).collect();
            let is_setting = path.contains(".customConfig[");
            let masked = match mask_arguments(&mut words, is_setting).is_empty() {
                true => mask_urls(text),
                false => mask_urls(&words.join(" ")),
            };
            Vec::from_iter((std::mem::replace(text, masked) != *text).then(|| path.into()))
        }
        Value::Array(items) => {
            let mut words: Vec<_> = items.iter().map(|it| text_of(it).into()).collect();
            let masked = mask_arguments(&mut words, false);
            let each = items.iter_mut().zip(words).enumerate().flat_map(|(index, (item, word))| {
                let path = format!("{path}[{index}]");
                if masked.binary_search(&index).is_err() {
                    return mask_passwords(item, &path);
                }
                *item = word.into();
                vec![path]
            });
            each.collect()
        }
        Value::Object(fields) => {
            let is_variable = fields.get("name").and_then(Value::as_str).is_some_and(names_password);
            let each = fields.iter_mut().flat_map(|(key, field)| {
                let path = format!("{path}.{key}");
                if !(is_variable && key == "value" && field.as_str().is_some_and(is_literal)) {
                    return mask_passwords(field, &path);
                }
                *field = MASK.into();
                vec![path]
            });
            each.collect()
        }
        _ => Vec::new(),
    }
}

/// Whether an option, a setting or a variable with this name has a password for its value.
fn names_password(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["pass", "passwd", "password", "masterauth", "primaryauth", "cli_auth"]
        .iter()
        .any(|end| name.ends_with(end))
}

/// Splits a command line at the spaces that are outside quotes. The words keep their quotes.
pub fn split_words(line: &str) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_separator = |letter: char| {
        match letter {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' if quote != Some('\'') => is_escaped = true,
            '"' | '\'' if quote.is_none_or(|open| open == letter) => quote = quote.xor(Some(letter)),
            _ => return quote.is_none() && letter.is_whitespace(),
        }
        false
    };
    line.split(is_separator).filter(|word| !word.is_empty()).collect()
}

/// Returns the places of the words that it masked. The first word of a setting counts as an option.
fn mask_arguments(words: &mut [String], is_setting: bool) -> Vec<usize> {
    let runs_cli = words.iter().any(|word| word.ends_with("-cli"));
    let (mut masked, mut values_to_come) = (Vec::new(), 0);
    for (index, word) in words.iter_mut().enumerate() {
        let assigned = word.split_once('=').filter(|(name, _)| !name.contains(char::is_whitespace));
        let is_option = word.starts_with('-') || (is_setting && index == 0);
        let replacement = match assigned {
            _ if values_to_come > 0 => {
                values_to_come -= 1;
                is_literal(word).then(|| MASK.into())
            }
            Some((name, value)) => {
                (names_password(name) && is_literal(value)).then(|| format!("{name}={MASK}"))
            }
            None => {
                // Sentinel's auth-pass takes the master's name first.
                values_to_come = match word.as_str() {
                    "auth-pass" => 2,
                    "sentinel-pass" => 1,
                    "-a" => runs_cli.into(),
                    name => (is_option && names_password(name)).into(),
                };
                None
            }
        };
        if let Some(replacement) = replacement {
            *word = replacement;
            masked.push(index);
        }
    }
    masked
}

/// A reference to a variable is no password.
fn is_literal(value: &str) -> bool {
    let value = value.trim_matches(['"', '\'']);
    !value.is_empty() && !value.starts_with('$')
}

fn mask_url(word: &str) -> String {
    let start = word.find("://").map_or(0, |at| at + 3);
    let (scheme, rest) = word.split_at(start);
    let masked = match rest.rsplit_once('@') {
        // An image's digest also follows an @.
        Some((_, digest)) if digest.starts_with("sha256:") || digest.starts_with("sha512:") => word.into(),
        Some((user, host)) if user.contains(':') || (start > 0 && !user.contains('/')) => {
            let password = user.split_once(':').map_or(user, |(_, password)| password);
            if is_literal(password) { format!("{scheme}{MASK}@{host}") } else { word.into() }
        }
        _ => word.to_owned(),
    };
    match ["?password=", "&password="].iter().find_map(|key| Some(masked.find(key)? + key.len())) {
        Some(at) => format!("{}{MASK}{}", &masked[..at], &masked[masked.trim_end().len()..]),
        None => masked,
    }
}

/// Returns an error's text with no password in its URLs and no control character. An error may quote names from a
/// file or a server, and a terminal would obey the control characters in them.
pub fn printable(error: &anyhow::Error) -> String {
    mask_urls(&format!("{error:#}")).replace(|it: char| it.is_control() && it != '\n', " ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn credentials_in_urls_are_masked_and_their_lookalikes_are_not() {
        for (text, masked) in [
            ("no redis://:a@b/c@host:1 here", "no redis://***@host:1 here"),
            ("rediss://secret@host", "rediss://***@host"),
            ("user:secret@host", "***@host"),
            ("redis://host?db=1&password=secret\n", "redis://host?db=1&password=***\n"),
        ] {
            assert_eq!(mask_urls(text), masked);
        }
        for text in ["redis:8@sha256:ab", "me@example.com", "https://example.com/@me", "redis://:$(PW)@host"]
        {
            assert_eq!(mask_urls(text), text);
        }
    }

    #[test]
    fn options_settings_and_variables_are_masked_unless_they_refer_to_a_variable() {
        let with = |secret: &str, quoted: &str| {
            json!({
                "args": ["--redis.password", secret, format!("--pass={secret}"), "--password-file", "/pw"],
                "command": ["ls", "-a", "/", format!("redis-cli -a {quoted} ping"), "redis-cli -a \"$PW\""],
                "customConfig": [format!("tls-key-file-pass {quoted}"), "hz 10"],
                "env": [{"name": "DB_PASSWORD", "value": secret}, {"name": "PASSWORD", "value": "$(A)"}],
            })
        };
        let mut value = with("secret", "'a secret'");
        let paths = mask_passwords(&mut value, "spec");
        assert_eq!(value, with(MASK, MASK));
        assert_eq!((paths.len(), paths[4].as_str()), (5, "spec.env[0].value"));
    }
}
