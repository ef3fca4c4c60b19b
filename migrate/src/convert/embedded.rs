//! Finds HAProxy configurations in ConfigMaps and Secrets.

use k8s_openapi::ByteString;
use rolecall_api::json::entries;
use rolecall_api::text::without_byte_order_marks;
use serde::Deserialize;
use serde_json::Value;

use super::{haproxy, title};

/// Returns each configuration after where it was found. One without a `tcp-check` counts only if none has one.
pub fn haproxy_configs(objects: &[Value]) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for object in objects {
        let (plain, encoded) = match object["kind"].as_str() {
            Some("ConfigMap") => ("data", "binaryData"),
            Some("Secret") => ("stringData", "data"),
            _ => continue,
        };

        let texts =
            entries(&object[plain]).filter_map(|(key, value)| Some((key, value.as_str()?.to_owned())));
        let decoded = entries(&object[encoded]).filter_map(|(key, value)| {
            Some((key, String::from_utf8(ByteString::deserialize(value).ok()?.0).ok()?))
        });
        let configs = texts.chain(decoded).map(|(key, text)| (key, without_byte_order_marks(&text)));
        let configs = configs.filter(|(_, text)| haproxy::is_config(text));
        found.extend(configs.map(|(key, text)| (format!("{key} in {}", title(object)), text)));
    }
    let has_check = |(_, text): &(String, String)| text.contains("tcp-check");
    if found.iter().any(has_check) {
        found.retain(has_check);
    }
    found
}
