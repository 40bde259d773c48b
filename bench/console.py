"""The console's pages with 100,000 runs against 1,000, and a run of 100,000 events against one of 300."""

import json
import os
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import insert

from bench.figures import Row, in_turns, milliseconds
from bench.setting import Setting
from firewall.alerts import Alert
from firewall.events import NetworkVerdict
from lab.console import Console, serving
from lab.daemon import Daemon
from proxy.llm.money import from_credits
from sandboxd.record_files import EVENTS, RESULT
from sandboxd.records.events import RunEnded, RunStarted
from sandboxd.records.record import to_json
from sandboxd.records.result import Result
from sandboxd.records.store import Store, new_run_id
from sandboxd.store import rollups, schema
from sandboxd.store.database import Database
from sandboxd.store.feedback_types import MAX_BATCH, RUN, Delivery, Output
from sandboxd.store.outcomes import Outcomes

FEW, MANY = 1000, 100_000
PAGES = "/", "/runs", "/runs?show=alerts", "/runs?workflow=workflow1", "/denied", "/spend", "/outcomes", "/approvals"
DAYS, WORKFLOWS, HOSTS = 30, 10, 200
_LINKS_TO_A_FILE = 30_000


def _verdict(host: str, allowed: bool) -> NetworkVerdict:
    return NetworkVerdict(
        "dns", host, None, allowed, "by the rules", fix=None if allowed else f"--allow-domains {host}"
    )


def _record(state: Path, events: int) -> str:
    """A whole one, through the daemon's own code."""
    record = Store(str(state)).create(0, run := new_run_id())
    record.add(RunStarted(run, 0, 70000, ["make", "test"], "/work", {}, [], []))
    record.extend([(datetime.now(UTC), _verdict(f"host{n % 5}.test", n % 10 > 0)) for n in range(events - 2)])
    record.end(RunEnded("exited", 0))
    record.finish()
    record.close()
    return run


def fill(state: Path, runs: int) -> None:
    """A month of records that are not indexed yet, with spend and outcomes. They share their events."""
    records, chance, now = Store(str(state)), random.Random(1), datetime.now(UTC)
    outputs: list[Output] = []
    spent: Counter[tuple[str, int]] = Counter()
    for number in range(runs):
        if number % _LINKS_TO_A_FILE == 0:
            events = f"{records.directory(0, _record(state, 20))}/{EVENTS}"
        started, workflow = now - timedelta(days=DAYS * (number + 1) / runs), f"workflow{chance.randrange(WORKFLOWS)}"
        run, result = f"{started:%Y%m%d-%H%M%S}-{number:08x}", Result()
        result.count(
            started, RunStarted(run, 0, 70000, ["make", "test"], "/work", {}, [], [], [], "acme/app", workflow)
        )
        for _ in range(chance.choice([0, 0, 0, 1, 3])):  # a few hosts often, and many seldom
            result.count(started, _verdict(f"host{int(HOSTS ** chance.random())}.test", allowed=False))
        if chance.random() < 0.1:
            result.count(started, Alert("refusals", "30 refusals within 10 seconds"))
        result.count(started + timedelta(seconds=20), RunEnded("exited", int(chance.random() < 0.1)))
        result.llm.credits = chance.randrange(1, 200)
        spent[workflow, int(started.timestamp() // 60)] += from_credits(result.llm.credits)
        about = {"repository": "acme/app", "workflow": workflow, "time": started.timestamp()}
        outputs.append(Output(**about, key=f"{run} 0", type=RUN, verdict="unrated", credits=result.llm.credits))
        outputs.append(Output(**about, key=run, type="add_comment", verdict=chance.choice(["accepted", "rejected"])))
        os.mkdir(directory := records.directory(0, run))
        os.link(events, f"{directory}/{EVENTS}")
        Path(directory, RESULT).write_bytes(to_json(result))
    with closing(Database(f"{state}/store.sqlite")) as database:
        _charge(database, spent)
        for at in range(0, len(outputs), MAX_BATCH):
            Outcomes(database, 0).deliver(Delivery(outputs[at : at + MAX_BATCH]))


def _charge(database: Database, spent: Counter[tuple[str, int]]) -> None:
    """`spent` is by key and minute."""
    hours: Counter[tuple[str, int]] = Counter()
    for (key, minute), amount in spent.items():
        hours[key, minute // 60] += amount
    with database.transaction() as store:
        rows = [{"owner": 0, "budget_key": key, "minute": at, "amount": amount} for (key, at), amount in spent.items()]
        store.execute(insert(schema.spend), rows)
        for (key, hour), amount in hours.items():
            rollups.count_spend(store, 0, key, hour * 60, amount)


def _opening(console: Console, path: str) -> Callable[[], float]:
    def get() -> None:
        if (reply := console.get(path)).status != 200:
            raise SystemExit(f"the console's {path} answered {reply.status}: {reply.text[-500:]}")

    return milliseconds(get)


def measure(setting: Setting) -> Iterator[Row]:
    with ExitStack() as undo:
        consoles = {}
        for runs in (FEW, MANY):
            undo.callback(shutil.rmtree, top := setting.directory / f"history{runs}")
            undo.callback((daemon := Daemon(top)).stop)
            fill(daemon.state, runs)
            seconds = _index(setting, daemon, runs)
            environment = setting.environment | {"SANDBOXD_SOCKET": str(daemon.socket)}
            consoles[runs] = undo.enter_context(serving(environment))
        yield Row(f"Indexing {MANY:,} older records, once", "s", seconds)
        os.sync()
        for path in PAGES:
            ms = in_turns({str(runs): _opening(console, path) for runs, console in consoles.items()}, 25, rest=0.01)
            yield Row(f"The console's `{path}`, {MANY:,} runs", "ms", ms[str(MANY)], f"{FEW:,} runs", ms[str(FEW)], 2)
        ms = in_turns(
            {str(runs): _opening(each, "/runs?text=nowhere") for runs, each in consoles.items()}, 5, rest=0.01
        )
        yield Row(f"A search that reads all {MANY:,} runs", "ms", ms[str(MANY)], f"{FEW:,} runs", ms[str(FEW)])
        paths = {str(size): f"/runs/{_record(daemon.state, size)}" for size in (300, MANY)}
        for what, query in (("Opening", ""), ("The end of", "?last=true")):
            ms = in_turns({size: _opening(consoles[MANY], path + query) for size, path in paths.items()}, 25, rest=0.01)
            yield Row(f"{what} a run of {MANY:,} events", "ms", ms[str(MANY)], "300 events", ms["300"], at_most=1.1)


def _index(setting: Setting, daemon: Daemon, runs: int) -> float:
    """How many seconds it takes."""
    began, ask = time.perf_counter(), ("curl", "-sSf", "--unix-socket", daemon.socket)
    while (summary := json.loads(setting.call(*ask, "http://sandboxd/v1/history/summary?days=90")))["unindexed"]:
        time.sleep(0.5)
    if summary["total"]["runs"] < runs:
        raise SystemExit(f"only {summary['total']['runs']:,} of {runs:,} runs were indexed")
    return time.perf_counter() - began
