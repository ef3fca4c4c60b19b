//! Looks for the passwords that the chart or the controller made, everywhere but in a Secret.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::{Namespace, eventually, expect_ready, reader};

/// A place, and what it holds if it can be read.
type Reading = (String, Option<String>);

/// Returns a place where one of the passwords can be read, if there is any.
pub(crate) fn find(namespace: &Namespace) -> Option<String> {
    let Ok(secrets) = eventually("the Secrets", || namespace.list("secrets")) else {
        return Some("anywhere, for the Secrets cannot be listed".into());
    };
    let passwords = generated_passwords(&secrets);
    let has_password = |text: &String| passwords.iter().any(|it| text.contains(it));
    let mut readings = objects_and_logs(namespace).chain(admin_pages(namespace)).chain(command_lines());
    readings.find(|(_, text)| text.as_ref().is_some_and(has_password)).map(|(place, _)| place)
}

fn generated_passwords(secrets: &[Value]) -> Vec<String> {
    let values = secrets.iter().filter_map(|it| it["data"].as_object()).flat_map(|data| data.values());
    values
        .filter_map(|value| String::from_utf8(BASE64_STANDARD.decode(value.as_str()?).ok()?).ok())
        .filter(|text| text.len() >= 32 && text.bytes().all(|it| it.is_ascii_alphanumeric()))
        .collect()
}

fn objects_and_logs(namespace: &Namespace) -> impl Iterator<Item = Reading> {
    let core = format!("/api/v1/namespaces/{}", namespace.name);
    let mut places = Vec::from(["events", "configmaps", "pods"].map(|kind| format!("{core}/{kind}")));
    places.extend(reader::path(&namespace.name, "rf"));
    let pods = namespace.list("pods").unwrap_or_default();
    for pod in pods.iter().filter(|it| it["spec"]["nodeName"].is_string()) {
        let log = |container: &Value| {
            let (pod, container) = (pod["metadata"]["name"].as_str()?, container["name"].as_str()?);
            Some(format!("{core}/pods/{pod}/log?container={container}"))
        };
        let containers = ["containers", "initContainers"].map(|it| pod["spec"][it].as_array());
        let logs = containers.into_iter().flatten().flatten().filter_map(log);
        places.extend(logs.flat_map(|log| [format!("{log}&previous=true"), log]));
    }
    places.into_iter().map(|place| (place.clone(), reader::read_text(&place).ok()))
}

fn admin_pages(namespace: &Namespace) -> Vec<Reading> {
    let proxies = namespace.list("pods -l app.kubernetes.io/component=proxy").unwrap_or_default();
    let ready = proxies.iter().filter(|it| expect_ready(it).is_ok());
    ready
        .filter_map(|proxy| proxy["metadata"]["name"].as_str())
        .flat_map(|pod| [(pod, "/metrics"), (pod, "/status")])
        .map(|(pod, path)| (format!("{pod}{path}"), namespace.fetch(pod, 9180, path).ok()))
        .collect()
}

fn command_lines() -> impl Iterator<Item = Reading> {
    let files = fs::read_dir("/proc").into_iter().flatten().flatten().map(|it| it.path().join("cmdline"));
    files.map(|file| (file.display().to_string(), fs::read_to_string(&file).ok()))
}
