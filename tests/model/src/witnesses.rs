//! Three witnesses keep the record with CASPaxos (Rystsov, 2018).
//!
//! A proposer gets promises from a majority, changes the value with the highest ballot, and has a majority accept the
//! result. A witness's disk is an emptyDir, so every rollout replaces it. The witness then rejoins as a new
//! *incarnation*, as in "Recovering Shared Objects Without Stable Storage" (Michael and others, 2017). The record
//! itself carries the incarnations, so rejoining is a change like any other.
//!
//! [`Rule`] has the conditions on those steps.

use stateright::{Model, Property};

use crate::{SAFETY, assert_is_safe, assert_is_unsafe};

const WITNESSES: usize = 3;
const MAJORITY: usize = 2;

/// A proposer has one round, and its ballot is its index. A retry counts as another proposer.
type Ballot = usize;
type Incarnation = u8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    /// A promise or a value is on disk before the witness answers.
    SyncBeforeAnswering,
    /// A witness that has lost its disk answers nobody until it has rejoined.
    AbstainUntilRejoined,
    /// A witness rejoins by a whole round among the others. If it only read their state, a value that it had helped to
    /// choose could still be on its way to them.
    RejoinByARound,
    /// A proposer does not count a promise from an earlier incarnation than the value that it would change lists.
    IgnoreForgottenPromises,
}

#[derive(Clone, Debug)]
struct Witnesses {
    changes: usize,
    /// These witnesses lose their disks, each at any time.
    replaced: Vec<usize>,
    without: Option<Rule>,
}

#[derive(Clone, Debug, Hash, PartialEq)]
struct State {
    witnesses: [Witness; WITNESSES],
    proposers: Vec<Proposer>,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
struct Value {
    /// This has one bit for each proposer whose change it includes.
    changes: u8,
    incarnations: [Incarnation; WITNESSES],
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
struct Witness {
    incarnation: Incarnation,
    abstains: bool,
    votes: Votes,
    /// A restart brings these back. They differ from `votes` only if the witness answers before it syncs.
    synced: Votes,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq)]
struct Votes {
    promised: Option<Ballot>,
    accepted: Option<Ballot>,
    value: Value,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
struct Proposer {
    /// The proposer is this witness, and its round is the one by which it rejoins.
    rejoins: Option<usize>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Stage {
    /// The witness has yet to lose its disk.
    Waiting,
    Preparing {
        promises: [Option<Incarnation>; WITNESSES],
        highest: Votes,
    },
    Proposing {
        value: Value,
        accepted_by: [bool; WITNESSES],
    },
}

/// A message arrives and is answered in one step. A delay or a loss is a step that is taken late or never.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Prepare { ballot: Ballot, witness: usize },
    Propose(Ballot),
    Accept { ballot: Ballot, witness: usize },
    LoseDisk(Ballot),
    Rejoin(Ballot),
    Restart { witness: usize },
}

const PREPARING: Stage = Stage::Preparing {
    promises: [None; WITNESSES],
    highest: Votes {
        promised: None,
        accepted: None,
        value: Value { changes: 0, incarnations: [0; WITNESSES] },
    },
};

impl Model for Witnesses {
    type State = State;
    type Action = Step;

    /// The rounds that rejoin may have any of the ballots.
    fn init_states(&self) -> Vec<State> {
        let mut orders = vec![vec![Proposer { rejoins: None, stage: PREPARING }; self.changes]];
        for witness in &self.replaced {
            let rejoining = [Proposer { rejoins: Some(*witness), stage: Stage::Waiting }];
            let insert = |order: &Vec<_>, at| [&order[..at], &rejoining, &order[at..]].concat();
            orders =
                orders.iter().flat_map(|order| (0..=order.len()).map(move |at| insert(order, at))).collect();
        }
        orders.into_iter().map(|proposers| State { witnesses: Default::default(), proposers }).collect()
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        steps.extend((0..WITNESSES).map(|witness| Step::Restart { witness }));
        for ballot in 0..state.proposers.len() {
            steps.extend([Step::Propose(ballot), Step::LoseDisk(ballot), Step::Rejoin(ballot)]);
            for witness in 0..WITNESSES {
                steps.extend([Step::Prepare { ballot, witness }, Step::Accept { ballot, witness }]);
            }
        }
    }

    fn next_state(&self, before: &State, step: Step) -> Option<State> {
        let mut state = before.clone();
        match step {
            Step::Prepare { ballot, witness } => self.prepare(&mut state, ballot, witness)?,
            Step::Propose(ballot) => self.propose(&mut state, ballot)?,
            Step::Accept { ballot, witness } => self.accept(&mut state, ballot, witness)?,
            Step::LoseDisk(ballot) => self.lose_disk(&mut state, ballot)?,
            Step::Rejoin(ballot) => self.rejoin(&mut state, ballot)?,
            Step::Restart { witness } => state.witnesses[witness].votes = state.witnesses[witness].synced,
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            // Each value that is chosen includes every change that was chosen with a lower ballot.
            Property::always(SAFETY, |_, state: &State| {
                let chosen = state.proposers.iter().filter_map(Proposer::chosen);
                chosen.is_sorted_by(|earlier, later| earlier.changes & !later.changes == 0)
            }),
            Property::sometimes("every round succeeds", |_, state: &State| {
                state.proposers.iter().all(|proposer| proposer.chosen().is_some())
                    && state.witnesses.iter().all(|witness| !witness.abstains)
            }),
        ]
    }
}

/// Each step returns `None` if it cannot be taken in that state.
impl Witnesses {
    fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    fn vote(&self, witness: &mut Witness, ballot: Ballot, votes: Votes) -> Option<()> {
        (!witness.abstains && witness.votes.promised <= Some(ballot)).then_some(())?;
        witness.synced = if self.has(Rule::SyncBeforeAnswering) { votes } else { witness.votes };
        witness.votes = votes;
        Some(())
    }

    fn prepare(&self, state: &mut State, ballot: Ballot, index: usize) -> Option<()> {
        let Stage::Preparing { promises, highest } = &mut state.proposers[ballot].stage else { return None };
        let witness = &mut state.witnesses[index];
        self.vote(witness, ballot, Votes { promised: Some(ballot), ..witness.votes })?;
        promises[index] = Some(witness.incarnation);
        if witness.votes.accepted > highest.accepted {
            *highest = witness.votes;
        }
        Some(())
    }

    fn propose(&self, state: &mut State, ballot: Ballot) -> Option<()> {
        let proposer = &mut state.proposers[ballot];
        let Stage::Preparing { promises, highest: Votes { mut value, .. } } = proposer.stage else {
            return None;
        };
        let counts = |(promise, listed): &(Option<Incarnation>, Incarnation)| {
            promise.is_some_and(|it| it >= *listed || !self.has(Rule::IgnoreForgottenPromises))
        };
        (promises.into_iter().zip(value.incarnations).filter(counts).count() >= MAJORITY).then_some(())?;
        value.changes |= 1 << ballot;
        if let Some(witness) = proposer.rejoins {
            value.incarnations[witness] = state.witnesses[witness].incarnation;
        }
        proposer.stage = Stage::Proposing { value, accepted_by: [false; WITNESSES] };
        Some(())
    }

    fn accept(&self, state: &mut State, ballot: Ballot, index: usize) -> Option<()> {
        let Stage::Proposing { value, accepted_by } = &mut state.proposers[ballot].stage else { return None };
        accepted_by[index] = true;
        self.vote(&mut state.witnesses[index], ballot, Votes::for_value(ballot, *value))
    }

    fn lose_disk(&self, state: &mut State, ballot: Ballot) -> Option<()> {
        let Proposer { rejoins: Some(index), stage: stage @ Stage::Waiting } = &mut state.proposers[ballot]
        else {
            return None;
        };
        let (incarnation, abstains) =
            (state.witnesses[*index].incarnation + 1, self.has(Rule::AbstainUntilRejoined));
        (state.witnesses[*index], *stage) =
            (Witness { incarnation, abstains, ..Witness::default() }, PREPARING);
        Some(())
    }

    fn rejoin(&self, state: &mut State, ballot: Ballot) -> Option<()> {
        let proposer = state.proposers[ballot];
        let index = proposer.rejoins.filter(|index| state.witnesses[*index].abstains)?;
        let votes = if self.has(Rule::RejoinByARound) {
            Votes::for_value(ballot, proposer.chosen()?)
        } else {
            let votes = state.witnesses.iter().map(|witness| witness.votes);
            Votes {
                promised: votes.clone().map(|it| it.promised).max()?,
                ..votes.max_by_key(|it| it.accepted)?
            }
        };
        state.witnesses[index] = Witness { abstains: false, votes, synced: votes, ..state.witnesses[index] };
        Some(())
    }
}

impl Votes {
    fn for_value(ballot: Ballot, value: Value) -> Self {
        Self { promised: Some(ballot), accepted: Some(ballot), value }
    }
}

impl Proposer {
    fn chosen(&self) -> Option<Value> {
        let Stage::Proposing { value, accepted_by } = self.stage else { return None };
        (accepted_by.into_iter().filter(|it| *it).count() >= MAJORITY).then_some(value)
    }
}

fn one_lost_disk(without: Option<Rule>) -> Witnesses {
    Witnesses { changes: 2, replaced: vec![0], without }
}

#[test]
fn no_change_is_lost_with_a_witness() {
    assert_is_safe(one_lost_disk(None));
}

#[test]
#[ignore = "it takes minutes; run `make test-model`"]
fn no_change_is_lost_in_longer_histories() {
    assert_is_safe(Witnesses { changes: 3, ..one_lost_disk(None) });
    assert_is_safe(Witnesses { replaced: vec![0, 1], ..one_lost_disk(None) });
}

#[test]
fn a_change_is_lost_without_any_one_rule() {
    use Rule::*;
    for rule in [SyncBeforeAnswering, AbstainUntilRejoined, RejoinByARound, IgnoreForgottenPromises] {
        assert_is_unsafe(one_lost_disk(Some(rule)));
    }
}
