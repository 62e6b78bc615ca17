"""The fixtures of the live tests: the binary, a PostgreSQL server and TLS certificates. See `harness.py`."""

import itertools
import os
from pathlib import Path

import pytest
from harness import Certificates, Postgres, Tailrace

_databases = itertools.count()


@pytest.fixture
def tailrace(tmp_path):
    """Runs the binary in $TAILRACE from the test's own folder, and ends whatever the test left running."""
    binary = os.environ.get("TAILRACE") or pytest.fail("set TAILRACE to the binary, or run .ci/live BINARY")
    runner = Tailrace(Path(binary).resolve(), tmp_path)
    yield runner
    runner.end_all()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def postgres_server(certificates):
    server = Postgres(certificates)
    yield server
    server.remove()


@pytest.fixture
def postgres(postgres_server):
    """A running server, whose `url` names an empty database of this test's own."""
    postgres_server.start()
    postgres_server.use_new_database(f"test_{next(_databases)}")
    return postgres_server
