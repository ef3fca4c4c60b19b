//! Splits a line into words as HAProxy does.

use std::cell::Cell;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

/// Variables that refer to each other could otherwise grow without end.
const MAX_WORD_BYTES: usize = 16 << 10;
const MAX_WORDS: usize = 256;

pub type Variables = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct Word {
    /// A variable that the file does not set stays in the word, as `${NAME}` or `${NAME-default}`.
    pub bytes: Vec<u8>,
    pub has_variable: bool,
    /// Whether it has been carried over, or named as left out.
    pub is_carried: Cell<bool>,
}

impl Word {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.bytes).unwrap_or_default()
    }
}

pub fn split(line: &str, known: &Variables) -> Result<Vec<Word>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Word>, None);
    let mut rest = line.as_bytes();
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        match (byte, quote) {
            (b'#', None) => break,
            (_, None) if byte.is_ascii_whitespace() => words.extend(word.take()),
            (b'"' | b'\'', None) => {
                word.get_or_insert_default();
                quote = Some(byte);
            }
            _ if quote == Some(byte) => quote = None,
            (b'\\', None | Some(b'"')) => word.get_or_insert_default().bytes.push(escaped(&mut rest, quote)?),
            (b'$', Some(b'"')) => {
                let (word, (name, default)) = (word.get_or_insert_default(), variable(&mut rest)?);
                word.has_variable |= !known.contains_key(name);
                let kept =
                    || format!("${{{name}{}}}", default.map(|it| format!("-{it}")).unwrap_or_default());
                word.bytes.extend(known.get(name).cloned().unwrap_or_else(|| kept().into()));
            }
            _ => word.get_or_insert_default().bytes.push(byte),
        }
        let is_short =
            words.len() < MAX_WORDS && word.as_ref().is_none_or(|it| it.bytes.len() <= MAX_WORD_BYTES);
        ensure!(is_short, "it is too long; write at most {MAX_WORDS} words of 16 KiB");
    }
    ensure!(quote.is_none(), "a quote is not closed; close it");
    words.extend(word);
    Ok(words)
}

/// Replaces every variable, as HAProxy does in an address even without quotes.
pub fn expand(text: &str, known: &Variables) -> Result<String> {
    let (mut expanded, mut rest) = (Vec::new(), text.as_bytes());
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        if byte != b'$' {
            expanded.push(byte);
            continue;
        }
        let (name, default) = variable(&mut rest)?;
        let value = known.get(name).map(Vec::as_slice).or(default.map(str::as_bytes));
        expanded.extend(
            value.with_context(|| format!("it needs the variable {name}; set it as HAProxy has it"))?,
        );
        ensure!(expanded.len() <= MAX_WORD_BYTES, "its variables are too long; keep them under 16 KiB");
    }
    Ok(String::from_utf8_lossy(&expanded).into())
}

/// Whether a list of names that are separated by spaces has this word.
pub fn is_listed(names: &str, word: &str) -> bool {
    names.split(' ').any(|name| name == word)
}

pub fn hex_byte(digits: Option<&[u8]>) -> Option<u8> {
    hex::decode(digits?).ok()?.pop()
}

/// Parses what follows a backslash. A backslash that escapes nothing stands for itself.
fn escaped(rest: &mut &[u8], quote: Option<u8>) -> Result<u8> {
    let (byte, length) = match rest.first() {
        Some(b'r') => (b'\r', 1),
        Some(b'n') => (b'\n', 1),
        Some(b't') => (b'\t', 1),
        Some(b'x') => (hex_byte(rest.get(1..3)).context("\\x needs two hexadecimal digits; add them")?, 3),
        Some(&byte @ (b' ' | b'#' | b'\\' | b'\'' | b'"')) => (byte, 1),
        Some(b'$') if quote.is_some() => (b'$', 1),
        _ => (b'\\', 0),
    };
    *rest = &rest[length..];
    Ok(byte)
}

/// Parses what follows a dollar sign into the variable's name and any default.
fn variable<'a>(rest: &mut &'a [u8]) -> Result<(&'a str, Option<&'a str>)> {
    let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let (inner, length) = match rest.strip_prefix(b"{") {
        Some(after) => {
            let end = after.iter().position(|byte| *byte == b'}').context("a ${ is not closed; close it")?;
            (&after[..end], end + 2)
        }
        None => {
            let end = rest.iter().take_while(|byte| is_name(byte)).count();
            (&rest[..end], end)
        }
    };
    *rest = &rest[length..];
    let inner = str::from_utf8(inner).unwrap_or_default().trim_end_matches("[*]");
    let (name, default) =
        inner.split_once('-').map_or((inner, None), |(name, default)| (name, Some(default)));
    match name.trim_start_matches('.').as_bytes() {
        all @ [first, ..] if !first.is_ascii_digit() && all.iter().all(is_name) => Ok((name, default)),
        _ => bail!("a $ is not followed by a variable's name; write \\$ for the sign itself"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_escapes_and_comments_are_read_as_haproxy_reads_them() {
        let known = Variables::from([("SET".into(), b"value".into())]);
        for (line, words) in [
            (r"  send AUTH\ a\#b\r\n # comment", &["send", "AUTH a#b\r\n"][..]),
            (r#""a b"\x41'\n $SET#' """#, &[r"a bA\n $SET#", ""]),
            (r#"a\qb\$c$SET "\$c$SET.$UNSET${UNSET-d}""#, &[r"a\qb\$c$SET", "$cvalue.${UNSET}${UNSET-d}"]),
        ] {
            assert_eq!(split(line, &known).unwrap().iter().map(Word::text).collect::<Vec<_>>(), words);
        }
        for line in ["\"a", "'a", r"\x4", "\"a$\"", "\"$1\"", "\"${A\"", "\"${A:-b}\""] {
            assert!(split(line, &known).is_err(), "{line}");
        }
    }
}
