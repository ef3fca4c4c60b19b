//! Tests each row of the transition tables, and the invariants over every state that can be reached.

use LinkEvent::*;
use RequestAction::*;
use ResendStage::*;

use super::*;
use crate::resp::encode;
use crate::routing::ProxyPort;

const PAUSED: Gate = Gate::Paused { leaves: true };
const GATES: [Gate; 7] =
    [Gate::Open, Gate::Holding, Gate::Shut, Gate::Busy, Gate::ReadsOnly, PAUSED, Gate::Closing];
const SO_FAR: LinkEvent = Withheld { index: 0, rejected: &Rejected::SoFar };
const ALL: LinkEvent = Withheld { index: 0, rejected: &Rejected::All(b"") };
const ALL_OF_NEXT: LinkEvent = Withheld { index: 1, rejected: &Rejected::All(b"") };
const MUST_RELEASE: LinkEvent = Withheld { index: 0, rejected: &Rejected::MustRelease };
const LOADING: &str = "-LOADING Redis is loading the dataset in memory\r\n";

fn after(events: &[LinkEvent]) -> LinkState {
    let mut state = LinkState::default();
    events.iter().for_each(|event| state.apply(*event));
    state
}

/// Gives every transition of every state that can be reached.
fn transitions() -> Vec<(LinkState, LinkEvent<'static>, LinkState)> {
    let mut events =
        vec![HoldFull, ClientFinished, BackendRefused, CommandNotShareable, Released, ServerReady];
    events.extend([SO_FAR, ALL, ALL_OF_NEXT, MUST_RELEASE, Answered(0), Answered(1)]);
    events.extend(GATES.map(SetGate));
    let (mut states, mut transitions, mut visited) = (vec![LinkState::default()], Vec::new(), 0);
    while let Some(&from) = states.get(visited) {
        visited += 1;
        for &event in &events {
            let mut to = from;
            to.apply(event);
            transitions.push((from, event, to));
            if !states.contains(&to) {
                states.push(to);
            }
        }
    }
    transitions
}

/// The commands are separated by `; `.
fn protocol(commands: &str, replies: &str) -> ProtocolState {
    let mut protocol = ProtocolState::default();
    protocol.hide_rejections(ProxyPort::Master);
    let encoded =
        commands.split_terminator("; ").map(|command| encode(&command.split(' ').collect::<Vec<_>>()));
    let bytes: Vec<u8> = encoded.flatten().collect();
    assert_eq!(protocol.admit(&bytes), bytes.len());
    protocol.filter(replies.as_bytes());
    protocol
}

/// Gives a client for each column of the header's second table.
fn clients() -> [ProtocolState; 5] {
    let mut inside_command = protocol("", "");
    inside_command.send(b"*2\r\n$3\r\nGET\r\n");
    [
        protocol("", ""),
        protocol("GET k", ""),
        protocol("BLPOP q 0", ""),
        inside_command,
        protocol("MULTI", "+OK\r\n"),
    ]
}

fn subscriber() -> ProtocolState {
    protocol("SUBSCRIBE c", "*3\r\n$9\r\nsubscribe\r\n$1\r\nc\r\n:1\r\n")
}

#[test]
fn a_full_hold_opens_only_the_holding_gate() {
    for gate in GATES {
        assert_eq!(after(&[SetGate(PAUSED), SetGate(gate)]).gate, gate);
        let expected = if gate == Gate::Holding { Gate::Open } else { gate };
        assert_eq!(after(&[SetGate(gate), HoldFull]).gate, expected);
    }
}

#[test]
fn sending_and_sharing_follow_the_table() {
    assert_eq!(after(&[ClientFinished]).sending, Sending::ClientFinished);
    assert_eq!(after(&[BackendRefused]).sending, Sending::BackendRefused);
    assert_eq!(after(&[BackendRefused, ClientFinished]).sending, Sending::ClientFinished);
    assert_eq!(after(&[ClientFinished, BackendRefused]).sending, Sending::ClientFinished);
    assert!(after(&[CommandNotShareable]).is_leaving_shared && !after(&[]).is_leaving_shared);
}

#[test]
fn a_resend_follows_the_table() {
    let thrice = [ALL, ServerReady].repeat(3);
    let rows: [(&[LinkEvent], _); 16] = [
        (&[SO_FAR], Some((Collecting, 0))),
        (&[SO_FAR, ALL], Some((Held, 1))),
        (&[SO_FAR, MUST_RELEASE], None),
        (&[SO_FAR, Released], None),
        (&[SO_FAR, ServerReady], Some((Collecting, 0))),
        (&[SO_FAR, Answered(1)], None),
        (&[ALL, Released], None),
        (&[ALL, Answered(1)], Some((Held, 1))),
        (&[ALL, ServerReady, Answered(0)], Some((Resent, 1))),
        (&[ALL, ServerReady, Answered(1)], None),
        (&[ALL, ServerReady, SO_FAR, ALL], Some((Held, 2))),
        (&[&thrice[..], &[ALL]].concat(), None),
        (&[&thrice[..], &[SO_FAR]].concat(), None),
        (&[&thrice[..], &[ALL_OF_NEXT]].concat(), Some((Held, 1))),
        (&[ClientFinished, ALL], None),
        (&[BackendRefused, SO_FAR], None),
    ];
    for (events, expected) in rows {
        assert_eq!(after(events).resend.map(|it| (it.stage, it.attempts)), expected, "{events:?}");
    }
}

#[test]
fn each_event_changes_at_most_one_part_and_sending_never_resumes() {
    for (from, event, to) in transitions() {
        let changes = [
            from.gate != to.gate,
            from.sending != to.sending,
            from.is_leaving_shared != to.is_leaving_shared,
            from.resend != to.resend,
        ];
        assert!(changes.iter().filter(|it| **it).count() <= 1, "{from:?} {event:?}");
        assert!(from.sending == Sending::Open || to.sending != Sending::Open, "{from:?} {event:?}");
        assert!(to.is_leaving_shared || !from.is_leaving_shared, "{from:?} {event:?}");
    }
}

#[test]
fn a_command_that_may_have_run_is_never_sent_twice() {
    for (from, event, to) in transitions() {
        if to.holds_rejected_commands() && to.resend != from.resend {
            assert!(matches!(event, Withheld { rejected: Rejected::All(_), .. }), "{from:?} {event:?}");
        }
        assert!(to.resend.is_none_or(|it| it.attempts <= MAX_RESENDS), "{from:?} {event:?}");
    }
    for (second_reply, is_resent) in [(LOADING, true), (":1\r\n", false), ("-ERR\r\n", false), ("", false)] {
        let protocol = protocol("INCR a; INCR b", &[LOADING, second_reply].concat());
        let state = after(&[Withheld { index: 0, rejected: &protocol.rejected() }]);
        assert_eq!(state.holds_rejected_commands(), is_resent, "{second_reply}");
    }
}

#[test]
fn the_next_bytes_are_treated_as_the_table_says() {
    let rows = [
        [Send; 5],
        [Hold, Send, Send, Send, Hold],
        [Hold, LeaveUnread, Hold, LeaveUnread, Hold],
        [HoldWhileBusy, LeaveUnread, Hold, LeaveUnread, HoldWhileBusy],
        [HoldWrites, LeaveUnread, HoldWrites, SendToBoundary, SendToBoundary],
        [Hold, LeaveUnread, Hold, SendToBoundary, SendToBoundary],
        [LeaveUnread, LeaveUnread, LeaveUnread, SendToBoundary, SendToBoundary],
    ];
    for (gate, row) in GATES.into_iter().zip(rows) {
        let state = after(&[SetGate(gate)]);
        assert_eq!(clients().map(|client| state.request_action(&client, false)), row, "{gate:?}");
    }
}

#[test]
fn nothing_is_sent_through_a_shut_gate_or_ahead_of_rejected_commands_or_after_sending_has_ended() {
    let clients = clients();
    for (_, _, state) in transitions() {
        let is_stopped = state.sending != Sending::Open || state.holds_rejected_commands();
        for (client, has_begun) in clients.iter().flat_map(|client| [(client, false), (client, true)]) {
            match state.request_action(client, has_begun) {
                Send | SendToBoundary => {
                    assert!(!is_stopped && !matches!(state.gate, Gate::Shut | Gate::Busy))
                }
                HoldWhileBusy => assert!(!is_stopped && state.gate == Gate::Busy),
                HoldWrites => assert!(!is_stopped && state.gate == Gate::ReadsOnly),
                Hold | HoldRejected | LeaveUnread | Nothing => {}
            }
        }
    }
}

#[test]
fn a_drain_closes_a_client_only_between_commands_and_after_its_last_reply() {
    let (closing, quiet) = (after(&[SetGate(Gate::Closing)]), protocol("", ""));
    assert_eq!(closing.close_reason(&quiet, false, true), Some(CloseReason::Shutdown));
    assert_eq!(closing.close_reason(&quiet, false, false), None);
    assert_eq!(
        (closing.close_reason(&quiet, true, true), closing.request_action(&quiet, true)),
        (None, SendToBoundary)
    );
    assert_eq!(closing.close_reason(&protocol("MULTI", "+OK\r\n"), false, true), None);
    for stays in [subscriber(), protocol("WATCH k", "+OK\r\n")] {
        assert_eq!(
            (closing.close_reason(&stays, false, true), closing.request_action(&stays, false)),
            (None, Send)
        );
    }
    assert_eq!(after(&[SetGate(PAUSED)]).close_reason(&quiet, false, true), None);
}

#[test]
fn a_drain_never_overrides_a_gate_that_protects_writes() {
    use ConnectionAction as Action;
    let (quiet, running) = (protocol("", ""), RoutingState::default());
    let (mut winding_down, mut draining) = (running.clone(), running.clone());
    (winding_down.winding_down, draining.draining) = (true, true);
    for (action, usual, in_drain) in [
        (Action::Forward, Gate::Open, Gate::Closing),
        (Action::Hold, Gate::Holding, Gate::Closing),
        (Action::Retire, Gate::Paused { leaves: false }, Gate::Closing),
        (Action::Stop, Gate::Shut, Gate::Shut),
        (Action::Busy, Gate::Busy, Gate::Busy),
        (Action::Pause { leaves: true }, PAUSED, PAUSED),
    ] {
        let gates =
            [&running, &winding_down, &draining].map(|routing| Gate::for_action(action, routing, &quiet));
        assert_eq!(gates, [usual, usual, in_drain], "{action:?}");
        assert_eq!(Gate::for_action(action, &winding_down, &protocol("GET k", "")), in_drain, "{action:?}");
    }
    assert_eq!(Gate::for_action(Action::Retire, &running, &subscriber()), Gate::Open);
}

#[test]
fn a_client_leaves_a_shared_connection_only_if_its_command_could_then_be_sent() {
    let (get, kill) = (encode(&["GET", "k"]), encode(&["SCRIPT", "KILL"]));
    for gate in GATES {
        let leaving = after(&[CommandNotShareable, SetGate(gate)]);
        assert_eq!(
            leaving.needs_dedicated_connection(false, &get),
            matches!(gate, Gate::Open | Gate::ReadsOnly)
        );
        assert_eq!(leaving.needs_dedicated_connection(false, &encode(&["DEL", "k"])), gate == Gate::Open);
        assert_eq!(
            leaving.needs_dedicated_connection(true, &get),
            matches!(gate, Gate::Open | Gate::Closing | Gate::ReadsOnly)
        );
        assert_eq!(after(&[SetGate(gate)]).needs_dedicated_connection(false, &kill), gate == Gate::Busy);
        assert!(!after(&[CommandNotShareable, SetGate(gate), ALL]).needs_dedicated_connection(true, &kill));
    }
}
