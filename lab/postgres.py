"""A PostgreSQL of the lab's own, on the lab's loopback."""

import glob
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress

import psutil
import psycopg

PASSWORD = "made-up-store-password"
_PORTS = itertools.count(15432)  # below those that the kernel gives out, so that it is still free after a stop


class Postgres:
    def __init__(self) -> None:
        found = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [*filter(None, [shutil.which("initdb")])]
        if not found:
            raise RuntimeError("PostgreSQL is not installed: apt-get install postgresql")
        self._programs, nobody = os.path.dirname(max(found)), pwd.getpwnam("nobody")
        self._directory, self._databases = tempfile.mkdtemp(dir="/run"), 0  # the lab's /run is in memory
        os.chown(self._directory, nobody.pw_uid, nobody.pw_gid)
        self._as_nobody = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": self._directory}
        self.port = next(_PORTS)
        with open(f"{self._directory}/password", "w") as file:
            file.write(PASSWORD)
        options = ["--username=sandboxd", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        command = [f"{self._programs}/initdb", *options, "--locale=C", "data"]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True, **self._as_nobody)
        self._process: subprocess.Popen | None = None
        self.start()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://sandboxd:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        """Its URL."""
        self._databases += 1
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE fleet{self._databases}")
        return self.url(f"fleet{self._databases}")

    def start(self) -> None:
        if self._process:
            return None
        command = [f"{self._programs}/postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as_nobody)
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return psycopg.connect(self.url()).close()
            time.sleep(0.02)
        raise RuntimeError("PostgreSQL did not start")

    def stop(self, crash: bool = False) -> None:
        """After a crash it starts by replaying its log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait()
            self._process = None

    def processes(self) -> list[psutil.Process]:
        return [server := psutil.Process(self._process.pid), *server.children()]

    def close(self) -> None:
        self.stop(crash=True)
        shutil.rmtree(self._directory)
