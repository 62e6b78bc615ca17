//! The JSON operators and `proctime()`, through DataFusion's SQL.

use datafusion::common::Result;
use datafusion::prelude::{SessionConfig, SessionContext};

use crate::driver::as_text;

/// The values of the first row, joined by `|`. `j` is JSON text, `s` a struct and `l` a list.
async fn select(columns: &str) -> Result<String> {
    let mut context =
        SessionContext::new_with_config(SessionConfig::new().set_str("datafusion.sql_parser.dialect", "postgresql"));
    tailrace_udfs::register_scalar_functions(&mut context)?;
    let json = r#"{"user": {"id": "u1", "age": 7}, "tags": ["a", "b", [1.0]], "none": null, "n": "5"}"#;
    let table =
        format!("SELECT '{json}' AS j, named_struct('userId', 4, 'l', [named_struct('a', 'x')]) AS s, [10, 20] AS l");
    context.sql(&format!("CREATE TABLE t AS {table}")).await?;
    let (columns, rest) = columns.split_once(';').unwrap_or((columns, ""));
    let batches = context.sql(&format!("SELECT {columns} FROM t {rest}")).await?.collect().await?;
    Ok(batches[0].columns().iter().map(|column| as_text(column).remove(0)).collect::<Vec<_>>().join("|"))
}

#[tokio::test]
async fn operators_follow_postgresql() {
    for (columns, expected) in [
        (
            "j->'user'->>'id', j->'user'->'id', j->'none', (j->>'none') IS NULL, j->'tags'->>(-2)",
            r#"u1|"u1"|null|true|b"#,
        ),
        ("j->'user'->'age', count(*); GROUP BY 1 ORDER BY 1", "7|1"),
        ("CAST(j->'user'->'age' AS INT) + 1, CAST(j->'n' AS INT), CAST(j->'none' AS INT) IS NULL", "8|5|true"),
        ("j #>> '{tags,0}', j #> ['user', 'age'], j->>(s->'l'->0->>'a') IS NULL", "a|7|true"),
        ("j ? 'none', j ? 'id', j->'tags' ? 'b', (j->'missing' ? 'b') IS NULL", "true|false|true|true"),
        (r#"j @> '{"user": {"age": 7.0}}', j @> '{"age": 7}', j @> '{"tags": [[1], "a"]}'"#, "true|false|true"),
        (r#"j->'tags' @> '"a"', j @> '{"tags": "a"}', j->'tags' @> '[1]', '{}' <@ j"#, "true|false|false|true"),
        (
            "(s->'userid') + 1, s->>'l', s->'l'->0->>'a', l->0, l->>(-1), (l->2) IS NULL",
            r#"5|[{"a":"x"}]|x|10|20|true"#,
        ),
        (r#"l @> [20], l @> [30], s @> '{"userId": 4}', s ? 'l', l ? 10"#, "true|false|true|true|true"),
        ("to_json(l), to_json([1.5, 'NaN'::DOUBLE]), to_json(l->2) IS NULL", r#"[10,20]|[1.5,"NaN"]|true"#),
        ("proctime() > TIMESTAMP '2020-01-01', json_get_int(j, 'user', 'age')", "true|7"),
    ] {
        assert_eq!(select(columns).await.unwrap(), expected, "{columns}");
    }
}

#[tokio::test]
async fn mistakes_are_explained() {
    for (columns, message) in
        [("s->'user_id'", "did you mean `userId`"), ("(l->0)->'a'", "take JSON text"), ("j @> '{'", "not JSON")]
    {
        let error = select(columns).await.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
