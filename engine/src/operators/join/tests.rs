//! The joins against nested loops.
