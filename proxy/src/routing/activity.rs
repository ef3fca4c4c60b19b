//! The relay reports here how much it is used, so that the probes of an idle instance can slow down.

#[derive(Clone, Copy, Default)]
pub struct RelayActivity {
    /// This number changes with every new client and every byte.
    pub traffic: u64,
    pub has_clients: bool,
    /// This counts the relays in the process, including this one.
    pub relays: u32,
}
