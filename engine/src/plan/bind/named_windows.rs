//! Writes out `OVER w` and `OVER (w ...)`. DataFusion knows only the first, and only in the select list.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    self, Expr, Ident, NamedWindowDefinition, NamedWindowExpr, VisitMut, VisitorMut, WindowSpec, WindowType,
};
use tailrace_sql::Query;

use super::names::normalized;
use super::scope::each_own;
use super::visit;
use crate::error::{Error, Result};

pub fn write_out(query: &mut Query, session: &SessionState) -> Result<()> {
    visit(query, &mut Writer(session))
}

#[derive(Default)]
struct Definitions(HashMap<String, WindowSpec>);

impl Definitions {
    fn of(select: &ast::Select) -> Result<Self> {
        let mut known = Self::default();
        for NamedWindowDefinition(name, window) in &select.named_window {
            let window = match window {
                NamedWindowExpr::NamedWindow(other) => known.get(other)?,
                NamedWindowExpr::WindowSpec(window) => known.completed(window)?,
            };
            if known.0.insert(normalized(name), window).is_some() {
                return Err(Error::sql(format!("the window {name} is defined twice")).at(name.span));
            }
        }
        Ok(known)
    }

    fn get(&self, name: &Ident) -> Result<WindowSpec> {
        let unknown = || Error::sql(format!("there is no window named {name}")).at(name.span);
        self.0.get(&normalized(name)).cloned().ok_or_else(unknown)
    }

    /// `own`, with what it takes from the window that it names.
    fn completed(&self, own: &WindowSpec) -> Result<WindowSpec> {
        let Some(name) = &own.window_name else { return Ok(own.clone()) };
        let mut window = self.get(name)?;
        let orders_twice = !own.order_by.is_empty() && !window.order_by.is_empty();
        if !own.partition_by.is_empty() || orders_twice || own.window_frame.is_some() && window.window_frame.is_some() {
            let message = format!("a window that builds on {name} can only add an ORDER BY or a frame that it lacks");
            return Err(Error::sql(message).at(name.span));
        }
        window.order_by.extend(own.order_by.iter().cloned());
        window.window_frame = window.window_frame.or_else(|| own.window_frame.clone());
        Ok(window)
    }

    fn write_into(&self, part: &mut impl VisitMut, session: &SessionState) -> Result<()> {
        let mut outcome = Ok(());
        each_own(session, part, |expr, _| {
            let Expr::Function(ast::Function { over: Some(over), .. }) = expr else { return };
            let window = match &*over {
                WindowType::NamedWindow(name) => self.get(name),
                WindowType::WindowSpec(window) => self.completed(window),
            };
            match window {
                Ok(window) => *over = WindowType::WindowSpec(window),
                Err(error) => outcome = Err(error),
            }
        });
        outcome
    }
}

struct Writer<'a>(&'a SessionState);

impl VisitorMut for Writer<'_> {
    type Break = Error;

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        let written = Definitions::of(select).and_then(|known| known.write_into(select, self.0));
        written.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let known = query.body.as_select().map_or_else(|| Ok(Definitions::default()), Definitions::of);
        let written = known.and_then(|known| known.write_into(&mut query.order_by, self.0));
        let written = written.and_then(|()| Definitions::default().write_into(&mut query.pipe_operators, self.0));
        written.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}
