//! Formats rows as columns that line up.

use std::fmt::Display;

pub fn row<const N: usize>(cells: [&dyn Display; N]) -> [String; N] {
    cells.map(|cell| cell.to_string())
}

pub fn cell(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or_else(|| "-".into(), ToString::to_string)
}

/// Returns `None` if there are no rows.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Option<String> {
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   ")).collect();
        format!("{}\n", cells.trim_end())
    };
    (rows.len() > 1).then(|| rows.iter().map(line).collect())
}
