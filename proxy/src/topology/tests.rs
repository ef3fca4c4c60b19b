//! The election and the choice of readers, on made-up observations and a made-up clock.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::RedisError;
use rolecall_redis::info::{History, Link, Role, ServerInfo};
use rolecall_redis::sentinel::{MasterAssessment, SentinelEntry, SentinelView};

use super::lineage::Disqualification;
use super::master;
use super::master::{MasterReason, MasterSelector, NoMasterReason};
use super::observations::Observations;
use super::readers::ReaderSelector;
use super::view::TopologyView;
use crate::routing::MasterHealth;

const A: u16 = 1;
const B: u16 = 2;
const C: u16 = 3;
const SENTINELS: [u16; 3] = [11, 12, 13];

fn at(port: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], port))
}

fn endpoint(port: u16) -> Endpoint {
    Endpoint::Address(at(port))
}

fn master(run: &str, history: &str, offset: u64) -> ServerInfo {
    ServerInfo {
        run_id: run.into(),
        history: History { id: history.into(), offset },
        priority: 100,
        ..ServerInfo::default()
    }
}

fn replica(run: &str, history: &str, offset: u64, link: Link) -> ServerInfo {
    ServerInfo { role: Role::Replica { of: None, link }, was_replica: true, ..master(run, history, offset) }
}

/// Booted as master from a snapshot of the first history.
fn restored(run: &str, offset: u64) -> ServerInfo {
    ServerInfo { fork: Some(History { id: "one".into(), offset }), ..master(run, run, offset) }
}

fn promoted(run: &str, offset: u64) -> ServerInfo {
    ServerInfo { was_replica: true, ..restored(run, offset) }
}

struct World {
    observations: Observations,
    master_selector: MasterSelector,
    readers: ReaderSelector,
    now: Instant,
}

impl World {
    /// A is master, B and C follow it, and the proxy has seen that.
    fn new(sentinels: &[u16]) -> Self {
        let listed: Vec<_> = sentinels.iter().copied().map(endpoint).collect();
        let observations = Observations::new(&[A, B, C].map(endpoint), &listed);
        let readers = ReaderSelector::new(Duration::from_secs(1), false);
        let mut world =
            Self { observations, master_selector: MasterSelector::default(), readers, now: Instant::now() };
        world.observations.update_watch_list(None);
        world.says(A, master("a", "one", 100));
        world.says(B, replica("b", "one", 100, Link::Up)).says(C, replica("c", "one", 100, Link::Up));
        if !sentinels.is_empty() {
            SENTINELS.iter().for_each(|sentinel| _ = world.names(*sentinel, A, None));
        }
        assert_eq!(world.master(), Ok(A));
        world
    }

    fn says(&mut self, server: u16, info: ServerInfo) -> &mut Self {
        self.observations.record_server(at(server), Ok((info, Duration::ZERO)), self.now);
        self
    }

    fn names(&mut self, sentinel: u16, master: u16, promoted: Option<u16>) -> &mut Self {
        self.reports(sentinel, master, promoted, MasterAssessment::Responsive)
    }

    /// What each Sentinel thinks of A.
    fn thinks(&mut self, healths: [MasterAssessment; 3]) -> &mut Self {
        SENTINELS.into_iter().zip(healths).for_each(|(it, health)| _ = self.reports(it, A, None, health));
        self
    }

    fn reports(
        &mut self,
        sentinel: u16,
        master: u16,
        promoted: Option<u16>,
        health: MasterAssessment,
    ) -> &mut Self {
        let entry = |(port, run): (u16, &str)| SentinelEntry {
            run_id: Some(run.into()),
            promoted: promoted == Some(port),
            ..SentinelEntry::at(endpoint(port))
        };
        let mut replicas = Vec::from([(A, "a"), (B, "b"), (C, "c")].map(entry));
        let recorded =
            replicas.remove(replicas.iter().position(|it| it.address == endpoint(master)).unwrap_or(0));
        let peers = SENTINELS.into_iter().filter(|peer| *peer != sentinel);
        let info = SentinelView {
            id: sentinel.to_string().as_str().into(),
            recorded,
            replicas,
            peers: peers.map(endpoint).map(SentinelEntry::at).collect(),
            down_after: Duration::from_secs(5),
            is_ping_overdue: health == MasterAssessment::PingOverdue,
            failing_over: health == MasterAssessment::MayFailOver,
            ..SentinelView::of(endpoint(master), 0)
        };
        assert_eq!(info.assess_master(), health);
        self.observations.record_sentinel(at(sentinel), Ok((info, Duration::ZERO)), self.now);
        self.observations.update_watch_list(None);
        self
    }

    fn goes(&mut self, servers: &[u16], contact: RedisError) -> &mut Self {
        for server in servers {
            self.observations.record_server(at(*server), Err(contact.clone()), self.now);
            self.observations.record_sentinel(at(*server), Err(contact.clone()), self.now);
        }
        self.observations.update_watch_list(None);
        self
    }

    fn after(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self
    }

    fn restart_proxy(&mut self) -> &mut Self {
        self.master_selector = MasterSelector::default();
        self
    }

    fn choice(&mut self) -> Result<(u16, MasterReason), NoMasterReason> {
        let view = TopologyView::new(&self.observations, self.now);
        self.master_selector.decide(&view).map(|(server, reason)| (server.address.port(), reason))
    }

    fn master(&mut self) -> Result<u16, NoMasterReason> {
        self.choice().map(|(port, _)| port)
    }

    /// The ports of the fit replicas, and how many more keep their connections.
    fn readers(&mut self) -> (Vec<u16>, usize) {
        let view = TopologyView::new(&self.observations, self.now);
        let master = self.master_selector.decide(&view).ok().map(|(server, _)| server);
        let (fit, lapsed) = self.readers.decide(&view, master);
        (fit.iter().map(|target| target.address.port()).collect(), lapsed.len())
    }
}

fn disqualified(server: u16, disqualification: Disqualification) -> Result<u16, NoMasterReason> {
    Err(NoMasterReason::Disqualified(at(server), disqualification))
}

#[test]
fn the_promoted_replica_is_followed_before_a_majority_names_it() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(
        world.says(B, promoted("b", 100)).master(),
        disqualified(A, Disqualification::Superseded { by: at(B) })
    );
    assert_eq!(world.names(11, A, Some(B)).choice(), Ok((B, MasterReason::Promoted)));
    // The leader finishes before we have heard from the others.
    assert_eq!(world.names(11, B, None).choice(), Ok((B, MasterReason::RecentlyConfirmed)));
    assert_eq!(world.names(12, B, None).choice(), Ok((B, MasterReason::Majority { votes: 2, of: 3 })));
}

#[test]
fn a_promotion_that_no_majority_confirms_lapses() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(world.says(B, promoted("b", 100)).names(11, A, Some(B)).master(), Ok(B));
    assert_eq!(
        world.goes(&[11], RedisError::Silent).after(5).master(),
        disqualified(A, Disqualification::Superseded { by: at(B) })
    );
    assert_eq!(world.says(B, replica("b", "one", 100, Link::Up)).master(), Ok(A));
}

#[test]
fn a_promoted_server_with_another_history_gets_no_shortcut_and_stops_the_old_master() {
    let mut world = World::new(&SENTINELS);
    world.goes(&[C], RedisError::Refused).says(B, master("b", "other", 0)).names(11, A, Some(B));
    assert_eq!(world.master(), Err(NoMasterReason::Promoting(at(B))));
}

#[test]
fn a_majority_for_a_server_we_cannot_reach_deposes_the_one_we_can() {
    let mut world = World::new(&SENTINELS);
    world.goes(&[B], RedisError::Silent).names(11, B, None);
    assert_eq!(world.master(), Ok(A));
    assert_eq!(world.names(12, B, None).master(), Err(NoMasterReason::NamedIsUnreachable(endpoint(B))));
}

#[test]
fn losing_only_the_sentinels_or_only_the_replicas_stops_nothing() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(
        world.goes(&SENTINELS, RedisError::Silent).after(60).choice(),
        Ok((A, MasterReason::ReplicasFollow))
    );
    assert_eq!(World::new(&SENTINELS).goes(&[B, C], RedisError::Silent).after(60).master(), Ok(A));
}

#[test]
fn a_proxy_cut_off_with_the_master_stops_before_down_after_is_up() {
    // Also when it was given one Sentinel only, and that one is on its side.
    for listed in [&SENTINELS[..], &[11]] {
        let mut world = World::new(listed);
        world.goes(&[12, 13, C], RedisError::Silent);
        assert_eq!(world.after(4).names(11, A, None).master(), Ok(A));
        world.now += Duration::from_millis(850);
        assert_eq!(world.master(), Err(NoMasterReason::NoMajority { answering: 1, of: 3 }));
    }
}

#[test]
fn after_a_partition_the_old_master_waits_a_moment_for_word_from_the_replicas() {
    let healing = || {
        let mut world = World::new(&SENTINELS);
        assert!(world.goes(&[12, 13, B], RedisError::Silent).after(6).master().is_err());
        assert!(world.names(11, A, None).names(12, A, None).master().is_err());
        world
    };
    assert_eq!(healing().says(B, promoted("b", 100)).names(13, A, Some(B)).master(), Ok(B));
    assert_eq!(healing().says(B, replica("b", "one", 100, Link::Up)).master(), Ok(A));
    assert_eq!(healing().after(1).master(), Ok(A));

    // Losing the majority again starts the wait anew only after as long as a failover takes.
    for (seconds, has_waited) in [(1, true), (6, false)] {
        let mut world = healing();
        assert!(world.goes(&[12], RedisError::Silent).after(seconds).master().is_err());
        assert_eq!(world.names(11, A, None).names(12, A, None).master().is_ok(), has_waited);
    }
}

#[test]
fn a_master_that_was_long_away_waits_a_while_for_the_sentinels_to_hear_it() {
    use MasterAssessment::{MayFailOver, PingOverdue, Responsive};
    let back_after = |seconds, away: &[u16]| {
        let mut world = World::new(&SENTINELS);
        assert_eq!(world.goes(away, RedisError::Silent).master(), Ok(A));
        world.after(seconds).says(A, master("a", "one", 100)).thinks([Responsive, PingOverdue, PingOverdue]);
        world
    };
    let confirmed = Ok((A, MasterReason::Majority { votes: 3, of: 3 }));
    // Seen from either side of the partition.
    for away in [&[A][..], &[12, 13]] {
        assert_eq!(back_after(1, away).choice(), confirmed);
        let mut world = back_after(3, away);
        assert_eq!(world.choice(), Ok((A, MasterReason::Missed)));
        assert_eq!(
            world.thinks([Responsive, Responsive, MayFailOver]).choice(),
            Ok((A, MasterReason::Missed))
        );
        assert_eq!(world.thinks([Responsive, Responsive, PingOverdue]).choice(), confirmed);

        let mut world = back_after(3, away);
        assert_eq!(world.choice(), Ok((A, MasterReason::Missed)));
        assert_eq!(world.after(5).thinks([PingOverdue; 3]).choice(), confirmed);
    }
}

#[test]
fn a_script_counts_as_an_outage_until_the_sentinels_hear_the_master_again() {
    let health = |world: &mut World| {
        let view = TopologyView::new(&world.observations, world.now);
        world
            .master_selector
            .decide(&view)
            .map(|(server, reason)| master::health(&view, server, reason))
            .unwrap()
    };
    for (contact, during) in
        [(RedisError::Busy, MasterHealth::Busy), (RedisError::Closed, MasterHealth::Unconfirmed)]
    {
        let mut world = World::new(&SENTINELS);
        assert_eq!(health(world.goes(&[A], RedisError::Silent)), MasterHealth::Suspect);
        assert_eq!(
            health(world.after(6).goes(&[A], contact).thinks([MasterAssessment::PingOverdue; 3])),
            during
        );
        assert_eq!(health(world.after(6)), during);
        assert_eq!(health(world.says(A, master("a", "one", 100))), MasterHealth::Unconfirmed);
        assert_eq!(health(world.thinks([MasterAssessment::Responsive; 3])), MasterHealth::Serving);
    }
    assert_eq!(health(World::new(&[]).goes(&[A], RedisError::Busy)), MasterHealth::Serving);
}

#[test]
fn a_sentinel_that_falls_silent_when_it_could_replace_the_master_still_counts() {
    use MasterAssessment::{MayFailOver, PingOverdue, Responsive};
    for (seconds, last_word) in [(2, MayFailOver), (5, PingOverdue)] {
        let mut world = World::new(&SENTINELS);
        assert_eq!(world.goes(&[A], RedisError::Busy).master(), Ok(A));
        world.after(seconds).thinks([Responsive, Responsive, last_word]).goes(&[13], RedisError::Silent);
        assert_eq!(world.says(A, master("a", "one", 100)).choice(), Ok((A, MasterReason::Missed)));
        assert!(matches!(world.after(5).choice(), Ok((A, MasterReason::Majority { .. }))));

        // What it said before an absence began does not prolong that one.
        assert_eq!(world.after(1).goes(&[A], RedisError::Busy).master(), Ok(A));
        world.after(6).says(A, master("a", "one", 100));
        assert!(matches!(world.choice(), Ok((A, MasterReason::Majority { .. }))));
    }
}

#[test]
fn replicas_that_are_back_before_the_sentinels_do_not_confirm_the_master_at_once() {
    let healed_after = |seconds| {
        let mut world = World::new(&SENTINELS);
        assert_eq!(world.goes(&[B, C, 12, 13], RedisError::Silent).master(), Ok(A));
        _ = world.after(seconds).choice();
        world.says(B, replica("b", "one", 100, Link::Up)).says(C, replica("c", "one", 100, Link::Up));
        world
    };
    assert_eq!(healed_after(1).after(4).choice(), Ok((A, MasterReason::ReplicasFollow)));
    assert_eq!(healed_after(3).after(2).choice(), Ok((A, MasterReason::Missed)));

    let mut world = healed_after(6);
    assert_eq!(world.choice(), Err(NoMasterReason::Missed(at(A))));
    assert_eq!(world.after(5).choice(), Ok((A, MasterReason::ReplicasFollow)));

    let mut world = healed_after(6);
    assert!(world.master().is_err());
    assert!(matches!(
        world.thinks([MasterAssessment::Responsive; 3]).choice(),
        Ok((A, MasterReason::Majority { .. }))
    ));
}

#[test]
fn an_answer_that_waited_out_the_partition_is_no_word_for_the_master() {
    let mut world = World::new(&SENTINELS);
    let stale = world.observations.sentinels[&at(12)].info().unwrap().clone();
    assert_eq!(world.goes(&[12, 13], RedisError::Silent).master(), Ok(A));
    let now = world.after(3).now;
    world.observations.record_sentinel(at(12), Ok((stale, Duration::from_secs(3))), now);
    assert_eq!(world.choice(), Ok((A, MasterReason::Missed)));
    assert!(matches!(world.names(12, A, None).choice(), Ok((A, MasterReason::Majority { .. }))));
}

#[test]
fn discovered_sentinels_outlive_the_one_that_was_listed() {
    let mut world = World::new(&[11]);
    world.goes(&[11], RedisError::Refused).after(60).names(12, A, None).names(13, A, None);
    assert_eq!(world.restart_proxy().choice(), Ok((A, MasterReason::Majority { votes: 2, of: 3 })));
}

#[test]
fn an_unknown_server_is_not_master_even_when_it_is_the_only_claimant() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(world.says(C, master("stranger", "other", 9)).master(), Ok(A));
    assert_eq!(
        world.goes(&[A], RedisError::Refused).master(),
        Err(NoMasterReason::NamedIsUnreachable(endpoint(A)))
    );
}

#[test]
fn a_master_that_restarts_with_less_than_a_replica_is_disqualified() {
    for sentinels in [&SENTINELS[..], &[]] {
        for restarted in [master("a2", "new", 0), restored("a2", 99)] {
            let mut world = World::new(sentinels);
            world
                .says(A, restarted)
                .says(B, replica("b", "one", 100, Link::Lost))
                .goes(&[C], RedisError::Refused);
            let expected = disqualified(A, Disqualification::LacksWrites { held_by: at(B) });
            assert_eq!(world.master(), expected);
            assert_eq!(world.restart_proxy().after(600).master(), expected);
        }
    }
}

#[test]
fn a_master_that_restarts_with_everything_is_master_again() {
    for sentinels in [&SENTINELS[..], &[]] {
        assert_eq!(World::new(sentinels).says(A, restored("a2", 100)).master(), Ok(A));
    }
}

#[test]
fn a_restarted_master_waits_for_a_silent_replica_but_not_for_ever() {
    let mut world = World::new(&SENTINELS);
    world.goes(&[B, C], RedisError::Silent).says(A, master("a2", "new", 0));
    assert_eq!(world.after(29).master(), disqualified(A, Disqualification::LacksWrites { held_by: at(B) }));
    world.observations.servers.values_mut().skip(1).for_each(|server| server.last = None);
    assert_eq!(
        world.restart_proxy().master(),
        disqualified(A, Disqualification::MayLackWrites { silent: at(B) })
    );
    assert_eq!(world.after(1).master(), Ok(A));
}

#[test]
fn promoting_a_replica_that_was_behind_is_an_ordinary_failover() {
    let mut world = World::new(&[]);
    world
        .goes(&[A], RedisError::Refused)
        .says(B, promoted("b", 90))
        .says(C, replica("c", "one", 100, Link::Lost));
    assert_eq!(world.master(), Ok(B));
    assert_eq!(world.restart_proxy().master(), Ok(B));
}

#[test]
fn a_replica_that_boots_as_master_from_its_snapshot_is_no_descendant() {
    for sentinels in [&SENTINELS[..], &[]] {
        assert_eq!(World::new(sentinels).says(B, restored("b2", 100)).master(), Ok(A));
    }
}

#[test]
fn of_two_claimants_the_descendant_wins_else_the_current_one_else_nobody() {
    let mut world = World::new(&[]);
    assert_eq!(world.says(B, promoted("b", 100)).choice(), Ok((B, MasterReason::Descendant)));
    assert_eq!(world.restart_proxy().master(), Ok(B));

    let mut world = World::new(&[]);
    world.goes(&[C], RedisError::Refused).says(B, master("other", "other", 0));
    assert_eq!(world.choice(), Ok((A, MasterReason::Current)));
    assert_eq!(world.goes(&[A], RedisError::Silent).master(), Ok(A));
    assert_eq!(world.restart_proxy().master(), Err(NoMasterReason::ConflictingMasters(at(B), at(A))));
}

#[test]
fn an_ancestor_does_not_return_because_its_descendant_died() {
    let mut world = World::new(&[]);
    world.says(B, promoted("b", 100)).goes(&[B, C], RedisError::Refused).after(600);
    assert_eq!(world.master(), disqualified(A, Disqualification::Superseded { by: at(B) }));
    assert_eq!(world.says(C, replica("c", "one", 100, Link::Up)).master(), Ok(A));
}

#[test]
fn silence_or_a_reload_keeps_the_master_but_a_restart_or_demotion_drops_it() {
    for sentinels in [&SENTINELS[..], &[]] {
        assert_eq!(World::new(sentinels).goes(&[A], RedisError::Silent).after(600).master(), Ok(A));
        let loading = ServerInfo { loading: true, ..master("a", "one", 100) };
        assert_eq!(World::new(sentinels).says(A, loading.clone()).master(), Ok(A));
        let restarted = ServerInfo { run_id: "a2".into(), ..loading };
        assert_eq!(
            World::new(sentinels).says(A, restarted).master(),
            disqualified(A, Disqualification::Loading)
        );
        assert!(World::new(sentinels).says(A, replica("a", "one", 100, Link::NeverUp)).master().is_err());
    }
}

#[test]
fn one_server_at_two_addresses_is_one_claimant() {
    let mut world = World::new(&[]);
    assert_eq!(
        world.says(C, master("a", "one", 100)).restart_proxy().choice(),
        Ok((A, MasterReason::OnlyClaimant))
    );
}

#[test]
fn a_master_announced_at_an_address_we_cannot_reach_is_found_by_its_run_id() {
    let mut world = World::new(&SENTINELS);
    world.observations.servers.insert(at(A), Default::default());
    assert_eq!(world.says(C, master("a", "one", 100)).restart_proxy().master(), Ok(C));
}

#[test]
fn a_replica_that_falls_behind_loses_new_readers_then_old_ones() {
    let mut world = World::new(&[]);
    assert_eq!(world.readers(), (vec![B, C], 0));
    assert_eq!(world.says(A, master("a", "one", 200)).readers(), (vec![B, C], 0));
    world.after(1).says(B, replica("b", "one", 200, Link::Up)).says(C, replica("c", "one", 199, Link::Up));
    assert_eq!(world.readers(), (vec![B], 1));
    assert_eq!(world.after(5).readers(), (vec![B], 0));
}

#[test]
fn readers_stay_on_their_replica_while_there_is_no_master() {
    let mut world = World::new(&[]);
    world.readers();
    world.goes(&[A], RedisError::Refused).says(B, replica("b", "one", 100, Link::Lost));
    for _ in 0..10 {
        assert_eq!(world.after(1).readers(), (vec![], 2));
    }
}

#[test]
fn an_ancestor_does_not_return_because_its_descendant_restarted() {
    let mut world = World::new(&[]);
    assert_eq!(world.goes(&[C], RedisError::Refused).says(B, promoted("b", 100)).master(), Ok(B));
    let loading = ServerInfo { loading: true, ..master("b2", "new", 0) };
    assert_eq!(world.says(B, loading).master(), disqualified(A, Disqualification::Superseded { by: at(B) }));
}

#[test]
fn a_new_proxy_learns_of_a_silent_successor_from_its_replica() {
    let mut world = World::new(&[]);
    world.observations.servers.insert(at(B), Default::default());
    let moved_on = ServerInfo { fork: promoted("b", 100).fork, ..replica("c", "b", 150, Link::Up) };
    world.goes(&[B], RedisError::Silent).says(C, moved_on);
    assert_eq!(world.restart_proxy().master(), disqualified(A, Disqualification::Abandoned { by: at(C) }));
}

#[test]
fn silence_never_hands_writes_to_an_unrelated_claimant() {
    let mut world = World::new(&[]);
    world.goes(&[A, C], RedisError::Silent).after(600).says(B, master("other", "other", 0));
    assert_eq!(world.master(), Ok(A));
}

#[test]
fn with_the_sentinels_away_a_slow_replica_stops_writes_only_while_it_is_slow() {
    let mut world = World::new(&SENTINELS);
    assert_eq!(world.goes(&SENTINELS, RedisError::Silent).after(60).master(), Ok(A));
    assert!(world.after(6).goes(&[B], RedisError::Silent).master().is_err());
    assert_eq!(
        world.says(B, replica("b", "one", 100, Link::Up)).choice(),
        Ok((A, MasterReason::ReplicasFollow))
    );
}

#[test]
fn with_the_sentinels_away_a_replica_must_be_silent_for_down_after_to_depose_the_master() {
    let stalled = || {
        let mut world = World::new(&SENTINELS);
        world.goes(&SENTINELS, RedisError::Silent).after(60).says(B, replica("b", "one", 100, Link::Up));
        assert_eq!(
            world.goes(&[B], RedisError::Silent).after(4).choice(),
            Ok((A, MasterReason::Awaiting(at(B))))
        );
        world
    };
    assert!(stalled().after(1).master().is_err());
    assert!(stalled().goes(&[B], RedisError::Refused).master().is_err());
    assert!(stalled().says(B, promoted("b", 100)).master().is_err());
    let mut world = stalled();
    assert_eq!(world.names(11, A, None).names(12, A, None).choice(), Ok((A, MasterReason::Awaiting(at(B)))));
    assert!(matches!(world.after(1).choice(), Ok((A, MasterReason::Majority { .. }))));
}

#[test]
fn a_master_that_was_demoted_and_promoted_between_two_probes_has_lost_its_trust() {
    let mut world = World::new(&SENTINELS);
    let again = ServerInfo { fork: Some(History { id: "b".into(), offset: 100 }), ..promoted("a", 100) };
    assert!(
        world
            .goes(&SENTINELS, RedisError::Silent)
            .goes(&[B, C], RedisError::Silent)
            .says(A, again)
            .master()
            .is_err()
    );
    world.says(B, replica("b", "a", 100, Link::Up)).says(C, replica("c", "a", 100, Link::Up));
    assert_eq!(world.choice(), Ok((A, MasterReason::ReplicasFollow)));
}

#[test]
fn dead_replicas_never_crowd_out_the_server_that_sentinel_names() {
    let mut world = World::new(&SENTINELS);
    let mut info = world.observations.sentinels[&at(11)].info().unwrap().clone();
    let dead = |port| SentinelEntry { promoted: port == 198, ..SentinelEntry::at(endpoint(port)) };
    info.replicas.extend((100..200).map(dead));
    info.master = endpoint(199);
    world.observations.record_sentinel(at(11), Ok((info, Duration::ZERO)), world.now);
    world.observations.update_watch_list(None);
    assert!([198, 199].iter().all(|port| world.observations.servers.contains_key(&at(*port))));
}
