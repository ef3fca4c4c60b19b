//! The agent as a program: what it links, and the commands that stored pod templates give it.

use std::process::Command;

#[test]
fn it_depends_on_no_kubernetes_client_converter_or_demo() {
    let arguments = "tree --offline --locked --package rolecall-agent --edges normal --prefix none";
    let output = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    let tree = String::from_utf8(output.stdout).unwrap();
    let has = |name| tree.lines().any(|line| line.split(' ').next() == Some(name));
    assert!(has("rolecall-redis"), "{}", String::from_utf8_lossy(&output.stderr));
    for name in
        ["kube-client", "hyper", "clap", "rolecall-controller", "rolecall-migrate", "rolecall-sandbox"]
    {
        assert!(!has(name), "the agent depends on {name}");
    }
}

#[test]
fn it_knows_the_commands_of_a_pod_template_and_lists_them_otherwise() {
    let error_of = |arguments: &str| {
        let mut agent = Command::new(env!("CARGO_BIN_EXE_rolecall-agent"));
        let output = agent.env_clear().args(arguments.split(' ')).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{arguments}");
        String::from_utf8(output.stderr).unwrap()
    };
    for arguments in ["pod alive", "pod ready", "pod stop", "pod launch -- redis-server"] {
        assert!(error_of(arguments).contains("this runs only in rolecall's pods"), "{arguments}");
    }
    for arguments in ["status", "pod launch --", "pod ready now"] {
        assert!(error_of(arguments).contains("give it pod alive"), "{arguments}");
    }
}
