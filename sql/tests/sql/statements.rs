//! Statements other than queries.

use std::time::Duration;

use tailrace_sql::*;

use crate::{SECOND, statement, underlined};

fn create(text: &str) -> Create {
    use Statement::*;
    match statement(text) {
        CreateStream(create)
        | CreateTable(create)
        | CreateView(create)
        | CreateMaterializedView(create)
        | CreateSink(create) => create,
        other => panic!("{other:?}"),
    }
}

#[test]
fn scripts_keep_each_statements_text_and_place() {
    let text = "\u{feff}; SELECT 'é;' -- one\r\n;\n /* two */ SHOW jobs ;;";
    let script = parse(text).unwrap();
    assert_eq!(script.iter().map(|parsed| &*parsed.text).collect::<Vec<_>>(), ["SELECT 'é;'", "SHOW jobs"]);
    assert_eq!(underlined(text, script[1].span), "SHOW jobs");
    assert!(parse("-- nothing").unwrap().is_empty());
}

#[test]
fn streams_and_tables() {
    let stream = create(
        "CREATE STREAM s (ms BIGINT DEFAULT 0 NOT NULL, watermark TEXT, ts AS f(ms),
         WATERMARK FOR ts AS ts - INTERVAL '5 seconds') WITH (Path = 'a''b', header = TRUE, roll_size = 64MB, key = (a, b))",
    );
    assert!(matches!(stream.columns[0].kind, ColumnKind::Stored { not_null: true, default: Some(_), .. }));
    assert!(matches!(stream.columns[2].kind, ColumnKind::Computed(_)));
    assert_eq!(stream.watermark.unwrap().delay, 5 * SECOND);
    let options: Vec<_> = stream.options.iter().map(|option| (&*option.key, &*option.text)).collect();
    assert_eq!(options, [("path", "a'b"), ("header", "true"), ("roll_size", "64 MB"), ("key", "a,b")]);
    assert_eq!(create("CREATE TABLE t (a INT PRIMARY KEY)").primary_key.len(), 1);
    assert_eq!(create("CREATE TABLE t (a INT, b INT, PRIMARY KEY (a, b))").primary_key.len(), 2);
}

#[test]
fn canonical_text_ignores_only_what_does_not_matter() {
    let plain = create(
        "CREATE SINK k WITH (path = 'o') AS SELECT count(*) AS Total, CAST(name AS INT), - -1, 'a''''b' \
         FROM s CALL ema(x) WINDOW SESSION (1 HOUR) WHERE a IS NOT NULL GROUP BY name EMIT FINAL",
    );
    let other = create(
        "create or replace sink k with(PATH='o')as /* c */ select COUNT( * ) as Total,cast(name as int),- - 1,'a''''b'\n\
         from s call EMA(x) window session(1 hour) where a is not null group by name emit final",
    );
    assert_eq!(plain.canonical, other.canonical);
    assert_eq!(create(&plain.canonical).canonical, plain.canonical);
    assert_eq!(parse_query(&plain.canonical_query.unwrap()).unwrap().body, plain.query.unwrap().body);
    assert_ne!(
        create("CREATE VIEW v AS SELECT 1 AS Name").canonical,
        create("CREATE VIEW v AS SELECT 1 AS name").canonical
    );
    assert_eq!(
        create("create table if not exists t(key text primary key,s struct<value int>)").canonical,
        "CREATE TABLE t(key TEXT PRIMARY KEY, s STRUCT < value INT >)"
    );
}

#[test]
fn writes() {
    let text =
        "INSERT INTO t (a, b) FROM s WINDOW SESSION (1 DAY) ON CONFLICT (a) DO UPDATE SET b = excluded.b WHERE b > 1";
    let Statement::Insert(insert) = statement(text) else { panic!() };
    assert_eq!((insert.columns.len(), insert.source.clauses.len()), (2, 1));
    assert!(matches!(insert.on_conflict.unwrap().action, ConflictAction::Update { selection: Some(_), .. }));
    assert!(matches!(statement("INSERT INTO t (SELECT 1) ON CONFLICT DO NOTHING"), Statement::Insert(_)));
    assert!(matches!(
        statement("UPDATE t u SET a = 1, b = 2"),
        Statement::Update(Update { alias: Some(_), selection: None, .. })
    ));
    assert!(matches!(
        statement("DELETE FROM t WHERE a"),
        Statement::Delete(Delete { alias: None, selection: Some(_), .. })
    ));
}

#[test]
fn small_statements() {
    use Statement as S;
    assert!(matches!(
        statement("DROP MATERIALIZED VIEW IF EXISTS m CASCADE"),
        S::Drop { kind: ObjectKind::MaterializedView, if_exists: true, cascade: true, .. }
    ));
    assert!(matches!(statement("RESET JOB j KEEP OUTPUT"), S::ResetJob { keep_output: true, .. }));
    assert!(matches!(statement("SHOW STATE FOR j"), S::Show(Show::State(_))));
    assert_eq!(statement("SHOW CREATE STREAM stream"), statement("SHOW CREATE stream"));
    assert!(matches!(statement("DESCRIBE 'a.csv'"), S::DescribeQuery(_)));
    assert!(matches!(statement("CHECK VIEW m"), S::CheckView(_)));
    assert_eq!(statement("BEGIN TRANSACTION"), S::Begin);
    for text in ["EXPLAIN ANALYZE FORMAT GRAPHVIZ (FROM t)", "EXPLAIN (FORMAT graphviz, ANALYZE) FROM t"] {
        assert!(matches!(statement(text), S::Explain { analyze: true, format: ExplainFormat::Graphviz, .. }));
    }
    assert!(matches!(statement("COPY t TO 'o' (FORMAT csv, HEADER)"), S::Copy { options, .. } if options.len() == 2));
    assert!(matches!(statement("SET a.B TO -1"), S::Set(option) if option.key == "a.b" && option.text == "-1"));
}

#[test]
fn durations() {
    for (text, millis) in [
        ("5m", 300_000),
        ("5 Minutes", 300_000),
        ("1h30m", 5_400_000),
        (".5s", 500),
        ("0", 0),
        ("1 day 00:00:01", 86_401_000),
    ] {
        assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
    }
    for text in
        ["", "5", "m", "-5m", "1 month", "1.2.3s", "0.5ns", "300 years", "99999999999999999999999999999999999999999d"]
    {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn completeness() {
    for text in ["", "-- c", "SELECT 1;", "SELECT 1; -- c", "SELECT (;"] {
        assert!(is_complete(text), "{text}");
    }
    for text in ["SELECT 1", "SELECT ';", "SELECT \"a;", "SELECT $$;", "SELECT 1; /* ;", "SELECT 1 -- ;"] {
        assert!(!is_complete(text), "{text}");
    }
}
