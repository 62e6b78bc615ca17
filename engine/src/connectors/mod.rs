//! Sources and sinks: everything that reads or writes outside the database.

mod backfill;
pub mod cast;
mod declare;
mod file;
#[cfg(feature = "kafka")]
mod kafka;
mod location;
mod options;
#[cfg(feature = "postgres")]
mod postgres;
mod sinks;
mod source;
pub mod text;

pub use declare::{policy, source};
#[cfg(feature = "server")]
pub use file::format::Formats;
pub use file::format::OPTIONS as FORMAT_OPTIONS;
#[cfg_attr(not(feature = "cluster"), allow(unused_imports))]
pub use file::{Files, Split};
#[cfg(test)]
pub use location::faulty::{Fault, FaultyStore};
pub use location::{Entry, Location, NewFile, OpenFile, Resolver, Sandbox, block_on};
pub use options::Options;
#[cfg(feature = "server")]
pub use sinks::files::text::Json;
pub use sinks::{Prepared, Sink, SinkRequest, copy_to, sink};
#[cfg(feature = "postgres")]
use source::Caching;
pub use source::{BadRow, BadRows, Chunk, Origin, Read, ReadRequest, Reader, Source, SourcePolicy, Start};
pub use source::{Keyed, Lookups};
