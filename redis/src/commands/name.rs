//! Holds a command's name in lower case, without allocating.

/// The longest name that Redis has is GEORADIUSBYMEMBER_RO.
pub const MAX_NAME_BYTES: usize = 20;

/// A command's first word, in lower case.
#[derive(Clone, Copy, Debug, Default)]
pub struct CommandName {
    bytes: [u8; MAX_NAME_BYTES],
    /// This goes on counting past the buffer, so that a longer word matches no command.
    length: u8,
}

impl CommandName {
    #[inline]
    pub fn of(word: &[u8]) -> Self {
        let mut name = Self::default();
        name.append(&word[..word.len().min(MAX_NAME_BYTES + 1)]);
        name
    }

    /// Becomes the first `length` of `bytes`. It takes them in one piece where more bytes follow.
    /// Making a new value and moving it here instead was measured to cost 10 ns a command.
    #[inline(always)]
    pub fn set(&mut self, bytes: &[u8], length: usize) {
        match bytes.first_chunk::<MAX_NAME_BYTES>() {
            Some(chunk) => {
                self.bytes = chunk.map(|byte| byte.to_ascii_lowercase());
                self.length = length.min(MAX_NAME_BYTES + 1) as u8;
            }
            None => *self = Self::of(&bytes[..length]),
        }
    }

    #[inline]
    pub fn append(&mut self, bytes: &[u8]) {
        for byte in bytes {
            if let Some(slot) = self.bytes.get_mut(usize::from(self.length)) {
                *slot = byte.to_ascii_lowercase();
            }
            self.length = self.length.saturating_add(1);
        }
    }

    /// A name that is too long to hold gives an empty text.
    #[inline]
    pub fn text(&self) -> &[u8] {
        self.bytes.get(..usize::from(self.length)).unwrap_or_default()
    }
}
