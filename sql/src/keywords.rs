//! Lists of words.

/// The dialect's words in alphabetical order, for completion and highlighting. Few of them are reserved.
#[rustfmt::skip]
pub const KEYWORDS: &[&str] = &[
    "ADVANCE", "ALL", "ANALYZE", "AND", "ANTI", "AS", "ASC", "ASOF", "BEGIN", "BETWEEN", "BIGINT", "BOOLEAN",
    "BOUNDARIES", "BY", "CALL", "CASCADE", "CASE", "CAST", "CHANGES", "CHECK", "COMMIT", "CONFLICT", "COPY", "CREATE",
    "CROSS", "CUBE", "CUMULATING", "CURRENT", "DATE", "DAY", "DAYS", "DECIMAL", "DEFAULT", "DELETE", "DESC", "DESCRIBE",
    "DISTINCT", "DO", "DOUBLE", "DROP", "DURATION", "ELSE", "EMIT", "END", "EXCEPT", "EXCLUDE", "EXISTS", "EXPLAIN",
    "FALSE", "FILTER", "FINAL", "FIRST", "FOLLOWING", "FOR", "FORMAT", "FROM", "FULL", "FUNCTIONS", "GAP", "GRACE",
    "GRAPHVIZ", "GROUP", "GROUPING", "HAVING", "HOPPING", "HOUR", "HOURS", "IF", "ILIKE", "IN", "INNER", "INSERT",
    "INT", "INTERSECT", "INTERVAL", "INTO", "IS", "JOB", "JOBS", "JOIN", "KEEP", "KEY", "LAST", "LATERAL", "LEFT",
    "LIKE", "LIMIT", "MATERIALIZED", "MAX", "MILLISECOND", "MILLISECONDS", "MINUTE", "MINUTES", "MONTH", "MONTHS",
    "NATURAL", "NOT", "NOTHING", "NULL", "NULLS", "OFFSET", "ON", "OPERATORS", "OR", "ORDER", "OUTER", "OUTPUT", "OVER",
    "PARTITION", "PAUSE", "PERIOD", "PRECEDING", "PRIMARY", "QUALIFY", "RANGE", "REPLACE", "RESET", "RESUME", "RIGHT",
    "ROLLBACK", "ROLLUP", "ROW", "ROWS", "SECOND", "SECONDS", "SELECT", "SEMI", "SESSION", "SET", "SETS", "SHOW",
    "SINK", "SIZE", "SLIDING", "SNAPSHOT", "SNAPSHOTS", "STATE", "STREAM", "STREAMS", "TABLE", "TABLES", "TEXT", "THEN",
    "TIME", "TIMESTAMP", "TIMESTAMPTZ", "TO", "TRUE", "TTL", "TUMBLING", "UNBOUNDED", "UNION", "UNNEST", "UPDATE",
    "USING", "VALUES", "VIEW", "VIEWS", "WATERMARK", "WEEK", "WEEKS", "WHEN", "WHERE", "WINDOW", "WITH", "WITHIN",
    "ZONE",
];

/// Words that carry a query on after an alias.
#[rustfmt::skip]
pub(crate) const AFTER_ALIAS: &[&str] = &[
    "FROM", "WHERE", "GROUP", "HAVING", "QUALIFY", "WINDOW", "ORDER", "LIMIT", "OFFSET", "FETCH", "UNION", "EXCEPT",
    "INTERSECT", "JOIN", "INNER", "LEFT", "RIGHT", "FULL", "CROSS", "NATURAL", "SEMI", "ANTI", "ASOF", "ON", "USING",
    "SELECT", "SET", "CALL", "WITHIN", "EMIT",
];

/// Words that begin syntax of other dialects, which is refused by name.
#[rustfmt::skip]
pub(crate) const UNSUPPORTED: &[&str] = &[
    "ALTER", "APPLY", "CLUSTER", "COLLATE", "CONNECT", "CONSTRAINT", "DISTRIBUTE", "FOREIGN", "GENERATED", "GRANT",
    "INTERPOLATE", "MATCH_CONDITION", "MATCH_RECOGNIZE", "MERGE", "PIVOT", "PREWHERE", "REFERENCES", "RETURNING",
    "REVOKE", "SAMPLE", "SAVEPOINT", "SETTINGS", "SORT", "TABLESAMPLE", "TRUNCATE", "UNIQUE", "UNPIVOT",
];
