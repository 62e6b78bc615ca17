//! What is refused, and how the refusal reads.

use tailrace_sql::{nearest, parse};

use crate::{refusal, underlined};

#[test]
fn errors_underline_the_cause() {
    for (text, place, words) in [
        ("SELCT 1", "SELCT", "did you mean SELECT?"),
        ("SELECT * FORM t", "FORM", "did you mean FROM?"),
        ("SELECT * FROM t WHER x", "x", "did you mean WHERE?"),
        ("SELECT 'é',\n  1 + FROM t", "FROM", "expected an expression"),
        ("SELECT f(1 2)", "2", "expected )"),
        ("SELECT 1 +", "+", "the end of the text"),
        ("SELECT 'a", "'", "Unterminated"),
        ("SELECT 1 SELECT 2", "SELECT", "semicolon"),
        ("SELECT ?", "?", "$1"),
        ("FROM t GROUP a", "GROUP", "did you mean GROUP BY?"),
        ("FROM t EMIT CHANGS", "CHANGS", "did you mean CHANGES?"),
        ("FROM (FROM t EMIT FINAL)", "EMIT", "outermost"),
        ("CREATE VIEW v AS FROM t EMIT FINAL", "EMIT FINAL", "cannot have"),
        ("FROM t WINDOW TUMBLNG (SIZE 1 DAY)", "TUMBLNG", "did you mean TUMBLING?"),
        ("FROM t WINDOW TUMBLING (SIZE 1 MINUTS)", "MINUTS", "did you mean minutes?"),
        ("FROM t WINDOW TUMBLING (SIZE 0 DAYS)", "0 DAYS", "positive"),
        ("FROM t WINDOW TUMBLING (SIZE -1 DAYS)", "-1 DAYS", "positive"),
        ("FROM t WINDOW TUMBLING (SIZE 0 ROWS)", "0 ROWS", "positive"),
        ("FROM t WINDOW TUMBLING (SIZE 999999999 DAYS)", "999999999 DAYS", "too long"),
        ("FROM t WINDOW TUMBLING (SIZE 1 DAY, size 2 DAYS)", "size", "twice"),
        ("FROM t WINDOW TUMBLING (SIZE 1 DAY, ADVANCE BY 1 DAY)", "ADVANCE BY", "does not apply"),
        ("FROM t WINDOW TUMBLING (SIZE 1 ROW, OFFSET 1 DAY)", "OFFSET 1 DAY", "does not apply"),
        ("FROM t WINDOW HOPPING (SIZE 1 DAY)", "WINDOW HOPPING (SIZE 1 DAY)", "ADVANCE BY"),
        ("FROM t WINDOW SESSION (1 MONTH)", "1 MONTH", "no fixed length"),
        ("FROM t WINDOW BOUNDARIES ('24:00')", "'24:00'", "time of day"),
        ("FROM t GROUP BY a WINDOW SESSION (1 DAY)", "WINDOW", "before GROUP BY"),
        ("SELECT CAST((FROM t WINDOW SESSION (0 DAYS)) AS INT)", "0 DAYS", "positive"),
        ("FROM a JOIN b ON true WITHIN 1 DAY", "WITHIN", "out of place"),
        ("FROM t CALL f(a => 1, 2)", "2", "by position"),
        ("DELETE FROM t WHERE a IN (FROM s CALL f())", "CALL f()", "streaming clause"),
        ("CREATE STREAM s (a INT, A INT)", "A", "twice"),
        ("CREATE STREAM s (a INT PRIMARY KEY)", "PRIMARY KEY", "CREATE TABLE"),
        ("CREATE STREAM s (WATERMARK FOR a AS b)", "b", "own column"),
        ("CREATE STREAM s WITH (path = 'a', PATH = 'b')", "PATH", "twice"),
    ] {
        let error = refusal(text);
        assert!(error.to_string().contains(words), "{text}: {error}");
        assert_eq!(underlined(text, error.span), place, "{text}: {error}");
    }
}

#[test]
fn nothing_is_accepted_and_dropped() {
    for text in [
        "FROM t PREWHERE a",
        "FROM t WITH (NOLOCK)",
        "FROM t TABLESAMPLE (1 PERCENT)",
        "FROM t FOR UPDATE",
        "FROM t SETTINGS a = 1",
        "FROM t FORMAT JSON",
        "FROM range(1) WITH ORDINALITY",
        "SELECT 1 INTO u",
        "SELECT f(1)(2)",
        "SELECT (SELECT 1 FROM t PREWHERE a)",
        "SELECT 1 IN (SELECT 1 FROM t FOR UPDATE)",
        "SELECT * ILIKE 'a' FROM t",
        "FROM t GROUP BY a WITH ROLLUP",
        "FROM t ORDER BY a WITH FILL",
        "FROM t LIMIT 1 BY a",
        "FROM (TABLE(0) CROSS JOIN t)",
        "INSERT INTO t VALUES (1) RETURNING a",
        "CREATE TABLE t (a INT UNIQUE)",
        "CREATE TABLE t (a INT, CHECK (a > 0))",
        "CREATE TEMPORARY TABLE t (a INT)",
        "BEGIN READ ONLY",
    ] {
        assert!(parse(text).is_err(), "{text}");
    }
}

#[test]
fn nearest_needs_a_close_word() {
    assert_eq!(nearest("RUNING_SUM", ["running_avg", "running_sum"]), Some("running_sum"));
    assert_eq!(nearest("pth", ["path", "format"]), Some("path"));
    assert_eq!(nearest("x", ["y"]), None);
    assert_eq!(nearest("colour", ["path", "format"]), None);
}

#[test]
fn mangled_statements_never_panic() {
    let script = "CREATE OR REPLACE STREAM s ( a INT DEFAULT 1 , b AS a , WATERMARK FOR t AS t - INTERVAL '1 day' ) \
        WITH ( k = [ 'é' ] ) ; EXPLAIN ( ANALYZE ) CREATE SINK k AS SELECT CASE WHEN a IN ( ( SELECT 1 ) ) THEN \
        list_filter ( l , x -> x ) END FROM s CALL f ( 1 DAY , n => 2 ) OVER ( TTL 1 DAY ) JOIN u WITHIN ( 1 s , 2 s ) \
        ON t . a WINDOW HOPPING ( SIZE 2 ROWS , ADVANCE BY 1 ROWS ) EMIT FINAL LIMIT 1 ; COPY t TO 'x' ; SET a = - 1";
    assert!(parse(script).is_ok());
    let words: Vec<&str> = script.split(' ').collect();
    let mut state = 7u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    for round in 0..3000 {
        let mut mangled = words.clone();
        mangled[below(words.len())] = words[below(words.len())];
        mangled.remove(below(words.len()));
        mangled.truncate(if round % 2 == 0 { below(words.len()) } else { words.len() });
        if let Err(error) = parse(&mangled.join(" ")) {
            assert_eq!(error.span.start.line, 1, "{mangled:?}: {error}");
        }
    }
}
