//! Which commands may travel on a connection that other clients use too.

use super::command::CommandName;
use super::length::whole_header;

/// From here on a command or a reply gains nothing from sharing, and is better spliced.
pub(crate) const LARGE_PAYLOAD: usize = 16 << 10;
/// A client with more commands in flight makes batches of its own.
pub(crate) const MAX_SHARED_PIPELINE: usize = 256;
/// Of a header such as `$16383\r\n`.
const MAX_HEADER_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Like `Write`, it has one reply, never waits, and leaves nothing on its connection.
    Read,
    Write,
    /// Like `Alone`, but it writes nothing.
    Setting,
    /// It needs a connection of its own. What it leaves there, we can follow.
    Alone,
    /// Like `Alone`. Redis leaves line ends in a script's error, so its reply can pass for several.
    Script,
    /// It may leave anything.
    Unknown,
}

/// The whole, shareable commands at the front of some bytes.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct ShareableBatch {
    pub bytes: usize,
    pub commands: usize,
    /// Whatever follows cannot be shared, however it goes on.
    pub is_last: bool,
}

enum BatchEnd {
    Incomplete,
    NotShareable,
}

impl ShareableBatch {
    /// Stricter than any server, since a protocol error would close the connection for everyone.
    pub fn at_front_of(bytes: &[u8], most_commands: usize) -> Self {
        let mut batch = Self::default();
        while batch.bytes < bytes.len() {
            let window = &bytes[batch.bytes..bytes.len().min(batch.bytes + LARGE_PAYLOAD)];
            match command_length(window) {
                Ok(length) if batch.commands < most_commands => {
                    (batch.bytes, batch.commands) = (batch.bytes + length, batch.commands + 1);
                }
                Err(BatchEnd::Incomplete) if window.len() < LARGE_PAYLOAD => break,
                _ => return Self { is_last: true, ..batch },
            }
        }
        batch
    }
}

/// None, unless that command is small and has all arrived.
pub(crate) fn first_words(mut bytes: &[u8]) -> Vec<&[u8]> {
    let words =
        take_header(b'*', &mut bytes).and_then(|count| (0..count).map(|_| take_word(&mut bytes)).collect());
    words.unwrap_or_default()
}

#[inline]
fn command_length(bytes: &[u8]) -> Result<usize, BatchEnd> {
    let mut rest = bytes;
    let arguments = take_header(b'*', &mut rest)?.checked_sub(1).ok_or(BatchEnd::NotShareable)?;
    let word = take_word(&mut rest)?;
    let name = CommandName::of(word);
    if !matches!(kind(name.text()), Kind::Read | Kind::Write) {
        return Err(BatchEnd::NotShareable);
    }
    (0..arguments).try_for_each(|_| take_word(&mut rest).map(drop))?;
    Ok(bytes.len() - rest.len())
}

#[inline]
fn take_word<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], BatchEnd> {
    let length = take_header(b'$', bytes)?;
    match bytes.split_at_checked(length) {
        Some((word, [b'\r', b'\n', rest @ ..])) => {
            *bytes = rest;
            Ok(word)
        }
        None | Some((_, [] | [b'\r'])) => Err(BatchEnd::Incomplete),
        Some(_) => Err(BatchEnd::NotShareable),
    }
}

#[inline]
fn take_header(kind: u8, bytes: &mut &[u8]) -> Result<usize, BatchEnd> {
    let Some((number, rest)) = whole_header(kind, bytes) else { return Err(end_at_header(kind, bytes)) };
    *bytes = rest;
    if number < LARGE_PAYLOAD { Ok(number) } else { Err(BatchEnd::NotShareable) }
}

/// Incomplete only where Redis too would wait for more.
#[cold]
fn end_at_header(kind: u8, bytes: &[u8]) -> BatchEnd {
    let may_go_on = match bytes.strip_suffix(b"\r").unwrap_or(bytes) {
        [] => bytes.is_empty(),
        [first, digits @ ..] => *first == kind && digits.iter().all(u8::is_ascii_digit),
    };
    if may_go_on && bytes.len() < MAX_HEADER_BYTES { BatchEnd::Incomplete } else { BatchEnd::NotShareable }
}

/// Of a name in lower case.
#[rustfmt::skip]
#[inline(always)] pub(crate) fn kind(name: &[u8]) -> Kind {
    match name {
        b"get" | b"mget" | b"getrange" | b"substr" | b"strlen" | b"lcs" | b"getbit" | b"bitcount" | b"bitpos"
        | b"bitfield_ro" | b"exists" | b"type" | b"ttl" | b"pttl" | b"expiretime" | b"pexpiretime" | b"touch"
        | b"dump" | b"object" | b"keys" | b"scan" | b"randomkey" | b"dbsize" | b"sort_ro" | b"digest"
        | b"hget" | b"hmget" | b"hgetall" | b"hkeys" | b"hvals" | b"hlen" | b"hexists" | b"hstrlen" | b"hscan"
        | b"hrandfield" | b"httl" | b"hpttl" | b"hexpiretime" | b"hpexpiretime"
        | b"lindex" | b"llen" | b"lrange" | b"lpos"
        | b"scard" | b"sismember" | b"smismember" | b"smembers" | b"srandmember" | b"sscan" | b"sdiff"
        | b"sinter" | b"sintercard" | b"sunion"
        | b"zcard" | b"zcount" | b"zlexcount" | b"zscore" | b"zmscore" | b"zrank" | b"zrevrank" | b"zrange"
        | b"zrevrange" | b"zrangebyscore" | b"zrevrangebyscore" | b"zrangebylex" | b"zrevrangebylex"
        | b"zrandmember" | b"zscan" | b"zdiff" | b"zinter" | b"zintercard" | b"zunion"
        | b"geodist" | b"geohash" | b"geopos" | b"geosearch" | b"georadius_ro" | b"georadiusbymember_ro"
        | b"xlen" | b"xrange" | b"xrevrange" | b"xpending" | b"xinfo"
        | b"ping" | b"echo" | b"time" | b"info" | b"pubsub"
        => Kind::Read,

        b"set" | b"setnx" | b"setex" | b"psetex" | b"mset" | b"msetnx" | b"getset" | b"getdel" | b"getex"
        | b"append" | b"setrange" | b"incr" | b"incrby" | b"incrbyfloat" | b"decr" | b"decrby" | b"setbit"
        | b"bitop" | b"bitfield" | b"del" | b"unlink" | b"expire" | b"pexpire" | b"expireat" | b"pexpireat"
        | b"persist" | b"rename" | b"renamenx" | b"copy" | b"move" | b"restore" | b"sort"
        | b"hset" | b"hsetnx" | b"hmset" | b"hdel" | b"hincrby" | b"hincrbyfloat" | b"hexpire" | b"hpexpire"
        | b"hexpireat" | b"hpexpireat" | b"hpersist" | b"hgetdel" | b"hgetex" | b"hsetex"
        | b"lpush" | b"rpush" | b"lpushx" | b"rpushx" | b"lpop" | b"rpop" | b"lmpop" | b"lmove" | b"rpoplpush"
        | b"linsert" | b"lset" | b"lrem" | b"ltrim"
        | b"sadd" | b"srem" | b"spop" | b"smove" | b"sdiffstore" | b"sinterstore" | b"sunionstore"
        | b"zadd" | b"zincrby" | b"zrem" | b"zpopmin" | b"zpopmax" | b"zmpop" | b"zremrangebyrank"
        | b"zremrangebyscore" | b"zremrangebylex" | b"zrangestore" | b"zdiffstore" | b"zinterstore"
        | b"zunionstore" | b"pfadd" | b"pfcount" | b"pfmerge"
        | b"geoadd" | b"geosearchstore" | b"georadius" | b"georadiusbymember"
        | b"xadd" | b"xdel" | b"xtrim" | b"xack" | b"xclaim" | b"xautoclaim" | b"xgroup" | b"xsetid"
        | b"xackdel" | b"xdelex" | b"delex" | b"msetex"
        | b"publish" | b"spublish"
        => Kind::Write,

        b"auth" | b"hello" | b"select" | b"reset" | b"client" | b"readonly" | b"readwrite" | b"command"
        | b"config" | b"role" | b"acl" | b"memory" | b"slowlog" | b"latency" | b"cluster"
        => Kind::Setting,

        b"multi" | b"exec" | b"discard" | b"watch" | b"unwatch" | b"wait" | b"waitaof" | b"script" | b"function"
        | b"blpop" | b"brpop" | b"brpoplpush" | b"blmove" | b"blmpop" | b"bzpopmin" | b"bzpopmax" | b"bzmpop"
        | b"blmovem" | b"bzmove" | b"xread" | b"xreadgroup" | b"flushdb" | b"flushall" | b"subscribe" | b"psubscribe"
        | b"ssubscribe" | b"unsubscribe" | b"punsubscribe" | b"sunsubscribe"
        => Kind::Alone,

        b"eval" | b"evalsha" | b"fcall" | b"eval_ro" | b"evalsha_ro" | b"fcall_ro" => Kind::Script,

        _ => Kind::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use rolecall_sandbox::{Reply, Server, ServerOptions, text};

    use super::*;
    use crate::resp::words::encode;

    fn batch(bytes: &[u8]) -> (usize, usize, bool) {
        let ShareableBatch { bytes, commands, is_last } =
            ShareableBatch::at_front_of(bytes, MAX_SHARED_PIPELINE);
        (bytes, commands, is_last)
    }

    #[test]
    fn a_real_server_flags_no_shareable_command_as_unfit_and_no_read_as_a_write() {
        let server = Server::start(ServerOptions::default()).unwrap();
        let Reply::Array(commands) = server.client().unwrap().call(&["COMMAND"]).unwrap() else { panic!() };
        let mut shareable = 0;
        for command in commands {
            let Reply::Array(facts) = command else { panic!() };
            let (name, flags) = (text(&facts[0]), text(&facts[2]));
            let barred: &[&str] = match kind(name.as_bytes()) {
                Kind::Read => &["admin", "blocking", "no_auth", "write", "may_replicate"],
                Kind::Write => &["admin", "blocking", "no_auth"],
                _ => continue,
            };
            assert!(flags.split(' ').all(|flag| !barred.contains(&flag)), "{name}: {flags}");
            shareable += 1;
        }
        assert!(shareable > 140, "{shareable}");
    }

    #[test]
    fn a_command_counts_only_once_it_is_whole() {
        let (get, set) = (encode(&["GeT", "k"]), encode(&["SET", "", &"v".repeat(LARGE_PAYLOAD - 40)]));
        let both = [&get[..], &set].concat();
        for cut in get.len()..both.len() {
            assert_eq!(batch(&both[..cut]), (get.len(), 1, false), "{cut}");
        }
        assert_eq!(batch(&both), (both.len(), 2, false));
        assert_eq!(
            batch(&get.repeat(MAX_SHARED_PIPELINE + 1)),
            (get.len() * MAX_SHARED_PIPELINE, MAX_SHARED_PIPELINE, true)
        );
    }

    #[test]
    fn whatever_is_unusual_ends_the_batch_without_waiting_for_more() {
        let many = encode(&[&["MGET"][..], &["k"; LARGE_PAYLOAD / 7]].concat());
        let unfit: [&[u8]; 16] = [
            b"P",
            b"\r",
            b"*0\r\n",
            b"*-",
            b"*01\r\n",
            b"*1\n",
            b"*1\r\n:",
            b"*1\r\n$-",
            b"*1\r\n$4\r\nPINGx",
            b"*1\r\n$4\r\nPING\rx",
            b"*99999999",
            b"*3\r\n$5\r\nBLPOP\r\n",
            b"*1\r\n$21\r\ngeoradiusbymember_rox\r\n",
            b"*1\r\n$4\r\nget\0\r\n",
            b"*2\r\n$4\r\nECHO\r\n$16384\r\n",
            &many,
        ];
        let ping = encode(&["PING"]);
        for bytes in unfit {
            assert_eq!(batch(&[&ping, bytes].concat()), (ping.len(), 1, true), "{}", bytes.escape_ascii());
        }
    }
}
