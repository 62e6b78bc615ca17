//! Why a command ended early, how that is shown, and the exit status.

use std::io;

use crossterm::style::Stylize;
use tailrace::Location;
use tailrace::arrow::error::ArrowError;
use unicode_width::UnicodeWidthStr;

use crate::screen;
use crate::text::{self, Paint};

/// How many characters of a long line are shown on each side of an error.
const CONTEXT: usize = 60;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    /// `file` names the script that the error's location is in.
    Engine {
        error: tailrace::Error,
        file: Option<String>,
    },
    Other {
        message: String,
        hint: Option<String>,
    },
    /// A signal, by its number.
    Signal(i32),
    /// Nothing is wrong: the user has quit, or nobody reads the output any more.
    Quit,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self::Other { message: message.into(), hint: None }
    }

    pub fn writing(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::Quit,
            _ => Self::new(format!("cannot write the output: {error}")),
        }
    }

    /// Names the script that failed, unless a script that it read is already named.
    pub fn in_file(self, name: Option<&str>) -> Self {
        match self {
            Self::Engine { error, file: None } => Self::Engine { error, file: name.map(String::from) },
            other => other,
        }
    }

    pub fn report(&self) {
        let paint = screen::paint();
        let (message, hint, place) = match self {
            Self::Engine { error, file } => {
                (error.message(), error.hint(), error.location().map(|place| underline(place, file.as_deref(), paint)))
            }
            Self::Other { message, hint } => (message.as_str(), hint.as_deref(), None),
            Self::Signal(_) => {
                // The word goes over the terminal's echo of Ctrl-C.
                return screen::say(&format!(
                    "{}{}",
                    if screen::is_live() { "\r" } else { "" },
                    paint.dim("interrupted")
                ));
            }
            Self::Quit => return,
        };
        let mut lines =
            vec![format!("{} {}", paint.with("error:", |style| style.red().bold()), text::safe_lines(message))];
        lines.extend(place);
        lines.extend(
            hint.map(|hint| format!("{} {}", paint.with("hint:", |style| style.cyan().bold()), text::safe_lines(hint))),
        );
        screen::say(&lines.join("\n"));
    }
}

/// Reports a failure, if there is one.
pub fn exit_status(result: Result<()>) -> u8 {
    match result.inspect_err(Failure::report) {
        Ok(()) | Err(Failure::Quit) => 0,
        Err(Failure::Signal(number)) => 128 + number as u8,
        Err(_) => 1,
    }
}

fn underline(place: &Location, file: Option<&str>, paint: Paint) -> String {
    let chars: Vec<char> = place.text.trim_end_matches('\r').chars().collect();
    let part = |from: usize, to: usize| {
        let part: String = chars[from.min(chars.len())..to.min(chars.len())].iter().collect();
        text::safe(&part.replace('\t', "    ")).into_owned()
    };
    let start = place.column.saturating_sub(1);
    let end = start + place.length.min(2 * CONTEXT);
    let ellipsis = |is_cut: bool| if is_cut { "…" } else { "" };
    let before = format!("{}{}", ellipsis(start > CONTEXT), part(start.saturating_sub(CONTEXT), start));
    let (marked, after) = (part(start, end), part(end, end + CONTEXT) + ellipsis(end + CONTEXT < chars.len()));
    let (number, file) =
        (place.line.to_string(), file.map(|file| format!("{}, ", text::safe(file))).unwrap_or_default());
    let margin = " ".repeat(number.len());
    [
        paint.dim(&format!("{margin}--> {file}line {number}, column {}", place.column)),
        format!("{} {before}{marked}{after}", paint.dim(&format!("{number} |"))),
        format!(
            "{} {}{}",
            paint.dim(&format!("{margin} |")),
            " ".repeat(before.width()),
            paint.with(&"^".repeat(marked.width().max(1)), |style| style.red().bold())
        ),
    ]
    .join("\n")
}

impl From<tailrace::Error> for Failure {
    fn from(error: tailrace::Error) -> Self {
        Self::Engine { error, file: None }
    }
}

impl From<ArrowError> for Failure {
    fn from(error: ArrowError) -> Self {
        Self::new(format!("cannot print the result: {error}"))
    }
}
