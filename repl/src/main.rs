//! The `tailrace` command: runs scripts, or opens a shell.

mod allocator;
mod cli;
mod cluster;
mod command;
mod failure;
mod log;
mod output;
mod runner;
mod screen;
mod script;
#[cfg(feature = "server")]
mod serve;
mod shell;
mod signals;
mod status;
mod text;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use clap::{CommandFactory, Parser};
use tailrace::{Mode, Replay, Snapshots};

use crate::cli::{Cli, Command, Settings, Source, StateCommand, usage_error};
use crate::failure::{Failure, Result};
use crate::runner::Runner;
use crate::script::Script;
use crate::signals::{OnInterrupt, Signals};

/// Enough for the engine to plan on, so that it need not map a stack of its own for each statement.
const STACK_BYTES: usize = 64 << 20;

fn main() -> ExitCode {
    let result = match std::thread::Builder::new().name("tailrace".into()).stack_size(STACK_BYTES).spawn(dispatch) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(error) => Err(Failure::new(format!("cannot start a thread: {error}"))),
    };
    failure::exit_status(result).into()
}

fn dispatch() -> Result<()> {
    let Cli { command, sql, settings } = Cli::parse();
    if command.is_some() && sql.is_some() {
        usage_error("-c goes after the command, as in: tailrace replay -c SQL");
    }
    let ends = matches!(command, None | Some(Command::Replay { .. } | Command::Run { until_caught_up: true, .. }));
    if settings.cluster.is_some() && !ends {
        usage_error("--cluster goes with replay, or with run --until-caught-up");
    }
    log::start(matches!(command, Some(Command::Run { .. } | Command::Serve { .. })) && !io::stderr().is_terminal());
    match command {
        None if sql.is_none() && io::stdin().is_terminal() => shell::run(&settings),
        None => replay(&settings, Source { file: None, sql }, Replay::default()),
        Some(Command::Replay { source, range }) => replay(&settings, source, range.into_replay()),
        Some(Command::Run { source, until_caught_up, close_before }) => {
            follow(&settings, source, if until_caught_up { Mode::UntilCaughtUp { close_before } } else { Mode::Live })
        }
        #[cfg(feature = "server")]
        Some(Command::Serve { source, listening }) => serve::run(&settings, source, listening),
        #[cfg(not(feature = "server"))]
        Some(Command::Serve { .. }) => Err(Failure::new("this build cannot serve: build it with the server feature")),
        Some(Command::State { command }) => state(&settings, command),
        Some(Command::Cluster { command }) => cluster::run(&settings, command),
        Some(Command::Completions { shell }) => completions(shell),
    }
}

fn replay(settings: &Settings, source: Source, replay: Replay) -> Result<()> {
    if !source.is_given() && io::stdin().is_terminal() {
        usage_error("replay needs a FILE, -c SQL, or SQL on standard input");
    }
    run_to_end(settings, &Script::read(source)?, Mode::Replay(replay), OnInterrupt::Abort)
}

fn follow(settings: &Settings, source: Source, mode: Mode) -> Result<()> {
    let script = match source.is_given() {
        true => Script::read(source)?,
        false if settings.db.is_some() => Script::default(),
        false => usage_error("run needs a FILE, -c SQL, or a --db whose jobs it resumes"),
    };
    run_to_end(settings, &script, mode, OnInterrupt::Finish)
}

/// Runs a script, then its jobs, and closes the database whatever happened.
fn run_to_end(settings: &Settings, script: &Script, mode: Mode, on_interrupt: OnInterrupt) -> Result<()> {
    let signals = Signals::catch()?;
    let db = settings.options().mode(mode).hold_jobs().open().wait()?;
    let control = signals.watch(db, on_interrupt);
    let mut runner = Runner::new(&control, settings.output());
    let result = runner.script(script).and_then(|()| runner.wait_for_jobs());
    runner.end();
    control.close(result)
}

fn state(settings: &Settings, command: StateCommand) -> Result<()> {
    let Some(location) = &settings.db else { usage_error("state needs --db, the database to look at") };
    let snapshots = Snapshots::at(location);
    let listing = match command {
        StateCommand::List => snapshots.list().wait()?,
        StateCommand::Verify => snapshots.verify().wait()?,
        StateCommand::Restore { snapshot } => {
            snapshots.restore(snapshot).wait()?;
            screen::say(&format!("restored snapshot {snapshot}"));
            return Ok(());
        }
    };
    settings.output().list(&listing)
}

/// Locks a mutex whose contents are only ever printed, and so are still of use after a panic.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tailrace", &mut script);
    io::stdout().write_all(&script).map_err(Failure::writing)
}
