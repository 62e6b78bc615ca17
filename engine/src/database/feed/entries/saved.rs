//! Entries as the rows of a snapshot, each with columns that say which entry it belongs to.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, new_null_array};
use arrow::compute::partition;
use arrow::datatypes::{DataType, Int64Type, SchemaRef, TimeUnit};

use super::{Entries, Entry};
use crate::database::feed::FeedPlan;
use crate::delta::{BATCH_ROWS, Delta, batch_of, compacted};
use crate::error::{Error, Result};
use crate::state::{Purpose, Restored, Saver};
use crate::time::{END, START, Unit};

/// Bounds are saved in whole microseconds, rounded down, which keeps them true.
fn saved_unit() -> Unit {
    Unit::of(&DataType::Timestamp(TimeUnit::Microsecond, None))
}

impl Entries {
    /// Makes the snapshot hold just the entries from `position` on. `time_type` is that of the rows' watermarks.
    pub fn save(&mut self, table: &str, position: u64, time_type: &DataType, saver: &mut Saver<'_>) -> Result<()> {
        let Purpose::Snapshot(next_id) = saver.purpose else { return Ok(()) };
        let start = self.index_of(position);
        self.removed.extend(self.list.range_mut(..start).flat_map(|entry| std::mem::take(&mut entry.ids)));
        if !self.removed.is_empty() {
            saver.target.remove(table, self.removed.drain(..).flatten().collect())?;
        }
        let start = start.max(self.list.partition_point(|entry| entry.held.is_none()));
        let mut unsaved = self.list.range_mut(start..).filter(|entry| entry.ids.is_empty()).peekable();
        while unsaved.peek().is_some() {
            let (mut group, mut ids) = (Vec::<&Entry>::new(), Vec::new());
            while let Some(entry) = unsaved.next_if(|_| ids.len() < BATCH_ROWS) {
                let first = next_id.fetch_add(entry.rows as u64, Ordering::Relaxed);
                let own = first..first + entry.rows as u64;
                ids.extend(own.clone());
                entry.ids.push(own);
                group.push(entry);
            }
            saver.write_rows(table, saved_columns(&group, time_type)?, ids)?;
        }
        Ok(())
    }

    /// Takes saved rows back, in the order in which they were saved.
    pub fn restore(&mut self, plan: &FeedPlan, saved: Restored) -> Result<()> {
        let (all, of_entries) = saved_rows(&plan.schema, &saved.columns)?;
        let [numbers, commits, newest, bounds @ ..] = &of_entries[..] else { return Err(damaged()) };
        for rows in partition(&[Arc::new((*numbers).clone())])?.ranges() {
            let time = |column: &&Int64Array| saved_unit().time(column.value(rows.start));
            let ids = saved.ids[rows.clone()].chunk_by(|&id, &next| next == id + 1);
            let (commit, delta) =
                (commits.value(rows.start), all.take(&(rows.start as u32..rows.end as u32).collect())?);
            let delta = delta
                .with_columns(&plan.schema, delta.batch.columns().iter().map(compacted).collect::<Result<_>>()?)?;
            let entry = Entry {
                number: numbers.value(rows.start) as u64,
                ids: ids.map(|run| run[0]..run[0] + run.len() as u64).collect(),
                ..Entry::new(commit as u64, delta, bounds.iter().map(time).collect(), time(newest), plan.windows)
            };
            // An entry that spans batches comes back in parts, of which only the last may move time.
            let place = self.index_of(entry.number + 1);
            let before = place.checked_sub(1).map(|place| &mut self.list[place]);
            if let Some(part) = before.filter(|part| part.number == entry.number) {
                part.bounds = vec![START; part.bounds.len()].into();
            }
            self.insert(place, entry);
        }
        Ok(())
    }

    /// Ends a restore, by giving the entries their offsets.
    pub fn end_at(&mut self, end: u64, end_offset: u64) {
        let rows: u64 = self.list.iter().map(|entry| entry.rows as u64).sum();
        (self.end, self.end_offset) = (end, end_offset.saturating_sub(rows));
        for entry in &mut self.list {
            entry.offset = self.end_offset;
            self.end_offset = entry.offsets().end;
        }
    }
}

fn damaged() -> Error {
    Error::storage("a saved log does not have the columns of its definition")
}

/// The rows among saved columns, and the columns that describe their entries.
pub fn saved_rows<'a>(schema: &SchemaRef, saved: &'a [ArrayRef]) -> Result<(Delta, Vec<&'a Int64Array>)> {
    let (columns, rest) = saved.split_at_checked(schema.fields().len()).ok_or_else(damaged)?;
    let [watermarks, rest @ ..] = rest else { return Err(damaged()) };
    let numbers: Option<Vec<_>> = rest.iter().map(|column| column.as_primitive_opt::<Int64Type>()).collect();
    let Some([weights, of_entries @ ..]) = numbers.as_deref() else { return Err(damaged()) };
    let mut rows = Delta::weighted(batch_of(schema, columns.to_vec(), weights.len())?, weights.values().to_vec());
    rows.watermarks = Some(watermarks.clone()).filter(|marks| marks.null_count() < marks.len());
    Ok((rows, of_entries.to_vec()))
}

fn saved_columns(group: &[&Entry], time_type: &DataType) -> Result<Vec<(String, ArrayRef)>> {
    let all = Delta::concat(&group.iter().filter_map(|entry| entry.held.clone()).collect::<Vec<_>>())?;
    let of_entry = |name: String, value: &dyn Fn(&Entry) -> i64| {
        let values = group.iter().flat_map(|entry| std::iter::repeat_n(value(entry), entry.rows));
        (name, Arc::new(Int64Array::from_iter_values(values)) as ArrayRef)
    };
    let names = all.batch.schema_ref().fields().iter().map(|field| field.name().clone());
    let mut columns: Vec<_> = names.zip(all.batch.columns().iter().cloned()).collect();
    let watermarks = match &all.watermarks {
        Some(marks) => arrow::compute::cast(marks, time_type)?,
        None => new_null_array(time_type, all.len()),
    };
    columns.extend([
        ("_watermark".into(), watermarks),
        ("_weight".into(), Arc::new(Int64Array::from_iter_values((0..all.len()).map(|row| all.weight(row)))) as _),
        of_entry("_entry".into(), &|entry| entry.number as i64),
        of_entry("_commit".into(), &|entry| entry.commit as i64),
        of_entry("_newest_us".into(), &|entry| saved_unit().ceil(entry.newest)),
    ]);
    let bound = |index: usize| {
        of_entry(format!("_bound_{index}_us"), &|entry| match entry.bounds.get(index).copied().unwrap_or(START) {
            END => i64::MAX,
            time => saved_unit().floor(time).min(i64::MAX - 1),
        })
    };
    columns.extend((0..group[0].bounds.len()).map(bound));
    Ok(columns)
}
