use serde_json::{Value, json};

use super::{Platform, objects, pin_helper};
use crate::api;
use crate::instance::Instance;
use crate::manifest;
use crate::names::Key;

const EVERY_FIELD: &str = include_str!("../../../tests/cluster/every-field.yaml");

fn platform(helper: &str) -> Platform {
    Platform {
        helper_image: helper.into(),
        helper_pull_policy: None,
        registry: None,
        pull_secrets: Vec::new(),
    }
}

/// `None` if it is refused.
fn render(resource: &Value, platform: &Platform) -> Option<Vec<Value>> {
    let instance = Instance::check(Key::example(), resource).ok()?;
    Some(objects(&instance, &instance.roster, platform))
}

fn redis_set(resource: Value, platform: &Platform) -> Value {
    render(&resource, platform).unwrap().into_iter().find(|object| object["kind"] == "StatefulSet").unwrap()
}

/// JSON pointers to our own fields, which are those with a description.
fn own_fields(schema: &Value, at: &str) -> Vec<String> {
    let own = schema["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, field)| field["description"].is_string());
    own.flat_map(|(name, field)| {
        [vec![format!("{at}/{name}")], own_fields(field, &format!("{at}/{name}"))].concat()
    })
    .collect()
}

#[test]
fn no_field_is_ignored() {
    // These are refused, act only on live objects, or are only there so that whole claims can be pasted.
    let elsewhere = [
        "bootstrapNode",
        "auth/generate",
        "keepAfterDeletion",
        "disableMasterRollout",
        "persistentVolumeClaim/apiVersion",
        "persistentVolumeClaim/kind",
        "persistentVolumeClaim/status",
    ];
    let samples = manifest::read(EVERY_FIELD).unwrap();
    let fields = own_fields(&api::schema()["properties"]["spec"], "/spec");
    assert!(fields.len() > 100);
    for field in fields.iter().filter(|field| !elsewhere.iter().any(|other| field.contains(other))) {
        // The two Services share their code.
        let field = field.replace("replicaService/", "service/");
        let matters = |sample: &Value| {
            let mut without = sample.clone();
            without.pointer_mut(&field).map(Value::take);
            Some(render(sample, &platform("helper")).unwrap()) != render(&without, &platform("helper"))
        };
        assert!(samples.iter().any(matters), "{field} changes nothing, or every-field.yaml lacks it");
    }
}

#[test]
fn neither_the_resources_labels_nor_settings_nor_a_new_helper_change_a_pod_template() {
    let live = redis_set(json!({}), &platform("old"));
    let changed = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"redis": {"replicas": 5, "customConfig": ["hz 20"]}}});
    let mut desired = redis_set(changed, &platform("new"));
    pin_helper(&mut desired, &live);
    assert_eq!(desired["spec"]["template"], live["spec"]["template"]);

    let mut desired = redis_set(json!({"spec": {"redis": {"image": "redis:9"}}}), &platform("new"));
    pin_helper(&mut desired, &live);
    assert_eq!(desired["spec"]["template"]["spec"]["initContainers"][0]["image"], "new");
}

#[test]
fn the_template_has_what_only_a_start_or_the_scheduler_can_use() {
    let metadata = |redis| {
        let resource = json!({"metadata": {"labels": {"team": "shop"}}, "spec": {"redis": redis}});
        redis_set(resource, &platform("helper"))["spec"]["template"]["metadata"].take()
    };
    assert_ne!(metadata(json!({"customCommandRenames": [{"from": "keys"}]})), metadata(json!({})));
    let rule = json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule", "matchLabelKeys": ["team"]});
    assert_eq!(metadata(json!({"topologySpreadConstraints": [rule]}))["labels"]["team"], "shop");
}

#[test]
fn the_registry_applies_to_every_container() {
    let platform = Platform { registry: Some("mirror.example".into()), ..platform("helper") };
    let text = manifest::render(EVERY_FIELD, "default", &platform).unwrap();
    let images: Vec<_> = text.lines().filter(|line| line.contains(" image: ")).collect();
    assert!(images.len() >= 10 && images.iter().all(|line| line.contains("mirror.example/")), "{images:?}");
}

#[test]
fn what_is_printed_reads_back_the_same() {
    for object in
        manifest::read(EVERY_FIELD).unwrap().iter().flat_map(|sample| render(sample, &platform("y")).unwrap())
    {
        assert_eq!(manifest::read(&manifest::to_yaml(&object).unwrap()).unwrap(), [object]);
    }
}
