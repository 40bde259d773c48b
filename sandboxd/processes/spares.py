"""Things made ahead of need. Each is used once."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Protocol, TypeVar

from sandboxd.errors import Refusal


class Spare(Protocol):
    @property
    def is_idle(self) -> bool: ...

    async def close(self) -> None: ...


T = TypeVar("T", bound=Spare)


class Spares(Generic[T]):
    def __init__(self, make: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._make = make
        self._stock: deque[asyncio.Task[T]] = deque()

    def stock_up(self, count: int) -> None:
        while len(self._stock) < count:
            self._stock.append(asyncio.create_task(self._make()))

    async def take(self) -> T:
        while self._stock:
            # What went wrong with a spare may be long past; a fresh attempt gives today's error.
            with contextlib.suppress(Refusal, OSError):
                spare = await self._wait_for(self._stock.popleft())
                if spare.is_idle:
                    return spare
                await spare.close()
        return await self._wait_for(asyncio.create_task(self._make()))

    async def _wait_for(self, making: asyncio.Task[T]) -> T:
        """If the taker gives up, it is a spare again."""
        try:
            return await asyncio.shield(making)
        except asyncio.CancelledError:
            self._stock.appendleft(making)
            raise

    async def close(self) -> None:
        while self._stock:
            with contextlib.suppress(Refusal, OSError):
                await (await self._stock.popleft()).close()
