//! Reads manifests as kubectl does, and writes YAML.

use anyhow::{Result, anyhow};
use serde_json::Value;

pub fn to_yaml(value: &Value) -> Result<String> {
    // A folded string is easily misread, and no line of ours is worth the risk.
    Ok(serde_saphyr::to_string_with_options(
        value,
        serde_saphyr::ser_options! { min_fold_chars: usize::MAX, folded_wrap_chars: usize::MAX },
    )?)
}

/// Reads YAML as kubectl does, or JSON, and unwraps any lists.
pub fn read(text: &str) -> Result<Vec<Value>> {
    // jq and several runs of kubectl print one JSON value after another, which is not YAML.
    let values: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let documents = match values {
        Ok(values) if values.len() > 1 => values,
        _ => read_yaml(text)?,
    };
    Ok(documents.into_iter().flat_map(unwrap_lists).collect())
}

fn read_yaml(text: &str) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        // The default budget ends at about 1 MiB of kubectl's output.
        budget: serde_saphyr::budget! { max_documents: 100_000, max_nodes: 4_000_000, max_events: 8_000_000 },
        // Otherwise a block of over 32 lines that is commented out can be an error.
        emit_comments: false,
        // A snippet could show a Secret that shares the file.
        with_snippet: false,
        legacy_octal_numbers: true,
    };
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| anyhow!("it is neither YAML nor JSON: {error}"))
}

fn unwrap_lists(mut document: Value) -> Vec<Value> {
    let list = if document["items"].is_array() { document["items"].take() } else { document };
    match list {
        Value::Array(items) => items.into_iter().flat_map(unwrap_lists).collect(),
        object => vec![object],
    }
}
