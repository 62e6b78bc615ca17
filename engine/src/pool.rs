//! The worker threads. Whoever waits for a task works meanwhile, so `n` threads means `n - 1` workers and the caller.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result};

/// The stack of every thread that plans or evaluates expressions, both of which recurse.
pub const STACK_BYTES: usize = 64 << 20;

/// How long a thread looks out for work or a result before it sleeps. Waking one takes about as long.
const WATCH: Duration = Duration::from_micros(150);

/// A handle to the workers, which stop when the last handle goes.
#[derive(Clone)]
pub struct Pool(Arc<Workers>);

struct Workers {
    queue: Arc<Queue>,
    threads: usize,
    started: std::sync::Once,
}

type Waiting = VecDeque<Weak<dyn Runnable>>;

#[derive(Default)]
struct Queue {
    /// The tasks that wait, and whether the pool has closed.
    state: Mutex<(Waiting, bool)>,
    /// How many tasks it has been given, which can be watched without the lock.
    given: AtomicUsize,
    wake: Condvar,
    idleness: Mutex<Idleness>,
}

/// Adds up the time that threads spend with nothing to do.
#[derive(Default)]
struct Idleness {
    sleepers: u32,
    counted_until: Option<Instant>,
    total: Duration,
}

impl Idleness {
    fn counted(&mut self) -> &mut Self {
        let now = Instant::now();
        self.total += self.counted_until.replace(now).map_or(Duration::ZERO, |then| (now - then) * self.sleepers);
        self
    }
}

trait Runnable: Send + Sync {
    /// Does the work, unless someone else has begun it.
    fn run(&self);
}

enum Stage<T> {
    Waiting(Box<dyn FnOnce() -> Result<T> + Send>),
    Running,
    Done(Result<T>),
}

struct Work<T> {
    stage: Mutex<Stage<T>>,
    is_done: AtomicBool,
    done: Condvar,
}

/// Work that may run on another thread. Dropping it before it starts cancels it.
pub struct Task<T> {
    work: Arc<Work<T>>,
    queue: Arc<Queue>,
}

/// Tasks whose results are wanted together.
pub struct Begun<T>(Vec<Task<T>>);

impl<T: Send> Begun<T> {
    pub fn finish(self) -> Result<Vec<T>> {
        // Workers take the last task first and the caller the first, so they meet in the middle.
        self.0.iter().for_each(|task| task.work.run());
        self.0.into_iter().map(Task::join).collect()
    }
}

impl<T: Send> Runnable for Work<T> {
    fn run(&self) {
        let mut stage = self.stage.lock();
        match std::mem::replace(&mut *stage, Stage::Running) {
            Stage::Waiting(work) => {
                drop(stage);
                let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::panicked(panic)));
                *self.stage.lock() = Stage::Done(result);
                self.is_done.store(true, Ordering::Release);
                self.done.notify_all();
            }
            other => *stage = other,
        }
    }
}

fn watch_for(has_happened: impl Fn() -> bool) {
    let began = Instant::now();
    while !has_happened() && began.elapsed() < WATCH {
        std::thread::yield_now();
    }
}

impl Queue {
    fn idly(&self, sleep: impl FnOnce()) {
        self.idleness.lock().counted().sleepers += 1;
        sleep();
        self.idleness.lock().counted().sleepers -= 1;
    }

    fn serve(&self) {
        loop {
            let mut state = self.state.lock();
            if state.0.is_empty() {
                self.idly(|| {
                    let given = self.given.load(Ordering::Relaxed);
                    MutexGuard::unlocked(&mut state, || watch_for(|| self.given.load(Ordering::Relaxed) != given));
                    self.wake.wait_while(&mut state, |(waiting, is_closed)| waiting.is_empty() && !*is_closed);
                });
            }
            let Some(task) = state.0.pop_front() else { return };
            drop(state);
            if let Some(task) = task.upgrade() {
                task.run();
            }
        }
    }
}

impl Pool {
    pub fn new(threads: usize) -> Self {
        Self(Arc::new(Workers { queue: Arc::default(), threads: threads.max(1), started: std::sync::Once::new() }))
    }

    pub fn threads(&self) -> usize {
        self.0.threads
    }

    /// How long the threads have had nothing to do so far, added up.
    pub fn idle(&self) -> Duration {
        self.0.queue.idleness.lock().counted().total
    }

    /// Queues work whose result is wanted later, such as decoding ahead. With one thread it runs when it is joined.
    pub fn ahead<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Task<T> {
        self.spawn(Box::new(work), VecDeque::push_back)
    }

    /// Applies `work` to every item, in parallel and before any work [`ahead`](Self::ahead). Keeps their order.
    pub fn map<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        work: impl Fn(I) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        if items.len() == 1 || self.threads() == 1 {
            return items.into_iter().map(work).collect();
        }
        self.begin(items, work).finish()
    }

    /// As [`map`](Self::map), while the caller does something else. A single item waits its turn, since the caller
    /// can as well do it afterwards.
    pub fn begin<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        work: impl Fn(I) -> Result<T> + Send + Sync + 'static,
    ) -> Begun<T> {
        let (work, enqueue) =
            (Arc::new(work), if items.len() == 1 { VecDeque::push_back } else { VecDeque::push_front });
        let task = |item| {
            let work = work.clone();
            self.spawn(Box::new(move || work(item)), enqueue)
        };
        Begun(items.into_iter().map(task).collect())
    }

    fn spawn<T: Send + 'static>(
        &self,
        work: Box<dyn FnOnce() -> Result<T> + Send>,
        enqueue: fn(&mut Waiting, Weak<dyn Runnable>),
    ) -> Task<T> {
        let work =
            Arc::new(Work { stage: Mutex::new(Stage::Waiting(work)), is_done: false.into(), done: Condvar::new() });
        let queue = self.0.queue.clone();
        if self.threads() > 1 {
            self.0.started.call_once(|| {
                for _ in 1..self.threads() {
                    let queue = queue.clone();
                    let worker = std::thread::Builder::new().name("tailrace-worker".into()).stack_size(STACK_BYTES);
                    // Without a worker the caller does the work itself.
                    let _ = worker.spawn(move || queue.serve());
                }
            });
            enqueue(&mut queue.state.lock().0, Arc::downgrade(&work) as Weak<dyn Runnable>);
            queue.given.fetch_add(1, Ordering::Relaxed);
            queue.wake.notify_one();
        }
        Task { work, queue }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        *self.queue.state.lock() = (VecDeque::new(), true);
        self.queue.wake.notify_all();
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pool({})", self.threads())
    }
}

impl<T: Send> Task<T> {
    pub fn is_done(&self) -> bool {
        self.work.is_done.load(Ordering::Acquire)
    }

    /// The result. Runs the task here if nobody has begun it, and other tasks while someone else runs this one.
    pub fn join(self) -> Result<T> {
        self.work.run();
        while !self.is_done() {
            let Some(other) = self.queue.state.lock().0.pop_front() else { break };
            if let Some(other) = other.upgrade() {
                other.run();
            }
        }
        if !self.is_done() {
            self.queue.idly(|| {
                watch_for(|| self.is_done());
                self.work.done.wait_while(&mut self.work.stage.lock(), |stage| !matches!(stage, Stage::Done(_)));
            });
        }
        match std::mem::replace(&mut *self.work.stage.lock(), Stage::Running) {
            Stage::Done(result) => result,
            _ => Err(Error::internal("a task has no result")),
        }
    }
}
