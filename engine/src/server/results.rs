//! A statement's rows on their way to a client, and what ends them early.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::Stream;
use parking_lot::Mutex;
use tailrace_sql::Emit;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::{Caller, Permit, Reason, Refusal};
use crate::database::{Answer, Watch};
use crate::error::{Error, Result};
use crate::runtime::bytes_of;

/// How often a query is looked at, to see whether its client still takes its rows.
const GLANCE: Duration = Duration::from_millis(250);

/// Dropping it stops the query.
pub struct Results {
    schema: SchemaRef,
    emit: Option<Emit>,
    /// How many more bytes it may give. A query that follows its input may give any number.
    room: Option<usize>,
    flow: Arc<Mutex<Flow>>,
    _watchdog: AbortOnDropHandle<()>,
}

enum Flow {
    Open {
        watch: Arc<Watch>,
        permit: Permit,
        /// When the client last took rows, or had none to take.
        served: Instant,
    },
    /// It holds no rows and no slot any more, only what the client has yet to be told.
    Ended(Option<Refusal>),
}

impl Flow {
    fn end(&mut self, refusal: Option<Refusal>) {
        if let Self::Open { watch, permit, .. } = self {
            watch.cancel();
            *self = Self::Ended(refusal.map(|refusal| permit.failed(refusal)));
        }
    }

    /// For how long rows have been left waiting. `None` once it has ended.
    fn neglect(&mut self) -> Option<Duration> {
        let Self::Open { watch, served, .. } = self else { return None };
        if watch.is_idle() {
            *served = Instant::now();
        }
        Some(served.elapsed())
    }
}

/// Ends the rows when their time is up, when their client has stopped taking them or, if they would never end by
/// themselves, when the server stops. It does not depend on the client's polling.
async fn guard(flow: Arc<Mutex<Flow>>, caller: Caller, deadline: Option<Instant>) {
    let patience = caller.gate.client_timeout();
    let refusal = loop {
        tokio::select! {
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                break caller.limits().timed_out();
            }
            () = caller.gate.stopping().cancelled(), if deadline.is_none() => break Refusal::stopping(),
            () = sleep(GLANCE) => {}
        }
        let Some(neglect) = flow.lock().neglect() else { return };
        if neglect > patience {
            caller.peer.hangup.cancel();
            break Refusal::new(Reason::TimedOut, Error::limit(format!("the client took no rows for {patience:?}")));
        }
    };
    flow.lock().end(Some(refusal));
}

impl Results {
    pub(super) fn new(Answer { schema, emit, watch }: Answer, permit: Permit, deadline: Instant) -> Self {
        let caller = permit.caller().clone();
        let (room, deadline) = emit.is_none().then_some((caller.limits().result_size, deadline)).unzip();
        let flow = Arc::new(Mutex::new(Flow::Open { watch, permit, served: Instant::now() }));
        let watchdog = AbortOnDropHandle::new(tokio::spawn(guard(flow.clone(), caller, deadline)));
        Self { schema, emit, room, flow, _watchdog: watchdog }
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// Whether the query ends with `EMIT`.
    pub fn follows(&self) -> bool {
        self.emit.is_some()
    }
}

impl Stream for Results {
    type Item = Result<RecordBatch, Refusal>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { flow, room, .. } = self.get_mut();
        let mut flow = flow.lock();
        loop {
            let refusal = match &mut *flow {
                Flow::Ended(refusal) => return Poll::Ready(refusal.take().map(Err)),
                Flow::Open { watch, permit, served } => match ready!(watch.poll_next(context)) {
                    Some(Ok(rows)) => {
                        *served = Instant::now();
                        match room.map(|room| room.checked_sub(bytes_of(&rows.clone().into()))) {
                            Some(None) => Some(permit.caller().limits().result_too_large()),
                            left => {
                                *room = left.flatten();
                                return Poll::Ready(Some(Ok(rows)));
                            }
                        }
                    }
                    Some(Err(error)) => Some(error.into()),
                    None => None,
                },
            };
            flow.end(refusal);
        }
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        self.flow.lock().end(None);
    }
}
