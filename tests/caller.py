"""Someone with a home and a workspace, who types commands."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from lab.places import SANDBOXD

ALICE, BOB = 41001, 41002
KEY = "sk-ant-api03-canary0made0up0for0tests0Zq7Xw2Lp9"
# The heavy tests do not skip, so `make test-all` fails on such a Python.
NEEDS_MITMPROXY = pytest.mark.skipif(sys.version_info < (3, 12), reason="mitmproxy needs Python 3.12")


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return value


class Caller:
    def __init__(self, uid, top, environment):
        self.uid, self.top, self.groups = uid, top, []
        self.home, self.workspace = top / "home", top / "work"
        for directory in (top, self.home, self.workspace):
            directory.mkdir(exist_ok=True)
            directory.chmod(0o755)
            os.chown(directory, uid, uid)
        self.environment = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "HOME": str(self.home), **environment}

    def as_self(self, *command):
        """The checkout may lie in root's home, so a client may read any file. The daemon sees only its uid."""
        groups = f"--groups={','.join(map(str, self.groups))}" if self.groups else "--clear-groups"
        ids = [f"--reuid={self.uid}", f"--regid={self.uid}", groups]
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        return [*(["setpriv", *ids, *reading] if self.uid else []), *map(os.fspath, command)]

    def _options(self, options):
        given = {"cwd": self.workspace, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        stdin = {} if "input" in given else {"stdin": subprocess.DEVNULL}
        return stdin | given | {"env": self.environment | given.get("env", {})}

    def sandboxd(self, *arguments, **options):
        return subprocess.run(self.as_self(SANDBOXD, *arguments), timeout=90, check=False, **self._options(options))

    def run(self, script, *flags, **options):
        return self.sandboxd("run", *flags, "--", "sh", "-c", script, **options)

    def output(self, script, *flags, **options):
        done = self.run(script, *flags, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, code, *flags, **options):
        return self.output("python3 -", *flags, input=code, **options)

    def popen(self, *arguments, **options):
        return subprocess.Popen(self.as_self(SANDBOXD, *arguments), **self._options(options))

    @contextmanager
    def running(self, script, *flags, **options):
        """A client whose script has printed its first line."""
        with self.popen("run", *flags, "--", "sh", "-c", script, **{"stdin": subprocess.PIPE} | options) as client:
            try:
                assert client.stdout.readline(), client.stderr.read()
                yield client
            finally:
                client.kill()

    def on_host(self, script):
        done = subprocess.run(self.as_self("sh", "-ec", script), check=False, **self._options({}))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def make_repository(self):
        self.on_host(
            "git config --global user.name Test; git config --global user.email test@example.test;"
            "git init -qb main; echo one > tracked; git add .; git commit -qm first"
        )

    def last_run(self):
        return json.loads(self.sandboxd("ps", "--all", "--json", "--limit=1").stdout)[0]

    def events(self, kind=None):
        lines = self.sandboxd("logs", "--json", self.last_run()["id"]).stdout.splitlines()
        return [event for event in map(json.loads, lines) if kind in (None, event["type"])]
