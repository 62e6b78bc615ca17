//! Reads a whole table, a few batches ahead of its reader.
//!
//! A table has no positions. A read that was cut off begins again and skips what it had, having checked that those
//! are the same rows.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use arrow::array::RecordBatch;
use futures::channel::mpsc::{Receiver, Sender, channel};
use futures::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_postgres::Row;
use twox_hash::XxHash3_64;

use super::selection::{Wanted, next_rows, raw};
use crate::connectors::postgres::retry::{Background, Fault, Retries};
use crate::connectors::{Chunk, Origin, Read, Reader};
use crate::error::{Error, Result};

/// Makes a table that has not changed come in the same order.
const IN_ORDER: &str =
    "BEGIN READ ONLY; SET LOCAL synchronize_seqscans = off; SET LOCAL max_parallel_workers_per_gather = 0";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Position {
    rows: u64,
    checksum: u32,
}

impl Position {
    fn pass(&mut self, row: &Row) -> Self {
        let add = |sum: u64, column| raw(row, column).map_or(!sum, |bytes| XxHash3_64::oneshot_with_seed(sum, bytes));
        self.checksum = self.checksum.wrapping_add((0..row.len()).fold(1, add) as u32);
        self.rows += 1;
        *self
    }
}

/// Rows, and the position after each. `None` is the end.
type Message = Result<Option<(RecordBatch, Vec<Position>)>>;

pub struct TableScan {
    wanted: Wanted,
    name: [String; 1],
    position: Position,
    /// Begun at the first read: a job that has the table in its state never reads it again.
    reading: Option<(Receiver<Message>, Background)>,
    rest: (RecordBatch, Vec<Position>),
}

impl TableScan {
    pub fn new(wanted: Wanted, position: Option<Value>) -> Self {
        let position = position.and_then(|position| Position::deserialize(position).ok()).unwrap_or_default();
        let rest = (RecordBatch::new_empty(wanted.schema.clone()), Vec::new());
        Self { wanted, name: [String::new()], position, reading: None, rest }
    }

    fn start(&self) -> Result<(Receiver<Message>, Background)> {
        let ((mut sender, receiver), wanted, mut position) = (channel(2), self.wanted.clone(), self.position);
        // Each sender has room for one message of its own.
        let mut failures = sender.clone();
        let work = async move || {
            let mut retries = Retries::new(&wanted.server);
            while let Err(fault) = read_from(&wanted, &mut position, &mut sender, &mut retries).await {
                retries.after(fault).await?;
            }
            Ok(())
        };
        Ok((receiver, Background::start(work, move |error| drop(failures.try_send(Err(error))))?))
    }
}

async fn read_from(
    wanted: &Wanted,
    sent: &mut Position,
    sender: &mut Sender<Message>,
    retries: &mut Retries<'_>,
) -> Result<(), Fault> {
    let selection = wanted.connect().await?;
    let client = &selection.connection.client;
    client.batch_execute(IN_ORDER).await?;
    let (mut all, mut reached) =
        (Box::pin(client.query_raw(&selection.query, [""; 0]).await?.fuse()), Position::default());
    loop {
        let rows = next_rows(all.as_mut()).await?;
        let skipped = rows.len().min(sent.rows.saturating_sub(reached.rows) as usize);
        rows[..skipped].iter().for_each(|row| _ = reached.pass(row));
        if reached.rows < sent.rows && !rows.is_empty() {
            continue;
        } else if reached != *sent {
            let error = Error::io("reading it was cut off, and it has changed since");
            return Err(error.with_hint("run the query again, or RESET JOB").into());
        } else if rows.is_empty() {
            retries.succeeded();
            // Only a reader that has gone takes nothing.
            let _ = sender.send(Ok(None)).await;
            return Ok(());
        } else if skipped < rows.len() {
            retries.succeeded();
            let positions = rows[skipped..].iter().map(|row| reached.pass(row)).collect();
            let _ = sender.feed(Ok(Some((wanted.batch(&rows[skipped..])?, positions)))).await;
            *sent = reached;
        }
    }
}

impl Reader for TableScan {
    fn partitions(&mut self) -> Result<&[String]> {
        Ok(&self.name)
    }

    fn read(&mut self, _: usize, most: usize) -> Result<Read> {
        if self.rest.0.num_rows() == 0 {
            let reading = self.reading.take().map_or_else(|| self.start(), Ok)?;
            let Poll::Ready(message) =
                self.reading.insert(reading).0.poll_next_unpin(&mut Context::from_waker(Waker::noop()))
            else {
                return Ok(Read::Pending);
            };
            let Some(rows) = message.transpose()?.flatten() else { return Ok(Read::End) };
            self.rest = rows;
        }
        let (rest, positions) = &mut self.rest;
        let (left, rows) = (rest.num_rows(), rest.num_rows().min(most.max(1)));
        let origin =
            Origin { name: Arc::from("the table"), counted: "row", first: self.position.rows + 1, numbers: None };
        let batch = rest.slice(0, rows);
        (self.position, *rest) = (positions[positions.len() - left + rows - 1], rest.slice(rows, left - rows));
        Ok(Read::Rows(Chunk { batch, origin, bad: Vec::new() }))
    }

    fn position(&self) -> Value {
        serde_json::to_value(self.position).unwrap_or_default()
    }

    fn progress(&self) -> (u64, u64) {
        (0, 0)
    }
}
