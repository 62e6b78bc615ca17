//! Text for people: made safe for a terminal, measured, cut, coloured, and numbers spelled out.

use std::borrow::Cow;

use crossterm::style::{ContentStyle, Stylize};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Whether a terminal would act on `c`, or reorder the line for it, instead of showing it.
pub fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with unsafe characters as escapes.
pub fn safe(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len() + 8);
    text.chars().for_each(|c| if is_unsafe(c) { shown.extend(c.escape_default()) } else { shown.push(c) });
    shown.into()
}

/// Like [`safe`], but line breaks stay.
pub fn safe_lines(text: &str) -> String {
    text.lines().map(safe).collect::<Vec<_>>().join("\n")
}

/// `text` in at most `width` columns, ending in an ellipsis if it was cut.
pub fn clip(text: &str, width: usize) -> Cow<'_, str> {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    text.chars().take_while(fits).chain((width > 0).then_some('…')).collect()
}

/// `text` broken between words into lines of about `width` columns.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.width() + word.width() < width => line.extend([" ", word]),
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `1 row`, `2 rows`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// A number in about four digits: `12.5M`.
pub fn compact(number: f64) -> String {
    let (scale, suffix) = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e4, "k")]
        .into_iter()
        .find(|&(least, _)| number.abs() >= least)
        .map_or((1.0, ""), |(least, suffix)| (if suffix == "k" { 1e3 } else { least }, suffix));
    let scaled = number / scale;
    if scaled != 0.0 && !(1e-3..1e4).contains(&scaled.abs()) {
        return format!("{number:.1e}");
    }
    let decimals = (3.0 - scaled.abs().log10().floor()).clamp(1.0, 5.0) as usize;
    format!("{}{suffix}", format!("{scaled:.decimals$}").trim_end_matches('0').trim_end_matches('.'))
}

/// Colours text, or leaves it alone.
#[derive(Debug, Clone, Copy)]
pub struct Paint(bool);

impl Paint {
    /// Colour goes only to a terminal, and not if `NO_COLOR` is set.
    pub fn new(is_terminal: bool) -> Self {
        Self(is_terminal && !is_dumb() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()))
    }

    pub fn with(self, text: &str, style: impl FnOnce(ContentStyle) -> ContentStyle) -> String {
        if self.0 { style(ContentStyle::new()).apply(text).to_string() } else { text.to_owned() }
    }

    pub fn dim(self, text: &str) -> String {
        self.with(text, Stylize::dim)
    }

    pub fn bold(self, text: &str) -> String {
        self.with(text, Stylize::bold)
    }
}

/// Whether the terminal understands no escape sequences.
pub fn is_dumb() -> bool {
    std::env::var_os("TERM").is_some_and(|name| name == "dumb")
}
