//! What a reader makes of every file: which columns it reads, and how they become a batch.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray, UInt32Array, new_null_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use parking_lot::Mutex;

use super::format::Formats;
use super::types;
use crate::connectors::ReadRequest;
use crate::connectors::text::{Mark, Order, Spelling, match_names, read_words};
use crate::delta::batch_of;
use crate::error::{Error, Result};
use crate::time::Time;

pub const FILE_COLUMN: &str = "_file";

/// The spellings that inference found are kept in the schema's metadata, under `spelling.COLUMN`.
const SPELLINGS: [(&str, Spelling); 4] = [
    ("day first", Spelling { mark: None, order: Some(Order::DayFirst) }),
    ("month first", Spelling { mark: None, order: Some(Order::MonthFirst) }),
    ("decimal point", Spelling { mark: Some(Mark::Point), order: None }),
    ("decimal comma", Spelling { mark: Some(Mark::Comma), order: None }),
];

pub fn spelling_entry(column: &str, spelling: Spelling) -> Option<(String, String)> {
    let (word, _) = SPELLINGS.iter().find(|(_, known)| *known == spelling)?;
    Some((format!("spelling.{column}"), word.to_string()))
}

/// A source's columns, and how its files are written.
#[derive(Debug, Clone)]
pub struct Columns {
    pub schema: SchemaRef,
    pub stored: usize,
    pub formats: Formats,
    /// Then whether a row is bad must not depend on which columns are wanted.
    pub skips_bad_rows: bool,
}

impl Columns {
    pub fn new(stored: &Schema, formats: Formats, skips_bad_rows: bool, has_file: bool) -> Self {
        let field = |field: &FieldRef| Field::new(field.name(), types::declared(field.data_type()), true);
        let mut fields: Vec<_> = stored.fields().iter().map(field).collect();
        if has_file && !fields.iter().any(|field| field.name().eq_ignore_ascii_case(FILE_COLUMN)) {
            fields.push(Field::new(FILE_COLUMN, DataType::Utf8View, true));
        }
        let schema = Arc::new(Schema::new_with_metadata(fields, stored.metadata().clone()));
        Self { schema, stored: stored.fields().len(), formats, skips_bad_rows }
    }

    pub fn spelling(&self, column: &str) -> Spelling {
        let word = self.schema.metadata().get(&format!("spelling.{column}"));
        SPELLINGS
            .iter()
            .find(|(known, _)| word.is_some_and(|word| word == known))
            .map_or_else(Spelling::default, |known| known.1)
    }
}

#[derive(Debug)]
pub struct Plan {
    pub columns: Columns,
    wanted: Vec<usize>,
    output: SchemaRef,
    /// Whether input that is half written waits.
    pub follows: bool,
    pub time_range: Option<(usize, Time, Time)>,
    /// What a warning has been given about.
    warned: Mutex<HashSet<String>>,
}

/// The plan for one file.
#[derive(Debug)]
pub struct FilePlan {
    pub plan: Arc<Plan>,
    pub name: Arc<str>,
    /// The stored columns that no folder supplies.
    pub inside: Vec<Inside>,
    /// For each column of the source, its one value where the path gives it.
    constants: Vec<Option<ArrayRef>>,
}

#[derive(Debug)]
pub struct Inside {
    /// Its place in the source's schema.
    pub index: usize,
    pub field: FieldRef,
    pub is_wanted: bool,
}

impl Plan {
    pub fn new(columns: Columns, request: &ReadRequest) -> Result<Self> {
        let output = Arc::new(Schema::new(columns.schema.project(&request.columns)?.fields));
        let (wanted, follows) = (request.columns.clone(), request.follow || request.until_caught_up);
        Ok(Self { columns, wanted, output, follows, time_range: request.time_range, warned: Mutex::default() })
    }

    /// Gives a warning, unless there has been one on this `subject`.
    pub fn warn_once(&self, subject: String, warning: impl FnOnce() -> String) {
        if self.warned.lock().insert(subject) {
            tracing::warn!("{}", warning());
        }
    }

    pub fn for_file(self: &Arc<Self>, name: &Arc<str>, folders: &[(String, Option<String>)]) -> Result<FilePlan> {
        let fields = &self.columns.schema.fields()[..self.columns.stored];
        let names: Vec<_> = fields.iter().map(|field| field.name()).collect();
        let places = match_names(&names, &folders.iter().map(|(column, _)| column).collect::<Vec<_>>());
        let (mut inside, mut constants) = (vec![], vec![]);
        for (index, (field, place)) in fields.iter().zip(places).enumerate() {
            let is_wanted = self.wanted.contains(&index);
            let read =
                place.filter(|_| is_wanted).map(|place| read_words([folders[place].1.as_deref()], field.data_type()));
            if let Some(flaw) = read.as_ref().and_then(|(_, flaws)| flaws.first()) {
                return Err(Error::data(format!("its folder gives {}, but {}", field.name(), flaw.problem.reason))
                    .with_hint("declare the column as TEXT"));
            }
            constants.push(read.map(|(value, _)| value));
            inside.extend(place.is_none().then(|| Inside { index, field: field.clone(), is_wanted }));
        }
        constants.push(Some(Arc::new(StringViewArray::from_iter_values([name]))));
        Ok(FilePlan { plan: self.clone(), name: name.clone(), inside, constants })
    }
}

impl FilePlan {
    pub fn names(&self) -> Vec<&str> {
        self.inside.iter().map(|column| column.field.name().as_str()).collect()
    }

    /// For each column [inside](Self::inside), its place among those that the file has. Warns of those it lacks, and
    /// refuses a file that lacks them all unless its `records_vary`.
    pub fn find(&self, present: &[impl AsRef<str>], records_vary: bool) -> Result<Vec<Option<usize>>> {
        let places = match_names(&self.names(), present);
        let spare = || (0..present.len()).filter(|&at| !places.contains(&Some(at))).map(|at| present[at].as_ref());
        if !records_vary && !places.is_empty() && !present.is_empty() && places.iter().all(Option::is_none) {
            let list = |names: Vec<&str>| crate::connectors::text::shown(names.join(", ").as_bytes());
            return Err(Error::data(format!(
                "it has the columns {}, and none of {}",
                list(spare().collect()),
                list(self.names())
            ))
            .with_hint(
                "columns are matched by name; to take those of CSV in order, set header = false and skip = 1, \
                 and for plain text format = 'lines'",
            ));
        }
        for (column, _) in self.inside.iter().zip(&places).filter(|(column, place)| column.is_wanted && place.is_none())
        {
            let name = column.field.name();
            let near = tailrace_sql::nearest(name, spare()).map(|near| format!("; it has {}", near.escape_debug()));
            if !present.is_empty() && (!records_vary || near.is_some() || places.iter().all(Option::is_none)) {
                self.plan.warn_once(format!("missing {name}"), || {
                    format!("{} has no column {name}, so that is NULL there{}", self.name, near.unwrap_or_default())
                });
            }
        }
        Ok(places)
    }

    /// The wanted columns, given those that were read from [inside](Self::inside) the file.
    pub fn batch(&self, read: &[Option<ArrayRef>], rows: usize) -> Result<RecordBatch> {
        let column = |&index: &usize| match (
            &self.constants[index],
            self.inside.binary_search_by_key(&index, |column| column.index),
        ) {
            (Some(value), _) => Ok(take(value, &UInt32Array::from_value(0, rows), None)?),
            (None, Ok(place)) if read[place].is_some() => Ok(read[place].clone().expect("it is there")),
            _ => Ok(new_null_array(self.plan.columns.schema.field(index).data_type(), rows)),
        };
        batch_of(&self.plan.output, self.plan.wanted.iter().map(column).collect::<Result<_>>()?, rows)
    }
}
