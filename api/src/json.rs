//! JSON as the API server treats it: a null is an absent field.

use serde_json::Value;

pub fn without_nulls(mut value: Value) -> Value {
    drop_nulls(&mut value);
    value
}

/// Returns `None` for an empty list or map, which is better left out than owned by our field manager.
pub fn unless_empty<T>(collection: &T) -> Option<&T>
where
    for<'a> &'a T: IntoIterator,
{
    collection.into_iter().next().map(|_| collection)
}

/// Sets a field that is absent. A parent of the wrong type is left as it is, for the check to name.
pub fn set_default(parent: &mut Value, path: &[&str], value: Value) {
    match path {
        [] if parent.is_null() => *parent = value,
        [key, rest @ ..] if parent.is_object() || parent.is_null() => {
            set_default(&mut parent[*key], rest, value)
        }
        _ => {}
    }
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Returns the items of a list. Any other value has none.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns the fields of an object. Any other value has none.
pub fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// Returns the text of a string. Any other value counts as empty.
pub fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
