"""The daemon's side of daily budgets: it answers each proxy from the ledger."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from proxy.llm.money import UNBOUNDED, from_credits, to_credits
from sandboxd.errors import Refusal, explain
from sandboxd.policy.model import Policy
from sandboxd.processes.children import Child, Died
from sandboxd.records.events import DailySpend
from sandboxd.workers.service import Held, Hold, Settle

if TYPE_CHECKING:
    from sandboxd.store.bits import Bits
    from sandboxd.store.ledger import Ledger

T = TypeVar("T")

POLL_SECONDS = 0.2  # for calls that other daemons settle
RENEW_SECONDS = 5


class DailyBudget(NamedTuple):
    owner: int
    key: str
    limit: float | None  # with none, the spend is only counted
    owners_limit: float | None  # the operator's, over all of the owner's keys

    @property
    def caps(self) -> tuple[int | None, int | None]:
        limit, owners = (None if each is None else from_credits(each) for each in (self.limit, self.owners_limit))
        return limit, owners


def daily_budget(owner: int, policy: Policy, environment: Mapping[str, str], cap: float | None) -> DailyBudget | None:
    if policy.max_daily_ai_credits is None and not policy.budget_key and cap is None:
        return None
    # A workflow's file, whatever the branch; its name can be changed without moving it.
    workflow = environment.get("GITHUB_WORKFLOW_REF", "").partition("@")[0]
    named = "/".join(filter(None, map(environment.get, ("GITHUB_REPOSITORY", "GITHUB_WORKFLOW"))))
    key = str(policy.budget_key or workflow or named or "default")
    return DailyBudget(owner, key[:300].encode(errors="replace").decode(), policy.max_daily_ai_credits, cap)


class DailyBudgets:
    def __init__(self, state: str) -> None:
        self.settled = asyncio.Event()
        self._path = f"{state}/store.sqlite"
        self._thread = ThreadPoolExecutor(1)  # one, so that work is done in the order it was asked for
        self._ledger: Ledger | None = None

    async def open_account(self, budget: DailyBudget, run_id: str, fail: Callable[[str], None]) -> DailyAccount:
        await self.ask(lambda ledger: None)
        return DailyAccount(self, budget, run_id, fail)

    def ask(self, work: Callable[[Ledger], T]) -> asyncio.Future[T]:
        def with_ledger() -> T:
            from sandboxd.store.ledger import Ledger

            self._ledger = self._ledger or Ledger(self._path)
            return work(self._ledger)

        return asyncio.get_running_loop().run_in_executor(self._thread, with_ledger)

    async def ask_about_bits(self, work: Callable[[Bits], T]) -> T:
        def with_bits(ledger: Ledger) -> T:
            from sandboxd.store.bits import Bits

            return work(Bits(ledger.database))

        return await self.ask(with_bits)

    async def charge_ahead(self, budget: DailyBudget, amount: int) -> None:
        if not await self.ask(lambda ledger: ledger.try_charge((budget.owner, budget.key), *budget.caps, amount)):
            raise Refusal(f"the daily budget does not have {to_credits(amount):g} credits left")

    def wake_waiters(self) -> None:
        self.settled.set()
        self.settled = asyncio.Event()


class DailyAccount:
    """One run's dealings. If the store fails, so does the run."""

    requests = Hold | Settle

    def __init__(self, budgets: DailyBudgets, budget: DailyBudget, run_id: str, fail: Callable[[str], None]) -> None:
        self._budgets, self._budget, self._run_id, self._fail = budgets, budget, run_id, fail
        self._account = budget.owner, budget.key
        self._asking: dict[int, asyncio.Task[None]] = {}
        self._settling: set[asyncio.Task[None]] = set()
        self._renewing = self._start(self._renew())
        self._closed: DailySpend | None = None

    def handle(self, message: Hold | Settle, proxy: Child) -> None:
        if isinstance(message, Hold):
            self._asking[message.call] = self._start(self._hold(message, proxy))
            return
        if asking := self._asking.pop(message.call, None):
            asking.cancel()
        work = self._budgets.ask(
            lambda ledger: ledger.settle(self._account, self._run_id, message.call, message.charged)
        )
        self._settling.add(task := self._start(self._settle(work)))
        task.add_done_callback(self._settling.discard)

    async def close(self) -> DailySpend:
        if not self._closed:
            for task in (self._renewing, *self._asking.values()):
                task.cancel()
            spent = 0
            try:
                spent = await self._budgets.ask(lambda ledger: ledger.close_run(self._account, self._run_id))
            except (Refusal, OSError) as error:
                self._fail(explain(error))
            self._budgets.wake_waiters()
            self._closed = DailySpend(self._budget.key, to_credits(spent), self._budget.limit)
        return self._closed

    async def _hold(self, hold: Hold, proxy: Child) -> None:
        def attempt(ledger: Ledger) -> int | None:
            limit, owners = self._budget.caps
            call = self._run_id, hold.call
            if limit is None and owners is None:
                held = ledger.try_hold(self._account, UNBOUNDED, *call, hold.if_lost, hold.if_lost)
                return None if held is None else hold.wanted
            cap = UNBOUNDED if limit is None else limit
            return ledger.try_hold(self._account, cap, *call, hold.wanted, hold.if_lost, owners)

        settled = self._budgets.settled
        while (amount := await self._budgets.ask(attempt)) is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(settled.wait(), POLL_SECONDS)
            settled = self._budgets.settled
        with suppress(Died):
            await proxy.send(Held(hold.call, amount))

    async def _settle(self, work: asyncio.Future[None]) -> None:
        await work
        self._budgets.wake_waiters()

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            if self._asking:  # a call stays there until it settles
                await self._budgets.ask(lambda ledger: ledger.renew(self._run_id))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._fail(explain(error))

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task
