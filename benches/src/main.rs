//! Tailrace's benchmarks, and its long run of random queries.

mod differential;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
enum Command {
    /// Compares random materialized views with DataFusion's batch answer, after every commit.
    Differential {
        #[arg(long, default_value_t = 100_000)]
        queries: u64,
        #[arg(long, default_value_t = 0)]
        first_seed: u64,
    },
}

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    match Command::parse() {
        Command::Differential { queries, first_seed } => {
            let mut tally = differential::run(first_seed..first_seed + queries.div_ceil(differential::VIEWS))?;
            let differences = std::mem::take(&mut tally.differences);
            differences.iter().for_each(|difference| println!("{difference}"));
            println!("{tally:?}, {} differences", differences.len());
            if differences.is_empty() { Ok(()) } else { Err("some views differ".into()) }
        }
    }
}
