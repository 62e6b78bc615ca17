//! Queries and their streaming clauses.

use sqlparser::ast::{self, Expr, Ident, ObjectName, OrderByExpr};
use sqlparser::tokenizer::Span;

/// A length of time in nanoseconds. Never negative, except as a window's offset.
pub type Nanos = i64;

/// A query with its streaming clauses lifted out.
#[derive(Debug, Clone, PartialEq)]
pub struct Query {
    /// Ordinary SQL, in which each streaming clause stands as one [marker](crate::marker).
    pub body: Box<ast::Query>,
    /// The clauses, by marker index. Markers also occur in subqueries inside these clauses' expressions.
    pub clauses: Vec<Clause>,
    pub emit: Option<Emit>,
    /// Where `EMIT ...` stands; empty without it.
    pub emit_span: Span,
    pub span: Span,
}

/// How a query that follows its input reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Emit {
    Changes,
    Final,
}

/// A streaming clause. Its inputs are the operands of its marker.
#[derive(Debug, Clone, PartialEq)]
pub enum Clause {
    /// `WINDOW kind [ON time]`. Its one operand is the whole `FROM`, and its marker is the only `FROM` item.
    Window { kind: WindowKind, on: Option<Expr>, grace: Nanos, span: Span },
    /// `CALL name(args) [OVER (...)] [AS alias [(columns)]]`, with one operand.
    Call {
        name: Ident,
        args: Vec<CallArg>,
        partition_by: Vec<Expr>,
        order_by: Vec<OrderByExpr>,
        ttl: Option<Nanos>,
        alias: Option<Ident>,
        alias_columns: Vec<Ident>,
        span: Span,
    },
    /// `a JOIN b WITHIN (before, after)`: pairs with `a.ts - before <= b.ts <= a.ts + after`. Two operands.
    Within { kind: JoinKind, before: Nanos, after: Nanos, grace: Nanos, constraint: JoinOn, span: Span },
    /// `a ASOF [LEFT] JOIN b`, with two operands.
    Asof { left_outer: bool, constraint: JoinOn, span: Span },
}

impl Clause {
    /// Where the clause stands in the text.
    pub fn span(&self) -> Span {
        let (Self::Window { span, .. } | Self::Call { span, .. } | Self::Within { span, .. } | Self::Asof { span, .. }) =
            self;
        *span
    }

    /// Every expression of the clause.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let exprs: Vec<&Expr> = match self {
            Self::Window { on, .. } => on.iter().collect(),
            Self::Call { args, partition_by, order_by, .. } => {
                let args = args.iter().map(|arg| &arg.value);
                args.chain(partition_by).chain(order_by.iter().map(|key| &key.expr)).collect()
            }
            Self::Within { constraint, .. } | Self::Asof { constraint, .. } => match constraint {
                JoinOn::On(condition) => vec![condition],
                JoinOn::Using(_) => vec![],
            },
        };
        exprs.into_iter()
    }

    /// Every expression of the clause, to rewrite.
    pub fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let exprs: Vec<&mut Expr> = match self {
            Self::Window { on, .. } => on.iter_mut().collect(),
            Self::Call { args, partition_by, order_by, .. } => {
                let args = args.iter_mut().map(|arg| &mut arg.value);
                args.chain(partition_by).chain(order_by.iter_mut().map(|key| &mut key.expr)).collect()
            }
            Self::Within { constraint, .. } | Self::Asof { constraint, .. } => match constraint {
                JoinOn::On(condition) => vec![condition],
                JoinOn::Using(_) => vec![],
            },
        };
        exprs.into_iter()
    }
}

/// The shape of a window. Sizes, advances and gaps are positive.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum WindowKind {
    Tumbling {
        size: Length,
        offset: Nanos,
        time_zone: Option<TimeZone>,
    },
    /// `size` and `advance` are both fixed or both months.
    Hopping {
        size: Length,
        advance: Length,
        offset: Nanos,
        time_zone: Option<TimeZone>,
    },
    /// A size in months may have a fixed advance; a fixed size always has one, no greater than itself.
    Cumulating {
        size: Length,
        advance: Length,
        offset: Nanos,
        time_zone: Option<TimeZone>,
    },
    Session {
        gap: Nanos,
        max_duration: Option<Nanos>,
    },
    /// Tumbling when `advance` equals `size`.
    Rows {
        size: u64,
        advance: u64,
    },
    /// `times` are nanoseconds after midnight, ascending and distinct; there is at least one.
    Boundaries {
        times: Vec<Nanos>,
        time_zone: Option<TimeZone>,
    },
}

/// A window's size or advance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Length {
    /// `weeks` says that it was written in weeks, which start on Monday.
    Fixed { nanos: Nanos, weeks: bool },
    /// Calendar months; a year is twelve.
    Months(u32),
}

/// A time zone as written. The planner checks that it exists.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TimeZone {
    pub name: String,
    pub span: Span,
}

/// An argument of `CALL`. A bare duration has become an `INTERVAL`, and a lambda is an [`Expr::Lambda`].
#[derive(Debug, Clone, PartialEq)]
pub struct CallArg {
    pub name: Option<Ident>,
    pub value: Expr,
    pub span: Span,
}

/// Which sides of a `JOIN WITHIN` keep their unmatched rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum JoinKind {
    Inner,
    Left,
    Right,
    Full,
}

/// The condition of a streaming join.
#[derive(Debug, Clone, PartialEq)]
#[allow(clippy::large_enum_variant)]
pub enum JoinOn {
    On(Expr),
    Using(Vec<Ident>),
}

impl From<JoinOn> for ast::JoinConstraint {
    fn from(on: JoinOn) -> Self {
        match on {
            JoinOn::On(condition) => Self::On(condition),
            JoinOn::Using(columns) => Self::Using(columns.into_iter().map(ObjectName::from).collect()),
        }
    }
}
