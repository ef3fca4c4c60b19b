//! Finds where each RESP2 or RESP3 frame from the server ends.
//!
//! One count of outstanding values replaces a stack, so nesting costs no memory.

use super::length::{LengthParser, ParsedLength, take_body, take_whole_string};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameKind {
    Reply,
    /// It is RESP3 data that no command asked for.
    Push,
}

#[derive(Debug, Default)]
pub(crate) struct ReplyFramer {
    state: ReplyPart,
    /// The current frame still needs this many values, counting the one that is passing.
    values_left: u64,
    is_push: bool,
}

#[derive(Debug, Default)]
enum ReplyPart {
    #[default]
    Type,
    Line,
    Header(HeaderUnit, LengthParser),
    /// This many bytes are left, including the closing CRLF.
    Body(u64),
    Lost,
}

/// Says what the number in a header counts.
#[derive(Clone, Copy, Debug)]
enum HeaderUnit {
    Bytes,
    Values,
    Pairs,
    /// These pairs describe the value after them, and are no value themselves.
    Attributes,
}

impl ReplyFramer {
    /// Takes bytes from the front of `bytes`, up to the end of one frame.
    #[inline(always)]
    pub(crate) fn next(&mut self, bytes: &mut &[u8]) -> Option<FrameKind> {
        // This is a shortcut for the two most usual replies.
        if self.is_between() {
            if let Some(rest) = bytes.strip_prefix(b"+OK\r\n") {
                *bytes = rest;
                return Some(FrameKind::Reply);
            } else if take_whole_string(bytes).is_some() {
                return Some(FrameKind::Reply);
            }
        }
        self.next_by_steps(bytes)
    }

    #[inline(never)]
    fn next_by_steps(&mut self, bytes: &mut &[u8]) -> Option<FrameKind> {
        while let [first, rest @ ..] = *bytes {
            let value_ended = match &mut self.state {
                ReplyPart::Type => {
                    *bytes = rest;
                    self.begin_value(*first);
                    false
                }
                ReplyPart::Line => {
                    let end = memchr::memchr(b'\n', bytes);
                    *bytes = end.map_or(&[], |end| &bytes[end + 1..]);
                    end.is_some()
                }
                ReplyPart::Header(unit, length) => {
                    let (unit, parsed) = (*unit, length.read(bytes));
                    self.apply_header(unit, parsed)
                }
                ReplyPart::Body(left) => {
                    take_body(bytes, left);
                    *left == 0
                }
                ReplyPart::Lost => {
                    *bytes = &[];
                    false
                }
            };
            if value_ended && let Some(frame) = self.end_value() {
                return Some(frame);
            }
        }
        None
    }

    /// Takes bytes up to the end of `most` replies, and counts those that ended. Gives `None` at a push or a bad frame.
    #[inline]
    pub(crate) fn take_replies(&mut self, bytes: &mut &[u8], most: usize) -> Option<usize> {
        let mut count = 0;
        while count < most && !bytes.is_empty() {
            if self.is_between() && bytes.starts_with(b">") {
                return None;
            }
            count += usize::from(self.next(bytes).is_some());
        }
        (!self.is_lost()).then_some(count)
    }

    /// Gives how many of the next bytes need not be seen.
    pub(crate) fn body_left(&self) -> u64 {
        match self.state {
            ReplyPart::Body(left) => left,
            _ => 0,
        }
    }

    /// Accounts for `count` bytes, at most [`Self::body_left`], that passed unseen.
    pub(crate) fn skip(&mut self, count: u64) -> Option<FrameKind> {
        let ReplyPart::Body(left) = &mut self.state else { return None };
        *left -= count;
        if *left == 0 { self.end_value() } else { None }
    }

    pub(crate) fn is_between(&self) -> bool {
        matches!(self.state, ReplyPart::Type) && self.values_left == 0
    }

    /// Says whether part of a reply has passed. A push is no reply.
    pub(crate) fn is_inside_reply(&self) -> bool {
        !self.is_between() && !self.is_push
    }

    pub(crate) fn is_lost(&self) -> bool {
        matches!(self.state, ReplyPart::Lost)
    }

    pub(crate) fn give_up(&mut self) {
        self.state = ReplyPart::Lost;
    }

    #[inline]
    fn begin_value(&mut self, kind: u8) {
        if self.values_left == 0 {
            self.values_left = 1;
            self.is_push = kind == b'>';
        }
        let header = |unit| ReplyPart::Header(unit, LengthParser::default());
        self.state = match kind {
            b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => ReplyPart::Line,
            b'$' | b'=' | b'!' => header(HeaderUnit::Bytes),
            b'*' | b'~' | b'>' => header(HeaderUnit::Values),
            b'%' => header(HeaderUnit::Pairs),
            b'|' => header(HeaderUnit::Attributes),
            _ => ReplyPart::Lost,
        };
    }

    /// Says whether the header ends a value. An aggregate ends here, and its members are counted instead.
    #[inline]
    fn apply_header(&mut self, unit: HeaderUnit, parsed: ParsedLength) -> bool {
        let members = match (parsed, unit) {
            (ParsedLength::Partial, _) => return false,
            (ParsedLength::Malformed, _) => {
                self.give_up();
                return false;
            }
            (ParsedLength::Length(length), HeaderUnit::Bytes) => {
                self.state = ReplyPart::Body(length + 2);
                return false;
            }
            (ParsedLength::Null, _) => 0,
            (ParsedLength::Length(count), HeaderUnit::Values) => count,
            (ParsedLength::Length(count), HeaderUnit::Pairs) => count * 2,
            (ParsedLength::Length(count), HeaderUnit::Attributes) => count * 2 + 1,
        };
        self.values_left = self.values_left.saturating_add(members);
        true
    }

    #[inline]
    fn end_value(&mut self) -> Option<FrameKind> {
        self.state = ReplyPart::Type;
        self.values_left -= 1;
        (self.values_left == 0).then_some(if self.is_push { FrameKind::Push } else { FrameKind::Reply })
    }
}
