"""What a PostgreSQL sink writes: modes, types, names, secrets and TLS."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from math import inf
from uuid import UUID

import pytest
from harness import free_port

ORDERS = "CREATE TABLE orders (id BIGINT PRIMARY KEY, shop TEXT, kind INT, amount BIGINT);"


def sink(postgres, query, options="", table="out", url=None):
    options = f"connector = 'postgres', url = '{url or postgres.url}', table = '{table}'{options and ', '}{options}"
    return f"CREATE SINK s WITH ({options}) AS {query};"


def test_append_makes_the_table_and_a_rerun_adds_nothing(tailrace, postgres):
    script = sink(postgres, "SELECT value AS n, 'row ' || value AS label FROM generate_series(1, 100000)")
    for _ in range(2):
        tailrace.rows(script, "--db", "db")
        assert postgres.sql("SELECT count(*), count(DISTINCT label), sum(n) FROM out") == [(100000, 100000, 5000050000)]
    assert not [path for path in (tailrace.folder / "db/outbox").rglob("*") if path.is_file()]


def test_other_databases_and_runs_without_one_each_add_their_rows(tailrace, postgres):
    script = sink(postgres, "SELECT 1 AS n")
    for flags in (["--db", "a"], ["--db", "b"], [], [], ["--db", "a"]):
        tailrace.rows(script, *flags)
    assert postgres.sql("SELECT count(*) FROM out") == [(4,)]


def test_upsert_follows_changes_and_withdrawals_also_of_null_keys(tailrace, postgres):
    query = "SELECT shop, kind, sum(amount) AS total FROM orders GROUP BY shop, kind"
    script = ORDERS + sink(postgres, query, "key = 'SHOP, kind'")
    rounds = [
        "INSERT INTO orders VALUES (1, 'a', 1, 1), (2, 'b', 1, 2), (3, NULL, 1, 3), (4, 'a', NULL, 4), (5, NULL, NULL, 5)",
        "UPDATE orders SET amount = amount * 10; INSERT INTO orders VALUES (6, 'c', 1, 6); DELETE FROM orders WHERE id = 6",
        "DELETE FROM orders WHERE id IN (2, 3); UPDATE orders SET kind = 1 WHERE id = 4",
        "DELETE FROM orders",
    ]
    for writes in rounds:
        expected = tailrace.rows(f"{script} {writes}; {query} ORDER BY 1, 2", "--db", "db")
        assert postgres.sql("SELECT * FROM out ORDER BY 1, 2") == [tuple(row.values()) for row in expected]


def test_the_last_row_of_a_key_wins_and_other_columns_are_left_alone(tailrace, postgres):
    postgres.sql("CREATE TABLE out (note text DEFAULT 'new', n int, id int PRIMARY KEY)")
    postgres.sql("INSERT INTO out VALUES ('old', 0, 1), ('other', 0, 9)")
    tailrace.rows(sink(postgres, "SELECT value % 2 AS id, value AS n FROM generate_series(1, 70000)", "key = 'id'"))
    assert postgres.sql("SELECT * FROM out ORDER BY id") == [("new", 70000, 0), ("old", 69999, 1), ("other", 0, 9)]


def test_replace_empties_the_table_once_for_each_start(tailrace, postgres):
    postgres.sql("CREATE TABLE out AS SELECT 100 AS n")
    script = "CREATE STREAM numbers (n INT);" + sink(postgres, "SELECT n FROM numbers", "mode = 'replace'")
    for n in (1, 2):
        tailrace.run("run", "--until-caught-up", "--db", "db", "-c", f"{script} INSERT INTO numbers VALUES ({n})")
    assert postgres.sql("SELECT n FROM out ORDER BY n") == [(1,), (2,)]
    tailrace.run("run", "--until-caught-up", "--db", "db", "-c", "RESET JOB s KEEP OUTPUT")
    assert postgres.sql("SELECT n FROM out ORDER BY n") == [(1,), (2,)]
    tailrace.rows(sink(postgres, "SELECT 1 AS n WHERE false", "mode = 'replace'"))
    assert postgres.sql("SELECT n FROM out") == []


VALUES = [
    ("true", "boolean", True),
    ("CAST(-7 AS TINYINT)", "smallint", -7),
    ("CAST(7 AS INT)", "integer", 7),
    ("-9223372036854775807", "bigint", -9223372036854775807),
    ("18446744073709551615", "numeric(20,0)", Decimal(18446744073709551615)),
    ("CAST(0.1 AS REAL)", "real", 0.1),
    ("1e300", "double precision", 1e300),
    ("CAST('-inf' AS DOUBLE)", "double precision", -inf),
    ("CAST('-0.050' AS DECIMAL(38, 3))", "numeric(38,3)", Decimal("-0.050")),
    ("'a' || chr(9) || chr(10) || chr(13) || '\\N \"é'''", "text", "a\t\n\r\\N \"é'"),
    ("''", "text", ""),
    ("X'00ff5c'", "bytea", b"\x00\xff\\"),
    ("DATE '0999-02-03'", "date", date(999, 2, 3)),
    ("TIME '23:59:59.000001'", "time without time zone", time(23, 59, 59, 1)),
    (
        "TIMESTAMP '1969-12-31 23:59:59.5'",
        "timestamp without time zone",
        datetime.fromisoformat("1969-12-31 23:59:59.5"),
    ),
    (
        "TIMESTAMP '2024-06-01 12:00:00' AT TIME ZONE 'Europe/Paris'",
        "timestamp with time zone",
        datetime(2024, 6, 1, 10, tzinfo=UTC),
    ),
    ("INTERVAL '-2 days 90 minutes'", "interval", timedelta(days=-2, minutes=90)),
    ("[1, NULL, 3]", "bigint[]", [1, None, 3]),
    ("['a,b', 'NULL', '', '{\"\\}', NULL]", "text[]", ["a,b", "NULL", "", '{"\\}', None]),
    ("named_struct('a', 1, 'b', ['x'])", "jsonb", {"a": 1, "b": ["x"]}),
    ("[[1], [2, 3]]", "jsonb", [[1], [2, 3]]),
]


@pytest.mark.parametrize("options", ["", "key = 'id'"])
def test_types(tailrace, postgres, options):
    columns = ", ".join(f"CASE WHEN value = 1 THEN {sql} END AS c{n}" for n, (sql, _, _) in enumerate(VALUES))
    tailrace.rows(sink(postgres, f"SELECT value AS id, {columns} FROM generate_series(1, 2)", options))
    types = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 'out'::regclass AND attnum > 1"
    assert postgres.sql(types + " ORDER BY attnum") == [(name,) for _, name, _ in VALUES]
    expected = [(1, *(value for _, _, value in VALUES)), (2, *(None for _ in VALUES))]
    assert postgres.sql("SELECT * FROM out ORDER BY id") == expected


def test_values_take_the_types_of_a_table_that_is_there(tailrace, postgres):
    postgres.sql("CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE out (id uuid, m mood, j jsonb, l json, n int)")
    query = f"SELECT '{UUID(int=5)}' AS id, 'calm' AS m, '{{\"a\": 1}}' AS j, [1, 2] AS l, 3.0 AS n"
    tailrace.rows(sink(postgres, query))
    assert postgres.sql("SELECT * FROM out") == [(UUID(int=5), "calm", {"a": 1}, [1, 2], 3)]


def test_names_and_values_stay_text(tailrace, postgres):
    postgres.sql('CREATE SCHEMA "My.Schema"; CREATE TABLE kept (n int)')
    query = """SELECT '''); DROP TABLE kept; --' AS "a""; DROP TABLE kept; --", 1 AS "select", 2 AS added, 3 AS c0"""
    tailrace.rows(sink(postgres, query, "key = 'select'", table='"My.Schema".T"; DROP TABLE kept; --'))
    found = postgres.sql('SELECT "a""; DROP TABLE kept; --", added, c0 FROM "My.Schema"."T""; DROP TABLE kept; --"')
    assert found == [("'); DROP TABLE kept; --", 2, 3)]
    assert postgres.sql('SELECT count(*) FROM kept UNION ALL SELECT count(*) FROM "My.Schema".tailrace_sinks') == [
        (0,),
        (1,),
    ]


@pytest.mark.parametrize(
    ("table", "query", "options", "words"),
    [
        ("", "SELECT 1 AS n", "mode = 'upsert'", "needs the columns that identify"),
        ("", "SELECT 1 AS n", "mode = 'append', key = 'n'", "does not apply to mode 'append'"),
        ("", "SELECT 1 AS name", "key = 'nane'", "did you mean name"),
        ("", "SELECT 1 AS n", "mod = 'append'", "did you mean mode"),
        ("", "SELECT 'a' || chr(0) AS t", "", "replace(t, chr(0), '')"),
        ("m int", "SELECT 1 AS n", "", "it has no column n"),
        ("n int", "SELECT 1 AS n", "key = 'n'", "needs a primary key or unique index"),
        ("n int", "SELECT 'x' AS n", "", "invalid input syntax for type integer"),
    ],
)
def test_mistakes_are_explained(tailrace, postgres, table, query, options, words):
    if table:
        postgres.sql(f"CREATE TABLE out ({table})")
    assert words in tailrace.error(sink(postgres, query, options))


def test_a_replay_gives_up_on_a_server_that_is_not_there(tailrace, postgres):
    url = f"postgresql://127.0.0.1:{free_port()}"
    error = tailrace.error(sink(postgres, "SELECT 1 AS n", "outage_timeout = '200ms'", url=url))
    assert "Connection refused" in error and "outage_timeout" in error


def test_passwords_are_not_shown_and_variables_are_not_stored(tailrace, postgres):
    wrong = tailrace.error(sink(postgres, "SELECT 1 AS n", url=postgres.url.replace(postgres.password, "not-this")))
    assert "password authentication failed" in wrong and "not-this" not in wrong
    assert postgres.password not in tailrace.error(sink(postgres, "SELECT 1 AS n", url=postgres.url + "?x=1"))
    shown = tailrace.run("-c", sink(postgres, "SELECT 1 AS n") + "SHOW CREATE s")
    assert "tester:***" in shown.stdout and postgres.password not in shown.stdout + shown.stderr

    url = f"host=127.0.0.1 port={postgres.port} user=tester dbname={postgres.database}"
    script = sink(postgres, "SELECT 2 AS n", "password = '${SECRET}'", url=url)
    tailrace.rows(script, "--db", "db", env={"SECRET": postgres.password})
    assert postgres.sql("SELECT n FROM out ORDER BY n") == [(1,), (2,)]
    files = [path for path in (tailrace.folder / "db").rglob("*") if path.is_file()]
    assert files and not any(postgres.password.encode() in path.read_bytes() for path in files)


def test_a_password_that_is_spelled_out_is_kept_apart_from_the_snapshots(tailrace, postgres):
    db, script = tailrace.folder / "db", "CREATE STREAM numbers (n INT);" + sink(postgres, "SELECT n FROM numbers")

    def holding():
        return [path for path in db.rglob("*") if path.is_file() and postgres.password.encode() in path.read_bytes()]

    assert "${NAME} keeps it out" in tailrace.run("replay", "--db", "db", "-c", script).stderr
    [file] = holding()
    assert file.parent == db / "secrets" and file.parent.stat().st_mode & 0o077 == 0
    tailrace.rows("INSERT INTO numbers VALUES (1)", "--db", "db")
    assert holding() == [file]

    file.unlink()
    assert "CREATE OR REPLACE" in tailrace.error("INSERT INTO numbers VALUES (2)", "--db", "db")
    tailrace.rows(script.replace("CREATE SINK", "CREATE OR REPLACE SINK"), "--db", "db")
    assert postgres.sql("SELECT n FROM out ORDER BY n") == [(1,), (2,)] and len(holding()) == 1
    tailrace.rows("DROP SINK s", "--db", "db")
    assert not holding()


@pytest.mark.parametrize(
    ("parameters", "outcome"),
    [
        ("", True),
        ("sslmode=disable", False),
        ("sslmode=require", True),
        ("sslmode=verify-full&sslrootcert={authority}&connect_timeout=30", True),
        ("sslmode=verify-ca&sslrootcert={other_authority}", "UnknownIssuer"),
        ("sslmode=require&sslrootcert={other_authority}", "UnknownIssuer"),
        ("sslmode=verify-full", "UnknownIssuer"),
        ("sslmode=sometimes", "sslmode is unknown"),
    ],
)
def test_sslmode(tailrace, postgres, certificates, parameters, outcome):
    postgres.sql("CREATE VIEW own AS SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
    url = f"{postgres.url}?{parameters.format(**vars(certificates))}"
    script = f"CREATE TABLE t WITH (connector = 'postgres', url = '{url}', table = 'own'); SELECT ssl FROM t"
    if isinstance(outcome, str):
        assert outcome in tailrace.error(script)
    else:
        assert tailrace.rows(script) == [{"ssl": outcome}]


def test_only_verify_full_checks_the_name(tailrace, postgres, certificates):
    url = postgres.url.replace("127.0.0.1", "localhost") + f"?hostaddr=127.0.0.1&sslrootcert={certificates.authority}"
    assert "not valid for name" in tailrace.error(sink(postgres, "SELECT 1 AS n", url=f"{url}&sslmode=verify-full"))
    tailrace.rows(sink(postgres, "SELECT 2 AS n", url=f"{url}&sslmode=verify-ca"))
    assert postgres.sql("SELECT n FROM out") == [(2,)]
