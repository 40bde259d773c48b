"""A real daemon on a scratch socket and state directory."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from lab.places import SANDBOXD


def is_named(process: psutil.Process, name: str) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.name() == name)
    return False


class Daemon:
    def __init__(
        self,
        directory: Path,
        environment: dict[str, str] | None = None,
        wrapper: Sequence[str] = (),
        flags: Sequence[str] = (),
    ) -> None:
        directory.mkdir(exist_ok=True)
        self.socket, self.state = directory / "api.sock", directory / "state"
        command = [*wrapper, SANDBOXD, "serve", "--socket", self.socket, "--state-dir", self.state, *flags]
        self.process = subprocess.Popen(
            command, env=os.environ | (environment or {}), stderr=subprocess.PIPE, text=True
        )
        greeting = self.process.stderr.readline()
        if "listening" not in greeting:
            raise RuntimeError(greeting + self.process.stderr.read())
        self.socket.chmod(0o666)  # in place of the group, which the lab does not add to this machine

    def processes(self) -> list[psutil.Process]:
        """Everything below the daemon."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def named(self, name: str) -> list[psutil.Process]:
        return [each for each in self.processes() if is_named(each, name)]

    def settled_processes(self) -> list[psutil.Process]:
        """Once earlier runs are torn down and the spares are made."""
        before = None
        while (now := self.processes()) != before:
            before = now
            time.sleep(0.3)
        return now

    def stop(self) -> str:
        """Returns whatever else it printed."""
        self.process.terminate()
        return self.process.communicate(timeout=30)[1]
