//! Turns observations into routes, by combining the choice of the master with the choice of the readers. It is pure.

use std::time::Instant;

use super::master::{MasterReason, MasterSelection, MasterSelector, NoMasterReason};
use super::observations::Observations;
use super::readers::ReaderSelector;
use super::replication::HistoryBreaks;
use super::view::TopologyView;
use super::{TopologyConfig, master};
use crate::routing::Routes;

pub struct RouteSelector {
    pub observations: Observations,
    master_selector: MasterSelector,
    pub(super) readers: ReaderSelector,
    history_breaks: HistoryBreaks,
}

pub struct RouteSelection<'a> {
    pub routes: Routes,
    pub(super) view: TopologyView<'a>,
    pub(super) choice: MasterSelection<'a>,
}

impl RouteSelector {
    pub fn new(config: &TopologyConfig) -> Self {
        Self {
            observations: Observations::new(&config.backends, &config.sentinels),
            master_selector: MasterSelector::default(),
            readers: ReaderSelector::new(config.max_replica_lag, config.managed),
            history_breaks: HistoryBreaks::default(),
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
        let chosen = choice.as_ref().ok().copied();
        let master = chosen.map(|(server, _)| server);
        let (readers, lapsed_readers) = self.readers.decide(&view, master);
        master.inspect(|master| self.history_breaks.see(master.info));
        let routes = Routes {
            master: chosen.map(|(server, reason)| (server.target(), master::health(&view, server, reason))),
            readers,
            lapsed_readers,
            retiring_readers: self.readers.retiring(&view, master),
            down_after: self.observations.sentinel_views().map(|it| it.down_after).max(),
            has_several_servers: view.servers.len() > 1,
            history_breaks: self.history_breaks.count,
        };
        RouteSelection { routes, view, choice }
    }
}

impl RouteSelection<'_> {
    pub(super) fn is_in_doubt(&self) -> bool {
        self.routes.serving_master().is_none() || matches!(self.choice, Ok((_, MasterReason::Promoted)))
    }
}
