"""The daemon's way to the SQL store: off the event loop, and loaded on first use."""

from __future__ import annotations

import asyncio
import hashlib
import os
import pwd
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from sandboxd.policy.operator import StoreSettings
from sandboxd.store import Unreachable

if TYPE_CHECKING:
    from sandboxd.store.database import Database

T = TypeVar("T")

THREADS = 3
RETRY_SECONDS = 0.25


class Storage:
    def __init__(self, state: str, settings: StoreSettings) -> None:
        self.settings, self.is_shared = settings, settings.url is not None
        self.machine = os.uname().nodename
        self.expiry = settings.expiry.seconds  # of a lease or a reservation that is not renewed
        self.renewal, self.patience = self.expiry / 6, self.expiry * 2 / 3
        self._place = str(settings.url or f"{state}/store.sqlite")
        self._threads = ThreadPoolExecutor(THREADS)
        self._database: Database | None = None
        self._loading = threading.Lock()
        self._owners: dict[int, int] = {}

    def ask(self, work: Callable[[Database], T], thread: ThreadPoolExecutor | None = None) -> asyncio.Future[T]:
        """What must not wait behind other work brings a thread of its own."""
        return asyncio.get_running_loop().run_in_executor(thread or self._threads, lambda: work(self._load()))

    async def persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Rides out a restart of the store. Only for what may be done twice."""
        deadline = time.monotonic() + self.patience
        while True:
            try:
                return await attempt()
            except Unreachable:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    def owner(self, uid: int) -> int:
        """What stands for a caller in the store. In a fleet it follows from the user's name, since uids differ."""
        if self.is_shared and uid not in self._owners:
            try:
                name = pwd.getpwuid(uid).pw_name
            except KeyError:
                return uid
            self._owners[uid] = 1 << 62 | int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
        return self._owners.get(uid, uid)

    def _load(self) -> Database:
        with self._loading:
            if not self._database:
                from sandboxd.store.database import Database

                self._database = Database(self._place)
            return self._database
