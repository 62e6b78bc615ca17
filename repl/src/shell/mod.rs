//! The interactive shell.

mod editor;
pub mod names;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::OnceLock;

use rustyline::config::{Behavior, CompletionType, Config};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;

use self::editor::Assistant;
use self::names::Names;
use crate::cli::Settings;
use crate::failure::{Failure, Result};
use crate::runner::Runner;
use crate::script::{self, Script};
use crate::signals::{Control, OnInterrupt, Signals};
use crate::text::Paint;
use crate::{log, screen};

const HISTORY_ENTRIES: usize = 10_000;

/// The terminal's settings before the line editor changed them.
static TERMINAL: OnceLock<libc::termios> = OnceLock::new();

type Editor = rustyline::Editor<Assistant, FileHistory>;

pub fn run(settings: &Settings) -> Result<()> {
    remember_terminal();
    let signals = Signals::catch()?;
    let control = signals.watch(settings.options().open().wait()?, OnInterrupt::StopQuery(restore_terminal));
    let place = settings.db.as_ref().map_or("in memory; --db DIR keeps your work".into(), |db| format!("at {db}"));
    screen::say(&format!("Tailrace {}, {place}\nEnter .help for help.", env!("CARGO_PKG_VERSION")));
    let mut runner = Runner::new(&control, settings.output());
    runner.is_chatty = true;
    let result = converse(&control, &mut runner);
    runner.end();
    control.close(result)
}

fn converse(control: &Control, runner: &mut Runner) -> Result<()> {
    let config = Config::builder()
        .completion_type(CompletionType::List)
        .behavior(if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm })
        .history_ignore_space(true)
        .max_history_size(HISTORY_ENTRIES)?;
    let mut editor = Editor::with_config(config.build())?;
    editor.set_helper(Some(Assistant { names: Names::new(&control.db), paint: Paint::new(true) }));
    let mut history = history_path();
    // There is no history the first time.
    let _ = history.as_ref().map(|path| editor.load_history(path));
    loop {
        let prompt = if runner.in_transaction() { "tailrace*> " } else { "tailrace> " };
        let entry = match screen::quietly(|| read_entry(&mut editor, prompt)) {
            Ok(entry) => entry,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                log::warn("that input is not UTF-8");
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        if editor.add_history_entry(&entry)?
            && let Some(Err(error)) = history.as_ref().map(|path| editor.append_history(path))
        {
            log::warn(&format!("the history cannot be saved: {error}"));
            history = None;
        }
        control.resume();
        match control.explain(Script::parse(&entry, None).and_then(|script| runner.script(&script))) {
            Err(Failure::Quit) => return Ok(()),
            result => _ = result.inspect_err(Failure::report),
        }
        control.resume();
    }
}

fn read_entry(editor: &mut Editor, prompt: &str) -> rustyline::Result<String> {
    let mut entry = editor.readline(prompt)?;
    // On a terminal without line editing, the editor gives one line at a time.
    while !script::is_finished(&entry) {
        entry = format!("{entry}\n{}", editor.readline("     ...> ")?);
    }
    Ok(entry)
}

/// `TAILRACE_HISTORY`, which may be empty for none, or else a file in the home folder.
fn history_path() -> Option<PathBuf> {
    match std::env::var_os("TAILRACE_HISTORY") {
        Some(path) => (!path.is_empty()).then(|| path.into()),
        None => std::env::home_dir().map(|home| home.join(".tailrace_history")),
    }
}

fn remember_terminal() {
    // SAFETY: all zeros is a valid `termios`, and the call only fills it in.
    unsafe {
        let mut settings = std::mem::zeroed();
        if libc::tcgetattr(libc::STDIN_FILENO, &mut settings) == 0 {
            TERMINAL.get_or_init(|| settings);
        }
    }
}

/// Undoes the line editor's raw mode, when a signal ends the process at the prompt.
fn restore_terminal() {
    if let Some(settings) = TERMINAL.get() {
        // SAFETY: the settings are those that `tcgetattr` gave.
        unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, settings) };
    }
    screen::release();
    if screen::is_live() {
        let _ = crossterm::execute!(io::stderr(), crossterm::event::DisableBracketedPaste)
            .and_then(|()| writeln!(io::stderr()));
    }
}

impl From<ReadlineError> for Failure {
    fn from(error: ReadlineError) -> Self {
        Self::new(format!("cannot read the terminal: {error}"))
    }
}
