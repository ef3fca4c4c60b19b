//! The agent's TLS front, before a real Sentinel whose process is replaced.

use std::sync::Arc;

use rolecall_agent::tls_terminator::TlsTerminator;
use rolecall_proxy::relay;
use rolecall_redis::tls::{Acceptor, Certificate};
use rolecall_sandbox::{Client, Server, ServerOptions};
use rolecall_testkit::Authority;

use crate::support::tls::NAMES;
use crate::support::{after, say, until};

#[test]
fn clients_outlast_the_process_unless_their_login_is_refused_or_they_gave_up() {
    let (issued, folder) = (Authority::new().unwrap().issue(&NAMES).unwrap(), tempfile::tempdir().unwrap());
    let socket = folder.path().join("socket");
    let config =
        |more: &str| format!("unixsocket {}\nsentinel monitor m 127.0.0.1 1 2\n{more}", socket.display());
    let options =
        ServerOptions { sentinel: true, config: config("user old on >x &* +@all"), ..Default::default() };
    let mut sentinel = Server::start(options).unwrap();
    let certificate = Certificate::parse(issued.chain.as_bytes(), issued.key.as_bytes()).unwrap();
    let front = Arc::new(TlsTerminator::new(socket.clone(), Acceptor::new(&certificate, None).unwrap()));
    let listener = relay::listen(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, tls) = (listener.local_addr().unwrap(), issued.client(NAMES[0]).unwrap());
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let serving = front.clone();
    std::thread::spawn(move || {
        runtime().block_on(async { serving.serve(listener.try_into().unwrap(), 9).await })
    });
    let connect = |commands| after(Client::connect(address).unwrap().secure(Some(&tls)).unwrap(), commands);
    let (mut named, mut subscriber) = (connect(&["CLIENT SETNAME kept"]), connect(&["SUBSCRIBE +set"]));
    let (mut retired, early, late) = (connect(&["AUTH old x"]), connect(&["PING"]), connect(&["PING"]));
    let give_up = |mut client: Client| {
        client.send(&["SENTINEL", "REMOVE", "m"]).unwrap();
        client.hang_up();
    };

    let mut patient = runtime().block_on(front.hold_during(async {
        named.send(&["CLIENT", "GETNAME"]).unwrap();
        give_up(early);
        sentinel.restart(&config("")).unwrap();
        give_up(late);
        give_up(connect(&[]));
        let mut patient = connect(&[]);
        patient.send(&["PING"]).unwrap();
        patient
    }));
    assert_eq!(patient.next_text().unwrap(), "PONG");
    assert_eq!(named.next_text().unwrap(), "kept");
    assert!(retired.call(&["SENTINEL", "REMOVE", "m"]).is_err());
    until("the subscriber", || say(&mut named, "CLIENT LIST").contains(" sub=1 "));
    assert_eq!(say(&mut named, "SENTINEL SET m quorum 3"), "OK");
    assert!(subscriber.next_text().unwrap().ends_with("quorum 3"));
}
