"""What an idle run costs."""

import glob
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

import psutil

from bench.figures import Row
from bench.setting import SERVICES, Setting
from lab.places import SANDBOXD


def _megabytes(processes: list[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def measure(setting: Setting) -> Iterator[Row]:
    daemon = setting.daemon

    def everything() -> float:
        return _megabytes([psutil.Process(daemon.process.pid), *daemon.settled_processes()])

    def idle_run() -> None:
        command = [SANDBOXD, "run", *SERVICES, "--", "sh", "-c", "echo; exec sleep 600"]
        runs.enter_context(setting.serving(*command, stdout=subprocess.PIPE)).stdout.readline()

    def is_in_use(process: psutil.Process) -> bool:
        """A spare jail has no command, and a spare service no socket that listens in a jail."""
        if process.name() in ("sandboxd-jail", "sleep"):
            return process.name() == "sleep" or bool(process.children())
        if process.name() == "sandboxd-audit":
            return not os.path.samefile(f"/proc/{process.pid}/root", "/")
        held = {os.readlink(fd) for fd in glob.glob(f"/proc/{process.pid}/fd/*")}
        return bool(held & listeners)

    def sockets_in_jail() -> set[str]:
        [command] = [process for process in daemon.settled_processes() if process.name() == "sleep"]
        with open(f"/proc/{command.pid}/net/tcp") as table:
            return {f"socket:[{line.split()[9]}]" for line in table}

    at_rest = everything()
    with ExitStack() as runs:
        idle_run()
        listeners = sockets_in_jail()
        own = [process for process in daemon.settled_processes() if is_in_use(process)]
        if sorted(process.name() for process in own) != [
            "sandboxd-audit",
            "sandboxd-fw",
            "sandboxd-jail",
            "sandboxd-llm",
            "sleep",
        ]:
            raise SystemExit(f"cannot tell the run's processes from spares: {own}")
        yield Row(
            "memory of one idle run: firewall, proxy, auditor, init, command", "MB PSS", _megabytes(own), at_most=40
        )
        for _ in range(19):
            idle_run()
        yield Row("memory added by each of 20 idle runs", "MB PSS", (everything() - at_rest) / 20)
    yield Row("memory of the daemon at rest, with parents and spares", "MB PSS", at_rest)
