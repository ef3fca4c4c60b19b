//! Which node should be master, when the Sentinels name none that is.

use std::cmp::Reverse;

use rolecall_api::stored::master_record::Record;
use rolecall_redis::info::ServerInfo;

use super::{Obstacle, Situation};

type Candidate<'a> = (usize, &'a ServerInfo);

pub fn master<'a>(situation: &Situation<'a>, record: &Record) -> Result<Candidate<'a>, Obstacle> {
    let snapshot = situation.snapshot;
    leave_it_to_sentinel(situation, record)?;
    if let Some((ordinal, _)) = snapshot.answering().find(|(_, node)| node.loading) {
        return Err(Obstacle::Loading(ordinal));
    }
    let missing = possibly_better(situation, record);
    // Beside the last master, one with an earlier history of ours is a deposed master that has come back.
    let has_last_master = situation.claimants().any(|(_, node)| record.is_of(node));
    let is_deposed = |node: &ServerInfo| has_last_master && !record.is_of(node) && record.age(node).is_some();
    let mut claimants = situation.claimants().filter(|(_, node)| !is_deposed(node));
    match (claimants.next(), claimants.next()) {
        (Some((first, _)), Some((second, _))) => Err(Obstacle::Ambiguous(vec![first, second])),
        (Some(claimant), None) => vet_claimant(situation, record, claimant, missing),
        _ if snapshot.answering().any(|(_, node)| node.hears_a_master()) => Err(Obstacle::MasterOutOfReach),
        _ => match (survivor(situation, record), record.ordinal) {
            (Some(survivor), _) => Ok(survivor),
            (None, Some(last)) if last >= snapshot.servers.len() => Err(Obstacle::ScaledAway(last)),
            (None, _) if missing.is_empty() => best_after_restart(situation, record),
            (None, _) => Err(Obstacle::Missing(missing)),
        },
    }
}

/// While the master that Sentinel monitors is absent, it is Sentinel's turn.
fn leave_it_to_sentinel(situation: &Situation<'_>, record: &Record) -> Result<(), Obstacle> {
    let Situation { membership, snapshot, .. } = situation;
    let has_successor = snapshot.answering().any(|(_, node)| node.priority > 0 || node.claims_master());
    for (_, watch) in snapshot.views() {
        let named = membership.ordinal_of(watch.master);
        let is_out_of_date = watch.epoch < record.epoch && named != record.ordinal;
        // Its Service has a new address. Sentinel's connections to the old one outlive that, but no other can be made.
        let is_recorded =
            watch.epoch <= record.epoch && situation.claimants().any(|(_, it)| record.is_of(it));
        let has_moved = named.is_none() && (is_recorded || situation.named_by(watch).is_some());
        match watch.down_for {
            _ if is_out_of_date || named.is_some_and(|ordinal| snapshot.server(ordinal).is_some()) => {}
            None if has_moved => {}
            None if named.is_none() => return Err(Obstacle::UnknownMaster(watch.master)),
            None => return Err(Obstacle::MasterOutOfReach),
            Some(time) if has_successor && time < membership.failover_allowance() => {
                return Err(Obstacle::FailingOver);
            }
            Some(_) => {}
        }
    }
    Ok(())
}

/// The pods that do not answer, and may hold more than those that do.
fn possibly_better(situation: &Situation<'_>, record: &Record) -> Vec<usize> {
    let snapshot = situation.snapshot;
    // What the last master saved while in office is newer than all that a pod that never followed it has.
    let last_master =
        record.current_history().and(record.ordinal).and_then(|ordinal| snapshot.server(ordinal));
    let has_own_data = last_master
        .is_some_and(|node| node.keys > 0 && (record.age(node) == Some(0) || !node.has_true_offset));
    let may_be_better = |ordinal: &usize| {
        situation.may_hold_data.get(*ordinal) != Some(&false)
            && (!has_own_data || record.followers.contains(ordinal))
    };
    (0..snapshot.servers.len())
        .filter(|ordinal| snapshot.server(*ordinal).is_none())
        .filter(may_be_better)
        .collect()
}

/// No node boots as master, so this one was promoted once. The question is whether it was the last.
fn vet_claimant<'a>(
    situation: &Situation<'a>,
    record: &Record,
    (ordinal, node): Candidate<'a>,
    missing: Vec<usize>,
) -> Result<Candidate<'a>, Obstacle> {
    let others = situation.snapshot.answering().filter(|(other, _)| *other != ordinal);
    let fork = node.fork.as_ref().map(|fork| fork.id.as_str());
    let is_recorded = record.is_of(node) || (record.ordinal == Some(ordinal) && record.run_id.is_none());
    let is_successor = fork.is_some() && fork == record.current_history();
    let is_vouched_for = is_recorded || is_successor;
    let may_be_newer = |other: &ServerInfo| {
        let history = &other.history;
        let is_unrelated = history.id != node.history.id && Some(history.id.as_str()) != fork;
        is_unrelated && (other.forked_from(&node.history) || (!is_vouched_for && other.keys > 0))
    };
    match others.into_iter().find(|(_, other)| may_be_newer(other)) {
        Some((other, _)) => Err(Obstacle::Ambiguous(vec![ordinal, other])),
        None if is_vouched_for || missing.is_empty() => Ok((ordinal, node)),
        None => Err(Obstacle::Missing(missing)),
    }
}

/// A replica that followed the last master to its end. Promoting it is an ordinary failover,
/// which waits for no missing node. The bound on its silence is Sentinel's own.
fn survivor<'a>(situation: &Situation<'a>, record: &Record) -> Option<Candidate<'a>> {
    let longest = situation.masterless_for + 10 * situation.membership.down_after();
    let followers = situation
        .snapshot
        .answering()
        .filter(|(_, node)| Some(&*node.history.id) == record.current_history())
        .filter(|(_, node)| !node.may_lack_keys());
    followers
        .clone()
        .find(|(_, node)| node.priority > 0 && node.quiet_for.is_some_and(|quiet| quiet <= longest))?;
    furthest(followers, record)
}

/// Every node answers. Offsets rank nodes within one history only, and the record ranks histories.
fn best_after_restart<'a>(situation: &Situation<'a>, record: &Record) -> Result<Candidate<'a>, Obstacle> {
    let answering = situation.snapshot.answering();
    // An empty snapshot is data too, where it can be ranked against all the rest.
    let is_ranked =
        |node: &ServerInfo| node.has_true_offset && node.history.offset > 0 && record.age(node).is_some();
    let all_rank = answering.clone().all(|(_, node)| node.keys == 0 || is_ranked(node));
    let with_data: Vec<_> =
        answering.clone().filter(|(_, node)| node.keys > 0 || (all_rank && is_ranked(node))).collect();
    let has_old_volume =
        |(ordinal, node): &Candidate<'_>| record.is_newcomer(*ordinal) && node.quiet_for.is_none();
    let holders: Vec<_> = with_data.iter().copied().filter(|it| !has_old_volume(it)).collect();
    let ambiguous = || Obstacle::Ambiguous(with_data.iter().map(|(ordinal, _)| *ordinal).collect());
    let Some((_, first)) = holders.first() else {
        // The others may have lost their data, or had none.
        if !with_data.is_empty() {
            return Err(Obstacle::Ambiguous(answering.map(|(ordinal, _)| ordinal).collect()));
        }
        return furthest(answering, record)
            .ok_or_else(|| Obstacle::Missing((0..situation.snapshot.servers.len()).collect()));
    };
    let last_master =
        holders.iter().find(|(ordinal, _)| Some(*ordinal) == record.ordinal).map(|(_, node)| *node);
    let newest_known =
        holders.iter().filter_map(|(_, node)| Some((record.age(node)?, *node))).min_by_key(|(age, _)| *age);
    let is_one_history = holders.iter().all(|(_, node)| node.history.id == first.history.id);
    let anchor = match (last_master.filter(|node| record.age(node).is_none()), newest_known) {
        _ if is_one_history => first,
        (Some(node), _) if node.usage.has_aof && !node.has_true_offset => node,
        // The last master's history is unknown to us, and another's snapshot has the one that we knew it by.
        (Some(_), Some((0, other))) if record.current_history().is_some() && other.quiet_for.is_none() => {
            return Err(ambiguous());
        }
        (Some(node), _) | (None, Some((_, node))) => node,
        (None, None) => return Err(ambiguous()),
    };
    let history = &anchor.history.id;
    let best = furthest(holders.iter().copied().filter(|(_, node)| node.history.id == *history), record);
    let best = best.ok_or_else(ambiguous)?;
    // One that skipped commands is ahead of the others in some keys and behind them in others.
    let is_whole_at_best =
        |(_, node): &Candidate<'_>| !node.may_lack_keys() && node.history == best.1.history;
    let best = furthest(holders.iter().copied().filter(is_whole_at_best), record).ok_or_else(ambiguous)?;
    // As far on in a history that we never saw: it may have been promoted behind our back. Or it was the
    // master's first replica, until when a master's offset stands still.
    let may_be_newer = |node: &ServerInfo| {
        let (offset, best_offset) = (node.history.offset, best.1.history.offset);
        record.age(node).is_none()
            && node.has_true_offset
            && (offset > best_offset || (offset == best_offset && node.history.id != *history))
    };
    if with_data.iter().any(|(_, node)| may_be_newer(node)) { Err(ambiguous()) } else { Ok(best) }
}

fn furthest<'a>(nodes: impl Iterator<Item = Candidate<'a>>, record: &Record) -> Option<Candidate<'a>> {
    nodes.max_by_key(|(ordinal, node)| {
        (node.history.offset, Some(*ordinal) == record.ordinal, Reverse(*ordinal))
    })
}
