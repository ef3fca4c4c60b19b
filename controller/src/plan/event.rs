//! A Kubernetes event on the resource, as plain data.

#[derive(Debug, PartialEq, Eq)]
pub struct Notice {
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}
