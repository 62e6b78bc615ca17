//! Random queries and writes. Every relation has the integer columns `a`, `b` and `c`, so any can stand for any other.

use rand::prelude::*;

pub struct Query {
    pub text: String,
    /// Those that it may have in `FROM`, innermost first.
    pub subqueries: Vec<String>,
}

pub struct Generator {
    random: StdRng,
    subqueries: Vec<String>,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), subqueries: Vec::new() }
    }

    fn pick<T: ToString>(&mut self, choices: &[T]) -> String {
        choices[self.random.random_range(0..choices.len())].to_string()
    }

    fn number(&mut self) -> i64 {
        self.random.random_range(0..5)
    }

    fn value(&mut self) -> String {
        if self.random.random_bool(0.15) { "NULL".into() } else { self.number().to_string() }
    }

    fn column(&mut self, of: &str) -> String {
        format!("{of}{}", self.pick(&["a", "b", "c"]))
    }

    fn scalar(&mut self, of: &str) -> String {
        let (x, y, n) = (self.column(of), self.column(of), self.number());
        match self.random.random_range(0..8) {
            0 => format!("({x} + {y})"),
            1 => format!("({x} % 2)"),
            2 => format!("coalesce({x}, {n})"),
            3 => format!("CASE WHEN {x} > {n} THEN {y} END"),
            _ => x,
        }
    }

    fn condition(&mut self, of: &str) -> String {
        let (x, y, n) = (self.scalar(of), self.column(of), self.number());
        match self.random.random_range(0..6) {
            0 => format!("{x} IS NOT NULL"),
            1 => format!("({x} < {n} OR {y} IS NULL)"),
            2 => format!("{x} <> {y}"),
            _ => format!("{x} {} {n}", self.pick(&["<", ">=", "<>", "<="])),
        }
    }

    fn aggregate(&mut self) -> String {
        let x = self.scalar("");
        let call = self.pick(&[
            "count(*)".to_string(),
            format!("count({x})"),
            format!("count(DISTINCT {x})"),
            format!("sum({x})"),
            format!("sum(DISTINCT {x})"),
            format!("min({x})"),
            format!("max({x})"),
            format!("bit_or({x})"),
            format!("first_value({x} ORDER BY b DESC, c, a)"),
            format!("avg({x})"),
            format!("var_pop({x})"),
            format!("median(CAST({x} AS DOUBLE))"),
        ]);
        let filter = if self.random.random_bool(0.2) {
            format!(" FILTER (WHERE {})", self.condition(""))
        } else {
            String::new()
        };
        // An odd offset keeps every exact result away from where rounding could go either way.
        format!("CAST(floor({call}{filter} + 0.0123) AS BIGINT)")
    }

    fn window_function(&mut self) -> String {
        let (key, x) = (self.column(""), self.column(""));
        let (by_one, by_all) =
            (format!("PARTITION BY {key} ORDER BY {x}"), format!("PARTITION BY {key} ORDER BY c DESC, a, b"));
        let call = self.pick(&[
            format!("row_number() OVER ({by_all})"),
            format!("rank() OVER ({by_one})"),
            format!("dense_rank() OVER ({by_one})"),
            format!("lag({x}) OVER ({by_all})"),
            format!("sum({x}) OVER ({by_all} ROWS 1 PRECEDING)"),
            format!("count({x}) OVER ({by_one})"),
            format!("max({x}) OVER (PARTITION BY {key})"),
        ]);
        format!("CAST({call} AS BIGINT)")
    }

    fn join(&mut self, left: &str, right: &str) -> String {
        let (kind, x, y) = (self.pick(&["INNER", "LEFT", "RIGHT", "FULL"]), self.column("l."), self.column("r."));
        let on = match self.random.random_range(0..6) {
            0 => format!("{x} < {y}"),
            1 => format!("({x} IS NOT DISTINCT FROM {y})"),
            2 => format!("{x} = {y} AND l.c <= r.b"),
            _ => format!("{x} = {y}"),
        };
        format!("SELECT l.a, r.b, coalesce(l.c, r.c) AS c FROM {left} l {kind} JOIN {right} r ON {on}")
    }

    fn subquery(&mut self, left: &str, right: &str) -> String {
        let (x, y, not) = (self.column("l."), self.column("r."), self.pick(&["", "NOT"]));
        let condition = self.pick(&[
            format!("{x} {not} IN (SELECT {y} FROM {right} r)"),
            format!("{not} EXISTS (SELECT 1 FROM {right} r WHERE {x} = {y})"),
            format!("{not} EXISTS (SELECT 1 FROM {right} r WHERE {x} = {y} AND l.a > r.c)"),
            format!("l.b = 1 OR {not} EXISTS (SELECT 1 FROM {right} r WHERE {x} = {y})"),
            format!("{x} <= (SELECT max({y}) FROM {right} r)"),
            format!("l.b >= (SELECT count(*) FROM {right} r WHERE {x} = {y})"),
        ]);
        format!("SELECT l.a, l.b, l.c FROM {left} l WHERE {condition}")
    }

    fn relation(&mut self, depth: usize) -> String {
        let table = self.pick(&["keyed", "bag"]);
        if depth == 0 {
            return table;
        }
        let select = self.select(depth - 1);
        self.subqueries.push(select.clone());
        format!("({select})")
    }

    /// A query with at most `depth` others beneath it.
    pub fn query(&mut self, depth: usize) -> Query {
        Query { text: self.select(depth), subqueries: std::mem::take(&mut self.subqueries) }
    }

    fn select(&mut self, depth: usize) -> String {
        let shallower = self.random.random_range(0..=depth);
        let (from, other, n) = (self.relation(depth), self.relation(shallower), self.number());
        match self.random.random_range(0..15) {
            0 => format!(
                "SELECT {} AS a, b, {} AS c FROM {from} t WHERE {}",
                self.scalar(""),
                self.scalar(""),
                self.condition("")
            ),
            1 | 2 => {
                let having = self.pick(&["", "HAVING count(*) > 1"]);
                format!(
                    "SELECT a, {} AS b, {} AS c FROM {from} t GROUP BY a {having}",
                    self.aggregate(),
                    self.aggregate()
                )
            }
            3 => format!("SELECT count(*) AS a, {} AS b, {} AS c FROM {from} t", self.aggregate(), self.aggregate()),
            4 => format!("SELECT a, b, sum(c) AS c FROM {from} t GROUP BY {} (a, b)", self.pick(&["ROLLUP", "CUBE"])),
            5..=7 => self.join(&from, &other),
            8 | 9 => self.subquery(&from, &other),
            10 => {
                // DataFusion does not count duplicates in INTERSECT ALL and EXCEPT ALL, so it cannot judge those.
                let operator = self.pick(&["UNION", "UNION ALL", "INTERSECT", "EXCEPT"]);
                format!("SELECT a, b, c FROM {from} l {operator} SELECT a, b, c FROM {other} r")
            }
            11 => self.pick(&[
                format!("SELECT DISTINCT a, b % 2 AS b, c / 3 AS c FROM {from} t"),
                format!("SELECT a, unnest([b, c]) AS b, c FROM {from} t"),
            ]),
            12 => format!(
                "SELECT a, b, c FROM {from} t ORDER BY b DESC, a, c LIMIT {} OFFSET {}",
                n + 1,
                self.number() / 2
            ),
            13 => {
                let rank = self.pick(&[
                    "row_number() OVER (PARTITION BY a ORDER BY c, b)",
                    "rank() OVER (ORDER BY b DESC)",
                    "dense_rank() OVER (PARTITION BY b ORDER BY a)",
                ]);
                format!("SELECT a, b, c FROM {from} t QUALIFY {rank} <= {n}")
            }
            _ => format!("SELECT a, b, {} AS c FROM {from} t", self.window_function()),
        }
    }

    pub fn write(&mut self) -> String {
        let (table, condition) = (self.pick(&["keyed", "bag"]), self.condition(""));
        match self.random.random_range(0..6) {
            0 => format!("DELETE FROM {table} WHERE {condition} AND {}", self.condition("")),
            1 | 2 => format!(
                "UPDATE {table} SET {} = ({} + 1) % 5 WHERE {condition}",
                self.pick(&["b", "c"]),
                self.scalar("")
            ),
            3 => {
                let (key, b, c) = (self.random.random_range(0..8), self.value(), self.value());
                format!("INSERT INTO keyed VALUES ({key}, {b}, {c}) ON CONFLICT (a) DO UPDATE SET b = excluded.b")
            }
            _ => {
                let rows: Vec<_> =
                    (0..2).map(|_| format!("({}, {}, {})", self.value(), self.value(), self.value())).collect();
                format!("INSERT INTO bag VALUES {}", rows.join(", "))
            }
        }
    }
}
