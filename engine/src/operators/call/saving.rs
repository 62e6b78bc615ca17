//! A call's saved table: its keys, what the TTL and the timers need, and then the operator's own state.
//!
//! The table's name carries the state version, so every table keeps one set of columns.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::datatypes::{Field, Schema};
use tailrace_udfs::host::BoundCall;

use super::Call;
use super::alarms::SavedTimers;
use crate::delta::batch_of;
use crate::error::{Error, Result};
use crate::state::{Purpose, Restored, Saver};
use crate::time::{ticks, timestamps};

pub const TIMER: &str = "_timer";
pub const HELD_ARRIVAL: &str = "_held_arrival";
pub const HELD_TIME: &str = "_held_time";

pub fn misfit(table: &str, call: &BoundCall) -> Error {
    Error::storage(format!("the saved table {table} does not fit the call of {call:?}"))
}

pub fn table_of(version: u32) -> String {
    if version == 1 { "state".into() } else { format!("state_v{version}") }
}

fn version_of(table: &str) -> Option<u32> {
    if table == "state" { Some(1) } else { table.strip_prefix("state_v")?.parse().ok() }
}

fn as_ticks(column: &ArrayRef) -> Int64Array {
    Int64Array::new(ticks(column), column.nulls().cloned())
}

impl Call {
    pub(super) fn save_states(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        if !matches!(saver.purpose, Purpose::Inspect) {
            self.outdated.drain(..).try_for_each(|(table, ids)| saver.target.remove(&table, ids))?;
        }
        let spec = &self.spec;
        let time_column = |name: &str, ticks: Int64Array| {
            let (_, values, nulls) = ticks.into_parts();
            (name.to_string(), timestamps(spec.input.field(spec.time.unwrap_or_default()).data_type(), values, nulls))
        };
        for piece in saver.pieces(&table_of(spec.call.signature().state_version), &mut self.keys.slots)? {
            let mut columns: Vec<_> = spec.names(&spec.keys).zip(self.keys.read(&piece.slots)?).collect();
            let mut states = piece.slots.clone();
            if let Some(lives) = &self.lives {
                let latest;
                (states, latest) = lives.read(&piece.slots);
                columns.push(time_column("_latest", latest));
            }
            if let Some(alarms) = &self.alarms {
                let (timers, held) = alarms.save(&self.instance, &states)?;
                columns.push(time_column(TIMER, timers.times));
                columns.push((HELD_ARRIVAL.into(), Arc::new(timers.rows)));
                columns.push(time_column(HELD_TIME, timers.held_times));
                columns.extend(spec.held_names().zip(held));
            }
            let names = spec.call.state_fields().iter().map(|field| field.name().clone());
            saver.write(piece, columns.into_iter().chain(names.zip(self.instance.save(&states)?)))?;
        }
        Ok(())
    }

    pub(super) fn restore_states(&mut self, table: &str, Restored { columns, ids }: Restored) -> Result<()> {
        let call = self.spec.call.clone();
        let misfit = || misfit(table, &call);
        let version = version_of(table).ok_or_else(misfit)?;
        let mut rest = &columns[..];
        let mut next = |count: usize| rest.split_off(..count).ok_or_else(misfit);

        let keys = self.keys.intern(next(self.spec.keys.len())?, ids.len())?.slots;
        if version == call.signature().state_version {
            self.keys.slots.adopt(&keys, &ids);
        } else {
            self.outdated.push((table.into(), ids.iter().copied().filter(|&id| id != 0).collect()));
        }
        let (mut states, mut latest) = (keys, None);
        if let Some(lives) = &mut self.lives {
            lives.enter(&mut states, latest.insert(as_ticks(&next(1)?[0])), None);
        }
        self.grow()?;
        if let Some(alarms) = &mut self.alarms {
            let saved = next(3)?;
            let timers =
                SavedTimers { times: as_ticks(&saved[0]), rows: as_ticks(&saved[1]), held_times: as_ticks(&saved[2]) };
            alarms.restore(&mut self.instance, &states, latest.as_ref(), (timers, next(self.spec.passed.len())?))?;
        }
        let fields =
            rest.iter().enumerate().map(|(at, column)| Field::new(at.to_string(), column.data_type().clone(), true));
        let state = batch_of(&Arc::new(Schema::new(fields.collect::<Vec<_>>())), rest.to_vec(), ids.len())?;
        Ok(self.instance.load(&states, &call.migrate(version, &state)?)?)
    }
}
