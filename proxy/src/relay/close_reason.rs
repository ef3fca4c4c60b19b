//! This module lists the reasons for which a client's connection closes, with their metric labels and error replies.

use strum::{IntoStaticStr, VariantArray};

/// Each name, in snake case, is a value of a metric's label.
#[derive(Clone, Copy, Debug, IntoStaticStr, PartialEq, Eq, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum CloseReason {
    ClientClosed,
    BackendClosed,
    /// The client's server stopped being the master, or a usable replica.
    Deposed,
    GaveUp,
    /// The client timed out on a held command and sent it again, so that both copies would have run.
    Retried,
    HoldTimeout,
    HoldOverflow,
    MaxClients,
    Shutdown,
    /// The new master refused the client's login or settings.
    MoveRefused,
    /// The client sent WAIT about writes that it had made on another server.
    #[strum(serialize = "cannot_vouch")]
    WaitUnconfirmed,
    /// The client's write has run, but the replicas were not seen to have it.
    WriteUnconfirmed,
    /// Durability is `Required`, and the client's write has waited for a replica until the hold timeout.
    NoReplica,
    /// The client left so much unread that other clients' replies had to wait.
    TooSlow,
    /// The client needed a dedicated connection again, and there Redis refused its login or settings.
    LoginRefused,
    /// The client spoke plain Redis to a port with TLS.
    NotTls,
    HandshakeFailed,
    HandshakeTimeout,
    LoginTimeout,
    /// The client began a large command without having logged in.
    LoginOverflow,
    /// The client is remote, and Redis on this machine refuses such clients or could not have told that it is one.
    Denied,
}

impl CloseReason {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Gives the reply to a command that was never sent.
    ///
    /// The code is `LOADING` because redis-py takes that for a connection error. It takes `MASTERDOWN` for a mistake in
    /// the command, on which RQ's and Celery's workers exit.
    pub fn final_error_reply(self) -> &'static [u8] {
        match self {
            Self::HoldTimeout => b"-LOADING no master within the hold timeout; the command was not sent\r\n",
            Self::NoReplica => b"-LOADING no replica in sync within the hold timeout; the command was not sent\r\n",
            Self::HoldOverflow => b"-LOADING no master, and too much data to hold; the command was not sent\r\n",
            Self::GaveUp => b"-LOADING no master, and the client stopped sending; the command was not sent\r\n",
            Self::Retried => b"-LOADING no master, and the client sent a held command again; neither copy was sent\r\n",
            Self::Deposed | Self::BackendClosed => b"-LOADING the master is gone; the command was not sent\r\n",
            Self::MoveRefused => {
                b"-LOADING the new master refused this connection's login or settings; the command was not sent\r\n"
            }
            Self::LoginRefused => {
                b"-LOADING Redis now refuses this connection's login or settings; the command was not sent\r\n"
            }
            // This is Redis's own message, which client libraries recognise.
            Self::MaxClients => b"-ERR max number of clients reached\r\n",
            Self::NotTls => b"-ERR this port takes only TLS; turn it on in the client, as with rediss:// or --tls\r\n",
            Self::LoginTimeout => b"-NOAUTH this connection did not log in within the login timeout\r\n",
            Self::LoginOverflow => b"-NOAUTH log in before sending a command of this size\r\n",
            Self::Denied => {
                b"-DENIED Redis is in protected mode, or would take this remote client for local; see the proxy's --treat-clients-as-local\r\n"
            }
            // A close is the only answer after which every library that retries at all sends the command again.
            Self::Shutdown => b"",
            // Any error would suggest that the write did not run.
            Self::WriteUnconfirmed => b"",
            Self::ClientClosed | Self::WaitUnconfirmed | Self::TooSlow | Self::HandshakeFailed | Self::HandshakeTimeout => b"",
        }
    }
}
