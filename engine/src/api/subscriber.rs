//! A reader of a stream that resumes where it left off.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use super::Pending;
use super::database::Handle;
use crate::database::Cursor;

/// A named position in a stream, which the database keeps. The stream's `retention` waits for it.
///
/// ```
/// # let db = tailrace::Database::in_memory()?;
/// db.execute("CREATE STREAM orders (id BIGINT); INSERT INTO orders VALUES (1), (2)").wait()?;
/// let billing = db.subscribe("billing", "orders").wait()?;
/// if let Some(delivery) = billing.receive().wait()? {
///     assert_eq!(delivery.rows().num_rows(), 2);
///     delivery.acknowledge().wait()?;
/// }
/// # Ok::<(), tailrace::Error>(())
/// ```
#[derive(Debug)]
pub struct Subscriber {
    pub(super) cursor: Arc<Cursor>,
    pub(super) _handle: Arc<Handle>,
}

/// Rows that a [`Subscriber`] is given again until they are acknowledged, also after a restart.
#[derive(Debug)]
pub struct Delivery {
    rows: RecordBatch,
    end: u64,
    cursor: Arc<Cursor>,
}

impl Subscriber {
    /// The stream's columns.
    pub fn schema(&self) -> SchemaRef {
        self.cursor.schema.clone()
    }

    /// Waits for the first rows that are not acknowledged. `None`: the stream has ended or, unless the database is
    /// live, has no more for now.
    pub fn receive(&self) -> Pending<Option<Delivery>> {
        let cursor = self.cursor.clone();
        Pending::new(move || Ok(cursor.next()?.map(|(rows, end)| Delivery { rows, end, cursor })))
    }

    /// Makes the database forget this name and its position.
    pub fn remove(self) -> Pending<()> {
        Pending::new(move || self.cursor.remove())
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.cursor.control.cancel();
    }
}

impl Delivery {
    /// The rows, in the stream's order.
    pub fn rows(&self) -> &RecordBatch {
        &self.rows
    }

    /// Moves the subscriber past these rows, durably.
    pub fn acknowledge(self) -> Pending<()> {
        Pending::new(move || self.cursor.acknowledge(self.end))
    }
}
