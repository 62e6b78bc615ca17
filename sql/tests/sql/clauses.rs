//! Streaming clauses, and the ordinary SQL around them.

use std::ops::ControlFlow;

use tailrace_sql::sqlparser::ast::{Expr, SetExpr, TableFactor, visit_expressions_mut, visit_relations};
use tailrace_sql::sqlparser::{dialect::GenericDialect, parser::Parser};
use tailrace_sql::{Clause, Emit, JoinKind, JoinOn, Length, WindowKind, marker, parse_expr, parse_query};

use crate::{HOUR, MINUTE, SECOND, underlined};

fn fixed(nanos: i64) -> Length {
    Length::Fixed { nanos, weeks: false }
}

fn window(text: &str) -> (WindowKind, i64) {
    match parse_query(&format!("FROM s WINDOW {text}")).unwrap().clauses.remove(0) {
        Clause::Window { kind, grace, .. } => (kind, grace),
        other => panic!("{other:?}"),
    }
}

/// The `FROM` of a query, with each marker as `index[operands]`.
fn outline(text: &str) -> String {
    fn factor(relation: &TableFactor) -> String {
        match marker::unwrap(relation) {
            Some((index, operands)) => {
                format!("{index}[{}]", operands.into_iter().map(factor).collect::<Vec<_>>().join("; "))
            }
            None => relation.to_string(),
        }
    }
    let SetExpr::Select(select) = *parse_query(text).unwrap().body.body else { panic!() };
    let [item] = &select.from[..] else { panic!("{text}") };
    item.joins.iter().fold(factor(&item.relation), |left, join| format!("{left} {join}"))
}

#[test]
fn windows() {
    let tumbling = |size| WindowKind::Tumbling { size, offset: 0, time_zone: None };
    assert_eq!(window("TUMBLING (SIZE 5 MINUTES, GRACE PERIOD 1 SECOND)"), (tumbling(fixed(5 * MINUTE)), SECOND));
    assert_eq!(window("tumbling (size interval '1.5 hours')").0, tumbling(fixed(90 * MINUTE)));
    assert_eq!(window("TUMBLING (SIZE INTERVAL '2' HOUR)").0, tumbling(fixed(2 * HOUR)));
    assert_eq!(window("TUMBLING (SIZE 1 WEEK)").0, tumbling(Length::Fixed { nanos: 168 * HOUR, weeks: true }));
    assert_eq!(window("TUMBLING (SIZE 7 DAYS)").0, tumbling(fixed(168 * HOUR)));
    assert_eq!(window("TUMBLING (SIZE 1 YEAR)").0, tumbling(Length::Months(12)));
    assert_eq!(
        window("SLIDING (SIZE 1 HOUR, ADVANCE BY 7 MINUTES, OFFSET -1 MINUTE)").0,
        WindowKind::Hopping { size: fixed(HOUR), advance: fixed(7 * MINUTE), offset: -MINUTE, time_zone: None }
    );
    assert_eq!(
        window("SESSION (GAP 1 MINUTE, MAX DURATION 1 HOUR)").0,
        WindowKind::Session { gap: MINUTE, max_duration: Some(HOUR) }
    );
    assert_eq!(window("HOPPING (SIZE 10 ROWS, ADVANCE BY 1 ROW)").0, WindowKind::Rows { size: 10, advance: 1 });
    let WindowKind::Boundaries { times, time_zone } =
        window("BOUNDARIES ('14:00', '06:30:15', TIME ZONE 'Asia/Tokyo')").0
    else {
        panic!()
    };
    assert_eq!(
        (times, &*time_zone.unwrap().name),
        (vec![6 * HOUR + 30 * MINUTE + 15 * SECOND, 14 * HOUR], "Asia/Tokyo")
    );
}

#[test]
fn markers_wrap_what_is_to_their_left() {
    assert_eq!(outline("SELECT 1 FROM a, b WHERE x WINDOW SESSION (1 HOUR) ON a.ts"), "0[(a CROSS JOIN b)]");
    assert_eq!(outline("FROM a, b CALL f()"), "0[(a CROSS JOIN b)]");
    assert_eq!(outline("FROM a x CALL sample(1) CALL g() y JOIN b ON true"), "1[0[a AS x]] JOIN b ON true");
    assert_eq!(outline("FROM a JOIN b ON true JOIN c WITHIN 1 DAY ON true"), "0[(a JOIN b ON true); c]");
    assert_eq!(
        outline("FROM 'a.csv' ASOF LEFT JOIN (b CALL f()) USING (k) WINDOW SESSION (1 HOUR)"),
        "2[1['a.csv'; 0[b]]]"
    );
}

#[test]
fn clauses_work_in_every_kind_of_subquery() {
    let text = "WITH c AS (FROM a CALL f((SELECT 1 FROM z CALL f())))
        SELECT position((FROM b CALL f()), 'x') FROM (FROM c CALL f())
        WHERE x IN ((FROM d CALL f()) UNION (FROM e CALL f())) AND NOT EXISTS (FROM f CALL f())
          AND y = ANY (SELECT y FROM g CALL f()) AND ((FROM h CALL f()) + 1) > 0
        UNION ALL FROM i CALL f() EMIT CHANGES LIMIT 3";
    let query = parse_query(text).unwrap();
    assert_eq!((query.clauses.len(), query.emit), (10, Some(Emit::Changes)));
    assert!(query.body.limit_clause.is_some());
    let mut relations = String::new();
    let _ = visit_relations(&query.body, |name| {
        relations += &name.to_string();
        ControlFlow::<()>::Continue(())
    });
    assert_eq!(relations, "abcdefghi");
}

#[test]
fn calls() {
    let text = "FROM s CALL op(p -> 'k', 5 MINUTES, f => acc -> acc + 1) OVER (PARTITION BY k ORDER BY ts TTL 1 HOUR) AS o (a)";
    let mut clause = parse_query(text).unwrap().clauses.remove(0);
    assert_eq!(underlined(text, clause.span()), text[7..]);
    assert_eq!(clause.exprs_mut().count(), 5);
    let Clause::Call { args, ttl, alias, alias_columns, .. } = clause else { panic!() };
    assert!(matches!([&args[0].value, &args[2].value], [Expr::BinaryOp { .. }, Expr::Lambda(_)]));
    assert_eq!(args[1].value.to_string(), "INTERVAL '5 minutes'");
    assert_eq!((ttl, &*alias.unwrap().value, alias_columns.len()), (Some(HOUR), "o", 1));
    let fold = parse_query("FROM s CALL fold(0, acc -> 1 + acc)").unwrap();
    assert!(matches!(fold.clauses[0].exprs().last(), Some(Expr::Lambda(_))));
}

#[test]
fn join_within() {
    let query =
        parse_query("FROM a FULL OUTER JOIN b within WITHIN (0 SECONDS, 1 HOUR) GRACE PERIOD 1 MINUTE USING (k)");
    assert!(matches!(
        query.unwrap().clauses[0],
        Clause::Within {
            kind: JoinKind::Full,
            before: 0,
            after: HOUR,
            grace: MINUTE,
            constraint: JoinOn::Using(_),
            ..
        }
    ));
}

#[test]
fn operators_bind_as_in_postgresql() {
    let grouped = |text| {
        let mut expr = parse_expr(text).unwrap();
        let _ = visit_expressions_mut(&mut expr, |expr| {
            if matches!(expr, Expr::BinaryOp { .. } | Expr::Lambda(_) | Expr::IsDistinctFrom(..)) {
                *expr = Expr::Nested(Box::new(expr.clone()));
            }
            ControlFlow::<()>::Continue(())
        });
        expr.to_string()
    };
    assert_eq!(grouped("p->'a'->>'b' = 'x'"), "(((p -> 'a') ->> 'b') = 'x')");
    assert_eq!(grouped("p ->> 'a' || 'x'"), "((p ->> 'a') || 'x')");
    assert_eq!(grouped("p?'a' AND p@>'{}'"), "((p ? 'a') AND (p @> '{}'))");
    assert_eq!(grouped("a IS DISTINCT FROM b AND c"), "((a IS DISTINCT FROM b) AND c)");
    assert_eq!(grouped("f(p -> 1 > 2)"), "f(((p -> 1) > 2))");
    assert_eq!(grouped("list_filter(p -> 1, x -> x -> 1 > 2)"), "list_filter((p -> 1), (x -> ((x -> 1) > 2)))");
}

#[test]
fn ordinary_sql_parses_as_in_datafusion() {
    for text in [
        "SELECT size, session, call, within, emit, final, t.from, 1 AS emit FROM call AS emit",
        "SELECT DISTINCT ON (a) * EXCLUDE (b), t.*, [1, 2], f(x)[1], $1, {'a': 1}, x::INT[], E'a' FROM t",
        "SELECT count(*) FILTER (WHERE a), percentile_cont(0.5) WITHIN GROUP (ORDER BY x) FROM t GROUP BY ALL",
        "SELECT sum(x) OVER w FROM t WINDOW w AS (ORDER BY x), session AS (PARTITION BY y) QUALIFY x > 1",
        "SELECT a FROM t GROUP BY ROLLUP (a, b), GROUPING SETS ((a), ()) HAVING a ORDER BY a DESC NULLS LAST LIMIT 1 OFFSET 2",
        "WITH RECURSIVE r (n) AS (VALUES (1) UNION ALL SELECT n FROM r) SELECT 1 EXCEPT SELECT 2 INTERSECT ALL (SELECT 3)",
        "SELECT * FROM a NATURAL JOIN b LEFT ANTI JOIN c USING (k), LATERAL (SELECT 1) AS l (x), UNNEST(a.x) AS u, range(3)",
        "SELECT extract(hour FROM ts), substring(a FROM 1 FOR 2), ts AT TIME ZONE 'UTC', a NOT IN ((1), 2) FROM (a CROSS JOIN b) AS j",
        "SELECT CASE WHEN a THEN 1 END, DATE '2020-01-01', INTERVAL '1' DAY, a[1:2], a NOT LIKE 'x', NOT (a) FROM VALUES (1), (2)",
        "SELECT * FROM t |> WHERE a |> AGGREGATE sum(b) AS s GROUP BY c |> JOIN u ON true |> ORDER BY s |> LIMIT 1",
    ] {
        let ours = parse_query(text).unwrap_or_else(|error| panic!("{text}: {error}"));
        let theirs = Parser::new(&GenericDialect).try_with_sql(text).unwrap().parse_query().unwrap();
        assert_eq!(ours.body, theirs, "{text}");
    }
}

#[test]
fn new_keywords_are_aliases_too() {
    let query =
        parse_query("SELECT 1 emit, 2 call FROM a call JOIN b within ON true JOIN c emit ON true, d final EMIT FINAL")
            .unwrap();
    assert_eq!((query.clauses.len(), query.emit), (0, Some(Emit::Final)));
    assert_eq!(
        parse_query("FROM t WHERE a FETCH FIRST 2 ROWS ONLY").unwrap().body.to_string(),
        "SELECT * FROM t WHERE a LIMIT 2"
    );
}
