"""One run's lease: taken before its jail is made, renewed while it lives, and given up before the reply."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from sandboxd.errors import Refusal, explain
from sandboxd.policy.lease_model import Lease
from sandboxd.runs.storage import Storage
from sandboxd.store.lease_types import Claimant

if TYPE_CHECKING:
    from sandboxd.store.database import Database
    from sandboxd.store.leases import Ticket

T = TypeVar("T")

POLL_SECONDS = 0.2  # for the next in line; those behind look less often
RELEASE_SECONDS = 2  # that the reply waits for a store that is away

_THREAD = ThreadPoolExecutor(1)  # one, so that a release never overtakes what it undoes


class Tenancy:
    def __init__(self, storage: Storage, lease: Lease, uid: int, run_id: str, lose: Callable[[str], None]) -> None:
        self._storage, self._lease, self._lose = storage, lease, lose
        self._ticket = storage.owner(uid), str(lease.name), run_id
        self._named = f"the lease {lease.name}"
        self._asked = 0.0  # when the request that last extended it was made
        self._keeping: asyncio.Task[None] | None = None
        self._releasing: asyncio.Task[None] | None = None

    async def take(self) -> str | None:
        """Returns why the run is skipped, if it is."""
        lease, deadline = self._lease, time.monotonic() + self._lease.max_wait.seconds
        try:
            ahead = await self._try()
            if time.monotonic() > self._asked + self._storage.renewal:  # opening the store used up part of the term
                ahead = await self._try()
            while ahead and lease.if_held == "wait" and (left := deadline - time.monotonic()) > 0:
                await asyncio.sleep(min(POLL_SECONDS * len(ahead), self._storage.renewal, left))
                ahead = await self._storage.persist(self._try)
        except Refusal as refusal:
            raise Refusal(f"cannot take {self._named}: {refusal}") from None
        if not ahead:
            self._keeping = asyncio.create_task(self._keep())
            return None
        await self.release()
        taken = f"run {ahead[0].run} on {ahead[0].machine} has {self._named}"
        if lease.if_held == "wait":
            raise Refusal(f"after {lease.max_wait}, {taken}; stop that run, or raise --max-wait")
        return f"skipped, since {taken}"

    async def release(self) -> None:
        if self._keeping:
            self._keeping.cancel()
        self._releasing = self._releasing or asyncio.create_task(self._give_up())
        await asyncio.wait([self._releasing], timeout=RELEASE_SECONDS)

    async def _try(self) -> list[Claimant]:
        self._asked = time.monotonic()
        return await self._ask(lambda ticket: ticket.try_take(self._storage.machine))

    async def _keep(self) -> None:
        """By our own clock, the run ends before the store could give the lease to another."""
        storage = self._storage
        try:
            while True:
                async with asyncio.timeout(self._asked + storage.expiry - storage.renewal - time.monotonic()):
                    await asyncio.sleep(self._asked + storage.renewal - time.monotonic())
                    if not await storage.persist(self._renew):
                        raise Refusal("it expired")
        except Exception as error:
            cause = "the store did not renew it in time" if isinstance(error, TimeoutError) else explain(error)
            self._lose(f"the run lost {self._named}: {cause}")

    async def _renew(self) -> bool:
        self._asked = time.monotonic()
        return await self._ask(lambda ticket: ticket.renew())

    async def _give_up(self) -> None:
        with suppress(Refusal):  # then it expires
            await self._storage.persist(lambda: self._ask(lambda ticket: ticket.release()))

    async def _ask(self, work: Callable[[Ticket], T]) -> T:
        def with_ticket(database: Database) -> T:
            from sandboxd.store.leases import Ticket

            return work(Ticket(database, *self._ticket, self._storage.expiry))

        return await self._storage.ask(with_ticket, _THREAD)
