//! Splits what a check sends into commands, as Redis would.

use super::words::hex_byte;

pub type CheckCommand = Vec<Vec<u8>>;

/// Returns `None` if Redis would refuse the bytes.
pub fn parse(mut sent: &[u8]) -> Option<Vec<CheckCommand>> {
    let mut commands = Vec::new();
    while !sent.is_empty() {
        let line = next_line(&mut sent);
        let command = match line.strip_prefix(b"*") {
            Some(count) => (0..number(count)?).map(|_| bulk(&mut sent)).collect::<Option<_>>()?,
            None => inline(line)?,
        };
        commands.extend(Some(command).filter(|command| !command.is_empty()));
    }
    Some(commands)
}

fn next_line<'a>(sent: &mut &'a [u8]) -> &'a [u8] {
    let end = sent.iter().position(|byte| *byte == b'\n').unwrap_or(sent.len());
    let line = &sent[..end];
    *sent = sent.get(end + 1..).unwrap_or_default();
    line.strip_suffix(b"\r").unwrap_or(line)
}

fn number(digits: &[u8]) -> Option<usize> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn bulk(sent: &mut &[u8]) -> Option<Vec<u8>> {
    let length = number(next_line(sent).strip_prefix(b"$")?)?;
    if sent.starts_with(b"${") {
        // The length is that of the variable's value.
        return Some(next_line(sent).into());
    }
    let (word, after) = sent.split_at_checked(length)?;
    *sent = after.strip_prefix(b"\r\n")?;
    Some(word.into())
}

fn inline(mut rest: &[u8]) -> Option<CheckCommand> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        let (byte, skipped) = match (byte, quote, rest.first()) {
            (_, None, _) if byte.is_ascii_whitespace() => {
                words.extend(word.take());
                continue;
            }
            (b'"' | b'\'', _, _) if quote.is_none_or(|open| open == byte) => {
                word.get_or_insert_default();
                quote = quote.xor(Some(byte));
                continue;
            }
            (b'\\', Some(b'"'), Some(&next)) => match (next, hex_byte(rest.get(1..3))) {
                (b'x', Some(byte)) => (byte, 3),
                (b'n', _) => (b'\n', 1),
                (b'r', _) => (b'\r', 1),
                (b't', _) => (b'\t', 1),
                (b'a', _) => (7, 1),
                (b'b', _) => (8, 1),
                _ => (next, 1),
            },
            (b'\\', Some(b'\''), Some(b'\'')) => (b'\'', 1),
            _ => (byte, 0),
        };
        word.get_or_insert_default().push(byte);
        rest = &rest[skipped..];
    }
    words.extend(word);
    quote.is_none().then_some(words)
}
