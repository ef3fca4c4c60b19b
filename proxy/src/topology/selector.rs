//! Turns observations into routes, by combining the choice of the master with the choice of the readers. It is pure.

use std::time::Instant;

use super::master::{MasterReason, MasterSelection, MasterSelector, NoMasterReason};
use super::observations::Observations;
use super::readers::ReaderSelector;
use super::view::TopologyView;
use super::{Status, TopologyConfig, master};
use crate::routing::Routes;

pub struct RouteSelector {
    pub observations: Observations,
    master_selector: MasterSelector,
    pub(super) readers: ReaderSelector,
}

pub struct RouteSelection<'a> {
    pub routes: Routes,
    pub(super) view: TopologyView<'a>,
    choice: MasterSelection<'a>,
}

impl RouteSelector {
    pub fn new(config: &TopologyConfig) -> Self {
        Self {
            observations: Observations::new(&config.backends, &config.sentinels),
            master_selector: MasterSelector::default(),
            readers: ReaderSelector::new(config.max_replica_lag, config.managed),
        }
    }

    pub fn update_watch_list(&mut self) {
        self.observations.update_watch_list(self.master_selector.current_address());
    }

    /// No server is master while `is_starting`, since the first to answer may be a deposed one.
    pub fn select(&mut self, now: Instant, is_starting: bool) -> RouteSelection<'_> {
        let view = TopologyView::new(&self.observations, now);
        let choice =
            if is_starting { Err(NoMasterReason::Starting) } else { self.master_selector.decide(&view) };
        let master = choice.as_ref().ok().map(|(server, _)| *server);
        let (readers, lapsed_readers) = self.readers.decide(&view, master);
        let routes = Routes {
            master: choice
                .as_ref()
                .ok()
                .map(|(server, reason)| (server.target(), master::health(&view, *server, *reason))),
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
        RouteSelection { routes, view, choice }
    }
}

impl RouteSelection<'_> {
    pub fn describe(&self, is_managed: bool) -> Status {
        Status::describe(&self.view, &self.choice, &self.routes, is_managed)
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.routes.serving_master().is_none() || matches!(self.choice, Ok((_, MasterReason::Promoted)))
    }
}
