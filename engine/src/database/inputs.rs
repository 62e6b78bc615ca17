//! A reader's positions in its feeds, and the order in which it takes their commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::BooleanArray;
use tailrace_sql::ObjectKind;

use super::catalog::{Catalog, Object};
use super::feed::{Feed, Feeds};
use super::output::Moment;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::plan::FeedSpec;
use crate::runtime::{Dataflow, Emit, Reading};
use crate::time::{END, START, Time, Unit, ticks};

#[derive(Debug)]
pub struct Input {
    pub object: Arc<Object>,
    /// The dataflow's feeds that read it.
    specs: Vec<(usize, FeedSpec)>,
    pub position: u64,
    /// A table's rows as they were at `position`, until they are taken.
    initial: Vec<Delta>,
    /// The bounds that the dataflow was last given.
    given: Arc<[Time]>,
}

#[derive(Debug)]
pub struct Inputs {
    pub list: Vec<Input>,
    /// The commit at which the tables' first rows were taken, until they are handed on.
    attached_at: Option<u64>,
    /// The feeds count as ended once they have been read.
    pub is_closed: bool,
    pub reading: Reading,
}

/// One commit's changes to a reader's feeds.
pub struct Step {
    pub commit: u64,
    is_first: bool,
    /// For each input.
    rows: Vec<Vec<Delta>>,
}

impl Object {
    /// Applies `--from`, `--to` and `--keep-late` to the rows of a log that is written to, as a scan does to a source's.
    pub fn as_read(&self, mut rows: Delta, reading: &Reading) -> Result<Delta> {
        let writable = self.body()?.writable.as_ref().filter(|_| self.kind == ObjectKind::Stream);
        let Some((column, _)) = writable.and_then(|writable| writable.layout.event_time) else { return Ok(rows) };
        if reading.keep_late {
            rows.watermarks = None;
        }
        if reading.from.is_none() && reading.to.is_none() {
            return Ok(rows);
        }
        let (times, range) = (rows.batch.column(column), reading.from.unwrap_or(START)..reading.to.unwrap_or(END));
        let unit = Unit::of(times.data_type());
        let is_within = ticks(times).iter().map(|&ticks| range.contains(&unit.time(ticks))).collect();
        rows.filter(&BooleanArray::new(is_within, times.nulls().cloned()))
    }
}

impl Input {
    pub fn is_only_looked_up(&self) -> bool {
        self.specs.iter().all(|(_, spec)| spec.looked_up)
    }

    fn feed<'a>(&self, feeds: &'a Feeds) -> Result<&'a Feed> {
        feeds.get(&self.object.id).ok_or_else(|| Error::sql(format!("{} was dropped or replaced", self.object)))
    }
}

impl Inputs {
    /// Resumes at `positions`; a feed without one is read from its present contents on.
    pub fn attach(
        specs: &[FeedSpec],
        (catalog, namespace): (&Catalog, &str),
        feeds: &Feeds,
        positions: &BTreeMap<String, u64>,
        moment: Moment,
    ) -> Result<Self> {
        let mut list: Vec<Input> = Vec::new();
        for (index, spec) in specs.iter().enumerate() {
            let object = catalog.get(namespace, &spec.name, "relation")?.clone();
            if let Some(input) = list.iter_mut().find(|input| input.object.id == object.id) {
                input.specs.push((index, spec.clone()));
                continue;
            }
            let specs = vec![(index, spec.clone())];
            let mut input = Input { object, specs, position: 0, initial: Vec::new(), given: Arc::new([]) };
            let feed = input.feed(feeds)?;
            match positions.get(&*input.object.name.local) {
                Some(&position) => input.position = position,
                None => {
                    input.position = feed.first_position(moment.now);
                    input.initial = feed.contents.as_ref().map_or(Ok(Vec::new()), |contents| contents.all())?;
                }
            }
            list.push(input);
        }
        Ok(Self { list, attached_at: Some(moment.commit), is_closed: false, reading: Reading::default() })
    }

    pub fn positions(&self) -> BTreeMap<String, u64> {
        let begun = self.list.iter().filter(|input| input.initial.is_empty());
        begun.map(|input| (input.object.name.to_string(), input.position)).collect()
    }

    pub fn has_waiting(&self, feeds: &Feeds) -> bool {
        let waits =
            |input: &Input| input.feed(feeds).is_ok_and(|feed| feed.entries.from(input.position).next().is_some());
        self.list.iter().any(waits)
    }

    /// Takes the next commit, or else any new bounds. `latest` is the database's latest commit.
    pub fn next(&mut self, feeds: &Feeds, latest: u64) -> Result<Option<Step>> {
        let mut next = None;
        for input in &self.list {
            let waiting = input.feed(feeds)?.entries.from(input.position).next();
            next = next.into_iter().chain(waiting.map(|entry| entry.commit)).min();
        }
        let first = self.attached_at.take();
        let (mut rows, mut has_moved) = (Vec::new(), false);
        for input in &mut self.list {
            let feed = input.feed(feeds)?;
            let mut taken = std::mem::take(&mut input.initial);
            let mut waiting = feed.entries.from(input.position).peekable();
            let mut bounds = None;
            while let Some(entry) = waiting.next_if(|entry| first.is_none() && Some(entry.commit) == next) {
                taken.push(input.object.as_read(feed.entries.read(entry)?, &self.reading)?);
                input.position = entry.number + 1;
                bounds = (entry.number >= feed.unbounded_before).then(|| entry.bounds.clone());
            }
            if waiting.peek().is_none() {
                bounds = Some(if self.is_closed { vec![END; feed.bounds.len()].into() } else { feed.bounds.clone() });
            }
            let stays_put = self.reading.keep_late && input.object.has_own_watermark();
            if let Some(bounds) = bounds.filter(|bounds| *bounds != input.given && (!stays_put || bounds[0] == END)) {
                (input.given, has_moved) = (bounds, true);
            }
            rows.push(taken);
        }
        let commit = first.or(next).or(has_moved.then_some(latest));
        Ok(commit.map(|commit| Step { commit, is_first: first.is_some(), rows }))
    }

    /// Takes all waiting rows, by the names of the dataflow's feeds. The next step gives the bounds again.
    pub fn drain(&mut self, feeds: &Feeds, latest: u64) -> Result<BTreeMap<String, Vec<Delta>>> {
        let mut rows = vec![Vec::new(); self.list.len()];
        while let Some(step) = self.next(feeds, latest)? {
            rows.iter_mut().zip(step.rows).for_each(|(rows, more)| rows.extend(more));
        }
        self.list.iter_mut().for_each(|input| input.given = Arc::new([]));
        let specs =
            self.list.iter().zip(&rows).flat_map(|(input, rows)| input.specs.iter().map(move |spec| (spec, rows)));
        Ok(specs.map(|((_, spec), rows)| (spec.name.clone(), rows.clone())).collect())
    }

    /// Carries a step through `flow`. A lookup sees its table's first rows, but not the changes of its own commit.
    pub fn apply(&self, step: &Step, flow: &mut Dataflow, emit: &mut Emit<'_>) -> Result<()> {
        for looked_up in [step.is_first, !step.is_first] {
            for (input, rows) in self.list.iter().zip(&step.rows) {
                for (index, spec) in input.specs.iter().filter(|(_, spec)| spec.looked_up == looked_up) {
                    rows.iter().try_for_each(|delta| flow.push(*index, delta, emit))?;
                    if let Some(&ended) = input.given.first() {
                        let bound = |at| input.given.get(at).copied().unwrap_or(if ended == END { END } else { START });
                        flow.set_bounds(*index, &(0..spec.bounds).map(bound).collect::<Vec<_>>());
                    }
                }
            }
        }
        flow.settle(emit)
    }
}
