//! SIGINT, SIGTERM and SIGHUP, and closing the database once whoever asks first.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{process, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tailrace::{Database, Monitor, Pending, Session};

use crate::failure::{self, Failure, Result};
use crate::{locked, screen};

/// How long the main thread has to end by itself once the database is closed. It may be stuck on a full pipe.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// What a signal means. Whichever it is, a database is closed in good order before the process ends.
#[derive(Clone, Copy)]
pub enum OnInterrupt {
    /// The work is cut short, and the exit status names the signal.
    Abort,
    /// It is the normal way to end.
    Finish,
    /// SIGINT stops only the running query. The function is called before any other signal ends the process.
    StopQuery(fn()),
}

/// Signals that are kept until there is a database to close.
pub struct Signals {
    caught: signal_hook::iterator::Signals,
}

pub struct Control {
    pub db: Database,
    pub session: Session,
    on_interrupt: OnInterrupt,
    query: Mutex<Option<Monitor>>,
    /// The signal that came, or 0.
    signal: AtomicI32,
    /// Closes the database, and whatever stands in front of it.
    closer: Box<dyn Fn() -> Pending<()> + Send + Sync>,
    closed: OnceLock<tailrace::Result<()>>,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        // `nohup` asks for SIGHUP to be ignored.
        let signals = [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP));
        let caught = signal_hook::iterator::Signals::new(signals).map_err(cannot_catch)?;
        Ok(Self { caught })
    }

    pub fn watch(self, db: Database, on_interrupt: OnInterrupt) -> Arc<Control> {
        self.watch_closing(db.clone(), on_interrupt, move || db.close())
    }

    /// As [`watch`](Self::watch), for a database that `closer` closes.
    pub fn watch_closing(
        mut self,
        db: Database,
        on_interrupt: OnInterrupt,
        closer: impl Fn() -> Pending<()> + Send + Sync + 'static,
    ) -> Arc<Control> {
        let control = Arc::new(Control {
            session: db.session(),
            db,
            on_interrupt,
            query: Mutex::new(None),
            signal: AtomicI32::new(0),
            closer: Box::new(closer),
            closed: OnceLock::new(),
        });
        let shared = control.clone();
        thread::spawn(move || self.caught.forever().for_each(|signal| shared.receive(signal)));
        control
    }
}

impl Control {
    fn receive(&self, signal: i32) {
        let is_repeated = self.signal.swap(signal, Ordering::SeqCst) != 0;
        if let (OnInterrupt::StopQuery(_), SIGINT) = (self.on_interrupt, signal) {
            match &*locked(&self.query) {
                Some(query) => return query.cancel(),
                // A statement that does not heed the first Ctrl-C ends with the shell on the second.
                None if !is_repeated => return self.session.interrupt(),
                None => {}
            }
        }
        // From here on, Ctrl-C ends the process at once, which loses no more than a crash does.
        let _ = signal_hook::flag::register_conditional_shutdown(SIGINT, 128 + SIGINT, Arc::new(AtomicBool::new(true)));
        let result = self.close(Err(Failure::Signal(signal)));
        match self.on_interrupt {
            OnInterrupt::StopQuery(leave) => leave(),
            _ => thread::sleep(LAST_WORDS),
        }
        screen::erase();
        process::exit(failure::exit_status(result).into());
    }

    /// Says which query SIGINT stops.
    pub fn set_query(&self, monitor: Option<Monitor>) {
        let mut query = locked(&self.query);
        *query = monitor;
        query.iter().filter(|_| self.check().is_err()).for_each(Monitor::cancel);
    }

    /// Fails if a signal has come.
    pub fn check(&self) -> Result<()> {
        match self.signal.load(Ordering::SeqCst) {
            0 => Ok(()),
            signal => Err(Failure::Signal(signal)),
        }
    }

    /// Forgets a SIGINT that has been dealt with.
    pub fn resume(&self) {
        let _ = self.signal.compare_exchange(SIGINT, 0, Ordering::SeqCst, Ordering::SeqCst);
    }

    /// Turns the engine's word that work was stopped into the signal that stopped it.
    pub fn explain(&self, result: Result<()>) -> Result<()> {
        match result {
            Err(Failure::Engine { error: tailrace::Error::Cancelled(_), .. }) => self.check().and(result),
            other => other,
        }
    }

    /// Closes the database, and gives the command's outcome, which so far is `result`.
    pub fn close(&self, result: Result<()>) -> Result<()> {
        let closed = self.closed.get_or_init(|| (self.closer)().wait()).clone();
        match (self.explain(result), closed) {
            (Err(Failure::Signal(_)), Ok(())) if matches!(self.on_interrupt, OnInterrupt::Finish) => Ok(()),
            (result, Ok(())) => result,
            // A failed job is often the reason that closing fails, in the same words.
            (Err(Failure::Engine { error, file }), Err(closing)) if error.message() == closing.message() => {
                Err(Failure::Engine { error, file })
            }
            (result, Err(closing)) => {
                result.err().inspect(Failure::report);
                Err(closing.into())
            }
        }
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn cannot_catch(error: std::io::Error) -> Failure {
    Failure::new(format!("cannot catch signals: {error}"))
}
