//! Incremental operators among DataFusion's own, and `EXPLAIN`.

use datafusion::common::DFSchema;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::logical_expr::{Extension, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::execution_plan::{ChildrenPropertiesMode, ReplaceChildrenOptions};
use datafusion::physical_plan::{collect, limit::GlobalLimitExec};
use datafusion::prelude::SessionContext;

use super::*;
use crate::plan::{Lowered, Planned, Root};
use crate::runtime::exec::IncrementalExec;

pub fn one_shot() -> OneShot {
    OneShot {
        environment: environment(2, 2),
        reading: Reading::default(),
        feeds: Default::default(),
        control: Arc::default(),
    }
}

/// The rows of `node` by falling value.
fn sorted(node: Arc<Node>) -> Planned {
    let (schema, value) = (node.schema.clone(), datafusion::prelude::col("v").sort(false, true));
    let lowered = Lowered { node, schema: Arc::new(DFSchema::try_from(schema.clone()).unwrap()) };
    let leaf = LogicalPlan::Extension(Extension { node: Arc::new(lowered) });
    Planned {
        planned_at: None,
        root: Root::Batch(LogicalPlanBuilder::from(leaf).sort([value]).unwrap().build().unwrap()),
        schema,
        shape: Default::default(),
        stop_after: None,
        reads: Vec::new(),
        waits_for_time: false,
        timing: vec!["random()".into()],
    }
}

fn run(query: &OneShot, planned: &Planned) -> Result<Vec<i64>> {
    let mut output = Vec::new();
    query.run(planned, &SessionContext::new().state(), &mut |batch| into(&mut output)(batch.into()))?;
    Ok(values(&output))
}

#[test]
fn a_batch_plan_reads_scans_and_feeds() {
    let (events, mut query) = (scan(&Partitions::of([at(&[5, 1, 6], 0)]), 0), one_shot());
    let stored = || [Ok(Delta::weighted(batch(&at(&[0, 0], 7)), vec![2, 1]))].into_iter();
    query.feeds.insert("stored".into(), Arc::new(move || Box::new(stored())));
    let union = node(Kind::Union, &[&reorder(&events), &feed("stored")], events.schema.clone());
    assert_eq!(run(&query, &sorted(union)).unwrap(), [8, 7, 7, 2, 0]);
    assert_eq!(query.control.stats().late_rows, 1);
}

#[test]
fn errors_and_cancelling_reach_the_caller() {
    let events = scan(&Partitions::of([at(&[1, 2], 0)]), 0);
    let failing = sorted(check(&events, |_| Err(Error::limit("too much"))));
    assert!(matches!(run(&one_shot(), &failing), Err(Error::Limit(_))));
    let query = one_shot();
    query.control.cancel();
    assert!(matches!(run(&query, &sorted(events)), Err(Error::Cancelled(_))));
}

#[tokio::test]
async fn an_operator_runs_between_stock_ones() {
    let root = reorder(&scan(&Partitions::default(), 0));
    let halves = [vec![batch(&at(&[4, 1], 0))], vec![batch(&at(&[3, 2], 2))]];
    let stock = MemorySourceConfig::try_new_exec(&halves, root.schema.clone(), None).unwrap();
    let plan = IncrementalExec::tree(&root, root.schema.clone(), &Arc::new(one_shot()));
    let plan = plan.replace_children(vec![stock], ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute));
    let limited = Arc::new(GlobalLimitExec::new(plan.unwrap(), 0, Some(3)));
    let output = collect(limited, SessionContext::new().task_ctx()).await.unwrap();
    assert_eq!(values(&output.into_iter().map(Delta::from).collect::<Vec<_>>()), [1, 3, 2]);
}

#[test]
fn explain_shows_operators_their_state_and_their_work() {
    let planned = sorted(reorder(&scan(&Partitions::of([at(&[9, 1, 10], 0)]), 5)));
    let expected = [
        "Batch Sort: v DESC NULLS FIRST",
        "  Reorder: by \"k\" [state reorder: unbounded]",
        "    Scan: events (k, ts, v), watermark delay 5 seconds",
        "Depends on timing: random()",
    ];
    assert_eq!(explain(&planned, Style::Text), expected.join("\n"));
    let graph = explain(&planned, Style::Graphviz);
    assert!(graph.contains(r#"n1 [label="Reorder: by \"k\"\nstate"#) && graph.contains("n2 -> n1;"), "{graph}");
    let analyzed = one_shot().analyze(&planned, &SessionContext::new().state(), Style::Text).unwrap();
    assert!(analyzed.contains("rows in 3, rows out 2") && analyzed.contains("late rows 1"), "{analyzed}");
}
