//! Finds where each command ends: an array of bulk strings, or an inline line.

use super::command::{Command, LONGEST_WORD, Words};
use super::length::{Length, Parsed, take_body};

#[derive(Debug, Default)]
pub(super) struct Requests {
    state: State,
    arguments_left: u64,
    /// Which argument, or inline word, is passing. Saturates.
    index: u8,
    words: Words,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Between,
    Count(Length),
    Dollar,
    Length(Length),
    /// `left` includes the closing CRLF.
    Body {
        left: u64,
        keep: bool,
    },
    Inline {
        in_word: bool,
        quoted: bool,
    },
    Lost,
}

impl Requests {
    /// Takes bytes from the front of `bytes`, up to the end of one command.
    #[inline]
    pub(super) fn next(&mut self, bytes: &mut &[u8]) -> Option<Command> {
        while let [first, rest @ ..] = *bytes {
            match &mut self.state {
                State::Between if *first == b'*' => {
                    *bytes = rest;
                    self.state = State::Count(Length::default());
                }
                State::Between => self.state = State::Inline { in_word: false, quoted: false },
                State::Count(length) => match length.read(bytes) {
                    Parsed::Partial => {}
                    Parsed::Null | Parsed::Length(0) => return self.finish(Command::Empty),
                    Parsed::Length(count) => (self.arguments_left, self.state) = (count, State::Dollar),
                    Parsed::Malformed => self.state = State::Lost,
                },
                State::Dollar => {
                    *bytes = rest;
                    self.state = if *first == b'$' { State::Length(Length::default()) } else { State::Lost };
                }
                State::Length(length) => match length.read(bytes) {
                    Parsed::Partial => {}
                    Parsed::Length(length) => {
                        let keep = length <= LONGEST_WORD as u64 && self.words.wants(self.index);
                        self.state = State::Body { left: length + 2, keep };
                    }
                    Parsed::Null | Parsed::Malformed => self.state = State::Lost,
                },
                State::Body { left, keep } => {
                    let text_left = left.saturating_sub(2) as usize;
                    let body = take_body(bytes, left);
                    if *keep {
                        self.words.append(self.index, &body[..body.len().min(text_left)]);
                    }
                    if *left == 0
                        && let Some(command) = self.end_argument()
                    {
                        return Some(command);
                    }
                }
                State::Inline { .. } => {
                    *bytes = rest;
                    if let Some(command) = self.inline(*first) {
                        return Some(command);
                    }
                }
                State::Lost => *bytes = &[],
            }
        }
        None
    }

    /// How many of the next bytes need not be seen.
    pub(super) fn body_left(&self) -> u64 {
        match self.state {
            State::Body { left, keep: false } => left,
            _ => 0,
        }
    }

    /// Accounts for `count` bytes, at most [`Self::body_left`], that passed unseen.
    pub(super) fn skip(&mut self, count: u64) -> Option<Command> {
        let State::Body { left, .. } = &mut self.state else { return None };
        *left -= count;
        if *left == 0 { self.end_argument() } else { None }
    }

    pub(super) fn is_between(&self) -> bool {
        matches!(self.state, State::Between)
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(self.state, State::Lost)
    }

    #[inline]
    fn end_argument(&mut self) -> Option<Command> {
        self.arguments_left -= 1;
        if self.arguments_left == 0 {
            return self.finish(self.words.command());
        }
        self.index = self.index.saturating_add(1);
        self.state = State::Dollar;
        None
    }

    fn inline(&mut self, byte: u8) -> Option<Command> {
        let State::Inline { in_word, quoted } = &mut self.state else { return None };
        match byte {
            b'\n' if self.index == 0 && !*in_word => return self.finish(Command::Empty),
            // Quotes can spell any name, so assume the worst instead of unquoting.
            b'\n' if *quoted => return self.finish(Command::BreaksPairing),
            b'\n' => return self.finish(self.words.command()),
            // Redis looks no further than a NUL, and the other two are spaces only between words.
            b'\0' | b'\x0b' | b'\x0c' => self.state = State::Lost,
            b' ' | b'\t' | b'\r' => {
                self.index = self.index.saturating_add(u8::from(*in_word));
                *in_word = false;
            }
            _ => {
                *in_word = true;
                if self.words.wants(self.index) {
                    *quoted |= matches!(byte, b'"' | b'\'');
                    self.words.append(self.index, &[byte]);
                }
            }
        }
        None
    }

    fn finish(&mut self, command: Command) -> Option<Command> {
        *self = Self::default();
        Some(command)
    }
}
