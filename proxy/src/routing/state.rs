//! This module decides what each connection must do, given the routes and any switchover. It does no I/O.
//!
//! [`RoutingState::action`] takes the first row that fits the connection's server.
//!
//! | The server | Action |
//! |---|---|
//! | Has handed over in a switchover since the connection was made | `HandOver` |
//! | Is any server, while a switchover holds the clients | `Pause` |
//! | Is the master | `Hold`, `Stop` or `Busy` as its health requires, or else `Forward` |
//! | Is not the master, and the connection needs the master or the server keeps no readers | `Leave` |
//! | Is a replica that is retiring | `Retire` |
//! | Is any other replica | `Forward` |

use std::time::Instant;

use rolecall_redis::durability::Durability;
use rolecall_redis::run_id::RunId;

use super::{MasterHealth, ProxyPort, Routes, ServerRef};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RoutingState {
    pub routes: Routes,
    /// A stopping relay sets this first, and then `draining`.
    pub winding_down: bool,
    pub draining: bool,
    /// The drain is about to end, so blocked clients must leave Redis.
    pub about_to_exit: bool,
    /// Each connection must add itself to the connection list.
    pub lists_connections: bool,
    pub durability: Durability,
    /// Durability is `Required`, and no replica is in sync.
    pub holds_writes: bool,
    switchover: Option<ActiveSwitchover>,
    generation: Generation,
    /// This is the latest switchover that got as far as moving connections.
    last_handover: Option<ActiveSwitchover>,
    /// This is the latest master that the routes named, or that a switchover promoted.
    last_master: Option<RunId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ActiveSwitchover {
    pub id: u64,
    pub from: RunId,
    pub to: ServerRef,
    /// The target's `maxclients` leaves room for connections that are dialled in advance.
    pub has_room: bool,
    /// Blocked clients leave the master before the hold.
    pub withdraws: bool,
    pub stage: PauseStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PauseStage {
    /// Commands flow, but the old master gets no new readers, since it will close its clients.
    Flowing,
    Paused,
    /// Clients are still paused. The target is master, and the connections that must arrive first go there. After
    /// `first_until`, other proxies may have released their clients without waiting for this one.
    Moving {
        first_until: Instant,
    },
}

/// A generation counts the changes of master, so that a connection that slept through some still learns of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Generation {
    pub handovers: u32,
    pub failovers: u32,
}

/// An assignment says which server a connection is on, and since which generation.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub server: ServerRef,
    pub since: Generation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConnectionAction {
    Forward,
    /// The master is suspect.
    Hold,
    /// The master is unconfirmed, and would acknowledge writes that may be doomed.
    Stop,
    /// The same holds for a master that runs a script, but what stops the script must get through.
    Busy,
    /// A switchover wants every connection to become idle. Those on the old master will then leave it.
    Pause {
        leaves: bool,
    },
    /// The connection's server has handed over the master's role, and has lost nothing.
    HandOver,
    /// The connection's replica is about to stop.
    Retire,
    /// The connection's server has lost its role, and may have lost writes.
    Leave,
}

impl ActiveSwitchover {
    fn is_moving(&self) -> bool {
        matches!(self.stage, PauseStage::Moving { .. })
    }
}

impl RoutingState {
    pub fn set_switchover(&mut self, switchover: Option<ActiveSwitchover>) {
        if let Some(moving) = switchover.as_ref().filter(|switchover| switchover.is_moving())
            && !self.has_moved_for(moving.id)
        {
            self.generation.handovers = self.generation.handovers.wrapping_add(1);
            self.last_master = Some(moving.to.run_id.clone());
            self.last_handover = switchover.clone();
        }
        self.switchover = switchover;
        self.count_failover();
    }

    pub fn set_routes(&mut self, routes: Routes) {
        let is_broken =
            std::mem::replace(&mut self.routes, routes).history_breaks != self.routes.history_breaks;
        self.generation.failovers = self.generation.failovers.wrapping_add(is_broken.into());
        self.count_failover();
    }

    pub fn generation(&self) -> Generation {
        self.generation
    }

    pub fn switchover(&self) -> Option<&ActiveSwitchover> {
        self.switchover.as_ref()
    }

    pub fn last_handover(&self) -> Option<&ActiveSwitchover> {
        self.last_handover.as_ref()
    }

    /// Says whether that switchover has got as far as moving connections, and is the latest to have done so.
    pub fn has_moved_for(&self, switchover: u64) -> bool {
        self.last_handover().is_some_and(|last| last.id == switchover)
    }

    pub fn is_paused(&self) -> bool {
        self.switchover().is_some_and(|switchover| switchover.stage != PauseStage::Flowing)
    }

    /// Gives the servers that a new connection may go to.
    pub fn destinations(&self, port: ProxyPort) -> Vec<&ServerRef> {
        if self.is_paused() {
            return Vec::new();
        }
        let takes_readers =
            |server: &&ServerRef| port == ProxyPort::Read && self.switchover_from(server).is_none();
        let readers: Vec<_> = self.routes.readers.iter().filter(takes_readers).collect();
        if readers.is_empty() { self.routes.connectable_master().into_iter().collect() } else { readers }
    }

    /// Gives the server that a connection on `server` may go to before the pause ends.
    pub fn early_destination<'a>(&'a self, server: &'a ServerRef) -> Option<&'a ServerRef> {
        let switchover = self.switchover().filter(|switchover| switchover.is_moving())?;
        Some(if switchover.from == server.run_id { &switchover.to } else { server })
    }

    /// Gives the switchover that takes the master's role from that server.
    pub fn switchover_from(&self, server: &ServerRef) -> Option<&ActiveSwitchover> {
        self.switchover().filter(|switchover| switchover.from == server.run_id)
    }

    /// Says whether connections can sleep through the change. During a pause they ignore routes and deadlines, and
    /// waking ten thousand takes longer than the rest of a switchover.
    pub fn is_same_pause_as(&self, earlier: &Self) -> bool {
        let stage = |state: &Self| state.switchover().map(|it| (it.id, it.is_moving()));
        let relevant =
            Self { routes: earlier.routes.clone(), switchover: earlier.switchover.clone(), ..self.clone() };
        self.is_paused() && earlier.is_paused() && stage(self) == stage(earlier) && relevant == *earlier
    }

    /// Says whether it is too early for a client of any proxy to have reached the new master.
    pub fn is_before_release(&self, now: Instant) -> bool {
        matches!(self.switchover, Some(ActiveSwitchover { stage: PauseStage::Moving { first_until }, .. }) if now < first_until)
    }

    pub fn action(&self, port: ProxyPort, assignment: &Assignment) -> ConnectionAction {
        let server = &assignment.server.run_id;
        let has_handed_over = assignment.since.handovers != self.generation.handovers
            && self.last_handover.as_ref().is_some_and(|switchover| switchover.from == *server);
        match &self.routes.master {
            _ if has_handed_over => ConnectionAction::HandOver,
            _ if self.is_paused() => {
                ConnectionAction::Pause { leaves: self.switchover_from(&assignment.server).is_some() }
            }
            Some((master, health)) if master.run_id == *server => match health {
                MasterHealth::Serving | MasterHealth::Unverified => ConnectionAction::Forward,
                MasterHealth::Suspect => ConnectionAction::Hold,
                MasterHealth::Unconfirmed => ConnectionAction::Stop,
                MasterHealth::Busy => ConnectionAction::Busy,
            },
            _ if port == ProxyPort::Master || !self.routes.keeps_readers(server) => ConnectionAction::Leave,
            _ if self.routes.retiring_readers.contains(server) => ConnectionAction::Retire,
            _ => ConnectionAction::Forward,
        }
    }

    /// Says whether another connection may be opened to the process of that assignment.
    pub fn accepts_connections(&self, port: ProxyPort, assignment: &Assignment) -> bool {
        let mut verified = self.routes.connectable_master().into_iter().chain(&self.routes.readers);
        matches!(self.action(port, assignment), ConnectionAction::Forward | ConnectionAction::Busy)
            && verified.any(|server| *server == assignment.server)
    }

    /// Says whether the master of that assignment is only in doubt, and may well serve again.
    pub fn is_in_doubt(&self, port: ProxyPort, assignment: &Assignment) -> bool {
        self.generation == assignment.since
            && matches!(self.action(port, assignment), ConnectionAction::Hold | ConnectionAction::Stop)
    }

    /// During a pause the routes may be ahead of the switchover, or behind it.
    fn count_failover(&mut self) {
        let master = self.routes.named_master().map(|master| &master.run_id);
        if !self.is_paused() && master.is_some() && master != self.last_master.as_ref() {
            self.generation.failovers = self.generation.failovers.wrapping_add(1);
            self.last_master = master.cloned();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(name: &str) -> ServerRef {
        ServerRef { address: ([127, 0, 0, 1], 1).into(), run_id: name.into() }
    }

    fn with_master(master: &str, readers: &[&str]) -> Routes {
        let readers = readers.iter().copied().map(server).collect();
        Routes { master: Some((server(master), MasterHealth::Serving)), readers, ..Routes::default() }
    }

    fn a_to_b(stage: PauseStage) -> Option<ActiveSwitchover> {
        Some(ActiveSwitchover {
            id: 1,
            from: "a".into(),
            to: server("b"),
            has_room: true,
            withdraws: false,
            stage,
        })
    }

    fn paused_at_a() -> (RoutingState, Assignment) {
        let mut state = RoutingState::default();
        state.set_routes(with_master("a", &["b"]));
        let assignment = Assignment { server: server("a"), since: state.generation() };
        state.set_switchover(a_to_b(PauseStage::Paused));
        (state, assignment)
    }

    #[test]
    fn a_connection_that_sleeps_through_a_switchover_still_hands_over() {
        for routes_come_first in [false, true] {
            let (mut state, assignment) = paused_at_a();
            state.set_routes(if routes_come_first { with_master("b", &[]) } else { Routes::default() });
            assert_eq!(
                state.action(ProxyPort::Master, &assignment),
                ConnectionAction::Pause { leaves: true }
            );
            assert!(
                state.destinations(ProxyPort::Read).is_empty()
                    && state.early_destination(&assignment.server).is_none()
            );

            state.set_switchover(a_to_b(PauseStage::Moving { first_until: Instant::now() }));
            assert_eq!(state.early_destination(&assignment.server), Some(&server("b")));
            state.set_routes(with_master("b", &["a"]));
            state.set_switchover(a_to_b(PauseStage::Flowing));
            assert_eq!(state.destinations(ProxyPort::Read), [&server("b")]);
            state.set_switchover(None);
            assert_eq!(state.destinations(ProxyPort::Read), [&server("a")]);
            assert_eq!(state.action(ProxyPort::Master, &assignment), ConnectionAction::HandOver);
            assert_eq!(state.generation().failovers, assignment.since.failovers);
        }
    }

    #[test]
    fn a_master_that_changes_during_a_pause_without_handing_over_has_failed_over() {
        let (mut state, assignment) = paused_at_a();
        state.set_routes(with_master("b", &[]));
        state.set_switchover(None);
        assert_eq!(state.action(ProxyPort::Master, &assignment), ConnectionAction::Leave);
        assert_ne!(state.generation().failovers, assignment.since.failovers);
    }
}
