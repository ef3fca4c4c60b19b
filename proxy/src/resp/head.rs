//! Keeps the first bytes of a frame from the server, which are enough to tell what kind of answer it is.

const LENGTH: usize = 32;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FrameHead {
    bytes: [u8; LENGTH],
    length: u8,
}

impl FrameHead {
    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        let free = &mut self.bytes[usize::from(self.length)..];
        let count = bytes.len().min(free.len());
        free[..count].copy_from_slice(&bytes[..count]);
        self.length += count as u8;
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length)]
    }

    pub(crate) fn is_full(&self) -> bool {
        usize::from(self.length) == LENGTH
    }

    pub(crate) fn is(&self, prefix: &str) -> bool {
        self.bytes().starts_with(prefix.as_bytes())
    }

    pub(crate) fn is_error(&self) -> bool {
        self.is("-") || self.is("!")
    }

    /// Gives the first item of an array or a push, if that is a short string.
    pub(crate) fn first_item(&self) -> &[u8] {
        let mut lines = self.bytes().split(|byte| *byte == b'\n');
        match (lines.next(), lines.next(), lines.next()) {
            (Some([b'*' | b'>', ..]), Some([b'$', ..]), Some([item @ .., b'\r'])) => item,
            _ => b"",
        }
    }
}
