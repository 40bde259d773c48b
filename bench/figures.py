"""Taking measurements in turns, and setting them against targets."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


def in_turns(contenders: dict[str, Callable[[], float]], rounds: int, rest: float = 0.25) -> dict[str, float]:
    """Medians. Each rests alike, so that none pays for another's clean-up. The first round only warms up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            time.sleep(rest)
            samples[name].append(contender())
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def milliseconds(work: Callable[[], object]) -> Callable[[], float]:
    def timed() -> float:
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1000

    return timed


@dataclass
class Row:
    """With no peer, the target is on our own figure."""

    work: str
    unit: str
    ours: float
    peer_name: str = ""
    peer: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self) -> str:
        figure = self.ours / self.peer if self.peer else self.ours
        target = met = ""
        if self.at_most is not None:
            target, met = f"at most {self.at_most:.3g}", "yes" if figure <= self.at_most else "NO"
        if self.at_least is not None:
            target, met = f"at least {self.at_least:.3g}", "yes" if figure >= self.at_least else "NO"
        peer, ratio = (f"{self.peer_name} {self._show(self.peer)}", f"{figure:.2f}") if self.peer else ("", "")
        return f"| {self.work} | {self._show(self.ours)} | {peer} | {ratio} | {target} | {met} |"

    def _show(self, value: float) -> str:
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {self.unit}"
