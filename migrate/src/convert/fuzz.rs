//! Checks that `convert` and `render` give a result or a clear error for damaged and hostile manifests.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rolecall_api::yaml;
use rolecall_controller::manifest;
use rolecall_controller::plan::render::Platform;
use rolecall_testkit::property::{self, Damage, assert_finishes, damage, damaged_text};
use serde_json::{Value, json};

use super::{ConvertOptions, convert, ot};

const INPUTS: [&str; 3] = [
    include_str!("../../../tests/loopback/inputs/spotahome.yaml"),
    include_str!("../../../tests/loopback/inputs/ot.yaml"),
    include_str!("../../../tests/cluster/every-field.yaml"),
];
#[rustfmt::skip]
const TOKENS: &[&str] = &[
    " ", "\n", "\r", "\t", "\"", "'", "\\", "#", ": ", "- ", "? ", "[", "]", "{", "}", "&a ", "*a", "<<: ", "!!binary ", "|\n",
    "---\n", "...\n", "~", "no", "0o17", ".inf", ".", "\u{feff}", "\u{85}", "\u{2028}", "\x1b", "é",
];

/// Our resource also serves as one of the Spotahome operator's, since the two specs are alike.
static DOCUMENTS: LazyLock<Vec<Vec<Value>>> = LazyLock::new(|| {
    let theirs = INPUTS[2].replace("rolecall.dev/v1alpha1", "databases.spotahome.com/v1");
    INPUTS.into_iter().chain([&*theirs]).map(|text| yaml::read(text).unwrap()).collect()
});

#[test]
fn damaged_yaml_gives_an_error_or_a_resource_that_renders() {
    property::check(150, damaged_text(select(&INPUTS), TOKENS), |text| check(&text));
}

#[test]
fn any_value_in_any_field_gives_an_error_or_a_resource_that_renders() {
    let changes = vec((any::<[Index; 3]>(), change()), 1..4);
    let inputs = (any::<Index>(), changes).prop_map(|(input, changes)| {
        let mut documents = input.get(&DOCUMENTS).clone();
        for ([document, target, source], change) in changes {
            let (document, mut pointers) = (document.get_mut(&mut documents), Vec::new());
            list_pointers(document, "", &mut pointers);
            let other = document.pointer(source.get::<String>(&pointers)).unwrap().clone();
            change.apply(document.pointer_mut(target.get::<String>(&pointers)).unwrap(), other);
        }
        Value::from(documents).to_string()
    });
    property::check(150, inputs, |text| check(&text));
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
    assert_finishes(|| {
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
    assert_finishes(|| {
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
    let platform = Platform::default();
    let render = |text: &str| {
        let objects = yaml::read(&manifest::render(text, "default", &platform)?).unwrap();
        assert!(objects.iter().all(|object| object["kind"].is_string() && object["metadata"].is_object()));
        anyhow::Ok(())
    };
    match convert(text, &ConvertOptions::default()) {
        Ok(conversion) => {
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

/// A clear error names a place in the input, or says what to give instead.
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

/// A change to one value. What it does depends on that value's type.
#[derive(Debug)]
struct Change {
    ignores_type: bool,
    variant: bool,
    choice: Index,
    damage: Damage,
}

fn change() -> impl Strategy<Value = Change> {
    (proptest::bool::weighted(0.25), any::<(bool, Index)>(), damage(TOKENS)).prop_map(
        |(ignores_type, (variant, choice), damage)| Change { ignores_type, variant, choice, damage },
    )
}

impl Change {
    /// `other` is a value from elsewhere in the same document.
    fn apply(&self, value: &mut Value, other: Value) {
        let damaged = |text: &str| String::from_utf8_lossy(&self.damage.apply(text.as_bytes())).into_owned();
        match value {
            _ if self.ignores_type => {
                let odd = json!([null, true, -1, 1.5, "", [], {}, [null]]);
                *value = if self.variant { other } else { self.choice.get(odd.as_array().unwrap()).clone() };
            }
            Value::String(text) => *text = damaged(text),
            Value::Number(_) => {
                *value = json!(self.choice.get(&[0, 1, -1, 65_536, i32::MAX.into(), i64::MAX]))
            }
            Value::Array(items) => {
                items.push(items.first().filter(|_| self.variant).cloned().unwrap_or(other))
            }
            Value::Object(fields) => {
                let key = fields.keys().nth(self.choice.index(fields.len() + 1)).cloned().unwrap_or_default();
                let field = fields.remove(&key).unwrap_or(other);
                fields.extend(self.variant.then(|| (damaged(&key), field)));
            }
            Value::Bool(switch) => *switch = !*switch,
            Value::Null => *value = other,
        }
    }
}
