//! Parses the blocks of one file into the columns that are wanted.

use arrow::array::ArrayRef;
use arrow::datatypes::FieldRef;

use super::cells::{Flaw, Record};
use super::convert::{Converter, Spelling};
use super::json::Keys;
use super::layout::{Layout, Shape};
use super::{Problem, Settings, Survey, match_names};

/// A stored column of the source.
#[derive(Debug, Clone)]
pub struct Target {
    pub field: FieldRef,
    pub is_read: bool,
    /// What other files showed, for where this one leaves doubt.
    pub spelling: Spelling,
}

#[derive(Debug)]
pub struct Parser {
    pub layout: Layout,
    settings: Settings,
    /// Each target, with its field's place in a CSV record if it has one.
    targets: Vec<(Target, Option<usize>)>,
    /// The names in the head of the file.
    pub names: Vec<String>,
    /// Columns in which `1.234` is taken as a little over one, though the separator suggests decimal commas.
    pub doubtful: Vec<String>,
}

pub struct Parsed {
    /// For each target that is read and may be in the file, a value for every record, bad ones included.
    pub columns: Vec<Option<ArrayRef>>,
    pub records: Vec<Record>,
    /// In no order, and perhaps several for a row; with the target that each is about.
    pub flaws: Vec<(Option<usize>, Flaw)>,
}

impl Parser {
    /// `sample` is the first records of the file, which show how it spells numbers and dates.
    pub fn new(layout: Layout, sample: &[u8], settings: &Settings, targets: &[Target]) -> Result<Self, Problem> {
        let settings = Settings { only_utf8: settings.only_utf8 || layout.is_utf8, ..settings.clone() };
        let survey = Survey::of(&layout, sample, false, &settings);
        let findings = survey.findings(&settings);
        let found: Vec<_> = findings.iter().map(|finding| finding.name.to_string()).collect();
        let wanted: Vec<_> = targets.iter().map(|target| target.field.name()).collect();
        let (names, has_semicolons) = match &layout.shape {
            Shape::Csv(csv) => (csv.names.clone(), csv.dialect.delimiter == b';'),
            Shape::Json(_) => (found, false),
        };
        let (mut settled, mut doubtful) = (vec![], vec![]);
        let given = settings.spelling();
        for (target, place) in targets.iter().zip(match_names(&wanted, &names)) {
            let (name, mut spelling) = (target.field.name(), given.or(target.spelling));
            if let Some(finding) = place.and_then(|place| findings.get(place)).filter(|_| target.is_read) {
                let data_type = target.field.data_type();
                if has_semicolons && data_type.is_numeric() && finding.assumes_point(finding.spelling.or(spelling)) {
                    doubtful.push(name.clone());
                }
                let about =
                    |problem: Problem| Problem { reason: format!("column {name}: {}", problem.reason), ..problem };
                spelling = finding.settle(data_type, spelling).map_err(about)?;
            }
            settled.push((Target { spelling, ..target.clone() }, place));
        }
        Ok(Self { layout, settings, targets: settled, names, doubtful })
    }

    /// Parses a block of whole records.
    pub fn parse(&self, block: &[u8], ends_file: bool) -> Parsed {
        let is_csv = matches!(self.layout.shape, Shape::Csv(_));
        let is_there = |(target, place): &(Target, Option<usize>)| target.is_read && (place.is_some() || !is_csv);
        let read: Vec<_> = (0..self.targets.len()).filter(|&index| is_there(&self.targets[index])).collect();
        let table = match &self.layout.shape {
            Shape::Csv(csv) => {
                let places: Vec<_> = read.iter().filter_map(|&index| self.targets[index].1).collect();
                csv.split(block, &places, ends_file)
            }
            Shape::Json(framing) => {
                let name = |&index: &usize| self.targets[index].0.field.name();
                let unread = self.targets.iter().filter(|(target, _)| !target.is_read);
                let mut keys =
                    Keys::known(read.iter().map(name)).ignoring(unread.map(|(target, _)| target.field.name()));
                framing.split(block, &mut keys)
            }
        };
        let mut flaws: Vec<_> = table.flaws.into_iter().map(|flaw| (None, flaw)).collect();
        let mut columns = vec![None; self.targets.len()];
        let has_text = read.iter().any(|&index| !self.targets[index].0.field.data_type().is_primitive());
        let valid = if has_text { str::from_utf8(block).unwrap_or_default() } else { "" };
        for (index, cells) in read.into_iter().zip(&table.columns) {
            let (target, mut own) = (&self.targets[index].0, vec![]);
            let converter = Converter { block, valid, settings: &self.settings, spelling: target.spelling };
            columns[index] = Some(converter.column(cells, target.field.data_type(), &mut own));
            flaws.extend(own.into_iter().map(|flaw| (Some(index), flaw)));
        }
        Parsed { columns, records: table.records, flaws }
    }
}
