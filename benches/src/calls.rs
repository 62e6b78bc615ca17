//! Each built-in `CALL` operator: one thread, ten million rows in memory, 100,000 keys.

use tailrace::{Options, Result};

use crate::data::{COLUMNS, fill, percentile, scramble, timed};

const ROWS: i64 = 10_000_000;

/// Each call, and the columns that are read.
const CALLS: &[(&str, &str)] = &[
    ("counter()", "c.*"),
    ("sequence()", "c.*"),
    ("running_sum(v)", "c.*"),
    ("running_avg(v)", "c.*"),
    ("running_stats(v)", "c.*"),
    ("session_window(ts, gap => INTERVAL '100 milliseconds')", "c.*"),
    ("window_accumulator(v)", "window_sum, window_avg, window_min, window_max, window_count"),
    ("ema(v, 0.1)", "c.*"),
    ("running_percentile(v, 0.9)", "c.*"),
    ("running_distinct(v)", "c.*"),
    ("seen_before(v)", "c.*"),
    ("deduplicate()", "v"),
    ("throttle(INTERVAL '100 milliseconds')", "v"),
    ("debounce(INTERVAL '100 milliseconds')", "v"),
    ("sample(0.1)", "v"),
    ("fold(0, acc -> CASE WHEN v > 500000 THEN acc + 1 ELSE 0 END)", "c.*"),
];

/// Runs the operators named in `only`, or all.
pub fn run(only: &[String]) -> Result<()> {
    let db = Options::new().threads(1).open().wait()?;
    db.execute(format!("CREATE STREAM events ({COLUMNS}, WATERMARK FOR ts AS ts)")).wait()?;
    fill(&db, "events", ROWS, |id| scramble(id) % 100_000)?;
    println!("| operator | million rows a second |\n|---|--:|");
    for (call, columns) in CALLS {
        let name = call.split('(').next().unwrap_or(call);
        if !only.is_empty() && !only.iter().any(|wanted| wanted == name) {
            continue;
        }
        let query = format!("SELECT {columns} FROM events CALL {call} OVER (PARTITION BY k) AS c");
        let once = |_| timed(|| db.query(&query).wait()?.blocking().try_for_each(|batch| batch.map(drop)));
        let mut times = (0..3).map(once).collect::<Result<Vec<_>>>()?;
        println!("| `{name}` | {:.0} |", ROWS as f64 / percentile(&mut times, 0.5));
    }
    Ok(())
}
