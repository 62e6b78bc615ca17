//! What one small step costs, with little state and with much, in a database in memory.

use std::time::Duration;

use tailrace::{Database, Result};

use crate::data::{COLUMNS, events, fill, percentile, scramble, timed, value};

const STEPS: i64 = 2_000;

/// The median time of a 100-row commit to a table of `stored` rows, with one view over it: as an `INSERT`, and pushed.
fn commit(view: &str, stored: i64) -> Result<[f64; 2]> {
    let db = Database::in_memory()?;
    db.execute(format!("CREATE TABLE t ({COLUMNS}); CREATE TABLE other ({COLUMNS})")).wait()?;
    db.execute(format!("CREATE MATERIALIZED VIEW m AS {view}")).wait()?;
    let key = |id| scramble(id) % (stored / 10);
    fill(&db, "other", stored / 10, |id| id)?;
    fill(&db, "t", stored, key)?;
    let ids = |step: i64| stored + 100 * step..stored + 100 * (step + 1);
    let insert = |step| {
        let rows: Vec<_> = ids(step).map(|id| format!("({id}, {}, {})", key(id), value(id))).collect();
        let sql = format!("INSERT INTO t (id, k, v) VALUES {}", rows.join(", "));
        timed(|| db.execute(sql).wait().map(drop))
    };
    let push = |step| events(ids(step), key).and_then(|rows| timed(|| db.push("t", rows).wait()));
    // Few enough that the small table stays small.
    let mut inserts = (0..150).map(insert).collect::<Result<Vec<_>>>()?;
    let mut pushes = (150..300).map(push).collect::<Result<Vec<_>>>()?;
    Ok([percentile(&mut inserts, 0.5), percentile(&mut pushes, 0.5)])
}

pub fn commits() -> Result<()> {
    let views = [
        ("filter", "SELECT id, v FROM t WHERE v % 2 = 0"),
        ("group", "SELECT k, count(*) AS n, sum(v) AS total, max(v) AS top FROM t GROUP BY k"),
        ("join", "SELECT t.id, other.v FROM t JOIN other ON t.k = other.k"),
        ("sort with limit", "SELECT id, v FROM t ORDER BY v DESC LIMIT 10"),
        ("unnest", "SELECT id, unnest([k, v]) AS part FROM t"),
    ];
    println!("| view | `INSERT`, 100,000 rows | 10 million | ratio | pushed, 100,000 rows | 10 million | ratio |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, view) in views {
        let (small, large) = (commit(view, 100_000)?, commit(view, 10_000_000)?);
        let [insert, push] =
            [0, 1].map(|way| format!("{:.0} | {:.0} | {:.2}", small[way], large[way], large[way] / small[way]));
        println!("| {name} | {insert} | {push} |");
    }
    Ok(())
}

/// The times from pushing `rows` rows to having the changes of `query`, over a stream that has had each key once.
fn round_trips(setup: &str, query: &str, keys: i64, rows: i64, steps: i64) -> Result<Vec<Duration>> {
    let db = Database::in_memory()?;
    db.execute(format!("CREATE STREAM s ({COLUMNS}, WATERMARK FOR ts AS ts); {setup}")).wait()?;
    fill(&db, "s", keys, |id| id)?;
    let mut changes = db.query(query).wait()?.blocking();
    let mut seen = 0;
    while seen < keys as usize {
        seen += changes.next().transpose()?.map_or(usize::MAX / 2, |batch| batch.num_rows());
    }
    let once = |step: i64| {
        let batch = events(keys + rows * step..keys + rows * (step + 1), |id| scramble(id) % keys)?;
        timed(|| db.push("s", batch).wait().and_then(|()| changes.next().transpose().map(drop)))
    };
    (0..steps).map(once).collect()
}

pub fn open_keys() -> Result<()> {
    let query = "SELECT k, count(*) AS n, sum(v) AS total FROM s WINDOW TUMBLING (SIZE 1 HOUR) GROUP BY k EMIT CHANGES";
    let median = |keys| round_trips("", query, keys, 100, STEPS).map(|mut times| percentile(&mut times, 0.5));
    let (few, many) = (median(1_000)?, median(1_000_000)?);
    println!(
        "A 100-row EMIT CHANGES step: {few:.1} µs with 1,000 open keys, {many:.1} µs with a million ({:.2} ×)",
        many / few
    );
    Ok(())
}

pub fn latency() -> Result<()> {
    let view = "CREATE MATERIALIZED VIEW m AS SELECT k, count(*) AS n, sum(v) AS total FROM s GROUP BY k";
    let mut times = round_trips(view, "SELECT * FROM m EMIT CHANGES", 1_000, 1, 50 * STEPS)?;
    let (median, tail) = (percentile(&mut times, 0.5), percentile(&mut times, 0.99));
    println!("From pushing one row to a view's change: p50 {median:.1} µs, p99 {tail:.1} µs");
    Ok(())
}
