"""`tailrace serve --pg` with psycopg: statements, parameters, transactions and following."""

import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from math import inf
from uuid import UUID

import psycopg
import pytest
from harness import wait_until
from psycopg import errors
from psycopg.pq import TransactionStatus
from serving import Server

TABLE = "CREATE TABLE t (id BIGINT PRIMARY KEY, name TEXT)"


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, sql=TABLE) as running:
        yield running


def ids(client):
    return [id for (id,) in client.execute("SELECT id FROM t ORDER BY id")]


def test_tags(server):
    client = server.pg()
    for statement, tag in [
        ("CREATE STREAM s (n INT)", "CREATE STREAM"),
        ("CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM s", "CREATE MATERIALIZED VIEW"),
        ("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')", "INSERT 0 3"),
        ("UPDATE t SET name = 'x' WHERE id > 1", "UPDATE 2"),
        ("DELETE FROM t WHERE id = 3", "DELETE 1"),
        ("SELECT * FROM t", "SELECT 2"),
        ("SHOW JOBS", "SELECT 1"),
        ("EXPLAIN SELECT 1", "EXPLAIN"),
        ("RESET JOB v", "RESET JOB"),
        ("DROP STREAM s CASCADE", "DROP STREAM"),
        ("/* first */ begin work", "BEGIN"),
        ("END", "COMMIT"),
        ("; -- nothing", None),
    ]:
        assert client.execute(statement).statusmessage == tag


VALUES = [
    True,
    -3,
    2**31,
    2**70,
    0.1,
    -inf,
    Decimal("-12345678901234567890.000100000000000005"),
    Decimal("0.00001"),
    Decimal(0),
    "é '; DROP TABLE t; -- $1",
    "",
    b"\x00\xff\\",
    date(1, 1, 1),
    time(1, 2, 3, 400),
    datetime.fromisoformat("9999-12-31 23:59:59.999999"),
    datetime(1960, 1, 1, tzinfo=UTC),
    timedelta(days=-3, seconds=5, microseconds=6),
    [1, None, 3],
    [Decimal("1.5"), Decimal("10.25")],
    [date(2024, 2, 29)],
    None,
]


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
@pytest.mark.parametrize("binary", [False, True])
def test_values_come_back_as_they_went(server, placeholder, binary):
    cursor = server.pg().cursor(binary=binary)
    cursor.execute("SELECT " + ", ".join([placeholder] * len(VALUES)), VALUES)
    assert list(cursor.fetchone()) == VALUES
    cursor.execute(
        f"SELECT {placeholder}, {{'a': [1]}}, [['x']], ['a b', 'NULL', NULL], [], 255::TINYINT UNSIGNED", [UUID(int=1)]
    )
    assert cursor.fetchone() == (str(UUID(int=1)), {"a": [1]}, [["x"]], ["a b", "NULL", None], [], 255)


@pytest.mark.parametrize("prepare", [False, True])
def test_parameters_stand_wherever_a_value_can(server, prepare):
    client = server.pg()

    def run(statement, *values):
        cursor = client.execute(statement, values, prepare=prepare)
        return cursor.fetchall() if cursor.description else cursor.rowcount

    client.cursor().executemany("INSERT INTO t VALUES (%s, %s)", [(1, "ann"), ("2", 'b,"o}b'), (3, None)])
    assert run("INSERT INTO t (name, id) VALUES (%s, %s) ON CONFLICT (id) DO UPDATE SET name = %s", "x", 3, "cy") == 1
    assert run("INSERT INTO t SELECT id + %s, %s FROM t WHERE id = %s", "9", "di", "1") == 1
    assert run("UPDATE t SET name = name || %s WHERE id >= %s", "!", "10") == 1
    assert run("SELECT name FROM t WHERE id > %s ORDER BY id LIMIT %s OFFSET %s", "2", 5, 1) == [("di!",)]
    assert run("SELECT id FROM t WHERE name = ANY(%s) ORDER BY id", ['b,"o}b', "cy"]) == [(2,), (3,)]
    assert run("SELECT id FROM t WHERE id = ANY(%s) AND name LIKE %s", [1, 2], "a%") == [(1,)]
    assert run("SELECT upper(%s), %s * 2.5, coalesce(%s, 7), %s::date", "a", 2, None, "2024-01-02") == [
        ("A", 5.0, 7, date(2024, 1, 2))
    ]
    later = "SELECT substr('abc', %s), TIMESTAMP '2024-01-01' + %s = %s"
    assert run(later, 2, timedelta(minutes=90), "2024-01-01 01:30") == [("bc", True)]
    assert run("SELECT x + 1, length(y) FROM (SELECT %s AS x, %s AS y)", 1, "abc") == [(2, 3)]
    assert run("SELECT sum(value) FROM generate_series(1, %s)", 4) == [(10,)]
    assert run("SELECT count(*) FROM t WHERE id IN (%s, %s) GROUP BY id %% %s", 1, 3, 2) == [(2,)]
    assert run("DELETE FROM t WHERE name IN (%s, %s)", "ann", "cy") == 2
    assert ids(client) == [2, 10]


@pytest.mark.parametrize(
    ("statement", "parameters", "columns"),
    [
        ("INSERT INTO t (name, id) VALUES ($1, $2), ($3, $2 + 1)", ["text", "int8", "text"], []),
        ("UPDATE t AS u SET name = $2 WHERE u.id BETWEEN $1 AND $3", ["int8", "text", "int8"], []),
        ("DELETE FROM t WHERE id = ANY($1)", ["int8[]"], []),
        ("SELECT name, $1::date FROM t WHERE id = $2 LIMIT $3", ["date", "int8", "int8"], ["text", "date"]),
        ("SELECT $1, id * $2 FROM t EMIT CHANGES", ["text", "int8"], ["text", "text", "int8"]),
        ("SHOW TABLES", [], ["text", "text"]),
        ("SHOW timezone", [], ["text"]),
        ("EXPLAIN SELECT 1 FROM t WHERE id = $1", ["int8"], ["text"]),
    ],
)
def test_describe_gives_the_types(server, statement, parameters, columns):
    client = server.pg()
    client.pgconn.prepare(b"s", statement.encode())
    described = client.pgconn.describe_prepared(b"s")
    assert described.error_message == b""

    def name(oid):
        return client.adapters.types[oid].name + "[]" * (client.adapters.types[oid].oid != oid)

    assert [name(described.param_type(n)) for n in range(described.nparams)] == parameters
    assert [name(described.ftype(n)) for n in range(described.nfields)] == columns


def test_a_described_statement_whose_columns_change_is_refused(server):
    client = server.pg()
    client.pgconn.prepare(b"s", b"SELECT * FROM t")
    client.pgconn.describe_prepared(b"s")
    client.execute("DROP TABLE t; CREATE TABLE t (id DATE)")
    assert b"must not change result type" in client.pgconn.exec_prepared(b"s", []).error_message


def test_sqlstates_and_places(server):
    client = server.pg()
    client.execute("INSERT INTO t VALUES (1, 'a')")
    for statement, sqlstate in [
        ("SELEC 1", "42601"),
        ("SELECT * FROM nowhere", "42P01"),
        ("INSERT INTO nowhere VALUES (1)", "42P01"),
        ("SELECT nothing FROM t", "42703"),
        ("SELECT no_function(1)", "42883"),
        ("SELECT id FROM t, t AS u", "42702"),
        ("CREATE TABLE t (n INT)", "42P07"),
        ("INSERT INTO t VALUES (1, 'there is no column')", "23505"),
        ("INSERT INTO t VALUES (NULL, 'b')", "23502"),
        ("SELECT 1 / (id - 1) FROM t", "22012"),
        ("SELECT id + 9223372036854775807 FROM t", "22003"),
        ("SELECT * FROM 'private.csv'", "42501"),
        ("SAVEPOINT a", "0A000"),
        ("BEGIN ISOLATION LEVEL SERIALIZABLE", "0A000"),
        ("SET TIME ZONE 'Asia/Tokyo'", "0A000"),
        ("FETCH 1 FROM nothing", "34000"),
        ("DEALLOCATE nothing", "26000"),
    ]:
        with pytest.raises(psycopg.Error) as caught:
            client.execute(statement)
        assert (statement, caught.value.sqlstate) == (statement, sqlstate), caught.value
    with pytest.raises(errors.InvalidTextRepresentation, match=r"parameter \$1"):
        client.execute("SELECT * FROM t WHERE id = %s", ["one"])
    script = "SET application_name = 'é';\nSELECT 'é', nane FROM t"
    with pytest.raises(errors.UndefinedColumn) as caught:
        client.execute(script)
    assert int(caught.value.diag.statement_position) == script.index("nane") + 1
    assert "name" in caught.value.diag.message_hint


def test_transactions(server):
    client, other = server.pg(autocommit=False), server.pg()
    client.execute("INSERT INTO t VALUES (%s, 'a')", [1])
    assert (client.info.transaction_status, ids(client), ids(other)) == (TransactionStatus.INTRANS, [1], [])
    client.commit()
    client.execute("INSERT INTO t VALUES (2, 'b')")
    client.rollback()
    assert (client.info.transaction_status, ids(other)) == (TransactionStatus.IDLE, [1])

    client.execute("INSERT INTO t VALUES (3, 'c')")
    with pytest.raises(errors.UniqueViolation):
        client.execute("INSERT INTO t VALUES (1, 'again')")
    assert client.info.transaction_status == TransactionStatus.INERROR
    with pytest.raises(errors.InFailedSqlTransaction):
        client.execute("SELECT %s", [1])
    assert client.execute("COMMIT").statusmessage == "ROLLBACK"

    client.execute("UPDATE t SET name = 'mine'")
    other.execute("UPDATE t SET name = 'theirs'")
    with pytest.raises(errors.SerializationFailure):
        client.commit()
    client.read_only = True
    assert client.execute("SELECT * FROM t").fetchall() == [(1, "theirs")]
    with pytest.raises(errors.ReadOnlySqlTransaction):
        client.execute("DELETE FROM t")


def test_definitions_may_come_before_the_writes_of_a_transaction(server):
    client, notices = server.pg(autocommit=False), []
    client.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    client.execute("CREATE TABLE u (n INT)")
    client.execute("INSERT INTO u VALUES (1)")
    with pytest.raises(errors.ActiveSqlTransaction):
        client.execute("DROP TABLE u")
    client.rollback()
    assert client.execute("SELECT * FROM u").fetchall() == []
    assert notices == ["this statement has taken effect at once, and ROLLBACK will not undo it"]


def test_the_writes_of_one_request_are_one_transaction(server):
    client = server.pg()
    with pytest.raises(errors.UniqueViolation):
        client.cursor().executemany("INSERT INTO t VALUES (%s, 'a')", [(1,), (2,), (1,), (3,)])
    with pytest.raises(errors.UniqueViolation):
        client.execute("INSERT INTO t VALUES (1, 'a'); INSERT INTO t VALUES (1, 'b')")
    assert ids(client) == []
    client.cursor().executemany("INSERT INTO t VALUES (%s, 'a')", [(n,) for n in range(300)])
    assert ids(server.pg()) == list(range(300))


def test_what_drivers_say_first(server):
    client = server.pg(application_name="first")
    assert (client.info.server_version, client.info.encoding, client.info.timezone.utcoffset(None)) == (
        150000,
        "utf-8",
        timedelta(0),
    )
    client.execute("""SET extra_float_digits = 3; SET application_name TO 'second'; SET NAMES 'utf8';
        SET SESSION DateStyle = ISO, MDY; SET TIME ZONE 'UTC'; SET search_path TO "$user", public""")
    assert client.info.parameter_status("application_name") == "second"
    for query, expected in [
        ("SHOW TRANSACTION ISOLATION LEVEL", "read committed"),
        ("show standard_conforming_strings", "on"),
        ("SELECT current_setting('application_name')", "second"),
        ("select current_schema()", "public"),
        ("SELECT current_database()", "tailrace"),
    ]:
        assert client.execute(query).fetchall() == [(expected,)]
    assert client.execute("select pg_catalog.version()").fetchone()[0].startswith("PostgreSQL 15.0 (Tailrace")
    client.execute("DISCARD ALL")
    assert client.info.parameter_status("application_name") == "first"


def test_warnings_come_as_notices(server):
    client, notices = server.pg(), []
    client.add_notice_handler(lambda notice: notices.append((notice.severity, notice.message_primary)))
    client.execute("""CREATE STREAM s (ts TIMESTAMP, WATERMARK FOR ts AS ts);
        INSERT INTO s VALUES ('2024-01-02'), ('2024-01-01')""")
    query = "SELECT count(*) FROM s WINDOW TUMBLING (SIZE 1 HOUR)"
    assert client.execute(query).fetchall() == [(1,)]
    client.execute(f"SET client_min_messages = error; {query}")
    [(severity, message)] = notices
    assert severity == "WARNING" and "dropped 1 late row" in message


@pytest.mark.parametrize("autocommit", [True, False])
def test_follow_and_cancel(server, autocommit):
    reader, writer = server.pg(autocommit=autocommit), server.pg()
    writer.execute("INSERT INTO t VALUES (1, 'a')")
    changes = reader.cursor().stream("SELECT id, name FROM t WHERE id < %s EMIT CHANGES", [10])
    assert next(changes) == ("+", 1, "a")
    writer.execute("INSERT INTO t VALUES (10, 'no'); UPDATE t SET name = 'b'")
    assert [next(changes), next(changes)] == [("-", 1, "a"), ("+", 1, "b")]
    reader.cancel_safe()
    with pytest.raises(errors.QueryCanceled):
        next(changes)
    reader.rollback()
    reader.cancel_safe()
    assert ids(reader) == [1, 10]


def test_a_long_query_is_cancelled_or_timed_out(server):
    client, done = server.pg(), threading.Event()
    endless = "SELECT count(*) FROM generate_series(1, 1000000000000) WHERE value % 7 = 0"
    canceller = threading.Thread(target=wait_until, args=[lambda: client.cancel_safe() or done.is_set()])
    canceller.start()
    with pytest.raises(errors.QueryCanceled, match="cancelled"):
        client.execute(endless)
    done.set()
    canceller.join()
    client.execute("SET statement_timeout = '100ms'")
    with pytest.raises(errors.QueryCanceled, match="statement_timeout"):
        client.execute(endless)


@pytest.mark.parametrize("binary", [False, True])
def test_named_cursors(server, binary):
    client = server.pg(autocommit=False)
    with client.cursor("Numbers", binary=binary) as cursor:
        cursor.execute("SELECT value FROM generate_series(1, 20000) WHERE value > %s", [5])
        assert cursor.fetchmany(2) == [(6,), (7,)]
        assert ids(client) == []
        assert cursor.fetchall() == [(n,) for n in range(8, 20001)]
