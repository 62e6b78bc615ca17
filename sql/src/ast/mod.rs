//! The syntax tree. Expressions, types and ordinary queries are sqlparser's; the rest is defined here.

mod clause;
mod create;
mod statement;

pub use clause::*;
pub use create::*;
pub use statement::*;
