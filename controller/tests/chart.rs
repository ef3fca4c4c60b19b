//! Keeps the chart's values, its schema, its templates and the runbook in step.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/rolecall");

fn read(file: &str) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(format!("{CHART}/{file}")).unwrap()).unwrap()
}

fn expect_the_same_keys(values: &Value, schema: &Value, root: &Value, templates: &str) {
    let schema = schema["$ref"].as_str().map_or(schema, |path| root.pointer(&path[1..]).unwrap());
    let Some(known) = schema["properties"].as_object() else { return };
    let keys = |object: &serde_json::Map<_, _>| {
        object.keys().filter(|key| *key != "global").cloned().collect::<BTreeSet<String>>()
    };
    assert_eq!(keys(values.as_object().unwrap()), keys(known));
    for key in keys(known) {
        assert!(
            templates.contains(&format!(".{key}")) || templates.contains(&format!("{key:?}")),
            "no template reads {key}"
        );
        expect_the_same_keys(&values[&key], &known[&key], root, templates);
    }
}

#[test]
fn values_yaml_shows_every_value_and_the_templates_read_each() {
    let files = fs::read_dir(format!("{CHART}/templates")).unwrap();
    let templates: String = files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()).collect();
    let schema = read("values.schema.json");
    expect_the_same_keys(&read("values.yaml"), &schema, &schema, &templates);
}

#[test]
fn every_alert_has_a_test_and_an_entry_in_the_runbook() {
    let (runbook, tests) =
        (include_str!("../../docs/runbook.md"), include_str!("../../tests/monitoring/alerts.yaml"));
    let rules = read("monitoring/alerts.yaml")["groups"][0]["rules"].take();
    let alerts: Vec<_> =
        rules.as_array().unwrap().iter().map(|rule| rule["alert"].as_str().unwrap()).collect();
    let entries: BTreeSet<_> = runbook.split('`').filter(|word| word.starts_with("Rolecall")).collect();
    assert_eq!(entries, alerts.iter().copied().collect());
    assert_eq!(alerts.iter().find(|alert| !tests.contains(&format!("alertname: {alert}\n"))), None);
}
