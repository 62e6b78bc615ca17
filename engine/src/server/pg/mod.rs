//! The PostgreSQL protocol.
//!
//! pgwire negotiates TLS and encodes the replies. The conversation is held here rather than by its handlers, because
//! it must bound each message by the tenant's limit, and notice a client that goes away while a query waits.

mod commands;
mod complaint;
mod conversation;
mod cursor;
mod login;
mod parameters;
mod requests;
mod settings;
mod statements;
mod transaction;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::watch;

use self::complaint::Stop;
use self::wire::Wire;
use super::{Gate, Peer};

/// A connection's number and its secret, which together let another connection cancel its statement.
type CancelKey = (i32, i32);

pub struct Service {
    gate: Arc<Gate>,
    cancellable: Mutex<HashMap<CancelKey, watch::Sender<()>>>,
}

/// A connection's place among those that can be cancelled.
struct Enrolment<'a> {
    service: &'a Service,
    key: CancelKey,
    cancelled: watch::Receiver<()>,
}

impl Drop for Enrolment<'_> {
    fn drop(&mut self) {
        self.service.cancellable.lock().remove(&self.key);
    }
}

impl Service {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self { gate, cancellable: Mutex::default() }
    }

    pub async fn serve(&self, socket: TcpStream, peer: Peer) {
        let mut wire = match Wire::negotiate(socket, &self.gate).await {
            Ok(wire) => wire,
            Err(error) => return tracing::debug!("the handshake with {} failed: {error}", peer.address),
        };
        match self.converse(&mut wire, &peer).await {
            Ok(()) => {}
            Err(Stop::Gone(error)) => return tracing::debug!("the connection from {} ended: {error}", peer.address),
            Err(Stop::Error(complaint) | Stop::Fatal(complaint)) => wire.send(complaint.into_response("FATAL")),
        }
        let _ = wire.close().await;
    }

    fn enrol(&self) -> Enrolment<'_> {
        let (key, (sender, cancelled)) = ((rand::random_range(1..i32::MAX), rand::random()), watch::channel(()));
        self.cancellable.lock().insert(key, sender);
        Enrolment { service: self, key, cancelled }
    }

    fn cancel(&self, key: CancelKey) {
        self.cancellable.lock().get(&key).inspect(|sender| sender.send_replace(()));
    }
}
