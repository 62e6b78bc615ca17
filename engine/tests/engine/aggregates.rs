//! A user's aggregate in windows, under deletes and across restarts.

use std::sync::Arc;

use tailrace::arrow::array::{ArrayRef, AsArray};
use tailrace::arrow::datatypes::{DataType, Int64Type};
use tailrace::datafusion::common::{Result, ScalarValue};
use tailrace::datafusion::logical_expr::function::AccumulatorArgs;
use tailrace::datafusion::logical_expr::{Accumulator, Volatility, create_udaf};

use crate::support::{cells, replay, rows, run};

#[derive(Debug)]
struct Product(i64);

impl Accumulator for Product {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0 *= values[0].as_primitive::<Int64Type>().iter().flatten().product::<i64>();
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    /// Uses the state up, as DataFusion allows.
    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![std::mem::take(&mut self.0).into()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.0.into())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

#[test]
fn a_registered_aggregate_works_everywhere_even_under_a_built_in_name() {
    let folder = tempfile::tempdir().unwrap();
    let run = |sql: &str| {
        let (integer, start) = (DataType::Int64, Arc::new(|_: AccumulatorArgs<'_>| Ok(Box::new(Product(1)) as _)));
        let one = vec![integer.clone()];
        let product = create_udaf("sum", one.clone(), Arc::new(integer), Volatility::Immutable, start, Arc::new(one));
        let db = replay().location(folder.path().display().to_string()).aggregate(product).open().wait().unwrap();
        let rows = cells(&db.query(sql).wait().unwrap().batches().wait().unwrap());
        db.close().wait().unwrap();
        rows.concat().join(" ")
    };
    run("CREATE STREAM s (v BIGINT, t BIGINT, ts AS to_timestamp_seconds(t), WATERMARK FOR ts AS ts - INTERVAL '9 seconds');
         CREATE TABLE t (v BIGINT);
         CREATE MATERIALIZED VIEW hops AS SELECT sum(v) AS p FROM s WINDOW HOPPING (SIZE 8 SECONDS, ADVANCE BY 4 SECONDS);
         CREATE MATERIALIZED VIEW runs AS SELECT sum(v) AS p, sum(DISTINCT v) AS q FROM s WINDOW SESSION (2 SECONDS);
         CREATE MATERIALIZED VIEW kept AS SELECT sum(v) AS p FROM t;
         INSERT INTO s VALUES (2, 1), (3, 5);
         INSERT INTO t VALUES (2), (3), (3), (5);
         SELECT 1");
    assert_eq!(run("INSERT INTO s VALUES (3, 3); DELETE FROM t WHERE v = 2; SELECT * FROM runs"), "18 6");
    assert_eq!(run("SELECT p FROM hops ORDER BY p"), "3 6 18");
    assert_eq!(run("SELECT * FROM kept"), "45");
}

#[test]
fn explain_says_that_a_group_which_keeps_its_values_is_unbounded() {
    let db = replay().open().wait().unwrap();
    run(&db, "CREATE STREAM s (v BIGINT)");
    for (aggregate, is_bounded) in
        [("sum(v)", true), ("max(v)", true), ("median(v)", false), ("count(DISTINCT v)", false)]
    {
        let plan = rows(&db, &format!("EXPLAIN SELECT {aggregate} FROM s EMIT CHANGES")).join("\n");
        assert_eq!(plan.contains("unbounded"), !is_bounded, "{plan}");
    }
}
