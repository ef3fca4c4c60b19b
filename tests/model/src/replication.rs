//! Servers, their agents, proxies and drivers around an atomic record.
//!
//! The *record* has a term, a master and the *holders*: the processes, by run id, that have every acknowledged write.
//! The master's agent also publishes a *wait set* on its server, which a proxy reads along with its barrier. So nobody
//! needs to know the proxies, and a proxy never talks to the witnesses.
//!
//! | Who | Does |
//! |---|---|
//! | A proxy | Holds a write's reply, reads the master's offset and wait set, and releases the reply once each replica of the set has acknowledged that offset |
//! | A driver | Changes the record to the next term, with another holder as master. It does nothing else, so it may die or freeze at any time |
//! | Each agent | Learns of a term, and makes its own server the master or a replica. A new master waits for all the other holders |
//! | The master's agent | Adds and removes holders |
//!
//! [`Rule`] has the conditions on those steps.

use stateright::{Model, Property};

use crate::{SAFETY, assert_is_safe, assert_is_unsafe};

const MAX_PODS: usize = 3;

type Pod = usize;
type Term = u8;
/// Each restart gives a pod's server the next number.
type RunId = u8;
/// A log lists writes by their index. Its length is the replication offset.
type Log = Vec<usize>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    /// A replica acknowledges from memory, so a restarted one is no holder.
    HoldersAreProcesses,
    /// A replica flushes its data in a full sync. Only its own agent can check that at the moment of the promotion.
    FlushedServersAreNotPromoted,
    /// Redis checks no epoch, so only a server's own agent changes its role.
    AgentsRefuseOlderTerms,
    /// An agent reads the record before it follows anyone. Otherwise a successor that restarts could go back to the
    /// master that it replaced, and acknowledge that one's writes under its old address.
    StartingAgentsReadTheRecord,
    /// A replica syncs only from the master of its own term, as a replication password for each term can ensure. An
    /// address alone may lead to a master that has restarted, been demoted, or not been promoted yet.
    LinksAreForOneTerm,
    /// The master's agent changes the record only while that still has its term.
    OnlyTheMasterChangesHolders,
    /// A holder leaves the record first, and then the wait set.
    RecordBeforeRelease,
    /// A replica joins the wait set first, and then the record.
    WaitBeforeRecord,
    /// A joining replica must reach the offset at which it entered the wait set. Its replication id proves nothing.
    JoinPassesABarrier,
    /// A joining replica's run id is read before that offset, since the master counts acknowledgements by address.
    JoinIsForOneProcess,
    /// A proxy reads the wait set after the write has run. One that it has cached may be too small.
    WaitSetIsReadAfterTheWrite,
    /// WAIT counts any replica, so a proxy checks each one of the wait set by name.
    ReplicasAreCountedByName,
    /// The master has the same process and replication id at the barrier as at the write.
    BarrierIsInTheWritesTerm,
}

#[derive(Clone, Copy, Debug)]
struct Replication {
    pods: usize,
    writes: usize,
    failovers: Term,
    /// This limits the restarts and the full syncs together.
    losses: u8,
    without: Option<Rule>,
}

#[derive(Clone, Debug, Hash, PartialEq)]
struct State {
    record: Record,
    /// This has the record as each term began. Any agent may learn of any term, however late.
    terms: Vec<Record>,
    servers: Vec<Server>,
    /// Each write has a proxy of its own.
    writes: Vec<Write>,
    /// The proxies have this only if they break [`Rule::WaitSetIsReadAfterTheWrite`].
    cached_wait_set: Option<(Place, [bool; MAX_PODS])>,
    losses: u8,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
struct Record {
    term: Term,
    master: Pod,
    /// The master is a holder too.
    holders: [Option<RunId>; MAX_PODS],
}

#[derive(Clone, Debug, Hash, PartialEq)]
struct Server {
    run_id: RunId,
    /// This is the latest term that its agent has acted on.
    term: Term,
    role: Role,
    log: Log,
    /// A full sync has flushed the log, and has not ended.
    is_flushed: bool,
}

#[derive(Clone, Debug, Hash, PartialEq)]
enum Role {
    Master(Master),
    Replica {
        of: Pod,
        loading: Option<Log>,
    },
    /// A server starts in this role, in which it neither takes writes nor syncs.
    Detached,
}

#[derive(Clone, Debug, Default, Hash, PartialEq)]
struct Master {
    wait_set: [bool; MAX_PODS],
    /// This is the offset that Redis lists for each replica's address.
    acknowledged: [usize; MAX_PODS],
    change: Option<Change>,
}

/// The master's agent makes one change at a time, and may give it up at any stage by beginning another.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Change {
    Leaving(Pod),
    Joining { pod: Pod, run_id: RunId, offset: usize },
    CaughtUp { pod: Pod, run_id: RunId },
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Write {
    Unsent,
    Held { at: Place },
    AtBarrier { at: Place, offset: usize, wait_set: [bool; MAX_PODS] },
    Acknowledged,
}

/// A term stands for a replication id here, since each promotion makes a new one.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
struct Place {
    pod: Pod,
    run_id: RunId,
    term: Term,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    CacheWaitSet { from: Pod },
    Send { write: usize, to: Pod },
    Barrier { write: usize },
    Release { write: usize },
    Promote(Pod),
    LearnTerm { pod: Pod, term: Term },
    BeginLeave { master: Pod, replica: Pod },
    BeginJoin { master: Pod, replica: Pod },
    ContinueChange { master: Pod },
    Replicate(Pod),
    BeginFullSync(Pod),
    EndFullSync(Pod),
    Restart { pod: Pod, kept_writes: usize },
}

impl Model for Replication {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        let holders = std::array::from_fn(|pod| (pod < self.pods).then_some(0));
        let record = Record { term: 0, master: 0, holders };
        let server = |pod| Server {
            run_id: 0,
            term: 0,
            role: record.role_of(pod),
            log: Log::new(),
            is_flushed: false,
        };
        let (servers, writes) = ((0..self.pods).map(server).collect(), vec![Write::Unsent; self.writes]);
        vec![State { record, terms: vec![record], servers, writes, cached_wait_set: None, losses: 0 }]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        let unsent = state.writes.iter().position(|write| *write == Write::Unsent);
        steps.extend((0..self.writes).flat_map(|write| [Step::Barrier { write }, Step::Release { write }]));
        for (pod, server) in state.servers.iter().enumerate() {
            steps.extend(
                (!self.has(Rule::WaitSetIsReadAfterTheWrite)).then_some(Step::CacheWaitSet { from: pod }),
            );
            steps.extend(unsent.map(|write| Step::Send { write, to: pod }));
            steps.extend((state.record.term < self.failovers).then_some(Step::Promote(pod)));
            steps.extend((0..=state.record.term).map(|term| Step::LearnTerm { pod, term }));
            steps.extend([
                Step::ContinueChange { master: pod },
                Step::Replicate(pod),
                Step::EndFullSync(pod),
            ]);
            for replica in (0..self.pods).filter(|replica| *replica != pod) {
                steps.extend([
                    Step::BeginLeave { master: pod, replica },
                    Step::BeginJoin { master: pod, replica },
                ]);
            }
            if state.losses < self.losses {
                steps.push(Step::BeginFullSync(pod));
                steps.extend((0..=server.log.len()).map(|kept_writes| Step::Restart { pod, kept_writes }));
            }
        }
    }

    fn next_state(&self, before: &State, step: Step) -> Option<State> {
        let mut state = before.clone();
        match step {
            Step::CacheWaitSet { from } => state.cache_wait_set(from),
            Step::Send { write, to } => state.send(write, to),
            Step::Barrier { write } => self.barrier(&mut state, write),
            Step::Release { write } => self.release(&mut state, write),
            Step::Promote(pod) => state.promote(pod),
            Step::LearnTerm { pod, term } => self.learn_term(&mut state, pod, term),
            Step::BeginLeave { master, replica } => self.begin_leave(&mut state, master, replica),
            Step::BeginJoin { master, replica } => self.begin_join(&mut state, master, replica),
            Step::ContinueChange { master } => self.continue_change(&mut state, master),
            Step::Replicate(pod) => self.replicate(&mut state, pod),
            Step::BeginFullSync(pod) => self.begin_full_sync(&mut state, pod),
            Step::EndFullSync(pod) => state.end_full_sync(pod),
            Step::Restart { pod, kept_writes } => self.restart(&mut state, pod, kept_writes),
        }?;
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(SAFETY, |model: &Self, state: &State| {
                let mut promotable = (0..model.pods).filter(|pod| model.may_lead(state, &state.record, *pod));
                promotable
                    .all(|pod| state.acknowledged().all(|write| state.servers[pod].log.contains(&write)))
            }),
            Property::sometimes("the last master acknowledges", |model: &Self, state: &State| {
                let is_at_last = |write: &Write| matches!(write, Write::AtBarrier { at, .. } if at.term == model.failovers);
                let write = state.writes.iter().position(is_at_last);
                write.is_some_and(|write| model.release(&mut state.clone(), write).is_some())
            }),
            Property::sometimes("a restarted server is a holder again", |_, state: &State| {
                state.record.holders.contains(&Some(1)) && state.acknowledged().count() > 0
            }),
        ]
    }
}

/// Each step returns `None` if it cannot be taken in that state.
impl Replication {
    fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    /// Stops a step whose condition is not met, unless the rule that asks for it is left out.
    fn require(&self, rule: Rule, is_met: bool) -> Option<()> {
        (is_met || !self.has(rule)).then_some(())
    }

    /// Says whether the pod's agent would promote its server, if that record named it.
    fn may_lead(&self, state: &State, record: &Record, pod: Pod) -> bool {
        let server = &state.servers[pod];
        record.holders[pod]
            .is_some_and(|run_id| run_id == server.run_id || !self.has(Rule::HoldersAreProcesses))
            && (!server.is_flushed || !self.has(Rule::FlushedServersAreNotPromoted))
    }

    fn barrier(&self, state: &mut State, write: usize) -> Option<()> {
        let Write::Held { at } = state.writes[write] else { return None };
        self.require(Rule::BarrierIsInTheWritesTerm, state.place(at.pod) == at)?;
        let cached = state.cached_wait_set.filter(|(from, _)| *from == at).map(|(_, wait_set)| wait_set);
        let (wait_set, offset) =
            (cached.unwrap_or(state.master(at.pod)?.wait_set), state.servers[at.pod].log.len());
        state.writes[write] = Write::AtBarrier { at: state.place(at.pod), offset, wait_set };
        Some(())
    }

    fn release(&self, state: &mut State, write: usize) -> Option<()> {
        let Write::AtBarrier { at, offset, wait_set } = state.writes[write] else { return None };
        let has_it = state.master(at.pod)?.acknowledged.map(|acknowledged| acknowledged >= offset);
        let count = |set: [bool; MAX_PODS]| set.into_iter().filter(|it| *it).count();
        self.require(
            Rule::ReplicasAreCountedByName,
            (0..self.pods).all(|pod| has_it[pod] || !wait_set[pod]),
        )?;
        (state.place(at.pod) == at && count(has_it) >= count(wait_set))
            .then(|| state.writes[write] = Write::Acknowledged)
    }

    fn learn_term(&self, state: &mut State, pod: Pod, term: Term) -> Option<()> {
        let (record, server) = (state.terms[usize::from(term)], &state.servers[pod]);
        let is_new = term > server.term || (term == server.term && server.role == Role::Detached);
        self.require(Rule::AgentsRefuseOlderTerms, is_new)?;
        (record.master != pod || self.may_lead(state, &record, pod)).then_some(())?;
        (state.servers[pod].term, state.servers[pod].role) = (term, record.role_of(pod));
        Some(())
    }

    fn begin_leave(&self, state: &mut State, master: Pod, replica: Pod) -> Option<()> {
        state.master(master)?.wait_set[replica].then_some(())?;
        state.master(master)?.change = Some(Change::Leaving(replica));
        match self.has(Rule::RecordBeforeRelease) {
            true => self.set_holder(state, master, replica, None),
            false => Some(()),
        }
    }

    fn begin_join(&self, state: &mut State, master: Pod, pod: Pod) -> Option<()> {
        let (run_id, offset) = (state.servers[pod].run_id, state.servers[master].log.len());
        (state.record.holders[pod] != Some(run_id)).then_some(())?;
        let master = state.master(master)?;
        master.wait_set[pod] |= self.has(Rule::WaitBeforeRecord);
        master.change = Some(Change::Joining { pod, run_id, offset });
        Some(())
    }

    fn continue_change(&self, state: &mut State, master: Pod) -> Option<()> {
        match state.master(master)?.change.take()? {
            Change::Leaving(pod) => state.master(master)?.wait_set[pod] = false,
            Change::Joining { pod, run_id, offset } => {
                let replica = &state.servers[pod];
                (self.linked_master(state, pod)? == master).then_some(())?;
                self.require(Rule::JoinPassesABarrier, replica.log.len() >= offset)?;
                self.require(Rule::JoinIsForOneProcess, replica.run_id == run_id)?;
                state.master(master)?.change = Some(Change::CaughtUp { pod, run_id: replica.run_id });
            }
            Change::CaughtUp { pod, run_id } => {
                self.set_holder(state, master, pod, Some(run_id))?;
                state.master(master)?.wait_set[pod] = true;
            }
        }
        Some(())
    }

    fn set_holder(&self, state: &mut State, master: Pod, pod: Pod, run_id: Option<RunId>) -> Option<()> {
        self.require(Rule::OnlyTheMasterChangesHolders, state.servers[master].term == state.record.term)?;
        state.record.holders[pod] = run_id;
        Some(())
    }

    /// Gives the server that lets this replica sync.
    fn source(&self, state: &State, pod: Pod) -> Option<Pod> {
        let Role::Replica { of, loading: None } = state.servers[pod].role else { return None };
        let (source, term) = (&state.servers[of], state.servers[pod].term);
        self.require(
            Rule::LinksAreForOneTerm,
            matches!(source.role, Role::Master(_)) && source.term == term,
        )?;
        Some(of)
    }

    /// Gives the replica's source, if their histories allow a partial sync.
    fn linked_master(&self, state: &State, pod: Pod) -> Option<Pod> {
        let replica = &state.servers[pod];
        self.source(state, pod)
            .filter(|of| !replica.is_flushed && state.servers[*of].log.starts_with(&replica.log))
    }

    /// The replica applies one more write, if there is one, and acknowledges its offset.
    fn replicate(&self, state: &mut State, pod: Pod) -> Option<()> {
        let source = self.linked_master(state, pod)?;
        let next = state.servers[source].log.get(state.servers[pod].log.len()).copied();
        state.servers[pod].log.extend(next);
        state.master(source)?.acknowledged[pod] = state.servers[pod].log.len();
        Some(())
    }

    fn begin_full_sync(&self, state: &mut State, pod: Pod) -> Option<()> {
        let of = self.source(state, pod)?;
        let role = Role::Replica { of, loading: Some(state.servers[of].log.clone()) };
        state.servers[pod] = Server { role, log: Log::new(), is_flushed: true, ..state.servers[pod] };
        state.losses += 1;
        Some(())
    }

    /// The server comes back with whatever had reached its disk.
    fn restart(&self, state: &mut State, pod: Pod, kept_writes: usize) -> Option<()> {
        let Server { run_id, log, .. } = &state.servers[pod];
        let (run_id, log) = (run_id + 1, log.get(..kept_writes)?.into());
        let term = if self.has(Rule::StartingAgentsReadTheRecord) { state.record.term } else { 0 };
        state.servers[pod] = Server { run_id, term, role: Role::Detached, log, is_flushed: false };
        state.losses += 1;
        Some(())
    }
}

impl State {
    fn master(&mut self, pod: Pod) -> Option<&mut Master> {
        let Role::Master(master) = &mut self.servers[pod].role else { return None };
        Some(master)
    }

    fn place(&self, pod: Pod) -> Place {
        Place { pod, run_id: self.servers[pod].run_id, term: self.servers[pod].term }
    }

    fn acknowledged(&self) -> impl Iterator<Item = usize> {
        (0..self.writes.len()).filter(|write| self.writes[*write] == Write::Acknowledged)
    }

    fn cache_wait_set(&mut self, pod: Pod) -> Option<()> {
        self.cached_wait_set = Some((self.place(pod), self.master(pod)?.wait_set));
        Some(())
    }

    /// A proxy may take any server that says `role:master` for the master.
    fn send(&mut self, write: usize, pod: Pod) -> Option<()> {
        self.master(pod)?;
        self.servers[pod].log.push(write);
        self.writes[write] = Write::Held { at: self.place(pod) };
        Some(())
    }

    /// The driver may be wrong about who is alive, so it may pick any holder at any time.
    fn promote(&mut self, pod: Pod) -> Option<()> {
        self.record.holders[pod].filter(|_| pod != self.record.master)?;
        self.record = Record { term: self.record.term + 1, master: pod, ..self.record };
        self.terms.push(self.record);
        Some(())
    }

    fn end_full_sync(&mut self, pod: Pod) -> Option<()> {
        let server = &mut self.servers[pod];
        let Role::Replica { loading, .. } = &mut server.role else { return None };
        (server.log, server.is_flushed) = (loading.take()?, false);
        Some(())
    }
}

impl Record {
    fn role_of(&self, pod: Pod) -> Role {
        let wait_set = std::array::from_fn(|other| other != pod && self.holders[other].is_some());
        match pod == self.master {
            true => Role::Master(Master { wait_set, ..Master::default() }),
            false => Role::Replica { of: self.master, loading: None },
        }
    }
}

const TWO_PODS: Replication = Replication { pods: 2, writes: 2, failovers: 2, losses: 2, without: None };
const THREE_PODS: Replication = Replication { pods: 3, writes: 1, failovers: 1, losses: 1, without: None };

#[test]
fn two_pods_lose_no_acknowledged_write() {
    assert_is_safe(TWO_PODS);
}

#[test]
fn three_pods_lose_no_acknowledged_write() {
    assert_is_safe(THREE_PODS);
}

#[test]
#[ignore = "it takes minutes; run `make test-model`"]
fn longer_histories_lose_no_acknowledged_write() {
    assert_is_safe(Replication { failovers: 3, losses: 3, ..TWO_PODS });
    assert_is_safe(Replication { failovers: 2, losses: 1, ..THREE_PODS });
    assert_is_safe(Replication { writes: 2, ..THREE_PODS });
}

#[test]
fn a_write_is_lost_without_any_one_rule() {
    use Rule::*;
    for rule in [
        HoldersAreProcesses,
        FlushedServersAreNotPromoted,
        AgentsRefuseOlderTerms,
        LinksAreForOneTerm,
        OnlyTheMasterChangesHolders,
        RecordBeforeRelease,
        WaitBeforeRecord,
        JoinPassesABarrier,
        JoinIsForOneProcess,
        WaitSetIsReadAfterTheWrite,
        BarrierIsInTheWritesTerm,
    ] {
        assert_is_unsafe(Replication { without: Some(rule), ..TWO_PODS });
    }
    for rule in [StartingAgentsReadTheRecord, ReplicasAreCountedByName] {
        assert_is_unsafe(Replication { without: Some(rule), ..THREE_PODS });
    }
}
