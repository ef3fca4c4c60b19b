//! What each connection must do, given the routes and any switchover. Pure.

use std::time::Instant;

use rolecall_redis::run_id::RunId;

use super::{Health, Port, Routes, Target};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Course {
    pub routes: Routes,
    /// A stopping relay sets this first, and then `draining`.
    pub winding_down: bool,
    pub draining: bool,
    /// The drain is about to end, so blocked clients must leave Redis.
    pub about_to_exit: bool,
    /// Someone wants to know who the clients are.
    pub is_counting: bool,
    switch: Option<Switch>,
    era: Era,
    /// The latest switchover that got as far as moving connections.
    last_handover: Option<Switch>,
    /// The latest master that was named or handed over to.
    last_master: Option<RunId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Switch {
    pub id: u64,
    pub from: RunId,
    pub to: Target,
    /// Whether the target's `maxclients` leaves room for connections that are made ahead.
    pub has_room: bool,
    /// Whether blocked clients leave the master before the hold.
    pub withdraws: bool,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Commands flow, but the old master gets no new readers, since it will close its clients.
    Flowing,
    Paused,
    /// Still paused. The target is master, and connections that must arrive first go there.
    /// Past `first_until`, other proxies may have let their clients go without waiting for this one.
    Moving {
        first_until: Instant,
    },
}

/// Counts changes of master, so that a connection that slept through some still learns of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Era {
    pub handovers: u32,
    pub failovers: u32,
}

/// Where a connection is, and since when.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub node: Target,
    pub since: Era,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Flow,
    /// The master is suspect.
    Hold,
    /// The master is unconfirmed, and would acknowledge writes that may be doomed.
    Stop,
    /// The same holds for a master that runs a script, but what stops the script must get through.
    Busy,
    /// A switchover wants everything to come to rest. Those on the old master will then leave it.
    Pause {
        leaves: bool,
    },
    /// Its node has handed over, and lost nothing.
    HandOver,
    /// Its replica is about to stop.
    Retire,
    Leave,
}

impl Switch {
    fn is_moving(&self) -> bool {
        matches!(self.stage, Stage::Moving { .. })
    }
}

impl Course {
    pub fn set_switch(&mut self, switch: Option<Switch>) {
        if let Some(moving) = switch.as_ref().filter(|switch| switch.is_moving())
            && self.last_handover.as_ref().is_none_or(|last| last.id != moving.id)
        {
            self.era.handovers = self.era.handovers.wrapping_add(1);
            self.last_master = Some(moving.to.run_id.clone());
            self.last_handover = switch.clone();
        }
        self.switch = switch;
        self.count_failover();
    }

    pub fn set_routes(&mut self, routes: Routes) {
        self.routes = routes;
        self.count_failover();
    }

    pub fn era(&self) -> Era {
        self.era
    }

    pub fn switch(&self) -> Option<&Switch> {
        self.switch.as_ref()
    }

    pub fn last_handover_id(&self) -> Option<u64> {
        self.last_handover.as_ref().map(|switch| switch.id)
    }

    pub fn is_paused(&self) -> bool {
        self.switch.as_ref().is_some_and(|switch| switch.stage != Stage::Flowing)
    }

    /// Where a new connection may go.
    pub fn choices(&self, port: Port) -> Vec<&Target> {
        if self.is_paused() {
            return Vec::new();
        }
        let takes_readers = |node: &&Target| port == Port::Read && !self.is_leaving(&node.run_id);
        let readers: Vec<_> = self.routes.readers.iter().filter(takes_readers).collect();
        if readers.is_empty() { self.routes.connectable_master().into_iter().collect() } else { readers }
    }

    /// Where a connection that was at `node` may go before the pause ends.
    pub fn early_choice<'a>(&'a self, node: &'a Target) -> Option<&'a Target> {
        let switch = self.switch.as_ref().filter(|switch| switch.is_moving())?;
        Some(if switch.from == node.run_id { &switch.to } else { node })
    }

    /// The switchover that takes the master's role from that node.
    pub fn switch_from(&self, node: &Target) -> Option<&Switch> {
        self.switch.as_ref().filter(|switch| switch.from == node.run_id)
    }

    /// Whether connections need not be woken for the change. During a pause they heed neither routes nor deadlines,
    /// and waking ten thousand takes longer than the rest of a switchover.
    pub fn is_same_pause_as(&self, earlier: &Self) -> bool {
        let is_same_stage =
            |(now, then): (&Switch, &Switch)| (now.id, now.is_moving()) == (then.id, then.is_moving());
        let unheeded =
            Self { routes: earlier.routes.clone(), switch: earlier.switch.clone(), ..self.clone() };
        self.is_paused()
            && earlier.is_paused()
            && self.switch.as_ref().zip(earlier.switch.as_ref()).is_some_and(is_same_stage)
            && unheeded == *earlier
    }

    /// Whether no client of any proxy can have reached the new master yet.
    pub fn is_before_release(&self, now: Instant) -> bool {
        matches!(self.switch, Some(Switch { stage: Stage::Moving { first_until }, .. }) if now < first_until)
    }

    pub fn order(&self, port: Port, place: &Place) -> Order {
        let node = &place.node.run_id;
        let has_handed_over = place.since.handovers != self.era.handovers
            && self.last_handover.as_ref().is_some_and(|switch| switch.from == *node);
        match &self.routes.master {
            _ if has_handed_over => Order::HandOver,
            _ if self.is_paused() => Order::Pause { leaves: self.is_leaving(node) },
            Some((master, Health::Suspect)) if master.run_id == *node => Order::Hold,
            Some((master, Health::Unconfirmed)) if master.run_id == *node => Order::Stop,
            Some((master, Health::Busy)) if master.run_id == *node => Order::Busy,
            Some((master, _)) if master.run_id == *node => Order::Flow,
            _ if port == Port::Master || !self.routes.keeps_readers(node) => Order::Leave,
            _ if self.routes.retiring_readers.contains(node) => Order::Retire,
            _ => Order::Flow,
        }
    }

    /// Whether a connection that is there may be joined, or replaced, by another to the same process.
    pub fn welcomes(&self, port: Port, place: &Place) -> bool {
        let mut verified = self.routes.connectable_master().into_iter().chain(&self.routes.readers);
        matches!(self.order(port, place), Order::Flow | Order::Busy)
            && verified.any(|node| *node == place.node)
    }

    /// Whether the master there is only in doubt, and may well serve again.
    pub fn doubts(&self, port: Port, place: &Place) -> bool {
        self.era == place.since && matches!(self.order(port, place), Order::Hold | Order::Stop)
    }

    fn is_leaving(&self, node: &RunId) -> bool {
        self.switch.as_ref().is_some_and(|switch| switch.from == *node)
    }

    /// During a pause the routes may be ahead of the switchover, or behind it.
    fn count_failover(&mut self) {
        let master = self.routes.master.as_ref().map(|(master, _)| &master.run_id);
        if !self.is_paused() && master.is_some() && master != self.last_master.as_ref() {
            self.era.failovers = self.era.failovers.wrapping_add(1);
            self.last_master = master.cloned();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str) -> Target {
        Target { address: ([127, 0, 0, 1], 1).into(), run_id: name.into() }
    }

    fn led_by(master: &str, readers: &[&str]) -> Routes {
        let readers = readers.iter().copied().map(node).collect();
        Routes { master: Some((node(master), Health::Serving)), readers, ..Routes::default() }
    }

    fn a_to_b(stage: Stage) -> Option<Switch> {
        Some(Switch { id: 1, from: "a".into(), to: node("b"), has_room: true, withdraws: false, stage })
    }

    fn paused_at_a() -> (Course, Place) {
        let mut course = Course::default();
        course.set_routes(led_by("a", &["b"]));
        let place = Place { node: node("a"), since: course.era() };
        course.set_switch(a_to_b(Stage::Paused));
        (course, place)
    }

    #[test]
    fn a_connection_that_sleeps_through_a_switchover_still_hands_over() {
        for routes_come_first in [false, true] {
            let (mut course, place) = paused_at_a();
            course.set_routes(if routes_come_first { led_by("b", &[]) } else { Routes::default() });
            assert_eq!(course.order(Port::Master, &place), Order::Pause { leaves: true });
            assert!(course.choices(Port::Read).is_empty() && course.early_choice(&place.node).is_none());

            course.set_switch(a_to_b(Stage::Moving { first_until: Instant::now() }));
            assert_eq!(course.early_choice(&place.node), Some(&node("b")));
            course.set_routes(led_by("b", &["a"]));
            course.set_switch(a_to_b(Stage::Flowing));
            assert_eq!(course.choices(Port::Read), [&node("b")]);
            course.set_switch(None);
            assert_eq!(course.choices(Port::Read), [&node("a")]);
            assert_eq!(course.order(Port::Master, &place), Order::HandOver);
            assert_eq!(course.era().failovers, place.since.failovers);
        }
    }

    #[test]
    fn a_master_that_changes_during_a_pause_without_handing_over_has_failed_over() {
        let (mut course, place) = paused_at_a();
        course.set_routes(led_by("b", &[]));
        course.set_switch(None);
        assert_eq!(course.order(Port::Master, &place), Order::Leave);
        assert_ne!(course.era().failovers, place.since.failovers);
    }
}
