"""The daemon's side of daily budgets: it answers each proxy from the ledger."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from proxy.llm.money import UNBOUNDED, from_credits, to_credits
from sandboxd.errors import Refusal, explain
from sandboxd.policy.model import Policy
from sandboxd.processes.children import Child, Died
from sandboxd.records.events import DailySpend
from sandboxd.runs.storage import Storage
from sandboxd.store import Unreachable
from sandboxd.workers.service import Held, Hold, Settle

if TYPE_CHECKING:
    from sandboxd.store.bits import Bits
    from sandboxd.store.database import Database
    from sandboxd.store.ledger import Ledger

T = TypeVar("T")

POLL_SECONDS = 0.2  # for calls that other daemons settle
CATCH_UP_SECONDS = 12 * 3600  # within the day for which the ledger remembers a lapsed call


class DailyBudget(NamedTuple):
    uid: int
    key: str
    limit: float | None  # with none, the spend is only counted
    owners_limit: float | None  # the operator's, over all of the owner's keys

    @property
    def caps(self) -> tuple[int | None, int | None]:
        limit, owners = (None if each is None else from_credits(each) for each in (self.limit, self.owners_limit))
        return limit, owners


def daily_budget(uid: int, policy: Policy, environment: Mapping[str, str], cap: float | None) -> DailyBudget | None:
    if policy.max_daily_ai_credits is None and not policy.budget_key and cap is None:
        return None
    # A workflow's file, whatever the branch; its name can be changed without moving it.
    workflow = environment.get("GITHUB_WORKFLOW_REF", "").partition("@")[0]
    named = "/".join(filter(None, map(environment.get, ("GITHUB_REPOSITORY", "GITHUB_WORKFLOW"))))
    key = str(policy.budget_key or workflow or named or "default")
    return DailyBudget(uid, key[:300].encode(errors="replace").decode(), policy.max_daily_ai_credits, cap)


class DailyBudgets:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.settled = storage, asyncio.Event()
        self._thread = ThreadPoolExecutor(1)  # one, so that work is done in the order it was asked for
        self._ledger: Ledger | None = None
        self._catching_up: set[asyncio.Task[None]] = set()

    async def open_account(self, budget: DailyBudget, run_id: str, fail: Callable[[str], None]) -> DailyAccount:
        try:
            await self.ask(lambda ledger: ledger.open_run(self.account_of(budget), budget.caps[0]))
        except Refusal as refusal:
            raise Refusal(f"cannot keep the daily budget: {refusal}") from None
        return DailyAccount(self, budget, run_id, fail)

    def account_of(self, budget: DailyBudget) -> tuple[int, str]:
        return self.storage.owner(budget.uid), budget.key

    def ask(self, work: Callable[[Ledger], T]) -> asyncio.Future[T]:
        def with_ledger(database: Database) -> T:
            from sandboxd.store.ledger import Ledger

            self._ledger = self._ledger or Ledger(database, expiry=self.storage.expiry)
            return work(self._ledger)

        return self.storage.ask(with_ledger, self._thread)

    async def ask_about_bits(self, work: Callable[[Bits], T]) -> T:
        def with_bits(ledger: Ledger) -> T:
            from sandboxd.store.bits import Bits

            return work(Bits(ledger.database))

        return await self.ask(with_bits)

    async def persist(self, work: Callable[[Ledger], T]) -> T:
        return await self.storage.persist(lambda: self.ask(work))

    async def pay_bits(self, uid: int, repository: str, amount: int, limit: int) -> None:
        account, name = (self.storage.owner(uid), repository), secrets.token_hex(16)
        await self.storage.persist(lambda: self.ask_about_bits(lambda bits: bits.pay(account, amount, limit, name)))

    async def charge_ahead(self, budget: DailyBudget, amount: int) -> None:
        account, name = self.account_of(budget), secrets.token_hex(16)
        if not await self.persist(lambda ledger: ledger.try_charge(account, *budget.caps, amount, name)):
            raise Refusal(f"the daily budget does not have {to_credits(amount):g} credits left")

    def catch_up(self, work: Callable[[Ledger], object]) -> None:
        """Does it when the store is back, if this daemon is still there."""

        async def keep_trying() -> None:
            deadline = time.monotonic() + CATCH_UP_SECONDS
            while time.monotonic() < deadline:
                await asyncio.sleep(self.storage.renewal)
                with suppress(Refusal):
                    await self.ask(work)
                    return

        self._catching_up.add(task := asyncio.create_task(keep_trying()))
        task.add_done_callback(self._catching_up.discard)

    def wake_waiters(self) -> None:
        self.settled.set()
        self.settled = asyncio.Event()


class DailyAccount:
    """One run's dealings. While the store is away its calls wait, and if it stays away the run fails."""

    requests = Hold | Settle

    def __init__(self, budgets: DailyBudgets, budget: DailyBudget, run_id: str, fail: Callable[[str], None]) -> None:
        self._budgets, self._budget, self._run_id, self._fail = budgets, budget, run_id, fail
        self._account = budgets.account_of(budget)
        self._asking: dict[int, asyncio.Task[None]] = {}
        self._settling: set[asyncio.Task[None]] = set()
        self._next_to_ask = asyncio.Lock()  # or one run's waiting calls could keep a whole fleet's store busy
        self._unasked: set[int] = set()  # calls that the store has not heard of
        self._unanswered: set[int] = set()  # calls that the store may have granted, though the proxy was not told
        self._owed: deque[Settle] = deque()  # until the store confirms them
        self._renewing = self._start(self._renew())
        self._given_up = ""
        self._closed: DailySpend | None = None

    def handle(self, message: Hold | Settle, proxy: Child) -> None:
        if isinstance(message, Hold):
            self._unasked.add(message.call)
            self._asking[message.call] = self._start(self._hold(message, proxy))
            return
        if asking := self._asking.pop(message.call, None):
            asking.cancel()
        if message.call in self._unasked and not message.charged:
            self._unasked.remove(message.call)
            return
        self._unanswered.discard(message.call)
        self._owed.append(message)
        self._settling.add(task := self._start(self._settle()))
        task.add_done_callback(self._settling.discard)

    async def close(self) -> DailySpend:
        if not self._closed:
            for task in (self._renewing, *self._asking.values(), *self._settling):
                task.cancel()
            self._owed.extend(Settle(call, 0) for call in self._unanswered)
            spent = 0
            try:
                spent = await self._persist(self._close_in)
            except (Refusal, OSError) as error:
                self._budgets.catch_up(self._close_in)
                self._fail(explain(error))
            self._budgets.wake_waiters()
            key, limit, is_shared = self._budget.key, self._budget.limit, self._budgets.storage.is_shared
            self._closed = DailySpend(key, to_credits(spent), limit, "fleet" if is_shared else "machine")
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

        async with self._next_to_ask:
            if self._settling:  # or a run that abandons its calls could queue work ahead of all others, without end
                await asyncio.wait(self._settling)
            self._unasked.discard(hold.call)
            self._unanswered.add(hold.call)
            settled = self._budgets.settled
            while (amount := await self._persist(attempt)) is None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(settled.wait(), POLL_SECONDS)
                settled = self._budgets.settled
        self._unanswered.remove(hold.call)
        with suppress(Died):
            await proxy.send(Held(hold.call, amount))

    async def _settle(self) -> None:
        await self._persist(self._pay_what_is_owed)
        self._budgets.wake_waiters()

    def _pay_what_is_owed(self, ledger: Ledger) -> None:
        """In order, since only the latest settlement can be repeated."""
        while self._owed:
            ledger.settle(self._account, self._run_id, self._owed[0].call, self._owed[0].charged)
            self._owed.popleft()

    def _close_in(self, ledger: Ledger) -> int:
        self._pay_what_is_owed(ledger)
        return ledger.close_run(self._account, self._run_id)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._budgets.storage.renewal)
            if self._asking:  # a call stays there until it settles
                await self._persist(lambda ledger: ledger.renew(self._run_id))

    async def _persist(self, work: Callable[[Ledger], T]) -> T:
        """Once it has given up, it waits no more."""
        if not self._given_up:
            try:
                return await self._budgets.persist(work)
            except Unreachable as error:
                self._given_up = f"cannot keep the daily budget: {error}"
        raise Refusal(self._given_up)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._fail(explain(error))

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task
