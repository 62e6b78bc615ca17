//! The client's transaction, and the engine's within it.
//!
//! Drivers send `BEGIN` before anything at all, and the engine takes no `CREATE` or `EMIT` in a transaction. So the
//! engine's begins only with the first write.

use std::pin::pin;

use pgwire::messages::response::TransactionStatus;
use tailrace_sql::Statement;

use super::complaint::{Complaint, Step, Stop};
use super::conversation::Conversation;
use crate::api::Sql;
use crate::error::Error;
use crate::server::{Outcome, Reason};

/// What `BEGIN` starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Block {
    None,
    Open { is_read_only: bool },
    Failed,
}

impl Block {
    pub fn status(self) -> TransactionStatus {
        match self {
            Self::None => TransactionStatus::Idle,
            Self::Open { .. } => TransactionStatus::Transaction,
            Self::Failed => TransactionStatus::Error,
        }
    }
}

pub fn is_write(statement: &Statement) -> bool {
    matches!(statement, Statement::Insert(_) | Statement::Update(_) | Statement::Delete(_))
}

pub fn gives_rows(statement: &Statement) -> bool {
    use Statement as S;
    matches!(
        statement,
        S::Query(_) | S::Show(_) | S::Describe(_) | S::DescribeQuery(_) | S::Explain { .. } | S::CheckView(_)
    )
}

impl Conversation<'_> {
    /// Runs one of the engine's statements. Outside a block, writes that follow one another in a request are still
    /// one transaction; `is_last` says that no other follows this one.
    pub(super) async fn run(&mut self, sql: Sql, is_last: bool) -> Step<Outcome> {
        let statement = &sql.single()?.0.statement;
        let (writes, reads) = (is_write(statement), gives_rows(statement));
        match self.block {
            Block::Open { is_read_only: true } if !reads => {
                return Err(Complaint::new("25006", "the transaction is read only").into());
            }
            Block::None if !writes => self.end_writes("COMMIT").await?,
            _ => {}
        }
        if writes && !self.session.in_transaction() && (self.block != Block::None || !is_last) {
            self.call(single("BEGIN")?).await?;
        }
        let outcome = self.call(sql).await?;
        if self.block != Block::None && !writes && !reads {
            self.warn("01000", "this statement has taken effect at once, and ROLLBACK will not undo it");
        }
        Ok(outcome)
    }

    async fn call(&mut self, sql: Sql) -> Step<Outcome> {
        let (outcome, interruption) = {
            let mut running = pin!(self.session.run(sql));
            tokio::select! {
                biased;
                outcome = &mut running => (outcome, None),
                // A write may be past stopping, and the client must learn whether it took effect.
                complaint = self.interruptions.next() => {
                    self.session.interrupt();
                    (running.await, Some(complaint))
                }
            }
        };
        self.pass_on_warnings(&self.session.control());
        match (outcome, interruption) {
            (Err(refusal), Some(complaint)) if refusal.reason == Reason::Cancelled => Err(complaint.into()),
            (Ok(Outcome::Rows(_)), Some(complaint)) => Err(complaint.into()),
            (outcome, _) => Ok(outcome?),
        }
    }

    /// Ends the engine's transaction, if it has one, with `COMMIT` or `ROLLBACK`.
    pub(super) async fn end_writes(&mut self, how: &str) -> Step<()> {
        if self.session.in_transaction() {
            // The word is in no text of the client's.
            self.session.run(single(how)?).await.map_err(|refusal| Stop::from(refusal).unplaced())?;
        }
        Ok(())
    }

    pub(super) fn begin(&mut self, is_read_only: bool) {
        match self.block {
            Block::None => self.block = Block::Open { is_read_only },
            _ => self.warn("25001", "a transaction is already open"),
        }
    }

    /// Ends the block, and says how: a failed one can only be rolled back.
    pub(super) async fn end(&mut self, commits: bool) -> Step<&'static str> {
        let how = if commits && self.block != Block::Failed { "COMMIT" } else { "ROLLBACK" };
        if std::mem::replace(&mut self.block, Block::None) == Block::None {
            self.warn("25P01", "no transaction is open");
        }
        self.portals.retain(|_, portal| portal.is_held);
        self.end_writes(how).await.map(|()| how)
    }

    /// After an error, nothing of the transaction can be committed, so its writes are let go at once.
    pub(super) async fn fail(&mut self) -> Step<()> {
        if self.block != Block::None {
            self.block = Block::Failed;
        }
        self.portals.retain(|_, portal| portal.is_held);
        self.end_writes("ROLLBACK").await
    }
}

fn single(word: &str) -> Step<Sql> {
    Ok(Sql::new(word).statements()?.pop().ok_or_else(|| Error::internal("a word is no statement"))?)
}
