//! Counts and limits the bytes that a session's connections transfer on a network link.
//!
//! The counts come from the kernel, so they include TCP acknowledgements and retransmissions.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::net::TcpSocket;
use tokio::sync::watch;

/// The headers of a segment: Ethernet, TCP with timestamps, and IPv4 or IPv6.
const IPV4_HEADER_BYTES: u64 = 14 + 32 + 20;
const IPV6_HEADER_BYTES: u64 = 14 + 32 + 40;
/// The segments that close a connection, which are sent after its counters were last read.
const CLOSING_SEGMENTS: u64 = 3;
/// The approximate size of the A and AAAA queries of a DNS lookup, with their responses.
const DNS_LOOKUP_BYTES: u64 = 400;
/// The remaining budget that is required to start the handshakes of a new connection.
const MIN_CONNECT_BYTES: u64 = 4_000;

/// The bytes that a session has used in both directions, and the limit at which it disconnects.
#[derive(Clone, Debug)]
pub struct Meter {
    used: Arc<AtomicU64>,
    limit: watch::Sender<u64>,
}

impl Meter {
    /// Returns a meter whose limit is zero. Fails if the kernel does not count TCP segments.
    pub fn new() -> io::Result<Self> {
        read_socket_totals(&TcpSocket::new_v4()?.as_fd().try_clone_to_owned()?)?;
        Ok(Meter { used: Arc::default(), limit: watch::Sender::new(0) })
    }

    /// Returns the number of bytes used since the meter was created.
    pub fn used_bytes(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// Sets the value of [`used_bytes`](Self::used_bytes) above which the session disconnects.
    pub fn set_limit(&self, limit: u64) {
        self.limit.send_replace(limit);
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.used_bytes() > *self.limit.borrow()
    }

    pub(super) async fn wait_for_budget(&self) {
        _ = self
            .limit
            .subscribe()
            .wait_for(|&limit| self.used_bytes() + MIN_CONNECT_BYTES <= limit)
            .await;
    }

    pub(super) fn count_dns_lookup(&self) {
        self.used.fetch_add(DNS_LOOKUP_BYTES, Relaxed);
    }

    pub(super) fn attach_socket(
        &self,
        socket: &TcpSocket,
        peer: SocketAddr,
    ) -> io::Result<SocketCounter> {
        let header_bytes = if peer.is_ipv4() { IPV4_HEADER_BYTES } else { IPV6_HEADER_BYTES };
        Ok(SocketCounter {
            socket: socket.as_fd().try_clone_to_owned()?,
            header_bytes,
            counted_bytes: 0,
            meter: self.clone(),
        })
    }
}

/// Adds the kernel's counters for one socket to a meter.
pub struct SocketCounter {
    socket: OwnedFd,
    header_bytes: u64,
    counted_bytes: u64,
    meter: Meter,
}

impl SocketCounter {
    pub fn update_meter(&mut self) {
        let Ok(SocketTotals { bytes, segments }) = read_socket_totals(&self.socket) else { return };
        let new_bytes = (bytes + segments * self.header_bytes).saturating_sub(self.counted_bytes);
        self.counted_bytes += new_bytes;
        self.meter.used.fetch_add(new_bytes, Relaxed);
    }
}

impl Drop for SocketCounter {
    fn drop(&mut self) {
        self.update_meter();
        if self.counted_bytes > CLOSING_SEGMENTS * self.header_bytes {
            self.meter.used.fetch_add(CLOSING_SEGMENTS * self.header_bytes, Relaxed);
        }
    }
}

/// A prefix of Linux's `struct tcp_info`. Some libc versions declare only a shorter one.
#[derive(Default)]
#[repr(C)]
struct TcpInfo {
    _unused_before: [u64; 15],
    bytes_acked: u64,
    bytes_received: u64,
    segs_out: u32,
    segs_in: u32,
    _unused_after: [u64; 7],
    /// Includes retransmissions. Zero before Linux 4.19.
    bytes_sent: u64,
}

/// What a socket has transferred, in both directions.
struct SocketTotals {
    bytes: u64,
    segments: u64,
}

#[expect(unsafe_code, reason = "neither std nor rustix wraps TCP_INFO")]
fn read_socket_totals(socket: &OwnedFd) -> io::Result<SocketTotals> {
    const TCP_INFO: i32 = 11;
    let (mut info, mut length) = (TcpInfo::default(), size_of::<TcpInfo>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes to `info`, and any bytes are valid there.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            TCP_INFO,
            (&raw mut info).cast(),
            &mut length,
        )
    };
    if status != 0 || (length as usize) < std::mem::offset_of!(TcpInfo, _unused_after) {
        return Err(io::Error::other("counting a link's bytes requires Linux 4.2 or later"));
    }
    let bytes = info.bytes_sent.max(info.bytes_acked) + info.bytes_received;
    Ok(SocketTotals { bytes, segments: u64::from(info.segs_out) + u64::from(info.segs_in) })
}
