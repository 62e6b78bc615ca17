//! The `WINDOW` clause: which windows take a row, and the operators that label or aggregate by them.

mod assign;
mod calendar;
mod label;
mod panes;
mod rows;
mod sessions;
mod store;
#[cfg(test)]
mod tests;
mod timed;
mod windows;

pub use self::label::Label;
pub use self::rows::RowWindows;
pub use self::sessions::Sessions;
pub use self::timed::WindowAggregate;
pub use self::windows::Windows;
