//! Runs `slt/*.slt`, which are in the sqllogictest format, as replays.
//!
//! Each file runs at several step sizes and thread counts, and once on disk, reopened before every record. Each
//! `SELECT` must give the same rows under `EMIT FINAL`, and under `EMIT CHANGES` applied in order, where it can be
//! planned so. `{dir}` stands for an empty folder. A file that holds the line `# not reopened` stays open. Set `SLT`
//! to part of a name to run only those files.

use std::path::Path;

use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};
use tailrace::{Database, Error, Options, Outcome, Rows, Session};

use crate::support::{cells, replay};

struct Replayed {
    options: Options,
    reopens: bool,
    folder: String,
    open: Option<(Database, Session)>,
}

fn wrong(message: String) -> Error {
    Error::Internal(tailrace::Report::new(message))
}

fn read(rows: Rows) -> Result<Vec<Vec<String>>, Error> {
    Ok(cells(&rows.batches().wait()?))
}

/// Sorted, with numbers rounded so that the order of a floating-point sum does not show.
fn comparable(mut rows: Vec<Vec<String>>) -> Vec<Vec<String>> {
    for cell in rows.iter_mut().flatten().filter(|cell| cell.contains('.')) {
        *cell = cell.parse::<f64>().map_or_else(|_| cell.clone(), |number| format!("{number:.8e}"));
    }
    rows.sort();
    rows
}

fn applied(changes: Vec<Vec<String>>) -> Result<Vec<Vec<String>>, Error> {
    let mut rows = Vec::new();
    for mut change in changes {
        if change.remove(0) == "+" {
            rows.push(change);
        } else {
            let place = rows.iter().position(|row| *row == change);
            rows.swap_remove(place.ok_or_else(|| wrong(format!("{change:?} is withdrawn, but is not there")))?);
        }
    }
    Ok(rows)
}

fn check_endings(session: &Session, sql: &str, once: &[Vec<String>]) -> Result<(), Error> {
    let text = sql.trim().trim_end_matches(';');
    let has = |word: &str| text.to_uppercase().contains(word);
    let is_query = ["SELECT", "WITH", "FROM", "VALUES", "("].iter().any(|start| text.to_uppercase().starts_with(start));
    if !is_query
        || has(";")
        || (has("LIMIT") && !has("ORDER BY"))
        || ["NOW()", "RANDOM()", "PROCTIME()"].into_iter().any(has)
    {
        return Ok(());
    }
    for ending in ["EMIT CHANGES", "EMIT FINAL"] {
        let rows = match session.query(format!("{text}\n{ending}")).wait() {
            Err(Error::Sql(_)) => continue,
            rows => read(rows?)?,
        };
        let (got, wanted) =
            (comparable(if ending == "EMIT FINAL" { rows } else { applied(rows)? }), comparable(once.to_vec()));
        if got != wanted {
            return Err(wrong(format!("{ending} gives {got:?}, but one shot gives {wanted:?}")));
        }
    }
    Ok(())
}

impl DB for Replayed {
    type Error = Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Error> {
        if let Some((db, _)) = self.open.take_if(|(_, session)| self.reopens && !session.in_transaction()) {
            db.close().wait()?;
        }
        if self.open.is_none() {
            self.open = Some(self.options.clone().open().wait().map(|db| (db.clone(), db.session()))?);
        }
        let (session, sql) = (&self.open.as_ref().unwrap().1, sql.replace("{dir}", &self.folder));
        match session.run(&sql).wait()? {
            Outcome::Rows(rows) => {
                let (types, follows) = (vec![DefaultColumnType::Any; rows.schema().fields().len()], rows.follows());
                let rows = read(rows)?;
                if !follows {
                    check_endings(session, &sql, &rows)?;
                }
                Ok(DBOutput::Rows { types, rows })
            }
            Outcome::Affected(count) => Ok(DBOutput::StatementComplete(count)),
            _ => Ok(DBOutput::StatementComplete(0)),
        }
    }
}

fn run_all(options: Options, on_disk: bool) {
    let mut failures = Vec::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/engine/slt").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if !path.file_name().unwrap().to_string_lossy().contains(&std::env::var("SLT").unwrap_or_default()) {
            continue;
        }
        let reopens = on_disk && !std::fs::read_to_string(&path).unwrap().lines().any(|line| line == "# not reopened");
        let temporary = tempfile::tempdir().unwrap();
        let folder = temporary.path().display().to_string();
        let options = if on_disk { options.clone().location(format!("{folder}/_db")) } else { options.clone() };
        let connect = || {
            std::future::ready(Ok(Replayed { options: options.clone(), reopens, folder: folder.clone(), open: None }))
        };
        let mut runner = Runner::new(connect);
        for record in sqllogictest::parse_file(&path).unwrap() {
            failures.extend(runner.run(record).err().map(|error| error.display(false).to_string()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn in_whole_steps() {
    run_all(replay().threads(1), false);
}

#[test]
fn row_by_row_on_three_threads() {
    run_all(replay().threads(3).step_rows(1), false);
}

#[test]
fn reopened_from_disk() {
    run_all(replay().threads(2).step_rows(3), true);
}
