"""A `tailrace serve` process on free loopback ports, and real clients for it."""

import os
import re
import ssl
import subprocess
from pathlib import Path

import httpx
import psycopg
from harness import PATIENCE, Process


def tokens(**holders):
    """Config for tokens given as `name=(role, tenant)`. Each token is `token_of(name)`."""
    return "".join(
        f'\n[[tokens]]\nname = "{name}"\ntoken = "{token_of(name)}"\nrole = "{role}"\ntenant = "{tenant}"\n'
        for name, (role, tenant) in holders.items()
    )


def token_of(name):
    return f"only-for-tests-{name}-token"


class Server:
    """Runs in `folder` for the length of a `with`. `config` is TOML, `sql` the operator's script, and `db` keeps the
    database in `folder / "db"`. With `certificates` it serves TLS, and its clients verify that."""

    def __init__(self, folder, config="", sql="", db=False, flags=(), env=None, certificates=None):
        self.folder, self.config, self.sql, self.certificates = Path(folder), config, sql, certificates
        self.flags = [*(["--db", "db"] if db else []), *flags]
        self.env = env or {}
        self.process = self.url = self.http_port = self.pg_port = None
        self._runs, self._clients = [], []

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        for process in self._runs:
            process.kill()
        for client in self._clients:
            client.close()
        print(self.log()[-4000:])
        assert "panicked at" not in self.log()

    def start(self):
        """Starts it, or starts it again, and waits until it listens. The ports change, so ask for new clients."""
        config = self.config
        if self.certificates:
            config += f'\n[tls]\ncertificate = "{self.certificates.certificate}"\nkey = "{self.certificates.key}"\n'
        (self.folder / "tailrace.toml").write_text(config)
        command = [Path(os.environ["TAILRACE"]).resolve(), "serve", "--config", "tailrace.toml", *self.flags]
        command += ["--http", "127.0.0.1:0", "--pg", "127.0.0.1:0", *(["-c", self.sql] if self.sql else [])]
        env = {**os.environ, "NO_COLOR": "1", **self.env}
        logs = self.folder / f"_server-{len(self._runs)}"
        self.process = Process(command, logs, cwd=self.folder, env=env, stdin=subprocess.DEVNULL)
        self._runs.append(self.process)
        pattern = r"listening on (https?://\S+:(\d+))\n.*listening on postgres://\S+:(\d+)\n"
        found = self.process.wait_until(lambda: re.search(pattern, self.process.stderr, re.DOTALL), "it listened")
        self.url, self.http_port, self.pg_port = found[1], int(found[2]), int(found[3])
        return self

    def stop(self):
        """Sends SIGTERM, and checks that it ends well."""
        assert self.process.stop() == 0, self.process.stderr

    def kill(self):
        self.process.kill()

    def log(self):
        """The standard error of all its runs."""
        return "".join(process.stderr for process in self._runs)

    def http(self, token=None, **options):
        """A client whose paths are relative to the server's root."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        verify = ssl.create_default_context(cafile=self.certificates.authority) if self.certificates else False
        defaults = {"base_url": self.url, "headers": headers, "verify": verify, "timeout": PATIENCE, "trust_env": False}
        self._clients.append(httpx.Client(**{**defaults, **options}))
        return self._clients[-1]

    def pg(self, token=None, **options):
        """A psycopg connection, with `autocommit` unless told otherwise."""
        defaults = {"host": "127.0.0.1", "port": self.pg_port, "user": "tester", "dbname": "tailrace"}
        defaults |= {"password": token, "autocommit": True, "sslmode": "disable", "gssencmode": "disable"}
        if self.certificates:
            defaults |= {"sslmode": "verify-full", "sslrootcert": self.certificates.authority}
        self._clients.append(psycopg.connect(**{**defaults, **options}))
        return self._clients[-1]
