//! Tests the objects that a spec renders to.

use rolecall_api::instance::{Defaults, Instance};
use rolecall_api::names::{Component, Key};
use rolecall_api::{resource, yaml};
use serde_json::{Value, json};

use super::{Cause, Pin, Platform, objects};

const EVERY_FIELD: &str = include_str!("../../../../tests/cluster/every-field.yaml");

fn platform(helper: &str) -> Platform {
    Platform { helper_image: helper.into(), ..Platform::default() }
}

/// Returns `None` if the resource is refused.
fn render(resource: &Value, platform: &Platform) -> Option<Vec<Value>> {
    let instance = Instance::check(Key::example(), resource, Defaults::CURRENT).ok()?;
    Some(objects(&instance, &instance.membership, platform))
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
        "auth/overlap",
        "auth/users",
        "auth/disableDefaultUser",
        "tls/requireClientCertificates",
        "keepAfterDeletion",
        "disableMasterRollout",
        "redis/resize",
        "persistentVolumeClaim/apiVersion",
        "persistentVolumeClaim/kind",
        "persistentVolumeClaim/status",
    ];
    let samples = yaml::read(EVERY_FIELD).unwrap();
    let fields = own_fields(&resource::schema()["properties"]["spec"], "/spec");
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

fn pin(resource: &Value, platform: &Platform, earlier: Option<&Pin>) -> Pin {
    let cause = Cause::of(
        &Instance::check(Key::example(), resource, Defaults::CURRENT).unwrap(),
        Component::Redis,
        resource,
        earlier,
    );
    let fresh = redis_set(resource.clone(), platform)["spec"]["template"].take();
    match earlier.filter(|earlier| earlier.cause == cause) {
        Some(earlier) => earlier.clone(),
        None => (earlier.and_then(|earlier| earlier.resized(&cause, &fresh)))
            .unwrap_or_else(|| Pin::new(cause, fresh.clone(), &fresh, earlier)),
    }
}

#[test]
fn only_a_real_change_or_a_request_gives_a_new_template() {
    let with = |metadata, redis| json!({"metadata": metadata, "spec": {"redis": redis}});
    let half = json!({"resources": {"limits": {"cpu": "0.5", "memory": "1Gi"}}});
    let (first, new) = (pin(&with(json!({}), half.clone()), &platform("old"), None), platform("new"));
    let respelt = json!({
        "resources": {"limits": {"cpu": "500m", "memory": 1 << 30}},
        "replicas": 5, "customConfig": ["hz 20"], "tolerations": [], "hostNetwork": false, "reservedPodMemoryPercent": 30,
    });
    let by_helm =
        json!({"labels": {"helm.sh/chart": "x-2"}, "annotations": {"argocd.argoproj.io/tracking-id": "y"}});
    let upgraded = with(by_helm, respelt);
    assert_eq!(pin(&upgraded, &new, Some(&first)), first);
    let is_behind = |platform| first.is_behind(&redis_set(upgraded.clone(), platform)["spec"]["template"]);
    assert!(is_behind(&new) && !is_behind(&platform("old")));

    let mut spelt_out = with(json!({}), half.clone());
    spelt_out["spec"]["redis"]["image"] =
        rolecall_api::instance::images::server(resource::Engine::Redis).into();
    assert_eq!(pin(&spelt_out, &new, Some(&first)).template, first.template);

    let asked = with(json!({"annotations": {"rolecall.dev/restart": "1"}}), half.clone());
    let restarted = pin(&asked, &new, Some(&first));
    for changed in
        [&restarted, &pin(&with(json!({}), json!({"customConfig": ["databases 4"]})), &new, Some(&first))]
    {
        assert_ne!(changed.revision(), first.revision());
        assert_eq!(changed.template["spec"]["initContainers"][0]["image"], "new");
        assert_eq!(
            pin(&with(json!({}), half.clone()), &new, Some(changed)).revision() == first.revision(),
            changed != &restarted
        );
    }
    assert_eq!(
        pin(&with(json!({}), half), &new, Some(&restarted)),
        restarted,
        "the annotation was only removed"
    );
}

#[test]
fn only_cpu_and_memory_change_without_a_new_revision() {
    let with =
        |image: &str, limits| json!({"spec": {"redis": {"image": image, "resources": {"limits": limits}}}});
    let (small, large) = (json!({"memory": "1Gi"}), json!({"memory": "2Gi", "cpu": 1}));
    let (first, new) = (pin(&with("a", small.clone()), &platform("old"), None), platform("new"));
    let grown = pin(&with("a", large.clone()), &new, Some(&first));
    assert!(grown.revision() == first.revision() && grown.sizes_mark() != first.sizes_mark());
    assert_eq!(grown.template["spec"]["initContainers"][0]["image"], "old");
    assert_eq!(grown.template["spec"]["containers"][0]["resources"]["limits"]["memory"], "2Gi");

    let image_then_memory =
        pin(&with("b", large.clone()), &new, Some(&pin(&with("b", small), &new, Some(&first))));
    assert_ne!(image_then_memory.revision(), first.revision());
    assert_eq!(pin(&with("a", large), &new, Some(&image_then_memory)).revision(), first.revision());
    for other in [json!({"memory": "1Gi", "ephemeral-storage": "1Gi"}), json!({"cpu": 1})] {
        assert_ne!(pin(&with("a", other), &new, Some(&first)).revision(), first.revision());
    }
}

#[test]
fn every_field_that_reaches_a_template_is_among_its_causes() {
    for sample in yaml::read(EVERY_FIELD).unwrap() {
        let sets = |resource: &Value| {
            let instance = Instance::check(Key::example(), resource, Defaults::CURRENT).ok()?;
            let mut sets = render(resource, &platform("helper"))?;
            sets.retain(|object| object["kind"] == "StatefulSet");
            let describe = |component| {
                (
                    sets[component as usize]["spec"]["template"].clone(),
                    Cause::of(&instance, component, resource, None),
                )
            };
            Some(Component::BOTH.map(describe))
        };
        let whole = sets(&sample).unwrap();
        for field in own_fields(&resource::schema()["properties"]["spec"], "/spec") {
            let mut without = sample.clone();
            without.pointer_mut(&field).map(Value::take);
            for (before, after) in whole.iter().zip(sets(&without).iter().flatten()) {
                let cannot_change = field.contains("/storage") && !field.contains("emptyDir");
                assert!(before.0 == after.0 || before.1 != after.1 || cannot_change, "{field}");
            }
        }
    }
}

#[test]
fn another_key_for_the_password_gives_a_new_template_and_the_default_key_does_not() {
    let with = |key: Value| json!({"spec": {"auth": {"secretPath": "s", "secretKey": key}}});
    let first = pin(&with(Value::Null), &platform("old"), None);
    assert_eq!(pin(&with(json!("password")), &platform("new"), Some(&first)), first);
    let other = pin(&with(json!("other")), &platform("old"), Some(&first));
    assert_ne!(other.revision(), first.revision());
    let template = other.template.to_string();
    assert!(template.contains(r#""key":"other""#) && !template.contains(r#""key":"password""#));
}

/// If it changed, upgrading rolecall would restart every pod.
#[test]
fn a_stored_pin_reads_and_the_same_spec_still_has_the_same_cause() {
    let stored = json!({"spec": "bf9b6119a96ad89f", "resources": "7484c2b732164a7c", "restart": "", "template": {"metadata": {"annotations": {"rolecall.dev/revision": "r"}}}});
    let set = json!({"metadata": {"annotations": {"rolecall.dev/pinned": stored.to_string()}}});
    let stored = Pin::read(&serde_json::from_value(set).unwrap()).unwrap();
    let redis = json!({"image": "redis:7", "customConfig": ["databases 2"], "affinity": {}, "exporter": {"enabled": true}, "resources": {"requests": {"cpu": 1}}});
    let resource = json!({"spec": {"auth": {"secretPath": "s"}, "redis": redis}});
    let instance = Instance::check(Key::example(), &resource, Defaults::NONE).unwrap();
    assert_eq!(Cause::of(&instance, Component::Redis, &resource, None), stored.cause);
    assert_eq!(stored.revision(), Some("r"));
}

#[test]
fn a_stateful_set_that_lost_its_pin_outdates_no_pod() {
    let template = json!({"spec": {"containers": [{"name": "redis", "image": "redis:7"}]}});
    let adopted = Pin::adopt(pin(&json!({}), &platform("new"), None).cause, &template);
    assert_eq!(
        (&adopted.template, adopted.revision(), adopted.is_behind(&template)),
        (&template, None, true)
    );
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
fn what_is_printed_reads_back_the_same() {
    for object in
        yaml::read(EVERY_FIELD).unwrap().iter().flat_map(|sample| render(sample, &platform("y")).unwrap())
    {
        assert_eq!(yaml::read(&yaml::to_yaml(&object).unwrap()).unwrap(), [object]);
    }
}

#[test]
fn a_sentinels_file_is_in_memory_and_its_copy_is_not() {
    let objects = render(&json!({"metadata": {"name": "cache"}}), &platform("helper")).unwrap();
    let is_it = |it: &&Value| it["kind"] == "StatefulSet" && it["metadata"]["name"] == "rfs-cache";
    let pod = &objects.iter().find(is_it).unwrap()["spec"]["template"]["spec"];
    let source = |path: &str| {
        let find = |list: &Value, key: &str, value: &Value| {
            list.as_array().unwrap().iter().find(|it| it[key] == *value).unwrap().clone()
        };
        let mount = find(&pod["containers"][0]["volumeMounts"], "mountPath", &path.into());
        find(&pod["volumes"], "name", &mount["name"])["emptyDir"].clone()
    };
    assert_eq!(["/redis", "/rolecall/kept"].map(source), [json!({"medium": "Memory"}), json!({})]);
}

#[test]
fn the_autoscaler_may_drop_every_empty_dir_of_ours_but_the_data() {
    let spec = json!({"tls": {"secretName": "s"}, "redis": {"storage": {"emptyDir": {}}}});
    let objects = render(&json!({"spec": spec}), &platform("helper")).unwrap();
    for template in
        objects.iter().filter(|it| it["kind"] == "StatefulSet").map(|set| &set["spec"]["template"])
    {
        let volumes = template["spec"]["volumes"].as_array().unwrap().iter();
        let scratch = volumes.filter(|it| it["emptyDir"].is_object() && it["name"] != "redis-data");
        let names: Vec<_> = scratch.map(|it| it["name"].as_str().unwrap()).collect();
        let annotations = &template["metadata"]["annotations"];
        assert_eq!(
            annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"],
            names.join(",")
        );
    }
}

#[test]
fn no_pod_names_a_user_where_the_cluster_assigns_them_or_the_spec_has_emptied_its_contexts() {
    let with = |pods: Value| json!({"spec": {"redis": pods, "sentinel": pods}});
    let exporter = json!({"enabled": true});
    let emptied = with(json!({"securityContext": {}, "containerSecurityContext": {}, "exporter": exporter}));
    let assigning = Platform { assigns_user_ids: true, ..platform("helper") };
    for (resource, platform) in
        [(emptied, platform("helper")), (with(json!({"exporter": exporter})), assigning)]
    {
        let text = json!(render(&resource, &platform).unwrap()).to_string();
        assert_eq!(
            ["runAsUser", "runAsGroup", "fsGroup"].into_iter().find(|field| text.contains(field)),
            None
        );
    }
}
