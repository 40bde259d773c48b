"""Rate limits, over sliding windows. No I/O."""

import math
from collections import deque
from http import HTTPStatus

from proxy.llm.policy import Budgets
from proxy.llm.refusal import Refused


class _Window:
    def __init__(self, flag: str, limit: int, seconds: int, counts_bytes: bool) -> None:
        self.flag, self.limit, self.seconds, self.counts_bytes = flag, limit, seconds, counts_bytes
        self.entries: deque[tuple[float, int]] = deque()
        self.total = 0

    def wait(self, now: float, amount: int) -> float:
        """Seconds until `amount` more would fit."""
        while self.entries and self.entries[0][0] <= now - self.seconds:
            self.total -= self.entries.popleft()[1]
        excess, until = self.total + amount - self.limit, now
        for time, size in self.entries:
            if excess <= 0:
                break
            excess, until = excess - size, time + self.seconds
        return until - now


class RateLimits:
    def __init__(self, budgets: Budgets) -> None:
        limits = (
            ("--rate-limit-rpm", budgets.requests_a_minute, 60, False),
            ("--rate-limit-rph", budgets.requests_an_hour, 3600, False),
            ("--rate-limit-bytes-pm", budgets.bytes_a_minute, 60, True),
        )
        self._windows = [_Window(flag, limit, span, sized) for flag, limit, span, sized in limits if limit is not None]

    def admit(self, now: float, size: int) -> None:
        amounts = [(window, size if window.counts_bytes else 1) for window in self._windows]
        for window, amount in amounts:
            if amount > window.limit:  # waiting would not help
                reason = f"this request alone is over {window.flag} {window.limit}"
                raise Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
        if waits := [(wait, window.flag, window.limit) for window, n in amounts if (wait := window.wait(now, n)) > 0]:
            wait, flag, limit = max(waits)
            raise Refused(
                HTTPStatus.TOO_MANY_REQUESTS, f"the run is at its {flag} {limit}", retry_after=math.ceil(wait)
            )
        for window, amount in amounts:
            window.entries.append((now, amount))
            window.total += amount
