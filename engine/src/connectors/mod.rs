//! Sources and sinks: everything that reads or writes outside the database.

mod declare;
mod options;
mod source;

pub use declare::source;
pub use options::{Options, expand, parse_size, redact};
pub use source::{BadRow, BadRows, Chunk, Origin, Read, ReadRequest, Reader, Source, SourcePolicy, Start};
