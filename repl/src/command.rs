//! The shell's own commands, which begin with a dot or, as in psql, a backslash.

use std::path::Path;

use clap::ValueEnum;
use tailrace::Sql;

use crate::failure::{Failure, Result};
use crate::output::Format;
use crate::runner::Runner;
use crate::script::Script;
use crate::shell::names::Names;

pub struct Command {
    pub name: &'static str,
    aliases: &'static [&'static str],
    argument: &'static str,
    about: &'static str,
    /// Gives `None` if the argument is not one that it takes.
    run: fn(&mut Runner, &str) -> Option<Result<()>>,
}

pub const COMMANDS: &[Command] = &[
    Command {
        name: ".chart",
        aliases: &[],
        argument: "[on|off]",
        about: "Plot results over time",
        run: |runner, state| {
            let is_on = switch(state, runner.output.format == Format::Chart)?;
            runner.output.format = if is_on { Format::Chart } else { Format::Table };
            Some(Ok(()))
        },
    },
    Command {
        name: ".describe",
        aliases: &["\\d"],
        argument: "[NAME]",
        about: "List the streams, tables and views, or the columns of one",
        run: |runner, name| Some(describe(runner, name)),
    },
    Command {
        name: ".formulas",
        aliases: &[],
        argument: "escape|keep",
        about: "Whether CSV guards text that a spreadsheet would run",
        run: |runner, choice| {
            runner.output.escape_formulas = ["keep", "escape"].iter().position(|known| *known == choice)? == 1;
            Some(Ok(()))
        },
    },
    Command {
        name: ".help",
        aliases: &["\\?"],
        argument: "",
        about: "Show this list",
        run: |runner, _| Some(help(runner)),
    },
    Command {
        name: ".maxrows",
        aliases: &[],
        argument: "N",
        about: "Show at most N rows of a table; 0 shows all",
        run: |runner, rows| rows.parse().ok().map(|rows| runner.output.max_rows = rows).map(Ok),
    },
    Command {
        name: ".mode",
        aliases: &[],
        argument: "table|csv|json|chart",
        about: "Choose how results are printed",
        run: |runner, format| Format::from_str(format, true).ok().map(|format| runner.output.format = format).map(Ok),
    },
    Command {
        name: ".output",
        aliases: &["\\o"],
        argument: "[FILE]",
        about: "Write results to a file, or to the screen again",
        run: |runner, path| {
            let redirected =
                runner.output.redirect((!matches!(path, "" | "stdout")).then(|| Path::new(unquoted(path))));
            Some(redirected.map_err(|error| Failure::new(format!("cannot write {path}: {error}"))))
        },
    },
    Command {
        name: ".quit",
        aliases: &[".exit", "\\q"],
        argument: "",
        about: "Leave",
        run: |_, _| Some(Err(Failure::Quit)),
    },
    Command {
        name: ".read",
        aliases: &["\\i"],
        argument: "FILE",
        about: "Run a script",
        run: |runner, path| {
            let read = || Script::from_file(Path::new(unquoted(path))).and_then(|script| runner.script(&script));
            (!path.is_empty()).then(read)
        },
    },
    Command {
        name: ".schema",
        aliases: &[],
        argument: "[NAME]",
        about: "Show the CREATE statement of one object, or of all",
        run: |runner, name| Some(schema(runner, name)),
    },
    Command {
        name: ".timer",
        aliases: &["\\timing"],
        argument: "[on|off]",
        about: "Show how long each statement takes",
        run: |runner, state| switch(state, runner.timer).map(|is_on| runner.timer = is_on).map(Ok),
    },
];

/// A command as it was typed.
pub struct Invocation {
    command: &'static Command,
    argument: String,
}

impl Invocation {
    pub fn run(&self, runner: &mut Runner) -> Result<()> {
        let Command { name, argument, run, .. } = self.command;
        let is_stray = argument.is_empty() && !self.argument.is_empty();
        let result = if is_stray { None } else { run(runner, &self.argument) };
        result.unwrap_or_else(|| Err(Failure::new(format!("usage: {name} {argument}"))))
    }
}

pub fn is_command(line: &str) -> bool {
    line.trim_start().starts_with(['.', '\\'])
}

pub fn parse(line: &str) -> Result<Invocation> {
    let line = line.trim().trim_end_matches(';');
    let (name, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    match COMMANDS.iter().find(|command| command.name == name || command.aliases.contains(&name)) {
        Some(command) => Ok(Invocation { command, argument: argument.trim().to_owned() }),
        None => {
            let near = tailrace_sql::nearest(name, COMMANDS.iter().map(|command| command.name));
            let hint = near.map_or(".help lists the commands".into(), |near| format!("did you mean {near}?"));
            Err(Failure::Other { message: format!("there is no command {name}"), hint: Some(hint) })
        }
    }
}

/// `on`, `off`, or nothing to turn a setting over.
fn switch(state: &str, is_on: bool) -> Option<bool> {
    match state {
        "on" => Some(true),
        "off" => Some(false),
        "" => Some(!is_on),
        _ => None,
    }
}

fn unquoted(path: &str) -> &str {
    ['\'', '"'].iter().find_map(|&quote| path.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(path)
}

fn help(runner: &mut Runner) -> Result<()> {
    let mut text = String::new();
    for Command { name, aliases, argument, about, .. } in COMMANDS {
        let also = if aliases.is_empty() { String::new() } else { format!(" (also {})", aliases.join(", ")) };
        text += &format!("{:<28}{about}{also}\n", format!("{name} {argument}"));
    }
    text += "\nSQL ends with a semicolon. Tab completes, Ctrl-C stops a query, and Ctrl-D leaves.\n";
    runner.output.write(&mut text.into_bytes())
}

fn describe(runner: &mut Runner, name: &str) -> Result<()> {
    if name.is_empty() {
        return runner.output.list(&Names::new(runner.db()).overview()?);
    }
    runner.statement(&Sql::new(format!("DESCRIBE {name}")))
}

fn schema(runner: &mut Runner, name: &str) -> Result<()> {
    let names = match name {
        "" => Names::new(runner.db()).relations().iter().map(|name| tailrace_sql::quoted(name)).collect(),
        _ => vec![name.to_owned()],
    };
    names.iter().try_for_each(|name| runner.statement(&Sql::new(format!("SHOW CREATE {name}"))))
}
