//! Renders the resource's fields as a Markdown table, from its schema.

use serde_json::Value;

use super::schema;

pub fn reference() -> String {
    let mut table = String::from("| Field | Type | Meaning |\n|---|---|---|\n");
    for part in ["spec", "status"] {
        add_rows(&schema()["properties"][part], part, &mut table);
    }
    table
}

/// The fields of Kubernetes' own types have no description, and so no row.
fn add_rows(parent: &Value, path: &str, table: &mut String) {
    for (name, field) in parent["properties"].as_object().into_iter().flatten() {
        let Some(meaning) = field["description"].as_str() else { continue };
        let choices: Vec<_> =
            field["enum"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let kind =
            if choices.is_empty() { field["type"].as_str().unwrap_or_default() } else { &choices.join(", ") };
        table.push_str(&format!("| `{path}.{name}` | {kind} | {} |\n", meaning.replace('\n', " ")));
        // Kubernetes' conditions have descriptions of their own.
        if name != "conditions" {
            add_rows(field, &format!("{path}.{name}"), table);
            add_rows(&field["items"], &format!("{path}.{name}[]"), table);
        }
    }
}
