//! Sums up what the writers saw, by kind of round.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use rolecall_sandbox::{Audit, Ledger};

use super::script::Act;
use crate::figures::{Spread, Target, print_table};

/// The ledgers of clients of the Service come first.
const THROUGH_SERVICE: usize = 4;
const DOWN_AFTER: Duration = Duration::from_secs(5);

pub struct Round {
    pub acts: Vec<Act>,
    pub ledgers: Vec<Ledger>,
    pub audits: Vec<Audit>,
    /// The time from the end of the round's last fault.
    pub settled_after: Duration,
}

impl Round {
    pub fn lost(&self) -> usize {
        self.audits.iter().map(|audit| audit.lost.len()).sum()
    }

    fn doubled(&self) -> usize {
        self.audits.iter().map(|audit| audit.doubled).sum()
    }

    fn failed(&self) -> usize {
        self.ledgers[..THROUGH_SERVICE].iter().map(Ledger::failed).sum()
    }

    /// Returns the outage that new connections saw.
    fn outage(&self) -> Duration {
        self.ledgers[0].longest_gap()
    }

    pub fn has_long_outage(&self) -> bool {
        self.outage() > 2 * DOWN_AFTER
    }

    /// How long the far side of a partition acknowledged writes that were then lost.
    fn doomed_for(&self) -> Duration {
        self.audits.get(THROUGH_SERVICE).map_or(Duration::ZERO, Audit::loss_window)
    }

    fn is_planned(&self) -> bool {
        self.acts.iter().all(|act| act.is_planned())
    }

    fn kind(&self) -> &'static str {
        match self.acts[..] {
            [act] => act.name(),
            _ if self.is_planned() => "Two kinds of planned work",
            _ if self.acts.iter().any(|act| act.is_planned()) => "A fault during planned work",
            _ => "Two faults",
        }
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (outage, failed, lost, doubled) = (self.outage(), self.failed(), self.lost(), self.doubled());
        write!(
            f,
            "outage {outage:.1?}, {failed} failed, {lost} lost, {doubled} doubled, settled after {:.0?}",
            self.settled_after
        )?;
        if !self.doomed_for().is_zero() {
            write!(f, "; the minority acknowledged doomed writes for {:.2?}", self.doomed_for())?;
        }
        self.ledgers[..THROUGH_SERVICE].iter().try_for_each(|ledger| match &ledger.first_failure {
            Some(why) => write!(f, "\n    {} first failed at {why}", ledger.key),
            None => Ok(()),
        })
    }
}

pub fn print(title: &str, rounds: &[Round]) {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for round in rounds {
        kinds.entry((round.acts.len(), !round.is_planned(), round.kind())).or_default().push(round);
    }
    let rows = kinds.into_iter().map(|((.., kind), rounds)| {
        let seconds =
            |of: fn(&Round) -> Duration| Spread::from_iter(rounds.iter().map(|it| of(it).as_secs_f64()));
        let sum = |of: fn(&Round) -> usize| rounds.iter().map(|it| of(it)).sum::<usize>().to_string();
        vec![
            kind.into(),
            rounds.len().to_string(),
            seconds(Round::outage).show(1),
            seconds(|it| it.settled_after).show(0),
            sum(Round::failed),
            sum(Round::lost),
            sum(Round::doubled),
        ]
    });
    print_table(
        title,
        &["Round", "Survived", "Outage, s", "Ready again, s", "Failed writes", "Lost", "Doubled"],
        rows,
    );
    let acknowledged: usize =
        rounds.iter().flat_map(|it| &it.ledgers).map(|it| it.acknowledged().count()).sum();
    let doomed = rounds.iter().map(Round::doomed_for).max().unwrap_or_default();
    println!(
        "{acknowledged} writes were acknowledged. A minority acknowledged doomed ones for at most {doomed:.2?}.\n"
    );
}

pub fn targets(rounds: &[Round], lost_later: usize, stuck: Option<String>) -> Vec<Target> {
    let mut planned = rounds.iter().filter(|round| round.is_planned());
    let mut unnoticed = rounds.iter().filter(|round| !round.acts.iter().any(|act| act.may_fail_writes()));
    let keeps_writes = |acts| rounds.iter().all(|round| round.acts.len() != acts || round.lost() == 0);
    let targets = [
        (planned.all(|round| round.lost() == 0), "planned work loses no acknowledged write".into()),
        (keeps_writes(1), "no single fault loses an acknowledged write".into()),
        (keeps_writes(2), "no fault beside another, or beside planned work, loses one".into()),
        (
            unnoticed.all(|round| round.failed() == 0),
            "planned work fails no write while the proxies stay up".into(),
        ),
        (
            rounds.iter().all(|round| round.doubled() == 0),
            "no write is doubled, and no job is handed out twice".into(),
        ),
        (
            rounds.iter().all(|round| round.doomed_for() <= DOWN_AFTER),
            "a minority acknowledges doomed writes for at most down-after".into(),
        ),
        (lost_later == 0, "no round loses the writes of an earlier one".into()),
        (
            stuck.is_none(),
            format!(
                "every round settles with no help{}",
                stuck.map_or_else(String::new, |it| format!("; {it}"))
            ),
        ),
    ];
    targets.into_iter().map(|(met, text)| Target { met, text }).collect()
}
