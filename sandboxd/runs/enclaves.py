"""A run's enclaves, as the daemon sees them: it takes payment, freezes the run, asks, and replies on the bucket.

From the freeze to the reply, nothing that the caller or the agent can see depends on what the enclave does.
"""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

from proxy.llm.money import from_credits
from sandboxd import linux
from sandboxd.enclaves import causes, layout, price
from sandboxd.enclaves.clerk import Examine, Hear, Heard, Level, Question
from sandboxd.enclaves.purse import Purse
from sandboxd.enclaves.stocking import CopySeed, Equip, FetchSeed, Stocking
from sandboxd.errors import Refusal, explain
from sandboxd.jail.plan import Plan
from sandboxd.policy.enclave_model import Kind, Repository
from sandboxd.policy.toolbox import about
from sandboxd.processes.channel import Ready
from sandboxd.processes.children import Child
from sandboxd.records.events import BitsPaid
from sandboxd.runs.daily import DailyBudget
from sandboxd.runs.enclave_jail import EnclaveJail
from sandboxd.runs.enclave_order import EnclaveOrder, EnclavesOrder
from sandboxd.runs.freezer import Freezer
from sandboxd.runs.parts import Jail
from sandboxd.runs.service import Note
from sandboxd.runs.shared import Shared

T = TypeVar("T")

_ANY_ANSWER = Examine("script", '{"privateRepo": "", "schema": {"type": "boolean"}, "script": "-"}', 1)


class Enclaves:
    def __init__(
        self, shared: Shared, order: EnclavesOrder, daily: DailyBudget | None, note: Note, fail: Callable[[str], None]
    ) -> None:
        self.freezer = Freezer()
        self._shared, self._order, self._daily, self._note = shared, order, daily, note
        self._purse, self._fail = Purse(order.repositories), fail
        opened = [each for each in order.repositories if each.sensitivity != "sealed"]
        self._shelves = {repository: str(number) for number, repository in enumerate(opened)}
        self._calls: Counter[Kind] = Counter()
        self._working: asyncio.Task[Any] | None = None
        self._answering: asyncio.Task[None] | None = None
        self._is_over = self._is_busy = False

    async def open(self, agents: Jail, plan: Plan, record: str) -> None:
        """A failure later on has no cause that the author can see, so all that can be tried is tried now."""
        self._veil, self._record, caller = plan.veil, record, self._order.caller
        self._depot = f"{agents.scratch}/enclaves"
        await self.freezer.add(agents.cgroup)
        if not self._shelves:
            return
        os.mkdir(self._depot, 0o755)
        jobs: dict[str, Stocking] = {}
        for repository, shelf in self._shelves.items():
            os.mkdir(f"{self._depot}/{shelf}", 0o700)
            os.chown(f"{self._depot}/{shelf}", caller.uid, caller.gid)
            url = self._order.url(repository)
            jobs[f"enclaves: {repository.repo}"] = (
                CopySeed(caller, shelf, plan.enclosed[repository.path])
                if repository.path
                else FetchSeed(caller, shelf, url, self._order.token, self._order.git_variables(url))
            )
        engine = next((each.agent.engine for each in self._order.kinds.values() if each.agent), None)
        jobs["enclaves"] = Equip(caller, [*self._shelves.values()], engine, self._order.search_path)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._shared.budgets.ask_about_bits(lambda bits: bits.balances(0)))  # is it there?
                for subject, job in jobs.items():
                    tasks.create_task(self._stock(subject, job))
        except ExceptionGroup as errors:  # Python 3.11.2 would wrap what an `except*` raises
            raise errors.exceptions[0] from None
        for order in self._order.kinds.values():
            with about("enclaves"):
                await self._try(order)
        self._shared.workshop.stock_up()

    def take(self, kind: Kind, arguments: str, reply: Callable[[str], Awaitable[None]]) -> None:
        if self._is_busy or kind not in self._order.kinds:
            raise Refusal("it asked an enclave out of turn")
        self._is_busy, self._answering = True, asyncio.create_task(self._answer(kind, arguments, reply))

    async def _answer(self, kind: Kind, arguments: str, reply: Callable[[str], Awaitable[None]]) -> None:
        began, entry = time.monotonic(), causes.Entry(kind)
        self._calls[kind] += 1
        async with AsyncExitStack() as freeze:
            try:
                async with AsyncExitStack() as undo:
                    await self._unless_over(self._ask(undo, freeze, kind, arguments, entry))
            except Exception as error:
                entry.answer, entry.cause = None, explain(error)[:1000]
            entry.seconds = round(time.monotonic() - began, 6)
            if self._calls[kind] <= self._order.kinds[kind].max_calls + 1:
                with suppress(OSError):
                    causes.append(self._record, entry)
            if due := price.reply_time(time.monotonic() - began):
                with suppress(Refusal):
                    await self._unless_over(asyncio.sleep(began + due - time.monotonic()))
            else:
                self._fail("an enclave outlasted its last bucket")
        if not self._is_over:
            self._is_busy = False
            await reply(price.success(entry.answer) if entry.answer else price.FAILURE)
            self._shared.workshop.stock_up()

    def abandon(self) -> None:
        """The run's end waits for no enclave, whose size would show in the time."""
        self._is_over = True
        if self._working:
            self._working.cancel()
        self.freezer.kill_if_frozen()

    async def close(self) -> None:
        self.abandon()
        if self._answering:
            await self._answering

    async def _ask(
        self, undo: AsyncExitStack, freeze: AsyncExitStack, kind: Kind, arguments: str, entry: causes.Entry
    ) -> None:
        order = self._order.kinds[kind]
        if self._calls[kind] > order.max_calls:
            raise Refusal(f"the tool has had its {order.max_calls} calls, and no later one is recorded")
        clerk, question = await self._examine(undo, Examine(kind, arguments, order.asked.max_text_bytes))
        entry.repository = question.repository
        repository = await self._take_payment(order, question)
        entry.bits = question.bits
        await freeze.enter_async_context(self.freezer.frozen())
        afterwards = await undo.enter_async_context(AsyncExitStack())  # once the jail is torn down
        jail = self._jail(order, self._shelves[repository])
        undo.callback(lambda: setattr(entry, "credits", jail.totals.llm.credits))  # once its proxy has reported
        streams = await jail.start(undo, layout.command(order.agent), layout.inputs(order.agent, question))
        problem, heard = await _hear(jail, clerk, streams, order.asked.max_output_bytes)
        entry.answer = None if problem else heard.answer
        entry.cause, entry.errors = problem or heard.problem, heard.errors
        if repository.run_bits is not None:
            await clerk.send(Level())
            afterwards.push_async_callback(lambda: self._unless_over(clerk.receive(Ready)))

    async def _take_payment(self, order: EnclaveOrder, question: Question) -> Repository:
        bits, budgets = question.bits, self._shared.budgets
        repository = self._purse.quote(question.repository, bits)
        if repository.run_bits is not None:
            await budgets.pay_bits(self._order.caller.uid, repository.name, bits, repository.daily_bits)
        self._purse.pay(repository, bits)
        paid = BitsPaid(repository.name, repository.sensitivity, bits, self._purse.left(repository))
        self._note([(datetime.now(UTC), paid)])
        if order.credits and self._daily:  # all that it may spend, since the agent can learn what is left
            await budgets.charge_ahead(self._daily, from_credits(order.credits))
        return repository

    async def _stock(self, subject: str, job: Stocking) -> None:
        with about(subject), linux.closing(os.open(self._depot, os.O_PATH)) as depot:
            await self._shared.workshop.errands.run(job, Ready, [depot])

    async def _try(self, order: EnclaveOrder) -> None:
        async with AsyncExitStack() as undo:
            clerk, jail = (await self._examine(undo, _ANY_ANSWER))[0], self._jail(order, "0")
            streams = await jail.start(undo, command := layout.trial(order.agent), {})
            problem, heard = await _hear(jail, clerk, streams, 1 << 16)
        if problem:
            said = " ".join(heard.errors.split())[-300:]
            raise Refusal(f"{command[0]} does not run in an enclave: {problem}" + (said and f" ({said})"))

    async def _examine(self, undo: AsyncExitStack, job: Examine) -> tuple[Child, Question]:
        clerk = await self._shared.workshop.errands.spares.take()
        undo.push_async_callback(clerk.close)
        await clerk.send(job)
        return clerk, (await clerk.receive(Question))[0]

    def _jail(self, order: EnclaveOrder, shelf: str) -> EnclaveJail:
        return EnclaveJail(self._shared.workshop, order, self._order.caller, f"{self._depot}/{shelf}", self._veil)

    async def _unless_over(self, work: Coroutine[Any, Any, T]) -> T:
        """Only the work is cancelled, and never what undoes it."""
        self._working = working = asyncio.create_task(work)
        if self._is_over:
            working.cancel()
        await asyncio.wait([working])
        if working.cancelled():
            raise Refusal("the run ended")
        return working.result()


async def _hear(jail: EnclaveJail, clerk: Child, streams: list[int], most: int) -> tuple[str | None, Heard]:
    try:
        await clerk.send(Hear(most), streams)
    finally:
        for fd in streams:
            os.close(fd)
    return await jail.wait(), (await clerk.receive(Heard))[0]
