"""What the live tests share: free ports, bounded waiting, and the processes that they start."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

# Long enough for an unoptimised binary on a busy machine. Only a failing test waits this long.
PATIENCE = float(os.environ.get("TAILRACE_TEST_PATIENCE", "90"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)
    return value


def wait_for(read, expected, timeout=PATIENCE):
    """Waits until `read()` gives `expected`; a failure shows what it gave last."""
    deadline = time.monotonic() + timeout
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """A process in the background. Its output goes to files, so it never blocks on a pipe."""

    def __init__(self, command, logs, **options):
        self._stdout, self._stderr = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.popen = subprocess.Popen(command, stdout=stdout, stderr=stderr, **options)

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def wait_until(self, condition, what="the condition"):
        """Like the function `wait_until`, but fails at once if the process ends."""

        def holds():
            running = self.running
            value = condition()
            assert value or running, f"ended with status {self.popen.returncode} before {what}:\n{self.stderr}"
            return value

        return wait_until(holds, what)

    def wait_for_log(self, text):
        self.wait_until(lambda: text in self.stderr, f"{text!r} was logged")

    def wait_for_port(self, port):
        self.wait_until(lambda: listens(port), f"port {port} was open")

    def wait(self):
        """Waits for the process to end, and returns its status."""
        return self.popen.wait(PATIENCE)

    def stop(self, how=signal.SIGTERM):
        """Sends a signal, and returns the status that the process ends with."""
        self.popen.send_signal(how)
        return self.wait()

    def kill(self):
        self.stop(signal.SIGKILL)


class Tailrace:
    """The binary. Every command runs in `folder`, and `env` adds to its environment."""

    def __init__(self, binary, folder):
        self.binary, self.folder = binary, folder
        self._started = []

    def run(self, *arguments, status=0, env=None, input=""):
        """Runs a command to its end and checks its status, unless that is None. Returns a `CompletedProcess`."""
        done = subprocess.run(
            self._command(arguments),
            input=input,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
            **self._options(env),
        )
        assert status in (None, done.returncode), f"ended with status {done.returncode}:\n{done.stderr}"
        return done

    def rows(self, sql, *flags, env=None):
        """Replays `sql`, and returns its rows as dictionaries."""
        output = self.run("replay", "-c", sql, "--format", "json", *flags, env=env).stdout
        return [json.loads(line) for line in output.split("\n") if line]

    def error(self, sql, *flags, env=None):
        """Replays `sql`, which must fail, and returns its standard error."""
        return self.run("replay", "-c", sql, *flags, status=1, env=env).stderr

    def start(self, *arguments, env=None, stdin=subprocess.DEVNULL):
        """Starts a command in the background, and returns its `Process`."""
        logs = self.folder / f"_process-{len(self._started)}"
        self._started.append(Process(self._command(arguments), logs, stdin=stdin, **self._options(env)))
        return self._started[-1]

    def end_all(self):
        """Kills what still runs. Pytest shows what is printed here if the test failed."""
        for process in self._started:
            process.kill()
            print(process.popen.args, process.stderr[-4000:], sep="\n")
        assert not any("panicked at" in process.stderr for process in self._started)

    def _command(self, arguments):
        return [str(part) for part in (self.binary, *arguments)]

    def _options(self, env):
        return {"cwd": self.folder, "env": {**os.environ, "NO_COLOR": "1", **(env or {})}}


class Certificates:
    """PEM files: `certificate` and `key` for 127.0.0.1, the `authority` that signed them, and an `other_authority`."""

    def __init__(self, folder):
        self.authority, self.other_authority = folder / "authority.pem", folder / "other.pem"
        self.certificate, self.key = folder / "server.pem", folder / "server.key"

        def make(name, extra=""):
            command = (
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30"
                f" -subj /CN={name} -keyout {name}.key -out {name}.pem {extra}"
            )
            subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)

        make("authority")
        make("other")
        leaf = "-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1"
        make("server", f"-CA authority.pem -CAkey authority.key {leaf}")


class Postgres:
    """A PostgreSQL server on 127.0.0.1 that asks for a password and offers TLS."""

    user = "tester"
    password = "only-for-tests"

    def __init__(self, certificates):
        self.port, self.database = free_port(), "postgres"
        self._process = None
        # The server refuses to run as root, and another user cannot enter pytest's folders.
        self._as_user = {"user": "nobody"} if os.geteuid() == 0 else {}
        self.folder = Path(tempfile.mkdtemp(prefix="tailrace-postgres-"))
        (self.folder / "password").write_text(self.password)
        for file in (certificates.certificate, certificates.key):
            shutil.copy(file, self.folder)
        if self._as_user:
            for path in (self.folder, *self.folder.iterdir()):
                shutil.chown(path, **self._as_user)
        options = f"-D data -U {self.user} --pwfile=password --auth=scram-sha-256 -E UTF8 --no-locale --no-sync"
        command = [postgres_program("initdb"), *options.split()]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._as_user)

    @property
    def url(self):
        return f"postgresql://{self.user}:{self.password}@127.0.0.1:{self.port}/{self.database}"

    def start(self):
        """Starts the server unless it runs, and waits until it answers."""
        if self._process and self._process.running:
            return
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": self.folder,
            "fsync": "off",
            "timezone": "UTC",
            "ssl": "on",
            "ssl_cert_file": self.folder / "server.pem",
            "ssl_key_file": self.folder / "server.key",
        }
        command = [postgres_program("postgres"), "-D", "data", *(f"--{key}={value}" for key, value in settings.items())]
        self._process = Process(command, self.folder / "log", cwd=self.folder, **self._as_user)
        self._process.wait_until(self._answers, "PostgreSQL answered")

    def stop(self):
        """Stops the server as a crash would: connections break, and it recovers when it next starts."""
        if self._process:
            self._process.stop(signal.SIGQUIT)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)

    def use_new_database(self, name):
        self.sql(f"CREATE DATABASE {name}")
        earlier, self.database = self.database, name
        if earlier != "postgres":
            self.sql(f"DROP DATABASE {earlier} WITH (FORCE)")

    def connect(self, autocommit=True):
        return psycopg.connect(self.url, autocommit=autocommit)

    def sql(self, statement, parameters=None):
        """Runs a statement on a connection of its own, and returns its rows as tuples."""
        with self.connect() as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []

    def rows(self, query, parameters=None):
        """Like `sql`, but a table that does not exist yet has no rows."""
        try:
            return self.sql(query, parameters)
        except psycopg.errors.UndefinedTable:
            return []

    def _answers(self):
        try:
            return self.sql("SELECT 1")
        except psycopg.OperationalError:
            return False


def postgres_program(name):
    """The path of `initdb`, `postgres` or `psql`. Debian keeps the first two off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    found = shutil.which(name) or (debian and debian[-1])
    assert found, f"PostgreSQL's {name} is not installed: .ci/live installs it"
    return str(found)
