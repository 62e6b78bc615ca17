//! Small jobs, one for each operator, and a client that feeds them and picks up after a crash.

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::util::display::array_value_to_string;
use rand::prelude::*;

use crate::connectors::Location;
use crate::error::Result;
use crate::{Database, Mode, Options};

pub const ROUNDS: usize = 5;

#[derive(Clone)]
pub enum Kind {
    /// A sink of the query, with these further options.
    Sink(&'static str),
    View,
    Stream,
}

/// A job's name, kind and query. `a` and `b` are logs, `f` a folder of files, `t` a table with a key and `m` one without.
#[derive(Clone)]
pub struct Job(pub &'static str, pub Kind, pub &'static str);

pub const SINK: Kind = Kind::Sink("");

#[rustfmt::skip]
pub const JOBS: &[Job] = &[
    Job("passed", Kind::Sink(", partition_by = 'k', roll_size = '1MB'"), "SELECT k, v FROM a"),
    Job("tumbling", SINK, "SELECT k, window_start, sum(v) s, count(DISTINCT v) d FROM f WINDOW TUMBLING (SIZE 15 SECONDS) GROUP BY k"),
    Job("hopping", SINK, "SELECT k, window_end, max(v) m, median(v) d FROM a WINDOW HOPPING (SIZE 20 SECONDS, ADVANCE BY 5 SECONDS) GROUP BY k EMIT CHANGES"),
    Job("sessions", SINK, "SELECT k, window_start, window_end, count(*) n FROM a WINDOW SESSION (4 SECONDS) GROUP BY k"),
    Job("counted", SINK, "SELECT k, window_start, sum(v) s FROM a WINDOW TUMBLING (SIZE 3 ROWS) GROUP BY k"),
    Job("totals", Kind::View, "SELECT k, count(*) n, min(v) least, avg(v) mean FROM m GROUP BY k"),
    Job("within", SINK, "SELECT a.k, a.v, b.v w FROM a FULL JOIN b WITHIN 6 SECONDS ON a.k = b.k"),
    Job("latest", SINK, "SELECT a.k, a.v, b.v w FROM a ASOF LEFT JOIN b ON a.k = b.k AND a.ts >= b.ts"),
    Job("looked_up", SINK, "SELECT a.k, a.v, t.v w FROM a LEFT JOIN t ON a.k = t.k"),
    Job("joined", Kind::View, "SELECT t.k, t.v, m.v w FROM t LEFT JOIN m ON t.k = m.k"),
    Job("ordered", SINK, "SELECT k, v, running_sum FROM a CALL running_sum(v) OVER (PARTITION BY k ORDER BY ts TTL 8 SECONDS)"),
    Job("debounced", SINK, "SELECT k, v FROM a CALL debounce(INTERVAL '7 seconds') OVER (PARTITION BY k ORDER BY ts)"),
    Job("numbered", Kind::View, "SELECT k, v, row_number FROM t CALL counter() OVER (PARTITION BY k)"),
    Job("framed", SINK, "SELECT k, v, lead(v) OVER w n, sum(v) OVER w s FROM a WINDOW w AS (PARTITION BY k ORDER BY ts ROWS 2 PRECEDING)"),
    Job("shares", Kind::View, "SELECT k, v, sum(v) OVER (PARTITION BY k) s FROM m"),
    Job("best", Kind::View, "SELECT k, v FROM m QUALIFY row_number() OVER (PARTITION BY k ORDER BY v DESC) <= 2"),
    Job("chained", Kind::Stream, "SELECT k, window_start, sum(v) s FROM a WINDOW TUMBLING (SIZE 10 SECONDS) GROUP BY k"),
];

/// Each job's rows, with how often each is there.
pub type Output = BTreeMap<(&'static str, String), i64>;

pub struct Workload<'a> {
    pub jobs: &'a [Job],
    pub seed: u64,
    /// The folder of the database, its input and its output.
    pub url: String,
    /// The same folder, reached without faults.
    pub root: Location,
}

impl Workload<'_> {
    /// Nothing then happens by the clock: jobs run when a statement needs them to, and snapshots when asked for.
    pub fn open(&self, options: &Options) -> Result<Database> {
        let options =
            options.clone().location(format!("{}/db", self.url)).mode(Mode::UntilCaughtUp { close_before: None });
        options.snapshot_interval(Duration::MAX).open().wait()
    }

    fn reads(&self, relation: &str) -> bool {
        self.jobs.iter().any(|job| {
            ["FROM", "JOIN"].iter().any(|word| format!("{} ", job.2).contains(&format!("{word} {relation} ")))
        })
    }

    pub fn define(&self, database: &Database) -> Result<()> {
        let timed = "(k TEXT, v BIGINT, ts TIMESTAMP, WATERMARK FOR ts AS ts - INTERVAL '3 seconds')";
        let relations = [
            ("a", format!("STREAM a {timed}")),
            ("b", format!("STREAM b {timed}")),
            ("f", format!("STREAM f {timed} WITH (path = '{}/in/', format = 'csv')", self.url)),
            ("t", "TABLE t (k TEXT PRIMARY KEY, v BIGINT)".into()),
            ("m", "TABLE m (k TEXT, v BIGINT)".into()),
        ];
        let job = |Job(name, kind, query): &Job| match kind {
            Kind::Sink(more) => {
                format!("SINK {name} WITH (path = '{}/out/{name}', format = 'json'{more}) AS {query}", self.url)
            }
            Kind::View => format!("MATERIALIZED VIEW {name} AS {query}"),
            Kind::Stream => format!("STREAM {name} AS {query}"),
        };
        let relations = relations.into_iter().filter(|(name, _)| self.reads(name)).map(|(_, definition)| definition);
        let all = ["TABLE rounds (n BIGINT)".into()].into_iter().chain(relations).chain(self.jobs.iter().map(job));
        database.execute(all.map(|definition| format!("CREATE {definition};")).collect::<String>()).wait().map(drop)
    }

    pub fn rounds_done(&self, database: &Database) -> Result<usize> {
        Ok(select(database, "rounds")?.len())
    }

    /// One transaction, which also records that it was made. The last round's times close all earlier windows.
    pub fn play(&self, mut database: Database, options: &Options, round: usize) -> Result<Database> {
        let mut random = StdRng::seed_from_u64(self.seed * 100 + round as u64);
        let mut rows = |form: &dyn Fn(char, u32, String) -> String, separator: &str| {
            let row = |_| {
                let second =
                    (10 * round + random.random_range(0..12)) as i128 + if round + 1 == ROUNDS { 100 } else { 0 };
                let time = crate::time::instant(second * crate::time::SECOND).replace('Z', "");
                form(random.random_range('x'..='z'), random.random_range(0..20), time)
            };
            (0..5).map(row).collect::<Vec<_>>().join(separator)
        };
        let file = rows(&|k, v, ts| format!("{k},{v},{ts}\n"), "");
        let [a, b] = [(); 2].map(|()| rows(&|k, v, ts| format!("('{k}', {v}, TIMESTAMP '{ts}')"), ", "));
        let m = rows(&|k, v, _| format!("('{k}', {v})"), ", ");
        let key = ['x', 'y', 'z'][round % 3];
        let writes = [
            ("a", format!("INSERT INTO a VALUES {a};")),
            ("b", format!("INSERT INTO b VALUES {b};")),
            (
                "t",
                format!(
                    "UPDATE t SET v = v + 1; DELETE FROM t WHERE k = '{key}' OR v = 3; INSERT INTO t VALUES ('{key}', {round});"
                ),
            ),
            (
                "m",
                format!(
                    "DELETE FROM m WHERE v % 5 = {round}; UPDATE m SET v = v + 7 WHERE k = '{key}'; INSERT INTO m VALUES {m};"
                ),
            ),
        ];
        if self.reads("f") {
            self.root.join(&format!("in/{round}.csv")).create(format!("k,v,ts\n{file}").into())?;
            // A run reads the files that are there when it starts.
            database.close().wait()?;
            drop(database);
            database = self.open(options)?;
        }
        let writes: String = writes.into_iter().filter(|(name, _)| self.reads(name)).map(|(_, sql)| sql).collect();
        database
            .execute(format!("BEGIN; {writes} INSERT INTO rounds VALUES ({round}); COMMIT"))
            .wait()
            .map(|_| database)
    }

    /// Closes the database, and gives what its views and sinks hold.
    pub fn finish(&self, database: &Database) -> Result<Output> {
        database.wait_for_jobs().wait()?;
        let mut output = Output::new();
        for Job(name, ..) in self.jobs.iter().filter(|job| !matches!(job.1, Kind::Sink(_))) {
            select(database, name)?.into_iter().for_each(|row| *output.entry((name, row)).or_default() += 1);
        }
        database.close().wait()?;
        for Job(name, ..) in self.jobs {
            for file in self.root.join(&format!("out/{name}")).list_where(&|name| !name.starts_with(['_', '.']))? {
                let folder = file.relative.rsplit_once('/').map_or("", |(folder, _)| folder);
                for line in String::from_utf8_lossy(&file.location.read()?.unwrap_or_default()).lines() {
                    let row = line.replacen(r#""_op":"-""#, r#""_op":"+""#, 1);
                    *output.entry((name, format!("{folder}{row}"))).or_default() += if row == line { 1 } else { -1 };
                }
            }
        }
        output.retain(|_, count| *count != 0);
        Ok(output)
    }
}

fn select(database: &Database, relation: &str) -> Result<Vec<String>> {
    let mut rows = Vec::new();
    for batch in database.query(format!("SELECT * FROM {relation}")).wait()?.batches().wait()? {
        for row in 0..batch.num_rows() {
            let values = batch.columns().iter().map(|column| array_value_to_string(column, row));
            rows.push(values.collect::<Result<Vec<_>, _>>()?.join("|"));
        }
    }
    Ok(rows)
}
