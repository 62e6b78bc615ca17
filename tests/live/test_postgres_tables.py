"""PostgreSQL tables: read whole, and looked up by key."""

import json

import psycopg
import pytest
from harness import free_port, wait_for
from serving import Server

CLICKS = "CREATE STREAM clicks (n INT, id BIGINT);"
VIEW = "CREATE MATERIALIZED VIEW named AS SELECT n, name FROM clicks LEFT JOIN users USING (id);"


def table(postgres, name="users", columns="", options="", url=None):
    options = f"connector = 'postgres', url = '{url or postgres.url}', table = '{name}'{options and ', '}{options}"
    return f"CREATE TABLE {name} {columns} WITH ({options});"


def reach(postgres):
    return f'[tenants.default]\nhosts = ["127.0.0.1:{postgres.port}"]'


@pytest.fixture
def users(postgres):
    postgres.sql("CREATE TABLE users (id int PRIMARY KEY, name text); INSERT INTO users VALUES (1, 'ann'), (2, 'bob')")


TYPES = [
    ("boolean", "true", True),
    ("smallint", "-3", -3),
    ("bigint", "9007199254740993", 9007199254740993),
    ("real", "1.5", 1.5),
    ("numeric(12, 4)", "-10000.0005", -10000.0005),
    ("numeric", "0.00000025", 2.5e-7),
    ("varchar(9)", "é", "é"),
    ("char(5)", "ab", "ab"),
    ("uuid", "00000000-0000-0000-0000-00000000000a", "00000000-0000-0000-0000-00000000000a"),
    ("jsonb", '{"a": 1}', '{"a": 1}'),
    ("inet", "127.0.0.1/8", "127.0.0.1/8"),
    ("date", "1899-12-31", "1899-12-31"),
    ("time", "01:02:03.5", "01:02:03.500"),
    ("timestamp", "9999-01-01 01:02:03", "9999-01-01T01:02:03"),
    ("timestamptz", "2024-01-01 01:00+01", "2024-01-01T00:00:00Z"),
    ("int[]", "{1,NULL}", [1, None]),
    ("text[]", "{}", []),
    ("numeric(4, 1)[]", "{1.5}", [1.5]),
]


def test_types_are_inferred(tailrace, postgres):
    postgres.sql(f"CREATE TABLE t ({', '.join(f'c{n} {name}' for n, (name, _, _) in enumerate(TYPES))})")
    postgres.sql(f"INSERT INTO t VALUES ({', '.join(['%s'] * len(TYPES))})", [text for _, text, _ in TYPES])
    postgres.sql("INSERT INTO t DEFAULT VALUES")
    rows = tailrace.rows(table(postgres, "t") + "SELECT * FROM t")
    assert [list(row.values()) for row in rows] == [[value for _, _, value in TYPES], [None] * len(TYPES)]


def test_a_copy_through_the_engine_is_exact(tailrace, postgres):
    postgres.sql("""CREATE TABLE t AS SELECT n, (n * 1234.56789 * 10::numeric ^ (n % 20 - 10))::numeric(38, 12) AS d,
        (n::numeric ^ 9)::numeric(60, 2) AS wide, n / 7::float8 AS f, int4send(n) AS b,
        make_interval(months => n % 30, days => -n, secs => n / 8.0) AS i, date '0001-01-01' + n * 50 AS day
        FROM generate_series(-10000, 10000) AS n""")
    sink = f"CREATE SINK s WITH (connector = 'postgres', url = '{postgres.url}', table = 'out') AS SELECT * FROM t"
    tailrace.rows(table(postgres, "t") + sink)
    assert postgres.sql("SELECT count(*) FROM out") == [(20001,)]
    assert postgres.sql("SELECT t::text FROM t EXCEPT SELECT out::text FROM out LIMIT 3") == []


def test_declared_columns_are_converted_exactly_or_refused(tailrace, postgres):
    postgres.sql("""CREATE TABLE t AS SELECT 5.00 AS "Whole", 5.7 AS part, 'infinity'::date AS day, 1 AS unused""")
    declared = table(postgres, "t", "(whole BIGINT, day TEXT)")
    assert tailrace.rows(declared + "SELECT * FROM t") == [{"whole": 5, "day": "infinity"}]
    assert tailrace.rows(declared + "SELECT count(*) AS n FROM t") == [{"n": 1}]
    for columns, words in [
        ("(part BIGINT)", "cannot hold 5.7"),
        ("", "declare it as TEXT"),
        ("(x INT)", "no column x"),
    ]:
        assert words in tailrace.error(table(postgres, "t", columns) + "SELECT * FROM t")
    assert 'relation "missing" does not exist' in tailrace.error(table(postgres, "missing"))
    assert "use CREATE TABLE" in tailrace.error(table(postgres, "t").replace("TABLE", "STREAM"))


JOINS = [
    "SELECT n, name FROM s JOIN t ON s.id = t.id",
    "SELECT n, name FROM s LEFT JOIN t ON s.id = t.id AND t.name > 'b' AND n > 2",
    "SELECT n, name FROM t RIGHT JOIN s ON s.id = t.id AND s.word = t.name",
    "SELECT n, x AS name FROM s JOIN (SELECT id AS k, upper(name) AS x FROM t WHERE name <> 'a') ON s.id = k",
    "SELECT n, name FROM s JOIN t ON s.word = t.name",
    "SELECT n, name FROM s JOIN t ON s.word = t.tag",
    "SELECT n, name FROM s JOIN t ON s.word = t.code",
    "SELECT n, name FROM s JOIN t ON s.id = t.amount",
    "SELECT n, name FROM s JOIN t ON s.id / 2.0 = t.id",
    "SELECT n, name FROM s JOIN t ON s.id = t.id + 1",
    "SELECT n, name FROM s JOIN t ON s.id < t.id",
    "SELECT n, name FROM s JOIN t ON s.id IS NOT DISTINCT FROM t.id",
    "SELECT n, word AS name FROM s WHERE id IN (SELECT id FROM t)",
    "SELECT n, word AS name FROM s WHERE NOT EXISTS (SELECT 1 FROM t WHERE t.id = s.id)",
    "SELECT n, word AS name FROM s WHERE id NOT IN (SELECT id FROM t WHERE id < 3)",
    "SELECT n, word AS name FROM s WHERE id NOT IN (SELECT id FROM t)",
]


@pytest.mark.parametrize("options", ["", "cache_ttl = '0s'", "cache_size = '1KB'"])
def test_lookups_give_what_a_join_with_the_whole_table_gives(tailrace, postgres, options):
    tag = "00000000-0000-0000-0000-00000000000a"
    postgres.sql(f"""CREATE TABLE t (id int, name text, tag uuid, code char(3), amount numeric(6, 2));
        INSERT INTO t VALUES (1, 'a', '{tag}', 'a', 1), (2, 'b', NULL, NULL, 2.5), (2, 'c', NULL, 'c', 2),
            (2, 'c', NULL, 'c', 2), (NULL, '''); --', NULL, NULL, NULL), (7, NULL, NULL, NULL, 7)""")
    words = ["a", "a ", "c", tag, tag.upper(), None, "'); --", "nul\0", "A"]
    ids = [1, 2, 3, None, 2, 2**40, 7, 1, 4, 14]
    rows = [{"n": n, "id": ids[n % len(ids)], "word": words[n % len(words)]} for n in range(45)]
    (tailrace.folder / "s.json").write_text("\n".join(map(json.dumps, rows)))
    stream = "CREATE STREAM s WITH (path = 's.json');"
    queries = ";".join(f"SELECT {n} AS query, * FROM ({join}) ORDER BY n, name" for n, join in enumerate(JOINS))
    copy = table(postgres, "t").replace("TABLE t", "TABLE outside") + "CREATE TABLE t AS SELECT * FROM outside;"
    expected = tailrace.rows(stream + copy + queries)
    assert {row["query"] for row in expected} == set(range(len(JOINS) - 1))
    assert tailrace.rows(stream + table(postgres, "t", options=options) + queries, "--step-rows", "7") == expected


def test_a_lookup_without_a_key_must_fit_in_the_cache(tailrace, postgres, users):
    declared = CLICKS + table(postgres, options="cache_size = '8B'") + "INSERT INTO clicks VALUES (1, 1);"
    assert tailrace.rows(declared + "SELECT name FROM clicks JOIN users USING (id)") == [{"name": "ann"}]
    assert "more than its cache_size" in tailrace.error(declared + "SELECT name FROM clicks JOIN users ON n < users.id")


def test_explain_says_what_is_fetched(tailrace, postgres, users):
    declared = CLICKS + table(postgres, options="cache_ttl = '5m'")
    plan = tailrace.run("-c", declared + "EXPLAIN SELECT * FROM clicks JOIN users USING (id) EMIT FINAL").stdout
    assert "fetches users by id, cached for 5 minutes" in plan
    assert "Depends on timing: what the outside table users holds" in plan


def test_keys_are_fetched_in_batches_through_an_index(tailrace, postgres):
    postgres.sql("CREATE TABLE big AS SELECT n AS id FROM generate_series(1, 300000) AS n")
    postgres.sql("CREATE INDEX ON big (id); ANALYZE big; CREATE VIEW users AS SELECT id, now() AS query FROM big")
    (tailrace.folder / "s.csv").write_text("id\n" + "".join(f"{n % 200 + 1}\n" for n in range(20000)))
    query = "SELECT count(*) AS n, count(DISTINCT query) AS queries FROM 's.csv' JOIN users USING (id)"
    assert tailrace.rows(table(postgres) + query, "--step-rows", "1000") == [{"n": 20000, "queries": 1}]
    wait_for(lambda: postgres.sql("SELECT idx_tup_fetch FROM pg_stat_user_tables"), [(200,)])


@pytest.mark.parametrize(("ttl", "later"), [("1 hour", ["ann", None]), ("0s", ["anne", "cy"])])
def test_rows_and_their_absence_are_cached_for_the_stated_time(tmp_path, postgres, users, ttl, later):
    with Server(tmp_path, reach(postgres)) as server:
        client = server.pg()
        client.execute(CLICKS + table(postgres, options=f"cache_ttl = '{ttl}'") + VIEW)

        def names():
            return [name for (name,) in client.execute("SELECT name FROM named ORDER BY n")]

        client.execute("INSERT INTO clicks VALUES (1, 1), (2, 3)")
        wait_for(names, ["ann", None])
        postgres.sql("UPDATE users SET name = 'anne' WHERE id = 1; INSERT INTO users VALUES (3, 'cy')")
        client.execute("INSERT INTO clicks VALUES (3, 1), (4, 3)")
        wait_for(names, ["ann", None, *later])


def test_an_outage_holds_rows_and_time_back_also_across_a_kill(tmp_path, postgres, users):
    jobs = f"""{table(postgres, options="cache_ttl = '0s'")}
        CREATE STREAM clicks (id BIGINT, ts TIMESTAMP, WATERMARK FOR ts AS ts);
        CREATE STREAM hourly AS SELECT name, count(*) AS n FROM clicks JOIN users USING (id)
            WINDOW TUMBLING (SIZE 1 HOUR) GROUP BY name;
        CREATE MATERIALIZED VIEW other AS SELECT count(*) FROM clicks;"""
    insert = "INSERT INTO clicks VALUES (%s, %s)"
    with Server(tmp_path, reach(postgres), db=True) as server:
        client = server.pg()
        client.execute(jobs)
        client.execute(insert, [1, "2024-01-01 00:00"])
        postgres.stop()
        client.execute("CREATE MATERIALIZED VIEW whole AS SELECT * FROM users")
        # The third of these is late.
        client.cursor().executemany(insert, [(1, "2024-01-01 00:10"), (2, "2024-01-01 01:00"), (1, "2024-01-01 00:20")])
        client.execute(insert, [2, "2024-01-01 05:00"])
        assert client.execute("SELECT * FROM other").fetchall() == [(5,)]
        assert client.execute("SELECT * FROM hourly").fetchall() == []
        client.execute("SET statement_timeout = 200")
        with pytest.raises(psycopg.errors.QueryCanceled):
            client.execute("SELECT * FROM clicks JOIN users ON true, users AS again")
        client.execute("RESET ALL; SNAPSHOT")
        server.kill()

        client = server.start().pg()
        postgres.start()
        wait_for(lambda: client.execute("SELECT * FROM hourly ORDER BY 1").fetchall(), [("ann", 2), ("bob", 1)])
        wait_for(lambda: client.execute("SELECT count(*) FROM whole").fetchall(), [(2,)])
        server.stop()
        assert server.start().pg().execute("SELECT count(*) FROM hourly").fetchall() == [(2,)]


@pytest.mark.parametrize("db", [False, True])
def test_rows_that_wait_outlast_a_pause_and_a_new_definition(tmp_path, postgres, users, db):
    sink = f"""CREATE OR REPLACE SINK s WITH (connector = 'postgres', url = '{postgres.url}', table = 'out' {{}})
        AS SELECT n, name FROM clicks JOIN users USING (id)"""
    asking = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    answered = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle' AND query LIKE '%unnest%'"
    with Server(tmp_path, reach(postgres), db=db) as server, postgres.connect(autocommit=False) as holder:
        client = server.pg()
        client.execute(CLICKS + table(postgres) + sink.format(""))
        holder.execute("LOCK users")
        client.execute("INSERT INTO clicks VALUES (1, 1), (2, 2); PAUSE JOB s")
        wait_for(lambda: postgres.sql(asking), [(1,)])
        holder.commit()
        wait_for(lambda: postgres.sql(answered), [(1,)])
        client.execute("SNAPSHOT;" + sink.format(", outage_timeout = '1h'"))
        assert postgres.rows("TABLE out") == []
        client.execute("RESUME JOB s; INSERT INTO clicks VALUES (3, 1)")
        wait_for(
            lambda: client.execute("SNAPSHOT") and postgres.rows("TABLE out"), [(1, "ann"), (2, "bob"), (3, "ann")]
        )


@pytest.mark.parametrize("changes", [False, True])
def test_a_read_that_is_cut_off_goes_on_unless_the_table_has_changed(tailrace, postgres, changes):
    postgres.sql(f"""CREATE VIEW t AS SELECT n + {int(changes)} * pg_backend_pid() AS n
        FROM generate_series(1, 30000) AS n WHERE CASE WHEN n <> 20000 THEN true
            WHEN pg_try_advisory_lock(1) THEN true ELSE pg_sleep(600) IS NULL END""")
    sleeper = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    with postgres.connect() as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        process = tailrace.start("--format", "csv", "-c", table(postgres, "t") + "SELECT count(*), sum(n) FROM t")
        [(pid,)] = process.wait_until(lambda: postgres.sql(sleeper), "the read stalled")
        holder.execute("SELECT pg_advisory_unlock(1), pg_terminate_backend(%s)", [pid])
    assert process.wait() == int(changes)
    assert "has changed since" in process.stderr if changes else "30000,450015000" in process.stdout


def test_sql_from_the_network_reaches_only_the_allowed_host(tmp_path, postgres, users):
    other = free_port()
    refused = [
        f"postgresql://127.0.0.1:{other}",
        f"postgresql://127.0.0.1:{postgres.port},127.0.0.1:{other}",
        f"{postgres.url}?hostaddr=127.0.0.1,127.0.0.1&port={other}",
        f"host={postgres.folder} port={postgres.port}",
        f"{postgres.url}?sslrootcert={tmp_path}/tailrace.toml",
        "${URL}",
    ]
    with Server(tmp_path, reach(postgres), env={"URL": postgres.url}) as server:
        client = server.pg()
        for url in refused:
            sink = f"CREATE SINK s WITH (connector = 'postgres', url = '{url}', table = 't') AS SELECT 1 AS n"
            for statement in (table(postgres, columns="(id INT)", url=url), sink):
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    client.execute(statement)
        client.execute(table(postgres))
        assert client.execute("SELECT count(*) FROM users").fetchall() == [(2,)]
        assert postgres.password not in server.log()
