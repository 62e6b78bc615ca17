//! Prints the engine's `tracing` events on standard error.

use std::fmt::{Debug, Write};

use crossterm::style::Stylize;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::{screen, text};

/// Starts logging what `TAILRACE_LOG` selects; by default, the engine's events from `info` up.
pub fn start(with_time: bool) {
    let chosen = std::env::var("TAILRACE_LOG").ok().and_then(|filter| {
        filter.parse().inspect_err(|error| warn(&format!("TAILRACE_LOG is not used: {error}"))).ok()
    });
    let filter = chosen.unwrap_or_else(|| Targets::new().with_target("tailrace", Level::INFO));
    // A filter of the layer alone would drop the next event after a library has asked whether it may log.
    tracing_subscriber::registry().with(filter).with(Printer { with_time }).init();
}

pub fn warn(message: &str) {
    screen::say(&line(Level::WARN, message));
}

fn line(level: Level, message: &str) -> String {
    let paint = screen::paint();
    let label = match level {
        Level::ERROR => paint.with("error:", |style| style.red().bold()),
        Level::WARN => paint.with("warning:", |style| style.yellow().bold()),
        _ => paint.dim(&format!("{}:", level.as_str().to_lowercase())),
    };
    format!("{label} {}", text::safe_lines(message))
}

struct Printer {
    with_time: bool,
}

impl<S: Subscriber> Layer<S> for Printer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let time = self.with_time.then(|| chrono::Utc::now().format("%Y-%m-%dT%H:%M:%SZ ").to_string());
        screen::say(&(time.unwrap_or_default() + &line(*event.metadata().level(), &(message + &fields))));
    }
}
