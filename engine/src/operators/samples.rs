//! Random inputs for the tests of the joins, top-N and window functions.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, TimestampMillisecondArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use rand::prelude::*;

use super::testing::Event;
use crate::delta::Delta;
use crate::time::{END, START, Time};

pub const KEY: usize = 0;
pub const VALUE: usize = 1;
/// The time as a number, for outputs to show. The batch has it as a timestamp too, in column [`TIME`].
pub const TICKS: usize = 2;
pub const TIME: usize = 3;
pub const MILLISECOND: Time = 1_000_000;

pub type Row = [Option<i64>; 3];

pub fn schema() -> SchemaRef {
    let time = Field::new("t", DataType::Timestamp(TimeUnit::Millisecond, None), true);
    let numbers = ["k", "v", "n"].map(|name| Field::new(name, DataType::Int64, true));
    Arc::new(Schema::new(numbers.into_iter().chain([time]).collect::<Vec<_>>()))
}

pub fn schema_of(types: impl IntoIterator<Item = DataType>) -> SchemaRef {
    let fields = types.into_iter().enumerate().map(|(at, data_type)| Field::new(format!("c{at}"), data_type, true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

pub fn batch(rows: &[Row]) -> RecordBatch {
    let numbers = (0..3).map(|at| Arc::new(rows.iter().map(|row| row[at]).collect::<Int64Array>()) as ArrayRef);
    let times: ArrayRef = Arc::new(rows.iter().map(|row| row[TICKS]).collect::<TimestampMillisecondArray>());
    RecordBatch::try_new(schema(), numbers.chain([times]).collect()).unwrap()
}

pub fn text(values: impl IntoIterator<Item = Option<i64>>) -> String {
    let each = values.into_iter().map(|value| value.map_or("NULL".to_string(), |value| value.to_string()));
    each.collect::<Vec<_>>().join("|")
}

pub fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort();
    rows
}

/// A number below `bound`, or now and then NULL.
pub fn below(random: &mut StdRng, bound: i64) -> Option<i64> {
    random.random_bool(0.92).then(|| random.random_range(0..bound))
}

/// Changes to some inputs, with marks between.
pub struct History {
    pub events: Vec<Event>,
    /// Each input's rows at each mark, the last of which is at the end.
    pub contents: Vec<Vec<Vec<Row>>>,
}

/// With `clocked`, each input's watermark rises and no change comes before it. Otherwise it only tells of the end.
pub fn history(random: &mut StdRng, changing: &[bool], clocked: bool) -> History {
    let (mut events, mut contents) = (Vec::new(), Vec::new());
    let (mut rows, mut now) = (vec![Vec::<Row>::new(); changing.len()], vec![Some(0); changing.len()]);
    let (keys, values) = (random.random_range(1..6), random.random_range(1..12));
    for _ in 0..14 {
        let input = random.random_range(0..changing.len());
        let Some(bound) = now[input] else { continue };
        let (mut changed, mut weights, own) = (Vec::new(), Vec::new(), &mut rows[input]);
        let withdrawing = if changing[input] { random.random_range(0.0..0.9) } else { 0.0 };
        for _ in 0..random.random_range(0..10) {
            let open = (0..own.len()).filter(|&at| own[at][TICKS].is_none_or(|time| time >= bound));
            if let Some(at) = open.choose(random).filter(|_| random.random_bool(withdrawing)) {
                changed.push(own.swap_remove(at));
                weights.push(-1);
            } else {
                let row = [below(random, keys), below(random, values), below(random, 3).map(|ahead| bound + ahead)];
                let copies = if changing[input] && random.random_bool(0.2) { 2 } else { 1 };
                own.extend(std::iter::repeat_n(row, copies));
                changed.push(row);
                weights.push(copies as i64);
            }
        }
        events.push(Event::Rows(input, Delta::weighted(batch(&changed), weights)));
        now[input] = random.random_bool(0.93).then(|| bound + i64::from(clocked && random.random_bool(0.5)));
        let watermark =
            |now: &Option<i64>| now.map_or(END, |now| if clocked { Time::from(now) * MILLISECOND } else { START });
        events.push(Event::Watermarks(now.iter().map(watermark).collect()));
        if random.random_bool(0.4) {
            events.push(Event::Mark);
            contents.push(rows.clone());
        }
    }
    events.push(Event::Mark);
    contents.push(rows);
    History { events, contents }
}
