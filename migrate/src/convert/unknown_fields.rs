//! Checks that `convert` names whatever it does not understand in its input.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use rolecall_api::yaml;
use rolecall_testkit::property::check;
use serde_json::{Value, json};

use super::{ConvertOptions, convert};

const UNKNOWN: &str = "zz-unknown";
/// Any key is valid in these mappings.
const FREE_FORM: [&str; 9] = [
    "labels",
    "annotations",
    "podLabels",
    "podAnnotations",
    "serviceAnnotations",
    "nodeSelector",
    "matchLabels",
    "requests",
    "limits",
];
/// Each input comes with the section to ask for.
const HAPROXY_INPUTS: [(&str, Option<&str>); 4] = [
    (include_str!("../../../tests/loopback/inputs/haproxy.cfg"), None),
    (include_str!("../../../tests/loopback/inputs/redis-ha.cfg"), None),
    (include_str!("../../../tests/loopback/inputs/several.cfg"), Some("sessions")),
    (include_str!("../../../tests/loopback/inputs/several.cfg"), Some("queue")),
];

#[test]
fn an_unknown_field_anywhere_in_a_spotahome_resource_is_named() {
    let ours = include_str!("../../../tests/cluster/every-field.yaml");
    let mut documents = read(&ours.replace("rolecall.dev/v1alpha1", "databases.spotahome.com/v1"));
    documents.push(json!({
        "apiVersion": "databases.spotahome.com/v1",
        "kind": "RedisFailover",
        "metadata": {"name": "copy"},
        "spec": {"bootstrapNode": {"host": "old.example"}},
    }));
    check_named_in_resources(120, documents.into_iter().map(|document| vec![document]).collect());
}

#[test]
fn an_unknown_field_anywhere_in_an_ot_resource_is_named() {
    let documents = read(include_str!("../../../tests/loopback/inputs/ot-every-field.yaml"));
    check_named_in_resources(
        200,
        [0..2, 0..2, 2..3, 3..4].map(|instance| documents[instance].to_vec()).into(),
    );
}

#[test]
fn an_unknown_line_or_option_anywhere_in_a_haproxy_cfg_is_named() {
    // An option may stand before any other, so it must not hide the one that follows it.
    let others = select(&[" check ", " ssl ", " inter ", " verify ", " backup", " disabled", " v4v6"]);
    let additions = (any::<Index>(), proptest::bool::weighted(0.33), select(&["", " 1", " on"]), others);
    check(
        1000,
        (select(&HAPROXY_INPUTS), additions),
        |((input, section), (line, is_new_line, addition, other))| {
            let options = ConvertOptions { section: section.map(Into::into), ..ConvertOptions::default() };
            let code = |line: &str| line.split("  # ").next().unwrap().trim_end().to_owned();
            let mut lines: Vec<_> = input.lines().filter(|line| !line.starts_with('#')).map(code).collect();
            lines.retain(|line| !line.is_empty());
            let before = convert(&lines.join("\n"), &options).unwrap();
            let mut at = line.index(lines.len());
            // A word after a bare defaults would be its name.
            if is_new_line || lines[at] == "defaults" {
                at += 1;
                lines.insert(at, format!("  {UNKNOWN} 1"));
            } else {
                let has_options = ["server", "bind "].iter().any(|it| lines[at].contains(it));
                let before_option = lines[at].find(other).filter(|_| has_options);
                let place = before_option.unwrap_or(lines[at].len());
                lines[at].insert_str(place, &format!(" {UNKNOWN}{addition}"));
            }
            let text = lines.join("\n");
            let header = lines[..=at].iter().rposition(|line| !line.starts_with(' ')).unwrap();
            let after = match convert(&text, &options) {
                Ok(after) => after,
                Err(error) => return assert!(format!("{error:#}").contains("line "), "{error:#}"),
            };
            let is_about = |note: &str, index: usize| {
                let place = note.split(':').next().unwrap();
                place.split([' ', ',']).any(|number| number == (index + 1).to_string())
            };
            // A line or a section that is left out whole is named by its first words.
            let keyword = lines[at].split_whitespace().next().unwrap();
            let whole_line = [&format!(": {keyword} "), ": a disabled server", ": prometheus-exporter"];
            let is_named = |note: &String| {
                (is_about(note, at)
                    && (note.contains(UNKNOWN) || whole_line.iter().any(|it| note.contains(it))))
                    || (is_about(note, header) && note.contains(": the section "))
            };
            assert!(after.notes.iter().any(is_named), "{}\n{:#?}", lines[at], after.notes);
            assert_eq!(after.text, before.text, "{}", lines[at]);
        },
    );
}

fn read(text: &str) -> Vec<Value> {
    yaml::read(text).unwrap()
}

/// Each instance is the list of the documents that make it up.
fn check_named_in_resources(cases: u32, instances: Vec<Vec<Value>>) {
    let values =
        vec![json!(false), json!(0), json!(""), json!({}), json!([]), json!("text"), json!({"a": true})];
    let inputs =
        (select(instances), any::<Index>(), select(values)).prop_map(|(documents, mapping, value)| {
            let (mut input, mut mappings) = (Value::from(documents), Vec::new());
            list_mappings(&input, "", &mut mappings);
            let pointer: &String = mapping.get(&mappings);
            input.pointer_mut(pointer).unwrap()[UNKNOWN] = value;
            (pointer.clone(), input.to_string())
        });
    check(cases, inputs, |(pointer, input)| {
        let said = match convert(&input, &ConvertOptions::default()) {
            Ok(conversion) => conversion.notes.join("\n"),
            Err(error) => format!("{error:#}"),
        };
        assert!(said.contains(UNKNOWN), "{pointer}\n{said}");
    });
}

fn list_mappings(value: &Value, pointer: &str, all: &mut Vec<String>) {
    if let Some(fields) = value.as_object() {
        all.push(pointer.into());
        for (key, field) in fields.iter().filter(|(key, _)| !FREE_FORM.contains(&key.as_str())) {
            list_mappings(field, &format!("{pointer}/{key}"), all);
        }
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        list_mappings(item, &format!("{pointer}/{index}"), all);
    }
}
