//! Finds where each command ends, an array of bulk strings or an inline line, and keeps the words
//! of those that matter.

use std::sync::Arc;

use rolecall_redis::commands::{
    CommandInfo, CommandKind, CommandName, CommandSpec, LearnedCommands, MAX_NAME_BYTES,
};

use super::length::{LengthParser, ParsedLength, take_body, take_whole_string, whole_header};
use super::words::CommandWords;

#[derive(Debug, Default)]
pub(crate) struct RequestFramer {
    state: RequestPart,
    arguments_left: u64,
    /// This is the index of the argument or inline word that is passing. It saturates.
    index: u8,
    /// These four describe the command that is passing, or has just ended.
    pub(crate) spec: CommandSpec,
    pub(crate) name: CommandName,
    pub(crate) is_inline: bool,
    words: Option<Box<CommandWords>>,
    /// While this is set, every word of each new command is kept.
    pub(crate) keeps_all: bool,
    /// Without the learned commands, every unknown command is taken to be ordinary.
    pub(crate) table: Option<Arc<LearnedCommands>>,
}

#[derive(Debug, Default)]
enum RequestPart {
    #[default]
    Between,
    Count(LengthParser),
    Dollar,
    Length(LengthParser),
    /// `left` includes the closing CRLF.
    Body {
        left: u64,
        keep: bool,
    },
    Inline {
        in_word: bool,
        keep: bool,
    },
    Lost,
}

impl RequestFramer {
    /// Takes bytes from the front of `bytes`, up to the end of one command.
    #[inline(always)]
    pub(crate) fn next(&mut self, bytes: &mut &[u8]) -> Option<CommandKind> {
        if bytes.is_empty() {
            return None;
        }
        if self.is_between()
            && !self.keeps_all
            && let Some(rest) = self.after_ordinary_command(bytes)
        {
            (*bytes, self.is_inline) = (rest, false);
            return Some(CommandKind::Ordinary);
        }
        self.next_by_steps(bytes)
    }

    #[inline(never)]
    fn next_by_steps(&mut self, bytes: &mut &[u8]) -> Option<CommandKind> {
        while let [first, rest @ ..] = *bytes {
            match &mut self.state {
                RequestPart::Between => {
                    (self.name, self.spec) = Default::default();
                    self.is_inline = *first != b'*';
                    if self.keeps_all || self.words.is_some() {
                        self.words = self.keeps_all.then(|| CommandWords::wanting(usize::MAX).into());
                    }
                    if *first == b'*' {
                        *bytes = rest;
                        self.state = RequestPart::Count(LengthParser::default());
                    } else {
                        self.state = RequestPart::Inline { in_word: false, keep: false };
                    }
                }
                RequestPart::Count(length) => match length.read(bytes) {
                    ParsedLength::Partial => {}
                    ParsedLength::Null | ParsedLength::Length(0) => return self.finish(CommandKind::Empty),
                    ParsedLength::Length(count) => {
                        (self.arguments_left, self.state) = (count, RequestPart::Dollar)
                    }
                    ParsedLength::Malformed => self.state = RequestPart::Lost,
                },
                RequestPart::Dollar => {
                    *bytes = rest;
                    self.state = if *first == b'$' {
                        RequestPart::Length(LengthParser::default())
                    } else {
                        RequestPart::Lost
                    };
                }
                RequestPart::Length(length) => match length.read(bytes) {
                    ParsedLength::Partial => {}
                    ParsedLength::Length(length) => {
                        self.state = RequestPart::Body { left: length + 2, keep: self.begin_word(length) };
                    }
                    ParsedLength::Null | ParsedLength::Malformed => self.state = RequestPart::Lost,
                },
                RequestPart::Body { left, keep } => {
                    let text_left = left.saturating_sub(2) as usize;
                    let body = take_body(bytes, left);
                    let has_ended = *left == 0;
                    if *keep {
                        self.keep(&body[..body.len().min(text_left)]);
                    }
                    if has_ended && let Some(command) = self.end_argument() {
                        return Some(command);
                    }
                }
                RequestPart::Inline { in_word, keep } => {
                    *bytes = rest;
                    let (in_word, keep) = (*in_word, *keep);
                    if let Some(command) = self.inline(*first, in_word, keep) {
                        return Some(command);
                    }
                }
                RequestPart::Lost => *bytes = &[],
            }
        }
        None
    }

    /// Reads the description of an unknown command. Gives `None` while the server has yet to be asked.
    pub(crate) fn describe<T>(&self, name: &CommandName, read: impl FnOnce(&CommandInfo) -> T) -> Option<T> {
        match &self.table {
            Some(table) => table.read(name.text(), read),
            None => Some(read(&CommandInfo::UNDESCRIBED)),
        }
    }

    /// Says whether the first argument, or the server's description, makes the passing command an ordinary one.
    #[inline(never)]
    pub(crate) fn is_ordinary_after_all(&self, command: CommandKind, first_argument: &[u8]) -> bool {
        let spec = match command {
            CommandKind::HashImport => Some(CommandSpec::of_subcommand(&self.name, first_argument)),
            CommandKind::Unknown => self.describe(&self.name, |it| it.spec(first_argument)),
            _ => None,
        };
        spec.is_some_and(|spec| spec.kind == CommandKind::Ordinary)
    }

    pub(crate) fn kept_bytes(&self) -> usize {
        self.words.as_ref().map_or(0, |words| words.cost())
    }

    /// Takes the words of the command that has just ended.
    pub(crate) fn take_words(&mut self) -> CommandWords {
        self.words.take().map(|words| words.hand_over()).unwrap_or_default()
    }

    /// Gives how many of the next bytes need not be seen.
    pub(crate) fn body_left(&self) -> u64 {
        match self.state {
            RequestPart::Body { left, keep: false } => left,
            _ => 0,
        }
    }

    /// Accounts for `count` bytes, at most [`Self::body_left`], that passed unseen.
    pub(crate) fn skip(&mut self, count: u64) -> Option<CommandKind> {
        let RequestPart::Body { left, .. } = &mut self.state else { return None };
        *left -= count;
        if *left == 0 { self.end_argument() } else { None }
    }

    pub(crate) fn is_between(&self) -> bool {
        matches!(self.state, RequestPart::Between)
    }

    pub(crate) fn is_lost(&self) -> bool {
        matches!(self.state, RequestPart::Lost)
    }

    /// Says whether the bytes of the word that begins must be seen.
    #[inline]
    fn begin_word(&mut self, length: u64) -> bool {
        match &mut self.words {
            Some(words) => words.begin(length),
            None => self.index == 0 && length <= MAX_NAME_BYTES as u64,
        }
    }

    #[inline]
    fn keep(&mut self, bytes: &[u8]) {
        if self.index == 0 {
            self.name.append(bytes);
        }
        if let Some(words) = &mut self.words {
            words.append(bytes);
        }
    }

    #[inline]
    fn end_word(&mut self) {
        if self.index == 0 {
            self.spec = CommandSpec::of(&self.name);
            if self.spec.kind == CommandKind::Unknown
                && self.describe(&self.name, CommandInfo::is_always_ordinary) == Some(true)
            {
                self.spec.kind = CommandKind::Ordinary;
            }
            if self.spec.kind != CommandKind::Ordinary && self.words.is_none() {
                self.begin_keeping();
            }
        }
        self.index = self.index.saturating_add(1);
    }

    #[cold]
    fn begin_keeping(&mut self) {
        let mut words = CommandWords::wanting(self.spec.kind.words_wanted());
        if words.begin(0) {
            words.append(self.name.text());
            self.words = Some(words.into());
        }
    }

    #[inline]
    fn end_argument(&mut self) -> Option<CommandKind> {
        self.end_word();
        self.arguments_left -= 1;
        if self.arguments_left == 0 {
            return self.finish(self.spec.kind);
        }
        self.state = RequestPart::Dollar;
        None
    }

    fn inline(&mut self, byte: u8, in_word: bool, keep: bool) -> Option<CommandKind> {
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => {
                if in_word {
                    self.end_word();
                }
                self.state = RequestPart::Inline { in_word: false, keep: false };
                if byte == b'\n' {
                    return self.finish(if self.index == 0 { CommandKind::Empty } else { self.spec.kind });
                }
            }
            // Redis looks no further than a NUL, and the other two are spaces only between words.
            b'\0' | b'\x0b' | b'\x0c' => self.state = RequestPart::Lost,
            // Quotes can spell any word, so assume the worst instead of unquoting.
            b'"' | b'\'' if self.index == 0 || (self.index == 1 && self.spec.kind == CommandKind::Client) => {
                self.state = RequestPart::Lost;
            }
            _ => {
                let keep = if in_word { keep } else { self.begin_word(0) };
                self.state = RequestPart::Inline { in_word: true, keep };
                match &mut self.words {
                    Some(words) if keep && matches!(byte, b'"' | b'\'') => words.mark_incomplete(),
                    _ if keep => self.keep(&[byte]),
                    _ => {}
                }
            }
        }
        None
    }

    #[inline]
    fn finish(&mut self, command: CommandKind) -> Option<CommandKind> {
        let is_refused = command.takes_no_arguments() && self.index > 1;
        (self.state, self.index) = (RequestPart::Between, 0);
        Some(if is_refused { CommandKind::Ordinary } else { command })
    }

    /// This is a shortcut for the usual case, in which the whole command has arrived and none of its words matter.
    #[inline(always)]
    fn after_ordinary_command<'a>(&mut self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let (count, mut rest) = whole_header(b'*', bytes).filter(|(count, _)| *count > 0)?;
        let (length, word) = whole_header(b'$', rest)?;
        rest = word.get(length + 2..)?;
        self.name.set(word, length);
        self.spec = CommandSpec::of(&self.name);
        let command = self.spec.kind;
        if command != CommandKind::Ordinary {
            let first_argument = if count > 1 { take_whole_string(&mut { rest })? } else { b"" };
            self.is_ordinary_after_all(command, first_argument).then_some(())?;
        }
        (1..count).try_for_each(|_| take_whole_string(&mut rest).map(drop))?;
        Some(rest)
    }
}
