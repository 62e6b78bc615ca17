//! A shard's share of a step, which any thread can work on.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use arrow::array::UInt32Array;

use crate::delta::Delta;
use crate::error::Result;
use crate::operators::{Advance, Operator, Output};
use crate::runtime::exchange::{Part, following};
use crate::runtime::{Allowance, bytes_of};
use crate::time::Time;

pub enum Task {
    /// `place` is given where the output must be put back in order: the number of the delta that the rows were split
    /// from, and their positions in it.
    Rows {
        input: usize,
        delta: Delta,
        place: Option<(usize, UInt32Array)>,
    },
    Advance(Vec<Time>),
}

pub struct Turn {
    pub shard: usize,
    pub operator: Box<dyn Operator>,
    pub tasks: VecDeque<Task>,
    pub output: Output,
    /// The output of rows with a place, by the number of their delta.
    pub placed: Vec<(usize, Part)>,
    /// What the operator holds, if advancing was the last that it did.
    pub held: Option<Time>,
    pub busy: Duration,
    allowance: Allowance,
}

impl Turn {
    pub fn new(shard: usize, operator: Box<dyn Operator>, tasks: VecDeque<Task>, allowance: Allowance) -> Self {
        let (output, placed, held, busy) = Default::default();
        Self { shard, operator, tasks, output, placed, held, busy, allowance }
    }

    /// Works until the tasks are done, or the output is full or has `enough` rows.
    pub fn work(mut self, enough: usize) -> Result<Self> {
        let began = Instant::now();
        // An operator that stops within a delta has to look at the rest of it again.
        if matches!(self.tasks.front(), Some(Task::Advance(_))) {
            self.output = Output::full_at(enough);
        }
        while !self.output.is_full()
            && self.output.rows() < enough
            && let Some(task) = self.tasks.pop_front()
        {
            self.allowance.check()?;
            self.held = None;
            match task {
                Task::Rows { input, delta, place: Some(place) } => self.step_in_place(input, delta, place)?,
                Task::Rows { input, delta, place } => {
                    if let Some(delta) = self.operator.step(input, delta, &mut self.output)? {
                        self.tasks.push_front(Task::Rows { input, delta, place });
                    }
                }
                Task::Advance(watermarks) => match self.operator.advance(&watermarks, &mut self.output)? {
                    Advance::More => self.tasks.push_front(Task::Advance(watermarks)),
                    Advance::Done { held } => self.held = Some(held),
                },
            }
        }
        self.busy = began.elapsed();
        Ok(self)
    }

    fn step_in_place(&mut self, input: usize, delta: Delta, (number, rows): (usize, UInt32Array)) -> Result<()> {
        // This output cannot be passed on in parts, however much a join makes of it.
        let (mut rest, mut charge) = (Some(delta), self.allowance.account.charge());
        while let Some(delta) = rest {
            self.allowance.check()?;
            let (skipped, mut output) = (rows.len() - delta.len(), Output::default());
            rest = self.operator.step(input, delta, &mut output)?;
            self.output.dropped.merge(output.dropped);
            for (delta, sources) in output.deltas {
                if charge.account.most().is_some() {
                    charge.grow(bytes_of(&delta))?;
                }
                self.placed.push((number, following(delta, sources, &rows, skipped)?));
            }
        }
        Ok(())
    }
}
