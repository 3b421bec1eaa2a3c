//! One connection to a listener: a handshake, then a request and its reply.
//!
//! ```text
//! each end:  GREETING, a nonce         the key is derived from the secret and both nonces
//! caller:    an empty frame            proves the secret before the listener sends anything keyed
//! listener:  an empty frame, or zeros
//! a frame:   sealed length, sealed bytes
//! ```
//!
//! Frames are encrypted, since metadata holds the keys to memory. With no secret, both ends must be
//! on loopback and belong to one user.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{ChaCha20Poly1305, KeyInit, Nonce};
use socket2::Socket;
use tensorweir_transfer::random;

use crate::metadata::METADATA;

/// How long the other end may be silent.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

const GREETING: &[u8; 8] = b"TWNXLSN1";
const TAG_BYTES: usize = 16;
const HEADER_BYTES: usize = size_of::<u32>() + TAG_BYTES;
const MAX_FRAME_BYTES: usize = METADATA.most_bytes + 4096;

pub(super) struct Session<'a> {
    socket: &'a Socket,
    cipher: ChaCha20Poly1305,
    /// The ends take turns, so one count gives everything that either seals its own nonce.
    sealed: u64,
}

fn denied(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, cause)
}

impl<'a> Session<'a> {
    pub(super) fn start(
        mut socket: &'a Socket,
        secret: &[u8],
        is_caller: bool,
    ) -> io::Result<Self> {
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_tcp_nodelay(true)?;
        let (own, mut greeting, mut theirs) = (random::<32>(), [0; GREETING.len()], [0; 32]);
        socket.write_all(&[&GREETING[..], &own].concat())?;
        socket.read_exact(&mut greeting)?;
        if greeting != *GREETING {
            return Err(denied("the other end is not an agent of this version of Tensorweir"));
        }
        socket.read_exact(&mut theirs)?;
        if secret.is_empty() && !is_same_user(socket)? {
            return Err(denied("the other end is another user's, which needs TENSORWEIR_SECRET"));
        }
        let [first, second] = if is_caller { [own, theirs] } else { [theirs, own] };
        let key =
            blake3::derive_key("tensorweir nixl listener 1", &[&first, &second, secret].concat());
        let mut session = Self { socket, cipher: ChaCha20Poly1305::new(&key.into()), sealed: 0 };
        if is_caller {
            session.send_length(0)?;
            session.receive_length()?;
        } else {
            session.receive_length().inspect_err(|_| _ = socket.write_all(&[0; HEADER_BYTES]))?;
            session.send_length(0)?;
        }
        Ok(session)
    }

    fn next_nonce(&mut self) -> Nonce {
        self.sealed += 1;
        *Nonce::from_slice(&u128::from(self.sealed).to_le_bytes()[..size_of::<Nonce>()])
    }

    fn seal(&mut self, bytes: &[u8]) -> io::Result<()> {
        let nonce = self.next_nonce();
        self.socket.write_all(&self.cipher.encrypt(&nonce, bytes).expect("frames are short enough"))
    }

    fn open(&mut self, len_bytes: usize) -> io::Result<Vec<u8>> {
        let (nonce, mut sealed) = (self.next_nonce(), vec![0; len_bytes + TAG_BYTES]);
        self.socket.read_exact(&mut sealed)?;
        let opened = self.cipher.decrypt(&nonce, &sealed[..]);
        opened.map_err(|_| denied("the two ends do not have the same TENSORWEIR_SECRET"))
    }

    fn send_length(&mut self, len_bytes: usize) -> io::Result<()> {
        self.seal(&u32::try_from(len_bytes).unwrap_or(u32::MAX).to_le_bytes())
    }

    fn receive_length(&mut self) -> io::Result<usize> {
        let bytes = self.open(size_of::<u32>())?.try_into().expect("that many were read");
        let len_bytes = Some(u32::from_le_bytes(bytes) as usize);
        len_bytes.filter(|&len| len <= MAX_FRAME_BYTES).ok_or_else(|| denied("a frame is too long"))
    }

    pub(super) fn send(&mut self, message: &impl serde::Serialize) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).expect("plain data always encodes");
        self.send_length(bytes.len())?;
        self.seal(&bytes)
    }

    pub(super) fn receive<T: serde::de::DeserializeOwned>(&mut self) -> io::Result<T> {
        let len_bytes = self.receive_length()?;
        postcard::from_bytes(&self.open(len_bytes)?).map_err(|_| denied("a frame is damaged"))
    }
}

/// Whether the other end of a connection on IPv4's loopback is a socket of this user's. One that has
/// just been closed is nobody's, which is an error and no refusal.
fn is_same_user(socket: &Socket) -> io::Result<bool> {
    let listed = |address: socket2::SockAddr| match address.as_socket() {
        Some(SocketAddr::V4(it)) => {
            format!("{:08X}:{:04X}", u32::from_ne_bytes(it.ip().octets()), it.port())
        }
        _ => String::new(),
    };
    let ends = [listed(socket.peer_addr()?), listed(socket.local_addr()?)];
    let user = rustix::process::geteuid().as_raw().to_string();
    let verdict = std::fs::read_to_string("/proc/thread-self/net/tcp")?.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        // A socket that no process holds has no inode, and is listed as root's.
        (fields.len() > 9 && fields[1..3] == ends && fields[9] != "0").then(|| fields[7] == user)
    });
    verdict.ok_or_else(|| io::Error::other("the other end has left, or is not on this host"))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_listener_that_cut_its_caller_off_is_not_taken_for_another_user() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let caller = Socket::from(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let (mut served, _) = listener.accept().unwrap();
        served.write_all(&[&GREETING[..], &[0; 32]].concat()).unwrap();
        assert!(is_same_user(&caller).unwrap());
        drop(served);
        assert!(is_same_user(&caller).is_err());
        let failure = Session::start(&caller, b"", true).err().unwrap();
        assert_ne!(failure.kind(), io::ErrorKind::PermissionDenied);
    }
}
