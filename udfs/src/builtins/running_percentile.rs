//! `running_percentile`: a percentile of each key's values so far, from a histogram of bounded size.
//!
//! The first values are simply kept. Then each distinct value gets a bucket, so answers are still exact.
//! When there are too many buckets, a pass merges light neighbours, leaving them finer toward the two ends as a
//! t-digest does; a bucket that grows too heavy is split again. Buckets never overlap, so a cursor can stay on the one
//! with the answer and move a step at a time.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, exec_err};

use super::few_values::FewValues;
use super::number::numeric_argument;
use crate::record::read_state;
use crate::slots::{Kernel, Slots, Table};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Record, Rows};

const MOST_BUCKETS: usize = 500;
/// A merged bucket at the quantile `q` holds at most `STEP * sqrt(q * (1 - q))` of the values.
const STEP: f64 = 1.0 / 64.0;

/// A histogram as it is saved: its buckets' lows, highs and counts.
type Saved = (Vec<f64>, Vec<f64>, Vec<u64>);

pub struct RunningPercentile;

impl CallOperator for RunningPercentile {
    fn signature(&self) -> CallSignature {
        let description = "The percentile p (0 to 1) of x so far, interpolated as by percentile_cont: exact up to 500 \
                           distinct values, then estimated in 12 KB.";
        CallSignature::new("running_percentile", description).per_row("x").constant("p").columns(["running_percentile"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        numeric_argument(arguments, "x")?;
        let p = arguments.float("p")?;
        if !(0.0..=1.0).contains(&p) {
            return Err(arguments.must_be("p", format_args!("between 0 and 1, such as 0.95, not {p}")));
        }
        Ok(Binding::new(move |_| Slots::new(Percentile { p }))
            .arguments([DataType::Float64])
            .columns([DataType::Float64])
            .state(["lows", "highs", "counts"].into_iter().zip(Saved::data_types())))
    }
}

struct Percentile {
    p: f64,
}

#[derive(Clone, Copy)]
struct Bucket {
    low: f64,
    high: f64,
    count: u64,
}

/// What is known of one key. Aligned so that a row touches two cache lines.
#[repr(align(64))]
enum Values {
    /// No more than [`MOST_BUCKETS`].
    Few(FewValues),
    Many(Histogram),
}

impl Default for Values {
    fn default() -> Self {
        Self::Few(FewValues::default())
    }
}

#[derive(Default)]
struct Histogram {
    buckets: Vec<Bucket>,
    count: u64,
    cursor: usize,
    /// How many values are in the buckets before the cursor.
    below: u64,
}

impl Bucket {
    /// The value at `rank` within the bucket, taking its values as evenly spread.
    fn at(&self, rank: u64) -> f64 {
        between(self.low, self.high, rank as f64 / (self.count - 1).max(1) as f64)
    }

    /// Its values below, at and above `value`, with `value` added.
    fn split(self, value: f64) -> impl Iterator<Item = Self> {
        let count_while = |holds: fn(Ordering) -> bool| {
            let (mut low, mut high) = (0, self.count);
            while low < high {
                let middle = low.midpoint(high);
                if holds(self.at(middle).total_cmp(&value)) { low = middle + 1 } else { high = middle }
            }
            low
        };
        let (below, through) = (count_while(Ordering::is_lt), count_while(Ordering::is_le));
        let parts = [
            Self { low: self.low, high: self.at(below.saturating_sub(1)), count: below },
            Self { low: value, high: value, count: through.saturating_sub(below) + 1 },
            Self { low: self.at(through), high: self.high, count: self.count - through.max(below) },
        ];
        parts.into_iter().filter(|part| part.count > 0)
    }
}

fn between(low: f64, high: f64, fraction: f64) -> f64 {
    let value = low + (high - low) * fraction;
    if value.is_finite() && fraction < 1.0 {
        value
    } else if fraction < 0.5 {
        low
    } else {
        high
    }
}

/// Where the percentile `p` lies among `count` values: a rank, and how far toward the next.
#[inline]
fn position(p: f64, count: u64) -> Option<(u64, f64)> {
    let last = count.checked_sub(1)? as i64;
    let position = p * last as f64;
    let rank = (position as i64).min(last);
    Some((rank as u64, position - rank as f64))
}

impl Values {
    fn buckets(&self) -> Vec<Bucket> {
        let bucket = |equal: &[f64]| Bucket { low: equal[0], high: equal[0], count: equal.len() as u64 };
        match self {
            Self::Few(few) => few.sorted().chunk_by(|a, b| a.to_bits() == b.to_bits()).map(bucket).collect(),
            Self::Many(histogram) => histogram.buckets.clone(),
        }
    }

    #[inline]
    fn add(&mut self, value: f64, p: f64) {
        let value = if value.is_nan() { f64::NAN } else { value };
        match self {
            Self::Few(few) if few.len() < MOST_BUCKETS => few.add(value, (p * few.len() as f64) as usize),
            Self::Few(_) => {
                let mut histogram = Histogram::new(self.buckets());
                histogram.add(value);
                *self = Self::Many(histogram);
            }
            Self::Many(histogram) => histogram.add(value),
        }
    }

    #[inline]
    fn percentile(&mut self, p: f64) -> Option<f64> {
        match self {
            Self::Few(few) => {
                let (rank, fraction) = position(p, few.len() as u64)?;
                let (low, high) = few.at(rank as usize);
                Some(between(low, high, fraction))
            }
            Self::Many(histogram) => histogram.percentile(p),
        }
    }
}

impl Histogram {
    fn new(buckets: Vec<Bucket>) -> Self {
        Self { count: buckets.iter().map(|bucket| bucket.count).sum(), buckets, ..Self::default() }
    }

    fn add(&mut self, value: f64) {
        let index = self.buckets.partition_point(|bucket| bucket.high.total_cmp(&value).is_lt());
        self.count += 1;
        let (length, before_cursor) = (self.buckets.len(), index < self.cursor);
        // Buckets are spaced by the arcsine of the quantile, so this is about twice what merging would allow here.
        let place = (index as f64 + 0.5) / length as f64;
        let heaviest = self.count as f64 * STEP * 4.0 * place * (1.0 - place);
        match self.buckets.get_mut(index).filter(|bucket| bucket.low.total_cmp(&value).is_le()) {
            Some(bucket) if bucket.low == bucket.high || (bucket.count as f64) < heaviest => bucket.count += 1,
            Some(&mut bucket) => drop(self.buckets.splice(index..=index, bucket.split(value))),
            None => self.buckets.insert(index, Bucket { low: value, high: value, count: 1 }),
        }
        if before_cursor {
            self.cursor += self.buckets.len() - length;
            self.below += 1;
        }
        if self.buckets.len() > MOST_BUCKETS {
            self.compact();
        }
    }

    /// Any two neighbours that remain span more than one step of the arcsine scale, so at most 403 buckets do.
    #[cold]
    fn compact(&mut self) {
        let (total, mut before) = (self.count as f64, 0);
        self.buckets.dedup_by(|next, kept| {
            let together = kept.count + next.count;
            let middle = (before as f64 + together as f64 / 2.0) / total;
            let merge = together as f64 <= total * STEP * (middle * (1.0 - middle)).sqrt();
            if merge {
                (kept.high, kept.count) = (next.high, together);
            } else {
                before += kept.count;
            }
            merge
        });
        (self.cursor, self.below) = (0, 0);
    }

    fn percentile(&mut self, p: f64) -> Option<f64> {
        let (rank, fraction) = position(p, self.count)?;
        while rank < self.below {
            self.cursor -= 1;
            self.below -= self.buckets[self.cursor].count;
        }
        while rank >= self.below + self.buckets[self.cursor].count {
            self.below += self.buckets[self.cursor].count;
            self.cursor += 1;
        }
        let (bucket, within) = (&self.buckets[self.cursor], rank - self.below);
        let next = match self.buckets.get(self.cursor + 1) {
            _ if within + 1 < bucket.count => bucket.at(within + 1),
            Some(next) => next.low,
            None => bucket.high,
        };
        Some(between(bucket.at(within), next, fraction))
    }
}

impl Kernel for Percentile {
    type Slot = Values;

    fn process(&self, table: &mut Table<Values>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let values = rows.slots.iter().zip(rows.arguments[0].as_primitive::<Float64Type>());
        let percentiles = values.enumerate().map(|(row, (&slot, value))| {
            table.look_further(rows.slots, row, |_, values| {
                if let Values::Few(few) = values {
                    few.prefetch();
                }
            });
            table.update(self, slot, |values| {
                if let Some(value) = value {
                    values.add(value, self.p);
                }
                values.percentile(self.p)
            })
        });
        Ok(vec![Arc::new(percentiles.collect::<Float64Array>())])
    }

    fn save(&self, slots: &[&Values]) -> Result<Vec<ArrayRef>> {
        let parts = |slot: &&Values| slot.buckets().iter().map(|it| (it.low, it.high, it.count)).collect();
        Ok(Saved::write_rows(slots.iter().map(parts).collect::<Vec<Saved>>().iter().map(Some)))
    }

    fn load(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<Values>> {
        let slots = read_state::<Saved>(columns, rows)?.into_iter().map(|(lows, highs, counts)| {
            if lows.len() != counts.len() || highs.len() != counts.len() || counts.contains(&0) {
                return exec_err!("its saved histogram is damaged");
            }
            let buckets = (0..counts.len()).map(|at| Bucket { low: lows[at], high: highs[at], count: counts[at] });
            if counts.iter().sum::<u64>() > MOST_BUCKETS as u64 {
                return Ok(Values::Many(Histogram::new(buckets.collect())));
            }
            let values = buckets.flat_map(|bucket| std::iter::repeat_n(bucket.low, bucket.count as usize));
            Ok(Values::Few(values.collect::<Vec<_>>().into()))
        });
        slots.collect()
    }

    fn heap_bytes(slot: &Values) -> usize {
        match slot {
            Values::Few(few) => few.heap_bytes(),
            Values::Many(histogram) => histogram.buckets.capacity() * size_of::<Bucket>(),
        }
    }
}
