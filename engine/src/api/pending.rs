//! One type for both the async and the blocking form of every call.

use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::oneshot;

use crate::database::threads;
use crate::error::{Error, Result};

type Work<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// A call that has not begun. Either `.await` it, under any executor, or [`wait`](Self::wait) for it, under none.
///
/// Once begun, it goes on to its end even if this value is dropped.
#[must_use = "nothing happens until you `.await` or `.wait()`"]
pub struct Pending<T> {
    work: Option<Work<T>>,
    /// Whether the work is short enough, just now, to be done on an executor's thread.
    is_quick: Option<Box<dyn FnOnce() -> bool + Send>>,
    result: Option<oneshot::Receiver<Result<T>>>,
}

impl<T: Send + 'static> Pending<T> {
    pub(crate) fn new(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self { work: Some(Box::new(move || threads::with_full_stack(work))), is_quick: None, result: None }
    }

    /// For work that plans nothing, and may be over sooner than another thread would wake.
    pub(crate) fn quick_if(
        is_quick: impl FnOnce() -> bool + Send + 'static,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Self {
        let work = Box::new(move || threads::with_some_stack(work));
        Self { work: Some(work), is_quick: Some(Box::new(is_quick)), result: None }
    }

    /// Blocks until the work is done.
    pub fn wait(mut self) -> Result<T> {
        match self.work.take() {
            // Queries drive a Tokio runtime of their own, which another runtime's thread may not do.
            Some(work) if self.is_quick.is_none() && tokio::runtime::Handle::try_current().is_ok() => {
                let (sender, receiver) = std::sync::mpsc::channel();
                threads::run_aside(move || drop(sender.send(work())))?;
                receiver.recv().map_err(Error::internal)?
            }
            Some(work) => work(),
            None => futures::executor::block_on(self),
        }
    }
}

impl<T: Send + 'static> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(work) = self.work.take() {
            if self.is_quick.take().is_some_and(|is_quick| is_quick()) {
                return Poll::Ready(work());
            }
            let (sender, receiver) = oneshot::channel();
            self.result = Some(receiver);
            threads::run_aside(move || drop(sender.send(work())))?;
        }
        let lost = || Error::internal("the call's result was lost or already taken");
        let receiver = self.result.as_mut().ok_or_else(lost)?;
        receiver.poll_unpin(context).map(|result| result.map_err(|_| lost())?)
    }
}

impl<T> std::fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
