//! Tests modules, and what the agent does for a replica, on the real server that is on the PATH.

use std::fs;
use std::path::Path;
use std::process::Command;

use rolecall_api::stored::accounts::{Account, words};
use rolecall_redis::info::ServerInfo;
use rolecall_sandbox::{Server, WAIT_TIMEOUT, default_program, wait_for};
use rolecall_servers::snapshot;
use tokio::time::{sleep, timeout};

use super::TestPod;
use crate::handover::hand_over;
use crate::pod::LocalPod;
use crate::repair::ReplicaRepair;
use crate::supervise::ServerExit;
use crate::supervise::replica::save_snapshot;

/// This module has a data type, and the command `tiny.set KEY`, which makes a key of that type.
/// `tiny.fail KEY` fails and is replicated all the same, as `BF.ADD` is when its filter is full.
const MODULE: &str = r#"
static int (*get)(const char *, void *);
static void *type;
#define API(result, name) ({ result (*f)(); get("RedisModule_" name, &f); f; })
static void *load(void *io, int version) { return (void *)API(long, "LoadUnsigned")(io); }
static void save(void *io, void *value) { API(void, "SaveUnsigned")(io, (long)value); }
static void release(void *value) {}
static int set(void *ctx, void **argv, int argc) {
    void *key = API(void *, "OpenKey")(ctx, argv[1], 3);
    API(int, "ModuleTypeSetValue")(key, type, (void *)1);
    API(void, "CloseKey")(key);
    API(int, "ReplicateVerbatim")(ctx);
    return API(int, "ReplyWithSimpleString")(ctx, "OK");
}
static int fail(void *ctx, void **argv, int argc) {
    API(int, "ReplicateVerbatim")(ctx);
    return API(int, "ReplyWithError")(ctx, "ERR it is full");
}
int RedisModule_OnLoad(void *ctx, void **argv, int argc) {
    void *methods[] = {(void *)1, load, save, 0, 0, 0, release};
    get = *(void **)ctx;
    if (API(int, "IsModuleNameBusy")("tiny")) return 1;
    API(void, "SetModuleAttribs")(ctx, "tiny", 1, 1);
    type = API(void *, "CreateDataType")(ctx, "tiny-type", 0, methods);
    API(int, "CreateCommand")(ctx, "tiny.fail", fail, "write", 1, 1, 1);
    return API(int, "CreateCommand")(ctx, "tiny.set", set, "write", 1, 1, 1);
}
"#;

fn build_module(file: &Path) {
    let source = file.with_extension("c");
    fs::write(&source, MODULE).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-w", "-shared", "-fPIC", "-o"]).args([file, &source]);
    assert!(compiler.status().expect("this test needs a C compiler").success());
}

/// Returns another pod of the same instance.
fn sibling(fixture: &TestPod) -> TestPod {
    let mut sibling = TestPod::new();
    sibling.users = fixture.users.clone();
    sibling
}

/// Makes the server a promotable replica, as its agent would.
fn attach(replica: &Server, master: &Server) {
    replica.run(&["CONFIG", "SET", "replica-announce-ip", &replica.address.ip().to_string()]).unwrap();
    replica.follow(master).unwrap();
    wait_for("the sync", || (replica.info("master_link_status").ok()? == "up").then_some(())).unwrap();
    replica.run(&["CONFIG", "SET", "replica-priority", "100"]).unwrap();
}

async fn look(pod: &LocalPod) -> ServerInfo {
    snapshot::ask_server(pod.local, &pod.users).await.unwrap()
}

#[tokio::test]
async fn a_bundled_module_is_loaded_once_and_its_commands_can_be_granted() {
    let mut fixture = TestPod::new();
    let (bundled, copy) =
        (fixture.modules.path().join("tiny.so"), fixture.volume.path().join("other-name.so"));
    build_module(&bundled);
    fs::copy(&bundled, &copy).unwrap();
    let account = Account { hash: "0".repeat(64), rules: words("+tiny.set"), ..Account::default() };
    fixture.users.accounts.named.insert("app".into(), account);
    let [same, other] = [bundled, copy].map(|file| format!("loadmodule {}", file.display()));
    for lines in [&[][..], &["hz 20"], &[same.as_str()], &[other.as_str()]] {
        let (server, pod) = fixture.boot(lines, None).await;
        assert_eq!(server.run(&["tiny.set", "k"]).unwrap(), "OK", "{lines:?}");
        assert!(server.run(&["ACL", "USERS"]).unwrap().contains("app"));
        assert_eq!(pod.server().configure(&[]).await.unwrap(), [], "{lines:?}");
    }
}

#[tokio::test]
async fn a_snapshot_with_keys_of_a_missing_module_is_a_failure_to_start() {
    let fixture = TestPod::new();
    build_module(&fixture.modules.path().join("tiny.so"));
    let (server, _) = fixture.boot(&[], None).await;
    server.run(&["tiny.set", "k"]).unwrap();
    server.run(&["SAVE"]).unwrap();
    let mut without = Command::new(default_program().unwrap());
    without.args(["--port", "0", "--unixsocket", "socket"]).current_dir(fixture.volume.path());
    let code = without.output().unwrap().status.code().unwrap();
    let exit = ServerExit::new(code as u8, true);
    assert!(exit.failed_to_start && exit.code != 0, "the server's code was {code}");
    let stopped = ServerExit::new(0, false);
    assert!(!stopped.failed_to_start && stopped.code == 0);
}

#[tokio::test]
async fn a_module_command_that_also_failed_on_the_master_bars_no_replica_even_after_a_restart() {
    let masters = TestPod::new();
    let fixture = sibling(&masters);
    [&masters, &fixture].iter().for_each(|it| build_module(&it.modules.path().join("tiny.so")));
    let ((master, _), (replica, pod)) =
        (masters.boot(&["appendonly yes"], None).await, fixture.boot(&[], None).await);
    attach(&replica, &master);
    master.run(&["tiny.fail", "k"]).unwrap_err();
    wait_for("the error", || (replica.info("unexpected_error_replies").ok()? == "1").then_some(())).unwrap();
    assert!(look(&pod).await.is_in_sync());

    // Redis counts the errors in its own append-only file too, and every pod boots as a replica.
    drop(master);
    let (master, pod) = masters.boot(&["appendonly yes"], None).await;
    wait_for("the load", || (master.info("loading").ok()? == "0").then_some(())).unwrap();
    assert!(!look(&pod).await.has_replication_errors);
}

#[tokio::test]
async fn a_replica_that_skipped_a_command_is_barred_until_a_full_sync_even_across_a_restart() {
    for restarts in [false, true] {
        let masters = TestPod::new();
        let mut fixture = sibling(&masters);
        fixture.renames.insert("sadd".into(), String::new());
        let ((master, _), (mut replica, mut pod)) =
            (masters.boot(&[], None).await, fixture.boot(&[], None).await);
        attach(&replica, &master);
        let mut repair = ReplicaRepair::new(fixture.volume.path());
        assert!(repair.step(pod.server(), &look(&pod).await).await);

        master.run(&["SADD", "skipped", "x"]).unwrap();
        master.run(&["SET", "later", "x"]).unwrap();
        wait_for("the later write", || (replica.run(&["DBSIZE"]).ok()? == "1").then_some(())).unwrap();
        assert!(!look(&pod).await.is_in_sync());
        assert!(!repair.step(pod.server(), &look(&pod).await).await);
        assert_eq!(look(&pod).await.priority, 0);

        if restarts {
            replica.run(&["SAVE"]).unwrap();
            drop(replica);
            (replica, pod) = fixture.boot(&[], None).await;
            attach(&replica, &master);
            let info = look(&pod).await;
            assert!(info.may_lack_keys() && !info.is_in_sync(), "a cold start would trust its offset");
            repair = ReplicaRepair::new(fixture.volume.path());
        }
        let repaired = async {
            loop {
                let seen = snapshot::ask_server(pod.local, &pod.users).await.ok().filter(|it| !it.loading);
                if let Some(info) = seen
                    && repair.step(pod.server(), &info).await
                {
                    return look(&pod).await;
                }
                sleep(WAIT_TIMEOUT / 1000).await;
            }
        };
        let info = timeout(WAIT_TIMEOUT, repaired).await.unwrap();
        assert!(info.is_in_sync() && !info.claims_master());
        assert_eq!(replica.run(&["SCARD", "skipped"]).unwrap(), "1");
        assert!(
            ReplicaRepair::new(fixture.volume.path()).step(pod.server(), &info).await,
            "the marker is gone"
        );
    }
}

#[tokio::test]
async fn a_cache_keeps_no_file_from_a_sync() {
    let masters = TestPod::new();
    let fixture = sibling(&masters);
    let (master, _) = masters.boot(&["save ", "repl-diskless-sync no"], None).await;
    master.run(&["SET", "session", "x"]).unwrap();
    let (replica, _) = fixture.boot(&["save "], None).await;
    attach(&replica, &master);
    assert_eq!(replica.run(&["DBSIZE"]).unwrap(), "1");
    let is_empty = |fixture: &TestPod| fs::read_dir(fixture.volume.path()).unwrap().next().is_none();
    wait_for("both volumes to be empty", || (is_empty(&masters) && is_empty(&fixture)).then_some(()))
        .unwrap();
}

#[tokio::test]
async fn a_cache_moves_old_files_aside_instead_of_loading_them() {
    for earlier in [&["save "][..], &["save ", "appendonly yes", "appendfsync always"]] {
        let fixture = TestPod::new();
        let (server, _) = fixture.boot(earlier, None).await;
        server.run(&["SET", "session", "x"]).unwrap();
        server.run(&["SAVE"]).unwrap();
        drop(server);
        for _ in 0..2 {
            assert_eq!(fixture.boot(&["save "], None).await.0.run(&["DBSIZE"]).unwrap(), "0");
            assert!(fixture.volume.path().join("unused/dump.rdb").exists());
        }
    }
}

#[tokio::test]
async fn a_stopping_master_hands_over_although_it_or_its_replica_is_slow_to_answer() {
    for is_master_slow in [true, false] {
        let masters = TestPod::new();
        let fixture = sibling(&masters);
        let ((master, mut pod), (replica, _)) =
            (masters.boot(&[], None).await, fixture.boot(&[], None).await);
        // The master names its replica itself, and no other server takes part.
        (pod.membership.redis, pod.membership.sentinels) = Default::default();
        attach(&replica, &master);
        master.run(&["SET", "k", "v"]).unwrap();
        let (slow, pause) = if is_master_slow { (&master, "2500") } else { (&replica, "4200") };
        slow.run(&["CLIENT", "PAUSE", pause, "ALL"]).unwrap();
        hand_over(&pod).await.unwrap();
        assert_eq!([replica.info("role").unwrap(), replica.run(&["GET", "k"]).unwrap()], ["master", "v"]);
    }
}

#[tokio::test]
async fn the_pod_can_save_and_try_a_write_whatever_the_spec_renames() {
    for name in ["", "snapshot"] {
        let mut fixture = TestPod::new();
        fixture.renames = [("bgsave".into(), name.into()), ("rpushx".into(), String::new())].into();
        let (server, pod) = fixture.boot(&[], None).await;
        assert!(server.run(&["BGSAVE"]).is_err());
        save_snapshot(&pod).await.unwrap();
        wait_for("the snapshot", || fixture.volume.path().join("dump.rdb").exists().then_some(())).unwrap();
        timeout(
            WAIT_TIMEOUT,
            rolecall_servers::write_probes::wait_until_writable(
                &Default::default(),
                &server.address.to_string(),
                None,
            ),
        )
        .await
        .unwrap()
        .unwrap();
        assert_eq!(server.run(&["DBSIZE"]).unwrap(), "0");
    }
}

#[tokio::test]
async fn a_replica_syncs_with_dual_channel_replication_where_the_server_has_it() {
    const LINES: [&str; 2] = ["dual-channel-replication-enabled yes", "repl-diskless-sync yes"];
    let masters = TestPod::new();
    let fixture = sibling(&masters);
    let ((master, _), (replica, _)) = (masters.boot(&LINES, None).await, fixture.boot(&LINES, None).await);
    master.run(&["SET", "k", "v"]).unwrap();
    attach(&replica, &master);
    assert_eq!(replica.run(&["GET", "k"]).unwrap(), "v");
}
