//! What one run may use of its tenant's bytes and of the scheduler's time.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use datafusion::common::DataFusionError;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use parking_lot::Mutex;

use super::Control;
use crate::error::{Error, Result};

/// A count of bytes, which its clones share. By default it has no limit.
#[derive(Debug, Clone, Default)]
pub struct Account {
    used: Arc<AtomicUsize>,
    limit: Option<Arc<(usize, Error)>>,
}

impl Account {
    /// The same count, which gives `refusal` past `most`.
    pub fn limited(&self, most: usize, refusal: Error) -> Self {
        Self { used: self.used.clone(), limit: Some(Arc::new((most, refusal))) }
    }

    /// The same count, with no limit.
    pub fn unlimited(&self) -> Self {
        Self { used: self.used.clone(), limit: None }
    }

    pub fn most(&self) -> Option<usize> {
        self.limit.as_ref().map(|limit| limit.0)
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// Whether so many more bytes fit.
    pub fn check_room(&self, bytes: usize) -> Result<()> {
        self.check_size(self.used().saturating_add(bytes))
    }

    /// Whether so many bytes would fit if nothing else were counted.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        match self.limit.as_deref() {
            Some((most, refusal)) if bytes > *most => Err(refusal.clone()),
            _ => Ok(()),
        }
    }

    pub fn charge(&self) -> Charge {
        Charge { account: self.clone(), bytes: 0 }
    }
}

/// One holder's part of an [`Account`], given back when it is dropped.
#[derive(Debug, Default)]
pub struct Charge {
    pub account: Account,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Records what is held, whether or not it fits.
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.account.used.fetch_add(bytes.wrapping_sub(self.bytes), Ordering::Relaxed);
            self.bytes = bytes;
        }
    }

    /// Takes `bytes` more, if they fit.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.account.check_room(bytes).map(|()| self.set(self.bytes + bytes))
    }

    /// Fails if the account is overdrawn and this holder has grown from `before`, so that others' growth spares it.
    pub fn check_growth(&self, before: usize) -> Result<()> {
        if self.bytes > before { self.account.check_room(0) } else { Ok(()) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// By default it allows everything.
#[derive(Debug, Clone, Default)]
pub struct Allowance {
    /// What the run's state and rows count against.
    pub account: Account,
    /// Stops a query in the middle of a step.
    pub control: Option<Arc<Control>>,
    /// The longest step, and when the present one began.
    pub step: Option<Arc<(Duration, Mutex<Instant>)>>,
}

impl Allowance {
    /// For a run that others wait for. Its first step begins now.
    pub fn with_step_time(self, longest: Option<Duration>) -> Self {
        Self { step: longest.map(|longest| Arc::new((longest, Mutex::new(Instant::now())))), ..self }
    }

    pub fn begin_step(&self) {
        self.step.iter().for_each(|step| *step.1.lock() = Instant::now());
    }

    /// Whether the run may go on.
    pub fn check(&self) -> Result<()> {
        self.control.iter().try_for_each(|control| control.check())?;
        match self.step.as_deref() {
            Some((longest, began)) if began.lock().elapsed() > *longest => {
                Err(Error::limit(format!("one step took longer than this tenant's step_time of {longest:?}"))
                    .with_hint("look for a join that multiplies its rows, or write fewer rows at a time"))
            }
            _ => Ok(()),
        }
    }
}

/// A pool for DataFusion's own operators that also counts against an account.
#[derive(Debug)]
pub struct Metered(pub Arc<dyn MemoryPool>, pub Account);

impl MemoryPool for Metered {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.0.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.0.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.grow(reservation, bytes);
        self.1.used.fetch_add(bytes, Ordering::Relaxed);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.shrink(reservation, bytes);
        self.1.used.fetch_sub(bytes, Ordering::Relaxed);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<(), DataFusionError> {
        self.1.check_room(bytes)?;
        self.0.try_grow(reservation, bytes)?;
        self.1.used.fetch_add(bytes, Ordering::Relaxed);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }
}

impl fmt::Display for Metered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}
