//! Reads the number in a header such as `$5\r\n`, across any number of chunks.

/// This is far above any real length, and low enough that sums of lengths cannot overflow.
const LIMIT: u64 = 1 << 48;

/// It is packed because every idle connection carries two.
#[derive(Clone, Copy, Debug, Default)]
#[repr(Rust, packed(2))]
pub(crate) struct LengthParser {
    value: u64,
    stage: LengthPart,
    negative: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum LengthPart {
    #[default]
    Start,
    Digits,
    LineFeed,
}

pub(crate) enum ParsedLength {
    Partial,
    Length(u64),
    /// The length is negative, which means a null reply or an empty command.
    Null,
    Malformed,
}

impl LengthParser {
    /// Takes the header's bytes from the front of `bytes`.
    #[inline]
    pub(crate) fn read(&mut self, bytes: &mut &[u8]) -> ParsedLength {
        while let Some(&byte) = bytes.split_off_first() {
            match (self.stage, byte) {
                (LengthPart::Start, b'-') if !self.negative => self.negative = true,
                // Redis refuses "-0" and leading zeros.
                (LengthPart::Start, b'0') if self.negative => return ParsedLength::Malformed,
                (LengthPart::Digits, b'0'..=b'9') if self.value == 0 || self.value > LIMIT => {
                    return ParsedLength::Malformed;
                }
                (LengthPart::Start | LengthPart::Digits, b'0'..=b'9') => {
                    self.value = self.value * 10 + u64::from(byte - b'0');
                    self.stage = LengthPart::Digits;
                }
                (LengthPart::Digits, b'\r') => self.stage = LengthPart::LineFeed,
                (LengthPart::LineFeed, b'\n') if self.negative => return ParsedLength::Null,
                (LengthPart::LineFeed, b'\n') => return ParsedLength::Length(self.value),
                _ => return ParsedLength::Malformed,
            }
        }
        ParsedLength::Partial
    }
}

/// Takes up to `left` bytes of a body from the front of `bytes`, and lowers `left` to match.
#[inline]
pub(crate) fn take_body<'a>(bytes: &mut &'a [u8], left: &mut u64) -> &'a [u8] {
    let (body, rest) = bytes.split_at((*left).min(bytes.len() as u64) as usize);
    *left -= body.len() as u64;
    *bytes = rest;
    body
}

/// Gives the number in a short, plain header that has all arrived, and the bytes that follow it.
#[inline]
pub(crate) fn whole_header(kind: u8, bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (mut value, mut rest) = match bytes {
        [first, digit @ b'0'..=b'9', rest @ ..] if *first == kind => (usize::from(digit - b'0'), rest),
        _ => return None,
    };
    loop {
        match rest {
            [b'\r', b'\n', after @ ..] => return Some((value, after)),
            [digit @ b'0'..=b'9', after @ ..] if (1..1 << 16).contains(&value) => {
                (value, rest) = (value * 10 + usize::from(digit - b'0'), after);
            }
            _ => return None,
        }
    }
}

/// Takes a bulk string from the front of `bytes`, if it has all arrived.
#[inline]
pub(crate) fn take_whole_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = whole_header(b'$', bytes)?;
    *bytes = rest.get(length + 2..)?;
    Some(&rest[..length])
}
