//! Decides when an instance that began as a copy of an external master may cut over, and to which pod.
//!
//! For a cut-over, the controller tries a write on that master that changes nothing. Once that is refused for lack of
//! replicas, it notes the master's offset, and promotes a pod that has reached it. For a clone, a person chooses the
//! pod. No write is tried then, and the offset is noted at once.

use rolecall_api::stored::external_master::ExternalMaster;
use rolecall_redis::info::{History, ServerInfo};
use rolecall_redis::reply::ErrorCode;
use rolecall_servers::snapshot::TopologySnapshot;

/// The external master said this of itself.
pub struct ExternalMasterState {
    /// The history is read after a write was tried, unless a person has chosen a pod.
    pub history: History,
    /// This is its answer to that write, if the answer was an error.
    pub refusal: Option<String>,
}

/// Remembers how far the external master was when its writes stopped. Keys that expire take it further, so a
/// pod might never match its latest offset.
#[derive(Default)]
pub struct CutOver(Option<History>);

/// Says why the instance has no master of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BootstrapWait {
    Copying,
    /// The pods cannot copy the external master, for this reason.
    Stuck(String),
    TakesWrites,
    CatchingUp,
    /// Nothing shows that a pod has all the external master's writes, for this reason.
    Unproved(String),
}

/// Says what to do if a pod has skipped commands of the external master.
pub fn why_incomplete(snapshot: &TopologySnapshot) -> Option<String> {
    snapshot.answering().any(|(_, server)| server.may_lack_keys()).then(|| {
        "the pods cannot run some commands of the external master, so their copy lacks keys. Their logs name \
         the commands. Create the instance again with that master's modules and command names"
            .into()
    })
}

impl CutOver {
    /// Returns the pod to promote. A person's choice does without the external master's later writes: its writers have
    /// stopped, it is gone, or the instance is to be a clone.
    pub fn candidate(
        &mut self,
        external_master: &ExternalMaster,
        snapshot: &TopologySnapshot,
        observed: Result<ExternalMasterState, String>,
        chosen: Option<usize>,
    ) -> Result<usize, BootstrapWait> {
        let earlier = self.0.take();
        let ExternalMasterState { history, refusal } = match observed {
            Ok(observed) => observed,
            Err(why) => {
                let chosen = chosen.ok_or(BootstrapWait::Unproved(why))?;
                // The external master may only refuse us INFO. While it feeds any pod, the chosen one can get a whole copy.
                let is_alive = snapshot.answering().any(|(_, server)| external_master.is_linked_to(server));
                let is_whole =
                    snapshot.server(chosen).is_some_and(|server| is_copied_by(external_master, server));
                return if is_alive && !is_whole { Err(BootstrapWait::CatchingUp) } else { Ok(chosen) };
            }
        };
        // Nobody is asked to fence a master that no pod could replace.
        if snapshot.answering().all(|(_, server)| !is_copied_by(external_master, server)) {
            return Err(why_incomplete(snapshot).map_or(BootstrapWait::CatchingUp, BootstrapWait::Stuck));
        }
        match refusal {
            _ if chosen.is_some() => {}
            None => return Err(BootstrapWait::TakesWrites),
            Some(refusal) if ErrorCode::parse(&refusal) == ErrorCode::NoReplicas => {}
            // Not even READONLY is proof: that is a replica, whose master may take writes.
            Some(refusal) => {
                return Err(BootstrapWait::Unproved(format!("it answers a write with {refusal}")));
            }
        }
        let goal = self.0.insert(earlier.filter(|it| it.id == history.id).unwrap_or(history));
        let has_all = |(ordinal, server): &(usize, &ServerInfo)| {
            let own = &server.history;
            let is_fit = is_copied_by(external_master, server) && chosen.is_none_or(|it| it == *ordinal);
            is_fit && own.id == goal.id && own.offset >= goal.offset
        };
        snapshot.answering().find(has_all).map(|(ordinal, _)| ordinal).ok_or(BootstrapWait::CatchingUp)
    }
}

/// Says whether that pod has a whole copy, and keeps it up to date.
fn is_copied_by(external_master: &ExternalMaster, server: &ServerInfo) -> bool {
    external_master.is_linked_to(server) && server.is_in_sync() && server.priority > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot(offsets: &[u64]) -> TopologySnapshot {
        let server = |offset| {
            let info = format!(
                "redis_version:8.0.0\nrun_id:{offset}\nloading:0\nrole:slave\nmaster_host:old\nmaster_port:1\n\
                 master_link_status:up\nslave_priority:100\nmaster_replid:h\nmaster_repl_offset:{offset}\n"
            );
            Ok(ServerInfo::parse(&info.replace('\n', "\r\n")).unwrap())
        };
        TopologySnapshot { servers: offsets.iter().map(server).collect(), sentinels: Vec::new() }
    }

    #[test]
    fn a_copy_that_skipped_commands_is_not_promoted_and_asks_for_no_fence() {
        let external_master =
            ExternalMaster { host: "old".into(), port: "1".into(), ..ExternalMaster::default() };
        let candidate = |offsets: &[u64], refusal: Option<&str>, chosen| {
            let mut snapshot = snapshot(offsets);
            snapshot.servers[0].as_mut().unwrap().has_replication_errors = true;
            let observed = ExternalMasterState {
                history: History { id: "h".into(), offset: 9 },
                refusal: refusal.map(Into::into),
            };
            CutOver::default().candidate(&external_master, &snapshot, Ok(observed), chosen)
        };
        assert_eq!(candidate(&[9, 9], Some("NOREPLICAS"), None), Ok(1));
        assert_eq!(candidate(&[9, 9], None, Some(0)), Err(BootstrapWait::CatchingUp));
        for refusal in [None, Some("NOREPLICAS")] {
            assert!(
                matches!(candidate(&[9], refusal, None), Err(BootstrapWait::Stuck(why)) if why.contains("lacks keys"))
            );
        }
    }

    #[test]
    fn a_clone_waits_for_a_whole_copy_even_if_the_source_will_not_say_its_offset() {
        let external_master =
            ExternalMaster { host: "old".into(), port: "1".into(), ..ExternalMaster::default() };
        let mut snapshot = snapshot(&[0, 9]);
        snapshot.servers[0].as_mut().unwrap().priority = 0;
        let candidate = |chosen| {
            CutOver::default().candidate(&external_master, &snapshot, Err("NOPERM".into()), Some(chosen))
        };
        assert_eq!([candidate(0), candidate(1)], [Err(BootstrapWait::CatchingUp), Ok(1)]);
    }

    #[test]
    fn a_pod_is_promoted_only_with_every_write_of_a_master_that_takes_no_more() {
        let (external_master, mut goal) = (
            ExternalMaster { host: "old".into(), port: "1".into(), ..ExternalMaster::default() },
            CutOver::default(),
        );
        let mut candidate = |offsets: &[u64], offset, refusal: Option<&str>, chosen| {
            let observed = ExternalMasterState {
                history: History { id: "h".into(), offset },
                refusal: refusal.map(Into::into),
            };
            goal.candidate(&external_master, &snapshot(offsets), Ok(observed), chosen)
        };
        assert_eq!(candidate(&[9, 9], 9, None, None), Err(BootstrapWait::TakesWrites));
        assert!(matches!(candidate(&[9, 9], 9, Some("READONLY"), None), Err(BootstrapWait::Unproved(_))));
        assert_eq!(candidate(&[8, 9], 10, Some("NOREPLICAS"), None), Err(BootstrapWait::CatchingUp));
        assert_eq!(candidate(&[9, 10], 20, Some("NOREPLICAS"), None), Ok(1), "only expiry has moved it on");
        assert_eq!(candidate(&[9, 10], 30, None, None), Err(BootstrapWait::TakesWrites));
        assert_eq!(candidate(&[20, 29], 30, Some("NOREPLICAS"), None), Err(BootstrapWait::CatchingUp));
        assert_eq!(candidate(&[20, 30], 30, None, Some(0)), Err(BootstrapWait::CatchingUp));
        assert_eq!(candidate(&[30, 30], 30, None, Some(1)), Ok(1));

        let mut when_gone =
            |chosen| goal.candidate(&external_master, &snapshot(&[1]), Err("gone".into()), chosen);
        assert_eq!(
            [when_gone(None), when_gone(Some(0))],
            [Err(BootstrapWait::Unproved("gone".into())), Ok(0)]
        );
    }
}
