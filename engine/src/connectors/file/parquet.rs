//! Reads Parquet: row groups are decoded side by side, each a portion at a time.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, TimeUnit};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, RowGroups, RowSelection,
};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::basic::Type;

use super::conform::{conform, json_lines};
use super::pages::GroupPages;
use super::piece::{Cursor, Ending, Piece, Portion, Spoiled, Step};
use super::plan::FilePlan;
use super::types;
use crate::connectors::OpenFile;
use crate::connectors::text::{Flaw, Refusal};
use crate::delta::BATCH_ROWS;
use crate::error::{Error, Result};
use crate::time::{self, Time, Unit, ticks, timestamps};

/// An open file and its footer.
pub struct Parquet {
    file: OpenFile,
    /// Reads text as views, and INT96 in microseconds, which reach any date.
    metadata: ArrowReaderMetadata,
    /// Reads INT96 in nanoseconds, which wrap around but have the last digits.
    fine: Option<ArrowReaderMetadata>,
    /// For each column, whether it holds INT96.
    legacy: Vec<bool>,
}

/// Whether a file that is to be Parquet has been written to its end.
pub fn is_complete(file: &OpenFile) -> Result<bool> {
    Ok(file.size() >= 12 && matches!(&file.read_range(file.size() - 4..file.size())?[..], b"PAR1" | b"PARE"))
}

impl Parquet {
    pub fn open(file: OpenFile) -> Result<Self> {
        if !is_complete(&file)? {
            let is_begun = b"PAR1".starts_with(&file.read_range(0..file.size().min(4))?);
            return Err(if is_begun {
                Error::data("it has no Parquet footer").with_hint("the file is cut short, or still being written")
            } else {
                Error::data("it is not a Parquet file").with_hint("set format to 'csv' or 'json' if it is text")
            });
        }
        let found = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new())?;
        let descriptor = found.parquet_schema();
        let mut legacy = vec![false; found.schema().fields().len()];
        for leaf in (0..descriptor.num_columns()).filter(|&leaf| descriptor.column(leaf).physical_type() == Type::INT96)
        {
            legacy.get_mut(descriptor.get_column_root_idx(leaf)).into_iter().for_each(|flag| *flag = true);
        }
        let hinted = |unit: TimeUnit| {
            let fields =
                found.schema().fields().iter().zip(&legacy).map(|(field, &legacy)| hint(field, legacy.then_some(unit)));
            let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields.collect::<Fields>())));
            ArrowReaderMetadata::try_new(found.metadata().clone(), options)
        };
        let fine = legacy.contains(&true).then(|| hinted(TimeUnit::Nanosecond)).transpose()?;
        let metadata = hinted(TimeUnit::Microsecond)
            .or_else(|error| if fine.is_some() { Err(error) } else { Ok(found.clone()) })?;
        Ok(Self { file, metadata, fine, legacy })
    }

    /// The columns as a source would have them.
    pub fn fields(&self) -> Result<Fields> {
        let field = |(column, field): (usize, &FieldRef)| {
            let data_type = match field.data_type() {
                DataType::Timestamp(_, zone) if self.has_nanoseconds(column)? => {
                    DataType::Timestamp(TimeUnit::Nanosecond, zone.clone())
                }
                other => types::declared(other),
            };
            Ok(Field::new(field.name(), data_type, true))
        };
        self.metadata.schema().fields().iter().enumerate().map(field).collect()
    }

    fn is_legacy_timestamp(&self, column: usize) -> bool {
        self.legacy[column] && matches!(self.metadata.schema().field(column).data_type(), DataType::Timestamp(..))
    }

    /// Whether the first values of an INT96 column are finer than microseconds.
    fn has_nanoseconds(&self, column: usize) -> Result<bool> {
        let Some(fine) =
            self.fine.as_ref().filter(|fine| self.is_legacy_timestamp(column) && fine.metadata().num_row_groups() > 0)
        else {
            return Ok(false);
        };
        let first = |metadata| {
            Ok::<_, Error>(self.reader(metadata, 0, &[column], 0..BATCH_ROWS, BATCH_ROWS)?.next().transpose()?)
        };
        let batches = first(&self.metadata)?.zip(first(fine)?);
        Ok(batches.is_some_and(|(coarse, fine)| {
            instants(coarse.column(0), fine.column(0)).flatten().any(|time| time % 1000 != 0)
        }))
    }

    fn reader(
        &self,
        metadata: &ArrowReaderMetadata,
        group: usize,
        columns: &[usize],
        rows: Range<usize>,
        batch_rows: usize,
    ) -> Result<ParquetRecordBatchReader> {
        let mask = ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied());
        let rows = rows.start..rows.end.min(metadata.metadata().row_group(group).num_rows() as usize);
        let levels =
            parquet_to_arrow_field_levels(metadata.parquet_schema(), mask.clone(), Some(metadata.schema().fields()))?;
        let pages = GroupPages::new(&self.file, metadata.metadata(), group, &mask)?;
        let selection = (rows != (0..pages.num_rows()))
            .then(|| RowSelection::from_consecutive_ranges([rows.clone()].into_iter(), pages.num_rows()));
        Ok(ParquetRecordBatchReader::try_new_with_row_groups(&levels, &pages, batch_rows.min(rows.len()), selection)?)
    }

    /// For each row group, whether its statistics put a column wholly outside `[from, to)`.
    fn outside(&self, column: usize, from: Time, to: Time) -> Option<Vec<bool>> {
        let field = self.metadata.schema().field(column);
        (matches!(field.data_type(), DataType::Timestamp(..)) && !self.legacy[column]).then_some(())?;
        let converter =
            StatisticsConverter::try_new(field.name(), self.metadata.schema(), self.metadata.parquet_schema()).ok()?;
        let groups = self.metadata.metadata().row_groups();
        let (least, most) = (converter.row_group_mins(groups).ok()?, converter.row_group_maxes(groups).ok()?);
        let time = |bounds: &ArrayRef, group| {
            bounds.is_valid(group).then(|| Unit::of(field.data_type()).time(ticks(bounds)[group]))
        };
        let is_outside = |group| {
            time(&most, group).is_some_and(|most| most < from) || time(&least, group).is_some_and(|least| least >= to)
        };
        Some((0..groups.len()).map(is_outside).collect())
    }

    /// The steps that read the rows after the first `passed`.
    pub fn steps(self, plan: FilePlan, passed: u64, portion: Portion) -> Result<Vec<Step>> {
        let fields = self.metadata.schema().fields().clone();
        let mut places = plan.find(&fields.iter().map(|field| field.name()).collect::<Vec<_>>(), false)?;
        let outside = plan.plan.time_range.and_then(|(index, from, to)| {
            self.outside(places[plan.inside.iter().position(|column| column.index == index)?]?, from, to)
        });
        for (place, column) in places.iter_mut().zip(&plan.inside) {
            let can_be_bad =
                |at: usize| self.legacy[at] || types::declared(fields[at].data_type()) != *column.field.data_type();
            *place = place.filter(|&at| column.is_wanted || (plan.plan.columns.skips_bad_rows && can_be_bad(at)));
        }
        let mut read: Vec<_> = places.iter().flatten().copied().collect();
        read.sort_unstable();
        let legacy = read.iter().copied().filter(|&column| self.is_legacy_timestamp(column)).collect();
        let sizes = self.metadata.metadata().row_groups().iter().map(|group| u64::try_from(group.num_rows()).ok());
        let sizes: Vec<_> = sizes.collect::<Option<_>>().ok_or_else(|| Error::data("its footer is damaged"))?;
        let rows = sizes.iter().fold(0, |sum: u64, &size| sum.saturating_add(size));
        let is_small = self.file.size() <= 1 << 20 && sizes.len() == 1;
        let scan = Arc::new(Scan { parquet: self, plan, places, read, legacy, rows, portion });
        let (mut steps, mut first) = (vec![], 0_u64);
        for (group, size) in sizes.into_iter().enumerate() {
            let (scan, start, end) = (scan.clone(), first, first.saturating_add(size));
            if end > passed.max(start) && outside.as_ref().is_none_or(|outside| !outside[group]) {
                let bytes = scan.portion_of(end - start, scan.row_bytes(group));
                let work = move || scan.group_steps(group, start, passed.max(start)..end);
                if is_small { steps.extend(work()?) } else { steps.push(Step::work(bytes, work)) }
            }
            first = end;
        }
        steps.push(Step::Done(Ending::Whole, Cursor { offset: 0, passed: rows }));
        Ok(steps)
    }
}

/// The field as it is to be decoded: text as views, without dictionaries, and any INT96 in `legacy` units.
fn hint(field: &FieldRef, legacy: Option<TimeUnit>) -> FieldRef {
    let data_type = match (field.data_type(), legacy) {
        (DataType::Dictionary(_, values), _) => {
            return hint(&Field::clone(field).with_data_type(*values.clone()).into(), legacy);
        }
        (DataType::Utf8 | DataType::LargeUtf8, _) => DataType::Utf8View,
        (DataType::Timestamp(TimeUnit::Nanosecond, zone), Some(unit)) => DataType::Timestamp(unit, zone.clone()),
        (DataType::Timestamp(_, zone), Some(unit @ TimeUnit::Nanosecond)) => DataType::Timestamp(unit, zone.clone()),
        (DataType::Struct(fields), _) => {
            DataType::Struct(fields.iter().map(|field| hint(field, legacy.filter(is_coarse))).collect())
        }
        (DataType::List(item), _) => DataType::List(hint(item, legacy.filter(is_coarse))),
        _ => return field.clone(),
    };
    Field::clone(field).with_data_type(data_type).into()
}

fn is_coarse(unit: &TimeUnit) -> bool {
    *unit != TimeUnit::Nanosecond
}

/// The instants of an INT96 column, from its reading in a coarse unit and that in nanoseconds, which wraps around.
fn instants<'a>(coarse: &'a ArrayRef, fine: &ArrayRef) -> impl Iterator<Item = Option<Time>> + use<'a> {
    let (unit, whole, wrapped) = (Unit::of(coarse.data_type()).nanos(), ticks(coarse), ticks(fine));
    (0..coarse.len()).map(move |row| {
        let time = Time::from(whole[row]) * unit;
        coarse.is_valid(row).then(|| time + Time::from(wrapped[row].wrapping_sub(time as i64)))
    })
}

/// An INT96 column as timestamps of the type `to`.
fn legacy_timestamps(coarse: &ArrayRef, fine: &ArrayRef, to: &DataType, flaws: &mut Vec<Flaw>) -> ArrayRef {
    let unit = Unit::of(to).nanos();
    let exactly = instants(coarse, fine).map(Option::unwrap_or_default).enumerate().map(|(row, time)| {
        i64::try_from(time / unit).ok().filter(|_| time % unit == 0).unwrap_or_else(|| {
            flaws.push(Flaw { row, problem: Refusal::Inexact.problem(time::instant(time).as_bytes(), to) });
            0
        })
    });
    timestamps(to, exactly.collect::<Vec<_>>(), coarse.nulls().cloned())
}

/// What the row groups of a file share.
struct Scan {
    parquet: Parquet,
    plan: FilePlan,
    /// For each column inside the file that is read, its place there.
    places: Vec<Option<usize>>,
    /// Those places in order, and the INT96 timestamps among them.
    read: Vec<usize>,
    legacy: Vec<usize>,
    rows: u64,
    portion: Portion,
}

impl Scan {
    /// About how much a row of this row group takes when it is decoded.
    fn row_bytes(&self, group: usize) -> usize {
        let (descriptor, group) =
            (self.parquet.metadata.parquet_schema(), self.parquet.metadata.metadata().row_group(group));
        let is_read = |leaf: usize| self.read.binary_search(&descriptor.get_column_root_idx(leaf)).is_ok();
        let chunks = group.columns().iter().enumerate().filter(|(leaf, _)| is_read(*leaf));
        let bytes = chunks.map(|(_, chunk)| {
            let stored = (chunk.uncompressed_size() / group.num_rows().max(1)).clamp(0, 1 << 30) as usize;
            if chunk.column_type() == Type::BYTE_ARRAY { 16 + stored } else { stored.max(8) }
        });
        bytes.sum::<usize>().max(8)
    }

    /// Decodes `rows` of the row group that starts at row `first`. A large one is decoded in parts side by side.
    fn group_steps(self: Arc<Self>, group: usize, first: u64, rows: Range<u64>) -> Result<Vec<Step>> {
        let (count, row_bytes, parquet) = (rows.end - rows.start, self.row_bytes(group), &self.parquet);
        let mut parts = count.saturating_mul(row_bytes as u64) / (self.portion.bytes as u64 / 2).max(1);
        if parts > 2 && self.portion.pool.threads() > 1 && parquet.file.is_local() {
            let mask = ProjectionMask::roots(parquet.metadata.parquet_schema(), self.read.iter().copied());
            parts =
                parts.min(GroupPages::new(&parquet.file, parquet.metadata.metadata(), group, &mask)?.most_parts(&mask));
        } else {
            parts = 1;
        }
        if parts < 2 {
            return Lane::new(self, group, first, rows)?.next();
        }
        let size = count.div_ceil(parts);
        let part = |start: u64| {
            let (scan, end) = (self.clone(), rows.end.min(start + size));
            Step::work(self.portion_of(size, row_bytes), move || Lane::new(scan, group, first, start..end)?.next())
        };
        Ok(rows.clone().step_by(size as usize).map(part).collect())
    }

    /// How many bytes the next work on a row group decodes, when `rows` of it are left.
    fn portion_of(&self, rows: u64, row_bytes: usize) -> usize {
        rows.saturating_mul(row_bytes as u64).min(self.portion.bytes as u64) as usize
    }
}

/// Rows of a row group that are being decoded.
struct Lane {
    scan: Arc<Scan>,
    group: usize,
    /// From the first row of the group to the last that is wanted.
    rows: Range<u64>,
    passed: u64,
    row_bytes: usize,
    reader: ParquetRecordBatchReader,
    fine: Option<ParquetRecordBatchReader>,
}

impl Lane {
    fn new(scan: Arc<Scan>, group: usize, first: u64, wanted: Range<u64>) -> Result<Self> {
        let (rows, passed) = (first..wanted.end, wanted.start);
        let (parquet, row_bytes) = (&scan.parquet, scan.row_bytes(group));
        let batch_rows = (scan.portion.bytes / row_bytes).clamp(256, BATCH_ROWS / 2);
        let left = (passed - rows.start) as usize..(rows.end - rows.start) as usize;
        let reader = parquet.reader(&parquet.metadata, group, &scan.read, left.clone(), batch_rows)?;
        let fine = parquet.fine.as_ref().filter(|_| !scan.legacy.is_empty());
        let fine = fine.map(|fine| parquet.reader(fine, group, &scan.legacy, left, batch_rows)).transpose()?;
        Ok(Self { scan, group, rows, passed, row_bytes, reader, fine })
    }

    fn next(mut self) -> Result<Vec<Step>> {
        let (mut steps, mut bytes) = (vec![], 0);
        while self.passed < self.rows.end {
            // With nobody to decode ahead, a batch is best used while it is in the cache.
            if !steps.is_empty() && (bytes >= self.scan.portion.bytes || self.scan.portion.pool.threads() == 1) {
                let bytes = self.scan.portion_of(self.rows.end - self.passed, self.row_bytes);
                steps.push(Step::work(bytes, || self.next()));
                break;
            }
            let short = || Error::data("a row group has fewer rows than its footer says");
            let batch = self.reader.next().ok_or_else(short)?.map_err(damaged)?;
            let fine = self.fine.as_mut().map(|fine| fine.next().ok_or_else(short)?.map_err(damaged)).transpose()?;
            let mut piece = self.piece(&batch, fine.as_ref())?;
            piece.bytes = piece.bytes.max(self.row_bytes * batch.num_rows());
            self.passed += batch.num_rows() as u64;
            bytes += piece.bytes;
            steps.push(Step::Rows(piece));
        }
        Ok(steps)
    }

    fn piece(&self, batch: &RecordBatch, fine: Option<&RecordBatch>) -> Result<Piece> {
        let Scan { parquet, plan, places, read, legacy, .. } = &*self.scan;
        let (mut columns, mut spoiled) = (vec![], vec![]);
        for (inside, place) in plan.inside.iter().zip(places) {
            let (name, to, mut flaws) = (inside.field.name(), inside.field.data_type(), vec![]);
            let among = |columns: &[usize]| columns.binary_search(place.as_ref()?).ok();
            columns.push(match (among(read).map(|at| batch.column(at)), fine.zip(among(legacy)), to) {
                (None, ..) => None,
                (Some(coarse), Some((fine, at)), DataType::Timestamp(..)) => {
                    Some(legacy_timestamps(coarse, fine.column(at), to, &mut flaws))
                }
                (Some(column), ..) => {
                    Some(conform(column, to, &mut flaws).map_err(|error| error.context(format!("column {name}")))?)
                }
            });
            spoiled.extend(flaws.into_iter().map(|Flaw { row, problem }| Spoiled {
                row,
                column: Some(name.clone()),
                problem,
            }));
        }
        let share = (self.passed + batch.num_rows() as u64) as f64 / self.scan.rows as f64;
        let progress = (share * parquet.file.size() as f64) as u64;
        let piece = Piece::rows(plan.batch(&columns, batch.num_rows())?, plan.name.clone(), self.passed, progress);
        let whole = if spoiled.is_empty() { None } else { self.whole_rows(batch.num_rows()) };
        piece.without(spoiled, |row| {
            json_lines(&whole.as_ref().unwrap_or(batch).slice(row, 1)).unwrap_or_default().trim_end().to_string()
        })
    }

    /// The next rows with all their columns, to keep the bad ones among them.
    fn whole_rows(&self, rows: usize) -> Option<RecordBatch> {
        let (parquet, first) = (&self.scan.parquet, (self.passed - self.rows.start) as usize);
        let all = Vec::from_iter(0..parquet.legacy.len());
        let batch = parquet.reader(&parquet.metadata, self.group, &all, first..first + rows, rows).ok()?.next()?.ok();
        batch.filter(|batch| batch.num_rows() == rows)
    }
}

fn damaged(error: arrow::error::ArrowError) -> Error {
    Error::from(error).reworded(|message| {
        format!("a page cannot be read: {}", message.trim_start_matches("Parquet argument error: "))
    })
}
