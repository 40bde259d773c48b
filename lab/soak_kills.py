"""Kills a daemon's processes, each by its id, and times how long the jails that they guarded live on."""

import os
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lab.daemon import Daemon

OUTLIVING_SECONDS = 5
GUARDS = {"the daemon", "sandboxd-jail", "sandboxd-audit", "sandboxd-fw", "sandboxd-llm", "sandboxd-mcp"}
_GONE = (psutil.Error, OSError)


@dataclass
class Kill:
    victim: str
    time: float
    jails: int  # that were running under its guard
    outlived_by: float  # seconds


def kill_one(daemon: Daemon, chance: random.Random, daemon_itself: bool) -> Kill | None:
    """None if the victim had gone by itself."""
    by_name, jails = defaultdict(list), {}
    for process in daemon.processes():
        with suppress(*_GONE):
            by_name[process.name()].append(process)
    for init in by_name.get("sandboxd-jail", []):
        with suppress(*_GONE):
            jails[init] = init.children(recursive=True)
    jails = {init: inmates for init, inmates in jails.items() if inmates}
    inmates = {each for some in jails.values() for each in some}
    names = sorted(name for name, some in by_name.items() if not inmates.issuperset(some))
    if daemon_itself:
        name, victim = "the daemon", psutil.Process(daemon.process.pid)
    elif names:  # a parent's death ends every run, so it is rarer
        [name] = chance.choices(names, [1 if each.startswith("warm-") else 8 for each in names])
        victim = chance.choice(by_name[name])
    else:
        return None
    guards_all = daemon_itself or name.startswith("warm-")
    guarded = [some for init, some in jails.items() if guards_all or _guards(name, victim, init)]
    try:
        victim.kill()
    except psutil.NoSuchProcess:
        return None
    began = time.monotonic()
    wait_until(lambda: not any(map(_any_alive, guarded)), 2 * OUTLIVING_SECONDS)
    return Kill(name, began, len(guarded), time.monotonic() - began)


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(holds)


def _guards(name: str, process: psutil.Process, init: psutil.Process) -> bool:
    """By what the kernel says: an auditor has its jail's root, and a service listens in its jail's network."""
    with suppress(*_GONE):
        if name == "sandboxd-audit":
            return os.path.samefile(f"/proc/{process.pid}/root", f"/proc/{init.pid}/root")
        if name in ("sandboxd-fw", "sandboxd-llm", "sandboxd-mcp"):
            held = re.findall(r"socket:\[(\d+)", " ".join(map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())))
            table = Path(f"/proc/{init.pid}/net/tcp").read_text().splitlines()[1:]
            return any(line.split()[9] in held for line in table)
    return process == init


def _any_alive(processes: Iterable[psutil.Process]) -> bool:
    for process in processes:
        with suppress(*_GONE):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False
