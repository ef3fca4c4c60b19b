//! Answers for servers that do not exist, with what the servers of one real instance said.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use redis_protocol::resp2::decode::decode;
use rolecall_lab::Instance;
use rolecall_sandbox::{Client, Reply, text};

/// The prefixes of the servers' Services.
pub const MEMBERS: [&str; 6] = ["rfr0", "rfr1", "rfr2", "rfs0", "rfs1", "rfs2"];
/// Any other command is answered with OK.
const QUESTIONS: [&str; 8] = [
    "INFO",
    "CONFIG GET",
    "ACL GETUSER",
    "CLIENT LIST",
    "SENTINEL M",
    "SENTINEL GET",
    "SENTINEL REPLICAS",
    "SENTINEL SENTINELS",
];

pub struct Mirror {
    model: Vec<(SocketAddr, Mutex<Client>)>,
    answers: Mutex<HashMap<(usize, Vec<String>), Reply>>,
    images: Mutex<HashMap<IpAddr, Arc<Image>>>,
}

/// One instance's stand-ins.
pub struct Image {
    addresses: Vec<IpAddr>,
    pub hangs: AtomicBool,
    /// The replies are cached by member and request, because probes repeat themselves and there are thousands of
    /// them.
    replies: Mutex<[HashMap<Vec<u8>, Vec<u8>>; MEMBERS.len()]>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Mirror {
    /// It lasts as long as the process.
    pub fn start(model: &Instance<'_>) -> Result<Arc<Self>> {
        let connect = |member: &&str| {
            let user = if member.starts_with("rfr") { "rolecall-admin" } else { "rolecall-sentinel-admin" };
            let (address, secret) = (model.address(member)?, format!("rfi-{}", model.name));
            let mut client = Client::connect(address)?;
            client.run(&["AUTH", user, &model.namespace.secret(&secret, user)?])?;
            Ok((address, Mutex::new(client)))
        };
        let model = MEMBERS.iter().map(connect).collect::<Result<_>>()?;
        let mirror = Arc::new(Self { model, answers: Mutex::default(), images: Mutex::default() });
        for port in [6379, 26379] {
            let (listener, mirror) = (TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?, mirror.clone());
            thread::spawn(move || {
                for (stream, mirror) in listener.incoming().flatten().zip(std::iter::repeat(mirror)) {
                    _ = thread::Builder::new().stack_size(256 << 10).spawn(move || mirror.serve(stream));
                }
            });
        }
        Ok(mirror)
    }

    /// Takes the addresses in the order of [`MEMBERS`].
    pub fn add(&self, addresses: Vec<IpAddr>) -> Arc<Image> {
        let image = Arc::new(Image { addresses, hangs: false.into(), replies: Mutex::default() });
        lock(&self.images).extend(image.addresses.iter().map(|address| (*address, image.clone())));
        image
    }

    fn serve(&self, mut stream: TcpStream) -> Result<()> {
        let address = stream.local_addr()?.ip();
        let image = lock(&self.images).get(&address).cloned().context("no such server yet")?;
        let member = image.addresses.iter().position(|it| *it == address).context("no such member")?;
        let (mut request, mut last, mut chunk) = (Vec::new(), (Vec::new(), Vec::new()), [0; 4096]);
        stream.set_nodelay(true)?;
        while let count @ 1.. = stream.read(&mut chunk)? {
            if image.hangs.load(Ordering::Relaxed) {
                continue;
            }
            request.extend_from_slice(&chunk[..count]);
            if request != last.0 {
                let Some(replies) = self.replies(&image, member, &request)? else { continue };
                last = (request.clone(), replies);
            }
            request.clear();
            stream.write_all(&last.1)?;
        }
        Ok(())
    }

    /// Returns `None` if the request is incomplete.
    fn replies(&self, image: &Image, member: usize, request: &[u8]) -> Result<Option<Vec<u8>>> {
        if let Some(replies) = lock(&image.replies)[member].get(request) {
            return Ok(Some(replies.clone()));
        }
        let (Some(commands), mut replies) = (whole_commands(request)?, Vec::new()) else { return Ok(None) };
        for words in commands {
            self.encode(&self.answer(member, words)?, image, &mut replies);
        }
        lock(&image.replies)[member].insert(request.into(), replies.clone());
        Ok(Some(replies))
    }

    fn answer(&self, member: usize, words: Vec<String>) -> Result<Reply> {
        let (line, question) = (words.join(" "), (member, words));
        if line.starts_with("SENTINEL MONITOR") || !QUESTIONS.iter().any(|it| line.starts_with(it)) {
            return Ok(Reply::SimpleString("OK".into()));
        }
        let mut answers = lock(&self.answers);
        if !answers.contains_key(&question) {
            answers.insert(question.clone(), lock(&self.model[member].1).call(&question.1)?);
        }
        Ok(answers[&question].clone())
    }

    fn encode(&self, reply: &Reply, image: &Image, bytes: &mut Vec<u8>) {
        match reply {
            Reply::Array(items) => {
                bytes.extend(format!("*{}\r\n", items.len()).bytes());
                items.iter().for_each(|item| self.encode(item, image, bytes));
            }
            Reply::Null => bytes.extend(b"$-1\r\n"),
            Reply::Error(error) => bytes.extend(format!("-{error}\r\n").bytes()),
            Reply::Integer(number) => bytes.extend(format!(":{number}\r\n").bytes()),
            Reply::SimpleString(_) => bytes.extend(format!("+{}\r\n", text(reply)).bytes()),
            Reply::BulkString(_) => {
                let lines: Vec<_> = text(reply).split("\r\n").map(|line| self.rewrite(line, image)).collect();
                let text = lines.join("\r\n");
                bytes.extend(format!("${}\r\n{text}\r\n", text.len()).bytes());
            }
        }
    }

    /// Puts in the image's own addresses, and one offset for all, since the model's were read at different times.
    fn rewrite(&self, line: &str, image: &Image) -> String {
        match line.split_once(':') {
            Some((name @ ("master_repl_offset" | "slave_repl_offset"), _)) => format!("{name}:1000000"),
            _ if !line.contains('.') => line.into(),
            _ => {
                let swap = |piece: &str| {
                    let word = piece.trim_end_matches([':', ',', '=']);
                    let member = word
                        .parse()
                        .ok()
                        .and_then(|ip: IpAddr| self.model.iter().position(|it| it.0.ip() == ip));
                    member.map_or(piece.into(), |it| piece.replace(word, &image.addresses[it].to_string()))
                };
                line.split_inclusive([':', ',', '=']).map(swap).collect()
            }
        }
    }
}

/// Returns `None` if the last command is incomplete.
fn whole_commands(mut bytes: &[u8]) -> Result<Option<Vec<Vec<String>>>> {
    let mut commands = Vec::new();
    while !bytes.is_empty() {
        let Some((Reply::Array(words), length)) = decode(bytes)? else { return Ok(None) };
        commands.push(words.iter().map(text).collect());
        bytes = &bytes[length..];
    }
    Ok(Some(commands))
}
