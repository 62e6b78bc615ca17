//! How a dataflow reads its sources: the tables first, and then a step's rows of the streams.

use std::time::Instant;

use super::{Dataflow, Emit, PENDING_PAUSE, Status};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::plan::Kind;
use crate::runtime::graph::{Blame, Vertex, Work};
use crate::runtime::scan::schedule::{self, Intake};
use crate::runtime::{AtEnd, rows_in};
use crate::time::END;

impl Dataflow {
    pub(super) fn is_loading_tables(&self) -> bool {
        !self.has_begun
            && self.vertices.iter().filter_map(Vertex::scan).any(|scan| scan.spec.is_table && !scan.has_ended)
    }

    pub(super) fn load_tables(&mut self, emit: &mut Emit<'_>) -> Result<Status> {
        let intake = self.read(true, emit)?;
        self.advance(!self.is_loading_tables(), emit)?;
        Ok(if intake.rows == 0 && intake.is_pending { Status::Waiting } else { Status::Worked })
    }

    /// Does what must come before the first row of any stream.
    pub(super) fn begin(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        while self.is_loading_tables() {
            if self.load_tables(emit)? == Status::Waiting {
                std::thread::sleep(PENDING_PAUSE);
            }
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            if self.is_behind() {
                self.advance(true, emit)?;
            }
            for index in 0..self.vertices.len() {
                let node = self.vertices[index].node.clone();
                if let Kind::Values(batches) = &node.kind
                    && self.vertices[index].raise([END])
                {
                    self.has_changed = true;
                    self.send(index, batches.iter().cloned().map(Delta::from).collect(), emit)?;
                }
            }
        }
        Ok(())
    }

    /// Reads a step's rows of either the tables or the streams. They go on a batch for each thread at a time, while
    /// they are in the cache.
    pub(super) fn read(&mut self, tables: bool, emit: &mut Emit<'_>) -> Result<Intake> {
        let (most, mut step) = (self.environment.rows_per_step(), Intake::default());
        self.steps += 1;
        loop {
            let wanted = (most - step.rows).min(self.environment.pool.threads() * BATCH_ROWS);
            let part = self.read_part(tables, wanted, emit)?;
            step = Intake { rows: step.rows + part.rows, ..part };
            if part.rows < wanted || step.rows >= most {
                return Ok(step);
            }
        }
    }

    fn read_part(&mut self, tables: bool, most: usize, emit: &mut Emit<'_>) -> Result<Intake> {
        let scans = self.vertices.iter_mut().filter_map(Vertex::scan_mut);
        let mut scans: Vec<_> = scans.filter(|scan| scan.spec.is_table == tables && scan.is_open()).collect();
        let Some(turn) = scans.iter().map(|scan| scan.turn).min() else { return Ok(Intake::default()) };
        let others_wait = scans.extract_if(.., |scan| scan.turn > turn).count() > 0;
        let (began, now) = (Instant::now(), self.environment.clock.now());
        let intake = Intake { others_wait, ..schedule::read(&mut scans, most, self.steps - 1, now)? };
        if let (AtEnd::Stop { close_before: Some(time) }, 0, false) = (self.at_end, intake.rows, intake.is_pending) {
            self.has_changed |= scans.iter().any(|scan| scan.delay.is_some() && scan.watermark < time);
            scans.iter_mut().for_each(|scan| scan.raise(time));
        }
        let busy = began.elapsed();
        self.rows_read += intake.rows as u64;
        self.has_changed |= intake.rows > 0;
        self.was_looked_up &= intake.rows == 0;
        if intake.rows > 0 && self.at_end == AtEnd::Follow {
            self.warnings.tell_stall(&self.vertices, now);
        }
        let mut has_ended = false;
        self.flow(emit, |mut all| {
            for index in 0..all.vertices.len() {
                let (leaf, mut rest) = all.at(index);
                let Work::Scan(scan) = &mut leaf.work else { continue };
                let (deltas, origins) = std::mem::take(&mut scan.ready);
                let rows = rows_in(&deltas);
                leaf.rows_in += rows as u64;
                leaf.tally.busy += busy.mul_f64(rows as f64 / intake.rows.max(1) as f64);
                rest.send(&mut leaf.outlet, deltas, Some(Blame { origins: &origins, triage: &mut scan.triage }))?;
                let bounds = scan.bounds();
                has_ended |= leaf.raise(bounds) && bounds[0] == END;
            }
            Ok(())
        })?;
        self.has_changed |= has_ended;
        Ok(intake)
    }
}
