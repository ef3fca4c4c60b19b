//! Turns observations into routes, by combining the choice of the master with the choice of the readers. It is pure.

use std::time::Instant;

use super::master::{Basis, Election, Vacancy, Verdict};
use super::observations::Observations;
use super::readers::Readers;
use super::view::View;
use super::{Status, TopologyConfig, master};
use crate::routing::Routes;

pub struct RouteSelector {
    pub observations: Observations,
    election: Election,
    pub(super) readers: Readers,
}

pub struct Ruling<'a> {
    pub routes: Routes,
    pub(super) view: View<'a>,
    verdict: Verdict<'a>,
}

impl RouteSelector {
    pub fn new(config: &TopologyConfig) -> Self {
        Self {
            observations: Observations::new(&config.backends, &config.sentinels),
            election: Election::default(),
            readers: Readers::new(config.max_replica_lag, config.managed),
        }
    }

    pub fn update_watch_list(&mut self) {
        self.observations.update_watch_list(self.election.sitting_address());
    }

    /// No server is master while `is_starting`, since the first to answer may be a deposed one.
    pub fn rule(&mut self, now: Instant, is_first_look: bool) -> Ruling<'_> {
        let view = View::new(&self.observations, now);
        let verdict = if is_first_look { Err(Vacancy::Starting) } else { self.election.decide(&view) };
        let master = verdict.as_ref().ok().map(|(node, _)| *node);
        let (readers, lapsed_readers) = self.readers.decide(&view, master);
        let routes = Routes {
            master: verdict
                .as_ref()
                .ok()
                .map(|(node, basis)| (node.target(), master::health(&view, *node, *basis))),
            readers,
            lapsed_readers,
            retiring_readers: self.readers.retiring(&view, master),
            down_after: self
                .observations
                .sentinels
                .values()
                .filter_map(|it| Some(it.info()?.down_after))
                .max(),
        };
        Ruling { routes, view, verdict }
    }
}

impl Ruling<'_> {
    pub fn describe(&self, is_managed: bool) -> Status {
        Status::describe(&self.view, &self.verdict, &self.routes, is_managed)
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.routes.serving_master().is_none() || matches!(self.verdict, Ok((_, Basis::Promoted)))
    }
}
