//! The catalog, tables, commits, jobs and their scheduler, and every statement.

pub mod threads;
mod watch;

pub use watch::Watch;
