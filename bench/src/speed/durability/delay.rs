//! A TCP relay that delays each direction, which stands for the network between two nodes. It needs no rights, and no
//! kernel module.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

const MAX_CHUNKS_IN_FLIGHT: usize = 1024;

/// Returns an address that leads to `server`, until the process ends.
pub fn in_front_of(server: SocketAddr, delay: Duration) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((server.ip(), 0))?;
    let address = listener.local_addr()?;
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (near, far) = (listener.accept()?.0, TcpStream::connect(server)?);
            carry(near.try_clone()?, far.try_clone()?, delay)?;
            carry(far, near, delay)?;
        }
    });
    Ok(address)
}

/// One thread reads while another sleeps, so a chunk does not wait for the delay of the one before it.
fn carry(mut source: TcpStream, mut sink: TcpStream, delay: Duration) -> io::Result<()> {
    sink.set_nodelay(true)?;
    let (sender, in_flight) = sync_channel::<(Instant, Vec<u8>)>(MAX_CHUNKS_IN_FLIGHT);
    thread::spawn(move || {
        let mut chunk = [0; 16 << 10];
        while let Ok(count @ 1..) = source.read(&mut chunk)
            && sender.send((Instant::now() + delay, chunk[..count].into())).is_ok()
        {}
    });
    thread::spawn(move || {
        // Either side may close at any time, and the other then learns of it.
        let _ = in_flight.into_iter().try_for_each(|(due, chunk)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            sink.write_all(&chunk)
        });
        sink.shutdown(Shutdown::Both)
    });
    Ok(())
}
