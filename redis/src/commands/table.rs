//! Lists the commands that this release knows.
//!
//! To add a command, put its name in the row that describes it, or give it a new row. A command without a row still
//! works: it counts as a write, is never shared, and the server is asked whether it blocks or leaves state.
//!
//! A new kind of connection state also needs a `CommandKind`, an arm in its `words_wanted`, and handling in the proxy's
//! `session`. Subcommands have rows in `of_subcommand`. The proxy's `resp::request` and `resp::batch` go by the name
//! first, so a command must not be shared if any of its subcommands blocks or leaves state.

use super::Blocking::{BlockOption, SecondsAt, SecondsFromEnd};
use super::CommandKind::*;
use super::SubscriptionKind::{Channels, Patterns, Shards};
use super::{CommandKind, CommandName, CommandSpec, ScanKind, Sharing, WhileBusy};

const READ: CommandSpec = CommandSpec {
    writes: false,
    sharing: Sharing::Shared,
    kind: Ordinary,
    runs_script: false,
    while_busy: WhileBusy::Held,
};
const WRITE: CommandSpec = CommandSpec { writes: true, ..READ };

impl CommandSpec {
    /// This is the row of a command that nobody has described.
    pub const UNDESCRIBED: Self = WRITE.pinned(Ordinary);

    /// Looks a command up. It is a `match` because that compiles to a few comparisons, with no hashing.
    #[rustfmt::skip]
    #[inline(always)]
    pub fn of(name: &CommandName) -> Self {
        match name.text() {
            // Strings and bitmaps
            b"get" | b"mget" | b"getrange" | b"substr" | b"strlen" | b"lcs" | b"digest" => READ,
            b"getbit" | b"bitcount" | b"bitpos" | b"bitfield_ro" => READ,
            b"set" | b"setnx" | b"setex" | b"psetex" | b"mset" | b"msetnx" | b"msetex" | b"append" | b"setrange" => WRITE,
            b"getset" | b"getdel" | b"getex" | b"incr" | b"incrby" | b"incrbyfloat" | b"decr" | b"decrby" => WRITE,
            b"setbit" | b"bitop" | b"bitfield" => WRITE,

            // Keys
            b"exists" | b"type" | b"ttl" | b"pttl" | b"expiretime" | b"pexpiretime" | b"touch" | b"dump" => READ,
            b"object" | b"keys" | b"randomkey" | b"dbsize" | b"sort_ro" => READ,
            b"del" | b"delex" | b"unlink" | b"expire" | b"pexpire" | b"expireat" | b"pexpireat" | b"persist" => WRITE,
            b"rename" | b"renamenx" | b"copy" | b"move" | b"restore" | b"sort" => WRITE,
            b"scan" => READ.shared(Scan(ScanKind::Keys)),
            b"flushdb" | b"flushall" => WRITE.dedicated(Ordinary),
            b"swapdb" | b"migrate" => WRITE.pinned(Ordinary),

            // Hashes
            b"hget" | b"hmget" | b"hgetall" | b"hkeys" | b"hvals" | b"hlen" | b"hexists" | b"hstrlen" => READ,
            b"hrandfield" | b"httl" | b"hpttl" | b"hexpiretime" | b"hpexpiretime" => READ,
            b"hset" | b"hsetnx" | b"hsetex" | b"hmset" | b"hdel" | b"hincrby" | b"hincrbyfloat" => WRITE,
            b"hexpire" | b"hpexpire" | b"hexpireat" | b"hpexpireat" | b"hpersist" | b"hgetdel" | b"hgetex" => WRITE,
            b"hscan" => READ.shared(Scan(ScanKind::Hash)),
            b"himport" => WRITE.pinned(HashImport),

            // Lists
            b"lindex" | b"llen" | b"lrange" | b"lpos" => READ,
            b"lpush" | b"rpush" | b"lpushx" | b"rpushx" | b"lpop" | b"rpop" | b"lmpop" | b"lmove" => WRITE,
            b"rpoplpush" | b"linsert" | b"lset" | b"lrem" | b"ltrim" => WRITE,
            b"blpop" | b"brpop" | b"brpoplpush" | b"blmove" => WRITE.dedicated(MayBlock(SecondsFromEnd(1))),
            b"blmpop" => WRITE.dedicated(MayBlock(SecondsAt(1))),
            b"blmovem" => WRITE.dedicated(MayBlock(SecondsAt(5))),

            // Sets
            b"scard" | b"sismember" | b"smismember" | b"smembers" | b"srandmember" => READ,
            b"sdiff" | b"sinter" | b"sintercard" | b"sunion" => READ,
            b"sadd" | b"srem" | b"spop" | b"smove" | b"sdiffstore" | b"sinterstore" | b"sunionstore" => WRITE,
            b"sscan" => READ.shared(Scan(ScanKind::Set)),

            // Sorted sets
            b"zcard" | b"zcount" | b"zlexcount" | b"zscore" | b"zmscore" | b"zrank" | b"zrevrank" | b"zrange" => READ,
            b"zrevrange" | b"zrangebyscore" | b"zrevrangebyscore" | b"zrangebylex" | b"zrevrangebylex" => READ,
            b"zrandmember" | b"zdiff" | b"zinter" | b"zintercard" | b"zunion" => READ,
            b"zadd" | b"zincrby" | b"zrem" | b"zpopmin" | b"zpopmax" | b"zmpop" => WRITE,
            b"zremrangebyrank" | b"zremrangebyscore" | b"zremrangebylex" => WRITE,
            b"zrangestore" | b"zdiffstore" | b"zinterstore" | b"zunionstore" => WRITE,
            b"zscan" => READ.shared(Scan(ScanKind::SortedSet)),
            b"bzpopmin" | b"bzpopmax" => WRITE.dedicated(MayBlock(SecondsFromEnd(1))),
            b"bzmpop" => WRITE.dedicated(MayBlock(SecondsAt(1))),
            b"bzmove" => WRITE.dedicated(MayBlock(SecondsAt(4))),

            // HyperLogLogs and geo indexes. PFCOUNT stores its result in the key, and GEORADIUS has a STORE option.
            b"pfadd" | b"pfcount" | b"pfmerge" => WRITE,
            b"geodist" | b"geohash" | b"geopos" | b"geosearch" | b"georadius_ro" | b"georadiusbymember_ro" => READ,
            b"geoadd" | b"geosearchstore" | b"georadius" | b"georadiusbymember" => WRITE,

            // Streams
            b"xlen" | b"xrange" | b"xrevrange" | b"xpending" | b"xinfo" => READ,
            b"xadd" | b"xdel" | b"xdelex" | b"xtrim" | b"xsetid" | b"xgroup" => WRITE,
            b"xack" | b"xackdel" | b"xclaim" | b"xautoclaim" => WRITE,
            b"xread" => READ.dedicated(MayBlock(BlockOption { from: 1 })),
            b"xreadgroup" => WRITE.dedicated(MayBlock(BlockOption { from: 1 })),

            // Pub/Sub. A published message is replicated.
            b"pubsub" => READ,
            b"publish" | b"spublish" => WRITE,
            b"subscribe" => READ.dedicated(Subscribe(Channels)),
            b"psubscribe" => READ.dedicated(Subscribe(Patterns)),
            b"ssubscribe" => READ.dedicated(Subscribe(Shards)),
            b"unsubscribe" => READ.dedicated(Unsubscribe(Channels)),
            b"punsubscribe" => READ.dedicated(Unsubscribe(Patterns)),
            b"sunsubscribe" => READ.dedicated(Unsubscribe(Shards)),

            // Transactions
            b"multi" => READ.dedicated(Multi),
            b"exec" => WRITE.dedicated(Exec),
            b"discard" => READ.dedicated(Discard),
            b"watch" => READ.dedicated(Watch),
            b"unwatch" => READ.dedicated(Unwatch),
            b"wait" => READ.dedicated(Wait),
            b"waitaof" => READ.dedicated(WaitAof),

            // Scripts and functions. Redis 6.2 replicates SCRIPT LOAD and SCRIPT FLUSH.
            b"eval" => WRITE.dedicated(Eval).script(),
            b"eval_ro" => READ.dedicated(Eval).script(),
            b"evalsha" | b"fcall" => WRITE.dedicated(Ordinary).script(),
            b"evalsha_ro" | b"fcall_ro" => READ.dedicated(Ordinary).script(),
            b"script" => WRITE.dedicated(Script),
            b"function" => WRITE.dedicated(Ordinary),

            // The connection
            b"ping" | b"echo" => READ,
            b"auth" => READ.dedicated(Auth).busy(WhileBusy::Allowed),
            b"hello" => READ.dedicated(Hello).busy(WhileBusy::Allowed),
            b"select" => READ.dedicated(Select),
            b"reset" => READ.dedicated(Reset),
            b"client" => READ.dedicated(Client),
            b"readonly" | b"readwrite" => READ.dedicated(ReadMode),
            b"quit" => READ.pinned(Quit).busy(WhileBusy::Allowed),

            // The server. CLUSTER writes only in cluster mode, which rolecall does not serve.
            b"time" | b"info" => READ,
            b"command" => READ.dedicated(Ordinary).busy(WhileBusy::Allowed),
            b"config" | b"role" | b"acl" | b"memory" | b"slowlog" | b"latency" | b"cluster" => READ.dedicated(Ordinary),
            b"save" | b"bgsave" | b"bgrewriteaof" | b"lastsave" | b"commandlog" => READ.pinned(Ordinary),
            b"shutdown" | b"replicaof" | b"slaveof" | b"failover" => READ.pinned(Ordinary),
            b"debug" | b"module" => WRITE.pinned(Ordinary),
            b"monitor" | b"replconf" => READ.pinned(BreaksPairing),
            b"sync" | b"psync" => READ.pinned(StartsReplication),

            // No server is asked about a name that was too long to hold, or about the one that the proxy makes up.
            b"" | b"rolecall-watch-lost" => Self::UNDESCRIBED,
            // This may be a script command under a new name.
            name if name.starts_with(b"eval") || name.starts_with(b"fcall") => WRITE.pinned(Unknown).script(),
            _ => WRITE.pinned(Unknown),
        }
    }

    /// Looks a command up with its first argument. Only the subcommands that differ from their command have a row.
    #[rustfmt::skip]
    pub fn of_subcommand(name: &CommandName, first_argument: &[u8]) -> Self {
        match (name.text(), CommandName::of(first_argument).text()) {
            (b"client", b"caching" | b"getname" | b"getredir" | b"help") => READ.dedicated(Ordinary),
            (b"client", b"kill" | b"trackinginfo" | b"unblock") => READ.dedicated(Ordinary),
            // These tell a client its id, or make it wait for its own command.
            (b"client", b"id" | b"info" | b"list" | b"pause") => READ.pinned(Ordinary),
            (b"client", b"reply") => READ.dedicated(BreaksPairing),
            (b"client", b"setinfo") => READ.dedicated(Client).busy(WhileBusy::Allowed),
            (b"client", b"unpause") => READ.dedicated(Ordinary).busy(WhileBusy::EndsStall),
            (b"script", b"debug") => READ.dedicated(BreaksPairing),
            (b"script" | b"function", b"kill") => READ.dedicated(Ordinary).busy(WhileBusy::EndsStall),
            (b"function", b"stats") => READ.dedicated(Ordinary).busy(WhileBusy::Allowed),
            (b"shutdown", b"nosave") => READ.pinned(Ordinary).busy(WhileBusy::EndsStall),
            (b"himport", b"set") => WRITE.pinned(Ordinary),
            _ => Self::of(name),
        }
    }

    const fn shared(self, kind: CommandKind) -> Self {
        Self { kind, ..self }
    }

    const fn dedicated(self, kind: CommandKind) -> Self {
        Self { sharing: Sharing::Dedicated, kind, ..self }
    }

    const fn pinned(self, kind: CommandKind) -> Self {
        Self { sharing: Sharing::Pinned, kind, ..self }
    }

    const fn script(self) -> Self {
        Self { runs_script: true, ..self }
    }

    const fn busy(self, while_busy: WhileBusy) -> Self {
        Self { while_busy, ..self }
    }
}

impl Default for CommandSpec {
    fn default() -> Self {
        Self::UNDESCRIBED
    }
}

#[cfg(test)]
mod tests {
    use rolecall_sandbox::{Server, ServerOptions};

    use super::super::info::{has_flag, only_reads};
    use super::*;
    use crate::reply::{items, text};

    fn spec(full_name: &str) -> CommandSpec {
        let (name, subcommand) = full_name.split_once('|').unwrap_or((full_name, ""));
        CommandSpec::of_subcommand(&CommandName::of(name.as_bytes()), subcommand.as_bytes())
    }

    #[test]
    fn a_real_server_agrees_on_what_writes_blocks_and_may_be_shared() {
        let server = Server::start(ServerOptions::default()).unwrap();
        let commands = server.client().unwrap().call(&["COMMAND"]).unwrap();
        let subcommands = items(&commands).iter().filter_map(|info| items(info).get(9)).flat_map(items);
        let mut shareable = 0;
        for info in items(&commands).iter().chain(subcommands) {
            let name = text(&items(info)[0]).unwrap();
            let (spec, has_any) = (spec(&name), |flags: &[&str]| flags.iter().any(|it| has_flag(info, it)));
            if has_any(&["write", "may_replicate"]) {
                assert!(spec.writes || name.starts_with("cluster|"), "{name} writes");
            }
            if spec.kind == Unknown {
                continue;
            }
            if has_any(&["readonly"]) {
                assert_eq!(spec.writes, !only_reads(info), "{name}");
            }
            let blocks = matches!(spec.kind, MayBlock(_));
            assert!(blocks == has_any(&["blocking"]) || matches!(spec.kind, Wait | WaitAof), "{name}");
            if spec.sharing == Sharing::Shared {
                assert!(!has_any(&["admin", "blocking", "no_auth"]), "{name}");
                shareable += usize::from(!name.contains('|'));
            }
        }
        assert!(shareable > 140, "{shareable}");
    }

    /// No flag of Redis 7 shows that these write.
    #[test]
    fn whatever_may_be_replicated_counts_as_a_write() {
        for name in
            "eval evalsha fcall exec pfcount publish spublish script|load debug new.command".split(' ')
        {
            assert!(spec(name).writes, "{name}");
        }
        assert!(spec(&"x".repeat(30)).writes);
    }
}
