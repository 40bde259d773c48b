"""Everyday work on the bare host, in a jail, and in a jail with --live."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from bench import projects
from bench.figures import Row, in_turns, milliseconds
from bench.setting import Setting

REGISTRY = "npm.bench.test"
MODES = {"staged": [], "`--live`": ["--live"]}


class Contest:
    """One command in one checkout. Each turn starts with none of the `leftovers` of the last."""

    def __init__(self, setting: Setting, top: Path, command: str, leftovers: list[Path], **variables: str) -> None:
        self._setting, self._command, self._leftovers = setting, command.split(), leftovers
        self._options = {"cwd": top, "env": setting.environment | variables}

    def times(self, rounds: int, shown: Iterable[str] = ()) -> dict[str, float]:
        work = {"host": partial(self._setting.call, *self._command)}
        for mode, own_flags in MODES.items():
            flags = [*own_flags, *(f"--mount={path}" for path in shown)]
            work[f"{mode} start-up"] = partial(self._setting.in_jail, "true", flags=flags)
            work[mode] = partial(self._setting.in_jail, *self._command, flags=flags)
        return in_turns({name: partial(self._turn, each) for name, each in work.items()}, rounds)

    def _turn(self, work: Callable[..., object]) -> float:
        for path in self._leftovers:
            # Not deleted: ext4 can be slow to make files just after many were, which would hide the jail's cost.
            with suppress(FileNotFoundError):
                path.rename(tempfile.mkdtemp())
        _wait_for_quiet(self._setting)
        return milliseconds(partial(work, **self._options))()


def _wait_for_quiet(setting: Setting) -> None:
    """No turn pays for removing the last jail's files, or for writing the last turn's to disk."""
    with suppress(psutil.NoSuchProcess):
        while any(process.name() == "rm" for process in setting.daemon.processes()):
            time.sleep(0.05)
    os.sync()


def _rows(work: str, ms: dict[str, float], targets: tuple[float | None, ...], start_up_aside: bool) -> Iterator[Row]:
    for mode, target in zip(MODES, targets, strict=True):
        ours, aside = (ms[mode] - ms[f"{mode} start-up"], ", start-up aside") if start_up_aside else (ms[mode], "")
        yield Row(f"{work}, {mode}{aside}", "ms", ours, "the host", ms["host"], at_most=target)


def c_build(setting: Setting) -> Iterator[Row]:
    projects.c_program(top := setting.checkout("c", directories=0))
    ms = Contest(setting, top, f"make -j{os.cpu_count()} CC=gcc", [top / "build"]).times(rounds=5)
    yield from _rows(f"`make` of {projects.C_FILES} C files", ms, (1.1, 1.1), start_up_aside=True)


def pytest_run(setting: Setting) -> Iterator[Row]:
    projects.python_package(top := setting.checkout("python", directories=0))
    caches = [top / ".pytest_cache", top / "package/__pycache__", top / "tests/__pycache__"]
    caches.append(Path(tempfile.gettempdir(), "pytest-of-root"))
    activated = {"VIRTUAL_ENV": sys.prefix, "PATH": f"{sys.prefix}/bin:{setting.environment['PATH']}"}
    ms = Contest(setting, top, "python -m pytest -q", caches, **activated).times(rounds=5, shown=[sys.base_prefix])
    tests = projects.PYTHON_MODULES * projects.TESTS_EACH
    yield from _rows(f"pytest, {tests:,} tests", ms, (1.1, 1.1), start_up_aside=True)


def npm_ci(setting: Setting) -> Iterator[Row]:
    top, cache = setting.checkout("node", directories=0), Path.home() / ".npm"
    setting.internet.site(REGISTRY, projects.npm_application(top, f"https://{REGISTRY}"))
    command = f"npm ci --no-audit --no-fund --no-update-notifier --registry https://{REGISTRY}"
    command += f" --cafile {setting.internet.authority.file}"  # npm's own settings may name another
    for case, leftovers in (("in a fresh checkout", [cache, top / "node_modules"]), ("over `node_modules`", [cache])):
        ms = Contest(setting, top, command, leftovers, **setting.internet.trust_variables()).times(rounds=5)
        files = sum(len(names) for _, _, names in os.walk(top / "node_modules"))
        yield from _rows(f"`npm ci` of {files:,} files {case}", ms, (2, 1.1), start_up_aside=False)


def git_status(setting: Setting) -> Iterator[Row]:
    top = setting.checkout("committed", directories=500)
    time.sleep(1)  # git reads a file again if it is as new as the index
    setting.call("git", "add", ".", cwd=top)
    settings = ("-c", "user.name=Bench", "-c", "user.email=bench@bench.test", "-c", "gc.autoDetach=false")
    setting.call("git", *settings, "commit", "-qm", "first", cwd=top)
    ms = Contest(setting, top, "git status", []).times(rounds=15)
    yield from _rows("`git status` of 50,000 files", ms, (2, 1.1), start_up_aside=True)
    yield from _rows("`git status` of 50,000 files", ms, (2, 1.1), start_up_aside=False)


def start_up(setting: Setting) -> Iterator[Row]:
    large = setting.checkout("monorepo", directories=5000, files_each=10)
    for where, variables in (("", {}), (", under `GITHUB_ACTIONS`", {"GITHUB_ACTIONS": "true"})):
        run = partial(setting.in_jail, "true", env=setting.environment | variables)
        ms = in_turns({"small": milliseconds(run), "large": milliseconds(partial(run, cwd=large))}, rounds=20)
        work = f"start-up with 50,000 files in 5,000 directories{where}"
        yield Row(work, "ms", ms["large"], "1,000 files", ms["small"], at_most=1.1)


def measure(setting: Setting) -> Iterator[Row]:
    for part in (c_build, pytest_run, npm_ci, git_status, start_up):
        yield from part(setting)
