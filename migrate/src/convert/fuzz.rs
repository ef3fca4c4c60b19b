//! Damaged and hostile manifests against `convert` and `render`.

use std::sync::LazyLock;

use fastrand::Rng;
use rolecall_api::yaml;
use rolecall_controller::manifest;
use rolecall_controller::plan::render::Platform;
use rolecall_sandbox::fuzz::{self, mutate, pick};
use serde_json::{Value, json};

use super::{ConvertOptions, convert, ot};

const INPUTS: [&str; 3] = [
    include_str!("../../../tests/loopback/inputs/spotahome.yaml"),
    include_str!("../../../tests/loopback/inputs/ot.yaml"),
    include_str!("../../../tests/cluster/every-field.yaml"),
];
#[rustfmt::skip]
const TOKENS: [&str; 32] = [
    " ", "\n", "\r", "\t", "\"", "'", "\\", "#", ": ", "- ", "? ", "[", "]", "{", "}", "&a ", "*a", "<<: ", "!!binary ", "|\n",
    "---\n", "...\n", "~", "no", "0o17", ".inf", ".", "\u{feff}", "\u{85}", "\u{2028}", "\x1b", "é",
];

/// Ours as the old operator's too, since the two specs are alike.
static DOCUMENTS: LazyLock<Vec<Vec<Value>>> = LazyLock::new(|| {
    let theirs = INPUTS[2].replace("rolecall.dev/v1alpha1", "databases.spotahome.com/v1");
    INPUTS.into_iter().chain([&*theirs]).map(|text| yaml::read(text).unwrap()).collect()
});

#[test]
fn damaged_yaml_gives_an_error_or_a_resource_that_renders() {
    fuzz::run(150, |rng| {
        let input = pick(rng, &INPUTS).as_bytes();
        check(&String::from_utf8_lossy(&mutate(rng, input, &TOKENS)));
    });
}

#[test]
fn any_value_in_any_field_gives_an_error_or_a_resource_that_renders() {
    fuzz::run(150, |rng| {
        let mut documents = pick(rng, &DOCUMENTS).clone();
        for _ in 0..rng.u8(1..4) {
            let index = rng.usize(..documents.len());
            let mut pointers = Vec::new();
            list_pointers(&documents[index], "", &mut pointers);
            let other = documents[index].pointer(pick::<String>(rng, &pointers)).unwrap().clone();
            change(documents[index].pointer_mut(pick::<String>(rng, &pointers)).unwrap(), other, rng);
        }
        check(&Value::from(documents).to_string());
    });
}

#[test]
fn alias_bombs_and_deep_nesting_are_refused() {
    let bomb = |first: &str, level: fn(usize) -> String| {
        (1..30)
            .fold(format!("a0: &a0 {first}\n"), |text, n| text + &format!("a{n}: &a{n} {}\n", level(n - 1)))
    };
    let deep = 100_000;
    for text in [
        bomb("[x]", |n| format!("[*a{n}, *a{n}, *a{n}]")),
        bomb("{k: v}", |n| format!("{{x: {{<<: *a{n}}}, y: {{<<: *a{n}}}, z: {{<<: *a{n}}}}}")),
        bomb(&"x".repeat(1 << 20), |n| format!("[*a{n}, *a{n}]")),
        "a: &a [*a]".into(),
        "[".repeat(deep),
        "[".repeat(deep) + &"]".repeat(deep),
        "{\"items\":[".repeat(deep) + &"]}".repeat(deep) + " {}",
        "- ".repeat(deep) + "x",
        "? ".repeat(deep) + "x",
        // Each is shallow, and together they are deep.
        (1..99).fold("a0: &a0 x\n".into(), |text: String, n| {
            text + &format!("a{n}: &a{n} {}*a{}{}\n", "[".repeat(50), n - 1, "]".repeat(50))
        }),
    ] {
        let message = convert(&text, &ConvertOptions::default()).err().unwrap().to_string();
        assert!(message.contains("neither YAML nor JSON") && message.len() < 1000, "{message:.1000}");
    }
}

#[test]
fn a_resource_with_very_many_unknown_fields_does_not_hang() {
    fuzz::ends(|_| {
        let fields = Value::from_iter((0..40_000).map(|number| (number.to_string(), 1)));
        let resource = json!({
            "apiVersion": "databases.spotahome.com/v1",
            "kind": "RedisFailover",
            "metadata": {"name": "cache"},
            "spec": {"proxy": fields},
        });
        assert!(convert(&resource.to_string(), &ConvertOptions::default()).unwrap().notes.len() > 40_000);
    });
}

#[test]
fn a_whole_clusters_replications_and_sentinels_do_not_hang() {
    fuzz::ends(|_| {
        let object = |kind: &str, number: usize| {
            json!({
                "apiVersion": "redis.redis.opstreelabs.in/v1beta2",
                "kind": kind,
                "metadata": {"name": "redis", "namespace": number.to_string()},
                "spec": {"redisSentinelConfig": {"redisReplicationName": "redis"}},
            })
        };
        let pairs =
            (0..500).flat_map(|number| ["RedisReplication", "RedisSentinel"].map(|it| object(it, number)));
        ot::check_references(&Vec::from_iter(pairs)).unwrap();
    });
}

fn check(text: &str) {
    fuzz::show("input", text.as_bytes());
    let platform = Platform::default();
    let render = |text: &str| {
        let objects = yaml::read(&manifest::render(text, "default", &platform)?).unwrap();
        assert!(objects.iter().all(|object| object["kind"].is_string() && object["metadata"].is_object()));
        anyhow::Ok(())
    };
    match convert(text, &ConvertOptions::default()) {
        Ok(conversion) => {
            fuzz::show("output", conversion.text.as_bytes());
            render(&conversion.text).unwrap();
        }
        Err(error) => {
            assert_clear(&error);
            render(text).unwrap_or_else(|error| assert_clear(&error));
        }
    }
    for document in yaml::read(text).into_iter().flatten().filter(Value::is_object) {
        assert_eq!(yaml::read(&yaml::to_yaml(&document).unwrap()).unwrap(), [document]);
    }
}

/// It names a place in the input, or says what to give instead.
fn assert_clear(error: &anyhow::Error) {
    let message = format!("{error:#}");
    let marks = ["line ", "spec", "metadata", "apiVersion", "; ", "Give ", "write ", "it holds no"];
    assert!(marks.iter().any(|mark| message.contains(mark)), "{message}");
}

fn list_pointers(value: &Value, pointer: &str, all: &mut Vec<String>) {
    all.push(pointer.into());
    for (key, field) in value.as_object().into_iter().flatten() {
        list_pointers(field, &format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1")), all);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        list_pointers(item, &format!("{pointer}/{index}"), all);
    }
}

fn change(value: &mut Value, other: Value, rng: &mut Rng) {
    let damaged = |text: &str, rng: &mut Rng| {
        String::from_utf8_lossy(&mutate(rng, text.as_bytes(), &TOKENS)).into_owned()
    };
    match value {
        _ if rng.u8(..4) == 0 => {
            let odd = [
                json!(null),
                json!(true),
                json!(-1),
                json!(1.5),
                json!(""),
                json!([]),
                json!({}),
                json!([null]),
            ];
            *value = if rng.bool() { other } else { pick(rng, &odd).clone() };
        }
        Value::String(text) => *text = damaged(text, rng),
        Value::Number(_) => *value = json!(pick(rng, &[0, 1, -1, 65_536, i32::MAX.into(), i64::MAX])),
        Value::Array(items) => items.push(items.first().filter(|_| rng.bool()).cloned().unwrap_or(other)),
        Value::Object(fields) => {
            let key = fields.keys().nth(rng.usize(..=fields.len())).cloned().unwrap_or_default();
            let field = fields.remove(&key).unwrap_or(other);
            fields.extend(rng.bool().then(|| (damaged(&key, rng), field)));
        }
        Value::Bool(switch) => *switch = !*switch,
        Value::Null => *value = other,
    }
}
