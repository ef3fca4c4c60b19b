//! The `RedisFailover` resource. The CRD is generated from these types, comments included.

mod crd;
mod reasons;
mod spec;
mod status;
pub mod strict;

pub use crd::{MAX_NAME_LENGTH, crd_yaml, schema};
pub use reasons::{ConditionType, Reason};
pub use spec::*;
pub use status::*;
