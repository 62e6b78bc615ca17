//! Keeps random views up to date under random transactions, and compares them with DataFusion's batch answer after
//! every commit.

mod queries;
mod reference;

use tailrace::arrow::array::{AsArray, RecordBatch};
use tailrace::arrow::datatypes::Int64Type;
use tailrace::{Database, Options};

use self::queries::Generator;
use self::reference::Reference;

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

fn contents(db: &Database, name: &str) -> tailrace::Result<Vec<RecordBatch>> {
    db.query(format!("SELECT * FROM {name}")).wait()?.batches().wait()
}

/// Runs [`VIEWS`] queries for each seed.
pub fn run(seeds: impl Iterator<Item = u64>) -> Result<Tally, Failure> {
    let executor = tokio::runtime::Builder::new_current_thread().build()?;
    let reference = Reference::new();
    let mirrors = [("keyed", reference.table("keyed")?), ("bag", reference.table("bag")?)];
    let mut tally = Tally::default();
    for seed in seeds {
        let mut generator = Generator::new(seed);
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
                    let (stages, query) = (executor.block_on(reference.plan(&query)), query.text);
                    let created = db.execute(format!("CREATE MATERIALIZED VIEW v{view} AS {query}")).wait();
                    match created {
                        Ok(_) => views.push((view, query, stages)),
                        Err(error) => tally.differences.push(format!("seed {seed}: {query}\n  was refused: {error}")),
                    }
                }
                continue;
            }
            let mut tables = String::new();
            for (name, mirror) in &mirrors {
                let batches = contents(&db, name)?;
                tables += &format!("\n  {name}: {:?}", sorted_rows(&batches));
                executor.block_on(mirror.fill(&batches))?;
            }
            for (view, query, stages) in &views {
                let Ok(Ok(wanted)) = stages.as_ref().map(|stages| executor.block_on(reference.answer(stages))) else {
                    tally.unanswered += 1;
                    continue;
                };
                let got = contents(&db, &format!("v{view}"));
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
