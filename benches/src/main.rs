//! The benchmarks that run inside one process, and the long run of random queries. `run.py` has the others.

mod calls;
mod data;
mod differential;
mod steps;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
enum Command {
    /// Rows a second of each built-in CALL operator, or of those named.
    Calls { operators: Vec<String> },
    /// A 100-row commit under a view, over few stored rows and many.
    Commits,
    /// A 100-row EMIT CHANGES step, with few open keys and many.
    OpenKeys,
    /// The time from pushing a row to receiving a view's change.
    Latency,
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
        Command::Calls { operators } => Ok(calls::run(&operators)?),
        Command::Commits => Ok(steps::commits()?),
        Command::OpenKeys => Ok(steps::open_keys()?),
        Command::Latency => Ok(steps::latency()?),
        Command::Differential { queries, first_seed } => {
            let mut tally = differential::run(first_seed..first_seed + queries.div_ceil(differential::VIEWS))?;
            let differences = std::mem::take(&mut tally.differences);
            differences.iter().for_each(|difference| println!("{difference}"));
            println!("{tally:?}, {} differences", differences.len());
            if differences.is_empty() { Ok(()) } else { Err("some views differ".into()) }
        }
    }
}
