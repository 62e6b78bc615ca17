//! What is shown while the user waits: a progress bar, or a following query's result so far and its figures.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use tailrace::{Database, JobStatus, Monitor, Progress};

use crate::output::{Pipe, Printer};
use crate::screen::{self, Size};
use crate::{locked, text};

const TICK: Duration = Duration::from_millis(100);
/// Work that ends sooner gets no progress bar.
const PATIENCE: Duration = Duration::from_millis(300);
/// How long a query may read without a result before it says why.
const SILENCE: Duration = Duration::from_secs(1);
/// The rate is the mean over this many ticks.
const RATE_TICKS: usize = 20;
const BAR_WIDTH: usize = 20;

pub struct Query<'a> {
    pub monitor: &'a Monitor,
    pub printer: &'a Mutex<Box<dyn Printer>>,
    pub follows: bool,
    pub pipe: Option<Pipe>,
}

/// Does `work`, showing the progress of the database's jobs meanwhile.
pub fn of_jobs<T>(db: &Database, work: impl FnOnce() -> T) -> T {
    if !screen::is_live() {
        return work();
    }
    let mut meter = Meter::new();
    let tick = || {
        let running = db.jobs().into_iter().filter(|job| job.status == JobStatus::Running);
        if let Some(progress) = running.map(|job| job.progress).reduce(together) {
            let line = meter.line(&progress, screen::size());
            if meter.started.elapsed() >= PATIENCE {
                screen::draw(&[line]);
            }
        }
    };
    with_ticks(tick, work)
}

/// Does `work`, which takes a query's rows, showing how the query is getting on meanwhile.
pub fn of_query<T>(query: &Query, work: impl FnOnce() -> T) -> T {
    let is_live = screen::is_live();
    if !is_live && !query.follows {
        return work();
    }
    let (mut meter, mut has_explained) = (Meter::new(), false);
    let tick = || {
        if query.pipe.is_some_and(|pipe| pipe.is_closed()) {
            query.monitor.cancel();
        }
        let progress = query.monitor.progress();
        let reason = (query.follows && meter.started.elapsed() >= SILENCE).then(|| why_silent(&progress)).flatten();
        if !is_live {
            // A query that is still reading may simply not have reached a window's end.
            if let Some(reason) = reason.filter(|_| !has_explained && progress.fraction.is_none_or(|done| done >= 1.0))
            {
                tracing::info!("{reason}");
                has_explained = true;
            }
            return;
        }
        let size = screen::size();
        let mut status = reason.map(|reason| text::wrap(&text::safe(&reason), size.width)).unwrap_or_default();
        status.push(meter.line(&progress, size));
        if query.follows || meter.started.elapsed() >= PATIENCE {
            let mut printer = locked(query.printer);
            // An error in drawing comes up again when the result ends.
            let mut lines =
                printer.frame(Size { height: size.height.saturating_sub(status.len()), ..size }).unwrap_or_default();
            lines.extend(status);
            screen::draw(&lines[lines.len().saturating_sub(size.height)..]);
        }
    };
    with_ticks(tick, work)
}

fn why_silent(progress: &Progress) -> Option<String> {
    let reason = progress.waiting_for.as_ref().filter(|_| progress.rows_read > 0 && progress.rows_emitted == 0)?;
    Some(format!("{} read and no result yet: waiting for {reason}", text::count(progress.rows_read, "row")))
}

/// The figures of two jobs as one: as far on as the one that is behind.
fn together(mut all: Progress, one: Progress) -> Progress {
    all.rows_read += one.rows_read;
    all.late_rows += one.late_rows;
    all.fraction = all.fraction.into_iter().chain(one.fraction).reduce(f64::min);
    all.watermark = all.watermark.into_iter().chain(one.watermark).min();
    all
}

/// Calls `tick` on another thread for as long as `work` takes.
fn with_ticks<T>(mut tick: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let result = thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        });
        work()
    });
    screen::erase();
    result
}

struct Meter {
    started: Instant,
    /// How many rows had been read at each recent tick.
    samples: VecDeque<(Instant, u64)>,
}

impl Meter {
    fn new() -> Self {
        Self { started: Instant::now(), samples: VecDeque::new() }
    }

    fn line(&mut self, progress: &Progress, size: Size) -> String {
        self.samples.push_back((Instant::now(), progress.rows_read));
        self.samples.drain(..self.samples.len().saturating_sub(RATE_TICKS));
        let (since, rows_then) = self.samples[0];
        let rate = progress.rows_read.saturating_sub(rows_then) as f64 / since.elapsed().max(TICK).as_secs_f64();

        let mut parts = vec![text::count(progress.rows_read, "row"), format!("{} rows/s", text::compact(rate.round()))];
        parts.extend(progress.watermark.map(|time| format!("watermark {}", time.format("%Y-%m-%d %H:%M:%S"))));
        parts.push(format!("{} late", text::grouped(progress.late_rows)));
        let mut line = parts.join(" · ");
        if let Some(done) = progress.fraction.filter(|done| (0.0..1.0).contains(done)) {
            let width = size.width.saturating_sub(line.chars().count() + 10).clamp(BAR_WIDTH / 2, BAR_WIDTH);
            let filled = (done * width as f64) as usize;
            line = format!("{}{} {:2}% {line}", "█".repeat(filled), "░".repeat(width - filled), (done * 100.0) as u8);
        }
        // Room is left for the terminal's echo of Ctrl-C.
        screen::paint().dim(&text::clip(&line, size.width.saturating_sub(3)))
    }
}
