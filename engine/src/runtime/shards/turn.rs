//! A shard's share of a step, which any thread can work on.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use arrow::array::UInt32Array;

use crate::delta::Delta;
use crate::error::Result;
use crate::operators::{Advance, Operator, Output};
use crate::runtime::exchange::{Part, following};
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
}

impl Turn {
    pub fn new(shard: usize, operator: Box<dyn Operator>, tasks: VecDeque<Task>) -> Self {
        Self { shard, operator, tasks, output: Output::default(), placed: Vec::new(), held: None, busy: Duration::ZERO }
    }

    /// Works until the tasks are done or the output is full.
    pub fn work(mut self) -> Result<Self> {
        let began = Instant::now();
        while !self.output.is_full()
            && let Some(task) = self.tasks.pop_front()
        {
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
        let mut rest = Some(delta);
        while let Some(delta) = rest {
            let (skipped, mut output) = (rows.len() - delta.len(), Output::default());
            rest = self.operator.step(input, delta, &mut output)?;
            self.output.dropped.merge(output.dropped);
            for (delta, sources) in output.deltas {
                self.placed.push((number, following(delta, sources, &rows, skipped)?));
            }
        }
        Ok(())
    }
}
