//! Restarts a proxy in place, as `systemctl reload` does.

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::{Proxy, until};

/// The new processes are no children of the test, so this ends them by the first one's process group.
pub struct Restarts<'a>(&'a Proxy);

impl<'a> Restarts<'a> {
    pub fn of(proxy: &'a Proxy) -> Self {
        Self(proxy)
    }

    /// Returns the process that serves now.
    pub fn pid(&self) -> Pid {
        let log = self.0.process.log();
        let newest = log.lines().rev().find_map(|line| line.split_once("the new process serves pid="));
        Pid::from_raw(newest.map_or(self.0.process.id() as i32, |(_, pid)| pid.parse().unwrap())).unwrap()
    }

    pub fn request(&self) {
        kill_process(self.pid(), Signal::USR2).unwrap();
    }

    /// Returns once a new process serves, while the old one may still be draining.
    #[track_caller]
    pub fn restart(&self) {
        let old = self.pid();
        self.request();
        until("a new process to serve", || self.pid() != old);
    }

    #[track_caller]
    pub fn wait_for_exits(&self, count: usize) {
        until("the old process to exit", || {
            self.0.process.log().matches("stopped clients_cut_off").count() == count
        });
    }
}

impl Drop for Restarts<'_> {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_raw(self.0.process.id() as i32).unwrap(), Signal::KILL);
    }
}
