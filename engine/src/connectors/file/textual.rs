//! Reads CSV and JSON: blocks are cut one after another, and each is parsed by the thread that cut it.

use std::sync::Arc;

use super::blocks::{Block, Text};
use super::piece::{Cursor, Ending, Piece, Portion, Spoiled, Step};
use super::plan::{FilePlan, Inside};
use crate::connectors::text::{Layout, Parser, Syntax, Target, is_readable};
use crate::error::{Error, Result};

/// About 20,000 rows of a usual width, which stay in the processor's cache.
const BLOCK_BYTES: usize = 1 << 20;

/// How to go about a text.
#[derive(Debug, Clone)]
pub struct Approach {
    pub from: Cursor,
    /// Whether the line before `from` was read without its line end.
    pub was_unterminated: bool,
    /// Whether the writer has moved on, so that a last line which looks whole is whole.
    pub is_settled: bool,
    /// Whether only the end is wanted, and no rows.
    pub passes_over: bool,
    pub portion: Portion,
}

/// Turns the blocks of one file into rows.
struct Decoder {
    file: FilePlan,
    parser: Parser,
}

pub struct TextReader {
    text: Text,
    decoder: Arc<Decoder>,
    approach: Approach,
    /// Each piece holds a clone until it has been handed out.
    tickets: Arc<()>,
}

/// The steps of a text, which start with work on its first blocks.
pub fn open(file: FilePlan, mut text: Text, syntax: Option<Syntax>, approach: Approach) -> Result<Vec<Step>> {
    let (plan, columns) = (file.plan.clone(), &file.plan.columns);
    let is_final = !plan.follows || approach.is_settled || text.is_compressed;
    let layout = text.sniff(syntax, &columns.formats, &file.names(), is_final)?;
    let records = &text.rest[layout.start..];
    let whole = layout.whole_records(records);
    let is_last_whole = text.has_ended && (is_final || whole == 0) && layout.looks_whole(&records[whole..]);
    let sample = if is_last_whole { records } else { &records[..whole] };
    if layout.is_filler(sample) && text.has_ended && !is_final && layout.syntax() == Syntax::Csv {
        // What seems to be the header may yet turn out to be a title.
        let ending = if layout.is_filler(records) && !layout.is_empty() { Ending::Whole } else { Ending::HalfLine };
        return Ok(vec![Step::Done(ending, approach.from)]);
    }
    let target = |column: &Inside| {
        let (field, can_be_bad) = (column.field.clone(), columns.skips_bad_rows);
        if !is_readable(field.data_type()) {
            let message = format!("the column {} cannot be read from text as {}", field.name(), field.data_type());
            return Err(Error::sql(message).with_hint("declare it as TEXT"));
        }
        Ok(Target { spelling: columns.spelling(field.name()), is_read: column.is_wanted || can_be_bad, field })
    };
    let targets = file.inside.iter().map(target).collect::<Result<Vec<_>>>()?;
    let is_json = layout.syntax() == Syntax::Json;
    let parser = Parser::new(layout, sample, &columns.formats.settings, &targets)?;
    file.find(&parser.names, is_json)?;
    for column in &parser.doubtful {
        plan.warn_once(format!("point {column}"), || {
            format!(
                "{}: a point in {column} is read as a decimal point; if it marks thousands, set decimal = ','",
                file.name
            )
        });
    }
    text.advance(&parser.layout, approach.from)?;
    text.fill(1)?;
    if approach.was_unterminated && !matches!(text.rest.first(), None | Some(b'\r' | b'\n')) {
        return Err(Error::data(format!(
            "line {} was read without a line end, and has since grown",
            approach.from.passed + 1
        ))
        .with_hint("end every line as it is written; RESET JOB reads everything again"));
    }
    TextReader { text, decoder: Arc::new(Decoder { file, parser }), approach, tickets: Arc::default() }.next()
}

impl TextReader {
    fn layout(&self) -> &Layout {
        &self.decoder.parser.layout
    }

    /// Cuts a block, leaves the rest of the text to another thread, and parses the block while it is in the cache.
    fn next(mut self) -> Result<Vec<Step>> {
        let (decoder, ticket) = (self.decoder.clone(), self.tickets.clone());
        let Approach { passes_over, portion, .. } = self.approach.clone();
        // Sparse records take far more room as columns than as text.
        let widest = (64 << 20) / decoder.file.inside.len().max(1);
        let bytes = BLOCK_BYTES.min(widest).min(portion.bytes).max(16 << 10);
        let mut blocks = vec![];
        while (blocks.is_empty() || self.text.has_ended)
            && let Some(block) = self.text.block(&decoder.parser.layout, bytes)?
        {
            blocks.push((block, self.text.progress()));
        }
        let last = if self.text.has_ended {
            let (block, ending) = self.finish();
            blocks.extend(block.map(|block| (block, self.text.progress())));
            ending.map_or_else(Step::Failed, |ending| Step::Done(ending, self.text.cursor))
        } else {
            // It goes on by itself for a while, since whoever takes the rows is busy with them.
            let threads = portion.pool.threads();
            let goes_on = threads > 1 && Arc::strong_count(&ticket) <= (portion.bytes / bytes).max(threads + 1);
            let rest = Step::work(bytes, || self.next());
            if goes_on { rest.started(&portion.pool) } else { rest }
        };
        let rows = |(block, progress): &(Block, u64)| {
            let mut piece = decoder.piece(block, *progress)?;
            piece.ticket = Some(ticket.clone());
            Ok(Step::Rows(piece))
        };
        blocks.iter().filter(|_| !passes_over).map(rows).chain([Ok(last)]).collect()
    }

    /// Deals with what follows the last whole record.
    fn finish(&mut self) -> (Option<Block>, Result<Ending>) {
        let (layout, rest, follows) = (self.layout(), &self.text.rest, self.decoder.file.plan.follows);
        let is_csv = layout.syntax() == Syntax::Csv;
        let cut_short = |what: &str| {
            let error =
                Error::data(format!("it ends in the middle of its {what}, at line {}", self.text.cursor.passed + 1));
            if follows {
                Ok(Ending::Unfinished)
            } else {
                Err(error.with_hint("the file is cut short, or still being written"))
            }
        };
        let ending = match () {
            () if self.text.is_cut_short => cut_short("compression"),
            () if layout.is_left_open(rest) => cut_short("JSON array"),
            () if layout.is_filler(rest) => Ok(Ending::Whole),
            () if follows && !layout.looks_whole(rest) => Ok(Ending::HalfLine),
            () if follows && is_csv && !self.approach.is_settled && !self.text.is_compressed => Ok(Ending::OpenLine),
            () => {
                let block = self.text.hand_out(&self.decoder.parser.layout, self.text.rest.len());
                return (Some(block), Ok(if is_csv { Ending::Unterminated } else { Ending::Whole }));
            }
        };
        (None, ending)
    }
}

impl Decoder {
    fn piece(&self, block: &Block, progress: u64) -> Result<Piece> {
        let parsed = self.parser.parse(&block.bytes, block.ends_file);
        let batch = self.file.batch(&parsed.columns, parsed.records.len())?;
        let places =
            parsed.records.iter().map(|record| (record.start, block.start.passed + u64::from(record.line) + 1));
        let spoiled = parsed.flaws.into_iter().map(|(column, flaw)| {
            let column = column.map(|column| self.file.inside[column].field.name().clone());
            Spoiled { row: flaw.row, column, problem: flaw.problem }
        });
        let piece = Piece::lines(batch, self.file.name.clone(), [block.start, block.end], places.unzip(), progress);
        piece.without(spoiled.collect(), |row| {
            let record = parsed.records[row];
            crate::connectors::text::decoded(&block.bytes[record.start as usize..record.end as usize]).into()
        })
    }
}
