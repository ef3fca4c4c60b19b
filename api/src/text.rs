//! Checks and cleans the text that users write.

/// Removes the byte-order mark from the start of each line, since files that were joined have one each.
pub fn without_byte_order_marks(text: &str) -> String {
    text.split_inclusive(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}')).collect()
}

/// Whether the text has only ASCII letters, digits and these `signs`. An empty text does.
pub fn is_alphanumeric_or(text: &str, signs: &str) -> bool {
    text.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it))
}

/// Returns `default` for a field that the spec leaves empty.
pub fn or_default<'a>(given: &'a str, default: &'a str) -> &'a str {
    if given.is_empty() { default } else { given }
}
