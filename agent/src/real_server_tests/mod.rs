//! Tests settings and data files on the real server that is on the PATH.

#[cfg(test)]
mod access;
#[cfg(test)]
mod replica;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rolecall_api::instance::Instance;
use rolecall_api::memory::Grant;
use rolecall_api::names::{Component, Key};
use rolecall_api::stored::boot_only::is_boot_only;
use rolecall_api::stored::membership::{Membership, Setting};
use rolecall_api::stored::tls::Tls;
use rolecall_api::stored::users::Users;
use rolecall_sandbox::{Server, ServerOptions, default_program, wait_for};
use rolecall_servers::saved_defaults::SavedDefaults;
use rolecall_servers::settings::SettingRefusal;
use tempfile::TempDir;

use super::handover::abandon_first_aof;
use crate::boot::dry_run::DryRun;
use crate::boot::{choose_settings, config};
use crate::pod::LocalPod;
use crate::volume::data_files::{DAMAGED, DataFiles};

/// A pod's volume, and the server that the agent's configuration starts on it.
pub struct TestPod {
    pub volume: TempDir,
    /// It stands for the image's folder of bundled modules.
    pub modules: TempDir,
    pub renames: BTreeMap<String, String>,
    pub users: Users,
}

fn settings(lines: &[&str]) -> Vec<Setting> {
    let parse = |line: &&str| {
        let words: Vec<_> = line.split(' ').collect();
        Setting::new(words[0], &words[1..])
    };
    lines.iter().map(parse).collect()
}

impl TestPod {
    pub fn new() -> Self {
        let [volume, modules] = [(); 2].map(|()| TempDir::new().unwrap());
        Self { volume, modules, renames: BTreeMap::new(), users: Users::generate().unwrap() }
    }

    /// Starts the server as a master, on a port that the sandbox chooses.
    pub async fn boot(&self, lines: &[&str], grant: Option<Grant>) -> (Server, LocalPod) {
        let membership = Membership {
            redis_settings: settings(lines),
            renames: self.renames.clone(),
            ..Membership::example(1)
        };
        let (name, users, local) = ("rfr-cache-0".into(), self.users.clone(), config::NOBODY);
        let mut pod = LocalPod { name, component: Component::Redis, ordinal: 0, local, membership, users };
        let (command, scratch) =
            ([default_program().unwrap().display().to_string(), "file".into()], TempDir::new().unwrap());
        let dry_run = DryRun { command: &command, folder: scratch.path() };
        let modules = [self.modules.path().to_str().unwrap()];
        let saved = choose_settings(&mut pod, grant, &dry_run, self.volume.path(), &modules).await.unwrap();
        let file = config::redis(&pod, pod.address().unwrap(), local, &saved);
        let kept = file.lines().filter(|line| {
            !["port ", "dir ", "replicaof ", "replica-announce-"].iter().any(|it| line.starts_with(it))
        });
        let config =
            kept.fold(format!("dir {}\n", self.volume.path().display()), |all, line| all + line + "\n");
        let server = Server::start(ServerOptions { config, ..ServerOptions::default() }).unwrap();
        wait_for("the data to load", || server.run(&["DBSIZE"]).ok()).unwrap();
        pod.local = server.address;
        (server, pod)
    }

    fn data(&self) -> DataFiles {
        DataFiles::new(self.volume.path(), &Membership::example(1))
    }

    /// Kills the server, and gives the value of `k` after a start with those settings.
    async fn crash(&self, server: Server, lines: &[&str]) -> String {
        drop(server);
        self.boot(lines, None).await.0.run(&["GET", "k"]).unwrap()
    }
}

fn get(server: &Server, key: &str) -> String {
    server.run(&["CONFIG", "GET", key]).unwrap().split_once(' ').map_or("", |it| it.1).into()
}

fn wait_for_rewrite(server: &Server) {
    let is_idle = |name| server.info(name).unwrap() == "0";
    wait_for("the rewrite", || {
        (is_idle("aof_rewrite_in_progress") && is_idle("aof_rewrite_scheduled")).then_some(())
    })
    .unwrap();
}

/// Waits until the volume's clock has moved on, which it does in steps.
fn tick(folder: &Path) {
    let now = || {
        fs::write(folder.join("clock"), "x").unwrap();
        folder.join("clock").metadata().unwrap().modified().unwrap()
    };
    let before = now();
    wait_for("the clock", || (now() > before).then_some(())).unwrap();
}

#[tokio::test]
async fn a_removed_line_returns_to_its_default_whether_it_came_at_boot_or_later() {
    const KEYS: [&str; 6] = [
        "hz",
        "save",
        "maxmemory-policy",
        "client-output-buffer-limit",
        "notify-keyspace-events",
        "repl-timeout",
    ];
    let fixture = TestPod::new();
    let defaults = {
        let (plain, _) = fixture.boot(&[], None).await;
        KEYS.map(|key| get(&plain, key))
    };
    let (server, pod) =
        fixture.boot(&["hz 20", "save ", "client-output-buffer-limit pubsub 1mb 0 0"], None).await;
    let later = [
        "hz 30",
        "hz 40",
        "maxmemory-policy allkeys-lru",
        "client-output-buffer-limit normal 2mb 0 0",
        "notify-keyspace-events KEA",
        "repl-timeout 7",
    ];
    assert_eq!(pod.server().configure(&settings(&later)).await.unwrap(), []);
    assert_eq!([get(&server, "hz"), get(&server, "save")], ["40", "900 1 300 10"]);
    assert_eq!(get(&server, KEYS[3]), defaults[3].replace("normal 0", "normal 2097152"));
    assert_eq!(pod.server().configure(&[]).await.unwrap(), []);
    assert_eq!(KEYS.map(|key| get(&server, key)), defaults);
}

#[tokio::test]
async fn a_removed_line_whose_default_is_unknown_lingers() {
    let fixture = TestPod::new();
    let (server, pod) = fixture.boot(&["hz 20"], None).await;
    // This is what the agent saves when no dry run is possible.
    let unknown = SavedDefaults { defaults: [("hz".into(), None)].into(), ..SavedDefaults::default() };
    server.run(&["ACL", "SETUSER", SavedDefaults::USER, "resetkeys", &unknown.rule()]).unwrap();
    pod.server().configure(&settings(&["hz 20", "no-such-line 1"])).await.unwrap();
    pod.server().configure(&settings(&["hz 20", "repl-timeout 7"])).await.unwrap();
    assert_eq!(pod.server().configure(&[]).await.unwrap(), [SettingRefusal::Lingers("hz".into())]);
    assert_eq!(get(&server, "repl-timeout"), "60");
}

#[tokio::test]
async fn lines_that_redis_rejects_are_reported_and_the_rest_take_effect() {
    let lines = [
        "no-such-line 1",
        "hz 20",
        "databases many",
        "loadmodule /no/such.so",
        "timeout soon",
        "tcp-backlog 77",
    ];
    let fixture = TestPod::new();
    let (server, pod) = fixture.boot(&lines, None).await;
    assert_eq!(["hz", "databases", "tcp-backlog"].map(|key| get(&server, key)), ["20", "16", "77"]);
    let refusals = pod.server().configure(&settings(&lines)).await.unwrap();
    let describe = |refusal: &SettingRefusal| match refusal {
        SettingRefusal::Rejected { key, .. } => format!("rejected {key}"),
        other => format!("{other:?}"),
    };
    assert_eq!(
        refusals.iter().map(describe).collect::<Vec<_>>(),
        ["Skipped(\"databases\")", "Skipped(\"loadmodule\")", "rejected no-such-line", "rejected timeout"]
    );
}

#[tokio::test]
async fn only_redis_6_is_kept_to_tls_1_2() {
    let fixture = TestPod::new();
    let (server, mut pod) = fixture.boot(&[], None).await;
    let [name, chain, key, roots] = Default::default();
    pod.users.tls = Some(Tls { name, chain, key, roots, checks_clients: false });
    let (command, scratch) =
        ([default_program().unwrap().display().to_string(), "file".into()], TempDir::new().unwrap());
    let dry_run = DryRun { command: &command, folder: scratch.path() };
    choose_settings(&mut pod, None, &dry_run, fixture.volume.path(), &[]).await.unwrap();
    let is_6 = server.info("redis_version").unwrap().starts_with("6.");
    assert_eq!(pod.membership.redis_setting("tls-protocols").as_deref(), is_6.then_some("TLSv1.2"));
}

#[tokio::test]
async fn the_memory_defaults_are_in_the_boot_configuration() {
    let grant = Grant { bytes: 100 << 20 };
    let fixture = TestPod::new();
    let (server, _) = fixture.boot(&["repl-backlog-size 2mb"], Some(grant)).await;
    assert_eq!(["maxmemory", "repl-backlog-size"].map(|key| get(&server, key)), ["70778880", "2097152"]);
    assert!(get(&server, "client-output-buffer-limit").contains(" 11796480 0 0 "));
}

#[tokio::test]
async fn every_setting_that_a_running_server_refuses_is_rolled_out_or_reserved() {
    let fixture = TestPod::new();
    let (server, _) = fixture.boot(&[], None).await;
    let all = server.client().unwrap().call(&["CONFIG", "GET", "*"]).unwrap();
    let all: Vec<_> = rolecall_redis::reply::items(&all).iter().map(rolecall_sandbox::text).collect();
    let is_reserved = |key: &str| {
        let resource = serde_json::json!({"spec": {"redis": {"customConfig": [format!("{key} 1")]}}});
        Instance::check(Key::example(), &resource, rolecall_api::instance::Defaults::NONE).is_err()
    };
    assert!(all.len() > 200);
    for pair in all.chunks(2).filter(|pair| !is_boot_only(&pair[0]) && !is_reserved(&pair[0])) {
        let error = server.run(&["CONFIG", "SET", &pair[0], &pair[1]]).err().map(|it| it.to_string());
        assert!(error.as_ref().is_none_or(|it| it.contains("RDMA")), "{pair:?}: {error:?}");
    }
}

#[tokio::test]
async fn a_crash_during_or_after_turning_the_aof_on_keeps_the_data() {
    const ON: [&str; 3] = ["appendonly yes", "appendfsync always", "save "];
    let fixture = TestPod::new();
    let (server, pod) = fixture.boot(&[], None).await;
    for command in
        [&["SET", "k", "saved"][..], &["SAVE"], &["CONFIG", "SET", "rdb-key-save-delay", "60000000"]]
    {
        server.run(command).unwrap();
    }
    pod.server().configure(&settings(&ON)).await.unwrap();
    assert_eq!(server.info("aof_rewrite_in_progress").unwrap(), "1");
    drop(server);

    let (server, pod) = fixture.boot(&ON, None).await;
    assert_eq!(server.run(&["GET", "k"]).unwrap(), "saved");
    pod.server().configure(&settings(&ON)).await.unwrap();
    wait_for_rewrite(&server);
    tick(fixture.volume.path());
    server.run(&["SET", "k", "logged"]).unwrap();
    assert_eq!(fixture.crash(server, &ON).await, "logged");

    // The membership in the pod may be behind, or the AOF may just have been turned off.
    let (server, pod) = fixture.boot(&[], None).await;
    assert_eq!(server.run(&["GET", "k"]).unwrap(), "logged");
    pod.server().configure(&[]).await.unwrap();
    assert_eq!(get(&server, "appendonly"), "no");
    assert!(!fixture.data().discard_aof().unwrap(), "no snapshot has its writes yet");

    server.run(&["SET", "k", "saved again"]).unwrap();
    tick(fixture.volume.path());
    server.run(&["SAVE"]).unwrap();
    assert!(fixture.data().discard_aof().unwrap());
    assert_eq!(fixture.crash(server, &ON).await, "saved again");
}

#[tokio::test]
async fn a_server_that_is_stopped_during_its_first_rewrite_saves_a_snapshot() {
    const ON: [&str; 2] = ["appendonly yes", "save "];
    let fixture = TestPod::new();
    let (mut server, pod) = fixture.boot(&[], None).await;
    server.run(&["SET", "k", "unsaved"]).unwrap();
    server.run(&["CONFIG", "SET", "rdb-key-save-delay", "60000000"]).unwrap();
    pod.server().configure(&settings(&ON)).await.unwrap();
    server.run(&["CONFIG", "SET", "rdb-key-save-delay", "0"]).unwrap();
    abandon_first_aof(pod.server(), &fixture.data()).await.unwrap();
    server.process.terminate().unwrap();
    wait_for("it to stop", || server.process.exit_status()).unwrap();
    assert_eq!(fixture.crash(server, &ON).await, "unsaved");
}

#[tokio::test]
async fn data_that_is_set_aside_can_be_put_back() {
    const ON: [&str; 2] = ["appendonly yes", "appendfsync always"];
    let fixture = TestPod::new();
    assert_eq!(fixture.data().set_aside(DAMAGED).unwrap(), None);
    fixture.boot(&ON, None).await.0.run(&["SET", "k", "v"]).unwrap();
    assert!(fixture.data().set_aside(DAMAGED).unwrap().unwrap().is_dir());
    assert_eq!(fixture.boot(&ON, None).await.0.run(&["DBSIZE"]).unwrap(), "0");
    fixture.data().put_back().unwrap();
    assert_eq!(fixture.boot(&ON, None).await.0.run(&["GET", "k"]).unwrap(), "v");
}
