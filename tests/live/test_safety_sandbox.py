"""SQL from the network reaches only the paths, hosts and secrets that the config gives its tenant."""

import socket

import pytest
from callers import PROTOCOLS, Caller
from harness import wait_for
from serving import Server, tokens

SECRET = "kept-from-tenants"
ALLOWED = """
[tenants.shop]
read_paths = ["in"]
write_paths = ["out"]
secrets = { FOLDER = "${SHOP_FOLDER}" }
"""
TOKENS = tokens(ann=("admin", "shop"), bob=("admin", "other"), operator=("admin", "default"))
ENV = {"SHOP_FOLDER": "in", "HIDDEN": SECRET}


def lay_out(folder):
    for name, text in {"in/a.csv": "open", "in-too/a.csv": SECRET, "private/a.csv": SECRET}.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(f"word,n\n{text},1\n")
    (folder / "out").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = lay_out(tmp_path_factory.mktemp("sandbox"))
    (folder / "in/links").mkdir()
    (folder / "in/links/file.csv").symlink_to(folder / "private/a.csv")
    (folder / "in/near.csv").symlink_to(folder / "in/a.csv")
    (folder / "in/folder").symlink_to(folder / "private")
    (folder / "out/folder").symlink_to(folder / "private")
    (folder / "out/dangling.csv").symlink_to(folder / "private/new.csv")
    script = "CREATE VIEW offered AS SELECT n FROM 'private/a.csv'"
    with Server(folder, ALLOWED + TOKENS, sql=script, env=ENV) as running:
        yield running


def refusal(caller, sql):
    message = caller.refused(sql, "forbidden")
    assert SECRET not in message
    return message


@pytest.mark.parametrize("path", ["in/a.csv", "in/a*.csv", "in/near.csv", "in/links/../a.csv", "${FOLDER}/a.csv"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_allowed_paths_are_read(server, path, protocol):
    assert Caller(server, "ann", protocol)(f"SELECT word FROM '{path}'") == [("open",)]
    refusal(Caller(server, "bob", protocol), f"SELECT word FROM '{path}'")


@pytest.mark.parametrize(
    "path",
    [
        "private/a.csv",
        "private/missing.csv",
        "in-too/a.csv",
        "in/../private/a.csv",
        "in/*/../../private/a.csv",
        "in/links/file.csv",
        "in/links/",
        "in/links/*.csv",
        "in/folder/a.csv",
        "in/f*/*.csv",
        "*/a.csv",
        "{folder}/private/a.csv",
        "file://{folder}/private/a.csv",
        "-",
    ],
)
def test_other_paths_are_not_read(server, path):
    ann, path = Caller(server, "ann"), path.format(folder=server.folder)
    refusal(ann, f"SELECT * FROM '{path}'")
    refusal(ann, f"DESCRIBE '{path}'")
    refusal(ann, f"CREATE TABLE t WITH (path = '{path}')")
    refusal(ann, f"CREATE VIEW v AS SELECT (SELECT max(word) FROM '{path}') AS word")


def test_declared_columns_do_not_get_round_the_check(server):
    ann = Caller(server, "ann")
    refusal(ann, "CREATE STREAM declared (word TEXT) WITH (path = 'private/a.csv'); SELECT * FROM declared")
    refusal(ann, "CREATE STREAM piped (word TEXT) WITH (connector = 'stdin', format = 'csv')")


def test_a_backfill_is_checked_too(server):
    create = """CREATE STREAM b (ts AS to_timestamp(n), WATERMARK FOR ts AS ts)
        WITH (path = 'in/a.csv', backfill = 'private/', cutover = '2025-01-01 00:00:00')"""
    assert "private/" in refusal(Caller(server, "ann"), create)


@pytest.mark.parametrize(
    "path", ["in/new.csv", "private/new.csv", "out/../new.csv", "out/folder/new.csv", "out/dangling.csv"]
)
def test_other_paths_are_not_written(server, path):
    ann = Caller(server, "ann")
    refusal(ann, f"COPY (SELECT 1 AS n) TO '{path}'")
    refusal(ann, f"CREATE SINK k WITH (path = '{path}', format = 'csv') AS SELECT * FROM 'in/a.csv'")
    refusal(ann, f"CREATE STREAM r WITH (path = 'in/a.csv', on_error = 'skip', rejects = '{path}')")
    assert not list(server.folder.rglob("new.csv"))


def test_allowed_paths_are_written(server):
    ann = Caller(server, "ann")
    ann("COPY (SELECT 7 AS n) TO 'out/copy.csv'")
    assert ann("SELECT n FROM 'out/copy.csv'") == [(7,)]
    ann("CREATE STREAM bad (word INT) WITH (path = 'in/a.csv', on_error = 'skip', rejects = 'out/bad.json')")
    assert ann("SELECT * FROM bad") == []
    assert "open" in (server.folder / "out/bad.json").read_text()


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM 'in/${HIDDEN}.csv'",
        "SELECT * FROM '${SHOP_FOLDER}/a.csv'",
        "COPY (SELECT NULL::TEXT AS n) TO 'out/null.csv' WITH (null = '${HIDDEN}')",
        "CREATE STREAM e (n INT) WITH (retention = '${HIDDEN}')",
        "CREATE TABLE e WITH (path = 'in/a.csv', delimiter = '${HIDDEN}')",
        "SET time_zone = '${HIDDEN}'",
    ],
)
def test_the_environment_is_not_read(server, sql):
    assert "may not read the environment" in refusal(Caller(server, "ann", "http"), sql)


def test_the_operators_view_offers_a_file_without_allowing_its_path(server):
    operator = Caller(server, "operator")
    assert operator("SELECT * FROM offered") == [(1,)]
    refusal(operator, "SELECT * FROM offered, 'private/a.csv'")


def test_the_servers_own_files_are_never_allowed(tmp_path, certificates):
    config = (
        f'audit_log = "audit.json"\n[tenants.default]\nread_paths = ["{certificates.key.parent}"]\nwrite_paths = ["."]'
    )
    with Server(lay_out(tmp_path), config, db=True, certificates=certificates) as server:
        caller = Caller(server)
        assert caller("SELECT word FROM 'in/a.csv'") == [("open",)]
        for path in ["db/manifests/*.json", "db/", "**/*.json", "tailrace.toml", "audit.json", certificates.key]:
            refusal(caller, f"CREATE TABLE t WITH (path = '{path}', format = 'csv')")
        for path in ["db/log/x.csv", "tailrace.toml", "audit.json"]:
            refusal(caller, f"COPY (SELECT 1 AS n) TO '{path}' WITH (format = 'csv')")


def test_other_hosts_and_buckets_get_no_caller(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        env = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        with Server(tmp_path, '[tenants.default]\nread_paths = ["s3://bucket/in"]', env=env) as server:
            caller = Caller(server)
            for path in ["s3://other/in/a.csv", "s3://bucket/in2/a.csv", "s3://bucket/in/../a.csv", "s3://bucket/*"]:
                refusal(caller, f"SELECT * FROM '{path}'")
            refusal(caller, "COPY (SELECT 1 AS n) TO 's3://bucket/in/a.csv'")
            options = f"connector = 'postgres', url = 'postgresql://u@{address}/d', table = 't'"
            assert address in refusal(caller, f"CREATE TABLE t WITH ({options})")
            refusal(caller, f"CREATE SINK k WITH ({options}, mode = 'append') AS SELECT 1 AS n")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_job_stays_in_its_sandbox_after_a_restart(tmp_path):
    with Server(lay_out(tmp_path), ALLOWED + TOKENS, db=True, env=ENV) as server:
        ann = Caller(server, "ann")
        ann("CREATE STREAM words WITH (path = '${FOLDER}/'); CREATE MATERIALIZED VIEW seen AS SELECT word FROM words")
        wait_for(lambda: ann("SELECT * FROM seen"), [("open",)])
        server.stop()

        server.config = TOKENS
        status, error = Caller(server.start(), "ann").job("seen")
        assert status == "failed" and "no secret FOLDER" in error
        server.stop()

        server.config = ALLOWED + TOKENS
        (tmp_path / "in/b.csv").write_text("word,n\nlater,2\n")
        ann = Caller(server.start(), "ann")
        wait_for(lambda: ann("SELECT * FROM seen ORDER BY word"), [("later",), ("open",)])

        (tmp_path / "in/c.csv").symlink_to(tmp_path / "private/a.csv")
        wait_for(lambda: ann.job("seen")[0], "failed")
        assert "/c.csv is not among the paths" in ann.job("seen")[1]
        (tmp_path / "in/c.csv").unlink()
        ann("RESUME JOB seen")
        wait_for(lambda: ann("SELECT * FROM seen ORDER BY word"), [("later",), ("open",)])


def test_without_a_config_nothing_is_allowed_even_when_run_resumes_the_job(tmp_path, tailrace):
    with Server(lay_out(tmp_path), '[tenants.default]\nread_paths = ["in"]', db=True) as server:
        Caller(server)("CREATE MATERIALIZED VIEW seen AS SELECT word FROM 'in/'")
        server.stop()
        server.config = ""
        refusal(Caller(server.start()), "SELECT * FROM 'in/a.csv'")
        server.stop()
    assert "is not among the paths" in tailrace.run("run", "--db", "db", "--until-caught-up", status=1).stderr
