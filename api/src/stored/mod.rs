//! What rolecall stores for an instance besides its resource. Every later release must be able to read it.
//!
//! Routing, recovery and the pods read only the [`membership`], the [`users`] and the [`master_record`], so an
//! invalid spec or a rejected object stops none of them. [`format`] has the version that covers all of it.

pub mod accounts;
pub mod boot_only;
pub mod external_master;
pub mod format;
pub mod master_record;
pub mod membership;
pub mod tls;
pub mod users;
