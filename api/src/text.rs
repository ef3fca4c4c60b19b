//! Text as users' editors save it.

/// Removes the byte-order mark from the start of each line, since files that were joined have one each.
pub fn without_byte_order_marks(text: &str) -> String {
    text.split_inclusive(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}')).collect()
}
