//! Buffered packet I/O on one socket, with byte counts.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::codec::{self, ClientPacket, DecodeError, Decoder, ServerPacket};
use crate::registry::ByteCounters;

/// Most connections are idle, so their buffers start small.
const MIN_READ_BYTES: usize = 1 << 10;

pub struct PacketStream {
    decoder: Decoder,
    reader: Reader,
    writer: Writer,
}

/// The operation that [`PacketStream::transfer`] completed.
#[derive(PartialEq, Eq)]
pub enum Progress {
    Read,
    Flushed,
}

impl PacketStream {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        let counters = Arc::<ByteCounters>::default();
        Self {
            decoder: Decoder::default(),
            reader: Reader {
                stream: Box::new(reader),
                buffer: BytesMut::new(),
                counters: counters.clone(),
            },
            writer: Writer {
                stream: Box::new(writer),
                buffer: BytesMut::new(),
                counters,
                is_flushed: true,
            },
        }
    }

    /// Adds the bytes read so far to `counters`, and counts all later bytes there.
    pub fn attach_counters(&mut self, counters: &Arc<ByteCounters>) {
        counters.read.fetch_add(self.reader.counters.read.load(Relaxed), Relaxed);
        self.reader.counters = counters.clone();
        self.writer.counters = counters.clone();
    }

    /// Decodes the next packet, if it has been read completely.
    pub fn decode_packet(&mut self, max_bytes: usize) -> Result<Option<ClientPacket>, DecodeError> {
        self.decoder.decode(&mut self.reader.buffer, max_bytes)
    }

    /// Adds `packet` to the write buffer.
    pub fn queue_packet(&mut self, packet: &ServerPacket) {
        self.try_queue_packet(packet, usize::MAX);
    }

    /// Adds `packet` to the write buffer, or returns `false` if it would exceed `max_bytes`,
    /// including its fixed header.
    pub fn try_queue_packet(&mut self, packet: &ServerPacket, max_bytes: usize) -> bool {
        let Writer { buffer, is_flushed, .. } = &mut self.writer;
        let start = buffer.len();
        codec::encode(packet, self.decoder.version(), buffer);
        let is_within_limit = buffer.len() - start <= max_bytes;
        if !is_within_limit {
            buffer.truncate(start);
        }
        *is_flushed = false;
        is_within_limit
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.writer.buffer.len()
    }

    pub fn is_flushed(&self) -> bool {
        self.writer.is_flushed
    }

    /// Waits until the write buffer is flushed or, if `may_read`, more bytes are read. Cancel-safe.
    pub async fn transfer(&mut self, may_read: bool) -> io::Result<Progress> {
        let Self { reader, writer, .. } = self;
        tokio::select! {
            result = writer.flush(), if !writer.is_flushed => result.map(|()| Progress::Flushed),
            result = reader.read(), if may_read => result.map(|()| Progress::Read),
            else => std::future::pending().await,
        }
    }

    /// Flushes the write buffer and shuts down the stream.
    pub async fn close(&mut self) -> io::Result<()> {
        self.writer.flush().await?;
        self.writer.stream.shutdown().await
    }
}

struct Reader {
    stream: Box<dyn AsyncRead + Send + Unpin>,
    buffer: BytesMut,
    counters: Arc<ByteCounters>,
}

impl Reader {
    async fn read(&mut self) -> io::Result<()> {
        self.buffer.reserve(MIN_READ_BYTES);
        let byte_count = self.stream.read_buf(&mut self.buffer).await?;
        self.counters.read.fetch_add(byte_count as u64, Relaxed);
        if byte_count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

struct Writer {
    stream: Box<dyn AsyncWrite + Send + Unpin>,
    buffer: BytesMut,
    counters: Arc<ByteCounters>,
    /// TLS has its own buffer, so an empty `buffer` does not imply this.
    is_flushed: bool,
}

impl Writer {
    async fn flush(&mut self) -> io::Result<()> {
        while !self.buffer.is_empty() {
            match self.stream.write_buf(&mut self.buffer).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                byte_count => self.counters.written.fetch_add(byte_count as u64, Relaxed),
            };
        }
        self.buffer = BytesMut::new();
        self.stream.flush().await?;
        self.is_flushed = true;
        Ok(())
    }
}
