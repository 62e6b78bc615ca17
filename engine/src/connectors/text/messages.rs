//! Joins messages into a block, such that a malformed one spoils no other.

use super::csv::{Csv, Dialect};
use super::json::Framing;
use super::layout::{Layout, Shape, Syntax};
use super::{MAX_RECORD_BYTES, Problem, Settings};

/// Ends a message of JSON, which may span lines. No valid JSON holds it.
const RECORD_SEPARATOR: u8 = 0x1e;

impl Layout {
    /// Nothing is detected, since what a message means must not depend on those that are read with it. `names` are
    /// the fields of CSV, in order.
    pub fn of_messages(syntax: Syntax, settings: &Settings, names: Vec<String>) -> Self {
        let delimiter = settings.delimiter.unwrap_or(b',');
        let shape = match syntax {
            Syntax::Json => Shape::Json(Framing::Lines(RECORD_SEPARATOR)),
            Syntax::Csv => {
                let quote = settings.quote.unwrap_or(Some(b'"'));
                let dialect = Dialect { delimiter, quote, backslash: false, padded: false, newline: b'\n' };
                let header = (settings.header != Some(false)).then(|| names.join(&char::from(delimiter).to_string()));
                let header = header.unwrap_or_default().into_bytes();
                Shape::Csv(Csv { dialect, required: names.len(), names, header, quotes_all: false })
            }
        };
        Self { shape, start: 0, is_utf8: true }
    }

    /// Adds a message to a block, unless that would take in the messages after it.
    pub fn append_message(&self, message: &[u8], block: &mut Vec<u8>) -> Result<(), Problem> {
        if message.len() > MAX_RECORD_BYTES {
            return Err(Problem::new(format!("the message is over the limit of {} MB", MAX_RECORD_BYTES >> 20)));
        } else if message.len() > 4 && message[0] == 0 {
            let hint = "Avro, Protobuf and the framing of a schema registry are not read";
            return Err(Problem::new("the message is not text").hint(hint));
        }
        let start = block.len();
        block.extend_from_slice(message);
        block.push(b'\n');
        match &self.shape {
            Shape::Json(_) => block.push(RECORD_SEPARATOR),
            Shape::Csv(csv) if csv.dialect.whole_records(&block[start..]) <= message.len() => {
                block.truncate(start);
                return Err(Problem::new("a quote is never closed").hint("if quotes are plain text, set quote = ''"));
            }
            Shape::Csv(_) => {}
        }
        Ok(())
    }
}
