//! Keeps random views up to date under random transactions, and compares them with DataFusion's batch answer after
//! every commit.

mod queries;

use std::sync::Arc;

use rand::prelude::*;
use tailrace::arrow::array::{AsArray, RecordBatch};
use tailrace::arrow::datatypes::Int64Type;
use tailrace::datafusion::datasource::MemTable;
use tailrace::datafusion::prelude::{SessionConfig, SessionContext};
use tailrace::{Database, Options};

use self::queries::Generator;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// How many views share one database and its transactions.
pub const VIEWS: u64 = 10;
const COMMITS: usize = 3;

#[derive(Debug, Default)]
pub struct Tally {
    pub queries: u64,
    pub comparisons: u64,
    /// Comparisons in which the answer had rows.
    pub not_empty: u64,
    /// Comparisons for which DataFusion itself failed.
    pub unanswered: u64,
    pub differences: Vec<String>,
}

fn sorted_rows(batches: &[RecordBatch]) -> Vec<Vec<Option<i64>>> {
    let mut rows = Vec::new();
    for batch in batches {
        let mut columns: Vec<_> =
            batch.columns().iter().map(|column| column.as_primitive::<Int64Type>().iter()).collect();
        rows.extend((0..batch.num_rows()).map(|_| columns.iter_mut().map(|column| column.next().flatten()).collect()));
    }
    rows.sort();
    rows
}

/// Gives `reference` the tables' present rows, and describes them.
fn mirror(db: &Database, reference: &SessionContext) -> Result<String, Failure> {
    let mut described = String::new();
    for table in ["keyed", "bag"] {
        let rows = db.query(format!("SELECT * FROM {table}")).wait()?;
        let (schema, batches) = (rows.schema(), rows.batches().wait()?);
        described += &format!("\n  {table}: {:?}", sorted_rows(&batches));
        reference.deregister_table(table)?;
        reference.register_table(table, Arc::new(MemTable::try_new(schema, vec![batches])?))?;
    }
    Ok(described)
}

/// Runs [`VIEWS`] queries for each seed.
pub fn run(seeds: impl Iterator<Item = u64>) -> Result<Tally, Failure> {
    let executor = tokio::runtime::Builder::new_current_thread().build()?;
    let reference = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
    // That rule moves a false condition beneath an aggregate without keys, whose one row then wrongly stays.
    reference.remove_optimizer_rule("push_down_filter");
    let mut tally = Tally::default();
    for seed in seeds {
        let mut generator = Generator(StdRng::seed_from_u64(seed));
        let db = Options::new().threads(1 + seed as usize % 3).open().wait()?;
        db.execute("CREATE TABLE keyed (a BIGINT PRIMARY KEY, b BIGINT, c BIGINT)").wait()?;
        db.execute("CREATE TABLE bag (a BIGINT, b BIGINT, c BIGINT)").wait()?;
        let mut views = Vec::new();
        for commit in 0..=COMMITS {
            let writes: Vec<_> = (0..if commit == 0 { 10 } else { 3 }).map(|_| generator.write()).collect();
            db.execute(format!("BEGIN; {}; ROLLBACK", generator.write())).wait()?;
            db.execute(format!("BEGIN; {}; COMMIT", writes.join("; "))).wait()?;
            if commit == 0 {
                for view in 0..VIEWS {
                    let query = generator.query(view as usize % 3);
                    let created = db.execute(format!("CREATE MATERIALIZED VIEW v{view} AS {query}")).wait();
                    match created {
                        Ok(_) => views.push((view, query)),
                        Err(error) => tally.differences.push(format!("seed {seed}: {query}\n  was refused: {error}")),
                    }
                }
                continue;
            }
            let tables = mirror(&db, &reference)?;
            for (view, query) in &views {
                let Ok(wanted) = executor.block_on(async { reference.sql(query).await?.collect().await }) else {
                    tally.unanswered += 1;
                    continue;
                };
                let got = db.query(format!("SELECT * FROM v{view}")).wait().and_then(|rows| rows.batches().wait());
                let (got, wanted) = (got.map(|got| sorted_rows(&got)), sorted_rows(&wanted));
                tally.comparisons += 1;
                tally.not_empty += u64::from(!wanted.is_empty());
                if got.as_ref().ok() != Some(&wanted) {
                    tally.differences.push(format!("seed {seed}: {query}{tables}\n  got {got:?}\n  wanted {wanted:?}"));
                }
            }
        }
        tally.queries += VIEWS;
        db.close().wait()?;
    }
    Ok(tally)
}

#[test]
fn views_equal_the_batch_answer_after_every_commit() {
    let run = std::thread::Builder::new().stack_size(64 << 20).spawn(|| run(0..25).unwrap());
    let tally = run.unwrap().join().unwrap();
    assert!(tally.differences.is_empty(), "{}", tally.differences.join("\n"));
    assert!(tally.not_empty > tally.comparisons / 2 && tally.unanswered < tally.comparisons / 20, "{tally:?}");
}
