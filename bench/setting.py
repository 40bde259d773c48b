"""What every benchmark starts from: the lab, a daemon, and a checkout as actions/checkout leaves one."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lab.daemon import Daemon
from lab.internet import Internet
from lab.places import SANDBOXD, scratch

KEY = "sk-ant-made-up-for-the-benchmark"
SERVICES = ("--llm", "anthropic", "--allow-domains", "bench.test")


class Setting(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.directory = scratch()
        self.internet = Internet(self.directory / "internet")
        self.daemon = Daemon(self.directory / "daemon", self.internet.trust_variables())
        self.callback(self.daemon.stop)
        self.environment = os.environ | {"ANTHROPIC_API_KEY": KEY, "SANDBOXD_SOCKET": str(self.daemon.socket)}
        self.workspace = self.checkout("work", directories=10)

    def checkout(self, name: str, directories: int, files_each: int = 100) -> Path:
        (top := self.directory / name).mkdir()
        for number in range(directories):
            (directory := top / f"package{number // 25}" / f"module{number}").mkdir(parents=True)
            for file in range(files_each):
                (directory / f"{file}.txt").write_text(f"{number} {file}\n")
        self.call("git", "init", "-q", cwd=top)
        self.call("git", "config", "http.https://github.com/.extraheader", "AUTHORIZATION: basic made-up", cwd=top)
        return top

    def call(self, *command: str | Path, **options: Any) -> str:
        given = {"env": self.environment, "cwd": options.get("cwd") or self.workspace} | options
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, **given)
        if done.returncode:
            raise SystemExit(f"{command[0]} failed with status {done.returncode}: {done.stdout}{done.stderr}")
        return done.stdout

    def in_jail(self, *command: str | Path, flags: Iterable[str] = (), **options: Any) -> str:
        return self.call(SANDBOXD, "run", *SERVICES, *flags, "--", *command, **options)

    @contextmanager
    def serving(self, *command: str | Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen(command, env=self.environment, cwd=self.workspace, **quiet | options) as server:
            try:
                yield server
            finally:
                server.terminate()
