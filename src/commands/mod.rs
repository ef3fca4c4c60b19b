//! One module for each command, with that command's own flags. `rolecall proxy` is `daemon::standalone`.

pub mod adopt;
pub mod attach;
pub mod convert;
pub mod demo;
pub mod mark_not_served;
pub mod pause_restart;
pub mod pod;
pub mod port_forward;
pub mod render;
pub mod replace;
pub mod run;
pub mod status;
pub mod switchover;
