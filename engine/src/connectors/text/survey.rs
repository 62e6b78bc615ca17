//! The guesses for all columns of one file, which settle one another's doubts.

use arrow::datatypes::DataType;

use super::convert::{Refusal, Spelling};
use super::guess::{Guess, Seen, merge_named};
use super::layout::{Layout, Shape};
use super::{Mark, Problem, Settings, json, shown};

#[derive(Debug, Clone, Default)]
pub struct Survey {
    columns: Vec<(String, Guess)>,

    /// The first malformed record.
    pub flaw: Option<Problem>,
}

/// What a survey says of one column.
pub struct Finding<'a> {
    pub name: &'a str,
    pub spelling: Spelling,
    guess: &'a Guess,
}

impl Survey {
    /// Surveys a block of whole records.
    pub fn of(layout: &Layout, block: &[u8], ends_file: bool, settings: &Settings) -> Self {
        let (names, table) = match &layout.shape {
            Shape::Csv(csv) => (csv.names.clone(), csv.split(block, &Vec::from_iter(0..csv.names.len()), ends_file)),
            Shape::Json(framing) => {
                let mut keys = json::Keys::discovering();
                let table = framing.discover(block, &mut keys);
                (keys.names, table)
            }
        };
        let guesses = table.columns.iter().map(|cells| Guess::of(block, cells, settings, 0));
        let mut columns: Vec<_> = names.into_iter().zip(guesses).collect();
        if let Shape::Csv(csv) = &layout.shape {
            // A separator at the end of every line makes no column.
            while columns.len() > csv.required && columns.pop_if(|(_, guess)| guess.values() == 0).is_some() {}
        }

        Self { columns, flaw: table.flaws.into_iter().next().map(|flaw| flaw.problem) }
    }

    /// Adds a last line that has no line end, unless it seems to stop in the middle of a date.
    pub fn merge_last(&mut self, last: Self) {
        let is_dated = |guess: &Guess| guess.data_type(Spelling::default()).is_temporal();
        let is_cut = match (self.columns.last(), last.columns.last()) {
            (Some((name, before)), Some((same, now))) => {
                name == same && is_dated(before) && now.values() > 0 && !is_dated(now)
            }
            _ => false,
        };
        if !is_cut {
            self.merge(last);
        }
    }

    pub fn merge(&mut self, other: Self) {
        merge_named(&mut self.columns, other.columns);

        self.flaw = self.flaw.take().or(other.flaw);
    }

    /// Each column, with the spelling that the options say, or else that it shows, or else that the others agree on.
    pub fn findings(&self, settings: &Settings) -> Vec<Finding<'_>> {
        fn agreed<T: PartialEq>(mut shown: impl Iterator<Item = T>) -> Option<T> {
            shown.next().filter(|first| shown.all(|other| other == *first))
        }
        let guesses = || self.columns.iter().map(|(_, guess)| guess);
        let dated = guesses().filter(|guess| guess[Seen::Text] == 0);
        let others = Spelling {
            mark: agreed(guesses().filter(|guess| guess.is_numeric()).filter_map(|guess| guess.spelling().mark)),
            order: agreed(dated.filter_map(|guess| guess.spelling().order)),
        };
        let given = settings.spelling();
        let findings = self.columns.iter().map(|(name, guess)| {
            let mut spelling = given.or(guess.spelling()).or(others);
            if guess[Seen::DayFirst] > 0 && guess[Seen::MonthFirst] > 0 {
                spelling.order = given.order;
            }
            Finding { name, spelling, guess }
        });
        findings.collect()
    }
}

impl Finding<'_> {
    /// `Null` where no value was seen.
    pub fn data_type(&self) -> DataType {
        self.guess.data_type(self.spelling)
    }

    /// The value that makes text of what is otherwise numbers or dates, if there are only a few such.
    pub fn stray_text(&self) -> Option<String> {
        let (texts, values) = (self.guess[Seen::Text], self.guess.values());
        let are_few = (texts == 1 && values > 1) || texts * 5 <= values;
        // Leading zeros are no mistake.
        let is_stray = |text: &&[u8]| are_few && !text.iter().all(u8::is_ascii_digit);
        self.guess.text.as_deref().filter(is_stray).map(shown)
    }

    /// Whether `1.234` occurs, and nothing says that it is not a thousand and more.
    pub fn assumes_point(&self, spelling: Spelling) -> bool {
        spelling.mark.is_none() && self.guess[Seen::PointEitherWay] > 0
    }

    /// The spelling to read it with, or why there is none. A stray value that reads two ways is left to be a bad row.
    pub fn settle(&self, data_type: &DataType, elsewhere: Spelling) -> Result<Spelling, Problem> {
        let mut spelling = self.spelling.or(elsewhere);
        let is_usual = |seen: Seen| self.guess[seen] * 2 >= self.guess.values().max(1);
        let example = self.guess.either_way.as_deref().unwrap_or_default();
        if data_type.is_temporal() && spelling.order.is_none() && is_usual(Seen::DateEitherWay) {
            return Err(Refusal::TwoDates.problem(example, data_type));
        }
        if data_type.is_numeric() && spelling.mark.is_none() && self.guess[Seen::CommaEitherWay] > 0 {
            if is_usual(Seen::CommaEitherWay) {
                return Err(Refusal::TwoNumbers.problem(example, data_type));
            }
        } else if self.assumes_point(spelling) {
            spelling.mark = Some(Mark::Point);
        }
        Ok(spelling)
    }
}
