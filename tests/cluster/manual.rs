//! The manual's commands work as they are printed.

use rolecall_lab::Namespace;
use serde_json::json;

use crate::{page, setting, until};

#[test]
fn the_tutorial_counts_on_through_a_crash_and_a_switchover() {
    let namespace = Namespace::new("tutorial").unwrap();
    let mut page = page("tutorial", &namespace);
    let counts = || -> Vec<usize> {
        namespace.kubectl("logs deployment/counter").unwrap().lines().map(|it| it.parse().unwrap()).collect()
    };
    assert!(page.follow("Install").unwrap().contains("3/3     3/3         Ready"));
    page.follow("Connect an application").unwrap();
    // The second block uses a variable that the first one sets.
    let script = page.take("Kill the master").unwrap() + &page.take("Switch over").unwrap();
    let output = page.run(&script).unwrap();
    assert!(output.contains("and none was closed"), "{output}");
    let show = page.take("See what happened").unwrap();
    until("both changes of master", || {
        page.run(&show).map(|it| it.contains("Requested") && it.contains("Crashed"))
    });

    let before = counts().len();
    until("the counter to go on", || Ok(counts().len() > before));
    let counts = counts();
    assert_eq!(counts, Vec::from_iter(1..=counts.len()), "the application saw a gap or a restart");
    page.follow("Clean up").unwrap();
    assert_eq!(page.untaken(), ["Before you start"].into(), "the lab builds the image in its own way");
}

#[test]
fn the_values_for_a_cache_and_a_queue_do_what_the_page_says() {
    let namespace = Namespace::new("production").unwrap();
    let mut page = page("how-to/prepare-for-production", &namespace);
    for (heading, name, expected) in
        [("A cache", "cache", ["allkeys-lru", "no", "0"]), ("A queue", "queue", ["noeviction", "yes", "1"])]
    {
        page.follow(heading).unwrap();
        let (instance, keys) =
            (namespace.instance(name), ["maxmemory-policy", "appendonly", "min-replicas-to-write"]);
        assert_eq!(keys.map(|key| setting(&instance, 0, key)), expected);
        assert_eq!(setting(&instance, 0, "maxmemory").parse::<u64>().unwrap() >> 20, 691);
        until("a write", || Ok(instance.client()?.run(&["SET", "key", "value"])? == "OK"));
    }
    assert!(page.untaken().is_empty());
}

#[test]
fn the_runbook_frees_a_master_that_is_full_and_one_that_is_paused() {
    let namespace = Namespace::new("runbook").unwrap();
    let resources = json!({"requests": {"memory": "100Mi"}, "limits": {"memory": "100Mi"}});
    let spec = json!({"redis": {"replicas": 1, "resources": resources, "storage": {"emptyDir": {}}}, "sentinel": {"replicas": 1}});
    let (instance, mut page) = (namespace.ready_instance(spec).unwrap(), page("runbook", &namespace));
    let mut client = instance.client().unwrap();
    let fill = |key: usize| client.run(&["SETRANGE", &key.to_string(), "100000", "x"]).err();
    assert!((0..2000).find_map(fill).unwrap().to_string().contains("OOM"));
    instance.wait_for_reason("Available", "MemoryFull").unwrap();
    assert!(page.follow("Memory is full").unwrap().contains("Biggest string found"));
    page.follow("Memory is full").unwrap();
    instance.wait_for_reason("Available", "Available").unwrap();

    let section = "The master is paused or has too many clients";
    instance.client().unwrap().run(&["CLIENT", "PAUSE", "600000", "WRITE"]).unwrap();
    let _find = page.take(section).unwrap();
    page.follow(section).unwrap();
    assert_eq!(instance.client().unwrap().run(&["SET", "key", "value"]).unwrap(), "OK");
}
