//! Checks a resource against the CRD's schema as the API server would, with errors that name the fix.

use std::fmt;

use serde_json::{Map, Value};

use crate::json::items;

/// One thing wrong with a resource. Its text never quotes a value, which may be a password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecFault {
    pub path: String,
    pub text: String,
    pub kind: FaultKind,
}

/// The kinds of fault that `rolecall convert` repairs in different ways.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FaultKind {
    UnknownField,
    UnknownChoice,
    /// A server's command line has this option, which the spec may not set.
    RefusedOption(String),
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults(pub Vec<SpecFault>);

impl Faults {
    pub fn add(&mut self, path: impl Into<String>, text: impl Into<String>) {
        self.add_of_kind(FaultKind::Other, path, text);
    }

    pub fn add_of_kind(&mut self, kind: FaultKind, path: impl Into<String>, text: impl Into<String>) {
        self.0.push(SpecFault { path: path.into(), text: text.into(), kind });
    }

    pub fn or_ok<T>(self, value: T) -> Result<T, Self> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.iter().map(SpecFault::to_string).collect()
    }
}

impl fmt::Display for SpecFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path, self.text)
    }
}

pub fn check(value: &Value, schema: &Value, path: &str, faults: &mut Faults) {
    if let Some(wanted) = wanted_instead(value, schema) {
        let kind = if schema["enum"].is_array() { FaultKind::UnknownChoice } else { FaultKind::Other };
        return faults.add_of_kind(kind, path, format!("write {wanted}"));
    }
    for (index, item) in items(value).enumerate() {
        check(item, &schema["items"], &format!("{path}[{index}]"), faults);
    }
    let Value::Object(fields) = value else { return };
    for name in texts(&schema["required"]).filter(|name| !fields.contains_key(*name)) {
        faults.add(format!("{path}.{name}"), "it is missing; add it");
    }
    for (name, field) in fields {
        let path = format!("{path}.{name}");
        match schema["properties"].as_object() {
            None => check(field, &schema["additionalProperties"], &path, faults),
            Some(known) if known.contains_key(name) => check(field, &known[name], &path, faults),
            Some(known) => faults.add_of_kind(FaultKind::UnknownField, path, unknown_field(name, known)),
        }
    }
}

fn wanted_instead(value: &Value, schema: &Value) -> Option<String> {
    let choices: Vec<_> = texts(&schema["enum"]).collect();
    if !choices.is_empty() && !value.as_str().is_some_and(|text| choices.contains(&text)) {
        return Some(format!("one of {}", choices.join(", ")));
    }
    let (fits, wanted) = match schema["type"].as_str() {
        _ if schema["x-kubernetes-int-or-string"] == true => {
            (value.is_string() || value.is_i64(), "a whole number, or a value in quotes")
        }
        Some("string") => (value.is_string(), "text, in quotes if it looks like a number or a boolean"),
        Some("boolean") => (value.is_boolean(), "true or false, without quotes"),
        Some("integer") => (value.is_i64(), "a whole number, without quotes"),
        Some("array") => (value.is_array(), "a list"),
        Some("object") => (value.is_object(), "a mapping of names to values"),
        _ => return None,
    };
    let number = value.as_f64().unwrap_or(f64::NAN);
    match (schema["minimum"].as_f64(), schema["maximum"].as_f64()) {
        _ if !fits => Some(wanted.into()),
        (Some(least), _) if number < least => Some(format!("at least {least}")),
        (_, Some(most)) if number > most => Some(format!("at most {most}")),
        _ => None,
    }
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    items(list).filter_map(Value::as_str)
}

fn unknown_field(name: &str, known: &Map<String, Value>) -> String {
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    match known.keys().map(|other| (likeness(other), other)).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((0.85.., closest)) => format!("no such field; did you mean {closest}?"),
        _ => "no such field; remove it, or check its indentation".into(),
    }
}
