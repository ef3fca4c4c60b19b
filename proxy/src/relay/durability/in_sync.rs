//! Decides which replicas a write's reply waits for, and when it may go on without one. It does no I/O.
//!
//! A replica joins the set once the probes find it fit. After a gap in the views, as at a start or a thaw, the proxy
//! cannot tell why a linked replica is behind, so that replica joins at once.
//!
//! Dropping one is the dangerous step, because a master that is cut off sees its replicas stall too. So it takes the
//! Sentinels' backing from after the stall began.
//!
//! | The replica | Is dropped once a majority of the Sentinels backs the master |
//! |---|---|
//! | Refuses connections | At once |
//! | Does not answer | After [`STALL_TIMEOUT`] |
//! | Answers, but stays behind | After [`STALL_TIMEOUT`], if the master has answered their pings since that timeout |
//! | Says that it is a master | Never, since Sentinel may be promoting it |

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rolecall_redis::durability::Durability;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::{History, Position};
use rolecall_redis::run_id::RunId;

use crate::routing::{Backing, ReplicationView, ServerRef};

const STALL_TIMEOUT: Duration = Duration::from_millis(200);
/// A replica that was dropped stays out for this long, and for twice as long each time that it soon stalls again.
const FIRST_BAR: Duration = Duration::from_secs(1);
const MAX_BAR: Duration = Duration::from_secs(16);
/// The probes give a view every second or sooner, so after a longer gap the set is out of date.
const MAX_VIEW_GAP: Duration = Duration::from_secs(2);
/// After such a gap, this is time enough for every probe to answer.
const RELEARN_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct InSyncSet {
    master: Option<ServerRef>,
    members: Vec<ServerRef>,
    /// This has when each replica was last dropped, and how long it stays out.
    bars: BTreeMap<RunId, (Instant, Duration)>,
    updated_at: Option<Instant>,
    relearns_until: Option<Instant>,
}

/// Says how a replica looks that lacks a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Gone,
    Silent,
    Behind,
    Promoted,
}

#[derive(Clone, Copy, Debug)]
pub struct Stall {
    /// The master had the write by this time.
    pub since: Instant,
    pub trouble: Trouble,
}

impl InSyncSet {
    pub fn members(&self) -> &[ServerRef] {
        &self.members
    }

    /// `is_handover` says whether the view's master got the role in a switchover. The old master and its replicas then
    /// stay in the set, so that no write is acknowledged without them while they reconnect.
    pub fn update(&mut self, view: &ReplicationView, mode: Durability, is_handover: bool, now: Instant) {
        if let Some(old) =
            self.master.replace(view.master.clone()).filter(|old| old.run_id != view.master.run_id)
        {
            self.members.push(old);
            self.members.retain(|_| is_handover);
            self.bars.clear();
        }
        // A server with several addresses may be listed at another one now.
        self.members.retain_mut(|member| {
            view.candidate(&member.run_id).map(|it| *member = it.server.clone()).is_some()
        });
        self.bars.retain(|run_id, _| view.candidate(run_id).is_some());
        if self.is_after_gap(now) {
            self.relearns_until = Some(now + RELEARN_PERIOD);
        }
        self.updated_at = Some(now);
        let joining: Vec<_> = self.joining(view, mode, now).cloned().collect();
        self.members.extend(joining);
    }

    fn is_after_gap(&self, now: Instant) -> bool {
        self.updated_at.is_none_or(|at| now - at > MAX_VIEW_GAP)
    }

    fn is_member(&self, server: &ServerRef) -> bool {
        self.members.iter().any(|member| member.run_id == server.run_id)
    }

    /// Gives the candidates that are due to join the set.
    fn joining<'a>(
        &self,
        view: &'a ReplicationView,
        mode: Durability,
        now: Instant,
    ) -> impl Iterator<Item = &'a ServerRef> {
        let is_relearning = self.is_after_gap(now) || Some(now) < self.relearns_until;
        let is_barred = move |server: &ServerRef| {
            !self.holds_writes(mode)
                && self.bars.get(&server.run_id).is_some_and(|(at, bar)| now < *at + *bar)
        };
        let wanted = view.candidates.iter().filter(move |it| it.is_fit || (it.is_linked && is_relearning));
        wanted.map(|it| &it.server).filter(move |it| !self.is_member(it) && !is_barred(it))
    }

    pub fn remove(&mut self, replica: &ServerRef, now: Instant) {
        self.members.retain(|member| member.run_id != replica.run_id);
        let recent = self.bars.get(&replica.run_id).filter(|(at, _)| now < *at + 2 * MAX_BAR);
        let bar = recent.map_or(FIRST_BAR, |(_, bar)| MAX_BAR.min(*bar * 2));
        self.bars.insert(replica.run_id.clone(), (now, bar));
    }

    /// Says whether a write that every member has may be acknowledged. The view may be newer than the set.
    pub fn is_enough(&self, view: &ReplicationView, mode: Durability, now: Instant) -> bool {
        let is_complete =
            !view.has_unpromotable_server && view.candidates.iter().all(|it| self.is_member(&it.server));
        let is_current = self.joining(view, mode, now).next().is_none();
        let is_trusted = view.trusted_until.is_some_and(|until| now < until);
        (is_complete || is_trusted) && is_current && !self.holds_writes(mode)
    }

    /// Says whether new writes must wait unsent, because none could be acknowledged.
    pub fn holds_writes(&self, mode: Durability) -> bool {
        mode == Durability::Required && self.members.is_empty()
    }
}

impl Trouble {
    /// Gives `None` if the replica's answer shows that it has reached that point.
    pub fn of(answer: &RedisResult<Position>, point: &History) -> Option<Self> {
        match answer {
            Ok(position) if position.includes(point) => None,
            Ok(position) if position.is_master => Some(Self::Promoted),
            Ok(_) => Some(Self::Behind),
            Err(RedisError::Refused) => Some(Self::Gone),
            Err(_) => Some(Self::Silent),
        }
    }
}

impl Stall {
    /// Gives the time from which the Sentinels' backing counts.
    pub fn backing_due_at(self) -> Option<Instant> {
        match self.trouble {
            Trouble::Gone => Some(self.since),
            Trouble::Silent | Trouble::Behind => Some(self.since + STALL_TIMEOUT),
            Trouble::Promoted => None,
        }
    }

    /// Sentinel pings once a second, so for that long it backs a master that it no longer reaches. A replica that
    /// answers but stays behind may be on its side of such a cut. Waiting for a ping in the other cases too would make
    /// every crash or fork of a replica pause writes for a second.
    ///
    /// The ping must come after the timeout. An earlier one may have overtaken the write just before the master died.
    pub fn allows_drop(self, backing: Backing) -> bool {
        let backed_at =
            if self.trouble == Trouble::Behind { backing.master_heard_at } else { backing.asked_at };
        self.backing_due_at().is_some_and(|due_at| backed_at >= due_at)
    }
}

#[cfg(test)]
mod tests {
    use Durability::{Preferred, Required};

    use super::*;
    use crate::routing::Candidate;

    const MS: Duration = Duration::from_millis(1);

    fn server(port: u16) -> ServerRef {
        ServerRef { address: ([10, 0, 0, 1], port).into(), run_id: port.to_string().as_str().into() }
    }

    fn view(master: u16, fit: &[u16], unfit: &[u16]) -> ReplicationView {
        let candidate = |port: &u16| Candidate {
            server: server(*port),
            is_linked: fit.contains(port),
            is_fit: fit.contains(port),
        };
        ReplicationView {
            master: server(master),
            replication_id: "id".into(),
            candidates: fit.iter().chain(unfit).map(candidate).collect(),
            has_unpromotable_server: false,
            backing: None,
            trusted_until: None,
            login: None,
        }
    }

    fn set_of(view: &ReplicationView, now: Instant) -> InSyncSet {
        let mut set = InSyncSet::default();
        set.update(view, Preferred, false, now);
        set
    }

    #[test]
    fn a_member_stays_however_it_looks_to_the_probes_until_sentinel_could_not_promote_it() {
        let now = Instant::now();
        let mut set = set_of(&view(1, &[2, 3], &[4]), now);
        set.update(&view(1, &[], &[2, 3, 4]), Preferred, false, now);
        assert_eq!(set.members(), [server(2), server(3)]);
        set.update(&view(1, &[], &[3, 4]), Preferred, false, now);
        assert_eq!(set.members(), [server(3)]);
    }

    #[test]
    fn a_member_stays_when_it_is_listed_at_another_address() {
        let (now, mut moved) = (Instant::now(), view(1, &[], &[2]));
        let mut set = set_of(&view(1, &[2], &[]), now);
        moved.candidates[0].server.address.set_port(9);
        set.update(&moved, Preferred, false, now);
        assert_eq!(set.members(), [moved.candidates[0].server.clone()]);
    }

    #[test]
    fn a_linked_replica_that_is_behind_joins_only_after_a_start_or_a_thaw() {
        let (now, mut behind) = (Instant::now(), view(1, &[], &[2, 3]));
        behind.candidates[0].is_linked = true;
        assert_eq!(set_of(&behind, now).members(), [server(2)]);

        let mut set = set_of(&view(1, &[], &[]), now);
        set.update(&behind, Preferred, false, now + MAX_VIEW_GAP);
        assert_eq!(set.members(), []);
        set.update(&behind, Preferred, false, now + 2 * MAX_VIEW_GAP + MS);
        assert_eq!(set.members(), [server(2)]);
    }

    #[test]
    fn going_on_without_a_server_that_may_have_become_promotable_needs_trust() {
        let (now, mut view) = (Instant::now(), view(1, &[2], &[]));
        view.has_unpromotable_server = true;
        assert!(!set_of(&view, now).is_enough(&view, Preferred, now));
        view.trusted_until = Some(now + MS);
        assert!(set_of(&view, now).is_enough(&view, Preferred, now));
    }

    #[test]
    fn a_replica_that_is_due_to_join_is_waited_for_before_any_reply() {
        let now = Instant::now();
        let mut set = set_of(&view(1, &[], &[2]), now);
        let later = ReplicationView { trusted_until: Some(now + MS), ..view(1, &[2], &[]) };
        assert!(!set.is_enough(&later, Preferred, now));
        set.remove(&server(2), now);
        assert!(set.is_enough(&later, Preferred, now));
    }

    #[test]
    fn a_switchover_keeps_the_set_and_a_failover_starts_it_anew() {
        for (is_handover, expected) in [(true, vec![server(3), server(1)]), (false, vec![])] {
            let now = Instant::now();
            let mut set = set_of(&view(1, &[2, 3], &[]), now);
            set.update(&view(2, &[], &[1, 3]), Preferred, is_handover, now);
            assert_eq!(set.members(), expected);
        }
    }

    #[test]
    fn a_replica_that_stalls_again_and_again_stays_out_for_longer_unless_writes_need_it() {
        let (mut now, view) = (Instant::now(), view(1, &[2], &[]));
        let mut set = set_of(&view, now);
        for seconds in [1, 2, 4, 8, 16, 16] {
            set.remove(&server(2), now);
            now += Duration::from_secs(seconds);
            set.update(&view, Preferred, false, now - MS);
            assert_eq!(set.members(), []);
            set.update(&view, Preferred, false, now);
            assert_eq!(set.members(), [server(2)]);
        }
        set.remove(&server(2), now);
        set.update(&view, Required, false, now);
        assert_eq!(set.members(), [server(2)]);
    }

    #[test]
    fn going_on_without_a_candidate_needs_trust_and_going_on_alone_needs_preferred() {
        let now = Instant::now();
        let is_enough = |fit: &[u16], unfit: &[u16], trusted_until, mode| {
            let view = ReplicationView { trusted_until, ..view(1, fit, unfit) };
            set_of(&view, now).is_enough(&view, mode, now)
        };
        assert!(is_enough(&[2, 3], &[], None, Required));
        assert!(!is_enough(&[2], &[3], None, Preferred));
        assert!(!is_enough(&[2], &[3], Some(now), Preferred));
        assert!(is_enough(&[2], &[3], Some(now + MS), Required));
        assert!(is_enough(&[], &[2, 3], Some(now + MS), Preferred));
        assert!(!is_enough(&[], &[2, 3], Some(now + MS), Required));
    }

    #[test]
    fn a_drop_needs_backing_from_after_the_stall() {
        let since = Instant::now() + Duration::from_secs(1);
        let (before, late) = (since - MS, since + STALL_TIMEOUT);
        for (trouble, asked_at, master_heard_at, expected) in [
            (Trouble::Gone, before, before, false),
            (Trouble::Gone, since, before, true),
            (Trouble::Silent, late - MS, since, false),
            (Trouble::Silent, late, before, true),
            (Trouble::Behind, late, late - MS, false),
            (Trouble::Behind, late, late, true),
            (Trouble::Promoted, late, late, false),
        ] {
            let (stall, backing) = (Stall { since, trouble }, Backing { asked_at, master_heard_at });
            assert_eq!(stall.allows_drop(backing), expected, "{stall:?} {backing:?}");
        }
    }
}
