//! Large and deep texts.

use tailrace_sql::limits::{MAX_BYTES, MAX_DEPTH, MAX_NESTING, MAX_SUBQUERY_NESTING};
use tailrace_sql::parse;

use crate::refusal;

fn subqueries(levels: usize) -> String {
    format!("{}1{}", "(SELECT ".repeat(levels), ")".repeat(levels))
}

#[test]
fn deep_texts_are_refused() {
    for (start, link) in [
        ("SELECT 1", " + 1"),
        ("SELECT a", " OR a"),
        ("SELECT a", " IS NULL"),
        ("SELECT a", "::INT"),
        ("SELECT a", "[1]"),
        ("SELECT", " NOT"),
        ("SELECT", " INTERVAL"),
        ("SELECT", " CASE WHEN"),
        ("SELECT", " ("),
        ("SELECT a::", "STRUCT<a INT, b "),
        ("SELECT 1, 2", " UNION SELECT 1, 2"),
        ("FROM t", " JOIN t ON true"),
        ("FROM t", ", t"),
        ("FROM t", " CALL f()"),
        ("FROM t", " |> SELECT a, b"),
        ("WITH a AS (FROM t)", ", a AS (FROM a)"),
    ] {
        let error = refusal(&format!("{start}{}", link.repeat(5 * MAX_DEPTH)));
        assert!(error.message.contains("limit"), "{link}: {error}");
    }
    assert!(refusal(&format!("SELECT {}", subqueries(MAX_SUBQUERY_NESTING + 1))).message.contains("limit"));
    assert!(refusal(&" ".repeat(MAX_BYTES + 1)).message.contains("limit"));
}

#[test]
fn texts_at_the_limits_parse() {
    let nested = |open: &str, close: &str| format!("{}1{}", open.repeat(MAX_NESTING), close.repeat(MAX_NESTING));
    for text in [
        format!("SELECT 1{} IN (1)", " + 1".repeat(MAX_DEPTH - 5)),
        format!("SELECT a{}", " OR a = 1".repeat(MAX_DEPTH - 5)),
        format!("SELECT 1{}", " UNION SELECT 1".repeat(MAX_DEPTH - 5)),
        format!("SELECT CASE{} END", " WHEN a = 1 AND b THEN 2".repeat(2 * MAX_DEPTH)),
        format!("FROM {}t{}", "(FROM ".repeat(MAX_NESTING), ")".repeat(MAX_NESTING)),
        format!("SELECT {}", subqueries(MAX_SUBQUERY_NESTING)),
        format!("SELECT {}", nested("f(", ")")),
        format!("SELECT {}", nested("CASE WHEN a THEN ", " END")),
    ] {
        parse(&format!("CREATE VIEW v AS {text}")).unwrap_or_else(|error| panic!("{}: {error}", &text[..30]));
    }
}

#[test]
fn any_nesting_parses_on_any_stack() {
    for levels in 1..=MAX_SUBQUERY_NESTING {
        for kilobytes in [128, 512, 1024, 2048] {
            let thread = std::thread::Builder::new().stack_size(kilobytes << 10);
            let parsing =
                thread.spawn(move || parse(&format!("CREATE VIEW v AS SELECT {}", subqueries(levels))).is_ok());
            assert!(parsing.unwrap().join().unwrap());
        }
    }
}

#[test]
fn long_lists_parse() {
    assert!(parse(&format!("INSERT INTO t VALUES (0, 'a'){}", ", (-1, 'b')".repeat(100_000))).is_ok());
    assert!(parse(&format!("FROM t WHERE a IN (0{})", ", 1".repeat(100_000))).is_ok());
}

#[test]
fn backtracking_is_bounded() {
    refusal(&format!("SELECT {} +", "CAST(".repeat(50)));
    refusal(&format!("SELECT {}'a'{}", "position(".repeat(50), ", 'b')".repeat(50)));
}
