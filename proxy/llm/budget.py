"""Hard budgets: reserve before forwarding, settle after.

Calls run side by side only while the most that each could cost fits. One that does not fit waits until none
is in flight, and then takes all that is left for its output. So only that one call's input can pass a cap.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass
from http import HTTPStatus
from typing import Protocol

from proxy.llm.events import BudgetName, Usage
from proxy.llm.money import UNBOUNDED, from_credits
from proxy.llm.policy import Budgets
from proxy.llm.refusal import Refused

MAX_MODELS_COUNTED = 100


class SharedBudget(Protocol):
    """The daily budget, which other runs draw on too."""

    async def hold(self, call: int, wanted: int, if_lost: int) -> int:
        """All of `wanted` as soon as it fits; or, once nobody holds anything, whatever is left.

        `if_lost` is what to charge if the call never settles.
        """

    def settle(self, call: int, charged: int) -> None: ...


@dataclass(frozen=True)
class Need:
    """The most that a call can cost."""

    input: int
    output: int
    is_turn: bool
    is_open_ended: bool = False  # the provider will loop over its own tools, so it must run alone


@dataclass(frozen=True)
class Grant:
    call: int
    need: Need
    for_output: int
    short_of: BudgetName | None  # the budget that could not give all

    @property
    def held(self) -> int:
        return self.need.input + self.for_output


class Budget:
    def __init__(self, limits: Budgets, daily: SharedBudget | None) -> None:
        self._limits, self._daily = limits, daily
        self._cap = UNBOUNDED if limits.credits is None else from_credits(limits.credits)
        self.spent = self.turns = self.cache_misses = self.denials = 0
        self.spent_on: Counter[str] = Counter()  # by model
        self.tokens_left = limits.tokens
        self._in_flight: dict[int, int] = {}  # what each call holds
        self._turns_in_flight = 0
        self._line = asyncio.Lock()  # first come, first served, so that small calls cannot starve a large one
        self._settled = asyncio.Event()

    async def reserve(self, call: int, need: Need) -> Grant:
        """Raises Refused if no turn is left. A grant that is short may be of no use, and must be settled anyway."""
        is_capped = self._limits.credits is not None
        wanted = UNBOUNDED if need.is_open_ended and is_capped else need.input + need.output
        async with self._line:
            while self._in_flight and not self._fits(wanted, need.is_turn):
                self._settled.clear()
                await self._settled.wait()
            if need.is_turn and self._limits.turns is not None and self.turns >= self._limits.turns:
                raise self.exhausted("max-turns")
            if self._limits.cache_misses and self.cache_misses >= self._limits.cache_misses:
                raise self.exhausted("max-cache-misses")
            if self._limits.denials and self.denials >= self._limits.denials:
                raise self.exhausted("max-permission-denied")
            if self.tokens_left is not None and self.tokens_left <= 0:
                raise Refused(HTTPStatus.PAYMENT_REQUIRED, f"the budget of {self._limits.tokens:,} tokens is used up")
            left: dict[BudgetName, int] = {"max-ai-credits": self._cap - self.spent}
            if self._daily and left["max-ai-credits"] > 0:
                most = need.input + min(need.output, left["max-ai-credits"])
                given = await self._daily.hold(call, asked := UNBOUNDED if need.is_open_ended else most, most)
                left["max-daily-ai-credits"] = given if given < asked else UNBOUNDED
            least = min(left, key=left.__getitem__)
            is_short = left[least] < max(need.output, 1)
            grant = Grant(call, need, min(need.output, max(left[least], 0)), least if is_short else None)
            self._in_flight[call] = max(wanted, grant.held)
            self._turns_in_flight += need.is_turn
            return grant

    def settle(self, grant: Grant, charged: int, was_answered: bool, usage: Usage | None = None) -> None:
        """A call that the provider rejected uses no turn."""
        del self._in_flight[grant.call]
        self.spent += charged
        if usage and self.tokens_left is not None:
            self.tokens_left -= usage.input + usage.cache_read + usage.cache_write + usage.output
        if usage and grant.need.is_turn and usage.input + usage.cache_read + usage.cache_write:
            self.cache_misses = 0 if usage.cache_read else self.cache_misses + 1
        self._turns_in_flight -= grant.need.is_turn
        self.turns += grant.need.is_turn and was_answered
        self._settled.set()
        if self._daily:
            self._daily.settle(grant.call, charged)

    def count(self, model: str, status: int | None, charged: int) -> None:
        self.denials += status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        if charged and (model in self.spent_on or len(self.spent_on) < MAX_MODELS_COUNTED):
            self.spent_on[model] += charged

    @property
    def fraction_spent(self) -> float:
        return self.spent / self._cap if self._limits.credits and self._cap else 0

    def exhausted(self, budget: BudgetName) -> Refused:
        limits = self._limits
        limit = {
            "max-ai-credits": limits.credits,
            "max-daily-ai-credits": limits.daily_credits,
            "max-turns": limits.turns,
            "max-cache-misses": limits.cache_misses,
            "max-permission-denied": limits.denials,
        }[budget]
        # Never 429 or 403: agents retry the first for minutes, and take the second for a bad key.
        return Refused(HTTPStatus.PAYMENT_REQUIRED, f"the budget is used up: --{budget} {limit:.10g}", budget=budget)

    def _fits(self, wanted: int, is_turn: bool) -> bool:
        if self.tokens_left is not None:  # each call may take all that are left
            return False
        turns = self._limits.turns
        has_turn = not is_turn or turns is None or self.turns + self._turns_in_flight < turns
        is_uncapped = self._limits.credits is None
        return has_turn and (is_uncapped or self.spent + sum(self._in_flight.values()) + wanted <= self._cap)
