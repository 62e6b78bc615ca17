//! The command line's arguments.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use chrono::{DateTime, Utc};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueHint};
use tailrace::arrow::compute::kernels::cast_utils::string_to_datetime;
use tailrace::{Options, Replay};

use crate::output::{Format, Output};

const MAX_THREADS: i64 = 1024;

/// Streaming SQL in one process. Without a command, opens a shell, or replays the SQL that is piped in.
#[derive(Parser)]
#[command(name = "tailrace", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Replay these statements instead of opening a shell
    #[arg(short = 'c', value_name = "SQL", allow_hyphen_values = true)]
    pub sql: Option<String>,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Subcommand)]
pub enum Command {
    /// Read every source to its present end, close all windows, and exit
    Replay {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        range: Range,
    },
    /// Follow the sources until stopped; SIGINT or SIGTERM takes a snapshot and exits
    Run {
        #[command(flatten)]
        source: Source,
        /// Stop at the sources' present end, and leave open windows open for the next run
        #[arg(long)]
        until_caught_up: bool,
        /// Once caught up, move every watermark to this time
        #[arg(long, value_name = "TIME", requires = "until_caught_up", value_parser = time)]
        close_before: Option<DateTime<Utc>>,
    },
    /// Run the jobs behind HTTP and the PostgreSQL protocol; SIGINT or SIGTERM drains, takes a snapshot and exits
    Serve {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        listening: Listening,
    },
    /// List, verify or restore the snapshots of a database
    State {
        #[command(subcommand)]
        command: StateCommand,
    },
    /// Run the scheduler or an executor of a cluster, for replay --cluster
    Cluster {
        #[command(subcommand)]
        command: crate::cluster::ClusterCommand,
    },
    /// Print a script that lets a shell complete tailrace's arguments
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum StateCommand {
    /// List the snapshots
    List,
    /// Check every snapshot's files against their checksums
    Verify,
    /// Make an earlier snapshot the newest
    Restore {
        /// Its number, as `state list` shows it
        snapshot: u64,
    },
}

/// Where the SQL comes from.
#[derive(Args)]
pub struct Source {
    /// A file of SQL, or - for standard input
    #[arg(value_hint = ValueHint::FilePath)]
    pub file: Option<PathBuf>,
    /// The statements themselves
    #[arg(short = 'c', value_name = "SQL", conflicts_with = "file", allow_hyphen_values = true)]
    pub sql: Option<String>,
}

impl Source {
    pub fn is_given(&self) -> bool {
        self.file.is_some() || self.sql.is_some()
    }
}

/// Where a server listens, and who may use it.
#[derive(Args)]
pub struct Listening {
    /// Serve HTTP at HOST:PORT, or at a PORT on loopback [default without --pg: 8080]
    #[arg(long, value_name = "ADDR")]
    pub http: Option<String>,
    /// Serve the PostgreSQL protocol there [default without --http: 5433]
    #[arg(long, value_name = "ADDR")]
    pub pg: Option<String>,
    /// A TOML file of tokens, tenants, allowed paths and hosts, limits and TLS
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: Option<PathBuf>,
}

/// Which rows a replay keeps.
#[derive(Args)]
pub struct Range {
    /// Keep only rows with this event time or a later one
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Option<DateTime<Utc>>,
    /// Keep only rows with an event time before this
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Option<DateTime<Utc>>,
    /// Treat no row as late
    #[arg(long)]
    keep_late: bool,
}

impl Range {
    pub fn into_replay(self) -> Replay {
        if self.from.zip(self.to).is_some_and(|(from, to)| from > to) {
            usage_error("--from is later than --to");
        }
        let mut replay = Replay::default();
        (replay.from, replay.to, replay.keep_late) = (self.from, self.to, self.keep_late);
        replay
    }
}

/// The flags that every command takes.
#[derive(Args)]
#[command(next_help_heading = "Settings")]
pub struct Settings {
    /// Keep catalog, data and state in this folder or s3:// address, and resume from it [default: in memory]
    #[arg(long, global = true, value_name = "DIR", value_hint = ValueHint::DirPath)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub db: Option<String>,
    /// How results are printed
    #[arg(long, global = true, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
    /// The most rows that a table shows on a terminal; 0 shows all
    #[arg(long, global = true, value_name = "N", default_value_t = 40)]
    max_rows: usize,
    /// In CSV, put ' before text that a spreadsheet would run as a formula
    #[arg(long, global = true)]
    escape_formulas: bool,
    /// How many threads share the work [default: one a core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_THREADS))]
    threads: Option<u16>,
    /// The most rows read from a source in one step
    #[arg(long, global = true, value_name = "N")]
    step_rows: Option<NonZeroUsize>,
    /// Move cold state to disk past this size, such as 512MB or 2GB
    #[arg(long, global = true, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<usize>,
    /// How often a snapshot is taken and sinks publish
    #[arg(long, global = true, value_name = "DURATION", default_value = "5s", value_parser = interval)]
    snapshot_interval: Duration,
    /// Read files and run queries on this cluster; for replay and run --until-caught-up
    #[arg(long, global = true, value_name = "df://HOST:PORT")]
    pub cluster: Option<String>,
}

impl Settings {
    pub fn options(&self) -> Options {
        let mut options = Options::new().snapshot_interval(self.snapshot_interval);
        if let Some(location) = &self.db {
            options = options.location(location);
        }
        if let Some(threads) = self.threads {
            options = options.threads(threads.into());
        }
        if let Some(rows) = self.step_rows {
            options = options.step_rows(rows.get());
        }
        if let Some(bytes) = self.memory_limit {
            crate::allocator::be_frugal();
            options = options.memory_limit(bytes);
        }
        if let Some(scheduler) = &self.cluster {
            options = crate::cluster::using(options, scheduler);
        }
        options
    }

    pub fn output(&self) -> Output {
        Output::new(self.format, self.max_rows, self.escape_formulas)
    }
}

/// Exits with status 2, as for any other wrong argument.
pub fn usage_error(message: &str) -> ! {
    Cli::command().error(ErrorKind::ArgumentConflict, message).exit()
}

fn time(text: &str) -> Result<DateTime<Utc>, &'static str> {
    string_to_datetime(&Utc, text)
        .or_else(|_| string_to_datetime(&Utc, &format!("{text}:00")))
        .map_err(|_| "write it like 2025-03-01, '2025-03-01 08:30' or 2025-03-01T08:30:00+01:00")
}

fn interval(text: &str) -> Result<Duration, String> {
    match tailrace_sql::parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be positive".into()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = tailrace_sql::parse_size(text).ok_or("write a positive size like 512MB or 2GB")?;
    Ok(bytes.try_into().unwrap_or(usize::MAX))
}
