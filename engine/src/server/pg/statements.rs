//! What a portal does when it is described and executed. A statement of a simple query is one for a moment.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use tailrace_sql::Statement;

use super::commands::{self, Command, Declaration, Piece};
use super::complaint::{Complaint, Step};
use super::conversation::Conversation;
use super::cursor::{Cursor, types_of};
use super::requests::Formats;
use super::transaction::{Block, gives_rows};
use crate::api::Sql;
use crate::pg_values::PgType;
use crate::server::{Outcome, Reason};

/// A script longer than this is split on a thread that may block.
const LONG_SCRIPT: usize = 64 << 10;

#[derive(Clone)]
pub enum Action {
    Nothing,
    Command(Command),
    Statement(Sql),
    Declare(Declaration, Sql),
}

pub struct Portal {
    /// The text that the client sent, in which errors are placed.
    pub script: Arc<str>,
    pub action: Action,
    pub formats: Formats,
    /// The types of the columns, where the client has been told them before.
    pub promised: Option<Vec<PgType>>,
    pub is_held: bool,
    /// About how much memory it holds.
    pub bytes: usize,
    cursor: Option<Cursor>,
}

impl Portal {
    pub fn new(script: Arc<str>, action: Action) -> Self {
        Self {
            bytes: script.len(),
            script,
            action,
            formats: Formats::default(),
            promised: None,
            is_held: false,
            cursor: None,
        }
    }
}

/// How an execution ended.
pub enum Ending {
    Empty,
    Tag(String),
    /// It has sent as many rows as were asked for.
    Suspended,
}

impl Conversation<'_> {
    /// A script's statements, and how many parameters it has.
    pub(super) async fn actions(&self, script: &str) -> Step<(Vec<Action>, usize)> {
        let split = || commands::split(script);
        let split = if script.len() > LONG_SCRIPT { tokio::task::block_in_place(split) } else { split() };
        let is_blank = split.rest.trim_matches(|letter: char| letter.is_whitespace() || letter == ';').is_empty();
        let parsed = if is_blank { Ok(Vec::new()) } else { self.caller.parse(Sql::new(split.rest)).await };
        let mut statements = match parsed {
            Err(refusal) if refusal.reason == Reason::Invalid => {
                let mut complaint = Complaint::from(refusal);
                complaint.code = "42601";
                return Err(complaint.into());
            }
            parsed => parsed?.into_iter(),
        };
        let action = |piece| match piece {
            Piece::Command(command) => Some(Action::Command(command)),
            Piece::Statement(None) => statements.next().map(Action::Statement),
            Piece::Statement(Some(declaration)) => statements.next().map(|query| Action::Declare(declaration, query)),
        };
        let mut actions: Vec<_> = split.pieces.into_iter().flatten().filter_map(action).collect();
        actions.extend(statements.map(Action::Statement));
        Ok((actions, split.parameters))
    }

    pub(super) fn check_usable(&self, action: &Action) -> Step<()> {
        if self.block != Block::Failed
            || matches!(action, Action::Nothing | Action::Command(Command::Commit | Command::Rollback))
        {
            return Ok(());
        }
        Err(Complaint::new("25P02", "the transaction has failed, and takes no more statements").hint("ROLLBACK").into())
    }

    /// The portal's columns, if it gives rows. Such a statement changes nothing, so it is started to find them out.
    pub(super) async fn open(&mut self, portal: &mut Portal) -> Step<Option<SchemaRef>> {
        self.check_usable(&portal.action)?;
        if portal.cursor.is_none() {
            portal.cursor = match &portal.action {
                Action::Command(Command::Fetch { cursor, .. }) => {
                    let fetched = self.portals.get(cursor).and_then(|portal| portal.cursor.as_ref());
                    return Ok(Some(fetched.ok_or_else(|| no_portal(cursor))?.schema.clone()));
                }
                Action::Command(Command::Show { column, name }) => {
                    Some(Cursor::of_text(column, self.settings.get(name))?)
                }
                Action::Command(Command::Fact(name)) => Some(Cursor::of_text(name, &self.settings.fact(name))?),
                Action::Statement(sql) if gives_rows(&sql.single()?.0.statement) => {
                    match self.run(sql.clone(), true).await? {
                        Outcome::Rows(results) => Some(Cursor::new(results, self.session.control())),
                        _ => None,
                    }
                }
                _ => None,
            };
        }
        let schema = portal.cursor.as_ref().map(|cursor| cursor.schema.clone());
        if portal.promised.as_ref().zip(schema.as_ref()).is_some_and(|(promised, schema)| *promised != types_of(schema))
        {
            // Drivers know these words, and prepare the statement again.
            return Err(Complaint::new("0A000", "cached plan must not change result type").into());
        }
        Ok(schema)
    }

    /// `is_last`: no write follows it within the request.
    pub(super) async fn execute(&mut self, portal: &mut Portal, most: Option<u64>, is_last: bool) -> Step<Ending> {
        self.open(portal).await?;
        if let Some(cursor) = &mut portal.cursor {
            let sent = self.send_rows(cursor, &portal.formats, most).await?;
            return Ok(match &portal.action {
                _ if Some(sent) == most => Ending::Suspended,
                Action::Command(Command::Show { column, name }) if column == name => Ending::Tag("SHOW".into()),
                Action::Statement(sql) => Ending::Tag(tag(&sql.single()?.0.statement, sent)),
                _ => Ending::Tag(format!("SELECT {sent}")),
            });
        }
        // Executing it again does nothing.
        Ok(Ending::Tag(match std::mem::replace(&mut portal.action, Action::Nothing) {
            Action::Nothing => return Ok(Ending::Empty),
            Action::Command(command) => self.obey(command, &portal.formats).await?,
            Action::Declare(declaration, query) => {
                let cursor =
                    Portal { bytes: portal.bytes, ..Portal::new(portal.script.clone(), Action::Statement(query)) };
                self.declare(declaration, cursor).await?
            }
            Action::Statement(sql) => {
                let outcome = self.run(sql.clone(), is_last).await?;
                tag(&sql.single()?.0.statement, if let Outcome::Affected(rows) = outcome { rows } else { 0 })
            }
        }))
    }

    async fn declare(&mut self, Declaration { name, is_held }: Declaration, mut portal: Portal) -> Step<String> {
        if self.block == Block::None && !is_held {
            return Err(Complaint::new("25P01", "a cursor lasts as long as its transaction")
                .hint("BEGIN, or add WITH HOLD")
                .into());
        } else if self.open(&mut portal).await?.is_none() {
            return Err(Complaint::new("42P11", "a cursor needs a query").into());
        }
        self.keep_portal(name, Portal { is_held, ..portal }).map(|()| "DECLARE CURSOR".into())
    }

    async fn obey(&mut self, command: Command, formats: &Formats) -> Step<String> {
        let tag = match command {
            Command::Fetch { cursor: name, rows } => {
                let mut portal = self.portals.remove(&name).ok_or_else(|| no_portal(&name))?;
                let sent =
                    self.send_rows(portal.cursor.as_mut().ok_or_else(|| no_portal(&name))?, formats, rows).await?;
                self.portals.insert(name, portal);
                return Ok(format!("FETCH {sent}"));
            }
            Command::Set { name, value, tag } => self.settings.set(name, value, self.wire).map(|()| tag)?,
            Command::ResetAll => {
                self.settings.reset(self.wire);
                "RESET"
            }
            Command::DiscardAll => {
                self.settings.reset(self.wire);
                self.statements.clear();
                self.portals.clear();
                "DISCARD ALL"
            }
            Command::Begin { is_read_only } => {
                self.begin(is_read_only);
                "BEGIN"
            }
            Command::Characterise { is_read_only } => {
                match &mut self.block {
                    Block::Open { is_read_only: own } => *own |= is_read_only,
                    _ => self.warn("25P01", "no transaction is open"),
                }
                "SET"
            }
            Command::Commit => self.end(true).await?,
            Command::Rollback => self.end(false).await?,
            Command::Deallocate(None) => {
                self.statements.retain(|name, _| name.is_empty());
                "DEALLOCATE ALL"
            }
            Command::Deallocate(Some(name)) => {
                self.statements.remove(&name).map(|_| "DEALLOCATE").ok_or_else(|| no_statement(&name))?
            }
            Command::Close(None) => {
                self.portals.clear();
                "CLOSE CURSOR ALL"
            }
            Command::Close(Some(name)) => {
                self.portals.remove(&name).map(|_| "CLOSE CURSOR").ok_or_else(|| no_portal(&name))?
            }
            Command::Unsupported(what) => return Err(Complaint::new("0A000", format!("not supported: {what}")).into()),
            Command::Show { .. } | Command::Fact(_) => "SHOW",
        };
        Ok(tag.into())
    }
}

pub fn no_portal(name: &str) -> Complaint {
    Complaint::new("34000", format!("there is no cursor or portal named \"{name}\""))
}

pub fn no_statement(name: &str) -> Complaint {
    Complaint::new("26000", format!("there is no prepared statement named \"{name}\""))
}

fn tag(statement: &Statement, rows: u64) -> String {
    use Statement as S;
    let words = match statement {
        S::Insert(_) => return format!("INSERT 0 {rows}"),
        S::Update(_) => return format!("UPDATE {rows}"),
        S::Delete(_) => return format!("DELETE {rows}"),
        S::Copy { .. } => return format!("COPY {rows}"),
        S::Drop { kind, .. } => return format!("DROP {}", kind.keyword()),
        S::CreateStream(_) => "CREATE STREAM",
        S::CreateTable(_) => "CREATE TABLE",
        S::CreateView(_) => "CREATE VIEW",
        S::CreateMaterializedView(_) => "CREATE MATERIALIZED VIEW",
        S::CreateSink(_) => "CREATE SINK",
        S::PauseJob(_) => "PAUSE JOB",
        S::ResumeJob(_) => "RESUME JOB",
        S::ResetJob { .. } => "RESET JOB",
        S::Snapshot => "SNAPSHOT",
        S::Explain { .. } => "EXPLAIN",
        S::Set(_) => "SET",
        _ => return format!("SELECT {rows}"),
    };
    words.into()
}
