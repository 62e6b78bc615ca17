//! A log or table as one statement sees it: its committed rows, with those of the open transaction over them.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::util::display::array_value_to_string;

use super::Writes;
use crate::database::catalog::Object;
use crate::database::feed::{Contents, Feed};
use crate::database::lookup::Lookup;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::runtime::{Charge, bytes_of};
use crate::state::KeyTable;
use crate::time::Time;

/// Writes that wait for `COMMIT`, by their objects' ids. They take no locks: `COMMIT` checks them again.
#[derive(Debug)]
pub struct Transaction(BTreeMap<u64, Staged>, Charge);

#[derive(Debug)]
pub struct Staged {
    pub object: Arc<Object>,
    /// In order. A log's have only the stored columns, since they are stamped when they are committed.
    deltas: Vec<Delta>,
    /// A table's net changes, whose counts are negative for committed rows that are withdrawn.
    overlay: Option<Contents>,
}

impl Transaction {
    pub fn new(charge: Charge) -> Self {
        Self(BTreeMap::new(), charge)
    }

    pub fn into_staged(self) -> impl Iterator<Item = Staged> {
        self.0.into_values()
    }
}

pub struct Target<'a> {
    pub object: &'a Arc<Object>,
    feed: &'a mut Feed,
    transaction: Option<&'a mut Transaction>,
    /// What is to be committed at once, outside a transaction.
    writes: Writes,
}

/// The rows of `delta` under other weights, leaving out those whose weight is not wanted.
fn reweighted(delta: &Delta, weight: impl Fn(usize) -> i64, is_wanted: impl Fn(i64) -> bool) -> Result<Delta> {
    let weights: Vec<i64> = (0..delta.len()).map(weight).collect();
    let wanted: BooleanArray = weights.iter().map(|&weight| is_wanted(weight)).collect::<Vec<_>>().into();
    Delta::weighted(delta.batch.clone(), weights).filter(&wanted)
}

pub fn withdrawn(rows: &Delta) -> Delta {
    Delta::weighted(rows.batch.clone(), (0..rows.len()).map(|row| -rows.weight(row)).collect())
}

/// Refuses rows that, added up, leave a key with more than one.
pub fn check_keys(table: &Object, key: &[usize], parts: &[&Delta]) -> Result<()> {
    let Some(first) = parts.first().filter(|_| !key.is_empty()) else { return Ok(()) };
    let mut keys = KeyTable::new(key.iter().map(|&column| first.batch.column(column).data_type()))?;
    let mut counts: Vec<i64> = Vec::new();
    for part in parts {
        let slots = keys.intern(&part.columns(key), part.len())?.slots;
        counts.resize(keys.len(), 0);
        slots.iter().enumerate().for_each(|(row, &slot)| counts[slot as usize] += part.weight(row));
    }
    let Some(slot) = counts.iter().position(|&count| count > 1) else { return Ok(()) };
    let named = |(&column, value): (&usize, ArrayRef)| {
        Ok(format!("{} = {}", first.batch.schema_ref().field(column).name(), array_value_to_string(&value, 0)?))
    };
    let values = key.iter().zip(keys.read(&[slot as u32])?).map(named).collect::<Result<Vec<_>>>()?;
    Err(Error::data(format!("duplicate primary key in {table}: {}", values.join(", ")))
        .with_hint("INSERT ... ON CONFLICT DO NOTHING or DO UPDATE says what becomes of such rows"))
}

impl<'a> Target<'a> {
    pub fn new(object: &'a Arc<Object>, feed: &'a mut Feed, transaction: Option<&'a mut Transaction>) -> Self {
        Self { object, feed, transaction, writes: Writes::default() }
    }

    pub fn into_writes(self) -> Writes {
        self.writes
    }

    pub fn key(&self) -> Vec<usize> {
        self.feed.plan.key.clone().unwrap_or_default()
    }

    /// All rows in memory or, with a `lookup`, those that have its keys. Weights are positive.
    pub fn rows(&mut self, lookup: Option<&Lookup>, now: Time) -> Result<Vec<Delta>> {
        let read = |contents: &mut Contents| match lookup {
            Some(Lookup(keys)) => Ok(vec![contents.with_keys(keys)?]),
            None => contents.all(),
        };
        let mut rows = self.feed.contents.as_mut().map(read).unwrap_or_else(|| self.feed.present_in_memory(now))?;
        let staged = self.transaction.as_mut().and_then(|transaction| transaction.0.get_mut(&self.object.id));
        match staged.filter(|staged| Arc::ptr_eq(&staged.object, self.object)) {
            Some(Staged { overlay: Some(overlay), .. }) => {
                for committed in &mut rows {
                    let own = overlay.counts_of(&committed.batch)?;
                    *committed =
                        reweighted(committed, |row| committed.weight(row) + own[row].min(0), |weight| weight > 0)?;
                }
                for own in read(overlay)? {
                    rows.push(reweighted(&own, |row| own.weight(row), |weight| weight > 0)?);
                }
            }
            Some(Staged { deltas, .. }) => {
                let mut watermark = self.feed.watermark;
                for stored in deltas {
                    rows.push(self.object.writable()?.admit(&stored.batch, &mut watermark)?);
                }
            }
            None => {}
        }
        Ok(rows)
    }

    /// The rows that have the keys of `rows`.
    pub fn rows_like(&mut self, rows: &Delta) -> Result<Delta> {
        Delta::concat(&self.rows(Some(&Lookup(rows.columns(&self.key()))), 0)?)
    }

    /// Adds rows that have the stored columns.
    pub fn insert(&mut self, stored: &RecordBatch) -> Result<()> {
        let mut watermark = self.feed.watermark;
        let delta = self.object.writable()?.admit(stored, &mut watermark)?;
        if self.feed.contents.is_some() {
            return self.change(delta);
        }
        if self.transaction.is_some() {
            return self.keep(stored.clone().into());
        }
        if watermark != self.feed.watermark {
            self.writes.note.watermarks.insert(self.object.name.qualified(), watermark);
        }
        self.keep(delta)
    }

    /// Changes a table by whole rows, the withdrawn ones first.
    pub fn change(&mut self, delta: Delta) -> Result<()> {
        let key = self.key();
        if !key.is_empty() && (0..delta.len()).any(|row| delta.weight(row) > 0) {
            check_keys(self.object, &key, &[&self.rows_like(&delta)?, &delta])?;
        }
        self.keep(delta)
    }

    fn keep(&mut self, delta: Delta) -> Result<()> {
        let Some(transaction) = &mut self.transaction else {
            self.writes.rows.push((self.object.name.qualified(), delta));
            return Ok(());
        };
        transaction.1.grow(bytes_of(&delta))?;
        let overlay = self.feed.contents.as_ref().map(Contents::emptied).transpose()?;
        let new = || Staged { object: self.object.clone(), deltas: Vec::new(), overlay };
        let staged = transaction.0.entry(self.object.id).or_insert_with(new);
        if !Arc::ptr_eq(&staged.object, self.object) {
            return Err(
                Error::sql(format!("{} was replaced during the transaction", self.object)).with_hint("ROLLBACK")
            );
        }
        staged.overlay.as_mut().map(|overlay| overlay.apply(&delta)).transpose()?;
        staged.deltas.push(delta);
        Ok(())
    }

    /// Makes a transaction's writes again, as one change to what is committed now.
    pub fn replay(&mut self, staged: Staged) -> Result<()> {
        let all = Delta::concat(&staged.deltas)?;
        let (Some(overlay), Some(contents)) = (&staged.overlay, &self.feed.contents) else {
            return self.insert(&all.batch);
        };
        if all.weights.is_none() {
            return self.change(all);
        }
        let net = overlay.read(&overlay.slots())?;
        let gone = reweighted(&net, |row| net.weight(row), |weight| weight < 0)?;
        if contents.counts_of(&gone.batch)?.iter().enumerate().any(|(row, count)| count + gone.weight(row) < 0) {
            return Err(Error::data(format!("another commit has changed rows of {} that it changes", self.object))
                .with_hint("run it again"));
        }
        self.change(Delta::concat(&[gone, reweighted(&net, |row| net.weight(row), |weight| weight > 0)?])?)
    }
}
