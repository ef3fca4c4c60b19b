//! A converted resource means what its source did, or a note says how it differs.
//!
//! These call the library, since a debug build of the binary takes half a second to build the schema.

use rolecall_controller::manifest;
use rolecall_controller::plan::render::Platform;
use rolecall_migrate::convert::{ConvertOptions, convert};

use super::{MARKER, Printed, assert_has, run};
use crate::support::rolecall;

fn spotahome(redis: &str) -> String {
    format!(
        "{{apiVersion: databases.spotahome.com/v1, kind: RedisFailover, metadata: {{name: a}}, \
         spec: {{redis: {{{redis}}}}}}}"
    )
}

fn ot(spec: &str) -> String {
    format!(
        "{{apiVersion: redis.redis.opstreelabs.in/v1beta2, kind: RedisReplication, metadata: {{name: a}}, \
         spec: {{clusterSize: 3, kubernetesConfig: {{image: 'redis:7.4.1'}}, {spec}}}}}"
    )
}

fn on_one_line(yaml: &str) -> String {
    yaml.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn render(ours: &str) -> anyhow::Result<String> {
    manifest::render(ours, "default", &Platform::default())
}

/// The output is checked by `render`, and then put on one line.
#[track_caller]
fn converted(input: &str) -> Printed {
    let conversion = convert(input, &ConvertOptions::default()).unwrap();
    render(&conversion.text).unwrap();
    let printed = Printed { output: on_one_line(&conversion.text), notes: conversion.notes.join("\n") };
    assert!(!format!("{printed:?}").contains(MARKER), "{printed:?}");
    printed
}

/// Returns the objects that the converted resource makes, on one line.
fn rendered(input: &str) -> String {
    on_one_line(&render(&convert(input, &ConvertOptions::default()).unwrap().text).unwrap())
}

#[test]
fn a_maxmemory_under_the_limit_is_kept_whatever_the_request() {
    let resources = "resources: {requests: {memory: 200Mi}, limits: {memory: 1Gi}}";
    let Printed { output, notes } =
        converted(&spotahome(&format!("{resources}, customConfig: [maxmemory 300mb]")));
    assert_has(&output, &["- maxmemory 300mb", "memory: 200Mi"]);
    assert!(!notes.contains("maxmemory"), "{notes}");
}

#[test]
fn a_maxmemory_that_leaves_too_little_free_gets_room_or_the_nearest_value() {
    for (resources, ours, note) in [
        (
            "limits: {memory: 320Mi}",
            &["maxmemory 300mb", "Percent: 6 "][..],
            "reservedPodMemoryPercent becomes 6",
        ),
        (
            "limits: {memory: 300Mi}",
            &["maxmemory 300mb", "Percent: 0 "],
            "reservedPodMemoryPercent becomes 0",
        ),
        ("requests: {memory: 200Mi}", &["maxmemory 300mb", "memory: 334Mi"], "request becomes 334Mi"),
        (
            "limits: {memory: 100Mi}",
            &["maxmemory 94371840"],
            "above the memory limit, so it becomes 94371840",
        ),
    ] {
        let Printed { output, notes } =
            converted(&spotahome(&format!("resources: {{{resources}}}, customConfig: [maxmemory 300mb]")));
        assert_has(&output, ours);
        assert_has(&notes, &[note]);
    }
}

#[test]
fn the_user_and_group_of_an_ot_pod_are_not_overridden() {
    let objects = rendered(&ot("podSecurityContext: {runAsUser: 4242, runAsGroup: 4242, fsGroup: 4242}"));
    assert_has(&objects, &["runAsUser: 4242", "readOnlyRootFilesystem: true"]);
    assert!(!objects.contains("runAsUser: 1000") && !objects.contains("runAsGroup: 1000"), "{objects}");
    let objects = rendered(&ot("podSecurityContext: {runAsGroup: 4242}"));
    assert!(objects.contains("runAsUser: 1000") && !objects.contains("runAsGroup: 1000"), "{objects}");
    let objects = rendered(&ot("podSecurityContext: {runAsUser: 0}"));
    assert!(!objects.contains("runAsNonRoot: true"), "{objects}");
}

#[test]
fn an_ot_container_that_runs_as_root_is_not_barred_by_our_default_for_the_pod() {
    let init = "initContainer: {enabled: true, image: tools, securityContext: {runAsUser: 0}}";
    assert_has(&converted(&ot(init)).output, &["securityContext: fsGroup: 1000 storage:"]);
    assert!(!rendered(&ot("securityContext: {runAsUser: 0}")).contains("runAsNonRoot: true"));
}

#[test]
fn a_refused_option_leaves_the_rest_of_the_command() {
    let kept = "command: - redis-server - /redis/redis.conf - --databases - \"64\" customC";
    for (command, ours, named) in [
        ("/redis/redis.conf, --port, '6400', --databases, '64'", &[kept][..], "command[--port] is not"),
        ("/redis/redis.conf, --bind, 0.0.0.0, '::', --databases, '64'", &[kept], "command[--bind] is not"),
        (
            "/redis/redis.conf, --databases, '64', '--masterauth hunter2 --x'",
            &[kept],
            "[--masterauth] is not",
        ),
        ("/redis/redis.conf, --masterauth, --hunter2, --databases, '64'", &[kept], "[--masterauth] is not"),
        ("/redis/redis.conf, --masterauth=hunter2, --databases, '64'", &[kept], "[--masterauth] is not"),
        ("/redis/redis.conf, --tls-key-file-pass, hunter2, --databases, '64'", &[kept], "file-pass] is not"),
        ("--databases, '64'", &[kept], "now reads /redis/redis.conf"),
        ("/etc/own.conf, --databases, '64'", &[kept], "/etc/own.conf"),
        (
            "/redis/redis.conf, --databases, '64', --replica-priority, '5'",
            &[kept, "- replica-priority 5"],
            "",
        ),
        ("/redis/redis.conf, --rename-command, KEYS, '', --databases, '64'", &[kept, "from: KEYS"], ""),
    ] {
        let Printed { output, notes } =
            converted(&spotahome(&format!("port: 6400, command: [redis-server, {command}]")));
        assert_has(&output, ours);
        assert_has(&notes, &[named]);
    }
}

#[test]
fn a_refused_option_leaves_the_rest_of_a_shell_command_or_names_what_goes_with_it() {
    let with = |line: &str| converted(&spotahome(&format!("command: [sh, -c, '{line}']")));
    let simple =
        with(r#"exec redis-server /redis/redis.conf --masterauth "a --hunter2" --save "" --port $(P)"#);
    assert_has(&simple.output, &["exec redis-server /redis/redis.conf --save \"\""]);
    assert!(!simple.output.contains("$(P)"), "{simple:?}");
    let script = with("P=hunter2; redis-server /redis/redis.conf --masterauth $P --databases 64");
    assert_has(&script.notes, &["spec.redis.command is not carried over", "--databases"]);
}

#[test]
fn an_acl_that_is_dropped_leaves_the_instance_closed() {
    for redis in [
        "command: [redis-server, /redis/redis.conf, --aclfile, /acl/users]",
        "command: [redis-server, /redis/redis.conf, --user, default, 'on', '>hunter2']",
        "customConfig: [aclfile /acl/users]",
        "customConfig: ['\"requirepass\" hunter2']",
    ] {
        assert_has(&converted(&spotahome(redis)).output, &["secretPath: a-auth"]);
    }
}

#[test]
fn a_probe_that_needs_the_old_operators_script_keeps_its_timings() {
    let probe =
        "customReadinessProbe: {exec: {command: [sh, /redis-readiness/ready.sh]}, timeoutSeconds: 17}";
    assert_has(&converted(&spotahome(probe)).output, &["- pod - ready timeoutSeconds: 17"]);
}

#[test]
fn embedded_sentinels_keep_that_operators_quorum() {
    assert_has(&converted(&ot("sentinel: {size: 5}")).output, &["- quorum 2"]);
}

#[test]
fn a_label_of_ot_pods_that_ours_overrides_is_named() {
    let labels = "name: a, labels: {app.kubernetes.io/name: shop, team: web}";
    let notes = converted(&ot("").replace("name: a", labels)).notes;
    assert!(notes.contains("label app.kubernetes.io/name") && !notes.contains("team"), "{notes}");
}

#[test]
fn no_password_in_a_file_is_printed() {
    let url = "'redis://:hunter2@old:6379'";
    let fields = [
        format!("exporter: {{enabled: true, args: [--redis.addr, {url}]}}"),
        "exporter: {enabled: true, args: ['--redis.addr=redis://:hunter2@old']}".into(),
        format!("exporter: {{enabled: true, env: [{{name: REDIS_ADDR, value: {url}}}]}}"),
        "exporter: {enabled: true, env: [{name: REDIS_PASSWORD, value: hunter2}]}".into(),
        "exporter: {enabled: true, args: [--redis.password, hunter2]}".into(),
        "customConfig: [tls-key-file-pass hunter2]".into(),
        "command: [redis-server, /redis/redis.conf, --requirepass=hunter2]".into(),
        "image: *hunter2".into(),
        "image: !hunter2 [".into(),
        "image: !!hunter2 a".into(),
        "image: !!int hunter2".into(),
        "image: !hunter2!a b".into(),
    ];
    let mut inputs: Vec<_> = fields.iter().map(|redis| spotahome(redis)).collect();
    inputs.push(spotahome("").replace("redis: {}", &format!("bootstrapNode: {{host: {url}}}")));
    inputs.push(spotahome("").replace("redis: {}", &format!("auth: {{secretPath: {url}}}")));
    inputs.push(spotahome("").replace(
        "redis: {}",
        "sentinel: {command: [redis-server, /redis/sentinel.conf, --sentinel, auth-pass, mymaster, hunter2]}",
    ));
    let as_ours = |input: &str| input.replace("databases.spotahome.com/v1", "rolecall.dev/v1alpha1");
    for input in inputs {
        let conversion = convert(&input, &ConvertOptions::default()).map(|it| it.text + &it.notes.concat());
        for outcome in [conversion, render(&as_ours(&input))] {
            let said = outcome.unwrap_or_else(|error| format!("{error:#}"));
            assert!(!said.contains(MARKER), "{said}");
        }
    }
    // An error may name a key, which the binary masks. `run` fails the test if the password is printed.
    let with_key = spotahome(&format!("{url}: 1"));
    assert_has(&converted(&with_key).notes, &["redis://***@old"]);
    assert_has(&run(rolecall().args(["render", "-"]), &as_ours(&with_key)).unwrap_err(), &["no such field"]);
}

#[test]
fn render_masks_a_password_in_the_users_own_containers_and_convert_warns_of_it() {
    let redis = "extraContainers: [{name: b, image: b, env: [{name: DB_PASSWORD, value: PW}]}], \
        customLivenessProbe: {exec: {command: [sh, -c, 'redis-cli -a PW ping']}}";
    let ours = spotahome(redis).replace("databases.spotahome.com/v1", "rolecall.dev/v1alpha1");
    let objects = render(&ours.replace("PW", MARKER)).unwrap();
    assert!(!objects.contains(MARKER), "{objects}");
    assert_has(&objects, &["redis-cli -a *** ping"]);
    let notes = converted(&spotahome(redis)).notes;
    assert_has(
        &notes,
        &["extraContainers[0].env[0].value seems to hold a password", "exec.command[2] seems"],
    );
}

#[test]
fn the_security_context_of_ots_first_api_version_is_the_pods() {
    let input = ot("securityContext: {runAsUser: 4242, fsGroup: 4242}").replace("v1beta2", "v1beta1");
    assert_has(&converted(&input).output, &[" securityContext: fsGroup: 4242 runAsUser: 4242"]);
}
