//! The `RedisFailover` resource. The CRD is generated from these types, comments included.

mod crd;
mod spec;
mod status;
pub(crate) mod strict;

pub use crd::crd_yaml;
pub(crate) use crd::{LONGEST_NAME, schema};
pub use spec::*;
pub use status::*;
