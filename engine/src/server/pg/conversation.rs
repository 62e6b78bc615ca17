//! The requests of a client that has logged in: simple queries, and the steps of extended ones.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use pgwire::messages::data::ParameterDescription;
use pgwire::messages::extendedquery::{BindComplete, CloseComplete, ParseComplete, PortalSuspended};
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse, ReadyForQuery};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::complaint::{Complaint, Step, Stop};
use super::cursor::{describe, types_of};
use super::parameters;
use super::requests::{Bind, Formats, Named, Request};
use super::settings::Settings;
use super::statements::{Action, Ending, Portal, no_portal, no_statement};
use super::transaction::{Block, is_write};
use super::wire::Wire;
use crate::pg_values::{PgType, Scalar};
use crate::runtime::Control;
use crate::server::{Caller, Refusal, Role, Session};

/// How many named statements a connection may keep, and how much text in them. The same goes for its portals.
const MOST_KEPT: usize = 1024;
const MOST_KEPT_BYTES: usize = 2 << 20;
/// The OIDs that leave a parameter's type open.
const UNSPECIFIED: [u32; 2] = [0, 705];

pub struct Conversation<'a> {
    pub(super) wire: &'a mut Wire,
    pub(super) caller: Caller,
    pub(super) session: Session,
    pub(super) settings: Settings,
    pub(super) interruptions: Interruptions,
    pub(super) block: Block,
    pub(super) statements: HashMap<String, Prepared>,
    pub(super) portals: HashMap<String, Portal>,
}

#[derive(Clone)]
pub struct Prepared {
    script: Arc<str>,
    action: Action,
    /// The OID of each parameter's type.
    types: Vec<u32>,
    /// Those of its columns, once it has been described.
    columns: Option<Vec<PgType>>,
}

/// What stops a statement from outside.
pub struct Interruptions {
    cancelled: watch::Receiver<()>,
    deadline: Option<Instant>,
}

impl Interruptions {
    pub async fn next(&mut self) -> Complaint {
        tokio::select! {
            _ = self.cancelled.changed() => Complaint::new("57014", "the statement was cancelled"),
            () = sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() => {
                Complaint::new("57014", "the statement ran for longer than statement_timeout")
            }
        }
    }
}

fn check_room(kept: impl ExactSizeIterator<Item = usize>, bytes: usize, what: &str) -> Step<()> {
    if kept.len() < MOST_KEPT && kept.sum::<usize>() + bytes <= MOST_KEPT_BYTES {
        return Ok(());
    }
    let message =
        format!("a connection keeps at most {MOST_KEPT} named {what}, of {} MB in all", MOST_KEPT_BYTES >> 20);
    Err(Complaint::new("54000", message).hint("close some, or use the unnamed one").into())
}

impl Action {
    fn bound(mut self, values: Vec<ScalarValue>) -> Self {
        if let Self::Statement(sql) | Self::Declare(_, sql) = &mut self {
            sql.parameters = values;
        }
        self
    }

    fn is_write(&self) -> bool {
        matches!(self, Self::Statement(sql) if sql.single().is_ok_and(|(parsed, _)| is_write(&parsed.statement)))
    }
}

impl<'a> Conversation<'a> {
    pub fn new(
        wire: &'a mut Wire,
        caller: Caller,
        session: Session,
        settings: Settings,
        cancelled: watch::Receiver<()>,
    ) -> Self {
        let (interruptions, (statements, portals)) = (Interruptions { cancelled, deadline: None }, Default::default());
        Self { wire, caller, session, settings, interruptions, block: Block::None, statements, portals }
    }

    pub async fn hold(mut self, stopping: &CancellationToken) -> Step<()> {
        self.ready();
        // After an error in an extended query, all is skipped until its Sync.
        let mut is_skipping = false;
        loop {
            let is_idle = self.wire.next_kind().is_none();
            if is_idle || self.wire.is_full() {
                self.wire.flush().await?;
            }
            let kind = tokio::select! {
                biased;
                kind = self.wire.kind() => kind?,
                () = stopping.cancelled() => return Err(Refusal::stopping().into()),
            };
            if is_idle {
                // A cancellation that came with nothing running was too late for its statement.
                self.interruptions.cancelled.mark_unchanged();
            }
            let body = self.wire.body(self.caller.limits().body_size).await?;
            let request = body.ok_or_else(|| self.caller.limits().body_too_large().into());
            let outcome = match request.and_then(|body| Request::read(kind, body)) {
                Ok(Request::Terminate) => return Ok(()),
                _ if is_skipping && kind != b'S' => continue,
                Ok(request) => self.answer(request).await,
                Err(stop) => Err(stop),
            };
            is_skipping = match outcome {
                Ok(()) => false,
                Err(Stop::Error(complaint)) => {
                    self.wire.send(complaint.into_response("ERROR"));
                    self.fail().await?;
                    !matches!(kind, b'Q' | b'S')
                }
                Err(stop) => return Err(stop),
            };
            if matches!(kind, b'Q' | b'S') {
                self.ready();
            }
        }
    }

    fn ready(&mut self) {
        if self.block == Block::None {
            self.portals.retain(|_, portal| portal.is_held);
        }
        self.wire.send(ReadyForQuery::new(self.block.status()));
    }

    async fn answer(&mut self, request: Request) -> Step<()> {
        match request {
            Request::Query(text) => {
                let script = Arc::from(text);
                self.query(&script).await.map_err(|stop| stop.placed_in(&script))
            }
            Request::Parse { name, text, types } => {
                let script = Arc::from(text);
                self.parse(name, &script, types).await.map_err(|stop| stop.placed_in(&script))
            }
            Request::Bind(bind) => self.bind(bind).await,
            Request::Describe(Named::Statement(name)) => self.describe_statement(&name).await,
            Request::Describe(Named::Portal(name)) => {
                let mut portal = self.take_portal(&name)?;
                let schema = self.open(&mut portal).await.map_err(|stop| stop.placed_in(&portal.script))?;
                describe(schema.as_deref(), &portal.formats, self.wire);
                self.portals.insert(name, portal);
                Ok(())
            }
            Request::Execute(name, most) => {
                let (mut portal, is_last) = (self.take_portal(&name)?, self.wire.next_kind() == Some(b'S'));
                let ending = self.execute(&mut portal, most, is_last).await;
                self.conclude(ending.map_err(|stop| stop.placed_in(&portal.script))?);
                self.portals.entry(name).or_insert(portal);
                Ok(())
            }
            Request::Close(named) => {
                match named {
                    Named::Statement(name) => drop(self.statements.remove(&name)),
                    Named::Portal(name) => drop(self.portals.remove(&name)),
                }
                self.wire.send(CloseComplete::new());
                Ok(())
            }
            Request::Flush => Ok(self.wire.flush().await?),
            Request::Sync | Request::Terminate => self.end_request().await,
        }
    }

    async fn end_request(&mut self) -> Step<()> {
        if self.block == Block::None { self.end_writes("COMMIT").await } else { Ok(()) }
    }

    fn start_clock(&mut self) {
        self.interruptions.deadline = self.settings.statement_timeout().map(|timeout| Instant::now() + timeout);
    }

    fn conclude(&mut self, ending: Ending) {
        match ending {
            Ending::Empty => self.wire.send(EmptyQueryResponse::new()),
            Ending::Tag(tag) => self.wire.send(CommandComplete::new(tag)),
            Ending::Suspended => self.wire.send(PortalSuspended::new()),
        }
    }

    async fn query(&mut self, script: &Arc<str>) -> Step<()> {
        let mut actions = self.actions(script).await?.0.into_iter().peekable();
        if actions.peek().is_none() {
            self.conclude(Ending::Empty);
        }
        while let Some(action) = actions.next() {
            let mut portal = Portal::new(script.clone(), action);
            self.start_clock();
            if let Some(schema) = self.open(&mut portal).await? {
                describe(Some(&schema), &portal.formats, self.wire);
            }
            let goes_on = actions.peek().is_some_and(|next| next.is_write() || matches!(next, Action::Command(_)));
            let ending = self.execute(&mut portal, None, !goes_on).await?;
            self.conclude(ending);
            if self.wire.is_full() {
                self.wire.flush().await?;
            }
        }
        self.end_request().await
    }

    async fn parse(&mut self, name: String, script: &Arc<str>, mut types: Vec<u32>) -> Step<()> {
        if !name.is_empty() && self.statements.contains_key(&name) {
            return Err(Complaint::new("42P05", format!("the prepared statement \"{name}\" already exists")).into());
        }
        let (mut actions, parameters) = self.actions(script).await?;
        if actions.len() > 1 {
            return Err(Complaint::new("42601", "a prepared statement is one statement, not several").into());
        }
        types.resize(types.len().max(parameters), 0);
        let prepared =
            Prepared { script: script.clone(), action: actions.pop().unwrap_or(Action::Nothing), types, columns: None };
        if !name.is_empty() {
            let size = |name: &String, prepared: &Prepared| {
                if name.is_empty() { 0 } else { name.len() + prepared.script.len() + 4 * prepared.types.len() }
            };
            check_room(
                self.statements.iter().map(|(name, kept)| size(name, kept)),
                size(&name, &prepared),
                "statements",
            )?;
        }
        self.statements.insert(name, prepared);
        self.wire.send(ParseComplete::new());
        Ok(())
    }

    /// A prepared statement, whose open parameters have taken their types from their places in it, or else are text.
    async fn typed(&mut self, name: &str) -> Step<Prepared> {
        let prepared = self.statements.get(name).ok_or_else(|| no_statement(name))?;
        self.check_usable(&prepared.action)?;
        let mut prepared = prepared.clone();
        if prepared.types.iter().any(|oid| UNSPECIFIED.contains(oid)) {
            let mut found = HashMap::new();
            // A table function needs the values of its arguments before any type is known, and binding tells
            // intervals from all else.
            let stand_in = |&oid: &u32| match PgType::with_oid(oid) == Some(Scalar::Interval.into()) {
                true => ScalarValue::IntervalMonthDayNano(None),
                false => ScalarValue::from(1_i64),
            };
            let stand_ins = prepared.types.iter().map(stand_in).collect();
            if let Action::Statement(sql) | Action::Declare(_, sql) = prepared.action.clone().bound(stand_ins) {
                let inferred = self.session.with(move |connection| connection.parameter_types(&sql)).await;
                found = inferred.map_err(|refusal| Stop::from(refusal).placed_in(&prepared.script))?;
            }
            for (oid, number) in prepared.types.iter_mut().zip(1..).filter(|(oid, _)| UNSPECIFIED.contains(oid)) {
                *oid = found.get(&number).map_or(Scalar::Text.into(), PgType::of).oid();
            }
            self.statements.insert(name.into(), prepared.clone());
        }
        Ok(prepared)
    }

    async fn bind(&mut self, bind: Bind) -> Step<()> {
        let Prepared { script, action, types, columns } = self.typed(&bind.statement).await?;
        if bind.values.len() != types.len() {
            let message = format!("{} values are given for {} parameters", bind.values.len(), types.len());
            return Err(Complaint::new("08P01", message).into());
        }
        let values = types.iter().zip(&bind.values).enumerate().map(|(position, (&oid, bytes))| {
            parameters::value(position + 1, oid, bytes.as_deref(), bind.value_formats.is_binary(position))
        });
        let values = values.collect::<Step<Vec<_>>>()?;
        let bytes: usize = values.iter().map(ScalarValue::size).sum();
        let mut portal = Portal::new(script, action.bound(values));
        (portal.formats, portal.promised, portal.bytes) = (bind.result_formats, columns, portal.bytes + bytes);
        self.keep_portal(bind.portal, portal)?;
        self.wire.send(BindComplete::new());
        Ok(())
    }

    async fn describe_statement(&mut self, name: &str) -> Step<()> {
        // Planning may read files, so it counts as a request.
        drop(self.caller.admit(Role::Read, "describe", "")?);
        let Prepared { script, action, types, .. } = self.typed(name).await?;
        let nulls = types.iter().zip(1..).map(|(&oid, number)| parameters::value(number, oid, None, false));
        let schema = match action.bound(nulls.collect::<Step<_>>()?) {
            Action::Statement(sql) => {
                let columns = self.session.with(move |connection| connection.columns_of(&sql)).await;
                columns.map_err(|refusal| Stop::from(refusal).placed_in(&script))?
            }
            other => self.open(&mut Portal::new(script, other)).await?,
        };
        if let Some(prepared) = self.statements.get_mut(name) {
            prepared.columns = schema.as_deref().map(types_of);
        }
        self.wire.send(ParameterDescription::new(types));
        describe(schema.as_deref(), &Formats::default(), self.wire);
        Ok(())
    }

    pub(super) fn keep_portal(&mut self, name: String, mut portal: Portal) -> Step<()> {
        if name.is_empty() {
            portal.bytes = 0;
        } else if self.portals.contains_key(&name) {
            return Err(Complaint::new("42P03", format!("the cursor or portal \"{name}\" already exists")).into());
        } else {
            portal.bytes += name.len();
            check_room(self.portals.values().map(|portal| portal.bytes), portal.bytes, "portals")?;
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    /// It is put back unless it fails.
    fn take_portal(&mut self, name: &str) -> Step<Portal> {
        self.start_clock();
        Ok(self.portals.remove(name).ok_or_else(|| no_portal(name))?)
    }

    pub(super) fn warn(&mut self, code: &'static str, message: &str) {
        if self.settings.shows_warnings() {
            self.wire.send(Complaint::new(code, message).into_warning());
        }
    }

    pub(super) fn pass_on_warnings(&mut self, control: &Control) {
        control.take_warnings().iter().for_each(|warning| self.warn("01000", warning));
    }
}
