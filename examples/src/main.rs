//! An operator of your own: how far each share has fallen from its peak. Run `cargo run -p tailrace-examples`.

use tailrace::Options;
use tailrace::arrow::util::pretty::pretty_format_batches;
use tailrace::datafusion::common::Result;
use tailrace::udfs::{CallSignature, PerRow, RowContext, RowOperator};

struct Drawdown;

impl RowOperator for Drawdown {
    type Arguments = f64;
    type State = Option<f64>;
    type Output = f64;
    const STATE: &[&str] = &["peak"];

    fn signature(&self) -> CallSignature {
        CallSignature::new("drawdown", "How far price is below its peak.").per_row("price").columns(["drawdown"])
    }

    fn on_row(&self, peak: &mut Option<f64>, price: f64, row: &mut RowContext<f64>) -> Result<()> {
        let highest = *peak.insert(peak.map_or(price, |peak| peak.max(price)));
        row.emit(highest - price);
        Ok(())
    }
}

fn worst_falls() -> tailrace::Result<String> {
    let db = Options::new().operator(PerRow::new(Drawdown)).open().wait()?;
    let trades = db.flow_from_path(concat!(env!("CARGO_MANIFEST_DIR"), "/data/trades.csv"));
    let falls = trades.group_by(["symbol"]).call(tailrace::Call::new("drawdown").argument("price").order_by("ts"));
    let worst = falls.aggregate(["round(max(drawdown), 2) AS worst"]).sort("symbol", false);
    Ok(pretty_format_batches(&worst.collect().wait()?)?.to_string())
}

fn main() -> tailrace::Result<()> {
    println!("{}", worst_falls()?);
    Ok(())
}

#[test]
fn finds_the_worst_fall_of_each_share() {
    assert_eq!(worst_falls().unwrap(), include_str!("../expected/drawdown.txt").trim_end());
}
