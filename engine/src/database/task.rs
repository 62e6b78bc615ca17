//! A dataflow with its inputs and its output: the running part of a job or of an `EMIT` query.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;

use super::catalog::JobPlan;
use super::feed::Feeds;
use super::inputs::Inputs;
use super::output::{Moment, Output, present};
use super::query::plain;
use super::remote::{Backfill, settle};
use crate::delta::Delta;
use crate::error::{Error, Result, guarded};
use crate::runtime::{Capture, Dataflow, Emit, Status};

/// How long a confined task may go on with waiting commits before other tenants get the lock.
const SHARE: Duration = Duration::from_millis(50);

pub struct Task {
    pub flow: Dataflow,
    pub inputs: Inputs,
    pub output: Output,
    schema: SchemaRef,
    stop_after: Option<usize>,
    /// The rows that it has written, which count towards `stop_after`.
    pub counted: usize,
    /// Whether it has taken a step, in this process or an earlier one.
    pub has_started: bool,
    /// Whether it has looked at its sources in this process.
    has_polled: bool,
    /// Its last turn used up its share of time, and left commits waiting.
    pub is_behind: bool,
    /// Its first turn, if that is to be taken elsewhere.
    pub backfill: Option<Backfill>,
}

/// What a turn did, and why it did no more.
#[derive(Debug, Clone, Copy, Default)]
pub struct Activity {
    pub has_worked: bool,
    /// A source or a reader will soon allow more.
    pub is_waiting: bool,
    /// A sink takes no more until a snapshot.
    pub needs_snapshot: bool,
    /// A source is at its present end.
    pub is_polling: bool,
}

impl Activity {
    pub fn merge(&mut self, other: Self) {
        self.has_worked |= other.has_worked;
        self.is_waiting |= other.is_waiting;
        self.needs_snapshot |= other.needs_snapshot;
        self.is_polling |= other.is_polling;
    }
}

impl Task {
    pub fn new(plan: &JobPlan, flow: Dataflow, inputs: Inputs, output: Output) -> Self {
        let (schema, stop_after) = (plan.schema.clone(), plan.planned.stop_after);
        Self {
            flow,
            inputs,
            output,
            schema,
            stop_after,
            counted: 0,
            has_started: false,
            has_polled: false,
            is_behind: false,
            backfill: None,
        }
    }

    fn has_reached_limit(&self) -> bool {
        self.stop_after.is_some_and(|most| self.counted >= most)
    }

    pub fn has_ended(&self) -> bool {
        self.has_reached_limit() || self.flow.has_ended()
    }

    /// Takes every waiting commit and, with `read_sources`, one step of its sources, which is a commit of its own.
    pub fn take_turn(&mut self, feeds: &mut Feeds, latest: &mut Moment, read_sources: bool) -> Result<Activity> {
        let mut activity = Activity { is_polling: self.output.is_delivering()?, ..Activity::default() };
        let began = self.flow.allowance().step.as_ref().map(|_| Instant::now());
        self.is_behind = false;
        if self.backfill.is_some() {
            activity.has_worked = read_sources && self.run_backfill(feeds, latest)?;
            return Ok(activity);
        }
        let was_waiting = self.flow.awaits_answers();
        while !self.has_ended() && self.output.is_ready() && self.flow.is_ready() {
            if activity.has_worked
                && began.is_some_and(|began| began.elapsed() > SHARE)
                && self.inputs.has_waiting(feeds)
            {
                (self.is_behind, activity.is_waiting) = (true, true);
                return Ok(activity);
            }
            let Some(step) = self.inputs.next(feeds, latest.commit)? else { break };
            let moment = Moment { commit: step.commit, ..*latest };
            self.run(feeds, moment, |flow, inputs, emit| inputs.apply(&step, flow, emit))?;
            activity.has_worked = true;
        }
        if !was_waiting && self.flow.awaits_answers() {
            self.run(feeds, *latest, |flow, _, emit| flow.linger(emit))?;
        }
        // One that had ended in an earlier process looks once, to refuse any new input.
        let wants_sources = !self.has_polled || (!self.has_ended() && self.flow.needs_polling());
        if !self.output.is_ready() && !self.has_ended() {
            activity.needs_snapshot = matches!(&self.output, Output::Sink(sink) if sink.wants_snapshot());
            activity.is_waiting = true;
        } else if read_sources && wants_sources && !self.has_reached_limit() {
            let (counted, moment) = (self.counted, Moment { commit: latest.commit + 1, ..*latest });
            let status = self.run(feeds, moment, |flow, _, emit| flow.step(emit));
            latest.commit += u64::from(self.counted != counted);
            self.has_polled = true;
            match status? {
                Status::Worked => activity.has_worked = true,
                Status::Waiting => activity.is_waiting = true,
                Status::CaughtUp => activity.is_polling |= self.flow.needs_polling(),
                Status::Ended => {}
            }
        } else {
            activity.is_waiting = !self.has_ended() && (self.flow.awaits_answers() || !self.flow.is_ready());
        }
        Ok(activity)
    }

    /// Has the sources read elsewhere, as one commit, and stands where that ended. `false`: it was stopped before.
    fn run_backfill(&mut self, feeds: &mut Feeds, latest: &mut Moment) -> Result<bool> {
        let Some(mut backfill) = self.backfill.take_if(|backfill| backfill.run.control.check().is_ok()) else {
            return Ok(false);
        };
        let tables = self.inputs.drain(feeds, latest.commit)?;
        backfill.run.feeds = tables.into_iter().map(|(name, rows)| (name, plain(rows))).collect();
        let share = match (&mut self.output, self.stop_after) {
            (Output::Sink(sink), None) => sink.share()?,
            _ => None,
        };
        let (is_shared, moment) = (share.is_some(), Moment { commit: latest.commit + 1, ..*latest });
        let mut outcome = self.run(feeds, moment, |flow, _, emit| {
            let mut outcome = backfill.errand.run(&backfill.planned, &backfill.run, share, emit)?;
            outcome.flow.take().into_iter().for_each(|handed_over| *flow = handed_over);
            Ok(outcome)
        });
        latest.commit += u64::from(self.counted > 0);
        if let (Output::Sink(sink), true) = (&mut self.output, is_shared) {
            outcome = settle(&mut **sink, outcome);
        }
        if let (Err(Error::Cancelled(_)), 0) = (&outcome, self.counted) {
            (self.has_started, self.backfill) = (false, Some(backfill));
            return Ok(false);
        }
        self.counted += outcome?.rows_staged as usize;
        self.has_polled = self.flow.has_ended();
        Ok(true)
    }

    /// Takes what has changed in its operators, which may first emit what they still owe.
    pub fn save(&mut self, feeds: &mut Feeds, moment: Moment, ids: &AtomicU64) -> Result<Capture> {
        self.run(feeds, moment, |flow, _, emit| flow.save(ids, emit))
    }

    fn run<T>(
        &mut self,
        feeds: &mut Feeds,
        moment: Moment,
        work: impl FnOnce(&mut Dataflow, &Inputs, &mut Emit<'_>) -> Result<T>,
    ) -> Result<T> {
        self.has_started = true;
        self.flow.allowance().begin_step();
        let Self { flow, inputs, output, schema, stop_after, counted, .. } = self;
        let mut emit = |mut delta: Delta| {
            if let Some(most) = stop_after {
                delta = delta.unit_weights()?;
                delta = delta.slice(0, delta.len().min(most.saturating_sub(*counted)));
            }
            *counted += delta.len();
            if delta.is_empty() { Ok(()) } else { output.write(present(delta, schema)?, feeds, moment) }
        };
        let outcome = guarded(|| work(flow, inputs, &mut emit))?;
        let has_ended = self.has_ended();
        self.output.end_step(self.flow.bounds(), has_ended, feeds, moment)?;
        Ok(outcome)
    }
}
