//! The Kubernetes events that the controller records on a resource, as plain data.

use rolecall_api::resource::Reason;

#[derive(Debug, PartialEq, Eq)]
pub struct InstanceEvent {
    pub is_warning: bool,
    pub reason: EventReason,
    pub message: String,
}

/// A variant's name is the text of the event's `reason` field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum EventReason {
    /// The event repeats the reason of a condition.
    #[strum(transparent)]
    Condition(Reason),
    EvictedForRoom,
    MadeRoom,
    MasterChanged,
    Migrated,
    PasswordChanged,
    Promoted,
    PromoteRefused,
    Replaced,
    ReplaceRefused,
    ResizeAbandoned,
    Resized,
    ResizeStarted,
    Restarting,
    Spreading,
    SwitchoverInterrupted,
    SwitchoverRefused,
    SwitchoverSucceeded,
    WritesMayBeLost,
}

impl EventReason {
    pub fn normal(self, message: String) -> InstanceEvent {
        InstanceEvent { is_warning: false, reason: self, message }
    }

    pub fn warning(self, message: String) -> InstanceEvent {
        InstanceEvent { is_warning: true, reason: self, message }
    }
}
