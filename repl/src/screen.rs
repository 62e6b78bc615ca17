//! Standard error: messages, and a few lines at the bottom of a terminal that are redrawn in place.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard};

use crossterm::cursor::MoveUp;
use crossterm::queue;
use crossterm::terminal::{Clear, ClearType, DisableLineWrap, EnableLineWrap};

use crate::text::{self, Paint};

/// The most messages kept while the user types.
const MAX_HELD: usize = 100;

struct Screen {
    /// How many lines are drawn, of which the last holds the cursor.
    height: u16,
    /// Messages that wait for the prompt to end.
    held: Option<Vec<String>>,
}

static SCREEN: Mutex<Screen> = Mutex::new(Screen { height: 0, held: None });

fn screen() -> MutexGuard<'static, Screen> {
    crate::locked(&SCREEN)
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

pub fn size() -> Size {
    let (width, height) =
        crossterm::terminal::size().ok().filter(|&(width, height)| width > 0 && height > 0).unwrap_or((80, 24));
    Size { width: width.into(), height: height.into() }
}

/// Whether lines can be redrawn.
pub fn is_live() -> bool {
    io::stderr().is_terminal() && !text::is_dumb()
}

pub fn paint() -> Paint {
    Paint::new(io::stderr().is_terminal())
}

/// Replaces the lines at the bottom. Call it only if the screen [`is_live`].
pub fn draw(lines: &[String]) {
    let mut screen = screen();
    let mut bytes = screen.erasure();
    if !lines.is_empty() {
        let _ = queue!(bytes, DisableLineWrap);
        // The cursor stays on the last line, so erasing one line never takes another program's output with it.
        bytes.extend(lines.join("\n").bytes());
        let _ = queue!(bytes, EnableLineWrap);
    }
    screen.height = lines.len() as u16;
    write(&bytes);
}

/// Takes the lines at the bottom away until they are next drawn.
pub fn erase() {
    write(&screen().erasure());
}

/// Prints a message that is safe for a terminal.
pub fn say(message: &str) {
    let mut screen = screen();
    match &mut screen.held {
        Some(held) if held.len() < MAX_HELD => held.push(message.to_owned()),
        Some(held) => held[MAX_HELD - 1] = format!("(earlier messages were left out)\n{message}"),
        None => write(&[&screen.erasure(), message.as_bytes(), b"\n"].concat()),
    }
}

/// Runs `prompt`, and keeps the messages of background jobs from breaking into its line.
pub fn quietly<T>(prompt: impl FnOnce() -> T) -> T {
    screen().held = Some(Vec::new());
    let result = prompt();
    release();
    result
}

/// Prints the messages that were kept back, and keeps no more.
pub fn release() {
    let held = screen().held.take();
    held.iter().flatten().for_each(|message| say(message));
}

impl Screen {
    fn erasure(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Some(above) = std::mem::take(&mut self.height).checked_sub(1) {
            bytes.push(b'\r');
            if above > 0 {
                let _ = queue!(bytes, MoveUp(above));
            }
            let _ = queue!(bytes, Clear(ClearType::FromCursorDown));
        }
        bytes
    }
}

fn write(bytes: &[u8]) {
    // With standard error closed there is nowhere left to complain.
    let _ = io::stderr().write_all(bytes);
}
