//! What the commands do with a cluster, through the API server and with the user's own rights.

pub mod forward;
pub mod inspect;
pub mod not_served;
pub mod requests;
