//! Threads and stacks for calls into the database.

use std::sync::mpsc::{Sender, channel};
use std::thread::{Builder, JoinHandle};

use parking_lot::Mutex;

use crate::error::{Error, Result, guarded};
use crate::pool::STACK_BYTES;

/// Enough stack to evaluate, though not to plan, the deepest expression that the parser allows.
const EVALUATION_STACK: usize = 1 << 20;
const MOST_IDLE_THREADS: usize = 8;

type Work = Box<dyn FnOnce() + Send>;

static IDLE: Mutex<Vec<Sender<Work>>> = Mutex::new(Vec::new());

/// Runs `work` on this thread, on a stack that is large enough to plan.
pub fn with_full_stack<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    stacker::maybe_grow(STACK_BYTES / 2, STACK_BYTES, || guarded(work))
}

/// Runs `work`, which plans nothing, on this thread. An ordinary stack is enough, and saves mapping a new one.
pub fn with_some_stack<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    stacker::maybe_grow(EVALUATION_STACK, STACK_BYTES, || guarded(work))
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = Builder::new().name(format!("tailrace-{name}")).stack_size(STACK_BYTES).spawn(work);
    thread.map_err(|error| Error::limit(format!("cannot start a thread: {error}")))
}

/// Starts `work` at once on another thread, which is kept for the next call.
pub fn run_aside(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let idle = IDLE.lock().pop();
    if let Some(thread) = idle {
        return thread.send(Box::new(work)).map_err(|_| Error::internal("an idle thread has gone"));
    }
    let serve = move || {
        work();
        let (sender, receiver) = channel::<Work>();
        loop {
            let mut idle = IDLE.lock();
            if idle.len() >= MOST_IDLE_THREADS {
                return;
            }
            idle.push(sender.clone());
            drop(idle);
            receiver.recv().into_iter().for_each(|work| work());
        }
    };
    spawn("call", serve).map(drop)
}
