//! A client's socket, with a bounded buffer each way.

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use pgwire::messages::Message;
use pgwire::tokio::server::{MaybeTls, negotiate_tls};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::complaint::Step;
use super::requests::malformed;
use crate::server::Gate;

/// How much is read ahead, and how much gathers before it is written.
const BUFFER_BYTES: usize = 64 << 10;

pub struct Wire {
    socket: MaybeTls,
    input: BytesMut,
    output: BytesMut,
    /// How long the client may stall within a message, or take nothing.
    patience: Duration,
}

impl Wire {
    pub async fn negotiate(socket: TcpStream, gate: &Gate) -> io::Result<Self> {
        let parts = negotiate_tls::<()>(socket, gate.tls()).await?.ok_or(ErrorKind::Unsupported)?.into_parts();
        Ok(Self { socket: parts.io, input: parts.read_buf, output: parts.write_buf, patience: gate.client_timeout() })
    }

    pub fn is_encrypted(&self) -> bool {
        matches!(self.socket, MaybeTls::Tls(_))
    }

    async fn read_more(&mut self) -> io::Result<()> {
        self.input.reserve(BUFFER_BYTES / 8);
        if self.socket.read_buf(&mut self.input).await? == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    /// The kind of the next message, if that has begun to arrive.
    pub fn next_kind(&self) -> Option<u8> {
        self.input.first().copied()
    }

    /// Takes the first byte of the next message, for which it waits without limit. Dropping the future loses nothing.
    pub async fn kind(&mut self) -> io::Result<u8> {
        if self.input.is_empty() {
            self.flush().await?;
            // Neither keeps the room that a large message took.
            (self.input, self.output) = Default::default();
            self.read_more().await?;
        }
        Ok(self.input.get_u8())
    }

    /// The rest of a message. One of more than `most` bytes is skipped: `None`.
    pub async fn body(&mut self, most: usize) -> Step<Option<Bytes>> {
        self.fill(4).await?;
        let length = usize::try_from(self.input.get_i32()).ok().and_then(|length| length.checked_sub(4));
        let mut length = length.ok_or_else(malformed)?;
        if length <= most {
            self.fill(length).await?;
            return Ok(Some(self.input.copy_to_bytes(length)));
        }
        while length > 0 {
            self.fill(1).await?;
            let skipped = length.min(self.input.len());
            self.input.advance(skipped);
            length -= skipped;
        }
        Ok(None)
    }

    async fn fill(&mut self, bytes: usize) -> io::Result<()> {
        while self.input.len() < bytes {
            timeout(self.patience, self.read_more()).await??;
        }
        Ok(())
    }

    /// Waits until the client has gone. It cannot tell once the client has sent a buffer's worth ahead.
    pub async fn hung_up(&mut self) -> io::Error {
        while self.input.len() < BUFFER_BYTES {
            if let Err(error) = self.read_more().await {
                return error;
            }
        }
        std::future::pending().await
    }

    pub fn send(&mut self, message: impl Message) {
        let start = self.output.len();
        if let Err(error) = message.encode(&mut self.output) {
            tracing::warn!("a reply was left out: {error}");
            self.output.truncate(start);
        }
    }

    /// A `DataRow`, without the copy that pgwire's would need.
    pub fn send_row(&mut self, columns: usize, fields: &[u8]) {
        self.output.put_u8(b'D');
        self.output.put_u32(fields.len() as u32 + 6);
        self.output.put_u16(columns as u16);
        self.output.put_slice(fields);
    }

    pub fn is_full(&self) -> bool {
        self.output.len() >= BUFFER_BYTES
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            if timeout(self.patience, self.socket.write_buf(&mut self.output)).await?? == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
        }
        timeout(self.patience, self.socket.flush()).await?
    }

    pub async fn close(&mut self) -> io::Result<()> {
        self.flush().await?;
        timeout(self.patience, self.socket.shutdown()).await?
    }
}
