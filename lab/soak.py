"""`make soak`: mixed runs on a daemon of its own, whose processes are killed at random, and then a reckoning.

The seed fixes the runs and the killer's dice. What the dice hit also depends on timing.
"""

import argparse
import glob
import itertools
import json
import os
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from lab import soak_checks as checks
from lab.daemon import Daemon
from lab.internet import Internet
from lab.places import scratch
from lab.soak_kills import Kill, kill_one, wait_until
from lab.soak_runs import CREDITS_A_CALL, FarSide, Trial, attempt
from sandboxd.api.server import SPARES
from sandboxd.jail.cgroups import find_parents
from sandboxd.records.result import Result
from sandboxd.records.store import Store

CALLERS = 4
MEAN_SECONDS_BETWEEN_KILLS = 1
DAEMONS_SHARE = 0.03  # of the kills
CALM_SECONDS = 10  # after each report of progress, to show that runs succeed when they are let
SETTLING_SECONDS = 30
PROGRESS_SECONDS = 60
LONG_MINUTES = 15  # after which every kind of guard must have been killed
_MOUNTS = Path("/proc/self/mountinfo")


class Soak:
    def __init__(self, seed: int) -> None:
        self._seed, self._top = seed, scratch() / "soak"
        self._top.mkdir()
        internet = Internet(self._top / "internet")
        self._far_side = FarSide(internet)
        # A dead daemon's leases and holds lapse sooner than usual, so that less of the time is spent waiting.
        (config := self._top / "config.yaml").write_text(json.dumps({"store": {"expiry": "12s"}}))
        config.chmod(0o600)
        os.environ |= internet.trust_variables() | {"SANDBOXD_CONFIG": str(config)}
        self._processes, self._mounts = set(psutil.pids()), _MOUNTS.read_text().splitlines()
        self._trials: list[Trial] = []
        self._kills: list[Kill] = []
        self._complaints: list[str] = []
        self._jails: set[str] = set()  # their cgroups have these names, and lie among other labs'
        self._numbers = itertools.count()
        self._serving, self._over = threading.Event(), threading.Event()
        self._start_daemon()
        os.environ["SANDBOXD_SOCKET"] = str(self._daemon.socket)

    def run(self, seconds: float) -> None:
        with ThreadPoolExecutor(CALLERS + 1) as threads:
            jobs = [threads.submit(job) for job in (self._note_jails, *[self._call] * CALLERS)]
            try:
                self._kill_for(seconds)
            finally:
                self._over.set()
                self._serving.set()
        for job in jobs:
            job.result()

    def reckon(self, is_long: bool) -> list[str]:
        """Prints the figures, and returns the faults."""
        trials, kills, state = self._trials, self._kills, self._daemon.state
        faults = [*self._held_when_idle()]
        store = Store(str(state))
        results = [store.read(*run) or Result(id=run[1]) for run in store.every_run()]
        charges = checks.charged(state)
        faults += [
            *checks.guards(kills),
            *checks.clients(trials, kills),
            *checks.accounts(trials, results, self._far_side),
            *checks.changes(trials),
            *(checks.reach(trials, kills, self._far_side) if is_long else ()),
            *checks.records(results),
            *checks.leases(trials, results),
            *checks.ledger(trials, self._far_side, charges),
            *self._left_after_stopping(),
            *(f"the daemon printed: {line.rstrip()}" for line in self._complaints),
        ]
        delays = sorted(kill.outlived_by * 1000 for kill in kills if kill.jails) or [0]
        calls = self._far_side.calls().total()
        print(f"runs: {_tally(Counter(trial.kind for trial in trials))}")
        print(f"runs during which nothing was killed: {len(checks.undisturbed(trials, kills)):,}")
        print(f"kills: {_tally(Counter(kill.victim for kill in kills))}")
        print(f"kills of a running jail's guard: {_tally(Counter(kill.victim for kill in kills if kill.jails))}")
        print(f"the jail was dead after: {delays[len(delays) // 2]:.0f} ms (median), {delays[-1]:.0f} ms (most)")
        print(f"records: {_tally(Counter(str(result.reason) for result in results))}")
        print(f"credits: {calls * CREDITS_A_CALL:,.2f} served in {calls:,} calls, {charges.total():,.2f} in the ledger")
        return faults

    def _start_daemon(self) -> None:
        self._daemon = daemon = Daemon(self._top / "daemon")
        threading.Thread(target=self._complaints.extend, args=[daemon.process.stderr], daemon=True).start()
        self._serving.set()

    def _call(self) -> None:
        while self._serving.wait() and not self._over.wait(0.3):
            if self._serving.is_set():
                self._trials.append(attempt(self._seed, next(self._numbers), self._top))

    def _note_jails(self) -> None:
        while not self._over.wait(0.05):
            self._jails.update(path.name for path in self._scratches())

    def _scratches(self) -> list[Path]:
        return [*map(Path, glob.glob("daemons/*/*/", root_dir=self._daemon.state))]

    def _kill_for(self, seconds: float) -> None:
        chance, began, reports = random.Random(self._seed), time.monotonic(), 0
        while (spent := time.monotonic() - began) < seconds:
            if spent // PROGRESS_SECONDS > reports:
                reports += 1
                print(f"{spent / 60:.0f} min: {len(self._trials):,} runs, {len(self._kills):,} kills", flush=True)
                time.sleep(CALM_SECONDS)
            time.sleep(chance.expovariate(1 / MEAN_SECONDS_BETWEEN_KILLS))
            if self._daemon.process.poll() is not None:
                self._complaints.append(f"(nothing, but it exited by itself with {self._daemon.process.returncode})")
                self._start_daemon()
            if daemon_itself := chance.random() < DAEMONS_SHARE:
                self._serving.clear()
            if kill := kill_one(self._daemon, random.Random(chance.random()), daemon_itself):
                self._kills.append(kill)
            if daemon_itself:
                self._daemon.process.wait()
                self._start_daemon()

    def _held_when_idle(self) -> Iterator[str]:
        if not wait_until(lambda: len(self._scratches()) <= SPARES, SETTLING_SECONDS):
            yield f"with no run, there is more scratch space than the spares': {[*map(str, self._scratches())]}"
        self._jails.update(path.name for path in self._scratches())
        names = Counter(process.name() for process in self._daemon.settled_processes())
        for name, count in names.items():
            if count > SPARES:
                yield f"with no run, the daemon has {count} of {name}"

    def _left_after_stopping(self) -> Iterator[str]:
        self._daemon.process.terminate()
        if not wait_until(lambda: self._daemon.process.poll() is not None, SETTLING_SECONDS):
            yield "the daemon does not stop"
        wait_until(lambda: self._processes.issuperset(psutil.pids()), SETTLING_SECONDS)
        cgroups = (Path(parent, f"sandboxd-{name}") for parent in find_parents().values() for name in self._jails)
        left = [
            *(each for each in psutil.process_iter(["name"]) if each.pid not in self._processes),
            *(line for line in _MOUNTS.read_text().splitlines() if line not in self._mounts),
            *filter(Path.exists, cgroups),
            *(self._daemon.state / "daemons").iterdir(),
        ]
        yield from (f"left behind: {each}" for each in left)


def _tally(counts: Counter[str]) -> str:
    return f"{counts.total():,} ({', '.join(f'{name} {count:,}' for name, count in counts.most_common())})"


def main() -> int:
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(f"Soaking for {options.minutes:g} minutes, with seed {options.seed}", flush=True)
    soak = Soak(options.seed)
    soak.run(60 * options.minutes)
    faults = soak.reckon(options.minutes >= LONG_MINUTES)
    print(*(f"FAULT: {fault}" for fault in faults), f"faults: {len(faults)}", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
