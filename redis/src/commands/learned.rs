//! Keeps what the server has said about commands that the table lacks: new ones, a module's, and renamed ones.
//!
//! Connections read the descriptions and never wait for one. A name that is missing is noted as wanted, and a task of
//! the proxy asks the server about it. It asks by name, and does not read the whole output of
//! COMMAND, because that lists a renamed command only under its original name.
//!
//! A command that the server does not describe, or whose name is too long to hold, is taken to be ordinary. If it
//! blocks, a switchover counts it as stuck, and any state that it leaves is lost in a migration.

use std::collections::{BTreeMap, BTreeSet};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::CommandInfo;

/// Any client can invent names, so these two bound what it can make us keep.
const MAX_WANTED: usize = 64;
const MAX_PRESUMED: usize = 1024;

#[derive(Debug, Default)]
pub struct LearnedCommands {
    /// The keys are names in lower case. `None` means that the server did not describe the command, and it is then
    /// presumed to be ordinary.
    commands: ArcSwap<BTreeMap<Vec<u8>, Option<CommandInfo>>>,
    wanted: Mutex<BTreeSet<Vec<u8>>>,
    on_wanted: Notify,
}

impl LearnedCommands {
    /// Gives `None`, and has the name looked up, if the server has not been asked about it yet.
    pub fn read<T>(&self, name: &[u8], read: impl FnOnce(&CommandInfo) -> T) -> Option<T> {
        let found = self
            .commands
            .load()
            .get(name)
            .map(|info| read(info.as_ref().unwrap_or(&CommandInfo::UNDESCRIBED)));
        if found.is_none() {
            let mut wanted = self.wanted.lock();
            if wanted.len() < MAX_WANTED && !wanted.contains(name) {
                wanted.insert(name.into());
                self.on_wanted.notify_one();
            }
        }
        found
    }

    /// Waits until some names are wanted. They stay wanted until they are [learned](Self::learn).
    pub async fn next_wanted(&self) -> Vec<Vec<u8>> {
        loop {
            let names: Vec<_> = self.wanted.lock().iter().cloned().collect();
            if !names.is_empty() {
                return names;
            }
            self.on_wanted.notified().await;
        }
    }

    pub fn described(&self) -> Vec<Vec<u8>> {
        self.commands.load().iter().filter(|(_, info)| info.is_some()).map(|(name, _)| name.clone()).collect()
    }

    pub fn presumed(&self) -> Vec<Vec<u8>> {
        self.commands.load().iter().filter(|(_, info)| info.is_none()).map(|(name, _)| name.clone()).collect()
    }

    /// Only one task may call this. A description outlives a server that gives none, as in a rolling upgrade.
    pub fn learn(&self, answers: Vec<(Vec<u8>, Option<CommandInfo>)>) {
        let mut commands = BTreeMap::clone(&self.commands.load());
        if commands.values().filter(|info| info.is_none()).count() > MAX_PRESUMED {
            commands.retain(|_, info| info.is_some());
        }
        for (name, info) in answers {
            let entry = commands.entry(name).or_default();
            *entry = info.or(entry.take());
        }
        self.commands.store(commands.into());
        let commands = self.commands.load();
        self.wanted.lock().retain(|name| !commands.contains_key(name));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_flood_of_invented_names_is_bounded_and_spares_the_real_ones() {
        let table = LearnedCommands::default();
        table.learn(vec![(b"real".into(), Some(CommandInfo::UNDESCRIBED))]);
        for round in 0..40 {
            (0..100).for_each(|n| assert_eq!(table.read(format!("{round}-{n}").as_bytes(), |_| ()), None));
            let wanted = table.next_wanted().now_or_never().unwrap();
            assert_eq!(wanted.len(), MAX_WANTED);
            table.learn(wanted.into_iter().chain([b"real".into()]).map(|name| (name, None)).collect());
            assert!(table.presumed().len() <= MAX_PRESUMED + MAX_WANTED);
        }
        assert_eq!((table.described(), table.next_wanted().now_or_never()), (vec![b"real".into()], None));
    }
}
