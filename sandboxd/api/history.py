"""The operations on the history of runs, which spans a fleet. Each loads the store's code off the event loop."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from msgspec import Meta

from sandboxd.api.routing import Call, Operation
from sandboxd.policy.values import Strict
from sandboxd.record_files import EVENTS
from sandboxd.records.history import Denial, EventPage, RunDetail, RunPage, Show, Spending, Summary
from sandboxd.records.paging import Read, page_after, page_before
from sandboxd.records.store import RUN_ID
from sandboxd.runs.manager import NoSuchRun, WrongState
from sandboxd.runs.run import GRACE_SECONDS

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from sandboxd.store.database import Database

T = TypeVar("T")

STOPPING_SECONDS = 10
POLL_SECONDS = 0.2

_Offset = Annotated[int, Meta(ge=0, le=1 << 50)]


class RunFilter(Strict, frozen=True):
    show: Annotated[Show, Meta(description="`waiting` is for runs whose changes wait to be applied.")] = "all"
    repository: Annotated[str, Meta(max_length=300)] = ""
    workflow: Annotated[str, Meta(max_length=300)] = ""
    text: Annotated[str, Meta(max_length=300, description="In the id, command, repository, workflow or machine.")] = ""
    before: Annotated[str, Meta(max_length=40, description="`older` of the previous page.")] = ""
    limit: Annotated[int, Meta(ge=1, le=200)] = 50


class EventRange(Strict, frozen=True):
    after: _Offset = 0
    before: _Offset | None = None
    last: Annotated[bool, Meta(description="The newest page.")] = False
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200


class Recent(Strict, frozen=True):
    days: Annotated[int, Meta(ge=1, le=90, description="Today counts as one.")] = 7


class RecentDenials(Recent, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


async def ask_as_caller(call: Call, work: Callable[[Database, int], T]) -> T:
    """`work` gets what stands for the caller in the store."""
    storage = call.runs.shared.storage
    return await storage.ask(lambda database: work(database, storage.owner(call.caller.user.uid)))


def _is_local(call: Call, run_id: str) -> bool:
    directory = call.runs.store.directory(call.caller.user.uid, run_id)
    return bool(RUN_ID.fullmatch(run_id)) and os.path.exists(f"{directory}/{EVENTS}")


def _row(store: Connection, owner: int, run_id: str) -> Any:
    from sandboxd.store import history

    if RUN_ID.fullmatch(run_id) and (rows := history.rows_of(store, [(owner, run_id)])):
        return rows[owner, run_id]
    raise NoSuchRun(run_id)


async def list_history(call: Call) -> RunPage:
    """Your runs on every machine, newest first."""
    query, progress = call.query, await call.runs.history.refresh()

    def read(database: Database, owner: int) -> RunPage:
        from sandboxd.store import history

        names = {"repository": query.repository, "workflow": query.workflow}
        with database.reading() as store:
            now = database.now()
            rows = history.listing(store, owner, now, query.show, names, query.text, query.before, query.limit + 1)
        runs = [history.shown(row, now, _is_local(call, row.id)) for row in rows[: query.limit]]
        return RunPage(runs, runs[-1].id if len(rows) > query.limit else None, progress.unindexed)

    return await ask_as_caller(call, read)


async def inspect_history(call: Call) -> RunDetail:
    """A run on any machine, with its result so far."""
    await call.runs.history.refresh()

    def read(database: Database, owner: int) -> RunDetail:
        from sandboxd.store import history

        with database.reading() as store:
            row = _row(store, owner, call.run_id)
            run = history.shown(row, database.now(), _is_local(call, row.id))
            result = None if run.is_local and not row.is_running else history.result_of(store, owner, row.id)
        if result := result or call.runs.store.read(call.caller.user.uid, row.id):
            return RunDetail(run, result)
        raise NoSuchRun(row.id)

    return await ask_as_caller(call, read)


async def page_events(call: Call) -> EventPage:
    """A page of the events of a run on any machine: after one offset, before another, or the last."""
    query = call.query

    def page(read: Read, size: int) -> EventPage:
        if query.last or query.before is not None:
            return page_before(read, size, size if query.last else query.before, query.limit)
        return page_after(read, size, query.after, query.limit)

    def from_store(database: Database, owner: int) -> EventPage:
        from sandboxd.store import history

        with database.reading() as store:
            row = _row(store, owner, call.run_id)
            events = page(partial(history.copied_events, store, owner, row.id), row.copied)
        events.is_whole = row.copied >= row.size
        return events

    if not _is_local(call, call.run_id):
        return await ask_as_caller(call, from_store)
    with open(call.runs.record_file(call.caller, call.run_id, EVENTS), "rb") as file:
        return page(lambda start, end: os.pread(file.fileno(), end - start, start), os.fstat(file.fileno()).st_size)


async def stop_anywhere(call: Call) -> None:
    """End a run on any machine. For another machine's it waits up to 10 seconds, and the request then stands."""
    if _is_local(call, call.run_id):
        if run := call.runs.find(call.caller, call.run_id):
            run.end("stopped", "the run was stopped", GRACE_SECONDS)
            await run.ended.wait()
        return

    def has_ended(database: Database, owner: int) -> bool:
        from sandboxd.store import history

        with database.reading() as store:
            run = history.shown(_row(store, owner, call.run_id), database.now(), is_local=False)
        if not run.ended and not run.is_stopping:
            history.ask_to_stop(database, owner, run.id)
        if run.state == "lost":
            raise WrongState(f"the daemon on {run.machine} is silent; it will stop the run if it comes back")
        return bool(run.ended)

    deadline = time.monotonic() + STOPPING_SECONDS
    while not await ask_as_caller(call, has_ended) and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)


async def summarise_history(call: Call) -> Summary:
    """How many of your runs there were, and how they went, by the day or for one day by the hour."""
    unindexed = (await call.runs.history.refresh()).unindexed

    def read(database: Database, owner: int) -> Summary:
        from sandboxd.store.overviews import summary

        return summary(database, owner, call.query.days, unindexed)

    return await ask_as_caller(call, read)


async def list_denials(call: Call) -> list[Denial]:
    """The hosts that most of your runs were refused, each with the rule that would allow it."""
    await call.runs.history.refresh()

    def read(database: Database, owner: int) -> list[Denial]:
        from sandboxd.store.overviews import denials

        return denials(database, owner, call.query.days, call.query.limit)

    return await ask_as_caller(call, read)


async def read_spending(call: Call) -> Spending:
    """What your runs spent under each daily budget."""
    cap = call.runs.shared.operator.daily_cap(call.caller.user.uid)[0]

    def read(database: Database, owner: int) -> Spending:
        from sandboxd.store.overviews import spending

        return spending(database, owner, call.query.days, cap)

    return await ask_as_caller(call, read)


_RUN = "/v1/history/runs/{run}"
OPERATIONS = [
    Operation("GET", "/v1/history/runs", list_history, query=RunFilter, reply=RunPage),
    Operation("GET", _RUN, inspect_history, reply=RunDetail),
    Operation("GET", f"{_RUN}/events", page_events, query=EventRange, reply=EventPage),
    Operation("POST", f"{_RUN}/stop", stop_anywhere),
    Operation("GET", "/v1/history/summary", summarise_history, query=Recent, reply=Summary),
    Operation("GET", "/v1/history/denials", list_denials, query=RecentDenials, reply=list[Denial]),
    Operation("GET", "/v1/history/spend", read_spending, query=Recent, reply=Spending),
]
