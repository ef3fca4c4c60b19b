//! `rolecall render` and `rolecall crd`, which need no cluster.

use std::process::Output;

use crate::support::rolecall;

const MANIFEST: &str = "apiVersion: rolecall.dev/v1alpha1\nkind: RedisFailover\nmetadata:\n  name: cache\nspec:\n  redis:\n    replicas: 2\n";

fn render(text: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    rolecall().arg("render").arg(file.path()).output().unwrap()
}

#[test]
fn the_same_resource_in_any_wrapping_gives_the_same_objects() {
    let plain = String::from_utf8(render(MANIFEST).stdout).unwrap();
    assert_eq!(plain.matches("\nkind: Service\n").count(), 2 + 3 + 4);
    let json = r#"{"apiVersion": "rolecall.dev/v1alpha1", "kind": "RedisFailover", "metadata": {"name": "cache", "uid": "1"},
        "spec": {"redis": {"replicas": 2}}, "status": {"master": "rfr-cache-0"}}"#;
    for text in [
        format!("\u{feff}{}", MANIFEST.replace('\n', "\r\n")),
        format!("# A comment\n---\nkind: Secret\n---\n{MANIFEST}---\n"),
        format!(r#"{{"kind": "List", "items": [{json}]}}"#),
    ] {
        assert_eq!(String::from_utf8(render(&text).stdout).unwrap(), plain, "{text}");
    }
}

#[test]
fn a_bad_manifest_gets_the_path_and_the_fix_and_no_objects() {
    for (text, message) in [
        (
            MANIFEST.replace("replicas", "replica"),
            "\"cache\": spec.redis.replica: no such field; did you mean replicas?",
        ),
        (MANIFEST.replace("  redis:", "redis:"), "redis: no such field; does it belong under spec?"),
        (MANIFEST.replace("cache", "Cache"), "metadata.name: use 1 to 48 lower-case"),
        (MANIFEST.replace("rolecall.dev/v1alpha1", "databases.spotahome.com/v1"), "deletes its volumes"),
        ("password: [hunter2\nb: 1".into(), "neither YAML nor JSON"),
        (String::new(), "holds no object of kind RedisFailover"),
    ] {
        let Output { status, stdout, stderr } = render(&text);
        let said = String::from_utf8(stderr).unwrap();
        assert!(
            status.code() == Some(1)
                && stdout.is_empty()
                && said.contains(message)
                && !said.contains("hunter2"),
            "{said}"
        );
    }
}

#[test]
fn crd_prints_what_the_chart_installs() {
    let printed = rolecall().arg("crd").output().unwrap().stdout;
    assert!(printed == include_bytes!("../../charts/rolecall/crds/redisfailovers.yaml"), "run make crd");
}
