//! Each operator, planned from SQL, through DataFusion's own `collect` and beneath its own limit.

use datafusion::physical_plan::{collect, limit::GlobalLimitExec};
use datafusion::prelude::SessionContext;

use super::physical::one_shot;
use super::*;
use crate::plan::{Catalog, Goal, Layout, Planner, Relation, Root, session};
use crate::runtime::exec::IncrementalExec;

/// One stream, `events`, whose `v` is 0, 1 and 2.
struct Events;

impl Catalog for Events {
    fn relation(&self, _: &str) -> Result<Option<Relation>> {
        let Kind::Scan(scan) = scan(&Partitions::of([at(&[1, 2, 3], 0)]), 0).kind.clone() else { return Ok(None) };
        let layout = Arc::new(Layout::plain(scan.source.schema()));
        Ok(Some(Relation::Source { source: scan.source, policy: scan.policy, layout, is_table: false }))
    }

    fn names(&self) -> Vec<String> {
        Vec::new()
    }

    fn path(&self, path: &str, _: bool) -> Result<Relation> {
        Err(Error::sql(path))
    }
}

const ROWS: &str = "WITH s AS (SELECT value AS v, to_timestamp_millis(1000 * value * value) AS ts FROM range(4))";

/// The times are 0, 1, 4 and 9 seconds.
const CASES: &[(&str, &str, &[i64])] = &[
    ("window_aggregate", "SELECT sum(v) FROM s WINDOW TUMBLING (SIZE 5 SECONDS)", &[3, 3]),
    ("window_aggregate", "SELECT sum(v) FROM s WINDOW HOPPING (SIZE 10 SECONDS, ADVANCE BY 5 SECONDS)", &[3, 3, 6]),
    ("session_aggregate", "SELECT sum(v) FROM s WINDOW SESSION (2 SECONDS)", &[1, 2, 3]),
    ("rows_aggregate", "SELECT sum(v) FROM s WINDOW TUMBLING (SIZE 2 ROWS)", &[1, 5]),
    ("aggregate", "SELECT sum(v) FROM s GROUP BY v % 2", &[2, 4]),
    ("interval_join", "SELECT b.v FROM s a JOIN s b WITHIN 3 SECONDS ON a.v < b.v", &[1, 2]),
    ("asof_join", "SELECT b.v FROM s a ASOF JOIN s b ON a.ts > b.ts", &[0, 1, 2]),
    (
        "lookup_join",
        "SELECT value FROM events JOIN range(2) ON value = v WHERE k IS NOT NULL AND ts IS NOT NULL",
        &[0, 1],
    ),
    ("join", "SELECT a.v FROM s a JOIN s b ON a.v = b.v + 2", &[2, 3]),
    ("call", "SELECT running_sum FROM s CALL running_sum(v) OVER (ORDER BY ts)", &[0, 1, 3, 6]),
    (
        "over",
        "SELECT lag(running_sum, 1, 9) OVER (ORDER BY ts) FROM s CALL running_sum(v) OVER (ORDER BY ts)",
        &[0, 1, 3, 9],
    ),
    ("partition_over", "SELECT sum(v) OVER () FROM s", &[6, 6, 6, 6]),
    ("top_n", "SELECT v FROM s ORDER BY v DESC LIMIT 2", &[2, 3]),
];

fn has(node: &Node, operator: &str) -> bool {
    matches!(&node.kind, Kind::Stateful(own) if own.spec.name() == operator)
        || node.inputs.iter().any(|input| has(input, operator))
}

#[test]
fn every_operator_runs_beneath_a_stock_one() {
    let (session, operators) = (session(Default::default(), 2).unwrap(), Default::default());
    let planner = Planner { catalog: &Events, session: &session, operators: &operators, parameters: &[] };
    let executor = tokio::runtime::Runtime::new().unwrap();
    for (operator, sql, expected) in CASES {
        let query = tailrace_sql::parse_query(&format!("{ROWS} {sql}")).unwrap();
        let Root::Incremental(root) = planner.query(&query, Goal::OneShot).unwrap().root else { panic!("{sql}") };
        assert!(has(&root, operator), "{sql}");
        let plan = IncrementalExec::tree(&root, root.schema.clone(), &Arc::new(one_shot()));
        let limited = Arc::new(GlobalLimitExec::new(plan, 0, Some(10)));
        let batches = executor.block_on(collect(limited, SessionContext::new().task_ctx())).unwrap();
        let mut values: Vec<i64> =
            batches.iter().flat_map(|batch| crate::time::ticks(batch.column(0)).to_vec()).collect();
        values.sort();
        assert_eq!(values, *expected, "{sql}");
    }
}
