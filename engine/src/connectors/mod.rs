//! Sources and sinks: everything that reads or writes outside the database.

mod source;

pub use source::{BadRow, BadRows, Chunk, Origin, Read, ReadRequest, Reader, Source, SourcePolicy, Start};
