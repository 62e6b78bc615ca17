//! The built-ins against naive references, the checks of planning, users' operators and the scalar functions.

mod binding;
mod driver;
mod fold;
mod own_operators;
mod reference_page;
mod running;
mod scalar;
mod sketches;
