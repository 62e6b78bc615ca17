//! The `CREATE` statements.

use sqlparser::ast::{DataType, Expr, Ident, ObjectName};
use sqlparser::tokenizer::Span;

use super::{Nanos, Query};

/// Any `CREATE`. The parts that its kind does not take are empty.
#[derive(Debug, Clone, PartialEq)]
pub struct Create {
    pub name: ObjectName,
    pub or_replace: bool,
    pub if_not_exists: bool,
    /// Streams and tables: stored and computed columns, in the order written.
    pub columns: Vec<ColumnDef>,
    /// Views: `CREATE VIEW v (a, b) AS ...` renames the query's columns.
    pub column_names: Vec<Ident>,
    /// Streams only.
    pub watermark: Option<Watermark>,
    /// Tables only; written on a column or as a constraint.
    pub primary_key: Vec<Ident>,
    pub options: Vec<WithOption>,
    /// Always there for views and sinks. With it, a stream or table declares no stored or computed columns.
    pub query: Option<Query>,
    /// The statement without `OR REPLACE`, `IF NOT EXISTS` and comments, in one spacing and keyword case.
    /// It parses back to the same definition.
    pub canonical: String,
    /// The same for the query alone.
    pub canonical_query: Option<String>,
}

/// A column of a stream or table.
#[derive(Debug, Clone, PartialEq)]
pub struct ColumnDef {
    pub name: Ident,
    pub kind: ColumnKind,
    pub span: Span,
}

/// Where a column's values come from.
#[derive(Debug, Clone, PartialEq)]
pub enum ColumnKind {
    /// `name type [NOT NULL] [DEFAULT expr]`. `not_null` is as written: a primary key does not set it.
    Stored { data_type: DataType, not_null: bool, default: Option<Expr> },
    /// `name AS expr`. `name type AS expr` has become a cast.
    Computed(Expr),
}

/// `WATERMARK FOR column AS column [- delay]`.
#[derive(Debug, Clone, PartialEq)]
pub struct Watermark {
    pub column: Ident,
    pub delay: Nanos,
    pub span: Span,
}

/// `key = value` in `WITH (...)`. No key is given twice.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WithOption {
    /// In lower case, unless it was quoted.
    pub key: String,
    /// The value without its quotes. A list, `(a, b)` or `['a', 'b']`, is joined with commas.
    pub text: String,
    pub key_span: Span,
    /// Where the value stands.
    pub span: Span,
}
