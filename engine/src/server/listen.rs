//! Accepts connections, bounds their number and their patience, and drains them when the server stops.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use futures::FutureExt;
use futures::future::{join_all, ready};
use hyper::body::Incoming;
use hyper::header::{HOST, ORIGIN};
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::stall::Impatient;
use super::{Gate, Peer, Protocol, Reason, Refusal, http, pg};
use crate::error::{Error, Result};
use crate::pool::STACK_BYTES;

/// The longest wait for a TLS handshake, a login, or the head of the next HTTP request.
const GREETING: Duration = Duration::from_secs(30);
const MOST_HEADER_BYTES: usize = 128 << 10;
/// How many connections past the limit are told so at once. Any more are just closed.
const MOST_TURNED_AWAY: usize = 16;
const PAUSE: Duration = Duration::from_millis(200);

pub struct Listener {
    pub protocol: Protocol,
    pub socket: std::net::TcpListener,
}

struct Front {
    gate: Arc<Gate>,
    router: Router,
    pg: pg::Service,
    connections: Arc<Semaphore>,
    turned_away: Arc<Semaphore>,
    tasks: TaskTracker,
}

/// Blocks until the gate is told to stop or the database closes, and then until the connections have drained.
pub fn serve(gate: &Arc<Gate>, listeners: Vec<Listener>) -> Result<()> {
    // Syntax trees are walked and dropped on these threads too.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .thread_name("tailrace-server")
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()?;
    let served = runtime.block_on(async {
        let front = Arc::new(Front {
            gate: gate.clone(),
            router: http::router(gate.clone()),
            pg: pg::Service::new(gate.clone()),
            connections: Arc::new(Semaphore::new(gate.config.max_connections)),
            turned_away: Arc::new(Semaphore::new(MOST_TURNED_AWAY)),
            tasks: TaskTracker::new(),
        });
        let mut accepting = Vec::new();
        for Listener { protocol, socket } in listeners {
            socket.set_nonblocking(true)?;
            accepting.push(front.accept(TcpListener::from_std(socket)?, protocol));
        }
        tokio::select! {
            _ = join_all(accepting) => {}
            () = async { while gate.engine.closed().is_none() { sleep(PAUSE).await } } => gate.stopping().cancel(),
            () = gate.stopping().cancelled() => {}
        }
        front.tasks.close();
        tracing::info!("stopping, once the requests under way have ended");
        if timeout(gate.config.drain_timeout, front.tasks.wait()).await.is_err() {
            tracing::warn!("{} connections outlasted drain_timeout, and are closed", front.tasks.len());
        }
        Ok(())
    });
    runtime.shutdown_timeout(PAUSE);
    served
}

impl Front {
    async fn accept(self: &Arc<Self>, listener: TcpListener, protocol: Protocol) {
        loop {
            let (socket, address) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(PAUSE).await;
                    continue;
                }
            };
            let (front, peer) = (self.clone(), Peer::new(address, protocol));
            if let Ok(slot) = self.connections.clone().try_acquire_owned() {
                self.tasks.spawn(async move { front.converse(socket, peer).map(|()| drop(slot)).await });
            } else if let Ok(slot) = self.turned_away.clone().try_acquire_owned() {
                tokio::spawn(async move { timeout(PAUSE, front.turn_away(socket, peer)).map(|_| drop(slot)).await });
            }
        }
    }

    async fn converse(&self, socket: TcpStream, peer: Peer) {
        let (gate, patience) = (&self.gate, self.gate.client_timeout());
        // Probes find a client that has vanished while nothing is sent to it.
        let probes = TcpKeepalive::new().with_time(patience.clamp(Duration::from_secs(1), Duration::from_secs(3600)));
        let _ = SockRef::from(&socket).set_tcp_keepalive(&probes.with_interval(Duration::from_secs(10)));
        let _ = socket.set_nodelay(true);
        let greeting = patience.min(GREETING);
        if peer.protocol == Protocol::Postgres {
            let login = gate.stopping().run_until_cancelled(timeout(greeting, peer.greeted.cancelled()));
            return tokio::select! {
                () = self.pg.serve(socket, peer.clone()) => {}
                false = login.map(|_| peer.greeted.is_cancelled()) => {}
                () = peer.hangup.cancelled() => {}
            };
        }
        let socket = Impatient::new(socket, patience);
        let Some(tls) = gate.tls() else { return self.answer(socket, peer, greeting).await };
        match gate.stopping().run_until_cancelled(timeout(greeting, tls.accept(socket))).await {
            Some(Ok(Ok(socket))) => self.answer(socket, peer, greeting).await,
            Some(Ok(Err(error))) => tracing::debug!("the TLS handshake with {} failed: {error}", peer.address),
            _ => {}
        }
    }

    /// Answers the HTTP requests of one connection.
    async fn answer(&self, socket: impl AsyncRead + AsyncWrite + Unpin + Send, peer: Peer, greeting: Duration) {
        let (gate, router, address) = (self.gate.clone(), TowerToHyperService::new(self.router.clone()), peer.address);
        let service = service_fn(move |mut request: hyper::Request<Incoming>| {
            let host = request.headers().get(HOST).map(|host| host.to_str().unwrap_or_default());
            if let Err(refusal) = gate.check_browser(host, request.headers().contains_key(ORIGIN), &peer) {
                return ready(Ok(refusal.into_response())).left_future();
            }
            request.extensions_mut().insert(peer.clone());
            router.call(request).right_future()
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(greeting).max_buf_size(MOST_HEADER_BYTES);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
        let ended = match self.gate.stopping().run_until_cancelled(connection.as_mut()).await {
            Some(ended) => ended,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = ended {
            tracing::debug!("the connection from {address} ended: {error}");
        }
    }

    /// Says that there are too many connections, without reading what the client wants.
    async fn turn_away(&self, mut socket: TcpStream, peer: Peer) -> std::io::Result<()> {
        let message = format!("the server's max_connections limit of {} is reached", self.gate.config.max_connections);
        let refusal = self.gate.audit.stranger(&peer, Refusal::new(Reason::TooMany, Error::limit(&message)));
        let answer = match peer.protocol {
            Protocol::Http if self.gate.tls().is_some() => return Ok(()),
            Protocol::Http => {
                let head = "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\nretry-after: 1";
                let body = http::error_body(&refusal).to_string();
                format!("{head}\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                    .into_bytes()
            }
            Protocol::Postgres => {
                let fields = format!("SFATAL\0C{}\0M{message}\0\0", refusal.sqlstate());
                [&b"E"[..], &(fields.len() as u32 + 4).to_be_bytes(), fields.as_bytes()].concat()
            }
        };
        socket.write_all(&answer).await?;
        socket.shutdown().await?;
        // Closing with bytes unread would reset the connection, and the answer might be lost.
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)
    }
}
