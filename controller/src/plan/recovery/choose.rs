//! Chooses the server that should be master, when the Sentinels name none that is.
//!
//! Sentinel gets its turn first, for `Membership::failover_allowance`. After that these rules apply:
//!
//! 1. A replica that followed the last master to its end is promoted at once.
//! 2. Otherwise the choice waits for every pod that has ever had a disk. It does not wait for one that never followed
//!    the last master, if that master is back with data that it saved as master.
//! 3. A server with data beats one with an empty disk. Recorded histories rank by age, and servers within one history
//!    by offset.
//! 4. Append-only files keep no history, so among those the last master wins.
//! 5. A pod that is not known to have synced since scaling added it never wins, and neither does one that has skipped
//!    commands. If such a pod may hold the best data, the case is ambiguous.
//! 6. Anything else is ambiguous too, and waits for a person's choice.

use std::cmp::Reverse;

use rolecall_api::stored::master_record::Record;
use rolecall_redis::info::ServerInfo;

use super::{RecoveryBlocker, RecoveryInput};

type MasterCandidate<'a> = (usize, &'a ServerInfo);

pub fn master<'a>(
    input: &RecoveryInput<'a>,
    record: &Record,
) -> Result<MasterCandidate<'a>, RecoveryBlocker> {
    let snapshot = input.snapshot;
    leave_it_to_sentinel(input, record)?;
    if let Some((ordinal, _)) = snapshot.answering().find(|(_, server)| server.loading) {
        return Err(RecoveryBlocker::Loading(ordinal));
    }
    let missing = possibly_better(input, record);
    // Beside the last master, one with an earlier history of ours is a deposed master that has come back.
    let has_last_master = snapshot.claimants().any(|(_, server)| record.is_of(server));
    let is_deposed =
        |server: &ServerInfo| has_last_master && !record.is_of(server) && record.age(server).is_some();
    let mut claimants = snapshot.claimants().filter(|(_, server)| !is_deposed(server));
    match (claimants.next(), claimants.next()) {
        (Some((first, _)), Some((second, _))) => Err(RecoveryBlocker::Ambiguous(vec![first, second])),
        (Some(claimant), None) => check_claimant(input, record, claimant, missing),
        _ if snapshot.answering().any(|(_, server)| server.hears_a_master()) => {
            Err(RecoveryBlocker::MasterOutOfReach)
        }
        _ => match (survivor(input, record), record.ordinal) {
            (Some(survivor), _) => Ok(survivor),
            (None, Some(last)) if last >= snapshot.servers.len() => Err(RecoveryBlocker::ScaledAway(last)),
            (None, _) if missing.is_empty() => best_after_restart(input, record),
            (None, _) => Err(RecoveryBlocker::Missing(missing)),
        },
    }
}

/// While the master that Sentinel monitors is absent, it is Sentinel's turn.
fn leave_it_to_sentinel(input: &RecoveryInput<'_>, record: &Record) -> Result<(), RecoveryBlocker> {
    let RecoveryInput { membership, snapshot, .. } = input;
    let has_successor = snapshot.answering().any(|(_, server)| server.priority > 0 || server.claims_master());
    for view in snapshot.views() {
        let named = membership.ordinal_of(view.master);
        let is_out_of_date = view.epoch < record.epoch && named != record.ordinal;
        // Its Service has a new address. Sentinel's connections to the old one outlive that, but no other can be made.
        let is_recorded = view.epoch <= record.epoch && snapshot.claimants().any(|(_, it)| record.is_of(it));
        let has_moved = named.is_none() && (is_recorded || input.named_by(view).is_some());
        match view.down_for {
            _ if is_out_of_date || named.is_some_and(|ordinal| snapshot.server(ordinal).is_some()) => {}
            None if has_moved => {}
            None if named.is_none() => return Err(RecoveryBlocker::UnknownMaster(view.master)),
            None => return Err(RecoveryBlocker::MasterOutOfReach),
            Some(time) if has_successor && time < membership.failover_allowance() => {
                return Err(RecoveryBlocker::FailingOver);
            }
            Some(_) => {}
        }
    }
    Ok(())
}

/// Returns the pods that do not answer, and may hold more than those that do.
fn possibly_better(input: &RecoveryInput<'_>, record: &Record) -> Vec<usize> {
    let snapshot = input.snapshot;
    // What the last master saved as master is newer than all the data of a pod that never followed it.
    let last_master =
        record.current_history().and(record.ordinal).and_then(|ordinal| snapshot.server(ordinal));
    let has_own_data = last_master
        .is_some_and(|server| server.keys > 0 && (record.age(server) == Some(0) || !server.has_true_offset));
    let may_be_better = |ordinal: &usize| {
        input.may_hold_data.get(*ordinal) != Some(&false)
            && (!has_own_data || record.followers.contains(ordinal))
    };
    (0..snapshot.servers.len())
        .filter(|ordinal| snapshot.server(*ordinal).is_none())
        .filter(may_be_better)
        .collect()
}

/// No server boots as master, so this one was promoted once. The question is whether it was the last.
fn check_claimant<'a>(
    input: &RecoveryInput<'a>,
    record: &Record,
    (ordinal, server): MasterCandidate<'a>,
    missing: Vec<usize>,
) -> Result<MasterCandidate<'a>, RecoveryBlocker> {
    let mut others = input.snapshot.answering().filter(|(other, _)| *other != ordinal);
    let fork = server.fork.as_ref().map(|fork| fork.id.as_str());
    let is_recorded = record.is_of(server) || (record.ordinal == Some(ordinal) && record.run_id.is_none());
    let is_successor = fork.is_some() && fork == record.current_history();
    let is_vouched_for = is_recorded || is_successor;
    let may_be_newer = |other: &ServerInfo| {
        let history = &other.history;
        let is_unrelated = history.id != server.history.id && Some(history.id.as_str()) != fork;
        is_unrelated && (other.forked_from(&server.history) || (!is_vouched_for && other.keys > 0))
    };
    match others.find(|(_, other)| may_be_newer(other)) {
        Some((other, _)) => Err(RecoveryBlocker::Ambiguous(vec![ordinal, other])),
        None if is_vouched_for || missing.is_empty() => Ok((ordinal, server)),
        None => Err(RecoveryBlocker::Missing(missing)),
    }
}

/// Returns a replica that followed the last master to its end. Promoting it is an ordinary failover,
/// which waits for no missing server. The bound on its silence is Sentinel's own.
fn survivor<'a>(input: &RecoveryInput<'a>, record: &Record) -> Option<MasterCandidate<'a>> {
    let longest = input.masterless_for + 10 * input.membership.down_after();
    let followers = input
        .snapshot
        .answering()
        .filter(|(_, server)| Some(&*server.history.id) == record.current_history())
        .filter(|(_, server)| !server.may_lack_keys());
    followers
        .clone()
        .find(|(_, server)| server.priority > 0 && server.quiet_for.is_some_and(|quiet| quiet <= longest))?;
    furthest(followers, record)
}

/// Every server answers. Offsets rank servers within one history only, and the record ranks histories.
fn best_after_restart<'a>(
    input: &RecoveryInput<'a>,
    record: &Record,
) -> Result<MasterCandidate<'a>, RecoveryBlocker> {
    let answering = input.snapshot.answering();
    // An empty snapshot is data too, where it can be ranked against all the rest.
    let is_ranked = |server: &ServerInfo| {
        server.has_true_offset && server.history.offset > 0 && record.age(server).is_some()
    };
    let all_rank = answering.clone().all(|(_, server)| server.keys == 0 || is_ranked(server));
    let with_data: Vec<_> =
        answering.clone().filter(|(_, server)| server.keys > 0 || (all_rank && is_ranked(server))).collect();
    let has_old_volume =
        |(ordinal, server): &MasterCandidate<'_>| record.is_newcomer(*ordinal) && server.quiet_for.is_none();
    let holders: Vec<_> = with_data.iter().copied().filter(|it| !has_old_volume(it)).collect();
    let ambiguous = || RecoveryBlocker::Ambiguous(with_data.iter().map(|(ordinal, _)| *ordinal).collect());
    let Some((_, first)) = holders.first() else {
        // The others may have lost their data, or had none.
        if !with_data.is_empty() {
            return Err(RecoveryBlocker::Ambiguous(answering.map(|(ordinal, _)| ordinal).collect()));
        }
        return furthest(answering, record)
            .ok_or_else(|| RecoveryBlocker::Missing((0..input.snapshot.servers.len()).collect()));
    };
    let last_master =
        holders.iter().find(|(ordinal, _)| Some(*ordinal) == record.ordinal).map(|(_, server)| *server);
    let newest_known = holders
        .iter()
        .filter_map(|(_, server)| Some((record.age(server)?, *server)))
        .min_by_key(|(age, _)| *age);
    let is_one_history = holders.iter().all(|(_, server)| server.history.id == first.history.id);
    let anchor = match (last_master.filter(|server| record.age(server).is_none()), newest_known) {
        _ if is_one_history => first,
        (Some(server), _) if server.usage.has_aof && !server.has_true_offset => server,
        // The last master's history is unknown to us, and another's snapshot has the one that we knew it by.
        (Some(_), Some((0, other))) if record.current_history().is_some() && other.quiet_for.is_none() => {
            return Err(ambiguous());
        }
        (Some(server), _) | (None, Some((_, server))) => server,
        (None, None) => return Err(ambiguous()),
    };
    let history = &anchor.history.id;
    let best = furthest(holders.iter().copied().filter(|(_, server)| server.history.id == *history), record);
    let best = best.ok_or_else(ambiguous)?;
    // One that skipped commands is ahead of the others in some keys and behind them in others.
    let is_whole_at_best =
        |(_, server): &MasterCandidate<'_>| !server.may_lack_keys() && server.history == best.1.history;
    let best = furthest(holders.iter().copied().filter(is_whole_at_best), record).ok_or_else(ambiguous)?;
    // A server that is as far on in a history that we never saw may have been promoted behind our back. Or it was the
    // master's first replica, until when a master's offset stands still.
    let may_be_newer = |server: &ServerInfo| {
        let (offset, best_offset) = (server.history.offset, best.1.history.offset);
        record.age(server).is_none()
            && server.has_true_offset
            && (offset > best_offset || (offset == best_offset && server.history.id != *history))
    };
    if with_data.iter().any(|(_, server)| may_be_newer(server)) { Err(ambiguous()) } else { Ok(best) }
}

fn furthest<'a>(
    servers: impl Iterator<Item = MasterCandidate<'a>>,
    record: &Record,
) -> Option<MasterCandidate<'a>> {
    servers.max_by_key(|(ordinal, server)| {
        (server.history.offset, Some(*ordinal) == record.ordinal, Reverse(*ordinal))
    })
}
