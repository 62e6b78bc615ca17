//! Statements.

use sqlparser::ast::{Expr, Ident, ObjectName};
use sqlparser::tokenizer::Span;

use super::{Create, Query, WithOption};

/// One statement. Only [`Statement::Query`], `CREATE` of a job, and `EXPLAIN` of those can have an `EMIT`.
#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant)]
pub enum Statement {
    Query(Query),
    CreateStream(Create),
    CreateTable(Create),
    CreateView(Create),
    CreateMaterializedView(Create),
    CreateSink(Create),
    Drop {
        kind: ObjectKind,
        name: ObjectName,
        if_exists: bool,
        cascade: bool,
    },
    Insert(Insert),
    Update(Update),
    Delete(Delete),
    Begin,
    Commit,
    Rollback,
    Show(Show),
    Describe(ObjectName),
    /// `DESCRIBE SELECT ...`, and `DESCRIBE 'path'` as a query over that path.
    DescribeQuery(Query),
    PauseJob(ObjectName),
    ResumeJob(ObjectName),
    ResetJob {
        name: ObjectName,
        keep_output: bool,
    },
    Snapshot,
    CheckView(ObjectName),
    /// `statement` is a query, or a `CREATE` that has one.
    Explain {
        analyze: bool,
        format: ExplainFormat,
        statement: Box<Statement>,
    },
    /// `COPY (query) TO 'path' [WITH] (options)`. `COPY name TO ...` has become a query.
    Copy {
        query: Query,
        path: String,
        path_span: Span,
        options: Vec<WithOption>,
    },
    /// `SET key = value`. `SET TIME ZONE 'z'` has the key `time_zone`.
    Set(WithOption),
}

/// What `DROP` names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ObjectKind {
    Stream,
    Table,
    View,
    MaterializedView,
    Sink,
    /// Any object that runs: a materialized view, a sink or a stream with a query.
    Job,
}

impl ObjectKind {
    /// The kind as SQL spells it.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Stream => "STREAM",
            Self::Table => "TABLE",
            Self::View => "VIEW",
            Self::MaterializedView => "MATERIALIZED VIEW",
            Self::Sink => "SINK",
            Self::Job => "JOB",
        }
    }
}

/// `INSERT INTO table [(columns)] source [ON CONFLICT ...]`.
#[derive(Debug, Clone, PartialEq)]
pub struct Insert {
    pub table: ObjectName,
    pub columns: Vec<Ident>,
    /// `VALUES` or any other query.
    pub source: Query,
    pub on_conflict: Option<OnConflict>,
}

/// `ON CONFLICT [(target)] DO ...`.
#[derive(Debug, Clone, PartialEq)]
pub struct OnConflict {
    pub target: Vec<Ident>,
    pub action: ConflictAction,
    pub span: Span,
}

/// What becomes of a row whose key is taken.
#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant)]
pub enum ConflictAction {
    Nothing,
    /// The expressions name the new row `excluded`.
    Update {
        assignments: Vec<Assignment>,
        selection: Option<Expr>,
    },
}

/// `column = value`. No column is assigned twice.
#[derive(Debug, Clone, PartialEq)]
pub struct Assignment {
    pub column: Ident,
    pub value: Expr,
}

/// `UPDATE table [alias] SET ... [WHERE ...]`. Its subqueries hold no streaming clause.
#[derive(Debug, Clone, PartialEq)]
pub struct Update {
    pub table: ObjectName,
    pub alias: Option<Ident>,
    pub assignments: Vec<Assignment>,
    pub selection: Option<Expr>,
}

/// `DELETE FROM table [alias] [WHERE ...]`. Its subqueries hold no streaming clause.
#[derive(Debug, Clone, PartialEq)]
pub struct Delete {
    pub table: ObjectName,
    pub alias: Option<Ident>,
    pub selection: Option<Expr>,
}

/// What `SHOW` lists.
#[derive(Debug, Clone, PartialEq)]
pub enum Show {
    Streams,
    Tables,
    Views,
    Jobs,
    Operators,
    Functions,
    Snapshots,
    /// `SHOW STATE FOR job`.
    State(ObjectName),
    /// `SHOW CREATE name`.
    Create(ObjectName),
}

/// How `EXPLAIN` prints a plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum ExplainFormat {
    #[default]
    Text,
    Graphviz,
}
