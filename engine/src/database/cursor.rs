//! Named subscribers: positions in a log that are kept with it, and move only when rows are acknowledged.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use super::Engine;
use super::catalog::Object;
use super::output::feed_of;
use super::scheduler::REFRESH;
use super::write::Writes;
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::{Error, Result};
use crate::runtime::Control;
use crate::time::END;

#[derive(Debug)]
pub struct Cursor {
    engine: Arc<Engine>,
    log: Arc<Object>,
    name: String,
    pub schema: SchemaRef,
    /// Ends a wait for rows.
    pub control: Control,
}

impl Cursor {
    /// Finds the position called `name`, or makes one at the log's first row.
    pub fn open(engine: Arc<Engine>, namespace: &str, name: String, stream: &str) -> Result<Self> {
        let log = engine.catalog().get(namespace, stream, "stream")?.clone();
        let Some(schema) = log.body()?.feed.as_ref().filter(|feed| feed.key.is_none()).map(|feed| feed.schema.clone())
        else {
            return Err(Error::sql(format!("a named subscriber needs a stream that the database keeps, not {log}"))
                .with_hint(format!("make one: CREATE STREAM changes AS SELECT * FROM {} EMIT CHANGES", log.name)));
        };
        let cursor = Self { control: Control::within(&log.name.namespace), engine, log, name, schema };
        cursor.set(|position, first| Some(position.unwrap_or(first))).map(|()| cursor)
    }

    /// Changes the position durably. `choose` gets the present one and that of the log's first row.
    fn set(&self, choose: impl FnOnce(Option<u64>, u64) -> Option<u64>) -> Result<()> {
        let mut state = self.engine.lock_for_writing(&Control::within(&self.log.name.namespace))?;
        state.check_current(&self.log)?;
        let (feed, mut writes) = (feed_of(&mut state.feeds, self.log.id)?, Writes::default());
        let old = feed.cursors.get(&self.name).copied();
        let new = choose(old, feed.first_position(self.engine.now()));
        if new != old {
            writes.note.cursors.insert(self.log.name.qualified(), (self.name.clone(), new));
        }
        self.engine.commit(state, writes)
    }

    pub fn acknowledge(&self, end: u64) -> Result<()> {
        self.set(|position, _| position.map(|position| position.max(end)))
    }

    pub fn remove(&self) -> Result<()> {
        self.set(|_, _| None)
    }

    /// The first rows that are not acknowledged, and the position after them. `None` once no more can come.
    pub fn next(&self) -> Result<Option<(RecordBatch, u64)>> {
        let engine = &self.engine;
        loop {
            let mut state = engine.caught_up(&self.control)?;
            state.check_current(&self.log)?;
            // A job's rows are numbered for good only once a snapshot has them.
            let job = state.job(self.log.id).filter(|_| state.is_durable);
            let settled = job.map(|job| job.durable.feed.as_ref().map_or(0, |feed| feed.end));
            let feed = feed_of(&mut state.feeds, self.log.id)?;
            let removed = || Error::sql(format!("the subscriber {} was removed", self.name));
            let position = *feed.cursors.get(&self.name).ok_or_else(removed)?;
            let (mut deltas, mut rows, mut last) = (Vec::new(), 0, None);
            for entry in feed.entries.from(position).take_while(|entry| settled.is_none_or(|end| entry.number < end)) {
                if rows >= BATCH_ROWS && last.is_some_and(|(number, _)| number != entry.number) {
                    break;
                }
                let delta = feed.entries.read(entry)?;
                (rows, last) = (rows + delta.len(), Some((entry.number, entry.commit)));
                deltas.push(delta);
            }
            if let Some((number, commit)) = last {
                drop(state);
                engine.storage().filter(|_| settled.is_none()).map_or(Ok(()), |storage| storage.sync(commit))?;
                return Ok(Some((Delta::concat(&deltas)?.batch, number + 1)));
            } else if feed.entries.from(position).next().is_some() {
                drop(state);
                engine.snapshot(false)?;
            } else if feed.bounds[0] == END || !engine.is_live() {
                return Ok(None);
            } else {
                engine.has_moved.wait_for(&mut state, REFRESH);
            }
        }
    }
}
