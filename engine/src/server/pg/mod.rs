//! The PostgreSQL protocol.

use std::sync::Arc;

use super::{Gate, Peer};

pub struct Service;

impl Service {
    pub fn new(_: Arc<Gate>) -> Self {
        Self
    }

    pub async fn serve(&self, _: tokio::net::TcpStream, _: Peer) {}
}
